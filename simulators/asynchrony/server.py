"""Training through a parameter server: the calls that users make, and the checks on them."""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Unpack

from simulators import nn, units
from simulators.asynchrony.job import (
    TrainingJob,
    TrainingOptions,
    make_job,
)
from simulators.asynchrony.messaging import SERVER
from simulators.asynchrony.parameter_server import ServerPolicy, serve_or_work
from simulators.asynchrony.shards import Data
from simulators.asynchrony.strategies import (
    Asynchronous,
    FederatedAverage,
    GossipAverage,
    Strategy,
    Synchronous,
    Update,
    at_least,
    check_strategy,
)
from simulators.asynchrony.training import Training, WeightHistory, evaluate_training
from simulators.errors import ChannelClosed, Timeout
from simulators.network.topology import Topology
from simulators.trace.run import Run, Table


def train_with_server(
    model: nn.Module,
    data: Data,
    topology: Topology,
    strategy: Strategy,
    *,
    steps: int | None = None,
    until: units.Duration | None = None,
    slack: int | None = None,
    evict_after: units.Duration | None = None,
    **options: Unpack[TrainingOptions],
) -> Training:
    """Train a copy of a model through a parameter server, to which workers push gradients.

    Rank 0 is the server, and the other ranks of the topology are workers. Staleness is never drawn
    at random: it comes from the step times, the links and the faults. With backup workers, the
    server cancels the late ones, which check for that ten times in a `step_time`.

    A worker that crashes, freezes or is cut off is evicted, and rejoins with its next push. One
    whose pull or push is dropped stays evicted. A push with NaN is refused and done again. A
    message that is truncated, or whose socket fails, is sent again within a quarter of
    `evict_after`. Any other error, such as a GPU's `DeviceError`, ends the run and is raised.

    Ranks keep their values on "cpu", and the trainable parameters must have one dtype. Buffers do
    not travel, so batch norm's statistics are measured afresh for the result. The run keeps every
    call and event, so its memory grows with its steps.

    Args:
        data: `(inputs, targets)`, which is divided evenly, or a list with such a tuple for each
            worker.
        strategy: When the server takes a step, such as `Synchronous()` or `Asynchronous()`.
        steps: Stop when the server has taken so many steps.
        until: Stop at this simulated time. Give `steps`, `until` or both.
        slack: With `Asynchronous`, makes training stale-synchronous: a worker waits while it is
            more than so many pushes ahead of the slowest.
        evict_after: How long the server lets a worker be silent. The default is 50 times
            `step_time` for each step of a push, and at least 1 s.

    Keyword Args:
        loss: Called as `loss(model(inputs), targets)`. The default is `F.cross_entropy`.
        optimizer: The class of the server's optimizer. The default is `optim.SGD`.
        lr: The learning rate. The default is the optimizer's own.
        batch_size: How many examples a step draws, with replacement. The default is 32, and None is
            the whole shard.
        step_time: Compute that each step takes on top of its tensor ops, to stand for a larger
            model. The default is 10 ms.
        jitter: The standard deviation of that time over its mean, by default 0. The time is gamma
            distributed, so 1 makes it exponential.
        faults: As for `sim.run`.
        seed: As for `sim.run`.

    Raises:
        ChannelClosed: If the server crashes.
        Timeout: If the server freezes for good.

    Example:
        >>> data = np.ones((8, 2)), np.ones((8, 1))
        >>> training = asynchrony.train_with_server(
        ...     nn.Linear(2, 1), data, sim.Topology.switch(3), asynchrony.Asynchronous(), steps=6,
        ...     loss=F.mse_loss, lr=0.1,
        ... )
        >>> training.steps, max(training.staleness)
        (6, 1)
    """
    job = make_job(model, data, topology, 1, **options)
    policy = _policy(job, strategy, steps, until, evict_after, slack=slack)
    return evaluate_training(job, *_outcome(job.run(serve_or_work, topology, policy)))


def train_federated(
    model: nn.Module,
    data: Data,
    topology: Topology,
    *,
    local_steps: int,
    rounds: int | None = None,
    until: units.Duration | None = None,
    min_updates: int | None = None,
    evict_after: units.Duration | None = None,
    **options: Unpack[TrainingOptions],
) -> Training:
    """Train a copy of a model by federated averaging, with rank 0 as the server.

    Each worker takes some steps with an optimizer of its own, and pushes how far they moved its
    weights. The server takes the mean, weighted by the sizes of the shards. The other arguments,
    the limits and the effects of faults are those of `train_with_server`.

    Args:
        local_steps: How many steps a worker takes for each push.
        rounds: Stop after so many rounds. Give `rounds`, `until` or both.
        min_updates: How many pushes end a round. The default is one from every worker. Late pushes
            join the next round.

    Example:
        >>> data = np.ones((8, 2)), np.ones((8, 1))
        >>> training = asynchrony.train_federated(
        ...     nn.Linear(2, 1), data, sim.Topology.switch(3), local_steps=2, rounds=3,
        ...     loss=F.mse_loss, lr=0.1,
        ... )
        >>> training.steps, training.acceptance
        (3, {1: 1.0, 2: 1.0})
    """
    job = make_job(model, data, topology, 1, **options)
    strategy = _AverageOfSurvivors(len(job.shards) if min_updates is None else min_updates)
    local_steps = at_least(1, local_steps, "local_steps")
    policy = _policy(job, strategy, rounds, until, evict_after, local_steps=local_steps)
    return evaluate_training(job, *_outcome(job.run(serve_or_work, topology, policy)))


class _AverageOfSurvivors(FederatedAverage):
    """Federated averaging that also ends a round when all remaining workers are in."""

    def is_ready(self, pending: Sequence[Update], active: Collection[Hashable]) -> bool:
        """Return whether enough updates are in, or one from each active worker."""
        return super().is_ready(pending, active) or Synchronous().is_ready(pending, active)


def _policy(
    job: TrainingJob,
    strategy: Strategy,
    steps: int | None,
    until: units.Duration | None,
    evict_after: units.Duration | None,
    slack: int | None = None,
    local_steps: int = 0,
) -> ServerPolicy:
    check_strategy(strategy)
    match strategy:
        case Synchronous(backups) if backups >= len(job.shards):
            raise ValueError(f"{strategy} needs more workers than {len(job.shards)}.")
        case FederatedAverage(needed) | GossipAverage(needed) if needed > len(job.shards):
            raise ValueError(f"A step cannot wait for {needed} of {len(job.shards)} workers.")
    if slack is not None and not isinstance(strategy, Asynchronous):
        raise ValueError(f"slack goes with Asynchronous(). Under {strategy}, nobody runs ahead.")
    count = "rounds" if local_steps else "steps"
    most = math.inf if steps is None else at_least(1, steps, count)
    end = math.inf if until is None else units.seconds(until, "until")
    if most == end == math.inf:
        raise ValueError(f"Say when to stop, with {count}=100 or until='2 s' of simulated time.")
    usual = max(1, 50 * units.seconds(job.step_time) * max(1, local_steps))
    patience = usual if evict_after is None else units.seconds(evict_after, "evict_after")
    if not 0 < patience < math.inf:
        raise ValueError(f"evict_after must be above 0 and finite, not {evict_after!r}.")
    ahead = math.inf if slack is None else at_least(0, slack, "slack")
    return ServerPolicy(strategy, most, end, patience, ahead, local_steps)


def _outcome(run: Run) -> tuple[Run, list[WeightHistory], Table, list[str], bool]:
    if run.results[SERVER] is None:
        message = "The server, rank 0, was lost with the weights. Put the fault on a worker."
        error = (
            ChannelClosed(message, (SERVER,))
            if SERVER in run.crashed
            else Timeout(run.time, (SERVER,), message=message)
        )
        error.run = run
        raise error
    history, events, remarks, overflowed = run.results[SERVER]
    return run, [history], events, remarks, overflowed
