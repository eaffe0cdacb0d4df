"""Transposes and reshapes. A cut follows its axis to its new place."""

import math
from typing import Any

from simulators.errors import InvalidOperation
from simulators.parallel.dtensor.placements import REDUCE_OPS, Partial
from simulators.parallel.dtensor.propagation import blocks_for, chosen, on_one_mesh, propagate
from simulators.parallel.dtensor.strategies import OpAxes, linear_in_all
from simulators.parallel.dtensor.tensor import DTensor, wrapped
from simulators.tensors import shapes
from simulators.tensors.graph import mark_as_view, track
from simulators.tensors.shapes import Dims, Shape
from simulators.tensors.special import composed
from simulators.tensors.tensor import Tensor

ANY_PARTIAL = [(Partial(reduce_op),) * 2 for reduce_op in REDUCE_OPS]  # no value is changed

DTensor._rule("t movedim swapaxes swapdims unsqueeze flatten unflatten")(composed)
DTensor._rule("view_as reshape_as")(composed)


def _permuted_axes(order: tuple[int, ...], shape: Shape) -> OpAxes:
    return OpAxes([range(len(shape)), order], tuple(shape[dim] for dim in order), ANY_PARTIAL)


@DTensor._rule("permute")
def _permute(op: Any, x: DTensor, *dims: Any) -> Tensor:
    local = op(x._local, *dims)
    order = tuple([shapes.axis(dim, x.ndim) for dim in shapes.numbers(dims)])
    y = wrapped(local, x.device_mesh, chosen(_permuted_axes, order, False, x._sharding).result)
    back = sorted(range(x.ndim), key=order.__getitem__)
    return mark_as_view(track("permute", y, (x, lambda g: g.permute(back))), x)


@DTensor._rule("transpose")
def _transpose(_: Any, x: DTensor, dim0: int, dim1: int) -> Tensor:
    i, j = shapes.axis(dim0, x.ndim), shapes.axis(dim1, x.ndim)
    return x.permute([j if dim == i else i if dim == j else dim for dim in range(x.ndim)])


def _reshaped_axes(new: Shape, old: Shape) -> OpAxes:
    """Pair the axes that begin at the same place in the flat tensor, and so can share a cut.

    If one of a pair is merged with its neighbours, the cuts agree only where they are even.
    """
    given: list[int | None] = [None] * len(old)
    gives: list[int | None] = [None] * len(new)
    even = []
    for i, size in enumerate(old):
        for j, other in enumerate(new):
            meet = math.prod(old[:i]) == math.prod(new[:j]) and (size == 1) == (other == 1)
            if meet and given[i] is None and gives[j] is None and 0 not in old:
                given[i] = gives[j] = i
                even += [i] if size != other else []
    return OpAxes([given, gives], new, ANY_PARTIAL, even=even)


@DTensor._rule("view reshape")
def _reshape(op: Any, x: DTensor, *shape: Any) -> Tensor:
    choice = chosen(_reshaped_axes, shapes.reshaped(x.shape, shape), False, x._sharding)
    if choice.moves and op.__name__ == "view":
        raise InvalidOperation(
            f"Under {list(x.placements)}, the blocks of shape {x.shape} are not blocks of shape "
            f"{choice.result.shape}, so there is no such view. reshape() redistributes if it must."
        )
    local_shape = choice.result.local_shape(x.device_mesh.get_coordinate())
    y, old = (
        wrapped(op(*blocks_for(choice, [x]), local_shape), x.device_mesh, choice.result),
        x.shape,
    )
    track("view", y, (x, lambda g: g.reshape(old)))
    return y if choice.moves else mark_as_view(y, x)


@DTensor._rule("squeeze")
def _squeeze(_: Any, x: DTensor, dim: Dims = None) -> Tensor:
    # Not a view if an axis of size 1 is cut, since then only one rank has the values.
    dims = shapes.axes(dim, x.ndim)
    return x.reshape([size for i, size in enumerate(x.shape) if size != 1 or i not in dims])


def _stacked_axes(dim: int, *operands: Shape) -> OpAxes:
    shape, count = operands[0], len(operands)
    if any(other != shape for other in operands):
        raise InvalidOperation(f"stack needs tensors of one shape, not {list(operands)}.")
    labels: list[int | None] = [*range(len(shape))]
    gives = [*labels[:dim], None, *labels[dim:]]
    result = (*shape[:dim], count, *shape[dim:])
    return OpAxes([*[labels] * count, gives], result, linear_in_all(count))


@DTensor._rule("stack")
def _stack(op: Any, tensors: Any, dim: int = 0) -> Tensor:
    operands = on_one_mesh("stack", tensors)
    dim = shapes.axis(dim, operands[0].ndim + 1)
    choice = chosen(_stacked_axes, dim, False, *[x._sharding for x in operands])
    return propagate("stack", lambda *blocks: op(blocks, dim), operands, choice)
