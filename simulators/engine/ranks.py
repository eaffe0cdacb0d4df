"""The state of every rank as the engine sees it, like the process table of an operating system."""

import math
from collections.abc import Sequence

from simulators.engine.clock import Clock
from simulators.engine.protocol import FinishedCalls, Reply, Wakeup
from simulators.engine.rendezvous import PostedCall
from simulators.engine.waiting import BlockedRank, Deadlines, PollingLoop
from simulators.trace.record import Record, SpanRow


class RankTable:
    """Which ranks are ready to run, which are blocked in a call, and which have ended.

    A rank that is none of these is computing: its next request lies in the clock's queue.
    """

    def __init__(self, ranks: Sequence[int], clock: Clock, record: Record) -> None:
        self._count, self._clock, self._record = len(ranks), clock, record
        self.ready = [Wakeup(rank, 0.0, None) for rank in ranks]
        self.blocked: dict[int, BlockedRank] = {}
        self.returned: set[int] = set()
        self.halted: dict[int, float] = {}  # the ranks that crashed or froze for good, and when
        self.polling: dict[int, PollingLoop] = {}
        self.async_calls: dict[int, dict[int, PostedCall]] = {}  # by rank and index, until waited
        self.unreported: dict[int, list[PostedCall]] = {}  # watched calls that have finished
        self.deadlines = Deadlines()

    @property
    def all_ended(self) -> bool:
        """Whether every rank has returned or been halted."""
        return len(self.returned) + len(self.halted) >= self._count

    def block(self, posted: PostedCall, line: str, timed_from: float | None) -> BlockedRank:
        """Park a rank until its call finishes, or its timeout has passed since `timed_from`."""
        call, now = posted.call, self._clock.now
        deadline = math.inf if timed_from is None else max(timed_from + posted.timeout, now)
        waiter = self.blocked[call.rank] = BlockedRank(posted, line, now, deadline, timed_from)
        self.deadlines.watch(call.rank, deadline)
        return waiter

    def change_timeout(self, posted: PostedCall, timeout: float) -> None:
        """Give a call another timeout. A wait that is under way counts it from its own start."""
        posted.timeout, waiter = timeout, self.blocked.get(posted.call.rank)
        if waiter and waiter.posted is posted and waiter.timed_from is not None:
            waiter.deadline = max(waiter.timed_from + timeout, self._clock.now)
            self.deadlines.watch(posted.call.rank, waiter.deadline)

    def wake(self, rank: int, reply: Reply) -> None:
        """Make a blocked rank ready, with the reply to what it asked for."""
        waiter, now = self.blocked.pop(rank), self._clock.now
        if waiter.timer:
            waiter.timer.cancel()
        call, since = waiter.posted.call, waiter.since
        if waiter.idle_from is not None:
            since = waiter.idle_from
            now = waiter.posted.finished_at if waiter.posted.finished else now
        # The time in a blocking call is in that call's own row. A wait needs a row of its own.
        if not call.blocking and now > since:
            span = SpanRow(rank, "wait", call.op, since, now, 0, waiter.line, call.index)
            self._record.spans.append(span)
        self.ready.append(Wakeup(rank, now, reply, None if call.blocking else waiter.posted.moved))

    def report_finished(self, rank: int) -> None:
        """Wake a blocked rank with the replies to its watched calls."""
        finished = self.unreported.pop(rank)
        for posted in finished:
            del self.async_calls[rank][posted.call.index]
        self.polling.pop(rank, None)
        self.wake(rank, FinishedCalls([(p.call.index, p.reply, p.moved) for p in finished]))

    def halt(self, rank: int) -> None:
        """Stop a rank for good. Its calls stay posted, as those of a frozen process would."""
        self.halted.setdefault(rank, self._clock.now)
        if waiter := self.blocked.get(rank):
            self.async_calls.setdefault(rank, {})[waiter.posted.call.index] = waiter.posted
            self.wake(rank, None)
        self.ready = [wakeup for wakeup in self.ready if wakeup.rank != rank]
        self.polling.pop(rank, None)
        self._clock.cancel_events_of(rank)

    def unfinished_calls(self) -> list[PostedCall]:
        """Return the calls of all ranks that have yet to finish."""
        calls = [waiter.posted for waiter in self.blocked.values()]
        calls += [posted for own in self.async_calls.values() for posted in own.values()]
        return [posted for posted in dict.fromkeys(calls) if not posted.finished]

    def waiting(self) -> dict[int, BlockedRank]:
        """Return the blocked ranks, with those that are between two polls of a loop."""
        between_polls = {
            rank: loop.latest
            for rank, loop in self.polling.items()
            if loop.goes_on(self._clock.now) and not loop.latest.posted.finished
        }
        return between_polls | self.blocked

    def all_wait_or_poll(self, fewest_polls: int) -> bool:
        """Return whether no rank is doing anything else, and loops have made that many polls."""
        now = self._clock.now
        polls = {rank: loop.polls for rank, loop in self.polling.items() if loop.goes_on(now)}
        waiting = {rank for rank, waiter in self.blocked.items() if waiter.timer is None}
        idle = self.returned.union(self.halted, polls, waiting)
        return sum(polls.values()) >= fewest_polls and len(idle) == self._count
