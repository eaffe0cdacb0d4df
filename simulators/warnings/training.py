"""Warnings about models, optimizers and the ways in which they are parallelised."""

from simulators.errors import SimulatorWarning

__all__ = [
    "BroadcastLoss",
    "BypassedWrapper",
    "ChangedAfterWrapping",
    "HalfPrecisionAdam",
    "LateNoSync",
    "PartialNorm",
    "PoorTraining",
    "ReentrantCheckpoint",
    "RefusedByPyTorch",
    "RepeatedOrder",
    "RepeatedSamples",
    "SecondBackward",
    "StaleOptimizer",
    "StaticGraph",
    "StepWithoutGradients",
    "UnequalBlocks",
    "UnequalShuffles",
    "UngatheredParameter",
    "UnreducedGradient",
    "UnusedParameterSearch",
]


class BroadcastLoss(SimulatorWarning):
    """A loss compares an input and a target of different shapes, which broadcast.

    Shapes `(n, 1)` and `(n,)` compare every prediction with every target. Give both one shape, with
    `squeeze` or `unsqueeze`.
    """


class BypassedWrapper(SimulatorWarning):
    """A backward went around `DistributedDataParallel`, so its gradients were not averaged.

    Call the wrapper, and not `model.module` or one of its methods or layers. There is no warning
    under `no_sync()`, or if the gradients are cleared or averaged before anything reads them.
    """


class ChangedAfterWrapping(SimulatorWarning):
    """A model changed in a way that PyTorch's `DistributedDataParallel` would not notice.

    The model was converted to another dtype or device, or got its first buffer. Do that before you
    wrap it.
    """


class HalfPrecisionAdam(SimulatorWarning):
    """Adam steps float16 parameters with an `eps` that is zero in float16.

    PyTorch's step gives inf or NaN there. Keep the parameters in float32 or bfloat16, or pass
    `eps=1e-4`.
    """


class LateNoSync(SimulatorWarning):
    """Averaging was switched off after the forward, which is too late for PyTorch.

    PyTorch would average this backward all the same. Put the forward inside `no_sync()` too.
    """


class PartialNorm(SimulatorWarning):
    """Gradients were clipped by the norm of one rank's part of the model.

    Shards, tensor-parallel pieces and pipeline stages are then each scaled differently. For shards,
    call the wrapper's `clip_grad_norm_`. Otherwise all-reduce the squared norm, and pass its root
    to `nn.utils.clip_grads_with_norm_`.
    """


class PoorTraining(SimulatorWarning):
    """Asynchronous training diverged, starved a worker or ran out of workers.

    The message says which. Lower the learning rate if it diverged, and allow more staleness if a
    slow worker's updates were all refused.
    """


class ReentrantCheckpoint(SimulatorWarning):
    """PyTorch's reentrant checkpoint would fail here, or lose gradients.

    Pass `use_reentrant=False` to `checkpoint`.
    """


class RefusedByPyTorch(SimulatorWarning):
    """PyTorch raises an error for this call.

    The lab goes on. Examples are a second `register_comm_hook`, and sharding a parameter that has
    no axes. The message says how to write it so that both accept it.
    """


class RepeatedOrder(SimulatorWarning):
    """A sampler shuffled in the same order in every epoch.

    It comes when all passes of a sampler, or of three or more made at one line, had the same
    shuffle. Passes under `no_grad` do not count. Call `sampler.set_epoch(epoch)` before each.
    """


class RepeatedSamples(SimulatorWarning):
    """A sampler padded an evaluation with samples that then count twice.

    It comes for a pass that is unshuffled or under `no_grad`. To evaluate exactly, give each rank
    `range(rank, len(dataset), world_size)`, and all-reduce the sum and the count.
    """


class SecondBackward(SimulatorWarning):
    """A backward had no forward of its own before it, so PyTorch would not average it.

    Add the losses up and call `backward()` once, or give each backward its own forward.
    """


class StaleOptimizer(SimulatorWarning):
    """An optimizer was made before its parameters were replaced or sharded.

    It does not train the new ones. Make the optimizer after you split or wrap the model.
    """


class StaticGraph(SimulatorWarning):
    """`static_graph=True` was given for passes that PyTorch cannot treat as static.

    A step differs from the first, or the first is not a plain averaged one. Pass
    `find_unused_parameters=True` instead.
    """


class StepWithoutGradients(SimulatorWarning):
    """An optimizer took steps, and never found a gradient.

    Call `backward()` before `step()`, with no `zero_grad()` between them, and check that the
    optimizer has this model's parameters.
    """


class UnequalBlocks(SimulatorWarning):
    """The ranks of a mesh disagree on the whole shape, the dtype or the placements of a DTensor.

    Each rank takes the others' blocks to be as large as its own, so a mean comes out wrong. If the
    blocks differ in size, give `DTensor.from_local` the whole `shape=`.
    """


class UnequalShuffles(SimulatorWarning):
    """The ranks' samplers shuffled differently, so their parts overlap.

    Some samples come twice, and others never. Give all ranks the same seed and epoch.
    """


class UngatheredParameter(SimulatorWarning):
    """A sharded parameter was used where PyTorch would not have gathered it.

    Call the wrapper itself, use a unit's weights only inside that unit, and keep tied weights in
    one unit.
    """


class UnreducedGradient(SimulatorWarning):
    """A shard's gradient was read while a part of it was still held back by `no_sync()`.

    Take the last backward before a step outside `no_sync()`.
    """


class UnusedParameterSearch(SimulatorWarning):
    """PyTorch's `find_unused_parameters=True` would misjudge which parameters get a gradient.

    PyTorch searches from the output of the last forward. Use every parameter inside one forward,
    and return tensors in tuples, lists, dicts or dataclasses.
    """
