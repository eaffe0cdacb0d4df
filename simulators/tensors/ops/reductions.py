"""Reductions: ops that combine the elements along some axes into one number.

`dim` is one axis, several, or None for all. With `keepdim`, those axes stay with size 1.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from simulators.errors import (
    DataError,
    InvalidOperation,
    InvalidShape,
    NotSupported,
    UnsupportedDType,
)
from simulators.tensors import dtypes, shapes
from simulators.tensors.dtypes import DType
from simulators.tensors.execute import Kernel, compute, readable
from simulators.tensors.graph import track
from simulators.tensors.ops.elementwise import apply
from simulators.tensors.shapes import Dims, Shape
from simulators.tensors.tensor import Tensor, check_tensor, method


class Reduction:
    """The axes and shapes of one reduction. It holds no tensor, so a gradient rule may keep it."""

    def __init__(self, x: Tensor, dim: Dims, keepdim: bool) -> None:
        self.whole = x.shape
        dims = dim if dim is None else shapes.numbers([dim], "dim")
        self.axes, self.kept, dropped, self.count = _reduced_shapes(self.whole, dims)
        self.shape = self.kept if keepdim else dropped

    def run(self, kernel: Kernel, x: Tensor, dtype: DType, flops: int = 1) -> Tensor:
        """Compute the reduction with `kernel(xp, x, axes)`, which may keep or drop the axes."""

        def shaped(xp: Any, array: Any) -> Any:
            return kernel(xp, array, self.axes).reshape(self.shape)

        return compute(shaped, [x], self.shape, dtype, flops * x.numel())

    def spread(self, reduced: Tensor) -> Tensor:
        """Broadcast a reduced tensor back to the input's shape, as a view."""
        return reduced.reshape(self.kept).expand(self.whole)

    def gradient(self, kernel: Kernel) -> Callable[..., Tensor]:
        """Make a gradient rule from `kernel(xp, g, x, y)`, whose arrays have the input's shape."""
        return lambda g, x, y: apply(kernel, self.spread(g), x, self.spread(y), flops=3)

    def check_not_empty(self, name: str) -> None:
        if not self.count:
            raise InvalidOperation(f"There is no {name} of no elements, as in shape {self.whole}.")


@lru_cache(maxsize=4096)
def _reduced_shapes(shape: Shape, dims: Dims) -> tuple[tuple[int, ...], Shape, Shape, int]:
    """Return the axes, the shape with them kept and dropped, and the elements for each result."""
    axes = shapes.axes(dims, len(shape))
    kept = tuple([1 if i in axes else n for i, n in enumerate(shape)])
    dropped = tuple([n for i, n in enumerate(shape) if i not in axes])
    return axes, kept, dropped, math.prod([shape[i] for i in axes])


def converted(x: Tensor, dtype: Any) -> Tensor:
    return x if dtype is None else x.to(dtype=dtype)


def check_floats(name: str, x: Tensor) -> None:
    if not x.is_floating_point():
        message = f"{name} is for floats, not {x.dtype}. Write x.float().{name}()."
        raise UnsupportedDType(x.dtype.name, message=message)


@method
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """Add up the elements, either all of them or along the axes `dim`.

    Integers and bools give int64. On "cpu", a sum that keeps the last axis adds one term at a time,
    as NumPy does, so a million terms in float32 can be off by 1%. Use float64 for those.

    Args:
        dim: One axis, several, or None for all.
        keepdim: Whether those axes stay in the result, with size 1.
        dtype: What the elements are converted to first.

    Example:
        >>> x = sim.tensor([[1, 2], [3, 4]])
        >>> x.sum(), x.sum(1)
        (tensor(10), tensor([3, 7]))
    """
    x, reduction = converted(input, dtype), Reduction(input, dim, keepdim)
    gives = dtypes.summed(x.dtype) if dtype is None else x.dtype
    y = reduction.run(lambda xp, x, axes: x.sum(axes), x, gives)
    return track("sum", y, (x, reduction.spread))


@method
def sum_to_size(x: Tensor, *size: Any) -> Tensor:
    """Sum down to a shape that broadcasts to this tensor's, which undoes broadcasting."""
    shape = shapes.sizes(size)
    if shape == x.shape:
        return x
    shapes.check_fits(shape, x.shape)
    padded = (1,) * (x.ndim - len(shape)) + shape
    reduction = Reduction(x, [i for i in range(x.ndim) if padded[i] == 1], keepdim=True)
    reduction.shape = shape
    y = reduction.run(lambda xp, x, axes: x.sum(axes), x, dtypes.summed(x.dtype))
    return track("sum", y, (x, reduction.spread))


@method
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """Return the mean of the elements, either of all or along the axes `dim`.

    The tensor must hold floats, or `dtype` must convert it. The arguments are those of `sum`.

    Example:
        >>> sim.tensor([[1.0, 2.0], [3.0, 4.0]]).mean(0)
        tensor([2., 3.])
    """
    x, reduction = converted(input, dtype), Reduction(input, dim, keepdim)
    check_floats("mean", x)
    y = reduction.run(lambda xp, x, axes: x.sum(axes) / reduction.count, x, x.dtype)
    return track("mean", y, (x, lambda g: reduction.spread(g / reduction.count)))


@method
def prod(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Multiply the elements together, either all of them or along the axes `dim`."""
    reduction = Reduction(input, dim, keepdim)

    def of_the_others(xp: Any, g: Any, x: Any, _: Any) -> Any:
        zero = x == 0
        others = xp.where(zero, 1, x).prod(reduction.axes, keepdims=True) / xp.where(zero, 1, x)
        return xp.where(zero.sum(reduction.axes, keepdims=True) > zero, 0, g * others)

    y = reduction.run(lambda xp, x, axes: x.prod(axes), input, dtypes.summed(input.dtype))
    return track("prod", y, (input, reduction.gradient(of_the_others), input, y))


@method
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """Return the variance of the elements, either of all or along the axes `dim`.

    For n elements it divides by `n - 1`, by `n` if `unbiased` is false, or by `n - correction`.
    """
    if dim is True or dim is False:
        return var(input, None, bool(dim))
    check_floats("var", input)
    reduction = Reduction(input, dim, keepdim)
    divisor = max(reduction.count - (unbiased if correction is None else correction), 0)

    def centred(x: Any) -> Any:
        return x - x.sum(reduction.axes, keepdims=True) / reduction.count

    y = reduction.run(
        lambda xp, x, axes: (centred(x) ** 2).sum(axes) / divisor, input, input.dtype, 4
    )
    rule = reduction.gradient(lambda xp, g, x, _: 2 * g * centred(x) / divisor)
    return track("var", y, (input, rule, input, y))


@method
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """Return the standard deviation, which is the square root of `var`.

    Where it is 0, its gradient is 0 too.
    """
    check_floats("std", input)
    variance = var(input, dim, unbiased, keepdim, correction=correction)

    def rule(g: Tensor, y: Tensor) -> Tensor:
        return apply(lambda xp, g, y: xp.where(y == 0, 0, g / (2 * y)), g, y)

    y = apply("sqrt", variance)
    return track("std", y, (variance, rule, y))


@method
def norm(
    input: Tensor, p: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """Return the p-norm of the elements, either of all or along the axes `dim`.

    `p` is a number, plus or minus infinity, or "fro", which means 2. The norm 0 counts the elements
    that are not 0. `sim.linalg.norm` has the norms of matrices.

    Example:
        >>> sim.tensor([3.0, 4.0]).norm()
        tensor(5.)
    """
    input = converted(input, dtype)
    check_floats("norm", input)
    p = 2 if p in ("fro", None) else math.inf if p == "inf" else p
    if isinstance(p, str) or math.isnan(p):
        raise NotSupported(f"norm takes a number, infinity or 'fro' here, not {p!r}.")
    if math.isinf(p):
        return (amax if p > 0 else amin)(input.abs(), dim, keepdim)
    if p == 0:
        return sum(input != 0, dim, keepdim).to(input.dtype)
    reduction = Reduction(input, dim, keepdim)

    def kernel(xp: Any, x: Any, axes: Any) -> Any:
        return (x * x if p == 2 else xp.abs(x) ** p).sum(axes) ** (1 / p)

    def gradient(xp: Any, g: Any, x: Any, y: Any) -> Any:
        return xp.where(x == 0, 0, g * xp.sign(x) * (xp.abs(x) / y) ** (p - 1))

    y = reduction.run(kernel, input, input.dtype, 2)
    return track("norm", y, (input, reduction.gradient(gradient), input, y))


def _extreme(name: str, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """Compute `amax` or `amin`. Elements that tie share the gradient equally."""
    reduction = Reduction(x, dim, keepdim)
    reduction.check_not_empty(name)

    def gradient(xp: Any, g: Any, x: Any, y: Any) -> Any:
        chosen = (x == y) | xp.isnan(x)
        return g * chosen / chosen.sum(reduction.axes, keepdims=True)

    y = reduction.run(lambda xp, x, axes: getattr(x, name)(axes), x, x.dtype)
    return track(name, y, (x, reduction.gradient(gradient), x, y))


@method
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return the largest values along the axes `dim`. Elements that tie share the gradient."""
    return _extreme("max", input, dim, keepdim)


@method
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return the smallest values along the axes `dim`. Elements that tie share the gradient."""
    return _extreme("min", input, dim, keepdim)


@method
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """Return `log(sum(exp(input)))` along the axes `dim`, computed without overflow."""
    x, reduction = input.to(dtypes.floating(input.dtype)), Reduction(input, dim, keepdim)

    def kernel(xp: Any, x: Any, axes: Any) -> Any:
        top = x.max(axes, keepdims=True) if reduction.count else x.sum(axes, keepdims=True)
        top = xp.where(xp.isinf(top), 0, top)
        return xp.log(xp.exp(x - top).sum(axes, keepdims=True)) + top

    y = reduction.run(kernel, x, x.dtype, 4)
    return track(
        "logsumexp", y, (x, reduction.gradient(lambda xp, g, x, y: g * xp.exp(x - y)), x, y)
    )


@method
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Test whether any element is true, among all or along the axes `dim`."""
    return Reduction(input, dim, keepdim).run(
        lambda xp, x, axes: x.any(axes), input, dtypes.boolean
    )


@method
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Test whether every element is true, among all or along the axes `dim`."""
    return Reduction(input, dim, keepdim).run(
        lambda xp, x, axes: x.all(axes), input, dtypes.boolean
    )


@method
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """Count the elements that are not 0, either among all or along the axes `dim`."""
    return Reduction(input, dim, False).run(
        lambda xp, x, axes: (x != 0).sum(axes), input, dtypes.int64
    )


@method
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """Count each of 0, 1, 2, ... in a vector of integers, or add up their `weights`.

    The result reaches to the largest integer, and has at least `minlength` elements. On "meta" that
    integer is unknown, so `minlength` must be given, and is taken to be enough.

    Example:
        >>> sim.bincount(sim.tensor([2, 0, 2]), minlength=4)
        tensor([1, 0, 2, 0])
    """
    if input.ndim != 1:
        raise InvalidShape(f"bincount is for a vector, not for shape {input.shape}. flatten() it.")
    [length] = shapes.sizes([minlength])
    if input.numel() and not input.is_meta:
        length = max(length, int(readable(input).max()) + 1)
    elif input.numel() and not length:
        raise DataError("On 'meta' there are no values to give bincount's length. Pass minlength=.")
    if weights is None:
        weights = input.new_ones((), dtype=dtypes.int64).expand(input.shape)
    else:
        check_tensor(weights, "bincount")
        weights = weights if weights.dtype == dtypes.float32 else weights.double()
    return weights.new_zeros(length).index_add_(0, input, weights)


@method
def cumsum(input: Tensor, dim: int) -> Tensor:
    """Return the running totals along the axis `dim`.

    On "cpu" it adds one term at a time, so convert a very long float32 axis to float64 first.
    """
    dim, shape = shapes.axis(dim, input.ndim), input.shape
    gives = dtypes.summed(input.dtype)
    y = compute(
        lambda xp, x: xp.cumsum(x.reshape(shape or 1), dim).reshape(shape),
        [input],
        shape,
        gives,
        input.numel(),
    )
    return track("cumsum", y, (input, lambda g: cumsum(g.flip(dim), dim).flip(dim)))
