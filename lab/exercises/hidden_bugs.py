"""The exercises of lesson 22, on finding hidden bugs. Each checker is a search."""

import os
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import simulators as sim
from lab.exercises.attempt import Attempt
from lab.exercises.checking import exercise
from simulators import dist, faults, recovery

STEPS = 3


def add_up(workers: list[int]) -> float:
    """Return the sum of one number from each worker."""
    total = 0.0
    for worker in workers:
        number = np.zeros(1)
        dist.recv(number, src=worker)
        total += number.item()
    return total


@exercise(
    "Add up one round",
    hint="A fast worker's next number can arrive before a slow worker's present one. And a sum of "
    "floats depends on its order. One argument of recv settles both.",
    solution=add_up,
)
def add_up_one_round(attempt: Attempt) -> None:
    def program(rank: int) -> list[float] | None:
        if rank == 0:
            return [attempt.answer([1, 2, 3]) for _ in range(STEPS)]
        for step in range(STEPS):
            sim.compute("1 ms")
            dist.send(np.array([step + rank / 10]), dst=0)
        return None

    attempt.run(program, 4)
    attempt.expect([[3 * step + 0.6 for step in range(STEPS)], None, None, None])
    attempt.find_bugs(program, 4, tries=40)


def survive(step: "Callable[[int], float]") -> float:
    """Do a step with the ranks that are left, however many crash."""
    lost: tuple[int, ...] = ()
    while True:
        try:
            if lost:
                dist.shrink_group(lost)
            return step(min(dist.get_process_group_ranks(None)))
        except sim.errors.ChannelClosed as error:
            lost = tuple(error.ranks)


@exercise(
    "Survive any crash",
    hint="The second try of the step can fail as the first did, and so can shrink_group. Put both "
    "in one loop. dist.get_process_group_ranks(None) lists the ranks that are left.",
    solution=survive,
)
def survive_any_crash(attempt: Attempt) -> None:
    def step(leader: int) -> float:
        rate = np.array([0.5 if int(os.environ["RANK"]) == leader else 0.0])
        dist.broadcast(rate, src=leader)
        sim.compute("1 ms")
        dist.all_reduce(rate, op=dist.ReduceOp.MIN)
        return float(rate.item())

    def program(rank: int) -> list[float]:
        return [attempt.answer(step) for _ in range(2)]

    attempt.run(program, 4)
    attempt.expect([[0.5, 0.5]] * 4)
    attempt.find_bugs(program, 4, faults=[faults.Crash], tries=100)


def save(step: int, shard: dict[str, float]) -> None:
    """Write this rank's shard, and name the step as the latest once all shards are there."""
    sim.save(shard, f"shard-{dist.get_rank()}-{step}")
    dist.barrier()
    if dist.get_rank() == 0:
        sim.save({"step": step}, "latest")


@exercise(
    "Commit a checkpoint",
    hint='Writing "latest" is a promise that every shard of that step is there. What must rank 0 '
    "know before it makes that promise, and which call tells it?",
    solution=save,
)
def commit_a_checkpoint(attempt: Attempt) -> None:
    def program(rank: int) -> float:
        first, shard = _load(rank)
        for step in range(first + 1, STEPS + 1):
            total = np.array([shard["weight"]])
            dist.all_reduce(total)
            shard = {"weight": shard["weight"] + total.item()}
            sim.compute("1 ms")
            attempt.answer(step, shard)
        return float(shard["weight"])

    with _in_a_new_folder():
        weights = attempt.run(program, 3).results
        attempt.require(
            [_load(rank) for rank in range(3)] == [(STEPS, {"weight": w}) for w in weights],
            f'After step {STEPS}, "latest" must name that step, and each rank\'s file of that step '
            "must hold its shard.",
        )
    with _in_a_new_folder():
        attempt.find_bugs(program, 3, faults=[faults.Crash], run_with=recovery.supervise)


def _load(rank: int) -> tuple[int, Any]:
    if not os.path.exists("latest"):
        return 0, {"weight": float(rank)}
    step = sim.load("latest")["step"]
    if not os.path.exists(name := f"shard-{rank}-{step}"):
        raise RuntimeError(f'"latest" names step {step}, but there is no file {name}.')
    return step, sim.load(name)


@contextmanager
def _in_a_new_folder() -> Iterator[None]:
    with TemporaryDirectory() as folder, chdir(folder):
        yield
