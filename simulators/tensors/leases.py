"""The tensors that a SharedTensor hands out. They refuse what would put its copies out of step."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from simulators.errors import InvalidOperation
from simulators.tensors.layout import TensorLayout
from simulators.tensors.storage import Storage
from simulators.tensors.tensor import Tensor


@dataclass(eq=False)
class Copy:
    """A shared tensor's memory on one device."""

    values: Tensor
    fresh: bool = False
    alone: bool = False  # no other copy is fresh, so a write here misleads nobody
    dropped: bool = False

    def lend(self, layout: TensorLayout, may_write: bool) -> Tensor:
        """Return a tensor on this copy's memory that checks its freshness at each use."""
        return Tensor(Lease(self, may_write), layout, self.values._writes)

    def free(self) -> None:
        """Release the memory at once, even if a tensor that was handed out still exists."""
        self.fresh, self.dropped = False, True
        storage = self.values._storage
        storage.size, storage.block = 0, None
        storage.array = None if storage.array is None else storage.array[:0].copy()


class Lease(Storage):
    """A proxy for a copy's storage, which refuses to read stale values or to write shared ones."""

    _copy: Copy
    _may_write: bool

    def __init__(self, copy: Copy, may_write: bool) -> None:
        vars(self).update(_copy=copy, _may_write=may_write)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._copy.values._storage, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._copy.values._storage, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, (self._copy, self._may_write)

    def read(self, layout: TensorLayout) -> Any:
        self._check_fresh()
        array = super().read(layout)
        if isinstance(array, np.ndarray) and not (self._may_write and self._copy.alone):
            array.flags.writeable = False  # numpy() hands this view out
        return array

    def own(self) -> None:
        """Check that this copy may be written. Every write calls this first."""
        if not self._may_write:
            raise InvalidOperation(
                "This tensor came from a SharedTensor's read(), so it is read-only: the other "
                "copies would not hear of a write. Ask with read_write(), or clone() it."
            )
        self._check_fresh()
        if not self._copy.alone:
            raise InvalidOperation(
                f"Another device has read the SharedTensor since '{self.device}' got this tensor, "
                "and would not hear of a write to it. Ask again with read_write()."
            )
        super().own()

    def _check_fresh(self) -> None:
        if not self._copy.fresh:
            since = "was dropped" if self._copy.dropped else "is stale, as another device wrote"
            raise InvalidOperation(
                f"This tensor is a SharedTensor's copy on '{self.device}', which {since}. Ask "
                "again with read() or read_write(). To keep values, clone() them in time."
            )
