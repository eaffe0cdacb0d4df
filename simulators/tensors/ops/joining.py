"""New tensors that are put together from the elements of others."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from simulators import units
from simulators.errors import InvalidOperation, InvalidShape, NotSupported, ShapeMismatch
from simulators.tensors import dtypes, shapes
from simulators.tensors.execute import compute
from simulators.tensors.graph import track, track_together
from simulators.tensors.shapes import axis, replaced
from simulators.tensors.tensor import Tensor, check_tensor, method, public


@public
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join a list of tensors end to end along the axis `dim`.

    Their sizes must agree along every other axis.

    Example:
        >>> sim.cat([sim.zeros(2), sim.ones(1)])
        tensor([0., 0., 1.])
    """
    _check_list("cat", tensors)
    dtype = dtypes.common([(x.dtype, 2) for x in tensors])
    parts = [x for x in tensors if x.shape != (0,)] or tensors  # PyTorch lets an empty start pass
    first = parts[0].shape
    if not all(x.shape for x in parts):
        raise InvalidOperation("Tensors with no axes cannot be put end to end. Use sim.stack.")
    dim = axis(dim, len(first))
    for x in parts:
        if x.ndim != len(first) or replaced(x.shape, dim) != replaced(first, dim):
            message = f"cat along dim {dim} needs equal sizes elsewhere: {first} and {x.shape}."
            raise ShapeMismatch(first, x.shape, message=message)
    sizes = [x.shape[dim] for x in parts]

    def kernel(xp: Any, *arrays: Any) -> Any:
        return xp.concatenate([array.astype(dtype, copy=False) for array in arrays], dim)

    y = compute(kernel, parts, replaced(first, dim, sum(sizes)), dtype)
    return track_together("cat", y, parts, lambda g, _: g.split(sizes, dim))


@public
def concat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join a list of tensors end to end. It is another name for `cat`."""
    return cat(tensors, dim)


@public
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join a list of tensors of one shape along a new axis, which becomes axis `dim`.

    Example:
        >>> sim.stack([sim.zeros(3), sim.ones(3)]).shape
        (2, 3)
    """
    _check_list("stack", tensors)
    first = tensors[0].shape
    for x in tensors:
        if x.shape != first:
            message = f"stack needs tensors of one shape, but has {first} and {x.shape}."
            raise ShapeMismatch(first, x.shape, message=message)
    return cat([x.unsqueeze(dim) for x in tensors], dim)


def _check_list(name: str, tensors: Any) -> None:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{name} takes a list of tensors, as in sim.{name}([a, b]).")
    if not tensors:
        raise InvalidOperation(f"{name} needs at least one tensor.")
    for x in tensors:
        check_tensor(x, name)


@method
def repeat(x: Tensor, *times: Any) -> Tensor:
    """Return a copy that tiles the whole tensor, so many `times` along each axis."""
    counts = shapes.sizes(times)
    if len(counts) < x.ndim:
        raise InvalidShape(f"repeat needs a count for each axis of {x.shape}, not just {counts}.")
    pairs = list(zip(counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    spaced = x.reshape([n for _, size in pairs for n in (1, size)])
    return spaced.expand([*chain(*pairs)]).clone().view([count * size for count, size in pairs])


@method
def repeat_interleave(input: Tensor, repeats: int, dim: int | None = None) -> Tensor:
    """Repeat each slice along `dim` several times in a row, as in 1, 1, 2, 2.

    Without `dim`, the tensor is flattened first. Unlike in PyTorch, `repeats` is one count for all
    slices.
    """
    if isinstance(repeats, Tensor) and repeats.numel() != 1:
        raise NotSupported("repeat_interleave takes one count for all slices here, not a tensor.")
    x = input.flatten() if dim is None else input
    [count], size, dim = shapes.sizes([repeats]), x.size(dim or 0), axis(dim or 0, x.ndim)
    spaced = x.reshape(replaced(x.shape, dim, size, 1)).expand(replaced(x.shape, dim, size, count))
    return spaced.clone().view(replaced(x.shape, dim, size * count))


@method
def flip(x: Tensor, *dims: Any) -> Tensor:
    """Return a copy with the order of the elements reversed along the axes `dims`."""
    given = shapes.numbers(dims, "dim")
    along = shapes.axes(given, x.ndim) if given else ()
    y = compute(lambda xp, x: (xp.flip(x, along) if along else x).copy(), [x], x.shape, x.dtype)
    return track("flip", y, (x, lambda g: flip(g, along)))


def _triangle(name: str, x: Tensor, diagonal: int) -> Tensor:
    diagonal = units.whole(diagonal, "diagonal")
    if x.ndim < 2:
        raise InvalidShape(f"{name} is for matrices, not for shape {x.shape}.")
    y = compute(lambda xp, x: getattr(xp, name)(x, diagonal), [x], x.shape, x.dtype, x.numel())
    return track(name, y, (x, lambda g: _triangle(name, g, diagonal)))


@method
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Return the lower triangle of each matrix, with zeros above it.

    A positive `diagonal` keeps so many more diagonals, and a negative one so many fewer.
    """
    return _triangle("tril", input, diagonal)


@method
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Return the upper triangle of each matrix, with zeros below it.

    A positive `diagonal` keeps so many fewer diagonals, and a negative one so many more.
    """
    return _triangle("triu", input, diagonal)


@method
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """Make a matrix with a vector on its diagonal, or copy the diagonal of a matrix.

    A positive `diagonal` means one so far above the main diagonal, and a negative one below it.

    Example:
        >>> sim.diag(sim.tensor([1, 2])).tolist()
        [[1, 0], [0, 2]]
        >>> sim.diag(sim.arange(9).view(3, 3), 1)
        tensor([1, 5])
    """
    diagonal = units.whole(diagonal, "diagonal")
    if input.ndim not in (1, 2):
        raise InvalidShape(f"diag is for a vector or a matrix, not for shape {input.shape}.")
    height, width = input.shape if input.ndim == 2 else (len(input) + abs(diagonal),) * 2
    top, left = max(-diagonal, 0), max(diagonal, 0)
    count = max(min(height - top, width - left), 0)
    # In the flattened matrix, each element of a diagonal lies a row and a column after the last.
    first = top * width + left
    places = slice(first, first + count * (width + 1), width + 1)
    if input.ndim == 2:
        return input.flatten()[places].clone()
    flat = input.new_zeros(height * width)
    flat[places] = input
    return flat.view(height, width)
