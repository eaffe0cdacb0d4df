"""Copies of one model on several ranks: making them equal, and checking that they still are."""

import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import compress, zip_longest
from typing import Any

import numpy as np

from simulators import dist, nn, phrases
from simulators.errors import CollectiveMismatch, InvalidOperation, NotSupported
from simulators.parallel.dtensor.tensor import DTensor
from simulators.parallel.pieces import is_shard, piece_of
from simulators.tensors.ops.joining import cat
from simulators.tensors.sparse.tensor import SparseTensor
from simulators.tensors.tensor import Tensor, check_tensor

Group = dist.ProcessGroup | None


def in_buckets(
    tensors: Sequence[Tensor], cap: float, alone: Collection[int] = ()
) -> list[list[int]]:
    """Divide tensors into buckets, and return the indices of each bucket's tensors.

    A bucket has one dtype, and ends on reaching `cap` bytes. The buckets come in the order in which
    they are completed. The tensors whose indices are in `alone` get one each.
    """
    buckets = []
    filling: dict[Any, tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        if index in alone:
            buckets.append([index])
            continue
        bucket, size = filling.pop(tensor.dtype, ([], 0))
        bucket.append(index)
        if size + tensor.nbytes >= cap:
            buckets.append(bucket)
        else:
            filling[tensor.dtype] = bucket, size + tensor.nbytes
    return sorted(buckets + [bucket for bucket, _ in filling.values()], key=max)


def flattened(tensors: Sequence[Tensor]) -> Tensor:
    """Copy the tensors, end to end, into one flat tensor."""
    return cat([tensor.reshape(-1) for tensor in tensors])


def unflattened(flat: Tensor, like: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield views of `flat` in the shapes of `like`, which undoes `flattened`."""
    for part, tensor in zip(flat.split([x.numel() for x in like]), like, strict=True):
        yield part.view(tensor.shape)


def broadcast_together(tensors: Sequence[Tensor], group: Group, cap: float, name: str) -> None:
    """Give every member the values of the first, in few calls."""
    if any(isinstance(x, SparseTensor) for x in tensors):
        raise NotSupported(
            "A sparse buffer cannot be broadcast. Build it alike on every rank, and keep it in a "
            "plain attribute of the module."
        )
    for indices in in_buckets(tensors, cap):
        # Through .data, since an earlier forward may have saved a buffer for its backward.
        members = [tensors[index].data for index in indices]
        flat = flattened(members)
        dist.broadcast(flat, group=group, group_src=0, name=name)
        for member, values in zip(members, unflattened(flat, members), strict=True):
            member.copy_(values)
        del flat, values  # or two buckets would be held at once


def check_not_distributed(tensors: Mapping[str, Tensor]) -> None:
    """Refuse DTensors, whose placements already say which ranks hold copies."""
    for name, x in tensors.items():
        if isinstance(x, DTensor):
            raise NotSupported(
                f"{name} is a DTensor, and DDP, FSDP and the checks of replicas take plain "
                "tensors. For data parallelism, give its mesh an axis along which the batch is "
                "Shard(0), and the parameters are Replicate() or a Shard."
            )


def check_same_structure(tensors: Mapping[str, Tensor], group: Group) -> None:
    """Raise `CollectiveMismatch` unless all members have the same names, shapes and dtypes.

    Flat buffers hide shapes, so different models could otherwise exchange nonsense.
    """
    check_not_distributed(tensors)
    own = [_described(name, x) for name, x in tensors.items()]
    first = [own]
    dist.broadcast_object_list(first, group=group, group_src=0, name="model structure")
    for mine, theirs in zip_longest(own, first[0], fillvalue="nothing more"):
        if mine != theirs:
            advice = "Build the same model on each."
            if any(map(is_shard, tensors.values())):
                advice = "Shards are no replicas. A sharded model's state_dict() has whole tensors."
            raise CollectiveMismatch(
                f"The ranks have different models: where rank {dist.get_global_rank(group, 0)} has "
                f"{theirs}, rank {global_rank(group)} has {mine}. {advice}"
            )


def _described(name: str, x: Tensor) -> str:
    shape, start, stop = piece_of(x)
    piece = f"elements [{start}, {stop}) of " if is_shard(x) else ""
    return (
        f"{piece}{name} of {x.dtype} {shape}{'' if x.requires_grad else ' without requires_grad'}"
    )


def global_rank(group: Group) -> int:
    """Return the global rank of the caller, which is a member of `group`."""
    return dist.get_global_rank(group, dist.get_rank(group))


def check_replicas(model: nn.Module | Mapping[str, Tensor], group: Group = None) -> None:
    """Check that a model's parameters are the same, bit for bit, on all ranks of a group.

    Every member must call it. It exchanges checksums, which takes a little simulated time and needs
    real values. A tensor-parallel piece, a shard or a pipeline stage is compared only among the
    members that hold the same one.

    Args:
        model: A module, or any dict of tensors. To check buffers too, pass `model.state_dict()`.

    Raises:
        InvalidOperation: With the first tensor that differs, on which ranks, and by how much.

    Example:
        >>> def program(rank):
        ...     parallel.check_replicas({"bias": sim.tensor([0.5 if rank == 2 else 0.0])})
        >>> print(sim.run(program, 4, check=False).error)
        The replicas differ in 1 of 1 tensor. The first is bias: rank 2 differs from ranks 0-1, 3
            ...
    """
    if not isinstance(model, nn.Module | Mapping):
        raise TypeError(
            f"check_replicas takes a model or a dict of tensors, not {type(model).__name__}."
        )
    tensors: dict[str, Tensor]
    tensors = dict(model.named_parameters() if isinstance(model, nn.Module) else model)
    for name, tensor in tensors.items():
        check_tensor(tensor, f"For {name}, check_replicas")
    if any(tensor._parts for tensor in tensors.values()):
        replicated = _by_holders(tensors, group)
        # If no shard has a replica, the comparison below says so.
        if replicated or not any(map(is_shard, tensors.values())):
            for holders, held in sorted(replicated.items()):
                _compare(held, dist.new_group(holders, use_local_synchronization=True))
            return
    _compare(tensors, group)


def _by_holders(tensors: dict[str, Tensor], group: Group) -> dict[Any, dict[str, Tensor]]:
    """Group the tensors by the ranks that hold the same part, leaving out those with no replica."""
    members = dist.get_process_group_ranks(group)
    everybodys: list[Any] = [None] * len(members)
    parts = {name: tensor._parts for name, tensor in tensors.items() if tensor._parts}
    dist.all_gather_object(everybodys, parts, group, name="parts of the model")
    found: dict[Any, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        same = [theirs.get(name) == parts.get(name) for theirs in everybodys]
        if len(holders := tuple(compress(members, same))) > 1:
            found.setdefault(holders, {})[name] = tensor
    return found


def _compare(tensors: dict[str, Tensor], group: Group) -> None:
    check_same_structure(tensors, group)
    checksums = np.array([zlib.crc32(x.numpy().tobytes()) for x in tensors.values()], "int64")
    bounds = np.stack([checksums, -checksums])
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group, name="check_replicas")
    if (drifted := np.flatnonzero(bounds[0] != -bounds[1])).size:
        name = list(tensors)[drifted[0]]
        story = _drift(tensors[name], checksums[drifted[0]], group)
        raise InvalidOperation(
            f"The replicas differ in {len(drifted):,} of {phrases.counted(len(tensors), 'tensor')}"
            f". The first is {name}: {story}.\nBefore the first step, broadcast rank 0's weights. "
            "After it, see that every rank averages every gradient before it clips or steps."
        )


def _drift(tensor: Tensor, checksum: int, group: Group) -> str:
    """Say which ranks differ from the largest set of equal replicas, and by how much."""
    members = dist.get_process_group_ranks(group)

    def of_everybody(number: float) -> list[float]:
        """Gather one number from each member."""
        numbers = np.empty(len(members))
        dist.all_gather_into_tensor(numbers, np.array([number], "float64"), group, name="drift")
        return list(numbers)

    parties = phrases.grouped(zip(of_everybody(checksum), members, strict=True))
    majority = max(parties.values(), key=len)
    own = tensor.numpy().astype("float64").reshape(-1)
    usual = own.copy()
    dist.broadcast(usual, majority[0], group, name="drift")
    unequal = own.view("int64") != usual.view("int64")
    distance = np.max(of_everybody(abs(own[unequal] - usual[unequal]).max(initial=0)))
    others = set(members) - set(majority)
    return (
        f"{phrases.ranks(others, 'differs', 'differ')} from {phrases.ranks(majority)} by up to "
        f"{distance:.2g}"
    )
