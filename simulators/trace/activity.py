"""What each rank was doing at each moment: computing, communicating, waiting or at storage."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from simulators.trace.record import CallRow, Record

ACTIVITIES = ("compute", "communication", "waiting", "storage")

Interval = tuple[float, float]


class Stretch(NamedTuple):
    """An interval in which a rank did one of the `ACTIVITIES`, with the call that blocked it."""

    rank: int
    activity: str
    start: float
    end: float
    call: CallRow | None
    line: str


def stretches(record: Record) -> Iterator[Stretch]:
    """Yield the intervals in which each rank computed, communicated or waited.

    A blocked rank is waiting until its transfer starts, and communicating from then on.
    Communication that is hidden behind compute does not appear: the rank was computing.
    """
    handles = {(row.rank, row.call): row for row in record.calls if not row.blocking}
    for row in record.calls:
        if row.blocking:
            yield from _blocked(row, row.start, row.end, row.line)
    for span in record.spans:
        if span.kind == "compute":
            yield Stretch(span.rank, "compute", span.start, span.end, None, span.line)
        elif span.call is not None and (span.rank, span.call) in handles:
            yield from _blocked(handles[span.rank, span.call], span.start, span.end, span.line)


def _blocked(row: CallRow, start: float, end: float, line: str) -> Iterator[Stretch]:
    moving = end if row.transfer_start is None else min(max(row.transfer_start, start), end)
    if moving > start:
        yield Stretch(row.rank, "waiting", start, moving, row, line)
    if end > moving:
        yield Stretch(
            row.rank, "storage" if row.is_storage else "communication", moving, end, row, line
        )


def waits(found: Iterable[Stretch]) -> Iterator[tuple[int, Stretch]]:
    """Yield each interval of waiting, after the rank that was waited for."""
    for stretch in found:
        if stretch.activity == "waiting" and stretch.call and stretch.call.waited_for is not None:
            yield stretch.call.waited_for, stretch


def seconds_caused(rank: int, wait: Stretch, class_size: Callable[[int], int]) -> float:
    """Return how much waiting `rank` caused with one of the `waits`.

    In a folded run, a whole class waits, and the ranks of the awaited class share the blame.
    """
    return (wait.end - wait.start) * (class_size(wait.rank) / class_size(rank))


def most_waited_for(
    found: Iterable[tuple[int, Stretch]], class_size: Callable[[int], int]
) -> tuple[int, float] | None:
    """Return the rank that caused the most of these `waits`, and their total seconds."""
    caused: dict[int, float] = defaultdict(float)
    for rank, stretch in found:
        caused[rank] += seconds_caused(rank, stretch, class_size)
    return max(sorted(caused.items()), key=lambda item: item[1], default=None)


def in_flight(record: Record) -> defaultdict[int, list[Interval]]:
    """Return, for each rank, the intervals in which one of its network transfers went on."""
    found: defaultdict[int, list[Interval]] = defaultdict(list)
    for row in record.calls:
        if row.transfer_start is not None and not row.is_storage:
            found[row.rank].append((max(row.start, row.transfer_start), row.end))
    return defaultdict(list, {rank: joined(own) for rank, own in found.items()})


def joined(intervals: Iterable[Interval]) -> list[Interval]:
    """Return the union of the intervals, as intervals that are in order and do not touch."""
    result: list[Interval] = []
    for start, end in sorted(intervals):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(result[-1][1], end)
        elif end > start:
            result.append((start, end))
    return result


def common(first: Sequence[Interval], second: Sequence[Interval]) -> list[Interval]:
    """Return the intersection of two lists of intervals, each of which is `joined`."""
    result, i, j = [], 0, 0
    while i < len(first) and j < len(second):
        start, end = max(first[i][0], second[j][0]), min(first[i][1], second[j][1])
        if start < end:
            result.append((start, end))
        i, j = (i + 1, j) if first[i][1] == end else (i, j + 1)
    return result
