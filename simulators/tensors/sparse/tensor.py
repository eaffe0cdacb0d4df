"""The `SparseTensor` class, its layouts, and the methods that show its indices and values."""

import enum
from typing import Any, NamedTuple

from simulators.errors import InvalidOperation, NotSupported
from simulators.tensors.graph import is_tracked
from simulators.tensors.ops.printing import OPENING
from simulators.tensors.shapes import Shape
from simulators.tensors.special import SpecialTensor, composed
from simulators.tensors.tensor import Op, Tensor, method


class MemoryLayout(enum.Enum):
    """How a tensor stores its elements. Each value names the tensors that hold its indices."""

    strided = ()
    sparse_coo = ("indices",)
    sparse_csr = ("crow_indices", "col_indices")
    sparse_csc = ("ccol_indices", "row_indices")

    def __repr__(self) -> str:
        return f"sim.{self.name}"

    __str__ = __repr__


STRIDED, COO, CSR, CSC = MemoryLayout


class SparseForm(NamedTuple):
    """A sparse tensor's layout, and whether its entries are known to be sorted and distinct."""

    layout: MemoryLayout
    is_coalesced: bool = True


class SparseTensor(SpecialTensor):
    """A tensor that stores only some entries. All of its other elements are 0.

    Its parts are the values, with a row for each entry, and then the indices that its layout names.
    In COO, entries may repeat an index, and then add up. It can be a gradient, but cannot have one.
    """

    _noun = "sparse tensor"
    _advice = "Call to_dense() first."

    @property
    def is_sparse(self) -> bool:
        """Whether the layout is COO. As in PyTorch, it is false for CSR and CSC."""
        return self.layout is COO

    @property
    def nbytes(self) -> int:
        """The bytes of the stored indices and values."""
        return sum(part.nbytes for part in parts(self))

    def _take_over(self, op: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        check_untracked(*[x for x in (*arguments, *options.values()) if type(x) is SparseTensor])
        return super()._take_over(op, arguments, options)

    def __repr__(self) -> str:
        names = (*self.layout.value, "values")
        lines = [
            f"{name}={part!r},".replace("\n", "\n" + " " * len(f"{OPENING}{name}="))
            for name, part in zip(names, (*parts(self)[1:], _values(self)), strict=True)
        ]
        lines.append(f"size={self.shape}, nnz={_nnz(self)}, layout={self.layout})")
        return OPENING + ("\n" + " " * len(OPENING)).join(lines)


rule = SparseTensor._rule
rule("__format__")(lambda _, x, spec: repr(x))


def sparse_method(op: Op) -> Op:
    """Attach a method to `Tensor` whose own body serves sparse tensors."""
    rule(op.__name__)(composed)
    return method(op)


def check_untracked(*tensors: Any) -> None:
    """Refuse to go on where a gradient would have to pass through a sparse tensor."""
    if is_tracked(*tensors):
        raise NotSupported(
            "No gradient flows through a sparse tensor here, so neither it nor what it is made of "
            "may require one. Use detach(), or work with dense tensors."
        )


def coo(shape: Shape, values: Tensor, indices: Tensor, is_coalesced: bool = False) -> Tensor:
    """Make a COO tensor from parts that are known to be valid."""
    form = SparseForm(COO, is_coalesced or len(values) < 2)
    return SparseTensor._of(shape, (values, indices), form)


def parts(x: Tensor) -> tuple[Tensor, ...]:
    """Return the values of a sparse tensor, and then its indices."""
    storage: Any = x._storage
    return tuple(storage.parts)


def form(x: Tensor) -> SparseForm:
    """Return what a tensor knows about its parts. A dense one has only its layout."""
    return x._storage.form if isinstance(x, SparseTensor) else SparseForm(STRIDED)


def with_parts(x: Tensor, values: Tensor, *indices: Tensor) -> Tensor:
    """Return a sparse tensor of the shape and form of `x`, with other parts."""
    return SparseTensor._of(x.shape, (values, *indices), form(x))


def replace(x: Tensor, new: Tensor) -> Tensor:
    """Give `x` the entries of `new`, in place. They may be more or fewer than it had."""
    storage: Any = x._storage
    old = storage.parts[0]._storage
    for watch in old.watches:  # an all-reduce of it is in flight, and must hear of this
        watch.written = True
    storage.parts, storage.form = parts(new), form(new)
    storage.label(old.role)
    x._writes[0] += 1
    return x


def check_layout(what: str, x: Tensor, *layouts: MemoryLayout) -> None:
    """Raise unless the tensor has one of these layouts."""
    if (found := form(x).layout) not in layouts:
        cure = f"to_{layouts[0].name}".removesuffix("_coo")
        raise InvalidOperation(
            f"{what} is for a tensor whose layout is {' or '.join(map(str, layouts))}, and this "
            f"one's is {found}. {cure}() converts it."
        )


def _layout_of(x: Tensor) -> MemoryLayout:
    """How it is stored: `sim.strided` if it is dense, or a layout such as `sim.sparse_coo`."""
    return form(x).layout


setattr(Tensor, "layout", property(_layout_of))  # noqa: B010 (mypy refuses to assign to it)


@sparse_method
def is_coalesced(x: Tensor) -> bool:
    """Return whether the entries of a COO tensor are known to be sorted and distinct."""
    check_layout("is_coalesced()", x, COO)
    return form(x).is_coalesced


@sparse_method
def sparse_dim(x: Tensor) -> int:
    """Return the number of leading axes that are stored as indices."""
    return x.ndim - dense_dim(x)


@sparse_method
def dense_dim(x: Tensor) -> int:
    """Return the number of last axes that are stored whole in each of the entries."""
    return x.ndim if x.layout is STRIDED else parts(x)[0].ndim - 1


def _part(what: str, x: Tensor, place: int, *layouts: MemoryLayout) -> Tensor:
    check_layout(f"{what}()", x, *layouts)
    if not what.startswith("_") and not form(x).is_coalesced:
        raise InvalidOperation(
            f"This tensor's entries may repeat an index, so write x.coalesce().{what}(). "
            f"x._{what}() gives them as they are stored."
        )
    return parts(x)[place].detach()


@sparse_method
def _nnz(x: Tensor) -> int:
    """Return the number of entries that a sparse tensor stores."""
    return len(_part("_nnz", x, 0, COO, CSR, CSC))


@sparse_method
def values(x: Tensor) -> Tensor:
    """Return the stored values of a sparse tensor. One in COO must be coalesced."""
    return _part("values", x, 0, COO, CSR, CSC)


@sparse_method
def indices(x: Tensor) -> Tensor:
    """Return the indices of a coalesced COO tensor, with a column for each entry."""
    return _part("indices", x, 1, COO)


@sparse_method
def _values(x: Tensor) -> Tensor:
    """Return the values of a sparse tensor as they are stored, even if it is not coalesced."""
    return _part("_values", x, 0, COO, CSR, CSC)


@sparse_method
def _indices(x: Tensor) -> Tensor:
    """Return the indices of a COO tensor as they are stored, even if it is not coalesced."""
    return _part("_indices", x, 1, COO)


@sparse_method
def crow_indices(x: Tensor) -> Tensor:
    """Return where each row of a CSR tensor begins among its entries, and the last ends."""
    return _part("crow_indices", x, 1, CSR)


@sparse_method
def col_indices(x: Tensor) -> Tensor:
    """Return the column of each entry of a CSR tensor."""
    return _part("col_indices", x, 2, CSR)


@sparse_method
def ccol_indices(x: Tensor) -> Tensor:
    """Return where each column of a CSC tensor begins among its entries, and the last ends."""
    return _part("ccol_indices", x, 1, CSC)


@sparse_method
def row_indices(x: Tensor) -> Tensor:
    """Return the row of each entry of a CSC tensor."""
    return _part("row_indices", x, 2, CSC)
