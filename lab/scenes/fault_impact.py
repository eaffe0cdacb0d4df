"""A faulty run against the healthy one: whom the fault reached, how each rank ended, the cost."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from lab.scenes.experiment import Ending, ObservedRun
from lab.scenes.fates import fates, has_returned
from lab.scenes.faults import corrupted, fired_faults
from lab.scenes.schema.runs import SpreadScene
from simulators import Run, phrases
from simulators.bugs.results import difference, shown
from simulators.trace.record import CallRow, FaultAction
from simulators.trace.traffic import Traffic
from simulators.units import show_seconds, show_size

MOST_METRICS = 3
WOULD = (
    "A run ends at its first uncaught error. “Would” is from a second run, in which an error ends "
    "only the rank that raises it."
)
UNREPEATABLE = (
    "The two runs differ even where no fault had struck, so not all of this is the fault's doing. "
    "Does the program use the real time, an unseeded generator or an unfilled buffer?"
)

Divergence = tuple[float, int, str]  # when a rank's run differs, which rank, and how


def spread(
    healthy: ObservedRun, faulty: ObservedRun, endings: Sequence[Ending | None]
) -> SpreadScene:
    """Build the tables that compare a faulty run with the healthy one.

    If an error ended the faulty run, `endings` tells how each rank would have ended otherwise.
    """
    run, ranks = faulty.run, range(faulty.run.world_size)
    differences = {
        rank: difference(healthy.run.results[rank], run.results[rank])
        for rank in ranks
        if has_returned(run, endings, rank)
    }
    first: dict[int, Divergence] = {}
    for each in sorted(_divergences(healthy, faulty), key=lambda each: each[0]):
        first.setdefault(each[1], each)
    reached = {rank: f"at {show_seconds(time)}: {what}" for time, rank, what in first.values()}
    for rank, differs in differences.items():
        reached.setdefault(rank, "in its result" if differs else "no")
    ends = fates(run, endings)
    alike = phrases.grouped(
        ((reached.get(rank, "not before the run ended"), ends[rank]), rank)
        for rank in dict.fromkeys([*first, *ranks])
    )
    struck = min((fired.start for fired in fired_faults(run)), default=None)
    if struck is None:
        is_unrepeatable = bool(first) or any(differences.values())
    else:
        is_unrepeatable = any(time < struck * (1 - 1e-9) for time, _, _ in first.values())
    notes = [WOULD] * any("would" in fate for fate in ends) + [UNREPEATABLE] * is_unrepeatable
    return {
        "ranks": [[phrases.ranks(members), *words] for words, members in alike.items()],
        "results": _results(healthy.run, run, differences),
        "costs": _costs(healthy.run, run),
        "error": f"{type(run.error).__name__}: {run.error}"[:2000] if run.error else "",
        "note": " ".join(notes),
    }


def corrupted_at(healthy: ObservedRun, faulty: ObservedRun) -> dict[int, float]:
    """Return when corrupted numbers, or any computed from them, first reached each rank."""
    found: dict[int, float] = {}
    if corrupted(faulty.run):
        for call in sorted(_changed_calls(healthy, faulty), key=lambda call: call.end):
            found.setdefault(call.rank, call.end)
    return found


def _changed_calls(healthy: ObservedRun, faulty: ObservedRun) -> Iterator[CallRow]:
    """Yield the calls that succeeded in both runs, but left other values in their buffers."""
    for call in faulty.run.record.calls:
        before, after = (each.digests.get((call.rank, call.call)) for each in (healthy, faulty))
        if before and after and before != after:
            yield call


def _divergences(healthy: ObservedRun, faulty: ObservedRun) -> Iterator[Divergence]:
    """Yield each way in which a rank's run differs. Within a moment, causes come first."""
    for row, start, _ in fired_faults(faulty.run):
        if row.action in (FaultAction.CRASH, FaultAction.FREEZE, FaultAction.HINDER_RANK):
            yield from ((start, rank, "the fault struck it") for rank in row.ranks)
    at_first_hand = corrupted(faulty.run)
    for call in _changed_calls(healthy, faulty):
        if at_first_hand.get(call.rank) == call.end:
            yield call.end, call.rank, "it got corrupted numbers"
        else:
            yield call.end, call.rank, f"its {call.op} gave it other numbers"
    usual = {(call.rank, call.call): call for call in healthy.run.record.calls}
    for call in faulty.run.record.calls:
        before = usual.get((call.rank, call.call), call)
        if call.end > before.end * (1 + 1e-9):
            yield before.end, call.rank, f"its {call.op} was held up"
        elif call.error and call.error != before.error:
            yield call.end, call.rank, f"its {call.op} failed"
        elif call.status == "done" and call.end < before.end * (1 - 1e-9):
            yield call.end, call.rank, f"its {call.op} ended early"
        elif call.status == "done" and call.peer != before.peer:
            yield call.end, call.rank, f"its {call.op} met another rank"
    yield from _changed_metrics(healthy.run, faulty.run)


def _changed_metrics(healthy: Run, faulty: Run) -> Iterator[Divergence]:
    """Yield the metrics that differ. They are paired in order, since steps may repeat."""
    usual: dict[tuple[int, str], deque[float]] = defaultdict(deque)
    for row in healthy.record.metrics:
        usual[row.rank, row.name].append(row.value)
    for row in faulty.record.metrics:
        if (values := usual[row.rank, row.name]) and repr(values.popleft()) != repr(row.value):
            yield row.time, row.rank, f"its {row.name} changed"


def _results(healthy: Run, faulty: Run, differences: dict[int, str | None]) -> list[list[str]]:
    """Return rows of ranks, their two results and the difference, unless all results are None."""
    if all(result is None for run in (healthy, faulty) for result in run.results):
        return []

    def words(rank: int) -> tuple[str, ...]:
        """Return one rank's two results and their difference, as text."""
        before = shown(healthy.results[rank])
        if rank not in differences:
            return before, "none", "it did not return"
        return before, shown(faulty.results[rank]), differences[rank] or "the same"

    alike = phrases.grouped((words(rank), rank) for rank in range(faulty.world_size))
    return [[phrases.ranks(ranks), *texts] for texts, ranks in alike.items()]


def _costs(healthy: Run, faulty: Run) -> list[list[str]]:
    before, after = _figures(healthy), _figures(faulty)
    if faulty.error:
        after["time"] = f"failed after {after['time']}"
    elif healthy.time and abs(change := faulty.time / healthy.time - 1) >= 5e-4:
        after["time"] += f" ({change:+,.1%})"
    return [[name, value, after.get(name, "none")] for name, value in before.items()]


def _figures(run: Run) -> dict[str, str]:
    traffic = Traffic(run.record.transfers, run.topology)
    last: dict[str, dict[int, float]] = defaultdict(dict)
    for row in run.record.metrics:
        last[row.name][row.rank] = row.value
    return {
        "time": show_seconds(run.time),
        "bytes delivered": show_size(traffic.total()),
        "bytes over all links": show_size(int(traffic.by_link()[1].sum())),
    } | {
        f"last {name}, mean of ranks": f"{sum(values.values()) / len(values):.3g}"
        for name, values in list(last.items())[:MOST_METRICS]
    }
