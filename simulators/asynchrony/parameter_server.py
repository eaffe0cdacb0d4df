"""The programs of a parameter server on rank 0, and of its workers, which pull, work and push."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from simulators import context, optim, phrases, units
from simulators.asynchrony.job import (
    LocalTrainer,
    TrainingJob,
    flattened,
)
from simulators.asynchrony.messaging import SERVER, ServerChannel, StepCancelled, WorkerChannel
from simulators.asynchrony.optimizer import DistributedOptimizer
from simulators.asynchrony.strategies import (
    Strategy,
    Synchronous,
)
from simulators.asynchrony.training import WeightHistory
from simulators.errors import ChannelClosed, InvalidUpdate, StaleUpdate, Timeout
from simulators.trace.run import Table

SLICES = 10  # how often in a step a worker looks whether its work is still wanted
CHECKS = 4  # how often in `evict_after` the server looks for silent workers
PATIENCE = 10  # how many times `evict_after` it waits for one to come back, when none is left


@dataclass(frozen=True)
class ServerPolicy:
    """When the server steps, stops, holds workers back and evicts them. No limit is infinity."""

    strategy: Strategy
    steps: float
    until: float
    evict_after: float
    slack: float
    local_steps: int  # 0 if workers push plain gradients

    @property
    def has_backups(self) -> bool:
        """Whether steps go ahead without the slowest workers, whose work is then cancelled."""
        return isinstance(self.strategy, Synchronous) and self.strategy.backup_workers > 0


def serve_or_work(rank: int, job: TrainingJob, policy: ServerPolicy) -> Any:
    """Be the server on rank 0, and a worker on any other rank."""
    return ParameterServer(job, policy).serve() if rank == SERVER else work(rank, job, policy)


def work(rank: int, job: TrainingJob, policy: ServerPolicy) -> None:
    """Be a worker: pull the weights, compute an update and push it, until told to stop."""
    trainer = LocalTrainer(job, rank - 1)
    channel = WorkerChannel(trainer.weights, repeat_after=policy.evict_after / CHECKS)

    def in_slices(seconds: float) -> None:
        """Compute for so long, and check between slices whether the step has been cancelled."""
        while seconds > 0:
            context.compute(piece := min(seconds, units.seconds(job.step_time) / SLICES))
            seconds -= piece
            channel.check_for_cancel()

    with suppress(Timeout, ChannelClosed):  # the server is lost, or has ended without this one
        while (pulled := channel.pull()) is not None:
            trainer.weights[:] = pulled
            if policy.local_steps:
                trainer.take_steps(policy.local_steps)
                channel.push(pulled - trainer.weights)
                continue
            try:
                trainer.backward(in_slices if policy.has_backups else context.compute)
            except StepCancelled:
                channel.push(None)
            else:
                channel.push(trainer.gradient())
    channel.close()


class ParameterServer:
    """The program of rank 0, which answers pulls, takes pushes and evicts silent workers.

    A version is the number of steps that the weights have taken. Each worker is either busy with
    some version, or waiting for the answer to its pull.
    """

    def __init__(self, job: TrainingJob, policy: ServerPolicy) -> None:
        self._policy, self._weights = policy, flattened(job.model)
        self._samples = {rank: len(shard[0]) for rank, shard in enumerate(job.shards, start=1)}
        # A federated push is already a step, which the worker's own optimizer took.
        lr, kind = (1.0, optim.SGD) if policy.local_steps else (job.lr, job.optimizer)
        self._optimizer = DistributedOptimizer(
            {"model": self._weights}, policy.strategy, lr, optimizer=kind
        )
        self._channel = ServerChannel(self._samples, self._weights)
        self._busy: dict[int, int] = {}  # with which version
        self._waiting = dict.fromkeys(self._samples, 0)  # for which version
        self._pushes = dict.fromkeys(self._samples, 0)  # of the active workers
        self._history, self._events = WeightHistory(self._weights), list[dict[str, Any]]()
        self._invalid_in_a_row, self._last_heard = 0, 0.0

    def serve(self) -> tuple[WeightHistory, Table, list[str], bool]:
        """Serve until training ends.

        Return the weights' history, the events, any warnings, and whether gradients overflowed.
        """
        policy, next_check = self._policy, 0.0
        for worker in self._samples:
            self._optimizer.register_worker(worker)
        while self._goes_on():
            self._answer_pulls()
            for worker, update in self._channel.collect(min(next_check, policy.until)):
                if worker in self._busy and self._goes_on():
                    self._take(worker, update)
                    self._step_if_ready()
                    self._answer_pulls()
            if context.now() >= next_check and self._goes_on():
                self._evict()
                self._step_if_ready()
                next_check = context.now() + policy.evict_after / CHECKS
        is_deserted = not self._pushes and context.now() >= policy.until
        remarks = [self._why_stuck()] if is_deserted or self._is_stuck() else []
        self._channel.close(context.now() + policy.evict_after)
        return self._history, self._events, remarks, self._has_overflowed()

    def _answer_pulls(self) -> None:
        version, slack = self._optimizer.current_step, self._policy.slack
        limit = slack if slack == math.inf else slack + min(self._pushes.values(), default=0)
        for worker, wanted in list(self._waiting.items()):
            if version >= wanted and self._pushes[worker] <= limit and self._goes_on():
                del self._waiting[worker]
                self._busy[worker] = version
                self._optimizer.heartbeat(worker)
                self._channel.send(worker, self._weights)
                self._note(worker, "pull", version)

    def _take(self, worker: int, update: Any) -> None:
        version, current = self._busy.pop(worker), self._optimizer.current_step
        if worker not in self._pushes:
            self._optimizer.register_worker(worker)
            self._pushes[worker] = min(self._pushes.values(), default=0)
            self._note(worker, "rejoin", current)
        outcome = "cancelled" if update is None else self._submit(worker, update, version)
        self._note(worker, "push", version, current - version, outcome)
        self._invalid_in_a_row = self._invalid_in_a_row + 1 if outcome == "not finite" else 0
        self._pushes[worker] += 1
        self._waiting[worker] = current + (outcome == "accepted")  # its own update must be in
        self._last_heard = context.now()

    def _submit(self, worker: int, update: Any, version: int) -> str:
        samples = self._samples[worker]
        try:
            self._optimizer.submit_update(worker, "model", update, version, samples=samples)
        except StaleUpdate:
            return "stale"
        except InvalidUpdate:
            return "not finite"
        return "accepted"

    def _step_if_ready(self) -> None:
        if self._optimizer.try_aggregate("model"):
            step = self._optimizer.advance_step()
            self._weights = self._optimizer.parameters["model"]
            self._history.note(step, self._weights)
            for worker, version in self._busy.items() if self._policy.has_backups else ():
                if version == step - 1:
                    self._channel.cancel(worker)

    def _evict(self) -> None:
        for worker in self._waiting:  # these are silent only because the server keeps them waiting
            self._optimizer.heartbeat(worker)
        silent = self._optimizer.evict_silent(self._policy.evict_after)
        for worker in [worker for worker in self._pushes if worker in silent]:
            del self._pushes[worker]
            self._note(worker, "evict", self._optimizer.current_step)

    def _note(
        self,
        worker: int,
        event: str,
        version: int,
        staleness: int | None = None,
        outcome: str | None = None,
    ) -> None:
        row = {"time": context.now(), "worker": worker, "event": event, "version": version}
        self._events.append(row | {"staleness": staleness, "outcome": outcome})

    def _goes_on(self) -> bool:
        policy = self._policy
        is_done = self._optimizer.current_step >= policy.steps or context.now() >= policy.until
        return not (is_done or self._has_overflowed() or self._is_stuck())

    def _has_overflowed(self) -> bool:
        """Return whether too many pushes in a row were not finite for it to be an accident."""
        return self._invalid_in_a_row > len(self._samples)

    def _is_stuck(self) -> bool:
        is_late = context.now() - self._last_heard > PATIENCE * self._policy.evict_after
        return is_late and self._pushes.keys().isdisjoint(self._busy)

    def _why_stuck(self) -> str:
        lost = self._samples.keys() - self._pushes.keys()
        return (
            f"Training stopped at step {self._optimizer.current_step}, because "
            f"{phrases.ranks(lost, 'was', 'were')} evicted and too few workers are left. If they "
            f"are only slow, raise evict_after from {units.show_seconds(self._policy.evict_after)}."
        )
