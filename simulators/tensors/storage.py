"""The flat memory behind one or more tensors: a NumPy array, a CuPy array, or nothing at all."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from simulators import context
from simulators.errors import AllocationError, DataError, Poisoned
from simulators.tensors import gpu
from simulators.tensors.devices import Device
from simulators.tensors.dtypes import DType
from simulators.tensors.layout import TensorLayout
from simulators.tensors.memory import Allocation, Role, role_of_new
from simulators.tensors.shapes import Shape
from simulators.warnings import ReadInFlight

# A kernel may widen its elements to 8 bytes, and an array's count of bytes must fit in int64.
MOST_ELEMENTS = 2**59


@dataclass(slots=True, eq=False)
class Watch:
    """A range of a storage that an async call is using, and whether the rank has written to it."""

    stretch: range
    filled_by: str | None  # the call, if the stretch is its output
    written: bool = False


class Storage:
    """A flat array that a tensor and its views share, and its entry in a memory ledger.

    Attributes:
        array: The values, or None on "meta".
        block: The allocation that counts this memory, or None if no device counts it.
        on_first_write: Set while `array` is shared copy-on-write, and called before a write.
        poisoned: The ranges that a failed call left undefined, each with a description of the call.
        watches: The ranges that async calls in flight are using.
    """

    __slots__ = (
        "__weakref__", "_role", "array", "block", "device", "dtype", "on_first_write", "poisoned",
        "size", "watches",
    )  # fmt: skip
    kind: Any = None  # the class of a special tensor, whose storage only stands in for one

    def __init__(
        self, shape: Shape, dtype: DType, device: Device, block: Allocation | None = None
    ) -> None:
        """Count the memory, unless `block` already does. The caller fills in `array`."""
        self.size, self.dtype, self.device = math.prod(shape), dtype, device
        self.array: Any = None
        self.on_first_write: Callable[[], None] | None = (
            None  # set while `array` is somebody else's
        )
        self.poisoned: tuple[tuple[range, str], ...] = ()  # stretches, each with its story
        self.watches: tuple[Watch, ...] = ()
        self._role = role_of_new.get()  # kept with no block too, for a run that is given it later
        if block is None:
            rank = context.running.get()
            # In a run with values, "meta" is no memory at all, as in PyTorch.
            if ledger := device.ledger or (
                rank and (device.xp or rank.shapes_only) and rank.memory
            ):
                block = ledger.allocate(shape, dtype, self._role)
        self.block = block
        if not 0 < self.size <= MOST_ELEMENTS and device.xp:
            _check_addressable(shape)

    @property
    def role(self) -> Role:
        return self.block.entry.role if self.block else self._role

    def label(self, role: Role) -> None:
        """Raise the memory's role to `role`, unless it already has a higher one."""
        if not self.block:
            if role > self._role:
                self._role = role
        elif role > self.block.entry.role:
            self.block.entry.role = role

    def read(self, layout: TensorLayout) -> Any:
        """Return the elements as a view of the array, or None on "meta".

        It raises if any of them is poisoned, and warns if an async call has yet to fill them in.
        """
        for stretch, story in self.poisoned:
            if layout.touches(stretch):
                raise Poisoned(
                    message=f"This tensor was the output of {story}, so it holds neither the old "
                    "values nor the result. Overwrite it whole first, with copy_() or zero_()."
                )
        for watch in self.watches:
            if watch.filled_by and not watch.written and layout.touches(watch.stretch):
                warn_of_early_read(watch.filled_by)
        return self.view(layout)

    def write(self, layout: TensorLayout) -> Any:
        """Return the elements as a view, for a caller that is about to set every one of them."""
        self.own()
        for watch in self.watches:
            watch.written |= layout.touches(watch.stretch)
        if self.poisoned and len(span := layout.span) == layout.numel:
            self.poisoned = tuple(
                (rest, story)
                for old, story in self.poisoned
                for rest in (
                    range(old.start, min(old.stop, span.start)),
                    range(max(old.start, span.stop), old.stop),
                )
                if rest
            )
        return self.view(layout)

    def own(self) -> None:
        """Take a private copy of an array that is shared copy-on-write, before a write to it."""
        if self.on_first_write:
            self.on_first_write()
            self.array, self.on_first_write = (
                None if self.array is None else self.array.copy(),
                None,
            )

    def view(self, layout: TensorLayout) -> Any:
        """Return the elements as a view of the array, with no checks."""
        flat = self.array
        if flat is None:
            return None
        if self.device.kind == "cuda":  # a rank's result may lie on another GPU than the caller's
            flat = self.array = moved(flat, "cuda")
        if layout.numel == self.size and layout.contiguous:
            return flat.reshape(layout.shape)
        if layout.contiguous:
            return flat[layout.offset : layout.offset + layout.numel].reshape(layout.shape)
        if layout.numel > MOST_ELEMENTS:
            _check_addressable(layout.shape)
        if self.device.kind == "cuda":
            return gpu.strided(flat, layout.shape, layout.strides, layout.offset)
        width = flat.itemsize
        strides = [stride * width for stride in layout.strides]
        return np.ndarray(layout.shape, flat.dtype, flat, layout.offset * width, strides)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self.size, self.dtype, self.device, self.role, self.array, self.poisoned)


def warn_of_early_read(call: str) -> None:
    context.warn(
        ReadInFlight,
        f"This reads the output of {call}, which is still in flight. It gets the old values here, "
        "and on a cluster whatever has arrived so far. Call wait() on the handle first.",
    )


def _check_addressable(shape: Shape) -> None:
    """Refuse a shape whose bytes overflow. CuPy would give an array over no memory for it."""
    if math.prod(filter(None, shape)) > MOST_ELEMENTS:
        raise AllocationError(
            f"No computer's real memory can hold a tensor of shape {shape}. Make it smaller, or "
            "use device='meta', which keeps shapes alone."
        )


def _rebuilt(
    size: int, dtype: DType, device: Device, role: Role, array: Any, poisoned: Any
) -> Storage:
    storage = Storage((size,), dtype, device)
    storage.label(role)
    storage.array, storage.poisoned = array, poisoned
    return storage


def moved(array: Any, kind: str) -> Any:
    """Return an array in NumPy for "cpu" or CuPy for "cuda", with a copy only if it must move."""
    if kind == "meta":
        return None
    if array is None:
        raise DataError(
            "A tensor on 'meta' has a shape but no values. Run with device='cpu' for the numbers, "
            "or skip this line `if x.is_meta`. sim.record(loss=loss) takes the tensor itself."
        )
    if kind == "cpu" and not gpu.is_array(array):
        return array
    with gpu.translating():
        return gpu.cupy().asarray(array) if kind == "cuda" else array.get()
