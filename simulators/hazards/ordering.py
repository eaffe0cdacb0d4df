"""Lamport's happens-before: does a chain of `dist` calls put one rank's line before another's?

Simulated time cannot tell. A line that ran earlier here may run later on a cluster, unless the
other rank has waited for a call that could finish only after it.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from simulators.trace.record import CallRow

TO_THE_ROOT = ("reduce", "gather", "gather_object")
SENDS = ("send", "isend", "send_object_list")


class Point(NamedTuple):
    """A place in one rank's program."""

    rank: int
    time: float
    calls_made: int
    pending: frozenset[int]  # the async calls that it has yet to wait for
    has_initialized: bool  # it has called init_process_group, where real ranks wait for each other


class Ordering:
    """Says which points of one run come before which, in every run of the program."""

    def __init__(self, calls: Sequence[CallRow]) -> None:
        matches: dict[object, list[CallRow]] = defaultdict(list)  # the calls that met each other
        users: dict[str | None, list[CallRow]] = defaultdict(list)  # of each key of the store
        for call in sorted((c for c in calls if c.status == "done"), key=lambda c: c.end):
            if call.op.startswith("store."):  # it learns from all who have used the key before
                matches[call] = [call, *users[call.name]]
                users[call.name] = [*(c for c in users[call.name] if c.rank != call.rank), call]
            elif not call.is_local:  # those that make a group have no transfer
                matches[(call.end,) if call.transfer is None else call.transfer].append(call)
        self._matches = sorted(matches.values(), key=lambda match: match[0].end)
        self._influences: dict[tuple[int, int], _Influence] = {}

    def precedes(self, first: Point, second: Point) -> bool:
        """Return whether `first` happens before `second`, however fast each rank runs."""
        if second.has_initialized and not first.has_initialized:
            return True
        if (key := (first.rank, first.calls_made)) not in self._influences:
            self._influences[key] = _Influence(first, self._matches)
        return self._influences[key].has_reached(second)


class _Influence:
    """How the knowledge that a rank has passed a point spreads. It is followed only as asked."""

    def __init__(self, origin: Point, matches: Sequence[Sequence[CallRow]]) -> None:
        self._origin, self._matches = origin, matches
        self._next = bisect_left(matches, origin.time, key=lambda match: match[0].end)
        self._brought_by: dict[int, list[CallRow]] = defaultdict(list)

    def has_reached(self, point: Point) -> bool:
        """Return whether the rank at `point` has waited for a call that brought it."""
        calls, checked = self._brought_by[point.rank], 0
        while True:
            for call in calls[checked:]:
                if call.call < point.calls_made and call.call not in point.pending:
                    return True
            checked = len(calls)
            if self._next == len(self._matches) or self._matches[self._next][0].end > point.time:
                return False
            self._spread(self._matches[self._next])
            self._next += 1

    def _spread(self, match: Sequence[CallRow]) -> None:
        if any(_gives(call) and self._carries(call) for call in match):
            for call in match[:1] if match[0].op.startswith("store.") else filter(_takes, match):
                self._brought_by[call.rank].append(call)

    def _carries(self, call: CallRow) -> bool:
        if call.rank == self._origin.rank:
            return call.call >= self._origin.calls_made
        earlier = self._brought_by[call.rank]
        return any(each.call < call.call and each.end <= call.start for each in earlier)


# Real libraries let a rank go on once its own part is done. So only those that take data have
# waited, and only for those that give it.


def _gives(call: CallRow) -> bool:
    if "send" in (op := call.op.lower()) or "recv" in op:  # MPI's Sendrecv is both
        return "send" in op
    return call.peer in (None, call.rank) or _is_to_the_root(op)


def _takes(call: CallRow) -> bool:
    if "send" in (op := call.op.lower()) or "recv" in op:
        return "recv" in op
    return call.peer is None or (call.peer == call.rank) == _is_to_the_root(op)


def _is_to_the_root(op: str) -> bool:
    return op.removeprefix("i").removesuffix("v") in TO_THE_ROOT  # as in MPI's Igatherv
