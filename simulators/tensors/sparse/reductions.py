"""Sums of a sparse tensor's elements."""

from typing import Any

from simulators.tensors import dtypes, shapes
from simulators.tensors.ops.joining import stack
from simulators.tensors.shapes import Dims
from simulators.tensors.sparse.conversion import coalesce, in_layout, to_sparse
from simulators.tensors.sparse.tensor import COO, coo, parts, rule
from simulators.tensors.tensor import Tensor


@rule("sum")
def _sum(
    _: Any, input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """Sum along the axes `dim`. The result is sparse as long as it has a sparse axis."""
    axes, (values, indices) = shapes.axes(dim, input.ndim), parts(to_sparse(input))
    count = len(indices)
    within_entries = [axis - count + 1 for axis in axes if axis >= count]
    remaining = [axis for axis in range(input.ndim) if keepdim or axis not in axes]
    if not remaining or remaining[0] >= count:
        return values.sum([0, *within_entries], dtype=dtype)

    if within_entries:
        values = values.sum(within_entries, keepdim, dtype=dtype)
    else:
        values = values.to(dtypes.summed(values.dtype) if dtype is None else dtype, copy=True)
    # Without their indices along the summed axes, entries coincide, and so add up.
    rows = [indices[i] * 0 if i in axes else indices[i] for i in remaining if i < count]
    shape = tuple(1 if axis in axes else input.shape[axis] for axis in remaining)
    return in_layout(coalesce(coo(shape, values, stack(rows))), input.layout if keepdim else COO)
