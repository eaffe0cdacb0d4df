"""The loop that SGD and Adam share."""

from abc import ABC, abstractmethod
from typing import Any

from simulators.autograd.modes import enable_grad
from simulators.optim.optimizer import Closure, Group, Optimizer
from simulators.tensors.execute import one_launch
from simulators.tensors.tensor import Tensor, check_alike


class FusedOptimizer(Optimizer, ABC):
    """An optimizer whose step is one op for each parameter, with no temporary tensors."""

    _mixes_dtypes = False  # whether PyTorch's takes a gradient of another dtype than its parameter

    def step(self, closure: Closure = None) -> Any:
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        with one_launch():
            for group in self.param_groups:
                for param in group["params"]:
                    if (grad := param.grad) is not None:
                        # They can differ if `param.data` has been replaced.
                        check_alike(param, grad, "A gradient", any_dtype=self._mixes_dtypes)
                        self._update(param, grad, group)
        return loss

    @abstractmethod
    def _update(self, param: Tensor, grad: Tensor, group: Group) -> None:
        """Update one parameter and its state in place, with its group's options."""
