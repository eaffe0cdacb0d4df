"""The same memory in another shape. Only `reshape` and `flatten` copy, and only if they must."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from simulators.errors import (
    BroadcastError,
    IndexOutOfBounds,
    InvalidOperation,
    InvalidShape,
    NotSupported,
)
from simulators.tensors import graph, shapes
from simulators.tensors.graph import Gradients
from simulators.tensors.layout import TensorLayout
from simulators.tensors.ops.copying import clone
from simulators.tensors.ops.joining import cat
from simulators.tensors.shapes import Dims, axis, replaced
from simulators.tensors.tensor import Tensor, method


@method
def view(x: Tensor, *shape: Any) -> Tensor:
    """Return the same memory in another shape, at no cost. One size may be -1.

    Raises:
        InvalidShape: If the shape has another number of elements.
        InvalidOperation: If no view has that shape, as after a transpose. `reshape` then copies.

    Example:
        >>> x = sim.zeros(4)
        >>> x.view(2, -1)[1] = 7
        >>> x
        tensor([0., 0., 7., 7.])
    """
    if len(shape) == 1 and isinstance(shape[0], str | np.dtype):
        raise NotSupported("view() takes a shape here, and no dtype. x.to(dtype) converts.")
    if (layout := _reshaped(x, shape)) is None:
        raise InvalidOperation(
            f"This tensor of shape {x.shape} is not contiguous, perhaps after a transpose, and no "
            f"view of it has shape {shapes.numbers(shape)}. Use reshape(), which copies if it must."
        )
    return _viewed(x, layout)


@method
def reshape(x: Tensor, *shape: Any) -> Tensor:
    """Return the same elements in another shape: a view if possible, and otherwise a copy.

    One size may be -1, and is then worked out from the others.

    Example:
        >>> sim.arange(6).reshape(2, -1)
        tensor([[0, 1, 2],
                [3, 4, 5]])
    """
    layout = _reshaped(x, shape)
    return _viewed(x, layout) if layout else view(clone(x), *shape)


def _reshaped(x: Tensor, shape: Sequence[Any]) -> TensorLayout | None:
    return x._layout.reshaped(shapes.reshaped(x._layout.shape, shape))


def _viewed(x: Tensor, layout: TensorLayout) -> Tensor:
    old = x._layout.shape
    return graph.view("view", x, layout, lambda g: reshape(g, old))


@method
def view_as(x: Tensor, other: Tensor) -> Tensor:
    """Return a view with the shape of `other`."""
    return view(x, other.shape)


@method
def reshape_as(x: Tensor, other: Tensor) -> Tensor:
    """Reshape the tensor to the shape of `other`."""
    return reshape(x, other.shape)


@method
def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the axes from `start_dim` to `end_dim` into one. It copies only if it must.

    Example:
        >>> sim.zeros(8, 3, 4).flatten(1).shape
        (8, 12)
    """
    start, stop = axis(start_dim, x.ndim), axis(end_dim, x.ndim) + 1
    if start >= stop:
        raise InvalidOperation(
            f"flatten's start_dim {start_dim} comes after its end_dim {end_dim}."
        )
    return reshape(x, *x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])


@method
def unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Return a view in which the axis `dim` is split into several of these `sizes`."""
    parts = shapes.reshaped((x.size(dim),), [sizes])
    return view(x, replaced(x.shape, axis(dim, x.ndim), *parts))


@method
def squeeze(x: Tensor, dim: Dims = None) -> Tensor:
    """Return a view without the axes of size 1: all of them, or only those among `dim`."""
    dims = shapes.axes(dim, x.ndim)
    return view(x, [size for i, size in enumerate(x.shape) if size != 1 or i not in dims])


@method
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    """Return a view with a new axis of size 1, which becomes axis `dim`.

    Example:
        >>> sim.zeros(3).unsqueeze(0).shape
        (1, 3)
    """
    dim = axis(dim, x.ndim + 1)
    return view(x, *x.shape[:dim], 1, *x.shape[dim:])


@method
def permute(x: Tensor, *dims: Any) -> Tensor:
    """Return a view with the axes in another order, so that axis i is the old `dims[i]`."""
    order = [axis(dim, x.ndim) for dim in shapes.numbers(dims, "dim")]
    if sorted(order) != list(range(x.ndim)):
        raise InvalidOperation(f"permute needs each of the {x.ndim} axes once, not {order}.")
    back = sorted(range(x.ndim), key=order.__getitem__)
    return graph.view("permute", x, x._layout.permuted(tuple(order)), lambda g: permute(g, back))


@method
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    """Return a view with two axes swapped.

    Example:
        >>> sim.zeros(2, 3, 4).transpose(0, 2).shape
        (4, 3, 2)
    """
    i, j = axis(dim0, x.ndim), axis(dim1, x.ndim)
    return graph.view("transpose", x, x._layout.transposed(i, j), lambda g: transpose(g, i, j))


@method
def movedim(x: Tensor, source: int, destination: int) -> Tensor:
    """Return a view with the axis `source` moved to the position `destination`."""
    order = list(range(x.ndim))
    if order:
        order.insert(axis(destination, x.ndim), order.pop(axis(source, x.ndim)))
    return permute(x, order)


@method
def t(x: Tensor) -> Tensor:
    """Return the transpose of a matrix, as a view."""
    if x.ndim > 2:
        raise InvalidOperation(f"t() is for matrices, not shape {x.shape}. Use transpose(i, j).")
    return transpose(x, 0, -1)


@method
def expand(x: Tensor, *sizes: Any) -> Tensor:
    """Return a view that repeats axes of size 1, and new ones in front, without a copy.

    A size of -1 keeps that axis as it is. A view that repeats elements cannot be written to.
    """
    given = shapes.numbers(sizes)
    if (new := len(given) - x.ndim) < 0:
        message = f"Shape {x.shape} cannot expand to {given}, which has fewer axes."
        raise BroadcastError(x.shape, given, message=message)
    shape = shapes.sizes(
        [x.shape[i - new] if size == -1 and i >= new else size for i, size in enumerate(given)]
    )
    shapes.check_fits(x.shape, shape)
    return graph.view("expand", x, x._layout.expanded(shape), lambda g: g)


@method
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    """Return a view that is expanded to the shape of `other`."""
    return expand(x, other.shape)


@method
def narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    """Return a view of `length` slices along the axis `dim`, from the index `start` on."""
    dim, size = axis(dim, x.ndim), size_along(x, dim)
    first, length = shapes.numbers([start + size if start < 0 else start, length])
    if not 0 <= first <= first + length <= size:
        message = f"{length} elements from index {start} do not fit in an axis of size {size}."
        raise IndexOutOfBounds(start + length - 1, size, message=message)
    picked = slice(first, first + length)
    layout = x._layout.sliced(dim, range(size)[picked])
    return part("slice", x, layout, (*[slice(None)] * dim, picked))


def part(name: str, x: Tensor, layout: TensorLayout, key: tuple[Any, ...]) -> Tensor:
    """Return the view `x[key]`, for a caller that has already worked out its layout."""
    shape = x.shape

    def rule(g: Tensor) -> Tensor:
        whole = g.new_zeros(shape)
        whole[key] = g
        return whole

    return graph.view(name, x, layout, rule)


@method
def split(x: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Cut the tensor along `dim` into views of one size, or of each size in a list.

    If one size does not divide the axis, the last view is shorter.

    Example:
        >>> sim.arange(5).split(2)
        (tensor([0, 1]), tensor([2, 3]), tensor([4]))
    """
    dim, length = axis(dim, x.ndim), size_along(x, dim)
    sizes = shapes.numbers([split_size_or_sections])
    if not isinstance(split_size_or_sections, list | tuple) and sizes[0] > 0:
        sizes = tuple([min(sizes[0], length - start) for start in range(0, length or 1, sizes[0])])
    if sum(sizes) != length or min(sizes, default=0) < 0:
        raise InvalidShape(f"Parts of sizes {list(sizes)} do not make up an axis of size {length}.")
    edges = pairwise(accumulate(sizes, initial=0))
    layouts = [x._layout.sliced(dim, range(start, stop)) for start, stop in edges]

    def rule(gradients: Gradients, _: object) -> Gradients:
        some = next(g for g in gradients if g is not None)
        pairs = zip(gradients, layouts, strict=True)
        return [cat([some.new_zeros(part.shape) if g is None else g for g, part in pairs], dim)]

    return tuple(graph.views("split", x, layouts, rule))


@method
def chunk(x: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Cut the tensor along `dim` into at most `chunks` views of one size.

    The last may be shorter. As in PyTorch, there may be fewer views than you ask for, so use
    `tensor_split` to get one for each rank.

    Example:
        >>> sim.arange(6).chunk(4)
        (tensor([0, 1]), tensor([2, 3]), tensor([4, 5]))
    """
    size = -(-size_along(x, dim) // _count(chunks))
    return split(x, size or [0] * chunks, dim)


@method
def tensor_split(x: Tensor, sections: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Cut the tensor along `dim` into exactly `sections` views of nearly equal size.

    The sizes differ by at most 1. Unlike PyTorch's, it takes no list of indices.

    Example:
        >>> sim.arange(6).tensor_split(4)
        (tensor([0, 1]), tensor([2, 3]), tensor([4]), tensor([5]))
    """
    if isinstance(sections, list | tuple):
        raise NotSupported("tensor_split takes a number of parts here. split() takes their sizes.")
    size, longer = divmod(size_along(x, dim), _count(sections))
    return split(x, [size + (i < longer) for i in range(sections)], dim)


@method
def unbind(x: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Return all the slices along `dim`, as views without that axis."""
    return tuple(squeeze(row, dim) for row in split(x, [1] * size_along(x, dim), dim))


def size_along(x: Tensor, dim: int) -> int:
    if not x.shape:
        raise InvalidOperation("A tensor with no axes has no parts.")
    return x.shape[axis(dim, x.ndim)]


def _count(parts: int) -> int:
    if shapes.numbers([parts], "The number of parts")[0] < 1:
        raise InvalidShape(f"A tensor splits into 1 part or more, not {parts}.")
    return parts
