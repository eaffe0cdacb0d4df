"""Calls that every member of a group makes together. Results land in the buffers that you pass.

`src` and `dst` are global ranks. With `async_op=True` a call returns a `Work` at once.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from simulators import units
from simulators.arrays import Array
from simulators.buffers import Buffer
from simulators.calls import Call
from simulators.collectives.kinds import KINDS
from simulators.collectives.planner import Algorithm, check_algorithm
from simulators.dist import set_order, sparse
from simulators.dist.arguments import (
    Data,
    ReduceOp,
    buffer,
    buffer_list,
    matching,
    reduction,
    splits,
)
from simulators.dist.caller import Caller, ProcessGroup
from simulators.dist.work import Work
from simulators.errors import InvalidBuffer, UnsupportedOp
from simulators.tensors.sparse.tensor import SparseTensor

Group = ProcessGroup | None


def barrier(
    group: Group = None,
    async_op: bool = False,
    device_ids: Any = None,
    timeout: units.Duration | None = None,
    *,
    algorithm: Algorithm = "auto",
    name: str | None = None,
) -> Work | None:
    """Wait until every member of the group has come to this call.

    It takes as long as an all-reduce of no bytes. `device_ids` is ignored. `all_reduce` explains
    the other arguments.

    Example:
        >>> def program(rank):
        ...     sim.compute(rank)
        ...     dist.barrier()
        ...     return round(sim.now())
        >>> sim.run(program, 3).results
        [2, 2, 2]
    """
    me = Caller("barrier", group)
    if timeout is not None:
        me.timeout = units.seconds(timeout, "timeout") or me.timeout
    return start(me, "barrier", (), (), async_op, algorithm, name)


def broadcast(
    tensor: Data,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
    *,
    algorithm: Algorithm = "auto",
    name: str | None = None,
) -> Work | None:
    """Copy the `tensor` of rank `src` into the `tensor` of every other member.

    `all_reduce` explains the other arguments.

    Example:
        >>> def program(rank):
        ...     x = sim.tensor([10 * rank])
        ...     dist.broadcast(x, src=2)
        ...     return x.item()
        >>> sim.run(program, 3).results
        [20, 20, 20]
    """
    me = Caller("broadcast", group)
    root = me.peer("src", src, group_src)
    data = [buffer(me, tensor, written=root != me.rank.rank)]
    inputs, outputs = (data, []) if root == me.rank.rank else ([], data)
    return start(me, "broadcast", inputs, outputs, async_op, algorithm, name, data[0], root=root)


def reduce(
    tensor: Data,
    dst: int | None = None,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
    *,
    algorithm: Algorithm = "auto",
    name: str | None = None,
) -> Work | None:
    """Combine `tensor` across the group, and leave the result in the `tensor` of rank `dst`.

    The other members' tensors are unchanged. `all_reduce` explains the other arguments.

    Example:
        >>> def program(rank):
        ...     x = sim.tensor([rank + 1])
        ...     dist.reduce(x, dst=0)
        ...     return x.item()
        >>> sim.run(program, 3).results
        [6, 2, 3]
    """
    me = Caller("reduce", group)
    root = me.peer("dst", dst, group_dst)
    data = [buffer(me, tensor, written=root == me.rank.rank)]
    outputs = data if root == me.rank.rank else []
    return start(me, "reduce", data, outputs, async_op, algorithm, name, data[0], op=op, root=root)


def all_reduce(
    tensor: Data,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    algorithm: Algorithm = "auto",
    name: str | None = None,
) -> Work | None:
    """Combine `tensor` across all ranks of the group, in place.

    Every rank ends with the same result. Each hop rounds in the tensor's dtype, so the last bits
    depend on the algorithm. `algorithm` and `name` are the lab's own arguments, and all members
    must agree on them.

    A sparse COO tensor can be summed too. The ranks then gather each other's entries, so
    `algorithm` names an all-gather. Even with `async_op`, they first wait to learn their numbers.

    Args:
        tensor: A contiguous tensor or array, with the same shape and dtype on every rank.
        op: How the values are combined.
        group: The ranks that take part. The default is all of them.
        async_op: Return a `Work` at once. The result is there after its `wait()`.
        algorithm: A name such as "ring" or "tree", or a `collectives.Plan` of your own. The
            default is the quickest for this size and network.
        name: A label for the trace. Ranks that reduce a dict's values in different orders
            silently get wrong numbers, unless `name=key` turns that into an error.

    Raises:
        Deadlock: If some member never makes the call.
        CollectiveMismatch: If the members make different calls.
        SizeMismatch: If their buffers have different sizes.
        DTypeMismatch: If their buffers have different dtypes.
        InvalidBuffer: If `tensor` is no tensor or array, or is not contiguous.

    Example:
        >>> def program(rank):
        ...     x = sim.tensor([rank + 1])
        ...     dist.all_reduce(x)
        ...     return x.item()
        >>> sim.run(program, 3).results
        [6, 6, 6]
    """
    me = Caller("all_reduce", group)
    if isinstance(tensor, SparseTensor):
        all_gather = partial(start, me, "all_gather", algorithm=algorithm)
        return sparse.all_reduce(me, tensor, op, async_op, name, all_gather)
    data = [buffer(me, tensor, written=True)]
    return start(me, "all_reduce", data, data, async_op, algorithm, name, data[0], op=op)


def gather(
    tensor: Data,
    gather_list: Sequence[Data] | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
    *,
    algorithm: Algorithm = "auto",
    name: str | None = None,
) -> Work | None:
    """Collect every member's `tensor` in `gather_list` on rank `dst`, which is 0 by default.

    Only `dst` passes a list, with a buffer for each member. `all_reduce` explains the other
    arguments.

    Example:
        >>> def program(rank):
        ...     parts = [sim.zeros(1) for _ in range(3)] if rank == 0 else None
        ...     dist.gather(sim.tensor([10.0 * rank]), parts, dst=0)
        ...     return parts and sim.cat(parts).tolist()
        >>> sim.run(program, 3).results
        [[0.0, 10.0, 20.0], None, None]
    """
    me = Caller("gather", group)
    root = me.peer("dst", 0 if dst is None and group_dst is None else dst, group_dst)
    data = [buffer(me, tensor, written=False)]
    outputs = _roots_list(me, root, gather_list, "gather_list", data[0], written=True)
    return start(me, "gather", data, outputs, async_op, algorithm, name, data[0], root=root)


def scatter(
    tensor: Data,
    scatter_list: Sequence[Data] | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
    *,
    algorithm: Algorithm = "auto",
    name: str | None = None,
) -> Work | None:
    """Give member i the buffer `scatter_list[i]` of rank `src`, which is 0 by default.

    Only `src` passes a list. Each member receives its part in `tensor`. `all_reduce` explains the
    other arguments.

    Example:
        >>> def program(rank):
        ...     parts = list(sim.tensor([5, 6, 7]).split(1)) if rank == 0 else None
        ...     x = sim.tensor([0])
        ...     dist.scatter(x, parts, src=0)
        ...     return x.item()
        >>> sim.run(program, 3).results
        [5, 6, 7]
    """
    me = Caller("scatter", group)
    root = me.peer("src", 0 if src is None and group_src is None else src, group_src)
    data = [buffer(me, tensor, written=True)]
    inputs = _roots_list(me, root, scatter_list, "scatter_list", data[0], written=False)
    return start(me, "scatter", inputs, data, async_op, algorithm, name, data[0], root=root)


def all_gather(
    tensor_list: Sequence[Data],
    tensor: Data,
    group: Group = None,
    async_op: bool = False,
    *,
    algorithm: Algorithm = "auto",
    name: str | None = None,
) -> Work | None:
    """Collect every member's `tensor` in `tensor_list`, on every member.

    All buffers must have the same size, which some of PyTorch's backends do not demand.
    `all_reduce` explains the other arguments.

    Example:
        >>> def program(rank):
        ...     parts = [sim.zeros(1), sim.zeros(1)]
        ...     dist.all_gather(parts, sim.tensor([rank + 0.5]))
        ...     return sim.cat(parts).tolist()
        >>> sim.run(program, 2).results
        [[0.5, 1.5], [0.5, 1.5]]
    """
    me = Caller("all_gather", group)
    outputs = buffer_list(me, tensor_list, "tensor_list", written=True)
    data = [buffer(me, tensor, written=False)]
    matching(me, "an array in tensor_list", outputs, data[0], data[0].size)
    return start(me, "all_gather", data, outputs, async_op, algorithm, name, data[0])


def all_gather_into_tensor(
    output_tensor: Data,
    input_tensor: Data,
    group: Group = None,
    async_op: bool = False,
    *,
    algorithm: Algorithm = "auto",
    name: str | None = None,
) -> Work | None:
    """Lay all members' `input_tensor` end to end in `output_tensor`, on every member.

    `all_gather_single` is another name for it. `all_reduce` explains the other arguments.

    Example:
        >>> def program(rank):
        ...     whole = sim.zeros(4)
        ...     dist.all_gather_into_tensor(whole, sim.full((2,), float(rank)))
        ...     return whole.tolist()
        >>> sim.run(program, 2).results
        [[0.0, 0.0, 1.0, 1.0], [0.0, 0.0, 1.0, 1.0]]
    """
    me = Caller("all_gather_into_tensor", group)
    outputs = [buffer(me, output_tensor, "output_tensor", written=True)]
    inputs = [buffer(me, input_tensor, "input_tensor", written=False)]
    matching(me, "output_tensor", outputs, inputs[0], inputs[0].size * me.size)
    return start(me, "all_gather", inputs, outputs, async_op, algorithm, name, inputs[0])


def reduce_scatter(
    output: Data,
    input_list: Sequence[Data],
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    algorithm: Algorithm = "auto",
    name: str | None = None,
) -> Work | None:
    """Combine all members' `input_list[i]`, and leave the result in the `output` of member i.

    `all_reduce` explains the other arguments.

    Example:
        >>> def program(rank):
        ...     own = sim.zeros(1)
        ...     dist.reduce_scatter(own, [sim.tensor([1.0]), sim.tensor([10.0])])
        ...     return own.item()
        >>> sim.run(program, 2).results
        [2.0, 20.0]
    """
    me = Caller("reduce_scatter", group)
    outputs = [buffer(me, output, "output", written=True)]
    inputs = buffer_list(me, input_list, "input_list", written=False)
    matching(me, "an array in input_list", inputs, outputs[0], outputs[0].size)
    return start(
        me, "reduce_scatter", inputs, outputs, async_op, algorithm, name, outputs[0], op=op
    )


def reduce_scatter_tensor(
    output: Data,
    input: Data,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    algorithm: Algorithm = "auto",
    name: str | None = None,
) -> Work | None:
    """Combine `input` across the group, and leave its ith part in the `output` of member i.

    Followed by `all_gather_into_tensor`, it amounts to an all-reduce. `reduce_scatter_single` is
    another name for it. `all_reduce` explains the other arguments.

    Example:
        >>> def program(rank):
        ...     own = sim.zeros(2)
        ...     dist.reduce_scatter_tensor(own, sim.arange(4.0))
        ...     return own.tolist()
        >>> sim.run(program, 2).results
        [[0.0, 2.0], [4.0, 6.0]]
    """
    me = Caller("reduce_scatter_tensor", group)
    outputs = [buffer(me, output, "output", written=True)]
    inputs = [buffer(me, input, "input", written=False)]
    matching(me, "input", inputs, outputs[0], outputs[0].size * me.size)
    return start(
        me, "reduce_scatter", inputs, outputs, async_op, algorithm, name, outputs[0], op=op
    )


all_gather_single = all_gather_into_tensor
reduce_scatter_single = reduce_scatter_tensor


def all_to_all(
    output_tensor_list: Sequence[Data],
    input_tensor_list: Sequence[Data],
    group: Group = None,
    async_op: bool = False,
    *,
    algorithm: Algorithm = "auto",
    name: str | None = None,
) -> Work | None:
    """Send `input_tensor_list[j]` to member j, and receive its own in `output_tensor_list[j]`.

    The sizes may differ from pair to pair, as long as both ends agree on each. `all_reduce`
    explains the other arguments.
    """
    me = Caller("all_to_all", group)
    outputs = buffer_list(me, output_tensor_list, "output_tensor_list", written=True)
    inputs = buffer_list(me, input_tensor_list, "input_tensor_list", written=False)
    sends, receives = (np.array([array.size for array in side]) for side in (inputs, outputs))
    return _exchange(me, inputs, outputs, sends, receives, async_op, algorithm, name)


def all_to_all_single(
    output: Data,
    input: Data,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
    *,
    algorithm: Algorithm = "auto",
    name: str | None = None,
) -> Work | None:
    """Cut `input` along its first axis, send part j to member j, and join what arrives in `output`.

    The parts are equal, unless `input_split_sizes` and `output_split_sizes` give their numbers of
    rows. `all_reduce` explains the other arguments.

    Example:
        >>> def program(rank):
        ...     received = sim.zeros(2, dtype=sim.int64)
        ...     dist.all_to_all_single(received, sim.arange(2) + 10 * rank)
        ...     return received.tolist()
        >>> sim.run(program, 2).results
        [[0, 10], [1, 11]]
    """
    me = Caller("all_to_all_single", group)
    outputs = [buffer(me, output, "output", written=True)]
    inputs = [buffer(me, input, "input", written=False)]
    sends = splits(me, inputs[0], input_split_sizes, "input_split_sizes")
    receives = splits(me, outputs[0], output_split_sizes, "output_split_sizes")
    return _exchange(me, inputs, outputs, sends, receives, async_op, algorithm, name)


def start(
    me: Caller,
    kind: str,
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    async_op: bool,
    algorithm: Algorithm,
    name: str | None,
    own: Buffer | None = None,
    *,
    op: ReduceOp = ReduceOp.SUM,
    root: int | None = None,
    checksummed: bool = False,
) -> Work | None:
    """Make a collective call. `own` is the buffer that has the same size on every rank."""
    call = _describe(me, kind, async_op, algorithm, name, root)
    call.checksummed = checksummed
    if own is not None:
        meaning = KINDS[kind]
        call.shape, call.numel = own.shape, own.size * me.size if meaning.in_blocks else own.size
        if meaning.reduces:
            call.reduction = reduction(me, op, own.dtype)
        if me.rank.dist.run.in_set_loop.get(me.line, True):
            set_order.check(me)
    work: Work | None = me.issue(call, inputs, outputs)
    return work


def _describe(
    me: Caller,
    kind: str,
    async_op: bool,
    algorithm: Algorithm,
    name: str | None,
    root: int | None = None,
) -> Call:
    if algorithm != "auto" or kind == "all_to_all":
        try:
            place = 0 if root is None else me.members.index(root)
            check_algorithm("all_reduce" if kind == "barrier" else kind, algorithm, me.size, place)
        except UnsupportedOp as error:
            raise type(error)(f"{me}: {error}") from None
    call = me.describe(kind, async_op)
    call.peer, call.algorithm, call.name = root, algorithm, None if name is None else str(name)
    return call


def _exchange(
    me: Caller,
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    sends: Array,
    receives: Array,
    async_op: bool,
    algorithm: Algorithm,
    name: str | None,
) -> Work | None:
    """Make an all-to-all that sends and receives these numbers of elements, member by member."""
    matching(me, "one of the buffers", [*inputs, *outputs], inputs[0], None)
    call = _describe(me, "all_to_all", async_op, algorithm, name)
    call.numel = int(sends.sum())
    call.shape = (call.numel,)
    if (sends != sends[0]).any() or (receives != sends[0]).any():
        call.splits = sends, receives
    work: Work | None = me.issue(call, inputs, outputs)
    return work


def _roots_list(
    me: Caller, root: int, arrays: Any, name: str, like: Buffer, *, written: bool
) -> list[Buffer]:
    if root != me.rank.rank:
        if arrays is not None and len(arrays):
            raise InvalidBuffer(f"{me}: only the root, rank {root}, passes {name}. Pass None here.")
        return []
    flat = buffer_list(me, arrays, name, written=written)
    matching(me, f"an array in {name}", flat, like, like.size)
    return flat
