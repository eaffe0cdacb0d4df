"""Matrix products: 2mnk FLOPs, and the only ops that are usually limited by arithmetic."""

import math
from typing import Any

from simulators import context, phrases
from simulators.errors import DTypeMismatch, ShapeMismatch, UnsupportedDType
from simulators.op_costs.work import Product
from simulators.tensors import dtypes, shapes
from simulators.tensors.autocast import in_half_precision
from simulators.tensors.execute import compute
from simulators.tensors.graph import track
from simulators.tensors.ops.creation import operands
from simulators.tensors.tensor import Tensor, check_tensor, method

PRECISIONS = "highest", "high", "medium"


@method
@in_half_precision
def matmul(input: Any, other: Any) -> Tensor:
    """Return the matrix product `input @ other`.

    Axes before the last two are batches, and broadcast. A vector counts as a row on the left and as
    a column on the right. The product of an m × k and a k × n matrix costs 2mnk FLOPs.

    Raises:
        ShapeMismatch: If the columns of `input` are not as many as the rows of `other`.
        DTypeMismatch: If the two dtypes differ.

    Example:
        >>> sim.matmul(sim.ones(8, 2, 3), sim.ones(3, 5)).shape
        (8, 2, 5)
    """
    a, b = operands(input, other)
    check_product(a, b)
    if a.ndim == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2 if b.ndim > 1 else -1)
    if b.ndim == 1:
        return matmul(a, b.unsqueeze(1)).squeeze(-1)
    if a.ndim > 2 and b.ndim == 2:  # one large product, and no batch of gradients for b
        return _product(a.flatten(0, -2), b).view(*a.shape[:-1], b.shape[1])
    return _product(a, b)


def _product(a: Tensor, b: Tensor) -> Tensor:
    left, right = a.shape, b.shape
    shape = (*shapes.broadcast(left[:-2], right[:-2]), left[-2], right[-1])
    work = Product(left[-2], right[-1], left[-1], math.prod(shape[:-2]))
    y = compute(lambda xp, a, b: a @ b, [a, b], shape, a.dtype, work)
    return track(
        "matmul", y, (a, lambda g, b: _product(g, b.mT), b), (b, lambda g, a: _product(a.mT, g), a)
    )


def set_float32_matmul_precision(precision: str) -> None:
    """Say whether this rank's float32 products may use tensor cores, in the format TF32.

    That makes them up to 8 times faster under `op_costs="measured"`. The roofline always counts on
    TF32. Unlike on a GPU, the values keep their full precision either way.

    Args:
        precision: "highest", the default, is plain float32. "high" and "medium" allow TF32.

    Example:
        >>> def program(rank, precision):
        ...     sim.set_float32_matmul_precision(precision)
        ...     sim.empty(4096, 4096) @ sim.empty(4096, 4096)
        >>> for precision in "highest", "high":
        ...     run = sim.run(program, 1, args=(precision,), device="meta", op_costs="measured")
        ...     print(f"{run.time * 1000:.0f} ms")
        8 ms
        1 ms
    """
    if precision not in PRECISIONS:
        choices = phrases.choices(precision, PRECISIONS)
        raise ValueError(f"There is no precision {precision!r}. {choices}")
    if rank := context.running.get():
        rank.allows_tf32 = precision != "highest"


def check_product(a: Tensor, b: Tensor) -> None:
    check_tensor(a, "matmul")
    check_tensor(b, "matmul")
    if not a.shape or not b.shape:
        message = f"Shapes {a.shape} and {b.shape} have no matrix product. For a number, use *."
        raise ShapeMismatch(a.shape, b.shape, message=message)
    inner = max(b.ndim - 2, 0)
    if a.shape[-1] != b.shape[inner]:
        raise ShapeMismatch(
            shapes.replaced(b.shape, inner, a.shape[-1]),
            b.shape,
            message=f"Shapes {a.shape} and {b.shape} cannot be multiplied: {a.shape[-1]} columns "
            f"meet {b.shape[inner]} rows. Does one of them need a transpose?",
        )
    if a.dtype != b.dtype:
        message = (
            f"A matrix product needs one dtype, but has {a.dtype} and {b.dtype}. Convert one with "
            ".to(dtype) or .float(). NumPy's arrays are float64 unless told otherwise."
        )
        raise DTypeMismatch(a.dtype.name, b.dtype.name, message=message)
    if a.dtype == dtypes.boolean:
        raise UnsupportedDType("bool", message="Bools have no matrix product. Use .float() first.")


def _with_axes(name: str, ndim: int, *tensors: Tensor) -> None:
    for x in tensors:
        check_tensor(x, name)
        if x.ndim != ndim:
            message = f"{name} takes tensors with ndim {ndim}, not shape {x.shape}. Use matmul."
            raise ShapeMismatch((-1,) * ndim, x.shape, message=message)


@method
def dot(input: Tensor, other: Tensor) -> Tensor:
    """Return the inner product of two vectors."""
    _with_axes("dot", 1, input, other)
    return matmul(input, other)


@method
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """Return the product of two matrices. Unlike `matmul`, it takes no batches or vectors."""
    _with_axes("mm", 2, input, mat2)
    return matmul(input, mat2)


@method
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """Return the product of a matrix and a vector.

    Example:
        >>> sim.mv(sim.ones(2, 3), sim.ones(3))
        tensor([3., 3.])
    """
    _with_axes("mv", 2, input)
    _with_axes("mv", 1, vec)
    return matmul(input, vec)


@method
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """Multiply two batches of matrices, of shapes (batch, m, k) and (batch, k, n)."""
    _with_axes("bmm", 3, input, mat2)
    return matmul(input, mat2)


@method
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """Return the matrix of the products `input[i] * vec2[j]` of two vectors."""
    _with_axes("outer", 1, input, vec2)
    return input.unsqueeze(1) * vec2
