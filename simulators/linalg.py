"""The norms of vectors and matrices, with the names of `torch.linalg`."""

import math
from typing import TYPE_CHECKING, Any

from simulators.errors import InvalidOperation, NotSupported
from simulators.tensors import shapes
from simulators.tensors.ops import missing
from simulators.tensors.shapes import Dims
from simulators.tensors.tensor import Tensor, check_tensor

__all__ = ["norm", "vector_norm"]


def norm(
    input: Tensor, ord: Any = None, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """Return the norm of each vector along one axis `dim`, or of each matrix along two.

    Without `dim`, the input is itself a vector or a matrix. With no `ord` either, it may have any
    shape, and the result is the 2-norm of all of its elements.

    Args:
        ord: For vectors, any number, by default 2. For matrices, the default "fro" is the 2-norm of
            the elements, 1 is the largest sum of a column's absolute values, and infinity is that
            of a row's. Their negatives give the smallest such sum.

    Raises:
        NotSupported: For the matrix norms 2, -2 and "nuc", which need singular values.

    Example:
        >>> x = sim.tensor([[3.0, -4.0], [0.0, 1.0]])
        >>> sim.linalg.norm(x, dim=1), sim.linalg.norm(x, float("inf"))
        (tensor([5., 1.]), tensor(7.))
    """
    check_tensor(input, "linalg.norm")
    dims = tuple(range(input.ndim)) if dim is None else shapes.numbers([dim], "dim")
    if len(dims) == 1 or (ord is None and dim is None):
        return vector_norm(input, 2 if ord is None else ord, dim, keepdim, dtype=dtype)
    if len(dims) != 2:
        raise InvalidOperation(
            f"linalg.norm works along one axis or two, not along {len(dims)} of shape "
            f"{input.shape}. Pass such a dim=, or use linalg.vector_norm."
        )
    axes = shapes.axes(dims, input.ndim)
    if ord in (None, "fro"):
        return input.norm(2, axes, keepdim, dtype=dtype)
    if ord in (2, -2, "nuc"):
        raise NotSupported(
            f"The matrix norm {ord!r} needs singular values, which are not offered here. For the "
            "2-norm of all the elements, leave ord out."
        )
    if ord not in (1, -1, math.inf, -math.inf):
        raise InvalidOperation(f"A matrix has the norms 'fro', ±1 and ±infinity, but not {ord!r}.")
    summed, compared = dims if abs(ord) == 1 else dims[::-1]
    sums = input.norm(1, summed, keepdim=True, dtype=dtype)
    extreme = (sums.amax if ord > 0 else sums.amin)(compared, keepdim=True)
    return extreme if keepdim else extreme.squeeze(axes)


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """Return the norm of the elements as one vector, either of all or along the axes `dim`.

    Example:
        >>> sim.linalg.vector_norm(sim.ones(2, 3), 1)
        tensor(6.)
    """
    check_tensor(x, "linalg.vector_norm")
    if isinstance(ord, str):
        raise InvalidOperation(f"The order of a vector's norm is a number, not {ord!r}.")
    return x.norm(ord, dim, keepdim, dtype=dtype)


if not TYPE_CHECKING:  # or mypy would let every misspelt name pass
    __getattr__ = missing.only_offering("linalg", __all__)
