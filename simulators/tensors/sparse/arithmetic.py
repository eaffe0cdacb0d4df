"""The rules for copying, scaling, adding and transposing sparse tensors.

Each gets the plain op first, and then that op's arguments. See `tensors/special.py`.
"""

from typing import Any

from simulators.errors import DTypeMismatch, InvalidOperation, NotSupported, ShapeMismatch
from simulators.tensors import dtypes, shapes
from simulators.tensors.graph import check_writable, is_tracked
from simulators.tensors.ops.creation import number, operands
from simulators.tensors.ops.elementwise import result_type
from simulators.tensors.ops.joining import cat, stack
from simulators.tensors.sparse.conversion import add_into, coalesce, in_layout, to_sparse
from simulators.tensors.sparse.tensor import (
    COO,
    CSC,
    CSR,
    SparseForm,
    SparseTensor,
    check_untracked,
    coo,
    form,
    parts,
    replace,
    rule,
    with_parts,
)
from simulators.tensors.special import composed
from simulators.tensors.tensor import Tensor

rule("t movedim")(composed)


@rule("clone")
def _clone(_: Any, x: Tensor) -> Tensor:
    return with_parts(x, *[part.clone() for part in parts(x)])


@rule("to")
def _to(op: Any, x: Tensor, *targets: Any, **options: Any) -> Tensor:
    if not isinstance(x, SparseTensor):  # as in `dense.to(sparse)`
        converted: Tensor = op(x, *targets, **options)
        return converted
    values, *indices = parts(x)
    if (moved := op(values, *targets, **options)) is values:
        return x
    return with_parts(x, moved, *[part.to(moved.device, copy=True) for part in indices])


@rule("copy_")
def _copy_(_: Any, x: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(src, Tensor) or src.layout is not x.layout:
        raise NotSupported("copy_ cannot change a layout. Call to_dense() or to_sparse() first.")
    if src.shape != x.shape:
        message = f"A sparse tensor of shape {src.shape} cannot be copied into shape {x.shape}."
        raise ShapeMismatch(x.shape, src.shape, message=message)
    return replace(x, src.to(x.device, x.dtype, copy=True))


@rule("zeros_like")
def _zeros_like(_: Any, x: Tensor, **options: Any) -> Tensor:
    values = parts(x)[0]
    none = values.new_zeros((0, *values.shape[1:]), **options)
    check_untracked(none)
    indices = none.new_zeros((x.sparse_dim(), 0), dtype=dtypes.int64)
    return in_layout(coo(x.shape, none, indices), x.layout)


@rule("zero_")
def _zero_(op: Any, x: Tensor) -> Tensor:
    return replace(x, _zeros_like(op, x))


@rule("neg neg_")
def _negated(op: Any, x: Tensor) -> Tensor:
    return _on_values(op, x)


@rule("mul mul_ div div_")
def _scaled(op: Any, input: Any, other: Any) -> Tensor:
    if op.__name__ == "mul" and not isinstance(input, SparseTensor):
        input, other = other, input
    _, other = operands(input, other)
    if not isinstance(input, SparseTensor) or (isinstance(other, Tensor) and other.ndim):
        raise NotSupported(
            "A sparse tensor can be multiplied or divided only by one number. For a matrix product "
            "write @, and otherwise call to_dense() first."
        )
    check_untracked(other)
    return _on_values(op, input, other)


def _on_values(op: Any, x: Tensor, *others: Any) -> Tensor:
    """Apply a linear op to each entry. It need not know which entries add up."""
    values, *indices = parts(x)
    result = with_parts(x, op(values, *others), *indices)
    return replace(x, result) if op.__name__.endswith("_") else result


@rule("add sub add_ sub_")
def _sum_of_two(op: Any, input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    a, b = operands(input, other)
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        raise NotSupported("Adding a number would fill a sparse tensor. Call to_dense() first.")
    if a.shape != b.shape:
        message = f"Shapes {a.shape} and {b.shape} differ, and sparse tensors do not broadcast."
        raise ShapeMismatch(a.shape, b.shape, message=message)
    dtype, in_place = result_type(a, b), op.__name__.endswith("_")
    alpha = -number(alpha) if op.__name__.startswith("sub") else number(alpha)
    if isinstance(alpha, float) and dtype not in dtypes.FLOATS:
        raise InvalidOperation(f"For tensors of {dtype}, alpha must be a whole number.")
    if in_place and not dtypes.can_hold(a.dtype, dtype):
        message = f"A {dtype} result cannot be stored in place in {a.dtype}. Write x = x + y."
        raise DTypeMismatch(a.dtype.name, dtype.name, message=message)

    if not isinstance(a, SparseTensor):
        # Adding a constant leaves the gradient as it is, so the graph needs no new node.
        total = a if in_place else a.to(dtype, copy=True)
        if is_tracked(total):
            check_writable(total)
        add_into(total, b, alpha)
        return total
    if isinstance(b, SparseTensor):
        joined = _joined(a, b if alpha == 1 else b * alpha)
        return replace(a, joined.to(a.dtype)) if in_place else joined
    if in_place:
        raise NotSupported("A sparse tensor has no room for a dense one. Write x = y + x.")
    return (b if alpha == 1 else b * alpha) + a


def _joined(a: Tensor, b: Tensor) -> Tensor:
    """Add two sparse tensors, by listing the entries of both."""
    if (a.layout, a.sparse_dim()) != (b.layout, b.sparse_dim()):
        raise InvalidOperation(
            f"Only sparse tensors that are stored alike can be added. These have the layouts "
            f"{a.layout} and {b.layout}, and sparse_dim {a.sparse_dim()} and {b.sparse_dim()}."
        )
    values, indices = zip(parts(to_sparse(a)), parts(to_sparse(b)), strict=True)
    both = coo(a.shape, cat(values), cat(indices, 1))
    stays_tidy = form(a).is_coalesced and form(b).is_coalesced
    return in_layout(coalesce(both) if stays_tidy else both, a.layout)


@rule("transpose")
def _transposed(_: Any, x: Tensor, dim0: int, dim1: int) -> Tensor:
    order, i, j = list(range(x.ndim)), shapes.axis(dim0, x.ndim), shapes.axis(dim1, x.ndim)
    order[i], order[j] = j, i
    return x.permute(order)


@rule("permute")
def _permuted(_: Any, x: Tensor, *dims: Any) -> Tensor:
    order = [shapes.axis(dim, x.ndim) for dim in shapes.numbers(dims, "dim")]
    if sorted(order) != list(range(x.ndim)):
        raise InvalidOperation(f"permute needs each of the {x.ndim} axes once, not {order}.")
    if order == sorted(order):
        return x
    shape, count = tuple(x.shape[dim] for dim in order), x.sparse_dim()
    if x.layout is not COO:  # the rows of a matrix are the columns of its transpose
        return SparseTensor._of(shape, parts(x), SparseForm(CSC if x.layout is CSR else CSR))
    if max(order[:count]) >= count:
        raise NotSupported("A sparse axis cannot swap with a dense one. Call to_dense() first.")
    values, indices = parts(x)
    blocks = values.permute(0, *[dim - count + 1 for dim in order[count:]]).clone()
    return coo(shape, blocks, stack([indices[dim] for dim in order[:count]]))
