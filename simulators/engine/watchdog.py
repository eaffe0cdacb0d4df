"""Ending the waits that would last for ever, with an error that says why."""

import math

from simulators.engine.clock import Clock
from simulators.engine.diagnosis import Diagnosis, missing_ranks
from simulators.engine.fault_scheduler import FaultScheduler
from simulators.engine.matching import Matcher
from simulators.engine.protocol import NOT_YET
from simulators.engine.ranks import RankTable
from simulators.engine.rendezvous import PostedCall
from simulators.engine.waiting import PollingLoop
from simulators.trace.record import Record

POLLS_BETWEEN_CHECKS = 10_000
HOPELESS_POLLS = 200_000  # a loop might end by itself, so it takes this many to call it a deadlock
LONGEST_POLLING = 1e9  # simulated seconds, for a run with no timeout


class Watchdog:
    """Finds deadlocks, timeouts and polling loops that cannot end, and aborts their calls.

    A real cluster notices a deadlock only when a timeout runs out. The engine sees every rank, so
    it knows of one as soon as no event is left.
    """

    def __init__(
        self,
        clock: Clock,
        ranks: RankTable,
        matcher: Matcher,
        faults: FaultScheduler,
        record: Record,
    ) -> None:
        self._clock, self._ranks, self._matcher = clock, ranks, matcher
        self._faults, self._record = faults, record
        self._first_look: tuple[float, Diagnosis] | None = None  # with the time of that look

    def awaits_a_timeout(self) -> bool:
        """Return whether a fault has stopped the run in silence, and some call has a timeout.

        A frozen rank or a lost transfer is no mistake of the program's. So it is not reported as a
        deadlock, but left to the timeout, as on a cluster.
        """
        has_frozen_rank = len(self._ranks.halted) > len(self._matcher.crashed)
        is_silent = has_frozen_rank or self._faults.faulty_network.is_held_for_good
        return is_silent and any(each.deadline < math.inf for each in self._ranks.blocked.values())

    def end_deadlock(self) -> None:
        """Wake some of the ranks, when all are blocked. The likeliest cause is tried first."""
        self._look()
        matcher, blocked = self._matcher, self._ranks.blocked
        if matcher.blame_crashes([waiter.posted for waiter in blocked.values()]):
            return
        if matcher.abort_a_mismatch():
            return
        if willing := [rank for rank, waiter in blocked.items() if waiter.may_give_up]:
            for rank in willing:
                self._ranks.wake(rank, NOT_YET)
            return
        for posted, error in self._diagnosis().deadlocks():
            if not posted.finished:
                matcher.abort(posted, error)

    def give_up(self, posted: PostedCall, limit: float | None) -> None:
        """Abort a call that has waited for `limit` or, with None, that can never finish."""
        first_look = self._look()
        if limit is not None:
            self._matcher.abort_and_blame(posted, first_look.timeout(posted, limit))
        elif not self._matcher.blame_crashes([posted]):
            self._matcher.abort_and_blame(posted, self._diagnosis().deadlock(posted))

    def ends_polling(self, posted: PostedCall, loop: PollingLoop) -> bool:
        """Abort a call that has been polled in vain for too long, and return whether it was."""
        timeout = posted.timeout
        is_due = loop.polls and loop.polls % POLLS_BETWEEN_CHECKS == 0
        if is_due and self._is_hopeless(posted, HOPELESS_POLLS):
            self.give_up(posted, None)
        elif self._clock.now - loop.since > min(timeout, LONGEST_POLLING):
            self.give_up(posted, None if self._is_hopeless(posted, 0) else timeout)
        else:
            return False
        return True

    def record_stuck_ranks(self) -> None:
        """At the end of the run, leave in the record who was waiting for whom."""
        self._look()
        record = self._record
        if self._ranks.all_ended:
            record.stuck = []
        elif (mismatch := self._matcher.last_mismatch) and mismatch.time == self._clock.now:
            known = {rank for row in record.stuck for rank in row.ranks}
            record.stuck[:0] = [row for row in mismatch.sides if known.isdisjoint(row.ranks)]

    def _is_hopeless(self, posted: PostedCall, fewest_polls: int) -> bool:
        """Return whether the ranks that a polled call needs will never make their calls."""
        if not (needed := missing_ranks(posted, self._record)):
            return False
        return self._ranks.returned.issuperset(needed) or (
            self._ranks.all_wait_or_poll(fewest_polls)
            and self._matcher.network.is_idle
            and not self._faults.faulty_network.is_held_for_now
        )

    def _look(self) -> Diagnosis:
        """Return and record this instant as it was before any rank was woken with an error."""
        if self._first_look is None or self._first_look[0] != self._clock.now:
            diagnosis = self._diagnosis()
            self._first_look, self._record.stuck = (self._clock.now, diagnosis), diagnosis.stuck()
        return self._first_look[1]

    def _diagnosis(self) -> Diagnosis:
        ranks, faults = self._ranks, self._faults.silent_faults()
        return Diagnosis(
            ranks.waiting(), ranks.returned, self._record, faults, ranks.unfinished_calls()
        )
