"""Holding a distributed step against the same step on one device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from simulators import nn, phrases
from simulators.errors import InvalidOperation, NoGradient, ShapeMismatch
from simulators.launch import run
from simulators.tensors.dtypes import finfo
from simulators.tensors.tensor import Tensor, check_tensor

Gradients = dict[str, Tensor | None]

# A gradient that should be 0 is rounding noise. So each is measured against its own size, or this
# share of the model's largest, whichever is more.
NOISE = 0.01


def check_gradients(
    step: Callable[..., Any],
    world_size: int,
    *,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    **options: Any,
) -> None:
    """Check that a training step gives the same gradients on many ranks as on one.

    It runs `step` on one rank and on `world_size`. Both runs need the same weights, the same whole
    batch, real values and no dropout. Rank 0 draws the same random numbers in both.

    Args:
        step: A program that returns, after backward, its model or a dict of gradients by name. A
            rank may return only some of the names, as a pipeline stage does, but each gradient must
            be whole. So a sharded model returns `model.full_gradients()`. "module." in a name is
            ignored.
        reference: The program for the one rank, if `step` does not serve.
        rtol: How far an element may be off, as a share of its tensor's largest or, if that is more,
            of a hundredth of the model's largest. The default is 1e-4, or 4 times `eps` in half
            precision.
        options: For both calls of `sim.run`, such as `args` or `seed`. Only `step` gets `faults`.

    Raises:
        InvalidOperation: For the first gradient that differs. The message gives the likely cause,
            such as a sum where a mean was meant.

    Example:
        >>> def step(rank):
        ...     sim.manual_seed(0)
        ...     model, batch = nn.Linear(4, 1), sim.randn(8, 4)
        ...     model(batch.chunk(dist.get_world_size())[rank]).square().mean().backward()
        ...     for parameter in model.parameters():
        ...         dist.all_reduce(parameter.grad)  # a sum, and not the mean
        ...     return model
        >>> parallel.check_gradients(step, 4)
        Traceback (most recent call last):
        simulators.errors.device.InvalidOperation: The gradient of weight ... 4 times one
            device's...
    """
    if rtol is not None and not rtol >= 0:
        raise InvalidOperation(f"rtol must be 0 or more, not {rtol}.")
    options["check"] = True
    undisturbed: dict[str, Any] = options | {"faults": (), "echo": False}
    alone = run(reference or step, 1, **undisturbed).results[0]
    results = run(step, world_size, **options).results
    expected, found = _gradients(alone), [_gradients(result) for result in results]
    _check_names(expected, found)
    sizes = [_largest(_values(x)) for x in expected.values() if x is not None]
    if not np.isfinite(sizes).all() or not any(sizes):
        raise NoGradient(
            message="On one device the gradients are all None or 0, or are not finite, so they "
            "prove nothing. Return the model after backward(), and before zero_grad()."
        )
    for name, wanted in expected.items():
        held = {rank: own[name] for rank, own in enumerate(found) if name in own}
        comparison = _GradientComparison(name, wanted, NOISE * max(sizes), rtol)
        if wrong := [rank for rank in held if not comparison.accepts(held[rank], rank)]:
            story, hint = comparison.explain(held[wrong[0]], list(held.values()), world_size)
            raise InvalidOperation(
                f"The gradient of {name} differs from one device's on {phrases.ranks(wrong)}. On "
                f"rank {wrong[0]} {story}.\n{_other_weights(alone, results) or hint}"
            )


class _GradientComparison:
    """Compares the ranks' gradients of one parameter with that of one device."""

    def __init__(self, name: str, wanted: Tensor | None, floor: float, rtol: float | None) -> None:
        self.name, self.wanted, self.values = name, wanted, _values(wanted)
        precision = 0 if wanted is None else float(finfo(wanted.dtype).eps)
        self.rtol = max(1e-4, 4 * precision) if rtol is None else rtol
        self.size = max(_largest(self.values), floor)

    def _close(self, a: Any, b: Any, scale: float = 1) -> bool:
        return _largest(a - b) <= self.rtol * self.size * abs(scale)

    def accepts(self, got: Tensor | None, rank: int) -> bool:
        """Return whether a rank's gradient is close enough to one device's."""
        if got is None or self.wanted is None:
            return got is self.wanted
        if got.shape != self.wanted.shape:
            raise ShapeMismatch(
                self.wanted.shape,
                got.shape,
                message=f"The gradient of {self.name} has shape {got.shape} on rank {rank}, and "
                f"{self.wanted.shape} on one device. Gather the shards, and return a dict of whole "
                "gradients, as FullyShardedDataParallel's full_gradients() gives.",
            )
        return self._close(_values(got), self.values)

    def explain(self, got: Tensor | None, held: Sequence[Any], ranks: int) -> tuple[str, str]:
        """Return what is wrong with a gradient, and its likely cause. `held` has all ranks'."""
        if got is None:
            return "it is None", "A rank that skips a layer still needs the others' gradient of it."
        if self.wanted is None:
            return "it is not None", "Leave None where no rank used it, or weight decay moves it."
        if not np.isfinite(values := _values(got)).all():
            return "it is not finite", "Look for an empty batch, or an overflow in half precision."
        square = np.vdot(self.values, self.values)
        ratio = np.vdot(values, self.values) / square if square else 0.0
        multiple = self._close(values, ratio * self.values, ratio)
        story = f"it is {ratio:.4g} times one device's"
        if not multiple:
            story = f"it is off by up to {_largest(values - self.values):.2g}"
            if square:
                story += f", with {np.linalg.norm(values) / square**0.5:.3g} times the norm"
        if not all(self._close(_values(other), values) for other in held):
            return story, _NOT_AVERAGED
        if not multiple:
            return story, _OTHER_BATCH
        if ranks > 1 and abs(ratio / ranks - 1) < 0.01:
            return story, _SUMMED
        return story, _DIVIDED if ranks > 1 and abs(ratio * ranks - 1) < 0.01 else _SCALED


_NOT_AVERAGED = (
    "The ranks also differ from each other. Does each all-reduce this gradient and keep the "
    "result, and is the last backward outside no_sync()?"
)
_CLEARED = (
    "If you accumulate, see that no gradient is cleared between the backward passes: zero_grad() "
    "belongs before the first of them."
)
_OTHER_BATCH = (
    "Do the ranks' parts make up exactly one device's batch? If they differ in size, a mean of "
    "means is not the mean: weight each rank's loss by its share of the examples or tokens. Batch "
    "norm, dropout and clipping before the average also change the gradient. " + _CLEARED
)
_SUMMED = "That is the world size: a sum where a mean was meant. Divide by it, or use ReduceOp.AVG."
_DIVIDED = (
    "That is 1 over the world size: it was divided once too often, or a summed loss was averaged. "
    + _CLEARED
)
_SCALED = (
    "Only its scale is wrong. Check what the loss is divided by and, if you clip, that the norm is "
    "that of all shards together and not of each alone. " + _CLEARED
)


def _plain(name: str) -> str:
    """Return a parameter's name without the "module." that wrappers add."""
    return ".".join(part for part in name.split(".") if part != "module")


def _parameters(result: Any) -> dict[str, Tensor]:
    named = result.named_parameters() if isinstance(result, nn.Module) else ()
    return {_plain(name): parameter for name, parameter in named}


def _gradients(result: Any) -> Gradients:
    if isinstance(result, nn.Module):
        return {name: parameter.grad for name, parameter in _parameters(result).items()}
    if not isinstance(result, Mapping):
        raise TypeError(
            "For check_gradients, the program must return its model or a dict of gradients by "
            f"name, not {type(result).__name__}."
        )
    for name, gradient in result.items():
        if gradient is not None:
            check_tensor(gradient, f"For {name}, check_gradients")
    return {_plain(str(name)): gradient for name, gradient in result.items()}


def _check_names(expected: Gradients, found: Sequence[Gradients]) -> None:
    for rank, own in enumerate(found):
        if strange := [name for name in own if name not in expected]:
            raise InvalidOperation(
                f"Rank {rank} has {strange[0]}, and one device has not. Return a dict of gradients "
                "under the names that they have on one device."
            )
    if missing := [name for name in expected if not any(name in own for own in found)]:
        raise InvalidOperation(f"One device has {missing[0]}, and no rank has returned it.")


def _other_weights(alone: Any, results: Sequence[Any]) -> str | None:
    """Return a hint if some rank has other weights, which alone explains other gradients."""
    for name, wanted in _parameters(alone).items():
        for rank, result in enumerate(results):
            got = _parameters(result).get(name, wanted)
            if got.shape == wanted.shape and not np.array_equal(_values(got), _values(wanted)):
                return (
                    f"Rank {rank} also has other weights than one device, first in {name}. "
                    "Broadcast rank 0's at the start, and return before optimizer.step()."
                )
    return None


def _values(tensor: Tensor | None) -> Any:
    if tensor is None:
        return np.zeros(1)
    return (tensor.to_dense() if tensor.is_sparse else tensor).numpy().astype("float64").reshape(-1)


def _largest(values: Any) -> float:
    return float(abs(values).max(initial=0))
