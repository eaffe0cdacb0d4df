"""A rank's own simulated time: how its work moves that on, and what it writes down about it."""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from types import FrameType
from typing import NamedTuple

from simulators.calls import Call
from simulators.context import RECOMPUTATION
from simulators.engine.protocol import Exit, Pause, Poll, Reply, Wait
from simulators.errors import InvalidOperation
from simulators.op_costs.burst import Burst
from simulators.op_costs.contention import Contention
from simulators.op_costs.figures import job_figures, launch_seconds
from simulators.op_costs.launches import LaunchQueue
from simulators.op_costs.work import Work, flops_of
from simulators.runtime.gpu_memory import RankMemory
from simulators.runtime.host_state import HostState
from simulators.runtime.interrupts import Unwind
from simulators.runtime.rank_faults import RankFaults
from simulators.tensors.devices import Device
from simulators.trace.record import MetricRow, SpanRow

CHARGES_BETWEEN_PAUSES = 10_000


class OpSpan(NamedTuple):
    """A stretch of tensor ops that is under way. Ops are too many for each to have a span."""

    start: float
    line: str
    phase: str | None
    flops: defaultdict[int, float]  # by the size of the dtype, on which the GPU's peak depends


class RankClock:
    """The part of a `Rank` that keeps its time.

    Computing needs nobody else, so it only adds to `now`, and the rank runs ahead of the engine.
    The methods that `context.RunningRank` lists are explained there.
    """

    def __init__(self, rank: int, host: HostState, faults: RankFaults | None) -> None:
        self.rank, self.host, self._faults = rank, host, faults
        self.now = 0.0
        self.hub = host.hub  # the greenlet to which it switches when it parks
        self.program = host.hub  # the one whose stack has the user's code, once there is one
        self.task_line: str | None = None  # where that was started, if it is a background task
        self.woken_at = 0.0  # the engine's time. No request can be made for an earlier one.
        self.halted = False
        self.phase: str | None = None
        self.allows_tf32 = False
        self.shapes_only = host.settings.device.kind == "meta"
        self.contention = Contention(job_figures().contention if host.is_measured else 0)
        self._next_steps: Counter[str] | None = None  # of each metric
        self._span_depth = self._charges = 0
        self._op_span: OpSpan | None = None

    def line(self, frame: FrameType | None = None) -> str:
        return self.host.lines.of_frame(frame or sys._getframe(1), self.task_line)

    @cached_property
    def memory(self) -> RankMemory:
        """The ledger of its GPU. A rank that makes no tensor never needs one."""
        host, capacity = self.host, self.host.settings.gpu.memory
        ledger = RankMemory(self.rank, capacity, lambda: self.now, host.collector, self._faults)
        return host.memories.setdefault(self.rank, ledger)

    def charge(self, seconds: float, name: str = "compute") -> None:
        if math.isinf(self.now + seconds):
            raise InvalidOperation(
                f"Simulated time overflows on rank {self.rank}: {self.now:g} s and {seconds:g} s "
                "more are beyond the largest float. Check the size and the unit of each duration "
                "and speed."
            )
        self._end_op_span()
        if self._faults:
            self._faults.draw_slowdowns()
        start, line, counts = self.now, self.line(), not self.halted
        try:
            self._advance(seconds)
        finally:
            if counts:
                self._write_span("compute", name, start, line, self.phase)
        if self.host.keeps_in_step:
            self.pause()

    @cached_property
    def launches(self) -> LaunchQueue:
        """The clock of its Python thread. By the roofline, a launch takes no time."""
        return LaunchQueue(launch_seconds() if self.host.is_measured else 0)

    def work(
        self,
        work: Work,
        nbytes: float,
        itemsize: int,
        device: Device,
        launched: float | None = None,
    ) -> None:
        """`launched` is when the op was queued, if the caller keeps `launches` itself."""
        span = self._op_span
        if span is None or span.phase != self.phase:
            span = self._begin_op_span(self.phase, self.line())
        if device.has_own_speed:  # its FLOPs are not the GPU's, and do not count towards MFU
            self._advance(device.roofline(self.host.settings.gpu, flops_of(work), nbytes, itemsize))
            return
        seconds = self.host.op_seconds(work, nbytes, itemsize, self.allows_tf32)
        span.flops[itemsize] += flops_of(work)
        if self.host.kernels and nbytes:
            idle = max((self.launches.launch() if launched is None else launched) - self.now, 0)
            self._advance(idle + self.contention.run(self.now + idle, seconds))
            if launched is None:
                self.launches.ends_at(self.now)
        else:
            self._advance(seconds)

    def work_through(self, burst: Burst) -> None:
        """Spend the time of many ops at once."""
        span, launches = self._op_span, self.launches
        if span is None or span.phase != burst.phase:
            span = self._begin_op_span(burst.phase, burst.line)
        for itemsize, flops in burst.flops.items():
            span.flops[itemsize] += flops
        idle = max(launches.now + burst.from_idle - burst.seconds - self.now, 0)
        self._advance(idle + self.contention.run(self.now + idle, burst.seconds))
        launches.launch_many(burst.kernels, burst.launching, self.now)

    def wait_for_gpu(self) -> None:
        self.launches.block_until(self.now)

    def record(self, name: str, value: float, step: int | None) -> None:
        next_steps = self._next_steps = self._next_steps or Counter()
        step = next_steps[name] if step is None else step
        next_steps[name] = step + 1
        if not self.halted:
            self.host.record.metrics.append(MetricRow(self.rank, name, step, self.now, value))

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        self._end_op_span()
        start, line, counts = self.now, self.line(), not self.halted
        self._span_depth += 1
        try:
            yield
        finally:
            self._end_op_span()
            self._span_depth -= 1
            if counts:
                self._write_span("span", name, start, line)

    def pause(self) -> None:
        """Let the other ranks catch up with this one's time."""
        now = self.now
        self.park(Pause(self.rank, max(now, self.woken_at)))
        self.now = now

    def stand_aside(self) -> None:
        """Do nothing until no other rank can go on."""
        self._end_op_span()
        self.park(Pause(self.rank, self.now, stands_aside=True))

    def move_to(self, time: float) -> None:
        """Set the clock, with no work done. It goes back where a rank has several streams."""
        if time != self.now:
            self._end_op_span()
            self.now = time

    def remark(self, note: str) -> None:
        """Add to `run.notes`."""
        self.host.record.notes[note] = None

    def _advance(self, seconds: float) -> None:
        if self._faults:
            self._advance_under_faults(self._faults, seconds, on_gpu=True)
        else:
            self.now += seconds
        self._charges += 1
        if self._charges >= CHARGES_BETWEEN_PAUSES:
            # A rank that never blocks must not keep another's failure from ending the run.
            self.pause()

    def _advance_under_faults(self, faults: RankFaults, seconds: float, on_gpu: bool) -> None:
        """Do `seconds` of work, slowed or cut short by faults. With none, only sit out a freeze.

        If a fault of this rank waits for something elsewhere, the rank cannot know whether it has
        begun. So it lets the engine catch up with the end of the work, and then reckons again.
        """
        start = engine_time = self.now
        while True:
            end = faults.end_of_work(start, seconds)
            failure = faults.kernel_failure(start, end) if on_gpu else None
            self.now = max(engine_time, failure.start if failure else end)
            is_halted = self.now >= faults.halts_at
            # After a freeze it lets the others go first, so that it is late for the real files too.
            must_wait = faults.wait_for_others or faults.has_thawed(engine_time, self.now)
            if not is_halted and (self.now == engine_time or not must_wait):
                break
            engine_time = self.now
            self.pause()  # a rank that is halted is never woken
        if failure:
            failure.took_effect(self.now)
            raise failure.fault.error(self.line())

    def park(self, request: Call | Wait | Poll | Pause | Exit) -> Reply:
        """Leave a request for the engine, and switch to the host until the reply has come."""
        self.host.outbox.append(request)
        self._charges = 0
        try:
            reply: Reply = self.hub.switch()
        except Unwind as unwinding:
            unwinding.raise_again_later()
            raise
        self.woken_at = self.now if self.now > request.time else request.time
        return reply

    def _begin_op_span(self, phase: str | None, line: str) -> OpSpan:
        if self._op_span is None and self._faults:
            self._faults.draw_slowdowns()
        self._end_op_span()
        span = self._op_span = OpSpan(self.now, line, phase, defaultdict(float))
        return span

    def _end_op_span(self) -> None:
        if self._op_span and self._op_span.start < self.now:
            start, line, phase, flops = self._op_span
            name, model_time = RECOMPUTATION if phase == RECOMPUTATION else "tensor ops", None
            if phase in ("forward", "backward"):  # the time of the model's own FLOPs, for MFU
                roofline = self.host.settings.gpu.roofline
                model_time = sum(roofline(count, 0, size) for size, count in flops.items())
            self._write_span("compute", name, start, line, phase, sum(flops.values()), model_time)
        self._op_span = None

    def _write_span(
        self,
        kind: str,
        name: str,
        start: float,
        line: str,
        phase: str | None = None,
        flops: float | None = None,
        model_time: float | None = None,
    ) -> None:
        place = self.rank, kind, name, start, self.now, self._span_depth, line
        phase = "backward" if phase == RECOMPUTATION else phase
        self.host.record.spans.append(SpanRow(*place, None, flops, phase, model_time))
