"""Telling forward from backward and the optimizer's step, and what each tensor is used for."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from typing import Any

import torch

from simulators import context
from simulators.pytorch import internals
from simulators.pytorch.cuda.residence import label, label_gradients, label_parameters
from simulators.pytorch.ops.kinds import tensors_in
from simulators.pytorch.patching import around, change
from simulators.pytorch.state import TorchRank, running
from simulators.tensors.memory import Role

_NO_CHANGE = nullcontext()

# What the tensors of FSDP's own ops are, whichever pass makes them.
ROLES_IN_OPS = {"all_gather_copy_in": Role.PARAMETERS, "chunk_cat": Role.GRADIENTS}


def role_of_results(me: TorchRank, inputs: list[torch.Tensor]) -> Role:
    """Return what the results of an op are taken to be, until they turn out to be more."""
    if me.rank.phase == "optimizer":
        return Role.OPTIMIZER
    if me.rank.phase or (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
        return Role.ACTIVATIONS
    return Role.UNKNOWN


def is_recomputing(me: TorchRank) -> bool:
    """Return whether a checkpoint is running its forward again. Backward tracks no gradients."""
    if me.rank.phase == "backward":
        return torch.is_grad_enabled() and internals.is_in_a_node()
    return me.rank.phase == context.RECOMPUTATION


def of_op(me: TorchRank) -> AbstractContextManager[None]:
    """Return a context with the phase of the present op."""
    # Inside backward, a forward counts as recomputation.
    return context.in_phase("forward") if is_recomputing(me) else _NO_CHANGE


@around("torch.nn:Module.__call__")
def _forward(real: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (me := running.get()) is None:
        return real(module, *args, **kwargs)
    label_parameters(module)
    if me.rank.phase in ("forward", context.RECOMPUTATION):
        return real(module, *args, **kwargs)
    with context.in_phase("forward"):
        return real(module, *args, **kwargs)


@around("torch.nn:Parameter.__new__")
def _new_parameter(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    label(parameter := real(*args, **kwargs), Role.PARAMETERS)
    return parameter


change("torch.nn:Parameter.__new__", staticmethod)


@around("torch.autograd:backward", "torch.autograd:grad")
def _backward(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (me := running.get()) is None:
        return real(*args, **kwargs)
    with context.in_phase("backward"):
        result = real(*args, **kwargs)
        me.times.flush()
    if me.rank.phase not in ("backward", context.RECOMPUTATION):
        label_gradients()
    return result


@around("torch.optim:Optimizer.profile_hook_step")
def _with_phase(real: Any, step: Any) -> Any:
    """PyTorch wraps the `step` of each class of optimizer with this, whoever has written it."""

    @wraps(step)
    def phased(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        with _stepping(optimizer):
            args = tuple(_outside(each) if callable(each) else each for each in args)
            kwargs = {k: _outside(v) if callable(v) else v for k, v in kwargs.items()}
            return step(optimizer, *args, **kwargs)

    return real(phased)


change("torch.optim:Optimizer.profile_hook_step", staticmethod)


def _outside(closure: Any) -> Any:
    """A closure computes the loss, which is no part of the optimizer's work."""
    return context.in_phase(None)(closure)


@contextmanager
def _stepping(optimizer: Any) -> Iterator[None]:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    with context.in_phase("optimizer"):
        yield
    for parameter in parameters:
        label(parameter, Role.PARAMETERS)
    label_gradients(parameters)
    for state in optimizer.state.values():
        for tensor in tensors_in(state.values() if isinstance(state, dict) else ()):
            label(tensor, Role.OPTIMIZER)
