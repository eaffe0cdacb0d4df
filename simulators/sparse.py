"""Functions of sparse tensors, with the names of `torch.sparse`."""

from typing import TYPE_CHECKING, Any

from simulators.tensors.ops import missing
from simulators.tensors.shapes import Dims
from simulators.tensors.sparse.tensor import COO, CSC, CSR, check_layout
from simulators.tensors.tensor import Tensor, check_tensor

__all__ = ["mm", "sum"]


def mm(mat1: Tensor, mat2: Tensor) -> Tensor:
    """Return the product of a sparse matrix and a dense one, as `mat1 @ mat2` does.

    The result is dense, and backward gives the gradient of the dense factor. Each stored entry
    costs 2 FLOPs for each column of `mat2`.

    Example:
        >>> matrix = sim.sparse_coo_tensor([[0], [1]], [3.0], (2, 2))
        >>> sim.sparse.mm(matrix, sim.ones(2, 1)).tolist()
        [[3.0], [0.0]]
    """
    check_tensor(mat1, "sparse.mm")
    return mat1.mm(mat2)


def sum(input: Tensor, dim: Dims = None, dtype: Any = None) -> Tensor:
    """Add up a sparse tensor's elements, either all of them or along the axes `dim`.

    The result is dense if no sparse axis is left, and otherwise a coalesced COO tensor.

    Example:
        >>> sim.sparse.sum(sim.eye(3).to_sparse(), 0).to_dense()
        tensor([1., 1., 1.])
    """
    check_tensor(input, "sparse.sum")
    check_layout("sparse.sum", input, COO, CSR, CSC)
    return input.sum(dim, dtype=dtype)


if not TYPE_CHECKING:  # or mypy would let every misspelt name pass
    __getattr__ = missing.only_offering("sparse", __all__)
