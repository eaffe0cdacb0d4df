"""Holding an answer's values against one process's, and naming the mistake if they differ."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn
from workload import FULL_SIZE, RANKS, BrokenRule, Trainer, at_full_size, with_values

from lab.exercises import Attempt

NO_BROADCAST = (
    "The ranks do not start from rank 0's weights. Broadcast every parameter, frozen or not, and "
    "every buffer."
)
NO_GRADIENT = "A .grad is None. Leave the mean in the .grad of each parameter that is trained."
FROZEN = "A frozen parameter got a gradient or an update. Leave out those without requires_grad."
SUM = "That is the sum over the ranks. Divide by their number to get the mean."
DIVIDED_TWICE = "It divides by the number of ranks once too often."
NOT_AVERAGED = {
    "gradients": "A gradient is still the rank's own. Is every one sent, those of the last bucket "
    "too, and does the result get back into .grad?",
    "updates": "An update comes from one rank's gradient. step() has to average them first.",
}
NOT_UPDATED = "A weight has not changed. Does every rank get the shards that the others updated?"
LEFT_OVER = {
    "gradients": "The first step is right, and a later one is not. Is something left over from the "
    "step before? Mind that zero_grad() sets each .grad to None, so backward makes a new one.",
    "updates": "The first step is right, and a later one is not. Does zero_grad() clear the "
    "gradients of all parameters, and does the optimizer keep its state from step to step?",
}
OTHER = {
    "gradients": "A gradient is not the mean over the ranks. Does each piece go back to its own "
    "parameter, in float32, and is it divided by dist.get_world_size()?",
    "updates": "An update is not that of one process. Does it use the optimizer's class and the "
    "options that it was given, on the mean of the gradients?",
}


def run_at_full_size(attempt: Attempt, trainer: Trainer) -> None:
    """Make the run that the budgets are about."""
    _run(attempt, at_full_size, RANKS, args=(trainer,), **FULL_SIZE)


def require_right_values(
    attempt: Attempt, trainer: Trainer, build: Callable[[], nn.Module], ranks: int
) -> None:
    """Require that the model from `build()` trains on each rank as it does in one process."""
    results = _run(attempt, with_values, ranks, args=(trainer, build), op_costs="roofline")
    for step, what in results[0][0]:  # in order of time, since one fault causes all later ones
        for rank, histories in enumerate(results):
            answers, together, alone = (history[step, what] for history in histories)
            for name, got in answers.items():
                if advice := _mistake(got, together[name], alone[name], step, what, ranks):
                    when = f"in step {step}" if step else "at the start"
                    # The first line is the one by which a class's mistakes are counted.
                    where = f"On rank {rank} of {ranks}, the {what} of {name} {when} are"
                    attempt.require(False, f"{advice}\n{where} {_contrast(got, together[name])}.")


def _run(attempt: Attempt, program: Callable[..., Any], ranks: int, **options: Any) -> list[Any]:
    try:
        run = attempt.run_pytorch(program, ranks, **options)
    except BrokenRule as error:
        attempt.require(False, str(error))
    # Such as a missing wait(), with which the values may well be right by luck.
    attempt.require(not run.warnings, "It runs here, but it would go wrong on real GPUs.")
    return run.results


def _mistake(got: Any, wanted: Any, own: Any, step: int, what: str, ranks: int) -> str | None:
    """Return advice unless `got` is `wanted`. With no communication, it would be `own`."""
    if wanted is None:
        return None if got is None else FROZEN
    if got is None:
        return NO_GRADIENT
    wrong = ~_close(got, wanted)
    if not wrong.any():
        return None
    if what == "weights":
        return NO_BROADCAST
    if what == "updates" and not wanted.any():
        return FROZEN
    if step > 1:
        return LEFT_OVER[what]
    suspects = [
        (SUM, wanted * ranks),
        (DIVIDED_TWICE, wanted / ranks),
        (NOT_AVERAGED[what], own),
        (NOT_AVERAGED[what], own / ranks),
        *([(NOT_UPDATED, 0 * wanted)] if what == "updates" else []),
    ]
    # Only the wrong values are compared, since a mistake may spoil just one shard of a tensor.
    matches = (advice for advice, values in suspects if _close(got, values)[wrong].all())
    return next(matches, OTHER[what])


def _close(got: Any, wanted: Any) -> Any:
    """The tolerance has room for sums in any order, and none for half precision."""
    return np.isclose(got, wanted, rtol=1e-4, atol=2e-6)


def _contrast(got: Any, wanted: Any) -> str:
    if got is None or wanted is None:
        return "None" if got is None else "not None"
    wrong = ~_close(got, wanted)
    first = np.flatnonzero(wrong)[0]
    return (
        f"wrong in {wrong.sum()} of {wrong.size} places, such as {np.ravel(got)[first]:.6g} "
        f"where one process has {np.ravel(wanted)[first]:.6g}"
    )
