"""Ranks that wait: what for, until when, and how time passes for one that polls in a loop."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from simulators.engine.clock import Event
from simulators.engine.rendezvous import PostedCall

SHORTEST_BACKOFF = 1e-6  # seconds


@dataclass(slots=True)
class BlockedRank:
    """A rank that is parked until a call finishes."""

    posted: PostedCall
    line: str  # where it waits, which for an async call is not where it made the call
    since: float
    deadline: float  # when the call's timeout runs out
    timed_from: float | None  # when the timeout began to run, or None if it does not
    timer: Event | None = None  # ends a wait that has a limit of its own, or the pause after a poll
    polling: bool = False
    may_give_up: bool = False  # `protocol.Wait` explains these two
    idle_from: float | None = None
    any_of: Sequence[PostedCall] = ()  # the calls of which the first to finish wakes it


class Deadlines:
    """Finds the waits whose timeout runs out.

    A timeout nearly never fires, so an event for each call would be wasted. Instead each rank has
    one alarm. If the rank has gone on to a later call when it rings, it is set again for that call.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[float, int]] = []
        self._alarm: dict[int, float] = {}  # by rank

    def watch(self, rank: int, deadline: float) -> None:
        """See to it that the rank's alarm rings no later than `deadline`."""
        if deadline < self._alarm.get(rank, math.inf):
            self._alarm[rank] = deadline
            heapq.heappush(self._heap, (deadline, rank))

    def first_before(self, time: float, blocked: Mapping[int, BlockedRank]) -> BlockedRank | None:
        """Return the first of the blocked ranks whose timeout runs out before `time`."""
        while self._heap and self._heap[0][0] < time:
            alarm, rank = heapq.heappop(self._heap)
            if self._alarm.get(rank) == alarm:  # otherwise an earlier alarm has replaced this one
                del self._alarm[rank]
                if waiter := blocked.get(rank):
                    if waiter.deadline <= alarm:
                        return waiter
                    self.watch(rank, waiter.deadline)
        return None


@dataclass(slots=True)
class PollingLoop:
    """A rank's polls since it last started or finished a call.

    In `while not work.is_completed(): pass` no simulated time goes by, so the answer would be "no"
    for ever. A rank that asks the same thing twice in one instant is therefore made to back off
    first, for 1% of the time that it has been idle. That covers a long wait in few polls. It costs
    no accuracy, since a call of the rank that finishes cuts the pause short.
    """

    since: float
    latest: BlockedRank  # the rank at its last poll
    polls: int = 0
    idle_since: float = 0.0  # when it last computed between two polls
    answered_at: float = -1.0
    asked: set[int] = field(default_factory=set)  # the calls that it has polled in this instant

    def goes_on(self, now: float) -> bool:
        """Return whether the rank seems to be still in its loop, and not to have left it."""
        return self.polls >= 100 and now - self.answered_at <= (now - self.since) / 50

    def backoff(self, call: int, now: float) -> float:
        """Count a poll of the call with this index, and return how long to hold the answer back."""
        self.polls += 1
        if now != self.answered_at:
            self.idle_since = now
            self.asked.clear()
        if call not in self.asked:
            self.asked.add(call)
            return 0.0
        self.asked = {call}
        # The last term keeps a pause from vanishing in rounding when it is added to a late time.
        return max(SHORTEST_BACKOFF, (now - self.idle_since) / 100, now * 1e-15)
