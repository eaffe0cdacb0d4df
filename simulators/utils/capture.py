"""Running code on shapes alone once, and paying its costs many times, as with a CUDA graph.

On "meta", a layer costs the same whenever it is called, but Python needs milliseconds to find that
out. A tape keeps only the costs: bursts of kernels, and the calls between them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

from simulators import context, units
from simulators.buffers import Buffer
from simulators.calls import Call
from simulators.errors import NotSupported
from simulators.op_costs.burst import Burst
from simulators.op_costs.launches import LaunchQueue
from simulators.op_costs.work import Work, flops_of
from simulators.tensors.dtypes import uint8
from simulators.tensors.memory import Role, allocating
from simulators.tensors.ops.creation import empty


class TapedCall:
    """A call on a tape. In the block that makes the tape, it is also the call's handle."""

    def __init__(self, call: Call, steps: list[Any]) -> None:
        self.call, self.source, self._steps = replace(call, storage="meta"), call.peer, steps
        self.rest = [getattr(self.call, each.name) for each in fields(call)[3:]]  # after its time
        self.outputs: list[Any] = []
        self._is_awaited = False

    def wait(self, limit: float | None) -> bool:
        if not self._is_awaited:
            self._steps.append(TapedWait(self))
        self._is_awaited = True
        return True

    def poll(self) -> bool:
        raise NotSupported("is_completed() cannot be captured, as its answer varies. Use wait().")


@dataclass(frozen=True)
class TapedWait:
    """A wait for an async call, or with None for the GPU."""

    started: TapedCall | None


@dataclass
class Tape:
    """The costs of a block of code, which `sim.capture` has written down.

    Attributes:
        peak: The most bytes that the block held at once, over those in use when it began.
        kept: How many more bytes were in use when it ended, such as those saved for backward.
    """

    peak: int = 0
    kept: int = 0
    _steps: list[Burst | TapedCall | TapedWait] = field(default_factory=list, repr=False)

    def replay(self) -> None:
        """Spend the block's time and make its calls, while `peak` bytes are held."""
        rank: Any = context.current("Tape.replay")
        with allocating(Role.ACTIVATIONS):
            scratch = empty(self.peak, dtype=uint8)
        started = {}
        for step in self._steps:
            if isinstance(step, Burst):
                rank.work_through(step)
            elif isinstance(step, TapedCall):
                call = Call(rank.rank, rank.dist.calls_made, rank.now, *step.rest)
                if call.blocking:
                    rank.call(call, (), ())
                else:
                    started[step] = rank.start(call, (), ())
            elif step.started:
                started.pop(step.started).wait(None)
            else:
                rank.wait_for_gpu()
        del scratch

    def scaled(
        self,
        *,
        products: float = 1,
        attention: float = 1,
        others: float = 1,
        phase: str | None = None,
    ) -> "Tape":
        """Return a tape whose kernels take so many times as long, to ask "what if?".

        Args:
            products: The factor for matrix products.
            attention: The factor for flash attention.
            others: The factor for the rest, which is mostly bound by memory.
            phase: If given, only "forward", "backward" or "recomputation" is changed.
        """
        factors = {"products": products, "attention": attention, "others": others}
        if any(units.real(factor, name) < 0 for name, factor in factors.items()):
            raise ValueError(f"A kernel cannot take less than no time, but got {factors}.")
        steps = [
            step.scaled(factors)
            if isinstance(step, Burst) and phase in (None, step.phase)
            else step
            for step in self._steps
        ]
        return replace(self, _steps=steps)

    def overlapped(self, *kinds: str) -> "Tape":
        """Return a tape in which blocking collectives such as "all_gather" overlap with compute.

        Each runs beside the longer of the bursts of kernels before and after it. That is what a
        library gains by cutting a matrix product and its collective into chunks.
        """
        steps: list[Any] = []
        following = [*self._steps[1:], None]
        waits: list[TapedWait] = []
        for step, after in zip(self._steps, following, strict=True):
            if not (isinstance(step, TapedCall) and step.call.blocking and step.call.kind in kinds):
                steps += [step, *waits]
                waits = []
                continue
            call = TapedCall(replace(step.call, blocking=False), steps)
            before = max(
                (i for i, each in enumerate(steps) if not isinstance(each, TapedWait)), default=None
            )
            if before is not None and _seconds(steps[before]) > _seconds(after):
                steps.insert(before, call)
                steps.append(TapedWait(call))
            else:
                steps.append(call)
                waits.append(TapedWait(call))
        return replace(self, _steps=steps + waits)


def _seconds(step: object) -> float:
    return step.seconds if isinstance(step, Burst) else 0


@contextmanager
def capture() -> Iterator[Tape]:
    """Write down the costs of a `with` block instead of paying them, in a run on "meta".

    The block's ops take no simulated time, and its tensors are not sent. The `Tape` that it gives
    can then be replayed for every layer and micro-batch, far sooner than the code would run. A
    call on a NumPy array is also made at once, since the code may depend on its result. Wait for
    every async call inside the block.

    Example:
        >>> def program(rank):
        ...     layer, x = nn.Linear(4096, 4096), sim.empty(4096, 4096)
        ...     start = sim.now()
        ...     with sim.capture() as tape:
        ...         dist.all_reduce(layer(x).detach())
        ...     for _ in range(100):
        ...         tape.replay()
        ...     return round(sim.now() - start, 2)
        >>> sim.run(program, 2, device="meta").results
        [0.13, 0.13]
    """
    rank: Any = context.current("sim.capture")
    if not rank.shapes_only or isinstance(rank, _CapturingRank):
        raise NotSupported("sim.capture() needs a run with device='meta', and cannot be nested.")
    tape, ledger = Tape(), rank.memory
    before, earlier_peak, ledger.peak = ledger.used, ledger.peak, ledger.used
    token = context.running.set(_CapturingRank(rank, tape._steps))
    try:
        yield tape
    finally:
        context.running.reset(token)
        tape.peak, tape.kept = ledger.peak - before, ledger.used - before
        ledger.peak = max(ledger.peak, earlier_peak)


class _CapturingRank:
    """Stands in for the running rank. It writes down what takes time, and passes the rest on."""

    def __init__(self, rank: Any, steps: list[Any]) -> None:
        self._rank, self._steps = rank, steps
        self.phase, self.launches = rank.phase, LaunchQueue(rank.launches.overhead)
        self._launched = self._began = 0.0  # by the last kernel, and before the last burst

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rank, name)

    def work(self, work: Work, nbytes: float, itemsize: int, device: Any) -> None:
        host, burst = self._rank.host, self._burst()
        if device.has_own_speed:
            burst.add(0, device.roofline(host.settings.gpu, flops_of(work), nbytes, itemsize))
            return
        burst.flops[itemsize] += flops_of(work)
        if nbytes:
            self._launched, burst.kernels = self.launches.launch(), burst.kernels + 1
            burst.launching = self._launched - self._began
        burst.add(work, host.op_seconds(work, nbytes, itemsize, self.allows_tf32))

    def charge(self, seconds: float, name: str = "compute") -> None:
        self._burst().add(0, seconds)

    def _burst(self) -> Burst:
        last = self._steps[-1] if self._steps else None
        if not isinstance(last, Burst) or last.phase != self.phase:
            self._steps.append(last := Burst(self.phase, self._rank.line()))
            self._began = self._launched
        return last

    def wait_for_gpu(self) -> None:
        self._steps.append(TapedWait(None))

    synchronize = wait_for_gpu

    def call(self, call: Call, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Any:
        if call.kind != "new_group":
            self._steps.append(TapedCall(call, self._steps))
        return call.peer if call.storage == "meta" else self._rank.call(call, inputs, outputs)

    def start(self, call: Call, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> TapedCall:
        if call.storage != "meta":
            raise NotSupported("An async call can be captured only on tensors, not on arrays.")
        self._steps.append(taped := TapedCall(call, self._steps))
        return taped
