"""Several things that wait on one rank: its program, RPC handlers and the callbacks of futures.

PyTorch gives each of these a thread. Here each is a task, which is a greenlet that runs until it
has to wait. So the tasks of a rank never overlap, and they share its clock. They are scheduled as
in any event loop: run all that are ready, and then ask the engine which calls have finished.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass, field

from greenlet import getcurrent, greenlet

from simulators.calls import Call
from simulators.engine.protocol import NOT_YET, FinishedCalls, Poll, Reply, Wait, WatchCall
from simulators.errors import Deadlock, WorkError
from simulators.runtime.interrupts import unwind
from simulators.runtime.rank_clock import RankClock

SUSPENDED = object()  # what a task that waits says to the scheduler


@dataclass(slots=True, eq=False)
class RankTask:
    """A call stack, with the state of the rank that is its own."""

    greenlet: greenlet
    line: str | None = None  # where the program started it
    if_forgotten: str | None = None
    phase: str | None = None


@dataclass(slots=True, eq=False)
class WatchedCall:
    """A call of whose end the engine will tell, with the tasks that wait for it."""

    waiters: "list[Waiter]" = field(default_factory=list)
    reply: Reply = NOT_YET
    moved: tuple[float, float] | None = None


@dataclass(slots=True, eq=False)
class Waiter:
    """A task's wait for a call, or its poll of one."""

    task: RankTask
    request: Wait | Poll
    is_over: bool = False


class TaskScheduler:
    """The implementation of `context.Tasks`. It runs on the program's stack, whenever that waits.

    The engine knows of one wait for each rank. It is told of the most urgent one, and cuts that
    short when any watched call finishes. A scheduler with nothing to do is false, and the rank then
    speaks to the engine directly.
    """

    def __init__(self, rank: RankClock, fresh: Context) -> None:
        """As a new thread would, each task starts with the `fresh` context variables."""
        self._rank, self._fresh = rank, fresh
        self._program = self._current = RankTask(getcurrent())
        self._tasks: dict[RankTask, None] = {}
        self._ready: deque[RankTask] = deque()
        self._watched: dict[int, WatchedCall] = {}  # by the call's index
        self._waiters: list[tuple[tuple[float, ...], Waiter]] = []  # a heap, by urgency
        self._serial = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._tasks or self._watched)

    def start(self, function: Callable[[], None], if_forgotten: str | None) -> None:
        stack = greenlet(function, self._program.greenlet)
        stack.gr_context = self._fresh.copy()
        task = RankTask(stack, self._rank.line(), if_forgotten)
        self._tasks[task] = None
        self._ready.append(task)

    def waker(self) -> Callable[[object], None]:
        task = self._current
        return lambda _: self._ready.append(task)

    def suspend(self) -> None:
        if self._current is not self._program:
            self._program.greenlet.switch(SUSPENDED)
            return
        line = self._rank.line()
        while not self._run_ready():
            self._ask_engine(line, polls=False)

    def catch_up(self) -> None:
        if self._current is self._program:
            self._run_ready()
            self._ask_engine(self._rank.line(), polls=True)
            self._run_ready()
        elif waiter := self._most_urgent():
            self._await(Poll(self._rank.rank, self._rank.now, waiter.request.call, ""), -math.inf)

    def wait(self, request: Wait | Poll, call: Call) -> tuple[Reply, tuple[float, float] | None]:
        """Let other tasks run until the request has its answer. Return it as a `Wakeup` has it."""
        if isinstance(request, Poll) or request.may_give_up:
            deadline = -math.inf
        elif request.limit is not None:
            deadline = request.time + request.limit
        else:  # the engine itself sees to the timeout of an RPC
            deadline = math.inf if call.is_rpc else request.time + call.timeout
        # With no deadline, the most urgent wait is the one that best explains a hang.
        is_background = self._current is not self._program
        watched = self._await(request, deadline, call.is_listening, not call.is_rpc, is_background)
        if watched.reply != NOT_YET:
            self._watched.pop(call.index, None)
        return watched.reply, watched.moved

    def check_all_have_ended(self) -> None:
        """Raise if the program returns while a task that it should have waited for goes on."""
        if any(task.if_forgotten for task in self._tasks):
            self.catch_up()
        for task in self._tasks:
            if task.if_forgotten:
                raise WorkError(f"Rank {self._rank.rank} {task.if_forgotten}")

    def close(self) -> None:
        """End the tasks that are left, so that their `finally` blocks run."""
        rank = self._rank
        hub, rank.hub = rank.hub, getcurrent()
        requests = len(rank.host.outbox)
        for task in list(self._tasks):
            self._current = task
            unwind(task.greenlet)
        del rank.host.outbox[requests:]
        rank.hub, self._current = hub, self._program

    def _await(self, request: Wait | Poll, *urgency: float) -> WatchedCall:
        rank, task = self._rank, self._current
        if (watched := self._watched.get(request.call)) is None:
            watched = self._watched[request.call] = WatchedCall()
            rank.host.outbox.append(WatchCall(rank.rank, rank.now, request.call))
        if watched.reply == NOT_YET:
            watched.waiters.append(waiter := Waiter(task, request))
            heapq.heappush(self._waiters, ((*urgency, next(self._serial)), waiter))
            try:
                while not waiter.is_over:
                    self.suspend()
            finally:  # another task's error may have been raised here
                waiter.is_over = True
                watched.waiters.remove(waiter)
        return watched

    def _wake(self, waiter: Waiter) -> None:
        if not waiter.is_over:
            waiter.is_over = True
            self._ready.append(waiter.task)

    def _run_ready(self) -> bool:
        """Run tasks until it is the program's turn, and return whether that has come."""
        while self._ready:
            if (task := self._ready.popleft()) is self._program:
                return True
            if task in self._tasks:
                self._run(task)
        return False

    def _run(self, task: RankTask) -> None:
        """Run a task until it waits or ends. An error that it does not catch is the program's."""
        rank, program = self._rank, self._program
        hub, program.phase = rank.hub, rank.phase
        self._switch_to(task, hub=program.greenlet)
        try:
            outcome = task.greenlet.switch()
            while outcome is not SUSPENDED and not task.greenlet.dead:  # it has made a `Pause`
                outcome = task.greenlet.switch(hub.switch())
        finally:
            if task.greenlet.dead:
                self._tasks.pop(task, None)
            task.phase = rank.phase
            self._switch_to(program, hub)

    def _switch_to(self, task: RankTask, hub: greenlet) -> None:
        rank, self._current = self._rank, task
        rank.hub, rank.program = hub, task.greenlet
        rank.phase, rank.task_line = task.phase, task.line

    def _most_urgent(self) -> Waiter | None:
        if len(self._waiters) > 4 * len(self._watched):  # most of them are over
            self._waiters = sorted(entry for entry in self._waiters if not entry[1].is_over)
        while self._waiters and self._waiters[0][1].is_over:
            heapq.heappop(self._waiters)
        return self._waiters[0][1] if self._waiters else None

    def _ask_engine(self, line: str, polls: bool) -> None:
        """Park the rank until some task can go on, or with `polls` only see whether one can."""
        rank = self._rank
        if (waiter := self._most_urgent()) is None:
            if polls:
                return
            raise Deadlock(
                math.inf,
                message=f"The future that rank {rank.rank} waits for at {line} can never be "
                "complete: the rank has no call under way, and serves no RPCs. Call set_result() "
                "before wait().",
            )
        request = waiter.request
        if isinstance(request, Poll):
            request = request._replace(time=rank.now, line=line)
        elif polls:
            request = Poll(rank.rank, rank.now, request.call, line)
        else:
            request = request._replace(time=rank.now, line=line, began=request.time)
        reply = rank.park(request)
        if isinstance(reply, FinishedCalls):
            for index, answer, moved in reply.calls:
                watched = self._watched[index]
                watched.reply, watched.moved = answer, moved
                for each in watched.waiters:
                    self._wake(each)
        if isinstance(waiter.request, Poll) or (reply == NOT_YET and not polls):
            self._wake(waiter)
