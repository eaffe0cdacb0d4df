"""Messages of any size, on the group that `init_rpc` makes. `Call.is_rpc` marks them."""

import math
import pickle
from contextlib import suppress
from typing import Any

import numpy as np

from simulators.buffers import Buffer
from simulators.calls import Call
from simulators.errors import ExecutionError, SimulatorError
from simulators.runtime.call_buffers import CallBuffers


class RpcChannel:
    """One rank's sends and receives. None of them blocks, until `wait`."""

    def __init__(self, group: int, rank: Any) -> None:
        self._group, self._rank = group, rank
        self._receives: dict[CallBuffers, None] = {}  # those that nobody has finished waiting for
        self._to_itself: dict[int, Any] = {}  # by the send's index, as these cross no link

    def describe(self, op: str, name: str | None, peer: int | None, tag: int, line: str) -> Call:
        """Return the description of a call whose `op` begins with "send" or "recv"."""
        rank = self._rank
        return Call(
            rank.rank, rank.dist.calls_made, rank.now, f"rpc.{op}", op[:4], line, self._group,
            math.inf, blocking=False, peer=peer, tag=tag, name=name, is_rpc=True,
            checksummed=True,  # a damaged pickle must not be opened
        )  # fmt: skip

    def send(self, call: Call, message: Any, nbytes: int) -> None:
        """Send plain data, for which the network is to carry `nbytes`. Nobody waits for that."""
        call.buffered, call.shape, call.numel = True, (nbytes,), nbytes
        if call.peer == call.rank:
            self._to_itself[call.index] = message
            self._submit(call, [])
        else:
            data = np.frombuffer(pickle.dumps(message, 5), np.uint8)
            self._submit(call, [Buffer(data, data.size)])

    def receive(self, call: Call) -> CallBuffers:
        """Start a receive."""
        receive = self._submit(call, [])
        receive.waited = True  # `shutdown` sees to those that the program does not wait for
        self._receives[receive] = None
        return receive

    def wait(self, receive: CallBuffers) -> tuple[Call, Any] | None:
        """Return the send that a receive meets and its message, or None if `close` comes first."""
        try:
            if receive.call.index in self._rank.open_calls:
                self._rank.wait(receive, None, line=receive.call.line)
        finally:
            self._receives.pop(receive, None)
        if not isinstance(send := receive.reply, Call):
            return None
        if send.rank == receive.call.rank:
            return send, self._to_itself.pop(send.index)
        return send, pickle.loads(receive.result.data)

    def close(self) -> None:
        """Take back the receives that have no message yet."""
        while self._receives:
            receive, _ = self._receives.popitem()
            with suppress(SimulatorError):
                self._rank.poll(receive, cancels=True)

    def _submit(self, call: Call, inputs: list[Buffer]) -> CallBuffers:
        """Repeat a call whose kernel has failed, as no program could do for a worker thread."""
        while True:
            with suppress(ExecutionError):
                buffers: CallBuffers = self._rank.submit(call, inputs)
                return buffers
