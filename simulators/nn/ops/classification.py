"""Losses for choosing one class among many."""

from dataclasses import dataclass
from typing import Any

from simulators.errors import DataError, InvalidShape, ShapeMismatch
from simulators.nn.ops.checks import (
    check_choice,
    check_fraction,
    check_indices,
    check_integers,
    check_one_dtype,
    check_shape,
)
from simulators.op_costs.work import RowWise
from simulators.tensors.autocast import in_float32
from simulators.tensors.dtypes import int64
from simulators.tensors.execute import compute, compute_many
from simulators.tensors.graph import track
from simulators.tensors.ops.softmax import log_probabilities
from simulators.tensors.shapes import Shape, replaced
from simulators.tensors.tensor import Tensor, check_tensor, overridable

REDUCTIONS = ("mean", "sum", "none")


def reduced(losses: Tensor, reduction: str) -> Tensor:
    """Return the mean of the losses, their sum, or all of them, as `reduction` says."""
    check_choice("reduction", reduction, REDUCTIONS)
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


@overridable
@in_float32
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return the loss for choosing among classes: minus the log-probability of the right one.

    With classes as the target, it costs 5 FLOPs for each score and 4 in backward, and saves the
    log-probabilities and the classes.

    Args:
        input: The raw scores, with the classes along axis 1. Do not apply softmax first.
        target: The right classes as integers or, in the shape of `input`, their probabilities.
        weight: A weight for each class.
        ignore_index: A class in `target` whose examples do not count, such as padding.
        reduction: "mean", "sum", or "none" for the loss of each example.
        label_smoothing: The share of the target's probability that is spread over all classes.

    Example:
        >>> scores = sim.tensor([[0.0, 0.0], [0.0, 100.0]])
        >>> F.cross_entropy(scores, sim.tensor([0, 1]))
        tensor(0.3466)
    """
    check_fraction("label_smoothing", label_smoothing)
    axis = _class_axis("cross_entropy", input, target, weight)
    if target.is_floating_point() and target.shape == input.shape:
        if label_smoothing:
            target = target * (1 - label_smoothing) + label_smoothing / input.shape[axis]
        if weight is not None:
            target = target * weight.view(-1, *[1] * (input.ndim - axis - 1))
        return reduced(-(input.log_softmax(axis) * target).sum(axis), reduction)
    scores = _classes_last("cross_entropy", input, target, axis)
    labels = _Labels(scores.shape, target.shape, ignore_index, reduction, label_smoothing)

    def kernel(xp: Any, scores: Any, *truth: Any) -> Any:
        log_p = log_probabilities(xp, scores, 1)
        return labels.loss(xp, log_p, *truth), log_p

    def rule(g: Tensor, log_p: Tensor, *truth: Any) -> Tensor:
        return compute(
            labels.of_scores, [g, log_p, *truth], log_p.shape, g.dtype, RowWise(4 * log_p.numel())
        )

    results = [(labels.loss_shape, scores.dtype), (scores.shape, scores.dtype)]
    loss, log_p = compute_many(
        kernel, [scores, target, weight], results, RowWise(5 * scores.numel())
    )
    return track("crossEntropy", loss, (scores, rule, log_p, target, weight))


@overridable
@in_float32
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Return `cross_entropy` for an input that has already been through `log_softmax`.

    `target` holds the right classes, and the other arguments are those of `cross_entropy`.
    """
    log_p = _classes_last("nll_loss", input, target, _class_axis("nll_loss", input, target, weight))
    labels = _Labels(log_p.shape, target.shape, ignore_index, reduction, 0.0)
    count = target.numel()

    def rule(g: Tensor, *truth: Any) -> Tensor:
        return compute(labels.of_log_probabilities, [g, *truth], labels.shape, g.dtype, count)

    nbytes = target.nbytes + count * log_p.element_size()  # it reads one number in each row
    inputs = [log_p, target, weight]
    loss = compute(labels.loss, inputs, labels.loss_shape, log_p.dtype, count, nbytes=nbytes)
    return track("nllLoss", loss, (log_p, rule, target, weight))


def _class_axis(name: str, input: Tensor, target: Tensor, weight: Tensor | None) -> int:
    check_one_dtype(name, input, weight)
    check_tensor(target, f"{name}'s target")
    axis = 1 if input.ndim > 1 else 0
    if not input.shape or not input.shape[axis]:
        raise InvalidShape(f"{name} needs a score for each class, not shape {input.shape}.")
    check_shape(f"{name}'s weight", weight, (input.shape[axis],))
    return axis


def _classes_last(name: str, input: Tensor, target: Tensor, axis: int) -> Tensor:
    """Return the scores as a matrix, with a row for each target and a column for each class."""
    wanted = replaced(input.shape, axis)
    if target.shape != wanted:
        advice = " For sequences, pass scores.flatten(0, 1) and target.flatten()."
        raise ShapeMismatch(
            wanted,
            target.shape,
            message=f"{name} finds the classes along axis {axis} of shape {input.shape}, so the "
            f"target must have shape {wanted}, not {target.shape}."
            f"{advice if target.shape == input.shape[:-1] else ''}",
        )
    check_integers(f"{name}'s classes", target)
    if input.ndim == 2:
        return input
    order = [*replaced(tuple(range(input.ndim)), axis), axis]
    return input.permute(order).reshape(target.numel(), input.shape[axis])


@dataclass(frozen=True)
class _Labels:
    """The kernels of both losses. A row's loss is a weighted sum of its log-probabilities."""

    shape: Shape
    target_shape: Shape
    ignore_index: int
    reduction: str
    smoothing: float

    def __post_init__(self) -> None:
        check_choice("reduction", self.reduction, REDUCTIONS)

    @property
    def loss_shape(self) -> Shape:
        return self.target_shape if self.reduction == "none" else ()

    def _read(self, xp: Any, target: Any, weight: Any, dtype: Any) -> tuple[Any, Any, Any, Any]:
        """Return the index of each right class, which rows count, and row and class weights."""
        target = target.reshape(-1).astype(int64, copy=False)
        counts = target != self.ignore_index
        classes = xp.where(counts, target, 0)
        check_indices(classes, self.shape[1], "The classes")
        weight = xp.ones(self.shape[1], dtype) if weight is None else weight
        return (xp.arange(len(classes)), classes), counts, weight[classes] * counts, weight

    def loss(self, xp: Any, log_p: Any, target: Any, weight: Any) -> Any:
        right, counts, shares, weight = self._read(xp, target, weight, log_p.dtype)
        losses = (self.smoothing - 1) * shares * log_p[right]
        if self.smoothing:
            losses -= self.smoothing / len(weight) * (log_p @ weight)
        losses = xp.where(counts, losses, 0)
        if self.reduction == "none":
            return losses.reshape(self.target_shape)
        return losses.sum() / shares.sum() if self.reduction == "mean" else losses.sum()

    def _of_rows(self, xp: Any, g: Any, counts: Any, shares: Any) -> Any:
        g = g / shares.sum() if self.reduction == "mean" else g
        return xp.where(counts, g.reshape(-1), 0)

    def of_log_probabilities(self, xp: Any, g: Any, target: Any, weight: Any) -> Any:
        right, counts, shares, _ = self._read(xp, target, weight, g.dtype)
        gradient = xp.zeros(self.shape, g.dtype)
        gradient[right] = -self._of_rows(xp, g, counts, shares) * shares
        return gradient

    def of_scores(self, xp: Any, g: Any, log_p: Any, target: Any, weight: Any) -> Any:
        """Return the scores' gradient: the model's probabilities minus the target's."""
        right, counts, shares, weight = self._read(xp, target, weight, g.dtype)
        g = self._of_rows(xp, g, counts, shares)
        on_right, on_each = (1 - self.smoothing) * shares * g, self.smoothing / len(weight) * g
        gradient = xp.exp(log_p)
        gradient *= (on_right + on_each * weight.sum())[:, None]
        gradient[right] -= on_right
        if self.smoothing:
            gradient -= on_each[:, None] * weight
        return gradient


@overridable
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Turn each integer into a vector of zeros with a 1 at that index, along a new last axis.

    By default the vectors are just long enough for the largest integer. On "meta", give
    `num_classes`.

    Example:
        >>> F.one_hot(sim.tensor([0, 2])).tolist()
        [[1, 0, 0], [0, 0, 1]]
    """
    check_integers("one_hot's classes", tensor)
    if num_classes < 0:
        if tensor.is_meta or not tensor.numel():
            raise DataError("one_hot has no values here to count the classes by. Give num_classes.")
        num_classes = max(int(tensor.max()), 0) + 1

    def kernel(xp: Any, classes: Any) -> Any:
        check_indices(classes, num_classes, "The classes")
        return classes[..., None] == xp.arange(num_classes)

    return compute(kernel, [tensor], (*tensor.shape, num_classes), int64)
