"""The `Tensor` class: a layout over a storage, with what autograd needs to know about it.

This file has only what a tensor is. Its ops, such as `sum` and `backward`, live in `ops/` and in
`autograd/`, where `@method` attaches each to the class. Editors and type checkers do not run that
decorator, so they read the list of all those methods in `methods.pyi`.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, Protocol, Self, TypeVar, cast

from simulators import context
from simulators.errors import (
    DeviceMismatch,
    DTypeMismatch,
    InvalidOperation,
    ShapeMismatch,
)
from simulators.tensors import dtypes, keywords, shapes
from simulators.tensors.devices import Device
from simulators.tensors.dtypes import DType
from simulators.tensors.layout import TensorLayout
from simulators.tensors.memory import Role
from simulators.tensors.methods import TensorMethods
from simulators.tensors.shapes import Shape
from simulators.tensors.storage import Storage
from simulators.warnings import RefusedByPyTorch

Op = TypeVar("Op", bound=Callable[..., Any])

SPECIAL: set[type] = set()
"""The classes of tensors that take over the ops that they are given to. See `special.py`."""

_NOT_COPIED = (
    "_node", "_base", "_base_node", "_hooks", "_after_hooks", "_retains", "_watcher", "_replaced",
)  # fmt: skip


class GradientWatcher(Protocol):
    """Is told when a `.grad` is read or replaced. Sharding uses it to warn of a misuse."""

    def on_read(self) -> None: ...
    def on_clear(self) -> None: ...


class Tensor(TensorMethods):
    """An array of numbers that lives on a device and can track gradients.

    Make one with `sim.tensor(data)`, `sim.zeros(shape)` or their like, and not by calling this
    class. Inside a run, each op takes simulated time, and each tensor takes simulated memory.

    Most ops are both a method and a function: `x.exp()` is `sim.exp(x)`. A method whose name ends
    in an underscore, such as `x.exp_()`, changes the tensor in place. `axis=` and `keepdims=` may
    stand for `dim=` and `keepdim=`.

    In `x[key]`, integers, slices, `None` and `...` give a view, which shares the memory of `x`.
    Lists, arrays, tensors and masks give a copy. Each kind of key can be assigned to.

    Unlike in PyTorch, a result that is not a view is always contiguous, a shape is a plain tuple
    and a dtype is NumPy's. A pickle or a deep copy of a tensor is a leaf with no hooks.

    Example:
        >>> x = sim.tensor([[1.0, 2.0], [3.0, 4.0]])
        >>> (x * 10).sum(0)
        tensor([40., 60.])
        >>> x[0, 1].item()
        2.0
    """

    _role = Role.UNKNOWN  # of any storage that a tensor of this class is given
    _requires_grad = False  # as set on a leaf
    _grad: "Tensor | None" = None
    _node: Any = None  # the op that made it, in the graph
    _output = 0  # which of that op's outputs it is
    _base: "Tensor | None" = None  # what it is a view of
    _base_node: Any = None  # the base's node when this view last looked
    _hooks: Any = None
    _after_hooks: Any = None
    _retains = False  # its gradient is kept although it is no leaf
    _watcher: GradientWatcher | None = None
    _replaced = False  # it was a module's parameter, until another took its place
    _parts: tuple[tuple[str, int], ...] = ()  # see `parts.py`

    def __init__(self, storage: Storage, layout: Any = None, writes: Any = None) -> None:
        if not isinstance(storage, Storage):
            raise TypeError("To make a tensor, write sim.tensor(data) or sim.zeros(shape).")
        self._storage = storage
        self._layout: TensorLayout = layout
        self._writes: list[int] = writes or [0]  # one count for a tensor and all of its views

    @property
    def shape(self) -> Shape:
        """The size of each axis, as a tuple."""
        return self._layout.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements, such as `sim.float32`. It is one of NumPy's dtypes."""
        return self._storage.dtype

    @property
    def device(self) -> Device:
        """The device that holds the tensor."""
        return self._storage.device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._layout.shape)

    @property
    def nbytes(self) -> int:
        """The number of elements times the bytes of each."""
        return self._layout.numel * self._storage.dtype.itemsize

    @property
    def is_cuda(self) -> bool:
        """Whether the values are in a CuPy array on a real GPU."""
        return self.device.kind == "cuda"

    @property
    def is_meta(self) -> bool:
        """Whether the tensor has only a shape and a dtype, and no values."""
        return self.device.kind == "meta"

    @property
    def is_sparse(self) -> bool:
        """Whether this is a sparse tensor in the COO layout."""
        return False

    def dim(self) -> int:
        """Return the number of axes."""
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        """Return the shape or, with `dim`, the size of that axis."""
        shape = self._layout.shape
        return shape if dim is None else (shape or (1,))[shapes.axis(dim, len(shape))]

    def stride(self, dim: int | None = None) -> Any:
        """Return how many elements apart neighbours lie in memory, along each axis or `dim`."""
        strides = self._layout.strides
        return strides if dim is None else (strides or (1,))[shapes.axis(dim, self.ndim)]

    def numel(self) -> int:
        """Return the number of elements."""
        return self._layout.numel

    def element_size(self) -> int:
        """Return the bytes that one element takes."""
        return self._storage.dtype.itemsize

    nelement, ndimension = numel, dim

    def data_ptr(self) -> int:
        """Return the address of the first element, or 0 on "meta"."""
        if (array := self._storage.array) is None:
            return 0
        start: int = array.data.ptr if self.is_cuda else array.ctypes.data
        return start + self._layout.offset * self.element_size()

    def is_contiguous(self) -> bool:
        """Return whether the elements lie in memory in row-major order, with no gaps."""
        return self._layout.contiguous

    def is_floating_point(self) -> bool:
        """Return whether the dtype is one of the four float dtypes."""
        return self._storage.dtype in dtypes.FLOATS

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A tensor with no axes has no length. Its value is x.item().")
        return self.shape[0]

    __hash__ = object.__hash__  # by identity, although `==` compares the elements

    @property
    def requires_grad(self) -> bool:
        """Whether autograd tracks this tensor, so that a gradient can reach it.

        It can be turned on only for floats, and turned off only on a leaf.
        """
        if self._requires_grad or self._node:
            return True
        return self._base is not None and self._base._node not in (None, self._base_node)

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if not self.is_leaf:
            if not wanted:
                raise InvalidOperation("Only a leaf can stop tracking gradients. Use x.detach().")
        elif wanted and not self.is_floating_point():
            raise InvalidOperation(f"Only floats can require gradients, not {self.dtype}.")
        else:
            self._requires_grad = bool(wanted)
            self._base = None if wanted else self._base

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Turn the tracking of gradients on or off, and return this tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        """Whether no tracked op made this tensor. `backward()` fills in a leaf's `grad`."""
        return self._requires_grad or not self.requires_grad

    @property
    def grad_fn(self) -> Any:
        """The node of the autograd graph that made this tensor, or None for a leaf."""
        return self._node

    @property
    def grad(self) -> "Tensor | None":
        """The sum of the gradients that `backward()` has computed for this tensor, or None.

        Set it to None to free it, or to a tensor of the same shape, dtype and device. If you assign
        another dtype to `data` between forward and backward, the gradient has the dtype of the
        forward pass, as in PyTorch.
        """
        if self._watcher:
            self._watcher.on_read()
        return self._grad

    @grad.setter
    def grad(self, grad: "Tensor | None") -> None:
        if grad is not None:
            check_alike(self, grad, "A gradient")
            grad._storage.label(Role.GRADIENTS)
        self._grad = grad
        if watcher := self._watcher:
            self._watcher = None
            watcher.on_clear()

    def _zero_grad(self, set_to_none: bool) -> None:
        """Free the gradient, or fill it with zeros, for a module's or optimizer's `zero_grad`."""
        if set_to_none or (grad := self._grad) is None:
            self.grad = None
        else:
            self.grad = (grad.detach() if grad.requires_grad else grad).zero_()

    def detach(self) -> "Tensor":
        """Return a tensor that shares this one's memory, but tracks no gradient.

        Example:
            >>> x = sim.ones(2, requires_grad=True)
            >>> (x * 2).detach()
            tensor([2., 2.])
        """
        return Tensor(self._storage, self._layout, self._writes)

    def detach_(self) -> Self:
        """Take this tensor itself out of the autograd graph, and return it.

        On a view it works with a warning, because PyTorch refuses that.
        """
        if self._base is not None:
            context.warn(
                RefusedByPyTorch,
                "PyTorch cannot detach_() a view, and with gradient_as_bucket_view=True every "
                ".grad is one. Write x = x.detach() instead.",
            )
        self._requires_grad = self._retains = False
        self._node, self._output, self._base = None, 0, None
        return self

    @property
    def data(self) -> "Tensor":
        """The same memory outside the graph, where autograd does not even notice a write.

        Assigning to `data` points this tensor at the memory of another, of any shape, dtype and
        device. That frees the old memory, if nothing else refers to it.
        """
        return Tensor(self._storage, self._layout)

    @data.setter
    def data(self, other: "Tensor") -> None:
        check_tensor(other, ".data")
        if (ours := self._storage.kind) is not (theirs := other._storage.kind):
            names = [(kind or Tensor).__name__ for kind in (ours, theirs)]
            raise InvalidOperation(
                f"Assigning to .data cannot turn a {names[0]} into a {names[1]}. Replace the "
                "tensor itself, as in layer.weight = nn.Parameter(new)."
            )
        if self.requires_grad and not other.is_floating_point():
            raise InvalidOperation(f"Only floats can require gradients, not {other.dtype}.")
        if other._storage is not self._storage:
            self._base = None
        self._storage, self._layout = other._storage, other._layout
        self._storage.label(self._role)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the graph and the hooks, so that a copy or a pickle is a plain leaf."""
        state = {name: value for name, value in vars(self).items() if name not in _NOT_COPIED}
        return state | {"_requires_grad": self.requires_grad, "_output": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._storage.label(self._role)


def public(op: Op) -> Op:
    """Wrap an op so that it takes PyTorch's other spellings of keywords, and explains a bad call.

    If the op's first argument is annotated as a `Tensor`, the wrapper also checks that it is one.
    A special tensor among the arguments, such as a sparse one, takes the op over.
    """
    first = inspect.unwrap(op).__code__.co_varnames[0]
    needs_tensor = op.__annotations__.get(first) is Tensor
    takes_list = first == "tensors"

    @wraps(op)
    def checked(*arguments: Any, **options: Any) -> Any:
        operands = arguments
        if options:
            arguments, options = keywords.translated(op, arguments, options)
            operands = (*arguments, *options.values())
        if needs_tensor and arguments and not isinstance(arguments[0], Tensor):
            check_tensor(arguments[0], op.__name__)
        if takes_list and operands and isinstance(operands[0], list | tuple):
            operands = tuple(operands[0])
        for x in operands:
            if type(x) in SPECIAL:
                return x._take_over(op, arguments, options)
        return op(*arguments, **options)

    return cast(Op, checked)


def overridable(op: Op) -> Op:
    """Wrap an op so that a special tensor takes it over, without the checks of `public`."""

    @wraps(op)
    def dispatching(*arguments: Any, **options: Any) -> Any:
        for x in (*arguments, *options.values()) if options else arguments:
            if type(x) in SPECIAL:
                return x._take_over(op, arguments, options)
        return op(*arguments, **options)

    return cast(Op, dispatching)


def method(op: Op) -> Op:
    """Make the op `f(x, ...)` public, and attach it to `Tensor` so that `x.f(...)` works too.

    After adding one, run `tools/write_tensor_stub.py` to list it in `methods.pyi`.
    """
    op = op if op.__name__.startswith("__") else public(op)
    setattr(Tensor, op.__name__, op)
    return op


def named(name: str, op: Op, doc: str | None = None) -> Op:
    """Give an op the name, and perhaps the docstring, that users will know it by."""
    op.__name__ = op.__qualname__ = name
    op.__doc__ = doc or op.__doc__
    return op


def is_tensor(value: object) -> bool:
    """Return whether `value` is a `Tensor`."""
    return isinstance(value, Tensor)


def check_tensor(value: object, what: str) -> None:
    """Raise a `TypeError` that names `what`, unless `value` is a tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{what} needs a Tensor, not {type(value).__name__}. sim.tensor(data) makes one."
        )


def check_alike(tensor: Tensor, other: Tensor, what: str, any_dtype: bool = False) -> None:
    """Raise unless both have the same shape, device and, without `any_dtype`, dtype."""
    check_tensor(other, what)
    ours, theirs = tensor._storage, other._storage
    if other._layout.shape != tensor._layout.shape:
        message = f"{what} must have its tensor's shape {tensor.shape}, not {other.shape}."
        raise ShapeMismatch(tensor.shape, other.shape, message=message)
    if theirs.dtype != ours.dtype and not any_dtype:
        message = f"{what} must have its tensor's dtype {tensor.dtype}, not {other.dtype}."
        raise DTypeMismatch(tensor.dtype.name, other.dtype.name, message=message)
    if theirs.device is not ours.device and theirs.device != ours.device:
        raise DeviceMismatch(
            message=f"{what} must be on its tensor's device '{tensor.device}', not on "
            f"'{other.device}'."
        )
