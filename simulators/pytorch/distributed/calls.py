"""Making one of the lab's calls for PyTorch: on which clock, and from when."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from simulators import context, dist
from simulators.pytorch import internals
from simulators.pytorch.cuda import flights, residence
from simulators.pytorch.cuda.residence import HOST
from simulators.pytorch.distributed.buffers import TorchBuffer
from simulators.pytorch.distributed.work import (
    InFlight,
    finish_earlier,
    raising_as_pytorch,
    stream_waits,
)
from simulators.pytorch.state import TorchRank, node
from simulators.warnings import NotOnNccl


@dataclass(eq=False)
class Channel:
    """One rank's end of a group of the lab's."""

    group: dist.ProcessGroup
    number: int  # the engine's, for that group
    backends: dict[str, str]  # by kind of device, such as {"cuda": "nccl"}
    device_id: Any
    last_call: float = 0.0

    def issue(
        self,
        me: TorchRank,
        make: Callable[[bool], Any],
        inputs: Sequence[TorchBuffer],
        outputs: Sequence[TorchBuffer],
        is_async: bool,
        is_barrier: bool = False,
    ) -> list[InFlight]:
        """Call `make(async_op)` at the right time. Return the call, unless it is over already.

        NCCL queues a call on the GPU, after the current stream's work. Gloo makes it from Python,
        which first has to wait for the GPU if the tensors are there.
        """
        times, buffers = me.times, (*inputs, *outputs)
        stream = times.current
        if me.compiled:
            me.compiled.chains.write([each.tensor for each in inputs])
        times.flush()
        has_gpu_tensors = any(residence.of(each.tensor).index != HOST for each in buffers)
        is_on_gpu = self.backends.get("cuda") == "nccl" and (
            has_gpu_tensors or "cpu" not in self.backends
        )
        if "cpu" not in self.backends:
            _check_for_nccl(buffers)
        if is_on_gpu and buffers:
            _check_own_gpu(me, buffers[0])
        if is_on_gpu or has_gpu_tensors:
            times.catch_up(stream)
        earlier = [
            flight
            for side, writes in ((inputs, False), (outputs, True))
            for buffer in side
            for flight in flights.conflicts(buffer.tensor, writes)
        ]
        ready = times.time_of(stream) if is_on_gpu or has_gpu_tensors else times.now
        start = max(ready, self.last_call, *(flight.work.finish() for flight in earlier))
        start = self.last_call = max(start, me.rank.woken_at)
        for buffer in buffers:
            buffer.pack()
        has_default_clock = stream is times.default and (is_on_gpu or not node.uses_cuda)
        if has_default_clock and not is_async:
            self._block(me, make, start, outputs)
            if is_barrier:
                times.synchronize(stream)
            return []
        with times.at(start), raising_as_pytorch():
            transfer = InFlight(me, make(True), inputs, outputs, is_on_gpu)
        if is_async:
            return [transfer]
        if is_on_gpu and not is_barrier:
            stream_waits(me, transfer)
        else:
            times.block_until(transfer.finish(me.rank.now))
        return []

    def _block(
        self, me: TorchRank, make: Callable[[bool], Any], start: float, outputs: Sequence[Any]
    ) -> None:
        me.rank.move_to(start)
        try:
            with raising_as_pytorch():
                make(False)
        except Exception:
            me.times.synchronize(me.times.default)  # Python hears of it no sooner than the GPU
            raise
        for buffer in outputs:
            buffer.copy_back()
        finish_earlier(me, self.number, me.rank.dist.calls_made)


def _check_own_gpu(me: TorchRank, buffer: TorchBuffer) -> None:
    local_rank = me.rank.rank % me.rank.host.settings.gpus_per_node
    is_on_the_first = residence.of(buffer.tensor).index == 0
    if is_on_the_first and local_rank and "CUDA_VISIBLE_DEVICES" not in os.environ:
        me.rank.remark(
            'Several ranks of a node use "cuda:0". Here each has a GPU of its own, but on a real '
            "node they would share one, which NCCL refuses. Begin with "
            "torch.cuda.set_device(local_rank)."
        )


def _check_for_nccl(buffers: Sequence[TorchBuffer]) -> None:
    for tensor in (buffer.tensor for buffer in buffers):
        if (home := residence.of(tensor)).index == HOST and home.is_certain:
            context.warn(
                NotOnNccl,
                'NCCL takes no tensor on the CPU: "No backend type associated with device type '
                'cpu". Move it with x.cuda(), or ask for the backend "cpu:gloo,cuda:nccl".',
            )
        elif not tensor.is_contiguous() and not internals.is_dense(tensor):
            text = "NCCL takes only contiguous tensors. Write x = x.contiguous() first, and keep x."
            context.warn(NotOnNccl, text)
