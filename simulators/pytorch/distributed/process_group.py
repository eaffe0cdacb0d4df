"""PyTorch's `ProcessGroup`, whose methods are the lab's collectives and messages.

Python and C++ both call these methods. PyTorch passes a list where a process might have several
GPUs, and numbers the peers within the group.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import islice
from traceback import walk_stack
from typing import Any

import torch

from simulators import dist
from simulators.dist.caller import Caller
from simulators.dist.messages import message
from simulators.pytorch import internals
from simulators.pytorch.distributed.buffers import TorchBuffer
from simulators.pytorch.distributed.calls import Channel
from simulators.pytorch.distributed.work import SimulatedWork
from simulators.pytorch.ops import shapes_only
from simulators.pytorch.state import running, this_rank

Tensors = list[torch.Tensor]


class SimulatedGroup(internals.PrivateGroupMethods, torch.distributed.ProcessGroup):
    """A process group of any backend."""

    def __init__(self, channel: Channel, store: Any, name: str, description: str) -> None:
        group = channel.group
        torch.distributed.ProcessGroup.__init__(self, group.rank(), group.size())
        self._channel, self._members = channel, dist.get_process_group_ranks(group)
        self._store, self._name, self._description = store, name, description
        self._coalesced: list[SimulatedWork] | None = None
        self._own: dict[str, Tensors] = {"send": [], "recv": []}  # messages to itself
        self.devices = [torch.device(kind) for kind in channel.backends]

    # What it is.

    def name(self) -> str:
        return self._channel.backends.get("cuda") or self._channel.backends["cpu"]

    def getBackendName(self) -> str:
        """C++ asks this, and would take "gloo" as a promise that it can look inside."""
        return "simulated"

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def bound_device_id(self) -> Any:
        """The `device_id` that it was made with."""
        return self._channel.device_id

    def get_group_store(self) -> Any:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self._channel.group = replace(self._channel.group, _timeout=timeout.total_seconds())

    def abort(self) -> None:
        if me := running.get():  # PyTorch also aborts its groups as the process ends
            with me.times.on_host():
                self._channel.group.abort()

    # Collectives.

    def barrier(self, opts: Any = None) -> SimulatedWork:
        return self._call(dist.barrier, [], [], opts, ())

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self._call(dist.barrier, [], [], None, (), timeout=timeout).wait()

    def broadcast(self, tensors: Tensors, opts: Any) -> SimulatedWork:
        root = opts if isinstance(opts, int) else opts.rootRank
        data = _buffers(_listed(tensors))
        sides = (data, []) if root == self.rank() else ([], data)
        work = self._call(dist.broadcast, *sides, opts, data, group_src=root)
        return SimulatedWork(work.transfers, _listed(tensors))

    def allreduce(self, tensors: Tensors, opts: Any = None) -> SimulatedWork:
        tensors = _listed(tensors)
        if tensors[0].is_sparse:
            return self._reduce_sparse(tensors[0])
        op, _ = _reduction(opts, tensors, in_place=True)
        data = _buffers(tensors)
        return self._call(dist.all_reduce, data, data, opts, data, op=op)

    def reduce(self, tensors: Tensors, opts: Any) -> SimulatedWork:
        op, _ = _reduction(opts, tensors, in_place=True)
        data, root = _buffers(tensors), opts.rootRank
        outputs = data if root == self.rank() else []
        return self._call(dist.reduce, data, outputs, opts, data, op=op, group_dst=root)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> SimulatedWork:
        own, *parts = _buffers([*inputs, *(outputs[0] if outputs else [])])
        arguments = own, parts or None
        return self._call(dist.gather, [own], parts, opts, arguments, group_dst=opts.rootRank)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> SimulatedWork:
        own, *parts = _buffers([*outputs, *(inputs[0] if inputs else [])])
        arguments = own, parts or None
        return self._call(dist.scatter, parts, [own], opts, arguments, group_src=opts.rootRank)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> SimulatedWork:
        if self._is_uneven(outputs[0]):
            outputs[0][self.rank()].detach().copy_(inputs[0].view_as(outputs[0][self.rank()]))
            works = [self.broadcast([part], root) for root, part in enumerate(outputs[0])]
            return _together(works, outputs[0], opts)
        own, *parts = _buffers([*inputs, *outputs[0]])
        return self._call(dist.all_gather, [own], parts, opts, (parts, own))

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> SimulatedWork:
        whole, own = _buffers([output, input], is_flat=True)
        return self._call(dist.all_gather_single, [own], [whole], opts, (whole, own))

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> SimulatedWork:
        op, terms = _reduction(opts, inputs[0])
        if self._is_uneven(terms):
            works = []
            for root, term in enumerate(terms):
                is_own = root == self.rank()
                data = _buffers([outputs[0].detach().copy_(term) if is_own else term])
                options = {"op": op, "group_dst": root}
                works += [self._call(dist.reduce, data, data * is_own, None, data, **options)]
            return _together(works, outputs, opts)
        own, *parts = _buffers([*outputs, *terms])
        return self._call(dist.reduce_scatter, parts, [own], opts, (own, parts), op=op)

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> SimulatedWork:
        op, [input] = _reduction(opts, [input])
        whole, own = _buffers([input, output], is_flat=True)
        function = dist.reduce_scatter_single
        return self._call(function, [whole], [own], opts, (own, whole), op=op)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> SimulatedWork:
        received, sent = _exchanged(outputs), _exchanged(inputs)
        return self._call(dist.all_to_all, sent, received, opts, (received, sent))

    def all_to_all_single(
        self, output: Any, input: Any, output_rows: Any, input_rows: Any, opts: Any = None
    ) -> SimulatedWork:
        received, sent = _exchanged([output, input])
        arguments = received, sent, output_rows, input_rows
        return self._call(dist.all_to_all_single, [sent], [received], opts, arguments)

    alltoall_base = all_to_all_single

    # Several collectives as one. Each is still a call of its own.

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> SimulatedWork:
        return _together([self.allreduce([each], opts) for each in tensors], tensors, opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        pairs = zip(zip(*outputs, strict=True), inputs, strict=True)
        works = [self.allgather([list(parts)], [own], opts) for parts, own in pairs]
        return _together(works, [part for parts in outputs for part in parts], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        pairs = zip(outputs, inputs, strict=True)
        return _together([self.all_gather_single(*pair, opts) for pair in pairs], outputs, opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        pairs = zip(outputs, inputs, strict=True)
        return _together([self.reduce_scatter_single(*pair, opts) for pair in pairs], outputs, opts)

    def start_coalescing(self) -> None:
        """Collect the calls from now on, so that one work can stand for them all."""
        self._coalesced = []

    def end_coalescing(self) -> SimulatedWork:
        """Return the work that stands for the calls since `start_coalescing`."""
        works, self._coalesced = self._coalesced or [], None
        return _together(works, [], None)

    # Messages.

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> SimulatedWork:
        return self._message("send", tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> SimulatedWork:
        return self._message("recv", tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> SimulatedWork:
        return self._message("recv", tensors, None, tag)

    def _message(self, kind: str, tensors: Tensors, peer: int | None, tag: int) -> SimulatedWork:
        me, data, callers = this_rank(f"dist.{kind}"), _buffers(tensors), _callers()
        is_batched = "batch_isend_irecv" in callers or self._coalesced is not None
        if peer == self.rank() and is_batched and self.name() == "nccl":
            return self._to_itself(kind, tensors[0])
        is_blocking = kind in callers and peer is not None  # else the work must say who sent it

        def make(async_op: bool) -> Any:
            caller = Caller(f"i{kind}" if async_op else kind, self._channel.group)
            return _started(message(caller, data[0], None, peer, tag, is_batched))

        sides = (data, []) if kind == "send" else ([], data)
        transfers = self._channel.issue(me, make, *sides, is_async=not is_blocking)
        return self._noted(SimulatedWork(transfers, tensors, self._members))

    def _to_itself(self, kind: str, tensor: torch.Tensor) -> SimulatedWork:
        """In a batch, NCCL lets a rank be its own peer, as in a ring of one."""
        self._own[kind].append(tensor)
        if all(self._own.values()):
            self._own["recv"].pop(0).detach().copy_(self._own["send"].pop(0))
        return SimulatedWork([], [tensor])

    # What they have in common.

    def _call(
        self,
        function: Callable[..., Any],
        inputs: Sequence[TorchBuffer],
        outputs: Sequence[TorchBuffer],
        opts: Any,
        arguments: Sequence[Any],
        **options: Any,
    ) -> SimulatedWork:
        def make(async_op: bool) -> Any:
            group = self._channel.group
            return _started(function(*arguments, group=group, async_op=async_op, **options))

        is_average = options.get("op") is dist.ReduceOp.AVG
        if is_average and inputs[0].dtype.kind in "iu" and self.name() == "nccl":
            options["op"] = dist.ReduceOp.SUM
            for buffer in outputs:
                buffer.divisor = self.size()
        me = this_rank(f"dist.{function.__name__}")
        is_async = getattr(opts, "asyncOp", True) or self._coalesced is not None
        transfers = self._channel.issue(
            me, make, inputs, outputs, is_async, function is dist.barrier
        )
        return self._noted(SimulatedWork(transfers, [each.tensor for each in outputs]))

    def _noted(self, work: SimulatedWork) -> SimulatedWork:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _is_uneven(self, parts: Tensors) -> bool:
        """NCCL takes parts of different sizes, by making a call for each. Gloo refuses them."""
        return self.name() == "nccl" and len({part.numel() for part in parts}) > 1

    def _reduce_sparse(self, tensor: torch.Tensor) -> SimulatedWork:
        """As gloo does, gather everybody's entries, and add them up on each rank."""
        everybodys: list[Any] = [None] * self.size()
        torch.distributed.all_gather_object(everybodys, tensor.coalesce(), group=self)
        total = sum(everybodys[1:], everybodys[0]).coalesce().to(tensor.device)
        with torch.no_grad():
            return SimulatedWork([], [tensor.copy_(total)])


def _started(work: Any) -> Any:
    return work._started if isinstance(work, dist.Work) else None


def _listed(tensors: Any) -> Tensors:
    """The methods also take a bare tensor."""
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors


def _buffers(tensors: Tensors, is_flat: bool = False) -> list[TorchBuffer]:
    """On shapes alone, the first tensor decides for all, as it is alike on every rank."""
    first, is_on_shapes = tensors[0], this_rank("A collective").rank.shapes_only
    has_values = not (is_on_shapes and shapes_only.is_large(first.dtype, first.numel()))
    return [TorchBuffer(each, has_values, is_flat) for each in tensors]


def _exchanged(tensors: Tensors) -> list[TorchBuffer]:
    """The sizes in an all-to-all differ between ranks, so on shapes alone the dtype decides."""
    is_on_shapes = this_rank("dist.all_to_all").rank.shapes_only
    return [TorchBuffer(x, not (is_on_shapes and x.is_floating_point())) for x in tensors]


def _reduction(opts: Any, terms: Tensors, in_place: bool = False) -> tuple[dist.ReduceOp, Tensors]:
    """Return the lab's name for a reduction, and its terms, which NCCL can first multiply."""
    op = getattr(opts, "reduceOp", opts) or torch.distributed.ReduceOp.SUM
    name = getattr(op, "op", op).name
    if name != "PREMUL_SUM":
        return dist.ReduceOp[name], terms
    _, factor = op.__getstate__()
    return dist.ReduceOp.SUM, [x.detach().mul_(factor) if in_place else x * factor for x in terms]


def _together(works: Sequence[SimulatedWork], result: Tensors, opts: Any) -> SimulatedWork:
    work = SimulatedWork([transfer for each in works for transfer in each.transfers], result)
    if not getattr(opts, "asyncOp", True):
        work.wait()
    return work


def _callers() -> set[str]:
    """Return the functions of `torch.distributed` through which the program has come here."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    inside = (frame for frame in islice(frames, 8) if frame.f_globals is _C10D)
    return {frame.f_code.co_name for frame in inside}


_C10D = vars(torch.distributed.distributed_c10d)
