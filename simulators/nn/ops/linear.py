"""The two layers that are a matrix: one multiplies by it, and the other looks up its rows."""

import math
from functools import lru_cache, partial
from typing import Any

from simulators.errors import IndexOutOfBounds, ShapeMismatch
from simulators.nn.ops.checks import (
    check_axes,
    check_indices,
    check_integers,
    check_one_dtype,
    check_shape,
)
from simulators.op_costs.work import Product
from simulators.tensors.autocast import in_half_precision
from simulators.tensors.dtypes import int64
from simulators.tensors.execute import compute
from simulators.tensors.graph import track
from simulators.tensors.shapes import Shape
from simulators.tensors.sparse.tensor import check_untracked, coo
from simulators.tensors.tensor import Tensor, overridable


def rows(array: Any) -> Any:
    """Return the array as a matrix, with all axes but the last merged."""
    if array.ndim == 2:
        return array
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def column_sums(xp: Any, matrix: Any) -> Any:
    """Sum each column by a matrix product, since BLAS is several times as fast as NumPy's `sum`."""
    return xp.ones(len(matrix), matrix.dtype) @ matrix


@overridable
@in_half_precision
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `input @ weight.T + bias`, along the last axis of `input`.

    Each multiplication by a weight costs 2 FLOPs, and as many again for the input's gradient and
    for the weight's. Backward computes only those that are needed. It saves the input, unless the
    weight is frozen.

    Example:
        >>> F.linear(sim.ones(3), sim.ones(2, 3), sim.tensor([0.0, 10.0]))
        tensor([ 3., 13.])
    """
    check_one_dtype("linear", input, weight, bias)
    check_axes("linear's weight", weight, "out_features, in_features")
    outputs, inputs = weight.shape
    if input.shape[-1:] != (inputs,):
        raise ShapeMismatch(
            (*input.shape[:-1], inputs),
            input.shape,
            message=f"A linear layer from {inputs} to {outputs} features was given shape "
            f"{input.shape}, whose last size should be {inputs}. Does it need a flatten?",
        )
    check_shape("linear's bias", bias, (outputs,))
    shape, work = _times_matrix(input.shape, outputs)

    def kernel(xp: Any, x: Any, weight: Any, bias: Any) -> Any:
        y = rows(x) @ weight.T
        if bias is not None:
            y += bias
        return y.reshape(shape)

    y = compute(kernel, [input, weight, bias], shape, input.dtype, work)
    return track(
        "linear", y, (input, _of_input, weight), (weight, _of_weight, input), (bias, _of_bias)
    )


@lru_cache(maxsize=4096)
def _times_matrix(shape: Shape, columns: int) -> tuple[Shape, Product]:
    """Return the result's shape and the work, for the rows of a tensor times a matrix."""
    return (*shape[:-1], columns), Product(math.prod(shape[:-1]), columns, shape[-1])


def _of_input(g: Tensor, weight: Tensor) -> Tensor:
    check_shape("In backward, linear's weight", weight, (g.shape[-1], weight.size(-1)))
    shape, work = _times_matrix(g.shape, weight.shape[1])
    return compute(lambda xp, g, w: (rows(g) @ w).reshape(shape), [g, weight], shape, g.dtype, work)


def _of_weight(g: Tensor, x: Tensor) -> Tensor:
    shape = g.shape[-1], x.shape[-1]
    work = Product(*shape, math.prod(g.shape[:-1]))
    return compute(lambda xp, g, x: rows(g).T @ rows(x), [g, x], shape, g.dtype, work)


def _of_bias(g: Tensor) -> Tensor:
    return compute(lambda xp, g: column_sums(xp, rows(g)), [g], g.shape[-1:], g.dtype, g.numel())


@overridable
def embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, *, sparse: bool = False
) -> Tensor:
    """Look up the row of `weight` for each integer in `input`.

    It is charged only for the rows that it reads, and saves only the indices. Backward costs 1 FLOP
    for each element of the output. The row `padding_idx` gets no gradient.

    With `sparse`, the gradient of `weight` is a sparse tensor with an entry for each lookup, so its
    cost does not grow with the table.

    Raises:
        IndexOutOfBounds: If an index is negative or outside the table.
    """
    check_integers("embedding's indices", input)
    check_axes("embedding's weight", weight, "num_embeddings, embedding_dim")
    count, width = weight.shape
    padding_idx = padding_row(padding_idx, count)

    def kernel(xp: Any, weight: Any, indices: Any) -> Any:
        check_indices(indices, count, "This embedding's rows")
        return xp.take(weight, indices.astype(int64, copy=False), axis=0)

    nbytes = input.nbytes + 2 * input.numel() * width * weight.element_size()  # not the whole table
    y = compute(kernel, [weight, input], (*input.shape, width), weight.dtype, nbytes=nbytes)
    rule = partial(_of_rows if sparse else _of_table, weight.shape, padding_idx)
    return track("embedding", y, (weight, rule, input))


def padding_row(padding_idx: int | None, count: int) -> int | None:
    if padding_idx is not None and not -count <= padding_idx < count:
        message = f"padding_idx {padding_idx} is not among the embedding's {count} rows."
        raise IndexOutOfBounds(padding_idx, count, message=message)
    return padding_idx and padding_idx % count


def _of_table(shape: Shape, padding_idx: int | None, g: Tensor, indices: Tensor) -> Tensor:
    def kernel(xp: Any, g: Any, indices: Any) -> Any:
        table = xp.zeros(shape, g.dtype)
        # Element by element, because NumPy's add.at is fast only along one axis.
        places = indices.astype(int64).reshape(-1, 1) * shape[1] + xp.arange(shape[1])
        xp.add.at(table.reshape(-1), places.reshape(-1), g.reshape(-1))
        if padding_idx is not None:
            table[padding_idx] = 0
        return table

    return compute(kernel, [g, indices], shape, g.dtype, g.numel())


def _of_rows(shape: Shape, padding_idx: int | None, g: Tensor, indices: Tensor) -> Tensor:
    """Return the table's gradient as a sparse tensor, whose entries are the rows of `g`."""
    check_untracked(g)
    values, places = g.detach().reshape(indices.numel(), shape[1]), indices.flatten().long()
    if padding_idx is not None:  # on "meta", any lookup may be one that counts
        kept = places if g.is_meta else (places != padding_idx).nonzero().flatten()
        values, places = values[kept], places[kept]
    return coo(shape, values, places.unsqueeze(0))
