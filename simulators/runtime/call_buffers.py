"""The values that go with a call. They stay on the host, out of the engine's sight."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simulators.buffers import Buffer
from simulators.calls import Call
from simulators.engine.protocol import NOT_YET, Reply
from simulators.errors import LockPoisoned, SimulatorError
from simulators.tensors import gpu
from simulators.tensors.storage import moved


class CallBuffers:
    """One rank's inputs and outputs of one call.

    When the transfer arrives, the host works out `result` from the `source` of every member. The
    rank copies that into its `targets` only when it goes on, which for an async call is at `wait`.
    """

    __slots__ = (
        "busy_before",
        "call",
        "error",
        "reply",
        "result",
        "source",
        "targets",
        "waited",
        "watches",
    )

    def __init__(self, call: Call, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        self.call, self.targets = call, outputs
        self.source = _source(call, inputs, in_place=inputs is outputs)
        self.result: Any = None
        self.error: SimulatorError | None = None
        self.reply: Reply = NOT_YET  # the engine's, once the call has succeeded
        self.busy_before = 0.0  # for how long the rank's kernels had run when it made the call
        self.waited = False
        self.watches: Sequence[Callable[[], bool]] = ()
        # Until it is waited for, the program must leave its buffers alone.
        if not (call.blocking or call.buffered):
            read_only = () if inputs is outputs else inputs
            self.watches = [
                *(buffer.watch(filled_by=self.title) for buffer in outputs),
                *(buffer.watch(filled_by=None) for buffer in read_only),
            ]

    @property
    def title(self) -> str:
        """The call, as a message names it."""
        return f"the {self.call.op} at {self.call.line}"

    def end_watches(self) -> bool:
        """Return whether the program has changed a buffer while the call was in flight."""
        watches, self.watches = self.watches, ()
        return any([has_changed() for has_changed in watches])  # noqa: C419 (each must be called)

    def checksum(self) -> int:
        """Return a checksum of the result. An RPC's message has numbers of its own, and gets 0."""
        if self.result is None or self.call.is_rpc:
            return 0
        size = sum(target.size for target in self.targets) if self.targets else None
        return zlib.crc32(moved(self.result[:size], "cpu").tobytes())

    def set_result(self, result: Any) -> None:
        """Take a result that was worked out with NumPy, whatever the call's device."""
        self.result = None if result is None else moved(result, self.call.storage)

    def write_result(self) -> None:
        """Copy the result into the targets, one after another."""
        start = 0
        for target in self.targets:
            array = target.write()  # which, even on shapes alone, counts as a write
            if self.result is not None:
                part = self.result[start : (start := start + target.size)]
                if target.kind == "cpu":
                    array[:] = part
                else:
                    with gpu.translating():
                        gpu.cupy().copyto(array, part)  # which, unlike [:], crosses GPUs

    def poison(self, error: SimulatorError) -> None:
        """Mark the targets as half written, as a real collective that is aborted leaves them."""
        never_began = isinstance(error, LockPoisoned) and error.__cause__  # an earlier abort
        if self.call.kind != "recv" and not never_began:
            for target in self.targets:
                target.poison(f"{self.title}, which ended in {type(error).__name__}")


def _source(call: Call, inputs: Sequence[Buffer], in_place: bool) -> Any:
    """Return what the rank brings, as one flat array. On shapes alone that is None."""
    # A reduction uses its sources as scratch, so it needs a copy unless they are its outputs too.
    if call.blocking and len(inputs) == 1 and (in_place or call.reduction is None):
        return inputs[0].read()
    arrays = [buffer.read() for buffer in inputs]
    if call.storage == "meta":
        return None
    if call.storage == "cpu":
        return _joined(np, arrays, call)
    with gpu.translating():
        return _joined(gpu.cupy(), arrays, call)


def _joined(xp: Any, arrays: Sequence[Any], call: Call) -> Any:
    return xp.concatenate(arrays) if arrays else xp.empty(0, call.dtype)
