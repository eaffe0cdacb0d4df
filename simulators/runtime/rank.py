"""One rank: a greenlet that runs the user's function, and parks whenever it needs the engine."""

import contextvars
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from greenlet import greenlet

from simulators import context
from simulators.buffers import Buffer
from simulators.calls import Call, DistState
from simulators.engine.protocol import NOT_YET, Exit, Poll, Reply, TriggerFault, Wait
from simulators.errors import InProcessError, SimulatorError, SimulatorWarning, WorkError
from simulators.hazards.ordering import Point
from simulators.runtime import journal
from simulators.runtime.call_buffers import CallBuffers
from simulators.runtime.host_state import HostState
from simulators.runtime.interrupts import OutOfTime, Unwind
from simulators.runtime.rank_clock import RankClock
from simulators.runtime.rank_faults import RankFaults
from simulators.runtime.tasks import TaskScheduler
from simulators.tensors import devices, graph, memory
from simulators.tensors.ops import random
from simulators.tensors.storage import warn_of_early_read
from simulators.trace.probe import FaultPlace, FileUse, ResultDigest
from simulators.warnings import EarlySynchronize
from simulators.warnings.log import Judge


class Rank(RankClock):
    """The implementation of `context.RunningRank`: a rank's clock, with its calls.

    A greenlet is a call stack that runs only when something switches to it. A rank that makes a
    blocking call leaves a request for the engine and switches back to its host. To the program that
    looks like an ordinary function call, which returns once the host has switched here again.
    """

    def __init__(
        self, rank: int, host: HostState, program: Callable[[int], Any], faults: RankFaults | None
    ) -> None:
        super().__init__(rank, host, faults)
        self.world_size, self.backend = host.settings.world_size, host.settings.backend
        self.dist = DistState(host.settings.timeout, run=host.dist)
        self.open_calls: dict[int, CallBuffers] = {}  # by index, until the rank has the reply
        self.buffered: dict[int, CallBuffers] = {}  # its buffered sends, until they are delivered
        self.result: Any = None
        self.error: BaseException | None = None
        self.line_at_fault: str | None = None  # for a failure whose traceback does not show it
        self.printed: list[str] = []
        self.idle_from: float | None = None  # see `protocol.Wait`
        self.moved: tuple[float, float] | None = None  # see `protocol.Wakeup`
        self._being_filled: dict[int, CallBuffers] = {}  # by the id of an async call's output
        self._program, self._probing = program, host.settings.probing
        self._tasks: TaskScheduler | None = None
        self.greenlet = self.program = greenlet(self._main, host.hub)
        with journal.keeping(self._probing and self._probing.journal):
            self.greenlet.gr_context = contextvars.copy_context()

    @property
    def tasks(self) -> TaskScheduler:
        """The scheduler of its background tasks. Most ranks never need one."""
        if self._tasks is None:
            self._tasks = TaskScheduler(self, self._fresh_context)
        return self._tasks

    # Calls.

    def call(self, call: Call, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Reply:
        if self._tasks:  # the call blocks only the task that makes it, and not the rank
            call.blocking = False
            self.start(call, inputs, outputs)
            return self.wait(self.open_calls[call.index], None, line=call.line)
        buffers = self._open(call, inputs, outputs)
        return self._ask(call, buffers)

    def start(
        self, call: Call, inputs: Sequence[Buffer], outputs: Sequence[Buffer]
    ) -> "StartedCall":
        buffers = self._open(call, inputs, outputs)
        self._being_filled.update((id(each.value), buffers) for each in outputs if each.size)
        self.host.outbox.append(call)  # the engine hears of it when this rank next parks
        return StartedCall(self, buffers)

    def submit(self, call: Call, inputs: Sequence[Buffer]) -> CallBuffers:
        """Make a call whose result has no fixed size, and so stays in the returned buffers."""
        buffers = self._open(call, inputs, [])
        if call.blocking:
            self._ask(call, buffers)
        else:
            self.host.outbox.append(call)
        if call.buffered:
            self.buffered[call.index] = self.open_calls.pop(call.index)
        return buffers

    def wait(
        self, buffers: CallBuffers, limit: float | None, may_give_up: bool = False, line: str = ""
    ) -> Reply:
        """Park until an async call has finished, or for `limit` seconds."""
        buffers.waited = True
        index, line = buffers.call.index, line or self.line()
        request = Wait(self.rank, self.now, index, line, limit, may_give_up, self.idle_from)
        return self._ask(request, buffers)

    def wait_for_any(self, calls: tuple[int, ...]) -> Reply:
        """Park until one of these async calls can be waited for at once, and return its index."""
        self._end_op_span()
        return self.park(Wait(self.rank, self.now, calls[0], self.line(), None, any_of=calls))

    def poll(self, buffers: CallBuffers, cancels: bool = False) -> Reply:
        """Ask the engine whether an async call has finished."""
        request = Poll(self.rank, self.now, buffers.call.index, self.line(), cancels)
        return self._ask(request, buffers)

    def abort(self, error: BaseException) -> None:
        """End the run with this error, which the program cannot catch."""
        self.error, self.line_at_fault = error, self.line()
        self.park(Exit(self.rank, self.now, error))

    def synchronize(self) -> None:
        for buffers in list(self.open_calls.values()):
            call = buffers.call
            if call.is_rpc or call.is_storage or call.index not in self.open_calls:
                continue  # it is none of the GPU's, or a task has waited for it in the meantime
            if self.wait(buffers, None, may_give_up=True) == NOT_YET:
                self.warn(
                    EarlySynchronize,
                    f"On a GPU this would hang. It waits for {buffers.title}, which can finish "
                    "only once the ranks go on. Synchronize before that call, or after its match.",
                )
                break
        self.wait_for_gpu()

    def shares(self, array: Any) -> bool:
        return self.host.is_shared(array)

    def _open(self, call: Call, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> CallBuffers:
        if self._being_filled:  # a tensor notices that it is read in flight, but an array cannot
            for buffer in inputs:
                if earlier := self._being_filled.get(id(buffer.value)):
                    warn_of_early_read(earlier.title)
        if self._faults:  # the call may set a fault off, and so be put off or never made
            self._end_op_span()
            self._set_faults_off(self._faults, call)
            self._advance_under_faults(self._faults, 0, on_gpu=True)
            call.time = self.now
        buffers = self.open_calls[call.index] = CallBuffers(call, inputs, outputs)
        buffers.busy_before = self.contention.busy
        self.dist.calls_made += 1
        return buffers

    def _ask(self, request: Call | Wait | Poll, buffers: CallBuffers) -> Reply:
        """Park until the engine replies. If the call has finished, fill its outputs or raise."""
        if self._op_span:
            self._end_op_span()
        if self._tasks and not isinstance(request, Call):
            reply, self.moved = self._tasks.wait(request, buffers.call)
            if buffers.call.index not in self.open_calls:  # another task has waited for it too
                if buffers.error:
                    raise buffers.error.fresh()
                return reply
        else:
            reply = self.park(request)
        if self.moved:
            self.contention.note_transfer(*self.moved, buffers.busy_before)
        if self._faults:  # it may wake up frozen
            self._advance_under_faults(self._faults, 0, on_gpu=False)
        if reply == NOT_YET:
            return reply
        call = buffers.call
        del self.open_calls[call.index]
        if self._being_filled:
            for target in buffers.targets:
                self._being_filled.pop(id(target.value), None)
        was_changed = buffers.watches and buffers.end_watches()
        if isinstance(error := buffers.error or reply, SimulatorError):
            buffers.error = error
            buffers.poison(error)
            self._may_abandon_calls_on(call.group)
            raise error.fresh()
        if call.kind == "abort":
            self._may_abandon_calls_on(call.group)
        if was_changed:
            buffers.error = WorkError(
                f"Rank {self.rank} changed a buffer of the {call.op} that it started at "
                f"{call.line} before it waited for it at {self.line()}. Until then the buffer "
                "belongs to the call: wait first, or give each call a buffer of its own."
            )
            raise buffers.error.fresh()
        if self._probing:
            self.host.outbox.append(ResultDigest(self.rank, call.index, buffers.checksum()))
        buffers.write_result()
        buffers.reply = reply
        return reply

    def _set_faults_off(self, faults: RankFaults, event: Call | FileUse) -> None:
        for injection in faults.triggered_by(event):
            self.host.outbox.append(TriggerFault(injection.number, self.now))
            if self._probing:
                self.host.outbox.append(FaultPlace(repr(injection.given), event))

    def _may_abandon_calls_on(self, group: int) -> None:
        """Whoever recovers from an error on a group need not wait for its other calls there."""
        for other in self.open_calls.values():
            other.waited |= other.call.group == group

    # What it notes for the end of the run.

    def warn(self, category: type[SimulatorWarning], text: str, line: str | None = None) -> None:
        if not self.halted:
            self.host.warnings.add(category, line or self.line(), self.rank, text)

    def note(self, category: type[SimulatorWarning], judge: Judge, note: Any, line: str) -> None:
        if not self.halted:
            self.host.warnings.note(category, line, self.rank, judge, note)

    def note_file_access(self, path: str, is_write: bool) -> None:
        if self._faults or self._probing:
            line = self.host.lines.to_blame(sys._getframe())
            use = FileUse(self.rank, self.now, os.path.basename(path), is_write, line)
            if self._faults and self._faults.wait_for_a_file:
                self._end_op_span()
                self._set_faults_off(self._faults, use)
                self._advance_under_faults(self._faults, 0, on_gpu=False)
            if self._probing:
                self.host.outbox.append(use._replace(time=self.now))
        dist, pending = self.dist, frozenset(self.open_calls)
        point = Point(self.rank, self.now, dist.calls_made, pending, dist.has_initialized)
        self.host.files.note(point, path, is_write)

    # Its life.

    def _main(self, _: None) -> None:
        self._start_afresh()
        try:
            if self._faults:  # it may crash or be frozen from the start
                self._advance_under_faults(self._faults, 0, on_gpu=False)
            result = self._program(self.rank)
            if self.dist.background:  # as Python joins the thread that writes a checkpoint
                self.dist.background.wait()
            if self._tasks:
                self._tasks.check_all_have_ended()
            self._check_all_were_waited_for()
            self.result = result
        except (Unwind, OutOfTime, KeyboardInterrupt):  # these stop the run from outside
            raise
        except BaseException as raised:
            self.error = raised if self.error is None else self.error  # the wall timeout's stays
        finally:
            if self._tasks:
                self._tasks.close()
            self._end_op_span()
        self.host.outbox.append(Exit(self.rank, self.now, self.error))

    def _start_afresh(self) -> None:
        """Start as a new process would, whatever `with` block `sim.run` was called in."""
        context.running.set(self)
        devices.start_on(self.host.settings.device)
        random.start_stream(self.host.settings.seed, self.rank)
        graph.grad_enabled.set(True)
        graph.pack_hook.set(None)
        memory.role_of_new.set(memory.Role.UNKNOWN)
        self._fresh_context = contextvars.copy_context()

    def _check_all_were_waited_for(self) -> None:
        if forgotten := [each.call for each in self.open_calls.values() if not each.waited]:
            self.line_at_fault = forgotten[0].line
            more = f" (and {len(forgotten) - 1:,} more)" if len(forgotten) > 1 else ""
            raise WorkError(
                f"Rank {self.rank} returned without waiting for the {forgotten[0].op} that it "
                f"started at {forgotten[0].line}{more}. Keep the handle that the call returns, "
                "and call its wait()."
            )


class StartedCall:
    """The implementation of `context.AsyncCall`.

    It lets go of the call's buffers once they are filled, or it would keep their memory in use.
    """

    def __init__(self, rank: Rank, buffers: CallBuffers) -> None:
        self._rank, self.call = rank, buffers.call
        self._buffers: CallBuffers | None = buffers
        self._reply: Reply = None
        self._outputs = [weakref.ref(target.value) for target in buffers.targets]

    @property
    def outputs(self) -> list[Any]:
        return [output() for output in self._outputs]

    @property
    def source(self) -> int | None:
        if self._buffers:
            self._take(self._buffers.reply)
        return self._reply if isinstance(self._reply, int) else None

    def wait(self, limit: float | None, may_give_up: bool = False) -> bool:
        buffers = self._unfinished()
        return buffers is None or self._take(self._rank.wait(buffers, limit, may_give_up))

    def poll(self) -> bool:
        buffers = self._unfinished()
        return buffers is None or self._take(self._rank.poll(buffers))

    def _unfinished(self) -> CallBuffers | None:
        """Return the buffers, unless the call is over. If it has failed, raise its error again."""
        buffers, call = self._buffers, self.call
        if buffers is None or self._take(buffers.reply):  # `synchronize` may have waited for it
            return None
        if context.running.get() is not self._rank:
            raise InProcessError(
                f"<Work: {call.op} at {call.line}> belongs to rank {call.rank} of the run that "
                "made it."
            )
        if buffers.error and call.index not in self._rank.open_calls:
            raise buffers.error.fresh()
        return buffers

    def _take(self, reply: Reply) -> bool:
        if reply != NOT_YET:
            self._buffers, self._reply = None, reply
        return self._buffers is None
