"""Running an op on DTensors: redistribute the operands, then run the plain op on the blocks.

Backward needs no rule for each op. The plain op leaves a small graph of its own on the blocks, and
the placements of the gradients follow from those in which the op ran.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

from simulators.autograd.traversal import Pass
from simulators.errors import InvalidOperation
from simulators.parallel.dtensor.placements import LINEAR, REPLICATE, Placement, ShardingSpec
from simulators.parallel.dtensor.strategies import Choice, OpAxes, choose
from simulators.parallel.dtensor.tensor import (
    DTensor,
    as_gradient,
    block_as,
    check_same_mesh,
    wrapped,
)
from simulators.parallel.mesh import DeviceMesh
from simulators.tensors.graph import Edge, Gradients, Node, edge_to, is_tracked
from simulators.tensors.tensor import Tensor

Describe = Callable[..., OpAxes]  # from the op's settings and the shape of each operand


def on_one_mesh(name: str, tensors: Sequence[Any]) -> list[DTensor]:
    """Return an op's tensors as DTensors. As in PyTorch, one with no axes counts as replicated."""
    mesh, found = None, []
    for x in tensors:
        if isinstance(x, DTensor):
            if mesh is None:
                mesh = x._storage.form[0]
            elif x._storage.form[0] is not mesh:
                check_same_mesh(mesh, x.device_mesh, name)
            found.append(x)
        elif not isinstance(x, Tensor) or x.shape:
            raise mixed(name)
    if len(found) == len(tensors):
        return found
    assert mesh is not None
    return [x if isinstance(x, DTensor) else DTensor.from_local(x, mesh) for x in tensors]


def mixed(name: str) -> InvalidOperation:
    return InvalidOperation(
        f"{name} got both a DTensor and a plain tensor or array, which could be the whole or one "
        "rank's block. Say which, with distribute_tensor or DTensor.from_local. Or leave the mesh "
        "with full_tensor() or to_local()."
    )


@lru_cache(maxsize=4096)
def chosen(
    describe: Describe, settings: Hashable, in_place: bool, *operands: ShardingSpec
) -> Choice:
    """Choose how an op runs. A program asks the same in every step, on every rank."""
    axes = describe(settings, *[x.shape for x in operands])
    if (choice := choose(axes, operands, in_place)) is None:
        raise InvalidOperation(
            f"This op cannot work in place on a DTensor that is {list(operands[0].placements)}, "
            "since it needs the pending reduction first. Write x = x + y for x += y, or "
            "redistribute() it."
        )
    return choice


def blocks_for(choice: Choice, operands: Sequence[DTensor]) -> list[Tensor]:
    """Return this rank's blocks of the operands, after any collectives that they need."""
    if not choice.moves:
        return [x._storage.parts[0] for x in operands]
    return [block_as(x, new.placements) for x, new in zip(operands, choice.operands, strict=True)]


def propagate(
    name: str, local_op: Callable[..., Tensor], operands: Sequence[DTensor], choice: Choice
) -> DTensor:
    """Run `local_op` on the operands' blocks, and record it for backward."""
    mesh, blocks = operands[0]._storage.form[0], blocks_for(choice, operands)
    if not is_tracked(*operands):
        return wrapped(local_op(*blocks), mesh, choice.result)
    edges = [edge_to(x) for x in operands]
    ends: list[Edge | None] = [None] * len(edges)
    for i, edge in enumerate(edges):
        if edge:  # the small graph ends in a node, because a leaf would keep its memory alive
            blocks[i] = block = blocks[i].detach()
            Node("block", (), _nothing).made(block)
            ends[i] = edge_to(block)
    local = local_op(*blocks)
    result = wrapped(local.detach(), mesh, choice.result)
    if start := edge_to(local):
        Node(name, edges, partial(_backward, mesh, choice, start, ends)).made(result)
    return result


def _nothing(*_: Any) -> Gradients:
    return []


def _backward(
    mesh: DeviceMesh,
    choice: Choice,
    start: Edge,
    ends: Sequence[Any],
    gradients: Gradients,
    wanted: Sequence[bool],
) -> Gradients:
    arriving, shardings = _gradient_shardings(choice, as_gradient(gradients[0])._sharding)
    walk = Pass([start], [end for end, w in zip(ends, wanted, strict=True) if w], retain=True)
    walk.run([start], [block_as(gradients[0], arriving.placements)])
    results: list[Tensor | None] = [None] * len(ends)
    for i, (how, divisor) in enumerate(shardings):
        if wanted[i] and (block := walk.found.get((ends[i].target, 0))) is not None:
            results[i] = wrapped(block if divisor == 1 else block / divisor, mesh, how)
    return results


@lru_cache(maxsize=4096)
def _gradient_shardings(
    choice: Choice, g: ShardingSpec
) -> tuple[ShardingSpec, list[tuple[ShardingSpec, int]]]:
    """Return how the result's gradient must lie, and how each operand's then comes out.

    With each operand's goes a divisor, for a shard whose result was averaged over the ranks.
    """
    gives = choice.result.placements
    arriving = tuple(map(_needed_gradient, gives, g.placements))
    shardings = []
    for x in choice.operands:
        axes = zip(x.placements, gives, x.mesh_shape, strict=True)
        divisor = math.prod(n for p, y, n in axes if p.is_shard() and y.is_partial("avg"))
        placements = tuple(map(_operands_gradient, x.placements, gives, arriving))
        shardings.append((x.placed(placements), divisor))
    return g.placed(arriving), shardings


def _needed_gradient(result: Placement, gradient: Placement) -> Placement:
    if result.is_replicate() and gradient in LINEAR:
        return gradient  # backward is linear in the gradient, so its sum can wait
    return REPLICATE if result.is_partial() else result  # each term of a sum gets the whole


def _operands_gradient(operand: Placement, result: Placement, gradient: Placement) -> Placement:
    if not operand.is_replicate():
        return REPLICATE if operand.is_partial() else operand
    if result.is_replicate():
        return gradient
    # The ranks did different work with the same values, so each has a term of their gradient.
    return result if result.is_partial() else LINEAR[0]
