"""Counting a device's memory. An allocation counts for as long as something refers to it."""

import enum
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from simulators import phrases
from simulators.errors import AllocationError
from simulators.tensors.dtypes import DType
from simulators.tensors.shapes import Shape
from simulators.units import show_size


class Role(enum.IntEnum):
    """What memory is used for. Memory with several roles counts as the highest, from the start."""

    UNKNOWN = 0
    ACTIVATIONS = 1
    BUFFERS = 2
    OPTIMIZER = 3
    GRADIENTS = 4
    PARAMETERS = 5

    @property
    def category(self) -> str:
        return (self or Role.BUFFERS).name.lower()


CATEGORIES = ("parameters", "gradients", "optimizer", "activations", "buffers")

role_of_new: ContextVar[Role] = ContextVar("role_of_new", default=Role.UNKNOWN)


@contextmanager
def allocating(role: Role) -> Iterator[None]:
    """Give this role to the tensors that are made inside the `with` block."""
    token = role_of_new.set(role)
    try:
        yield
    finally:
        role_of_new.reset(token)


@dataclass(slots=True)
class LedgerEntry:
    """One line of a ledger: the size and the role of an allocation, and the tensor it was for."""

    number: int
    nbytes: int
    role: Role
    shape: Shape
    dtype: DType


class Allocation:
    """A handle on an entry in a ledger. When its last reference goes, the memory is freed."""

    __slots__ = ("entry", "ledger")

    def __init__(self, ledger: "Ledger", entry: LedgerEntry) -> None:
        self.ledger, self.entry = ledger, entry

    def __del__(self) -> None:
        self.ledger.free(self.entry)


class Ledger:
    """The allocations on one device, with their total and its peak."""

    def __init__(self, owner: str, capacity: float) -> None:
        self.owner, self.capacity = owner, capacity
        self.used = self.peak = 0
        self.live: dict[int, LedgerEntry] = {}
        self._entries = 0

    def allocate(self, shape: Shape, dtype: DType, role: Role) -> Allocation:
        """Count the memory of a new tensor, or raise `AllocationError` if it does not fit."""
        entry = LedgerEntry(self._entries, math.prod(shape) * dtype.itemsize, role, shape, dtype)
        if self.used + entry.nbytes > self.capacity:
            raise AllocationError(self._shortage(entry))
        self._entries += 1
        self.live[entry.number] = entry
        self.used += entry.nbytes
        if self.used > self.peak:
            self.peak = self.used
        return Allocation(self, entry)

    def free(self, entry: LedgerEntry) -> None:
        del self.live[entry.number]
        self.used -= entry.nbytes

    def by_category(self) -> dict[str, int]:
        held = dict.fromkeys(CATEGORIES, 0)
        for entry in list(self.live.values()):
            held[entry.role.category] += entry.nbytes
        return held

    def _shortage(self, wanted: LedgerEntry) -> str:
        """Explain an allocation that does not fit: what holds the memory, and what would help."""
        story = (
            f"{self.owner} is out of memory: {wanted.dtype} {wanted.shape} needs "
            f"{show_size(wanted.nbytes)}, and {show_size(self.used)} of "
            f"{show_size(self.capacity)} is in use."
        )
        if not self.used:
            return f"{story} Make it smaller, or split it."
        held = Counter(self.by_category()).most_common()
        lines = [f"{name}: {show_size(size)}{self._largest(name)}" for name, size in held if size]
        too_large = wanted.nbytes > self.capacity
        advice = "Even alone it would not fit: split it." if too_large else _ADVICE[held[0][0]]
        return f"{story} It is held by{phrases.bullets(lines)}\n{advice}"

    def _largest(self, category: str) -> str:
        alike = Counter(
            (entry.nbytes, f"{entry.dtype} {entry.shape}")
            for entry in list(self.live.values())
            if entry.role.category == category
        )
        (_, what), count = max(alike.items(), key=lambda item: item[0][0] * item[1])
        return f", led by {count:,} × {what}"


_SHARD = "Use a narrower dtype, or shard the model's state across ranks."
_ADVICE = {
    "parameters": _SHARD,
    "gradients": _SHARD,
    "optimizer": _SHARD,
    "activations": "Use a smaller batch or activation checkpointing, evaluate under "
    "sim.no_grad(), and keep loss.item() rather than the loss with its graph.",
    "buffers": "Delete the tensors that are no longer needed, or keep data in NumPy arrays.",
}
