"""What the views say of a folded run, in which one simulated rank stands for a class of ranks."""

from itertools import groupby

from lab.scenes.schema.runs import ClassStretch
from simulators import Run, phrases


def class_stretches(run: Run) -> list[ClassStretch]:
    """List the stretches of neighbours that have one representative. An unfolded run has none."""
    pairs = enumerate(run.record.representatives)
    return [ClassStretch(*next(stretch)) for _, stretch in groupby(pairs, lambda pair: pair[1])]


def class_sizes(run: Run) -> dict[int, int]:
    """Return for how many ranks each simulated rank stands, or nothing if all are simulated."""
    simulated, class_size = run.record.simulated(run.world_size), run.record.class_sizes()
    if len(simulated) == run.world_size:
        return {}
    return {rank: class_size(rank) for rank in simulated}


def folding_note(run: Run) -> str:
    """Say how many ranks were simulated, or return "" if all were."""
    if not (sizes := class_sizes(run)):
        return ""
    least, most = min(sizes.values()), max(sizes.values())
    each = f"{most:,}" if least == most else f"{least:,} to {most:,}"
    if len(sizes) == 1:
        return f"The run is folded: rank 0 stands for all {each} ranks."
    simulated = phrases.counted(len(sizes), "simulated rank")
    return f"The run is folded: each of its {simulated} stands for {each} that do the same work."
