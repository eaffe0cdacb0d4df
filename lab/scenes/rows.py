"""Which ranks get a row in the timeline of a large run, and which rows must be labelled."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import NamedTuple

from lab.scenes.faults import fired_faults
from lab.scenes.rank_classes import folding_note
from simulators import Run, units
from simulators.errors import InvalidRank
from simulators.trace.activity import (
    Interval,
    Stretch,
    most_waited_for,
    seconds_caused,
    stretches,
    waits,
)
from simulators.trace.record import Record

FEW_RANKS, DEFAULT_ROWS, MOST_ROWS = 8, 64, 256
PARTS, MOST_STRAGGLERS = 32, 6  # the window is searched for stragglers in so many parts
OUTSTANDING = 3  # a straggler is late this often, or by this many times the usual

Wait = tuple[int, Stretch]  # the rank that was waited for, and the wait


class ChosenRows(NamedTuple):
    """The ranks that get a row, those among them that must be labelled, and a note on them."""

    ranks: list[int]
    awaited: list[int]  # the rank that was most waited for, then those that were for a while
    named: list[int]  # those that an error or a fault names, and the last to finish
    note: str


class Culprit(NamedTuple):
    """The rank that caused the most waiting in one part of a run."""

    rank: int
    seconds: float
    has_most_blame: bool  # more than all the other ranks together
    times_late: int
    time: float


def rows_of(run: Run, ranks: Iterable[int] | None, window: Interval) -> ChosenRows:
    """Choose a timeline's rows: `ranks`, or else an even sample plus the stragglers.

    In a folded run, only the simulated ranks have rows.
    """
    chosen = None if ranks is None else checked_ranks(run, ranks)
    simulated, class_size = run.record.simulated(run.world_size), run.record.class_sizes()
    if len(simulated) <= FEW_RANKS:
        return ChosenRows(chosen or list(simulated), [], [], folding_note(run))
    found = _waits_within(run, window)
    stragglers = _stragglers(found, window, class_size)
    named = [row.ranks[0] for row in run.record.stuck[:4]]
    named += [rank for fired in fired_faults(run)[:4] for rank in fired.row.ranks[:2]]
    # With no call after it, nobody waits for the rank that is the last to finish.
    named += [max(run.record.spans, key=lambda span: span.end).rank] if run.record.spans else []
    awaited, notes = [], [folding_note(run)]
    if most := most_waited_for(found, class_size):
        awaited.append(most[0])
        seconds = units.show_seconds(most[1])
        notes.append(f"Most waited for: rank {most[0]}, for {seconds} over all ranks.")
    for rank, time in stragglers.items():
        if time is not None and rank not in awaited:
            awaited.append(rank)
            notes.append(f"Rank {rank} held others up, most of all at {units.show_seconds(time)}.")
    if chosen is None:
        sample = simulated[:: -(-len(simulated) // DEFAULT_ROWS)]
        chosen = sorted({*sample, *awaited, *stragglers, *named})
        if len(chosen) < len(simulated):
            notes.append(f"{len(chosen)} of {len(simulated):,} ranks; pass ranks= for others.")
    return ChosenRows(chosen, awaited, named, " ".join(notes).strip())


def checked_ranks(run: Run, ranks: Iterable[int]) -> list[int]:
    """Return the ranks that a user asked for, without repeats, or raise if they are not valid.

    In a folded run, each is replaced by the rank that stands for it.
    """
    if not isinstance(ranks, Iterable):
        raise TypeError(f"ranks must list the ranks to show, such as range(4), not be {ranks!r}.")
    asked = (units.whole(rank, "Each of ranks") for rank in ranks)
    stand_ins = (run.record.representative(r) if 0 <= r < run.world_size else r for r in asked)
    rows = list(dict.fromkeys(stand_ins))
    if not 1 <= len(rows) <= MOST_ROWS:
        raise ValueError(f"A timeline shows 1 to {MOST_ROWS} ranks, not {len(rows):,}.")
    for rank in rows:
        if not 0 <= rank < run.world_size:
            raise InvalidRank(rank, run.world_size, message=f"{run!r} has no rank {rank}.")
    return rows


def _waits_within(run: Run, window: Interval) -> list[Wait]:
    first, last = window
    record = Record(
        calls=[call for call in run.record.calls if call.waited_for is not None],
        spans=[span for span in run.record.spans if span.kind == "wait"],
    )
    return [
        (rank, wait)
        if first <= wait.start and wait.end <= last
        else (rank, wait._replace(start=max(wait.start, first), end=min(wait.end, last)))
        for rank, wait in waits(stretches(record))
        if wait.end > first and wait.start < last
    ]


def _stragglers(
    found: Sequence[Wait], window: Interval, class_size: Callable[[int], int]
) -> dict[int, float | None]:
    """Find the rank that is most to blame in each part of the window, the worst first.

    A total over the run would miss a rank that is slow only for a while. A rank stands out from
    mere jitter if it is late again and again, or by far more than is usual. Such a rank maps to the
    time of its worst delay, and the others to None.
    """
    first, last = window
    parts: dict[int, list[Wait]] = defaultdict(list)
    for rank, wait in found:
        parts[int(PARTS * (wait.start - first) / (last - first))].append((rank, wait))
    culprits = [_culprit(parts[part], class_size) for part in sorted(parts)]
    usual = median(culprit.seconds for culprit in culprits) if culprits else 0
    repeats: Counter[int] = Counter()
    worst: dict[int, Culprit] = {}
    for culprit in sorted(culprits, key=lambda culprit: -culprit.seconds):
        if culprit.seconds > 1e-9 * (last - first):
            repeats[culprit.rank] += culprit.times_late if culprit.has_most_blame else 0
            worst.setdefault(culprit.rank, culprit)
    clear = [
        r for r in worst if repeats[r] >= OUTSTANDING or worst[r].seconds > OUTSTANDING * usual
    ]
    ranks = list(dict.fromkeys([*clear, *worst]))[:MOST_STRAGGLERS]
    return {rank: worst[rank].time if rank in clear else None for rank in ranks}


def _culprit(found: Sequence[Wait], class_size: Callable[[int], int]) -> Culprit:
    """Find who caused the most waiting. A rank's own waits are subtracted: it passed those on."""
    blame: dict[int, float] = defaultdict(float)
    for rank, wait in found:
        blame[rank] += seconds_caused(rank, wait, class_size)
        blame[wait.rank] -= wait.end - wait.start
    culprit, seconds = max(sorted(blame.items()), key=lambda item: item[1])
    arrivals = {wait.end for rank, wait in found if rank == culprit}
    has_most_blame = 2 * seconds > sum(own for own in blame.values() if own > 0)
    return Culprit(culprit, seconds, has_most_blame, len(arrivals), min(arrivals, default=0))
