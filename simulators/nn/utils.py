"""Clipping and flattening all of a model's parameters at once. These work on "meta" too."""

from collections.abc import Iterable
from typing import Any

from simulators import context
from simulators.autograd.modes import no_grad
from simulators.errors import InvalidOperation
from simulators.nn.module import Module
from simulators.nn.ops.checks import check_shape
from simulators.tensors.ops.creation import zeros
from simulators.tensors.ops.joining import cat, stack
from simulators.tensors.parts import SHARD, parts_of
from simulators.tensors.tensor import Tensor, check_tensor
from simulators.warnings import PartialNorm

__all__ = [
    "clip_grad_norm_", "clip_grad_value_", "get_total_norm", "clip_grads_with_norm_",
    "parameters_to_vector", "vector_to_parameters",
]  # fmt: skip

Tensors = Tensor | Iterable[Tensor]


def _listed(tensors: Tensors) -> list[Tensor]:
    if isinstance(tensors, Module):
        raise TypeError("This takes model.parameters(), and not the model itself.")
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    for x in listed:
        check_tensor(x, "nn.utils")
    return listed


def _gradients(parameters: Tensors) -> list[Tensor]:
    return [x.grad for x in _listed(parameters) if x.grad is not None]


def _check_limit(what: str, limit: float) -> None:
    if not limit >= 0:
        raise InvalidOperation(f"{what} must be 0 or more, not {limit}.")


@no_grad()
def get_total_norm(
    tensors: Tensors, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Return the norm of all the elements of `tensors`, as if they were one vector.

    With `error_if_nonfinite`, a norm that is infinite or NaN raises `InvalidOperation`.
    """
    tensors = _listed(tensors)
    norms: list[Any] = [x.norm(norm_type) for x in tensors]
    if len({getattr(x, "device_mesh", None) for x in norms}) > 1:  # DTensors need a common mesh
        norms = [x.full_tensor() if hasattr(x, "device_mesh") else x for x in norms]
    total = stack(norms).norm(norm_type) if norms else zeros(())
    if error_if_nonfinite and not total.is_meta and not total.isfinite():
        raise InvalidOperation(
            f"The total norm is {total.item()}, so there is nothing to clip it by. Lower the "
            "learning rate, or skip this step."
        )
    vars(total)["_norm_of"] = set(map(id, tensors))
    return total


def _check_norm_is_whole(parameters: list[Tensor], norm: Tensor) -> None:
    """Warn if a norm covers only this rank's part of a model that is divided among ranks.

    A norm that has been written to, or computed with, may have been reduced across them, and
    passes.
    """
    if not isinstance(norm, Tensor) or norm._writes[0]:
        return
    measured = vars(norm).get("_norm_of", ())
    ways = {way for x in parameters if x._parts and id(x.grad) in measured for way in parts_of(x)}
    if ways:
        warn_of_partial_norm(ways)


def warn_of_partial_norm(ways: set[str]) -> None:
    cure = (
        "Call the wrapper's own model.clip_grad_norm_(max_norm)."
        if ways == {SHARD}
        else "Take nn.utils.get_total_norm of what this rank alone holds, all-reduce its square, "
        "and pass the root to nn.utils.clip_grads_with_norm_."
    )
    context.warn(
        PartialNorm,
        f"This norm is that of this rank's {' and '.join(sorted(ways))}, and not of the "
        f"whole model, so each rank clips by another factor. {cure}",
    )


@no_grad()
def clip_grads_with_norm_(parameters: Tensors, max_norm: float, total_norm: Tensor) -> None:
    """Scale the gradients down in place, by `max_norm / total_norm` if that is below 1.

    This is the second half of `clip_grad_norm_`, for a norm that you have worked out across ranks.
    """
    _check_limit("max_norm", max_norm)
    parameters = _listed(parameters)
    _check_norm_is_whole(parameters, total_norm)
    factor = (max_norm / (total_norm + 1e-6)).clamp(max=1.0)
    for gradient in _gradients(parameters):
        gradient.mul_(factor)


def clip_grad_norm_(
    parameters: Tensors, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scale all gradients by one factor, in place, so that their norm is at most `max_norm`.

    If the parameters are only this rank's part of a model, so is the norm, and this warns with
    `PartialNorm`.

    Args:
        norm_type: The p of the p-norm.
        error_if_nonfinite: Whether a norm that is infinite or NaN raises `InvalidOperation`.

    Returns:
        The norm before clipping.

    Example:
        >>> w = sim.zeros(2, requires_grad=True)
        >>> w.grad = sim.tensor([3.0, 4.0])
        >>> nn.utils.clip_grad_norm_([w], max_norm=1.0), w.grad
        (tensor(5.), tensor([0.6, 0.8]))
    """
    parameters = _listed(parameters)
    total = get_total_norm(_gradients(parameters), norm_type, error_if_nonfinite)
    clip_grads_with_norm_(parameters, max_norm, total)
    return total


@no_grad()
def clip_grad_value_(parameters: Tensors, clip_value: float) -> None:
    """Limit each element of each gradient to the range ±`clip_value`, in place."""
    _check_limit("clip_value", clip_value)
    for gradient in _gradients(parameters):
        gradient.clamp_(-clip_value, clip_value)


def parameters_to_vector(parameters: Tensors) -> Tensor:
    """Return one flat copy of all the parameters, end to end.

    Example:
        >>> nn.utils.parameters_to_vector(nn.Linear(4, 2).parameters()).shape
        (10,)
    """
    return cat([x.reshape(-1) for x in _listed(parameters)])


def vector_to_parameters(vec: Tensor, parameters: Tensors) -> None:
    """Give the parameters the values of a flat vector, of which they become views."""
    check_tensor(vec, "vector_to_parameters")
    parameters = _listed(parameters)
    sizes = [x.numel() for x in parameters]
    check_shape("A vector of these parameters", vec, (sum(sizes),))
    for x, part in zip(parameters, vec.detach().split(sizes), strict=True):
        x.data = part.view(x.shape)
