"""Tensors that are not one dense array, such as sparse and distributed ones.

Such a tensor keeps its values in plain tensors, its *parts*. Every public op looks for it among its
arguments and lets it take over, as with PyTorch's `__torch_function__`. Its class has a table with
a rule for each op that it supports. To autograd it is a tensor like any other, so it can be a
result, a leaf or a gradient.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Self

from simulators.errors import NotSupported
from simulators.tensors.devices import Device
from simulators.tensors.dtypes import DType
from simulators.tensors.layout import dense
from simulators.tensors.memory import Role
from simulators.tensors.shapes import Shape
from simulators.tensors.tensor import SPECIAL, Op, Tensor

COMPOSED = (
    "backward register_hook register_post_accumulate_grad_hook retain_grad type type_as half "
    "bfloat16 float double int long byte bool cpu cuda pin_memory"
)
"""Ops that only call other ops or touch the graph, and so serve every kind of tensor."""


class PartsStorage:
    """Stands where a plain tensor has its `Storage`, and refuses to be read as one array.

    So code that knows nothing of special tensors raises, and cannot compute on the wrong values. A
    tensor and its `detach()` share this object, and both see a change to `parts` or `form`.

    Attributes:
        kind: The class of the tensor.
        parts: The plain tensors that hold its values. The first gives the dtype and the device.
        form: Whatever else the class needs to know, such as how the tensor is sharded.
    """

    __slots__ = ("device", "dtype", "form", "kind", "parts")
    size = -1  # no layout fills it, so autograd never takes it for memory that it may reuse

    def __init__(self, kind: type["SpecialTensor"], parts: tuple[Tensor, ...], form: Any) -> None:
        self.kind, self.parts, self.form = kind, parts, form
        self.dtype: DType = parts[0]._storage.dtype
        self.device: Device = parts[0]._storage.device

    def label(self, role: Role) -> None:
        for part in self.parts:
            part._storage.label(role)

    def _refuse(self, *_: Any) -> NoReturn:
        kind = self.kind
        raise NotSupported(f"This call takes a plain tensor, not a {kind._noun}. {kind._advice}")

    read = write = view = own = _refuse
    array = block = watches = poisoned = on_first_write = property(_refuse)

    def __reduce__(self) -> tuple[Any, ...]:
        return PartsStorage, (self.kind, self.parts, self.form)


def composed(op: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """The rule for an op that is written with other ops: run it, and let their rules apply."""
    return op(*arguments, **options)


class SpecialTensor(Tensor):
    """The base class of tensors that take over their ops.

    A direct subclass is a new kind of tensor. It sets `_noun` and `_advice` for error messages,
    defines `__repr__`, makes its instances with `_of`, and registers its rules with `_rule`.
    """

    _noun: ClassVar[str]
    _advice: ClassVar[str]  # what to do about an op that has no rule
    _rules: ClassVar[dict[str, Callable[..., Any]]]
    _storage: Any  # a PartsStorage

    def __init_subclass__(cls) -> None:
        SPECIAL.add(cls)
        if SpecialTensor in cls.__bases__:
            cls._rules = dict.fromkeys(COMPOSED.split(), composed)

    @classmethod
    def _of(cls, shape: Shape, parts: tuple[Tensor, ...], form: Any = None) -> Self:
        """Make a tensor from parts that track no gradient. A write to the first counts as its."""
        return cls._over(PartsStorage(cls, parts, form), dense(shape), parts[0]._writes)

    @classmethod
    def _over(cls, storage: PartsStorage, layout: Any, writes: list[int]) -> Self:
        tensor = object.__new__(cls)
        tensor._storage, tensor._layout, tensor._writes = storage, layout, writes
        return tensor

    @classmethod
    def _rule(cls, names: str) -> Callable[[Op], Op]:
        """Return a decorator that makes `rule(op, *arguments, **options)` serve the named ops.

        `op` is the plain op, which the rule may call on plain tensors. The rule records its own
        gradient, with `track`.
        """

        def register(rule: Op) -> Op:
            cls._rules.update(dict.fromkeys(names.split(), rule))
            return rule

        return register

    def _take_over(self, op: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if (rule := self._rules.get(op.__name__)) is None:
            name = "indexing" if op.__name__.endswith("etitem__") else op.__name__
            raise NotSupported(f"A {self._noun} has no rule for {name}. {self._advice}")
        return rule(op, *arguments, **options)

    def _parameter_class(self) -> Any:
        """Return the class of `nn.Parameter(self)`, which derives from both."""
        raise NotSupported(f"A {self._noun} cannot be a parameter. {self._advice}")

    def __getitem__(self, key: Any) -> Any:
        return self._take_over(Tensor.__getitem__, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        self._take_over(Tensor.__setitem__, (self, key, value), {})

    def detach(self) -> Self:
        """Return a tensor that shares this one's memory, but tracks no gradient."""
        alias: Self = self._storage.kind._over(self._storage, self._layout, self._writes)
        return alias

    @property
    def data(self) -> Tensor:
        """The same memory outside the graph."""
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        vars(Tensor)["data"].fset(self, other)
        self._writes = other._writes
