"""New sparse tensors. Their indices are always checked, where PyTorch checks only on request."""

from typing import Any

from simulators.errors import (
    DataError,
    DTypeMismatch,
    IndexOutOfBounds,
    InvalidOperation,
    InvalidShape,
    ShapeMismatch,
)
from simulators.tensors import dtypes, shapes
from simulators.tensors.devices import Device, DeviceLike
from simulators.tensors.dtypes import int64
from simulators.tensors.execute import readable
from simulators.tensors.ops.creation import as_array, as_tensor, empty, tensor
from simulators.tensors.shapes import Shape
from simulators.tensors.sparse.tensor import (
    CSC,
    CSR,
    MemoryLayout,
    SparseForm,
    SparseTensor,
    check_untracked,
    coo,
)
from simulators.tensors.tensor import Tensor, public


@public
def sparse_coo_tensor(
    indices: Any = None,
    values: Any = None,
    size: Any = None,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
    check_invariants: bool | None = None,
    is_coalesced: bool | None = None,
) -> Tensor:
    """Make a sparse tensor from the coordinates and the values of its entries.

    Entries with equal indices add up. With `size` alone, the tensor has no entries.

    Args:
        indices: Integers, with a row for each sparse axis and a column for each entry.
        values: A number for each entry. With more axes, each entry is a dense block, such as a row
            of an embedding table. A tensor is shared, and not copied.
        size: The shape. The default is the smallest that holds the entries.
        check_invariants: Accepted as in PyTorch. The indices are checked in any case.
        is_coalesced: Whether the entries are sorted and distinct, which is checked too.

    Raises:
        IndexOutOfBounds: If an index is negative or outside its axis.
        ShapeMismatch: If the shapes of `indices` and `values` do not fit each other or `size`.

    Example:
        >>> sim.sparse_coo_tensor([[0, 1, 1], [2, 0, 0]], [3, 4, 5], (2, 3)).to_dense().tolist()
        [[0, 0, 3], [9, 0, 0]]
    """
    if indices is None and values is None and size is not None:
        indices, values = [[]] * len(shapes.sizes([size])), empty(0, device=device)
    if indices is None or values is None:
        raise TypeError("sparse_coo_tensor needs both indices and values, or else only size=.")
    values = _values(values, dtype, device)
    indices, seen = _integers("indices", indices, 2, values.device)
    if not len(indices):
        raise InvalidShape("A sparse tensor has indices for at least one of its axes.")
    if size is None:
        size = (*[_extent(seen, row) for row in range(len(indices))], *values.shape[1:])
    if len(shape := shapes.sizes([size])) < len(indices):
        message = f"There are indices for {len(indices)} axes, which shape {shape} does not have."
        raise ShapeMismatch((len(shape), indices.shape[1]), indices.shape, message=message)
    _check_values(values, (indices.shape[1], *shape[len(indices) :]), shape)
    if seen is not None:
        for dim in range(len(indices)):
            _check_bounds(seen[dim], dim, shape)
        if is_coalesced and not _is_ascending(seen):
            raise InvalidOperation(
                "is_coalesced=True, but the entries are not sorted and distinct. Leave it out, and "
                "call coalesce()."
            )
    return coo(shape, values, indices, bool(is_coalesced))


@public
def sparse_csr_tensor(
    crow_indices: Any,
    col_indices: Any,
    values: Any,
    size: Any = None,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
    check_invariants: bool | None = None,
) -> Tensor:
    """Make a sparse matrix in the layout of compressed sparse rows.

    Row i has the entries from `crow_indices[i]` up to `crow_indices[i + 1]`. Within a row, their
    `col_indices` must rise. The other arguments and the errors are those of `sparse_coo_tensor`.

    Example:
        >>> sim.sparse_csr_tensor([0, 2, 3], [0, 2, 1], [3, 4, 5]).to_dense().tolist()
        [[3, 0, 4], [0, 5, 0]]
    """
    return _compressed(CSR, crow_indices, col_indices, _values(values, dtype, device), size)


@public
def sparse_csc_tensor(
    ccol_indices: Any,
    row_indices: Any,
    values: Any,
    size: Any = None,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
    check_invariants: bool | None = None,
) -> Tensor:
    """Make a sparse matrix in the layout of compressed sparse columns.

    It is `sparse_csr_tensor` with rows and columns swapped.

    Example:
        >>> sim.sparse_csc_tensor([0, 2, 3], [0, 2, 1], [3, 4, 5]).to_dense().tolist()
        [[3, 0], [0, 5], [4, 0]]
    """
    return _compressed(CSC, ccol_indices, row_indices, _values(values, dtype, device), size)


def _compressed(layout: MemoryLayout, starts: Any, minor: Any, values: Tensor, size: Any) -> Tensor:
    """Check and make a CSR or CSC matrix. The major axis is the one that is compressed."""
    (starts_name, minor_name), major = layout.value, 0 if layout is CSR else 1
    starts, seen_starts = _integers(starts_name, starts, 1, values.device)
    minor, seen_minor = _integers(minor_name, minor, 1, values.device)
    if size is None:
        size = (max(len(starts) - 1, 0), _extent(seen_minor, ...))[:: -1 if major else 1]
    if len(shape := shapes.sizes([size])) != 2:
        raise InvalidShape(f"{layout} is for matrices, not for shape {shape}. COO takes any shape.")
    if len(starts) != (needed := shape[major] + 1):
        message = f"For shape {shape}, {starts_name} needs {needed} elements, not {len(starts)}."
        raise ShapeMismatch((needed,), starts.shape, message=message)
    _check_values(values, minor.shape, shape)
    if seen_minor is not None:
        _check_bounds(seen_minor, 1 - major, shape)
    if seen_starts is not None:
        edges = seen_starts.tolist()
        if edges[0] != 0 or edges[-1] != len(minor) or edges != sorted(edges):
            raise InvalidOperation(
                f"{starts_name} must begin at 0, never fall, and end at the number of entries, "
                f"which is {len(minor):,}."
            )
        falls = [] if seen_minor is None else (seen_minor[1:] <= seen_minor[:-1]).nonzero()[0] + 1
        if len(falls) and not set(edges).issuperset(falls.tolist()):  # type: ignore[union-attr]
            raise InvalidOperation(
                f"{minor_name} must rise within each {'column' if major else 'row'}. "
                "sparse_coo_tensor takes entries that repeat, and in any order."
            )
    return SparseTensor._of(shape, (values, starts, minor), SparseForm(layout))


def _values(data: Any, dtype: Any, device: DeviceLike) -> Tensor:
    check_untracked(data)
    make = as_tensor if isinstance(data, Tensor) else tensor
    return make(data, dtype, device).detach()


def _integers(name: str, data: Any, ndim: int, device: Device) -> tuple[Tensor, Any]:
    """Return a copy of the indices, and an array to check them by, if they have values.

    Lists and arrays have values even in a run on "meta".
    """
    if isinstance(data, Tensor):
        shape, dtype, seen = data.shape, data.dtype, readable(data)
    else:
        seen, dtype = as_array(data)
        shape = seen.shape
    if dtype not in dtypes.INTEGERS and 0 not in shape:  # an empty list looks like floats
        message = f"{name} must be integers, not {dtype}. Convert them with .long()."
        raise DTypeMismatch("int64", dtype.name, message=message)
    if len(shape) != ndim:
        wanted = "a vector" if ndim == 1 else "a matrix with a row for each sparse axis"
        message = f"{name} must be {wanted}, and not have shape {shape}."
        raise ShapeMismatch((-1,) * ndim, shape, message=message)
    return tensor(data, int64, device), seen


def _extent(seen: Any, row: Any) -> int:
    """Return the size of the smallest axis that holds a row of indices."""
    if seen is None:
        raise DataError("On 'meta' the indices have no values to give the shape. Pass size=.")
    return max(int(seen[row].max()) + 1, 0) if seen.size else 0


def _check_values(values: Tensor, expected: Shape, shape: Shape) -> None:
    if values.shape != expected:
        raise ShapeMismatch(
            expected,
            values.shape,
            message=f"For these indices into shape {shape}, the values must have shape {expected}, "
            f"not {values.shape}.",
        )


def _check_bounds(seen: Any, dim: int, shape: Shape) -> None:
    for index in (int(seen.min()), int(seen.max())) if seen.size else ():
        if not 0 <= index < shape[dim]:
            message = f"Index {index} is out of bounds for dim {dim} of sparse shape {shape}."
            raise IndexOutOfBounds(index, shape[dim], message=message)


def _is_ascending(seen: Any) -> bool:
    """Return whether each column of indices comes after the one before it, as in a dictionary."""
    rises: Any = False
    for row in seen[::-1]:
        rises = (row[1:] > row[:-1]) | ((row[1:] == row[:-1]) & rises)
    return bool(rises.all())
