"""The memory of a rank's simulated GPU over time, kept the same on every run."""

import gc
import math
from array import array
from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from simulators import context
from simulators.errors import AllocationError
from simulators.runtime.rank_faults import RankFaults
from simulators.tensors.dtypes import DType
from simulators.tensors.memory import CATEGORIES, Allocation, Ledger, LedgerEntry, Role
from simulators.tensors.shapes import Shape
from simulators.trace.record import MemoryCurve, Refusal

MOST_REFUSALS = 32  # the latest of a rank that keeps catching the error
_COLUMN = np.array([CATEGORIES.index(role.category) for role in Role])


class CycleCollector:
    """Runs Python's collector of reference cycles at moments that are the same in every run.

    By itself that collector runs at moments that depend on the whole process, and so would a run's
    memory curve. So from a run's first tensor on, it runs only after a fixed number of ticks. The
    tensors that it then finds stay charged until their rank calls `gc.collect()` itself, since
    those ticks are the other ranks' too. A rank that `is_alone` in its process frees them at once.
    """

    # The collector is the process's, and hosts of several runs may take turns in one.
    collecting = _on_schedule = _was_enabled = False
    _in_charge: ClassVar[set["CycleCollector"]] = set()

    def __init__(self, world_size: int, is_alone: bool = False) -> None:
        self._period, self._is_alone = 64 if is_alone else max(2048, 8 * world_size), is_alone
        self._ticks = 0

    def take_over(self) -> None:
        """Turn Python's own schedule off, until `hand_back`."""
        if not self._in_charge:
            CycleCollector._was_enabled = gc.isenabled()
            gc.disable()
            gc.callbacks.append(CycleCollector._notice)
        self._in_charge.add(self)

    def tick(self) -> None:
        """Count a turn or an allocation, and collect if that is due."""
        if self._was_enabled and self in self._in_charge:
            self._ticks += 1
            if self._ticks % self._period == 0:
                nth, CycleCollector._on_schedule = self._ticks // self._period, not self._is_alone
                try:
                    gc.collect(2 if nth % 256 == 0 else 1 if nth % 8 == 0 else 0)
                finally:
                    CycleCollector._on_schedule = False

    def hand_back(self) -> None:
        """Turn Python's own schedule on again, unless another run is still in charge."""
        if self._in_charge == {self}:
            gc.callbacks.remove(CycleCollector._notice)
            if self._was_enabled:
                gc.enable()
        self._in_charge.discard(self)

    @staticmethod
    def _notice(phase: str, _: Any) -> None:
        CycleCollector.collecting = phase == "start"
        if phase == "stop" and not CycleCollector._on_schedule and (rank := context.running.get()):
            rank.memory.sweep()


class RankMemory(Ledger):
    """The ledger of one rank's GPU, which also records when each tensor came and went."""

    def __init__(
        self,
        rank: int,
        capacity: float,
        now: Callable[[], float],
        collector: CycleCollector,
        faults: RankFaults | None,
    ) -> None:
        capacity = min(capacity, 2**62)  # even an unlimited GPU's curve is kept as int64
        super().__init__(f"The GPU of rank {rank}", capacity)
        self._rank, self.refusals = rank, deque[Refusal](maxlen=MOST_REFUSALS)
        self._now: Callable[[], float] | None = now
        self._collector, self._faults, self._installed = collector, faults, capacity
        self._unreachable: list[LedgerEntry] = []
        self._sizes, self._roles = array("q"), bytearray()  # by the entry's number
        self._times, self._events = array("d"), array("q")  # an entry's number, or ~number if freed
        collector.take_over()

    def allocate(self, shape: Shape, dtype: DType, role: Role) -> Allocation:
        self._collector.tick()
        if self._faults and self._now:
            wanted = math.prod(shape) * dtype.itemsize
            left = self._faults.capacity(self._now(), self.used, wanted)
            self.capacity = min(self._installed, left)
        try:
            block = super().allocate(shape, dtype, role)
        except AllocationError:
            if self._now:
                sizes = math.prod(shape) * dtype.itemsize, self.used, self.capacity
                self.refusals.append(Refusal(self._rank, self._now(), f"{dtype} {shape}", *sizes))
            raise
        self._sizes.append(block.entry.nbytes)
        self._roles.append(role)
        if now := self._now:
            self._times.append(now())
            self._events.append(block.entry.number)
        return block

    def free(self, entry: LedgerEntry) -> None:
        if (now := self._now) is None:
            return
        if self._collector.collecting:
            self._unreachable.append(entry)
        else:
            super().free(entry)
            self._roles[entry.number] = entry.role
            self._times.append(now())
            self._events.append(~entry.number)

    def sweep(self) -> None:
        """Free the tensors that the collector of cycles has found."""
        while self._unreachable:
            self.free(self._unreachable.pop())

    def stop(self) -> None:
        """Stop recording, since what is freed from now on belongs to no run."""
        self._now = None

    def curve(self, until: float) -> MemoryCurve | None:
        """Return the memory over time, and empty the ledger, which may outlive the run."""
        for entry in self.live.values():
            self._roles[entry.number] = entry.role
        times, events = np.maximum.accumulate(self._times), np.array(self._events, np.int64)
        sizes, roles = np.array(self._sizes, np.int64), np.array(self._roles, np.intp)
        del self._times[:], self._events[:], self._sizes[:], self._roles[:]
        self.live = {}
        events, times = events[times <= until], times[times <= until]
        number = np.where(events < 0, ~events, events)
        changes = np.where(events < 0, -sizes[number], sizes[number])
        return MemoryCurve.of(times, _COLUMN[roles[number]], changes) if len(times) else None
