"""Carrying out the steps of a plan on a rank's block, with public `dist` calls."""

from typing import Any

from simulators import dist
from simulators.parallel.dtensor.placements import Placement, Placements, Shard, ShardingSpec, piece
from simulators.parallel.dtensor.plans import RedistributionStep, plan
from simulators.parallel.mesh import DeviceMesh
from simulators.tensors.ops.creation import zeros_like
from simulators.tensors.ops.joining import cat
from simulators.tensors.shapes import replaced
from simulators.tensors.tensor import Tensor


def moved(local: Tensor, mesh: DeviceMesh, source: ShardingSpec, target: Placements) -> Tensor:
    """Return this rank's block under other placements. `local` must track no gradient."""
    for step in plan(source, target):
        if step.collective:
            call = {"group": mesh.get_group(step.axis), "name": str(step)}
            local = _COLLECTIVES[step.collective](local, step, _line(mesh, step.axis), call)
        elif step.ranks > 1:
            local = own_part(local, step.target, step.ranks, mesh.get_local_rank(step.axis))
    return local


def own_part(whole: Tensor, placement: Placement, ranks: int, at: int) -> Tensor:
    """Return what the rank at position `at` keeps of a tensor that all `ranks` have."""
    if isinstance(placement, Shard):
        return _cut(whole, placement.dim, ranks)[at].clone()  # a view would keep all of it alive
    # One rank keeps the value and the others add nothing, which unlike a division is exact.
    return zeros_like(whole) if at and placement.is_partial("sum") else whole


def scattered(whole: Tensor, dim: int, mesh: DeviceMesh, axis: int, source: int) -> Tensor:
    """Return this rank's piece of the `whole` that the rank at position `source` has."""
    group, pieces = mesh.get_group(axis), _cut(whole, dim, mesh.size(axis))
    own = whole.new_empty(pieces[0].shape)
    sent = _padded(pieces, dim) if group.rank() == source else None
    dist.scatter(own, sent, group=group, group_src=source, name="distribute_tensor")
    return own.narrow(dim, 0, pieces[group.rank()].shape[dim])


def broadcast(local: Tensor, mesh: DeviceMesh, axis: int, source: int, name: str) -> Tensor:
    """Return a copy of the block that the rank at position `source` has."""
    copy = local.clone()
    dist.broadcast(copy, group=mesh.get_group(axis), group_src=source, name=name)
    return copy


def _all_gather(local: Tensor, step: Any, line: list[list[int]], call: Any) -> Tensor:
    dim = step.source.dim
    shapes = [step.before.local_shape(member) for member in line]
    pieces = [local.new_empty(shapes[0]) for _ in line]
    dist.all_gather(pieces, _padded_to(local, dim, shapes[0][dim]), **call)
    return cat([x.narrow(dim, 0, shape[dim]) for x, shape in zip(pieces, shapes, strict=True)], dim)


def _all_reduce(local: Tensor, step: Any, line: list[list[int]], call: Any) -> Tensor:
    total = local.clone()  # the partial tensor may still be in use
    dist.all_reduce(total, _reduce_op(step), **call)
    return total


def _reduce_scatter(local: Tensor, step: Any, line: list[list[int]], call: Any) -> Tensor:
    dim = step.target.dim
    pieces = _cut(local, dim, step.ranks)
    total = local.new_empty(pieces[0].shape)
    dist.reduce_scatter(total, _padded(pieces, dim), _reduce_op(step), **call)
    return total.narrow(dim, 0, pieces[call["group"].rank()].shape[dim])


def _all_to_all(local: Tensor, step: Any, line: list[list[int]], call: Any) -> Tensor:
    dim = step.source.dim
    sent = [x.contiguous() for x in _cut(local, step.target.dim, step.ranks)]
    own = sent[call["group"].rank()].shape
    lengths = [step.before.local_shape(member)[dim] for member in line]
    received = [local.new_empty(replaced(own, dim, length)) for length in lengths]
    dist.all_to_all(received, sent, **call)
    return cat(received, dim)


_COLLECTIVES = {
    "all_gather": _all_gather,
    "all_reduce": _all_reduce,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
}


def _reduce_op(step: RedistributionStep) -> Any:
    return dist.ReduceOp[vars(step.source)["reduce_op"].upper()]


def _line(mesh: DeviceMesh, axis: int) -> list[list[int]]:
    """Return the coordinates of the members of this rank's group along a mesh axis."""
    own = mesh.get_coordinate()
    return [[*own[:axis], at, *own[axis + 1 :]] for at in range(mesh.size(axis))]


def _cut(x: Tensor, dim: int, ranks: int) -> tuple[Tensor, ...]:
    return x.split([len(piece(range(x.shape[dim]), ranks, at)) for at in range(ranks)], dim)


def _padded(pieces: tuple[Tensor, ...], dim: int) -> list[Tensor]:
    return [_padded_to(x, dim, pieces[0].shape[dim]) for x in pieces]


def _padded_to(x: Tensor, dim: int, length: int) -> Tensor:
    """Pad `x` with zeros, since every collective but all-to-all takes pieces of one size."""
    if missing := length - x.shape[dim]:
        return cat([x, x.new_zeros(replaced(x.shape, dim, missing))], dim)
    return x.contiguous()
