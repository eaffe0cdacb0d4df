"""The main loop: let ranks run until they block, move time on, and wake those that can go on."""

import math
from collections.abc import Callable, Sequence

from simulators.calls import Call
from simulators.engine.clock import Clock, Priority
from simulators.engine.fault_scheduler import FaultScheduler
from simulators.engine.fold import Fold
from simulators.engine.folded_matching import FoldedMatcher
from simulators.engine.matching import Matcher
from simulators.engine.protocol import (
    NOT_YET,
    Exit,
    Host,
    Pause,
    Poll,
    TriggerFault,
    Wait,
    Wakeup,
    WatchCall,
)
from simulators.engine.ranks import RankTable
from simulators.engine.rendezvous import PostedCall
from simulators.engine.waiting import PollingLoop
from simulators.engine.watchdog import Watchdog
from simulators.errors import InvalidOperation, SimulatorError
from simulators.faults.base import Fault
from simulators.faults.injection import Injection
from simulators.network.topology import Topology
from simulators.trace.record import Record


class Engine:
    """A discrete-event simulation of one run.

    The engine and its `host` take turns. The host runs the ranks that are ready, each until it has
    to wait, and returns their requests. Since a rank's computing only moves its own clock on, a
    request may lie in the engine's future, and so it becomes an event. The engine then goes through
    the events in order of time until some rank can go on.

    The `Matcher` sees a call through from there, the `Watchdog` ends waits that would last for
    ever, and the `FaultScheduler` starts and ends faults.
    """

    def __init__(
        self,
        host: Host,
        topology: Topology,
        world_size: int,
        record: Record,
        injections: Sequence[Injection[Fault]] = (),
        fold: Fold | None = None,
    ) -> None:
        self._host, self._probe = host, record.probe
        self.clock = clock = Clock()
        self.ranks = RankTable(fold.simulated if fold else range(world_size), clock, record)
        parts = clock, host, topology, world_size, record, self._on_finish
        self._matcher = FoldedMatcher(fold, *parts) if fold else Matcher(*parts)
        self.crashed = self._matcher.crashed
        self._faults = FaultScheduler(
            injections, clock, self._matcher.network, topology, self._is_alive, self._halt
        )
        if injections:
            self._matcher.faulty_network = self._faults.faulty_network
        self._watchdog = Watchdog(clock, self.ranks, self._matcher, self._faults, record)
        self._failure: Exit | None = None
        self._aside: set[int] = set()  # the ranks that wait for something outside the simulation

    def run(self, between_turns: Callable[[], None]) -> Exit | None:
        """Run until every rank has ended. If one raises an exception, stop and return its exit."""
        clock, ranks, faults, watchdog = self.clock, self.ranks, self._faults, self._watchdog
        while not (self._failure or ranks.all_ended):
            event = clock.peek()
            next_time = event.time if event else math.inf
            if faults.next_time <= clock.now:
                # A fault comes before all else in its instant.
                faults.step()
            elif ranks.ready and (
                event is None or next_time > clock.now or event.priority > Priority.REQUEST
            ):
                # Ranks run once this instant's transfers have arrived, so that they go in one
                # batch, and before its decisions, which their next calls could affect.
                between_turns()
                self._resume()
            elif event is None and self._aside:
                ranks.ready += [Wakeup(rank, clock.now, None) for rank in sorted(self._aside)]
                self._aside.clear()
            elif event is None and not watchdog.awaits_a_timeout():
                # Nothing is left to happen, and yet some ranks have not returned.
                watchdog.end_deadlock()
            elif late := ranks.deadlines.first_before(
                min(next_time, faults.next_time), ranks.blocked
            ):
                clock.now = late.deadline
                watchdog.give_up(late.posted, late.posted.timeout)
            elif next_time < faults.next_time:
                clock.step()
            elif faults.next_time < math.inf:
                clock.now = faults.next_time
            else:
                raise InvalidOperation(
                    f"Simulated time overflows after {clock.now:g} s: the next event is beyond "
                    "the largest float. Check the size and the unit of each duration, speed "
                    "and fault."
                )
        return self._failure

    def end_time(self, failure: Exit | None) -> float:
        """Return when the run ended. A rank that the wall timeout stopped may be far ahead."""
        return max(self.clock.now, failure.time if failure else 0)

    def close(self) -> None:
        """Record which ranks were stuck at the end, and the calls that were left unfinished."""
        self._watchdog.record_stuck_ranks()
        unfinished = self.ranks.unfinished_calls()
        for rank in list(self.ranks.blocked):
            self.ranks.wake(rank, None)
        self._matcher.fail(unfinished, None)

    def _resume(self) -> None:
        """Have the host run the ranks that are ready, and schedule what they ask for."""
        ready, self.ranks.ready = self.ranks.ready, []
        at, requests = self.clock.at, self._host.resume(ready)
        if self._probe:
            self._probe.entries += requests
        for request in requests:
            match request:
                case Call():
                    at(request.time, Priority.REQUEST, self._on_call, request, request.rank)
                case Wait():
                    at(request.time, Priority.REQUEST, self._on_wait, request, request.rank)
                case Poll():
                    at(request.time, Priority.ANSWER, self._on_poll, request, request.rank)
                case WatchCall():
                    at(request.time, Priority.REQUEST, self._on_watch, request, request.rank)
                case Pause():
                    at(request.time, Priority.REQUEST, self._on_pause, request, request.rank)
                case TriggerFault():
                    self._faults.trigger(request.injection, request.time)
                case Exit(error=None):
                    at(request.time, Priority.REQUEST, self._on_exit, request, request.rank)
                case Exit():
                    is_blamed = self._matcher.blamed_at.get(request.rank) == request.time
                    priority = Priority.FAIL_FIRST if is_blamed else Priority.FAIL
                    at(request.time, priority, self._on_exit, request, request.rank)

    def _on_call(self, call: Call) -> None:
        ranks, posted = self.ranks, PostedCall(call, call.peer, self._matcher.timeout_of(call))
        if ranks.polling:
            ranks.polling.pop(call.rank, None)
        if call.blocking:
            ranks.block(posted, call.line, call.time)
        else:
            ranks.async_calls.setdefault(call.rank, {})[call.index] = posted
        if call.is_rpc and (end := call.time + call.timeout) < math.inf:
            posted.expiry = self.clock.at(end, Priority.ANSWER, self._on_expiry, posted, call.rank)
        if call.kind == "abort":
            self._matcher.abort_group(posted, ranks.unfinished_calls())
        elif call.kind == "set_timeout":
            self._matcher.set_timeout(posted)
            for each in ranks.unfinished_calls():
                ranks.change_timeout(each, self._matcher.timeout_of(each.call))
        else:
            self._matcher.post(posted)

    def _on_expiry(self, posted: PostedCall) -> None:
        self._watchdog.give_up(posted, posted.timeout)

    def _on_watch(self, watch: WatchCall) -> None:
        posted = self.ranks.async_calls[watch.rank][watch.call]
        posted.is_watched = True
        if posted.finished:
            self._on_finish(posted)

    def _on_wait(self, wait: Wait) -> None:
        posted = self.ranks.async_calls[wait.rank][wait.call]
        began = wait.time if wait.began is None else wait.began
        is_timed = wait.limit is None and not posted.call.is_rpc
        waiter = self.ranks.block(posted, wait.line, began if is_timed else None)
        waiter.may_give_up, waiter.idle_from = wait.may_give_up, wait.idle_from
        if wait.any_of:
            waiter.any_of = [self.ranks.async_calls[wait.rank][each] for each in wait.any_of]
            posted = min(waiter.any_of, key=lambda each: (not each.finished, each.finished_at))
        if wait.rank in self.ranks.unreported:
            self.ranks.report_finished(wait.rank)
        elif posted.finished:
            self._on_finish(posted)
        elif wait.limit is not None and wait.limit < math.inf:
            end = max(began + wait.limit, wait.time)
            waiter.timer = self.clock.at(end, Priority.ANSWER, self._on_limit, wait, wait.rank)

    def _on_limit(self, wait: Wait) -> None:
        """A wait's own limit has passed. A collective is aborted, and other calls stay posted."""
        posted = self.ranks.blocked[wait.rank].posted
        if posted.call.is_message or posted.call.request or posted.call.is_storage:
            self.ranks.wake(wait.rank, NOT_YET)
        else:
            self._watchdog.give_up(posted, wait.limit)

    def _on_poll(self, poll: Poll) -> None:
        posted, now = self.ranks.async_calls[poll.rank][poll.call], self.clock.now
        if poll.cancels:
            self._matcher.cancel(posted)
        waiter = self.ranks.block(posted, poll.line, timed_from=None)
        if poll.rank in self.ranks.unreported:
            self.ranks.report_finished(poll.rank)
            return
        if posted.finished:
            self._on_finish(posted)
            return
        loop = self.ranks.polling.setdefault(poll.rank, PollingLoop(now, waiter))
        loop.latest = waiter
        if (
            posted.call.like_mpi
            and self.ranks.all_wait_or_poll(0)
            and self._matcher.network.is_idle
        ):
            # Such a loop may be doing work that takes no simulated time. With nothing to wait for,
            # ever longer pauses would only rush it into its timeout.
            loop.idle_since = now
        if not self._watchdog.ends_polling(posted, loop):
            waiter.polling = True
            answer_at = now + loop.backoff(poll.call, now)
            waiter.timer = self.clock.at(answer_at, Priority.ANSWER, self._say_not_yet, poll.rank)

    def _say_not_yet(self, rank: int) -> None:
        self.ranks.polling[rank].answered_at = self.clock.now
        self.ranks.wake(rank, NOT_YET)

    def _on_pause(self, pause: Pause) -> None:
        if pause.stands_aside:
            self._aside.add(pause.rank)
        else:
            self.ranks.ready.append(Wakeup(pause.rank, self.clock.now, None))

    def _on_exit(self, request: Exit) -> None:
        if request.error is not None:
            self._failure = request
            return
        self.ranks.returned.add(request.rank)
        # A message that it stopped waiting for, and that nobody has matched, leaves with it.
        own = self.ranks.async_calls.get(request.rank, {}).values()
        gone = [p for p in own if not (p.finished or p.rendezvous or p.call.buffered)]
        self._matcher.fail(gone, None)

    def _on_finish(self, posted: PostedCall) -> None:
        """A call has succeeded or failed. Its rank goes on if it is waiting for that."""
        ranks, rank = self.ranks, posted.call.rank
        if posted.call.buffered:  # its rank will never ask after it
            del ranks.async_calls[rank][posted.call.index]
            receive = ranks.async_calls[rank].get(posted.call.reply_call)
            if receive and not receive.finished and isinstance(posted.reply, SimulatorError):
                self._matcher.fail([receive], posted.reply)
        if posted.expiry:
            posted.expiry.cancel()
        if posted.is_watched:
            ranks.unreported.setdefault(rank, []).append(posted)
        if (waiter := ranks.blocked.get(rank)) is None:
            return
        if posted.is_watched:
            ranks.report_finished(rank)
        elif posted in waiter.any_of:
            waiter.posted = posted
            ranks.wake(rank, posted.call.index)
        elif waiter.posted is posted:
            if not posted.call.blocking:
                ranks.async_calls[rank].pop(posted.call.index, None)
                ranks.polling.pop(rank, None)
            ranks.wake(rank, posted.reply)
        elif waiter.polling and waiter.timer:
            # Its loop may poll this call next, so its pause between two polls ends now.
            waiter.timer.cancel()
            waiter.timer = self.clock.at(self.clock.now, Priority.ANSWER, self._say_not_yet, rank)

    def _is_alive(self, rank: int) -> bool:
        return rank not in self.ranks.returned and rank not in self.crashed

    def _halt(self, rank: int, crashed: bool) -> None:
        self.ranks.halt(rank)
        self._aside.discard(rank)
        if crashed:
            self._matcher.crash(rank, self.ranks.unfinished_calls())
