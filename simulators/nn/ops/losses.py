"""Losses that compare each output with a target of its own."""

import math
from functools import partial
from typing import Any

from simulators import context
from simulators.errors import InvalidOperation
from simulators.nn.ops.activations import softplus
from simulators.nn.ops.checks import check_one_dtype, check_shape
from simulators.nn.ops.classification import reduced
from simulators.tensors.autocast import in_float32
from simulators.tensors.graph import track
from simulators.tensors.ops.elementwise import apply
from simulators.tensors.tensor import Tensor, check_tensor, overridable
from simulators.warnings import BroadcastLoss

LOWEST_LOG = -100  # as in PyTorch, so that a sure and wrong answer has a finite loss


def _differences(name: str, input: Tensor, target: Tensor) -> Tensor:
    check_one_dtype(name, input)
    check_tensor(target, f"{name}'s target")
    differences = input - target
    if input.shape != target.shape:
        context.warn(
            BroadcastLoss,
            f"{name} compares shape {input.shape} with {target.shape}, which broadcast to "
            f"{differences.shape}. Give both one shape, with squeeze() or unsqueeze().",
        )
    return differences


@overridable
@in_float32
def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """Return the mean of the squared differences between `input` and `target`.

    `reduction` may also be "sum", or "none" for each element's loss. If the two shapes differ, they
    broadcast with the warning `BroadcastLoss`, since that is seldom meant.

    Example:
        >>> F.mse_loss(sim.tensor([1.0, 3.0]), sim.zeros(2))
        tensor(5.)
    """
    return reduced(_differences("mse_loss", input, target).square(), reduction)


@overridable
@in_float32
def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """Return the mean of the absolute differences between `input` and `target`.

    `reduction` and the warning for different shapes are as in `mse_loss`.
    """
    return reduced(_differences("l1_loss", input, target).abs(), reduction)


@overridable
@in_float32
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """Return `binary_cross_entropy` of `sigmoid(input)`, accurate for scores of any size.

    `pos_weight` multiplies the part of the loss in which the target says yes.
    """
    _check_binary("binary_cross_entropy_with_logits", input, target)
    yes = target if pos_weight is None else target * pos_weight
    exact = partial(softplus, threshold=math.inf)
    losses = yes * exact(-input) + (1 - target) * exact(input)
    return reduced(losses if weight is None else losses * weight, reduction)


@overridable
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """Return the cross entropy between the probabilities of yes in `input` and in `target`.

    Args:
        weight: A factor on each element's loss.
        reduction: "mean", "sum", or "none" for each element's loss.

    Raises:
        InvalidOperation: If an element of `input` is not between 0 and 1.
    """
    _check_binary("binary_cross_entropy", input, target)
    losses = track(
        "binaryCrossEntropy",
        apply(_surprise, input, target, flops=6),
        (input, lambda *saved: apply(_of_chance, *saved, flops=5), input, target),
        (target, lambda *saved: apply(_of_target, *saved, flops=4), input),
    )
    return reduced(losses if weight is None else losses * weight, reduction)


def _check_binary(name: str, input: Tensor, target: Tensor) -> None:
    check_one_dtype(name, input)
    check_one_dtype(f"{name}'s target", target)
    check_shape(f"{name}'s target", target, input.shape)


def _surprise(xp: Any, p: Any, target: Any) -> Any:
    if not ((p >= 0) & (p <= 1)).all():
        raise InvalidOperation(
            "binary_cross_entropy takes probabilities, from 0 to 1. For raw scores, use "
            "binary_cross_entropy_with_logits or BCEWithLogitsLoss."
        )
    yes, no = xp.maximum(xp.log(p), LOWEST_LOG), xp.maximum(xp.log1p(-p), LOWEST_LOG)
    return (target - 1) * no - target * yes


def _of_chance(xp: Any, g: Any, p: Any, target: Any) -> Any:
    return g * (p - target) / xp.maximum(p * (1 - p), 1e-12)


def _of_target(xp: Any, g: Any, p: Any) -> Any:
    return g * (xp.log1p(-p) - xp.log(p))
