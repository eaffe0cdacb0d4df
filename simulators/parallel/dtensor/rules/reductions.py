"""Sums, means, norms and softmax. A sum over an axis that is cut sends nothing, and is partial."""

import math
from typing import Any

from simulators.parallel.dtensor.placements import Partial, without_partial
from simulators.parallel.dtensor.propagation import chosen, propagate
from simulators.parallel.dtensor.strategies import OpAxes, linear_in_all
from simulators.parallel.dtensor.tensor import DTensor
from simulators.tensors import dtypes, shapes
from simulators.tensors.autocast import in_float32
from simulators.tensors.graph import is_tracked
from simulators.tensors.ops.reductions import Reduction, check_floats, converted
from simulators.tensors.shapes import Dims, Shape
from simulators.tensors.tensor import Tensor


def _axes(settings: tuple[str | None, tuple[int, ...], bool], shape: Shape) -> OpAxes:
    """Describe a reduction whose parts combine by `reduce_op`, or with None cannot be combined."""
    reduce_op, dims, keepdim = settings
    given = [None if dim in dims and not reduce_op else dim for dim in range(len(shape))]
    gives = [
        None if dim in dims else dim for dim in range(len(shape)) if keepdim or dim not in dims
    ]
    result = tuple(1 if dim is None else shape[dim] for dim in gives)
    partials = linear_in_all(1) if reduce_op in ("sum", "avg") else []
    even = () if reduce_op == "sum" else dims
    return OpAxes([given, gives], result, partials, Partial(reduce_op or "sum"), even)


def _reduced(op: Any, x: Any, reduce_op: str | None, dim: Dims, keepdim: bool) -> Tensor:
    dims = shapes.axes(dim, x.ndim)
    choice = chosen(_axes, (reduce_op, dims, keepdim), False, x._sharding)
    return propagate(op.__name__, lambda block: op(block, dim=dims, keepdim=keepdim), [x], choice)


@DTensor._rule("sum")
def _sum(op: Any, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return converted(_reduced(op, converted(x, dtype), "sum", dim, keepdim), dtype)


@DTensor._rule("mean")
def _mean(op: Any, x: Any, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Any:
    x, reduction = converted(x, dtype), Reduction(x, dim, keepdim)
    check_floats("mean", x)
    if any(x.shape[dim] % x._sharding.pieces(dim) for dim in reduction.axes):
        # The mean of the blocks' means would give a short block too much weight.
        return (x.sum(dim, keepdim, dtype=dtypes.working(x.dtype)) / reduction.count).to(x.dtype)
    return _reduced(op, x, "avg", dim, keepdim)


@DTensor._rule("amax amin")
def _extreme(op: Any, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    # A rank cannot tell from its own block whether the gradient is for it.
    return _reduced(op, x, None if is_tracked(x) else op.__name__[1:], dim, keepdim)


@DTensor._rule("sum_to_size")
def _sum_to_size(_: Any, x: Tensor, *size: Any) -> Tensor:
    shape = shapes.sizes(size)
    shapes.check_fits(shape, x.shape)
    new = x.ndim - len(shape)
    if stretched := [new + dim for dim, n in enumerate(shape) if n != x.shape[new + dim]]:
        x = x.sum(stretched, keepdim=True)
    return x.sum(list(range(new))) if new else x


@DTensor._rule("norm")
def _norm(
    op: Any, x: Any, p: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    p = 2 if p in ("fro", None) else p
    if isinstance(p, str) or p == 0 or not math.isfinite(p):
        return op(x, p, dim, keepdim, dtype=dtype)  # these are written with other ops
    x = converted(x, dtype)
    check_floats("norm", x)
    wide = x.to(dtypes.working(x.dtype))
    total = (wide.square() if p == 2 else wide.abs() ** p).sum(dim, keepdim)
    total = total.redistribute(placements=without_partial(total.placements))
    is_zero = total == 0  # where the root has no slope, and the gradient is taken to be 0
    return (total.masked_fill(is_zero, 1) ** (1 / p)).masked_fill(is_zero, 0).to(x.dtype)


def _along(dim: int, shape: Shape) -> OpAxes:
    labels = [None if axis == dim else axis for axis in range(len(shape))]
    return OpAxes([labels, labels], shape)


@DTensor._rule("softmax log_softmax")
@in_float32
def _softmax(op: Any, x: DTensor, dim: int, dtype: Any = None) -> Tensor:
    choice = chosen(_along, shapes.axis(dim, x.ndim), False, x._sharding)
    return propagate(op.__name__, lambda block: op(block, dim, dtype), [x], choice)
