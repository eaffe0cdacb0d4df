"""Data sets, and the loader that makes batches of them, with the names of `torch.utils.data`.

To give each rank a part of its own, pass the loader a `parallel.DistributedSampler`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from simulators import units
from simulators.errors import DataError, InvalidOperation, ShapeMismatch
from simulators.tensors import dtypes
from simulators.tensors.ops import missing, random
from simulators.tensors.ops.creation import tensor
from simulators.tensors.ops.joining import stack
from simulators.tensors.tensor import Tensor, check_tensor

__all__ = ["DataLoader", "Dataset", "TensorDataset", "default_collate"]

Example = TypeVar("Example", covariant=True)


class Dataset(Generic[Example]):
    """The base class of a data set. A subclass defines `__getitem__` and `__len__`.

    Example:
        >>> class Squares(sim.utils.data.Dataset):
        ...     def __len__(self):
        ...         return 4
        ...     def __getitem__(self, index):
        ...         return index * index
        >>> list(sim.utils.data.DataLoader(Squares(), batch_size=2))
        [tensor([0, 1]), tensor([4, 9])]
    """

    def __getitem__(self, index: Any) -> Example:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__(self, index).")


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """A data set whose example `i` is the tuple of row `i` of each tensor.

    Example:
        >>> sim.utils.data.TensorDataset(sim.eye(3), sim.arange(3))[1]
        (tensor([0., 1., 0.]), tensor(1))
    """

    def __init__(self, *tensors: Tensor) -> None:
        if not tensors:
            raise InvalidOperation("A TensorDataset needs at least one tensor.")
        for x in tensors:
            check_tensor(x, "TensorDataset")
            if len(x) != (count := len(tensors[0])):
                message = f"Each tensor needs a row for each example: {count} rows meet {len(x)}."
                raise ShapeMismatch((count, *x.shape[1:]), x.shape, message=message)
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(x[index] for x in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


def default_collate(batch: Sequence[Any]) -> Any:
    """Turn a list of examples into a batch, whose tensors have a new first axis.

    Tensors are stacked. Arrays and numbers become tensors on the default device, with float64 for
    Python's floats. Dicts, tuples and lists are collated item by item, and strings are kept.

    Example:
        >>> sim.utils.data.default_collate([{"label": 3}, {"label": 5}])
        {'label': tensor([3, 5])}
    """
    first = batch[0]
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Tensor):
        return stack(list(batch))
    if isinstance(first, np.ndarray | np.generic | int | float):
        return tensor(batch, dtypes.float64 if type(first) is float else None)
    if not isinstance(first, Mapping | Sequence):
        raise TypeError(
            f"A batch cannot be made of {type(first).__name__}. Return tensors, arrays, numbers, "
            "or tuples or dicts of them, or give the loader a collate_fn."
        )
    if len(lengths := sorted({len(example) for example in batch})) > 1:
        raise DataError(
            f"The examples of this batch have from {lengths[0]} to {lengths[-1]} items. Pad them "
            "to one length, in the data set or in a collate_fn."
        )
    if isinstance(first, Mapping):
        return {key: default_collate([example[key] for example in batch]) for key in first}
    columns = [default_collate(column) for column in zip(*batch, strict=True)]
    return getattr(first, "_make", list)(columns)  # a named tuple has _make


class DataLoader(Generic[Example]):
    """An iterable of the batches of a data set. Each `for` loop over it is one epoch.

    A batch is made by the rank itself when the loop asks for it. Its tensor ops take simulated time
    and memory as any others do, and the rest of loading takes none.

    Args:
        dataset: Anything with `__getitem__` and `__len__`.
        batch_size: The examples in a batch. With None, they come one by one, and are not collated.
        shuffle: Whether each epoch has a new random order. It follows from the rank's random
            stream, so from the run's `seed` or `sim.manual_seed`, and is not PyTorch's order.
        sampler: The indices to take in place of all, such as a `parallel.DistributedSampler`.
        batch_sampler: An iterable with a list of indices for each batch.
        num_workers: Accepted as in PyTorch, as are `prefetch_factor` and `persistent_workers`. No
            worker is started. To model slow loading, call `sim.compute` in the data set.
        collate_fn: Makes a batch from a list of examples. The default is `default_collate`.
        pin_memory: Accepted, and ignored, since no transfer here is faster from pinned memory.
        drop_last: Whether to leave out a last batch that is not full.
        generator: A stream to shuffle by, in place of the rank's own.

    Example:
        >>> def program(rank):
        ...     dataset = sim.utils.data.TensorDataset(sim.arange(8))
        ...     sampler = parallel.DistributedSampler(dataset, shuffle=False)
        ...     loader = sim.utils.data.DataLoader(dataset, batch_size=2, sampler=sampler)
        ...     return [x.tolist() for [x] in loader]
        >>> sim.run(program, 2).results
        [[[0, 2], [4, 6]], [[1, 3], [5, 7]]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        *,
        generator: random.Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        if not hasattr(dataset, "__getitem__"):
            raise TypeError(f"A data set needs __getitem__, and {type(dataset).__name__} has none.")
        if batch_size is not None and units.whole(batch_size, "batch_size") < 1:
            raise InvalidOperation(f"batch_size must be 1 or more, not {batch_size}.")
        if shuffle and sampler is not None:
            raise InvalidOperation(
                "The sampler chooses the order, so the loader cannot shuffle too. Leave "
                "shuffle=True out here: a DistributedSampler shuffles by default."
            )
        chooses_batches = batch_size != 1 or shuffle or sampler is not None or drop_last
        if batch_sampler is not None and chooses_batches:
            raise InvalidOperation(
                "A batch_sampler takes the place of batch_size, shuffle, sampler and drop_last."
            )
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.batch_sampler, self.collate_fn = batch_sampler, collate_fn
        self.num_workers, self.pin_memory, self.generator = num_workers, pin_memory, generator
        self.sampler = (
            _AllIndices(dataset, bool(shuffle), generator) if sampler is None else sampler
        )

    def __len__(self) -> int:
        if self.batch_sampler is not None:
            return len(self.batch_sampler)
        size = self.batch_size or 1
        return (len(self.sampler) + (0 if self.drop_last else size - 1)) // size

    def __iter__(self) -> Iterator[Any]:
        if self.batch_size is None:
            examples = (self.dataset[index] for index in self.sampler)
            return map(self.collate_fn or _with_tensors, examples)
        if self.batch_sampler is not None:
            return map(self._batch, self.batch_sampler)
        return map(self._batch, self._grouped(iter(self.sampler), self.batch_size))

    def _grouped(self, indices: Iterator[Any], size: int) -> Iterator[list[Any]]:
        while len(group := list(islice(indices, size))) >= (size if self.drop_last else 1):
            yield group

    def _batch(self, indices: Iterable[Any]) -> Any:
        if type(self.dataset) is TensorDataset and self.collate_fn is None:
            return list(self.dataset[list(indices)])  # the same batch, with one op for each tensor
        return (self.collate_fn or default_collate)([self.dataset[index] for index in indices])


def _with_tensors(example: Any) -> Any:
    """Return an example that is not batched, with tensors in place of its arrays of numbers."""
    if isinstance(example, np.ndarray | np.generic):
        return example if example.dtype.kind in "OSU" else tensor(example)
    if isinstance(example, Mapping):
        return {key: _with_tensors(value) for key, value in example.items()}
    if isinstance(example, tuple | list):
        items = [_with_tensors(item) for item in example]
        return example._make(items) if hasattr(example, "_make") else items
    return example


class _AllIndices:
    """The sampler of a loader that was given none: every index once, perhaps shuffled."""

    def __init__(self, dataset: Any, shuffle: bool, generator: random.Generator | None) -> None:
        self.dataset, self.shuffle, self.generator = dataset, shuffle, generator

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[int]:
        if not self.shuffle:
            return iter(range(len(self)))
        # The order is worked out on the host, so that a run on "meta" has it too.
        keys = random.draw(len(self), self.generator, random.uniform)(np, dtypes.float64)
        return map(int, np.argsort(keys, kind="stable"))


if not TYPE_CHECKING:  # or mypy would let every misspelt name pass
    __getattr__ = missing.only_offering("utils.data", __all__)
