"""Where a tensor's elements lie in its flat storage. A view is just another layout.

This is arithmetic on shapes alone, so what is a view and what is a copy is the same on NumPy, on
CuPy and with no values at all. A program asks the same in every step, so answers are cached.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from simulators.tensors.shapes import Shape, replaced

cached = lru_cache(maxsize=4096)


class TensorLayout(NamedTuple):
    """Element `(i, j, ...)` is at `offset + i * strides[0] + j * strides[1] + ...`."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int
    numel: int
    contiguous: bool  # in row-major order, with no gaps

    @property
    def span(self) -> range:
        """The range of the storage from its first element to its last."""
        reach = sum([(size - 1) * stride for size, stride in self._axes()]) + 1
        return range(self.offset, self.offset + (reach if self.numel else 0))

    @property
    def distinct(self) -> int:
        """The number of different elements, which leaves out the repeats of an expanded axis."""
        return math.prod([size for size, stride in self._axes() if stride or not size])

    def touches(self, stretch: range) -> bool:
        """Return whether any of its elements lies in that range of the storage."""
        last = self.offset  # becomes its last element before the stretch ends
        if not self.numel or not stretch or last >= stretch.stop:
            return False
        for size, stride in sorted(self._axes(), key=lambda axis: -axis[1]):
            last += stride and stride * min(size - 1, (stretch.stop - 1 - last) // stride)
        return last >= stretch.start

    def shifted(self, by: int) -> "TensorLayout":
        return self._replace(offset=self.offset + by)

    @cached
    def transposed(self, i: int, j: int) -> "TensorLayout":
        return self.permuted(tuple({i: j, j: i}.get(dim, dim) for dim in range(len(self.shape))))

    @cached
    def permuted(self, order: tuple[int, ...]) -> "TensorLayout":
        shape, strides = (tuple([part[dim] for dim in order]) for part in self[:2])
        return strided(shape, strides, self.offset)

    def sliced(self, dim: int, picked: range) -> "TensorLayout":
        stride = self.strides[dim]
        return strided(
            replaced(self.shape, dim, len(picked)),
            replaced(self.strides, dim, stride * picked.step),
            self.offset + picked.start * stride,
        )

    def selected(self, dim: int, index: int) -> "TensorLayout":
        offset = self.offset + index * self.strides[dim]
        return strided(replaced(self.shape, dim), replaced(self.strides, dim), offset)

    @cached
    def expanded(self, shape: Shape) -> "TensorLayout":
        kept = [0 if size == 1 else stride for size, stride in self._axes()]
        return strided(shape, (0,) * (len(shape) - len(kept)) + tuple(kept), self.offset)

    @cached
    def reshaped(self, shape: Shape) -> "TensorLayout | None":
        """Return the layout of a view with this shape, or None if no strides can describe it.

        That happens when it would merge axes whose elements are not evenly spaced in memory.
        """
        if self.contiguous:
            return dense(shape).shifted(self.offset) if self.offset else dense(shape)
        runs: list[tuple[int, int]] = []  # stretches of axes that behave as one
        for size, stride in self._axes():
            if runs and runs[-1][1] == size * stride:
                runs[-1] = (runs[-1][0] * size, stride)
            elif size > 1:
                runs.append((size, stride))
        strides, left, stride = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return strided(shape, tuple(reversed(strides)), self.offset)

    def _axes(self) -> "zip[tuple[int, int]]":
        return zip(self.shape, self.strides, strict=True)


@cached
def dense(shape: Shape) -> TensorLayout:
    """Return the layout of a new tensor: row-major, with no gaps."""
    strides = [math.prod([size or 1 for size in shape[dim + 1 :]]) for dim in range(len(shape))]
    return TensorLayout(shape, tuple(strides), 0, math.prod(shape), True)


@cached
def strided(shape: Shape, strides: tuple[int, ...], offset: int) -> TensorLayout:
    """Return a layout with these strides, having worked out whether it is contiguous."""
    usual = dense(shape)
    axes = zip(shape, strides, usual.strides, strict=True)
    in_order = all(stride == wanted or size == 1 for size, stride, wanted in axes)
    return TensorLayout(shape, strides, offset, usual.numel, in_order or not usual.numel)
