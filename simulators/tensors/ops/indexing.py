"""`x[key]` and `x[key] = value`.

Integers, slices, None and ... pick a view. Lists, arrays and tensors then gather a copy from that.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from simulators import units
from simulators.errors import (
    DimOutOfBounds,
    DTypeMismatch,
    IndexOutOfBounds,
    InvalidOperation,
    NotSupported,
    ShapeMismatch,
)
from simulators.tensors import dtypes, gpu, shapes
from simulators.tensors.execute import compute, readable, update
from simulators.tensors.graph import check_writable, is_tracked, overwritten, track
from simulators.tensors.layout import TensorLayout, strided
from simulators.tensors.ops.copying import apart
from simulators.tensors.ops.creation import as_array, operands, tensor
from simulators.tensors.ops.views import part
from simulators.tensors.shapes import Shape
from simulators.tensors.storage import moved
from simulators.tensors.tensor import Tensor, method

EVERYTHING = slice(None)


class Gather(NamedTuple):
    """One indexing by tensors: the shape indexed, the axes with indices, and the shape picked."""

    source: Shape
    dims: list[int]
    shape: Shape

    def key(self, indices: Any) -> tuple[Any, ...]:
        along = dict(zip(self.dims, indices, strict=True))
        return tuple([along.get(dim, EVERYTHING) for dim in range(len(self.source))])

    def take(self, x: Tensor, *indices: Tensor) -> Tensor:
        """Return a copy of the elements of `x` at the indices."""
        nbytes = 2 * math.prod(self.shape) * x.element_size() + sum(i.nbytes for i in indices)
        y = compute(
            lambda xp, x, *at: x[self.key(at)], [x, *indices], self.shape, x.dtype, nbytes=nbytes
        )
        return track("index", y, (x, self.added_up, *indices))

    def added_up(self, values: Tensor, *indices: Tensor) -> Tensor:
        """Add the values into zeros at the indices. This is the gradient of `take`."""

        def kernel(xp: Any, values: Any, *at: Any) -> Any:
            numel = math.prod(self.source)  # add.at is fast only along one axis
            places = xp.arange(numel).reshape(self.source)[self.key(at)]
            total = xp.zeros(numel, dtypes.working(dtypes.summed(values.dtype)))
            xp.add.at(total, places.ravel(), values.ravel().astype(total.dtype, copy=False))
            return total.reshape(self.source)

        y = compute(kernel, [values, *indices], self.source, values.dtype, values.numel())
        return track("scatterAdd", y, (values, self.take, *indices))

    def put(self, x: Tensor, value: Tensor, *indices: Tensor) -> None:
        """Write `value` into `x` at the indices."""

        def kernel(xp: Any, target: Any, value: Any, *at: Any) -> None:
            target[self.key(at)] = apart(xp, value, target)

        shapes.check_fits(value.shape, self.shape)
        if tracked := is_tracked(x, value) and x.is_floating_point():
            check_writable(x)
        nbytes = 2 * math.prod(self.shape) * x.element_size() + sum(i.nbytes for i in indices)
        update(kernel, [x], [value, *indices], nbytes=nbytes)
        if tracked:
            rules = (x, self._cleared, *indices), (value, self.take, *indices)
            overwritten(x, track("indexPut", x.detach(), *rules))

    def _cleared(self, g: Tensor, *indices: Tensor) -> Tensor:
        g = g.clone()
        self.put(g, g.new_zeros(()), *indices)
        return g


def gathering(source: Shape, indices: dict[int, Tensor]) -> Gather:
    """Check the index tensor of each axis, and work out the shape that they pick together."""
    picked: Shape = ()
    for dim, index in indices.items():
        check_indices(index, source[dim])
        picked = shapes.broadcast(picked, index.shape)
    dims = list(indices)
    others = [size for dim, size in enumerate(source) if dim not in indices]
    # What adjacent indices pick takes their place. Otherwise it goes in front.
    at = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    return Gather(source, dims, (*others[:at], *picked, *others[at:]))


def check_indices(index: Tensor, size: int, negatives: bool = True) -> None:
    """Raise for an index that is out of bounds, which CuPy would silently wrap around."""
    if index.dtype not in dtypes.INTEGERS:
        message = f"Indices must be integers, not {index.dtype}. Convert them with .long()."
        raise DTypeMismatch("int64", index.dtype.name, message=message)
    if index.numel() and (array := readable(index)) is not None:
        _check_index(int(array.max()), size, negatives)
        _check_index(int(array.min()), size, negatives)


def _check_index(index: int, size: int, negatives: bool = True) -> int:
    if not -size * negatives <= index < size:
        message = f"Index {index} is out of bounds for an axis of size {size}."
        raise IndexOutOfBounds(index, size, message=message)
    return index % size


def _items(x: Tensor, key: Any) -> list[Any]:
    """Return the parts of a key, with `...` written out as slices and each list as an array."""
    items = list(map(_item, key if isinstance(key, tuple) else [key]))
    taken = sum(
        item.ndim if _is_mask(item) else item is not None for item in items if item is not ...
    )
    if taken > x.ndim:
        message = f"There are {taken} indices for a tensor of shape {x.shape}."
        raise DimOutOfBounds(taken - 1, x.ndim, message=message)
    dots = [i for i, item in enumerate(items) if item is ...]
    if len(dots) > 1:
        raise InvalidOperation("An index can have only one `...`.")
    if dots:
        items[dots[0] : dots[0] + 1] = [EVERYTHING] * (x.ndim - taken)
    return items


def _item(item: Any) -> Any:
    if item is None or item is ... or type(item) is int:
        return item
    if type(item) is slice:
        ends = (item.start, item.stop, item.step)
        return slice(*[n if n is None else units.whole(n, "Each part of a slice") for n in ends])
    if isinstance(item, list | tuple | range):
        return as_array(item)[0] if len(item) else np.zeros(0, int)
    if gpu.is_array(item):
        return tensor(item, device="cuda")
    if isinstance(item, Tensor | np.ndarray) and (item.ndim or not _is_mask(item)):
        return item
    if isinstance(item, bool | np.bool_ | Tensor | np.ndarray):
        raise NotSupported("A single bool is not an index here. Use `if`, or a mask with axes.")
    return units.whole(item, "An index")


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray) and item.dtype == dtypes.boolean


def _resolve(x: Tensor, items: list[Any]) -> tuple[Tensor, dict[int, Tensor]]:
    """Return the view that the integers and slices pick, and the index tensors for its axes."""
    layout, dim = x._layout, 0
    plain: list[Any] = []
    indices: dict[int, Tensor] = {}
    for item in items:
        if not isinstance(item, Tensor | np.ndarray):
            layout, dim = _picked(layout, dim, item), dim + (type(item) is not int)
            plain.append(item)
            continue
        for index in _mask_indices(item, layout.shape[dim:]) if _is_mask(item) else [item]:
            if isinstance(index, Tensor):
                indices[dim] = index.to(x.device) if index.device.kind == "cpu" else index
            else:
                if isinstance(index, np.ndarray) and index.size and index.dtype.kind in "iu":
                    for end in (index.max(), index.min()):  # while there are values to check
                        _check_index(int(end), layout.shape[dim])
                indices[dim] = tensor(index, device=x.device)
            plain.append(EVERYTHING)
            dim += 1
    whole = bool(indices) and layout is x._layout
    return x if whole else part("slice", x, layout, tuple(plain)), indices


def _picked(layout: TensorLayout, dim: int, item: Any) -> TensorLayout:
    if item is None:
        shape, strides = ((*part[:dim], 1, *part[dim:]) for part in layout[:2])
        return strided(shapes.sizes(shape), strides, layout.offset)
    if type(item) is int:
        return layout.selected(dim, _check_index(item, layout.shape[dim]))
    if item == EVERYTHING:
        return layout
    if item.step is not None and item.step < 1:
        raise NotSupported("A slice's step must be positive, as in PyTorch. flip() reverses.")
    return layout.sliced(dim, range(layout.shape[dim])[item])


def _mask_indices(mask: Any, sizes: Shape) -> Any:
    _check_covers(mask, sizes)
    return mask.nonzero() if isinstance(mask, np.ndarray) else nonzero(mask, as_tuple=True)


def _check_covers(mask: Any, sizes: Shape) -> None:
    if mask.shape != sizes[: mask.ndim]:
        message = f"A mask of shape {mask.shape} does not fit axes of sizes {sizes[: mask.ndim]}."
        raise ShapeMismatch(sizes[: mask.ndim], mask.shape, message=message)


@method
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """Return the indices of the elements that are not 0, with one row for each element.

    With `as_tuple`, return one vector for each axis, which can be used as an index.

    Raises:
        DataError: On "meta", since the result's shape depends on the values.
    """
    array = readable(input) if input.device.xp else moved(None, "cpu")
    rows = input.device.xp.argwhere(array != 0)
    found = compute(lambda xp, _: rows, [input], rows.shape, dtypes.int64)
    return found.unbind(1) if as_tuple else found


@method
def __getitem__(x: Tensor, key: Any) -> Tensor:
    view, indices = _resolve(x, _items(x, key))
    return gathering(view.shape, indices).take(view, *indices.values()) if indices else view


@method
def __setitem__(x: Tensor, key: Any, value: Any) -> None:
    items, (_, value) = _items(x, key), operands(x, value)
    is_one = not isinstance(value, Tensor) or not value.shape
    if len(items) == 1 and isinstance(mask := items[0], Tensor) and _is_mask(mask) and is_one:
        _check_covers(mask, x.shape)  # this way the mask needs no values
        x.masked_fill_(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), value)
        return
    view, indices = _resolve(x, items)
    gather = gathering(view.shape, indices) if indices else None
    while isinstance(value, Tensor) and value.shape[:1] == (1,):
        value = value[0]  # PyTorch lets extra axes of size 1 in front pass
    if gather is None:
        view.copy_(value)
    else:
        value = value if isinstance(value, Tensor) else x.new_full((), value)
        gather.put(view, value.to(x.dtype), *indices.values())
