"""Stochastic gradient descent, with momentum."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from simulators.errors import NotSupported
from simulators.optim.fused import FusedOptimizer
from simulators.optim.optimizer import Group, check_number
from simulators.tensors.execute import update, widened
from simulators.tensors.kernels.adamw import CACHED_ELEMENTS
from simulators.tensors.ops.creation import empty_like
from simulators.tensors.sparse.conversion import add_into
from simulators.tensors.tensor import Tensor, check_alike

_NUMBERS = ("lr", "momentum", "dampening", "weight_decay")


class SGD(FusedOptimizer):
    """Stochastic gradient descent, which does `param -= lr * grad`, optionally with momentum.

    A step is charged as one fused op for each parameter, which reads or writes 3 tensors of that
    size, or 5 with momentum. Half precision is computed in float32 and rounded once.

    A sparse gradient changes only its own rows, and costs only those. With momentum it is made
    dense first, since rows go on moving after their last gradient. As in PyTorch, it cannot have
    `weight_decay`.

    Args:
        lr: The learning rate.
        momentum: How much of its velocity a parameter keeps from step to step. The velocity is one
            more tensor of its size, `momentum_buffer`.
        dampening: The share of each gradient that is left out of the velocity.
        weight_decay: The multiple of the parameter that is added to its gradient.
        nesterov: Whether to use Nesterov's momentum, which needs momentum and no dampening.
        maximize: Whether to step up the gradient instead of down.
        foreach: Accepted as in PyTorch. Neither it nor `fused` changes the step.

    Example:
        >>> w = sim.tensor([1.0], requires_grad=True)
        >>> optimizer = optim.SGD([w], lr=0.25)
        >>> for step in range(2):
        ...     optimizer.zero_grad()
        ...     w.square().sum().backward()
        ...     optimizer.step()
        >>> w.item()
        0.25
    """

    _mixes_dtypes = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def _check_options(self, group: Group) -> None:
        for name in _NUMBERS:
            check_number(name, group[name])
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("nesterov=True needs a momentum above 0, and no dampening.")

    def _update(self, param: Tensor, grad: Tensor, group: Group) -> None:
        if grad.is_sparse:
            if group["weight_decay"]:
                raise NotSupported(
                    "weight_decay would change every row, so SGD cannot apply it to a sparse "
                    "gradient. Give that parameter a group of its own, with weight_decay=0."
                )
            if not group["momentum"]:
                add_into(param, grad, float(group["lr"]) * (1 if group["maximize"] else -1))
                return
            grad = grad.to_dense()
        targets, first = [param], False
        if group["momentum"]:
            state = self.state[param]
            if first := state.get("momentum_buffer") is None:
                state["momentum_buffer"] = empty_like(param)
            check_alike(param, state["momentum_buffer"], "A momentum buffer")
            targets.append(state["momentum_buffer"])
        # Each term that is in use costs a multiplication and an addition.
        terms = 1 + sum(bool(group[name]) for name in ("weight_decay", "momentum", "nesterov"))
        flops = (2 * terms + bool(group["dampening"])) * param.numel()
        update(partial(_descend, group, first), targets, [grad], flops)


def _descend(group: Group, first: bool, xp: Any, *arrays: Any) -> None:
    """Update one parameter's arrays. This is the kernel of a step."""
    lr, momentum, dampening, weight_decay = (float(group[name]) for name in _NUMBERS)
    for blocks in _blocks(arrays) if xp is np else [arrays]:
        param, grad = widened(blocks[0]), widened(blocks[-1])
        if group["maximize"]:
            grad = -grad
        if weight_decay:
            grad = grad + weight_decay * param
        if momentum:
            velocity = widened(blocks[1])
            if first:
                velocity[...] = grad
            else:
                velocity *= momentum
                velocity += (1 - dampening) * grad if dampening else grad
            grad = grad + momentum * velocity if group["nesterov"] else velocity
            if velocity is not blocks[1]:
                blocks[1][...] = velocity
        param -= lr * grad
        if param is not blocks[0]:
            blocks[0][...] = param


def _blocks(arrays: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """Yield a few rows of each array at a time, which stay in the cache through NumPy's passes."""
    size = arrays[0].size
    if size <= CACHED_ELEMENTS:
        yield arrays
        return
    rows = max(1, len(arrays[0]) * CACHED_ELEMENTS // size)
    for start in range(0, len(arrays[0]), rows):
        yield tuple(array[start : start + rows] for array in arrays)
