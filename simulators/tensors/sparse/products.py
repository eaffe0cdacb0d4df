"""Products of a sparse matrix and a dense tensor: 2 FLOPs for each entry and dense column."""

import importlib
from typing import Any

import numpy as np

from simulators.errors import NotSupported
from simulators.tensors import dtypes
from simulators.tensors.autocast import in_half_precision
from simulators.tensors.execute import compute
from simulators.tensors.graph import track
from simulators.tensors.ops.creation import operands
from simulators.tensors.ops.products import check_product
from simulators.tensors.sparse.tensor import COO, SparseTensor, parts, rule
from simulators.tensors.special import composed
from simulators.tensors.tensor import Tensor

rule("mm mv")(composed)


@rule("matmul")
@in_half_precision
def _matmul(_: Any, input: Any, other: Any) -> Tensor:
    a, b = operands(input, other)
    check_product(a, b)
    sparse, dense = (a, b) if isinstance(a, SparseTensor) else (b, a)
    if isinstance(dense, SparseTensor):
        raise NotSupported("One factor of a product must be dense. Call to_dense() on it.")
    if sparse.ndim != 2 or sparse.dense_dim():
        raise NotSupported(
            f"A sparse factor must be a matrix whose entries are single numbers, and this one has "
            f"shape {sparse.shape} and dense_dim {sparse.dense_dim()}. Call to_dense() first."
        )
    if sparse is a:
        return _along(a, b, max(b.ndim - 2, 0))
    return _along(b.t(), a, a.ndim - 1)  # since (A S)ᵀ = Sᵀ Aᵀ


@rule("linear")
@in_half_precision
def _linear(_: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = input @ weight.t()
    return product if bias is None else product + bias


def _along(matrix: Tensor, x: Tensor, dim: int) -> Tensor:
    """Multiply each vector that lies along the axis `dim` of `x` by the sparse matrix."""
    columns = x.movedim(dim, 0)
    product = _product(matrix, columns.flatten(1) if x.ndim > 1 else columns.unsqueeze(1))
    return product.view(len(matrix), *columns.shape[1:]).movedim(0, dim).contiguous()


def _product(matrix: Tensor, x: Tensor) -> Tensor:
    shape, count = (len(matrix), x.shape[1]), matrix._nnz()

    def kernel(xp: Any, x: Any, values: Any, *indices: Any) -> Any:
        if not count or not x.size:
            return xp.zeros(shape, x.dtype)
        if xp is not np and x.dtype not in dtypes.FLOATS:  # cuSPARSE has no integers
            x, values = x.astype(dtypes.float64), values.astype(dtypes.float64)
        # Both libraries load slowly, so only on first use.
        library = importlib.import_module("scipy.sparse" if xp is np else "cupyx.scipy.sparse")
        make = getattr(library, f"{matrix.layout.name.removeprefix('sparse_')}_matrix")
        where = [tuple(indices[0])] if matrix.layout is COO else indices[::-1]
        return make((values, *where), shape=matrix.shape, copy=True) @ x

    rows = min(count, len(x)) + len(matrix)  # those of `x` that an entry names, and the result's
    nbytes = matrix.nbytes + rows * shape[1] * x.element_size()
    y = compute(kernel, [x, *parts(matrix)], shape, x.dtype, 2 * count * shape[1], nbytes=nbytes)
    return track("sparseMatmul", y, (x, lambda g, matrix: _product(matrix.t(), g), matrix))
