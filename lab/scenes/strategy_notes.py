"""Notes that explain why the measured strategies differ from the lessons' formulas."""

from collections import Counter, defaultdict

from lab.scenes.comparison import LOW_MFU
from lab.scenes.schema.tools import StrategyRow
from simulators import Run
from simulators.tensors.memory import CATEGORIES
from simulators.trace.activity import Interval
from simulators.units import show_seconds, show_size


def extra_shard(held: list[int]) -> str:
    """Explain the extra memory of ZeRO-1 and ZeRO-2, given a rank's bytes by category."""
    shard = held[CATEGORIES.index("optimizer")] / 2  # Adam keeps two numbers for each weight
    return (
        "ZeRO-1 and ZeRO-2 hold more than the formulas say. Beside the whole weights, a rank keeps "
        f"an extra shard of them ({show_size(shard)}) for its optimizer to update. ZeRO-1 also "
        "keeps a shard of the gradients beside the whole ones."
    )


def uneven_stages(name: str, run: Run, steps: dict[int, Interval], layers: int, stages: int) -> str:
    """Explain why a pipeline idles for longer than its bubble, given each rank's last step."""
    computing, forwards = defaultdict[int, float](float), Counter[int]()
    for span in run.record.spans:
        if span.start >= steps[span.rank][0]:
            if span.kind == "compute":
                computing[span.rank] += span.end - span.start
            forwards[span.rank] += span.kind == "span" and span.name.startswith("F")
    assert run.step is not None
    least, most = map(show_seconds, (min(computing.values()), max(computing.values())))
    blocks = f"{layers} blocks do not divide among {stages} stages, and " if layers % stages else ""
    idle, formula = 1 - run.step.compute / run.step.time, (stages - 1) / (forwards[0] + stages - 1)
    return (
        f"The {name} strategy computes nothing for {idle:.0%} of its step, where (p−1)/(m+p−1) "
        f"gives {formula:.0%}. Communication takes time, and the stages are uneven: {blocks}the "
        f"last has the head and the loss too, so ranks compute for {least} to {most}."
    )


def low_mfu(rows: list[StrategyRow]) -> str:
    """Explain an MFU under 1%, or return "" if no strategy has one."""
    low = [row for row in rows if not row["refusal"] and row["step"]["mfu"] < LOW_MFU]
    if not low:
        return ""
    arithmetic = show_seconds(low[0]["step"]["mfu"] * low[0]["step"]["time"])
    names = ", ".join(row["name"] for row in low)
    return (
        f"MFU is under 1% for {names}: at their peak, the GPUs would do this batch's arithmetic in "
        f"{arithmetic}. The rest of a step is communication, waiting and memory-bound ops such as "
        "Adam's. Try a larger batch or a faster cluster."
    )
