"""From one layout to another, by way of COO.

The number of entries often depends on the values. On "meta" it is then the most that it could be.
"""

import math
from typing import Any

from simulators import units
from simulators.errors import InvalidShape
from simulators.tensors import dtypes
from simulators.tensors.dtypes import int64
from simulators.tensors.execute import compute, compute_many, readable, update, widened
from simulators.tensors.ops.joining import stack
from simulators.tensors.sparse.tensor import (
    COO,
    CSC,
    CSR,
    STRIDED,
    MemoryLayout,
    SparseForm,
    SparseTensor,
    check_layout,
    check_untracked,
    coo,
    form,
    parts,
    sparse_method,
)
from simulators.tensors.tensor import Tensor


def grouped(xp: Any, indices: Any) -> tuple[Any, Any]:
    """Return the distinct columns of `indices` in order, and each entry's place among them."""
    if not indices.shape[1]:
        return indices.copy(), xp.zeros(0, int64)
    order = xp.lexsort(indices[::-1])  # which sorts by its last row first
    ordered, is_new = indices[:, order], xp.ones(len(order), bool)
    is_new[1:] = (ordered[:, 1:] != ordered[:, :-1]).any(0)
    places = xp.empty(len(order), int64)
    places[order] = xp.cumsum(is_new) - 1
    return ordered[:, is_new], places


def _added_up(xp: Any, values: Any, places: Any, count: int) -> Any:
    """Return `count` rows, each the sum of the rows of `values` that have its place."""
    width = math.prod(values.shape[1:])
    total = xp.zeros(count * width, dtypes.working(dtypes.summed(values.dtype)))
    # Element by element, because NumPy's add.at is fast only along one axis.
    targets = places.reshape(-1, 1) * width + xp.arange(width)
    xp.add.at(total, targets.reshape(-1), values.reshape(-1).astype(total.dtype, copy=False))
    return total.reshape(count, *values.shape[1:])


@sparse_method
def coalesce(x: Tensor) -> Tensor:
    """Return a COO tensor with its entries sorted, and those with equal indices added up.

    Example:
        >>> x = sim.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 3.0], (4,)).coalesce()
        >>> x.indices(), x.values()
        (tensor([[0, 2]]), tensor([2., 4.]))
    """
    check_layout("coalesce()", x, COO)
    if form(x).is_coalesced:
        return x
    values, indices = parts(x)
    if x.is_meta:
        count = min(len(values), math.prod(x.shape[: len(indices)]))
    else:
        distinct, places = grouped(x.device.xp, readable(indices))
        count = distinct.shape[1]
    sums, where = compute_many(
        lambda xp, values, _: (_added_up(xp, values, places, count), distinct),
        [values, indices],
        [((count, *values.shape[1:]), x.dtype), ((len(indices), count), int64)],
        values.numel(),
    )
    return coo(x.shape, sums, where, is_coalesced=True)


def add_into(target: Tensor, x: Tensor, alpha: float = 1) -> None:
    """Add `alpha * x` to a dense tensor in place. Only the elements at its entries are touched."""
    values, indices = parts(to_sparse(x))

    def kernel(xp: Any, target: Any, values: Any, indices: Any) -> None:
        distinct, places = grouped(xp, indices)
        sums, where = _added_up(xp, values, places, distinct.shape[1]), tuple(distinct)
        target[where] = (widened(target[where]) + alpha * sums).astype(target.dtype)

    nbytes = indices.nbytes + values.nbytes + 2 * values.numel() * target.element_size()
    update(kernel, [target], [values, indices], (1 + (alpha != 1)) * values.numel(), nbytes=nbytes)


@sparse_method
def to_dense(x: Tensor) -> Tensor:
    """Return a sparse tensor with all of its zeros written out, or a dense one as it is.

    Example:
        >>> sim.sparse_coo_tensor([[2, 0]], [1.0, 2.0], (4,)).to_dense()
        tensor([2., 0., 1., 0.])
    """
    if x.layout is STRIDED:
        return x
    add_into(whole := parts(x)[0].new_zeros(x.shape), x)
    return whole


@sparse_method
def to_sparse(x: Tensor, sparse_dim: int | None = None) -> Tensor:
    """Return the tensor in the COO layout.

    Of a dense tensor it keeps the elements that are not 0. With `sparse_dim`, only so many axes get
    indices. So with 1, an entry of a matrix is a whole row that is not all 0.

    Example:
        >>> sim.tensor([[0, 0], [0, 7]]).to_sparse(1)
        tensor(indices=tensor([[1]]),
               values=tensor([[0, 7]]),
               size=(2, 2), nnz=1, layout=sim.sparse_coo)
    """
    if x.layout is STRIDED:
        return _nonzero_entries(x, x.ndim if sparse_dim is None else sparse_dim)
    if sparse_dim is not None and sparse_dim != x.sparse_dim():
        raise InvalidShape(
            f"This tensor's sparse_dim is {x.sparse_dim()}, and cannot become {sparse_dim}. Call "
            "to_dense() first."
        )
    if x.layout is COO:
        return x
    values, starts, minor = parts(x)

    def expanded(xp: Any, starts: Any) -> Any:
        return xp.searchsorted(starts, xp.arange(len(values)), side="right") - 1

    major = compute(expanded, [starts], minor.shape, int64)
    indices = stack([major, minor] if x.layout is CSR else [minor, major])
    return coo(x.shape, values.clone(), indices, is_coalesced=x.layout is CSR)


def _nonzero_entries(x: Tensor, sparse_dim: int) -> Tensor:
    check_untracked(x)
    if not 1 <= units.whole(sparse_dim, "sparse_dim") <= x.ndim:
        raise InvalidShape(
            f"A sparse tensor has indices for at least one of its axes. Shape {x.shape} cannot "
            f"have them for {sparse_dim}."
        )
    count = math.prod(x.shape[:sparse_dim])
    if not x.is_meta:
        is_kept = (readable(x) != 0).any(tuple(range(sparse_dim, x.ndim)))
        count = len(found := x.device.xp.argwhere(is_kept))
    results = [((count, *x.shape[sparse_dim:]), x.dtype), ((sparse_dim, count), int64)]
    values, indices = compute_many(lambda xp, x: (x[tuple(found.T)], found.T), [x], results)
    return coo(x.shape, values, indices, is_coalesced=True)


def in_layout(x: Tensor, layout: MemoryLayout) -> Tensor:
    """Return a tensor in one of the three sparse layouts."""
    if layout is COO or x.layout is layout:
        return to_sparse(x) if layout is COO else x
    if x.ndim != 2 or (x.layout is COO and x.dense_dim()):
        raise InvalidShape(
            f"{layout} is for matrices whose entries are single numbers, and this tensor has shape "
            f"{x.shape} and dense_dim {x.dense_dim()}. COO takes any shape."
        )
    # The CSC form of a matrix is the CSR form of its transpose.
    by_rows = coalesce(to_sparse(x) if layout is CSR else to_sparse(x).t())
    (values, indices), rows = parts(by_rows), len(by_rows)
    starts = compute(
        lambda xp, row: xp.searchsorted(row, xp.arange(rows + 1)), [indices[0]], (rows + 1,), int64
    )
    stored = values.clone(), starts, indices[1].clone()
    return SparseTensor._of(x.shape, stored, SparseForm(layout))


@sparse_method
def to_sparse_coo(x: Tensor) -> Tensor:
    """Return a tensor in the COO layout, as `to_sparse()` does."""
    return to_sparse(x)


@sparse_method
def to_sparse_csr(x: Tensor) -> Tensor:
    """Return a matrix in the CSR layout, which stores its entries row by row.

    Example:
        >>> x = sim.tensor([[0, 5, 6], [0, 0, 0], [7, 0, 0]]).to_sparse_csr()
        >>> x.crow_indices(), x.col_indices(), x.values()
        (tensor([0, 2, 2, 3]), tensor([1, 2, 0]), tensor([5, 6, 7]))
    """
    return in_layout(x, CSR)


@sparse_method
def to_sparse_csc(x: Tensor) -> Tensor:
    """Return a matrix in the CSC layout, which stores its entries column by column."""
    return in_layout(x, CSC)
