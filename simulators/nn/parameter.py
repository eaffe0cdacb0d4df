"""A tensor that a module learns."""

import copy
from typing import Any, Self

from simulators.tensors.memory import Role
from simulators.tensors.ops.creation import empty
from simulators.tensors.special import SpecialTensor
from simulators.tensors.tensor import Tensor, check_tensor


class Parameter(Tensor):
    """A tensor that a module learns.

    It shares the memory of `data`, and requires a gradient by default. A module that is given one
    as an attribute registers it, so that `parameters()` and the `state_dict` have it.

    Example:
        >>> model = nn.Module()
        >>> model.scale = nn.Parameter(sim.ones(3))
        >>> list(model.state_dict())
        ['scale']
    """

    _role = Role.PARAMETERS

    def __new__(cls, data: Any = None, *_: Any, **__: Any) -> Self:
        if isinstance(data, SpecialTensor):
            cls = data._parameter_class()
        return object.__new__(cls)

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        data = empty(0) if data is None else data
        check_tensor(data, "Parameter")
        self._storage, self._layout, self._writes = data._storage, data._layout, data._writes
        self.requires_grad = requires_grad
        self._storage.label(self._role)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the parameter without its gradient, as PyTorch does."""
        memo[id(self)] = twin = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__() | {"_grad": None}, memo))
        return twin

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"
