"""Answers to lesson 22, on finding hidden bugs."""

import numpy as np

import simulators as sim
from answers import right, wrong
from lab.exercises.hidden_bugs import add_up_one_round, commit_a_checkpoint, survive_any_crash
from simulators import dist
from simulators.errors import ChannelClosed


def received(source):
    dist.recv(number := np.zeros(1), source)
    return number.item()


right(add_up_one_round)(lambda workers: sum(map(received, reversed(workers))))
wrong(add_up_one_round, "Fails if .* late")(lambda workers: sum(received(None) for _ in workers))
wrong(add_up_one_round, "Wrong results")(lambda workers: max(map(received, workers)))


@right(add_up_one_round)
def all_at_once(workers):
    numbers = [np.zeros(1) for _ in workers]
    for work in [*map(dist.irecv, numbers, workers)]:
        work.wait()
    return sum(numbers).item()


@wrong(add_up_one_round, "Fails if")
def sorted_but_of_any_round(workers):
    return sum(sorted(received(None) for _ in workers))


def shrink(lost):
    try:
        dist.shrink_group(lost)
    except ChannelClosed as error:
        shrink(error.ranks)


def recursive(step, choose, again=True):
    try:
        return step(choose(dist.get_process_group_ranks(None)))
    except ChannelClosed as error:
        shrink(error.ranks)
    return recursive(step, choose) if again else step(choose(dist.get_process_group_ranks(None)))


right(survive_any_crash)(lambda step: recursive(step, min))
right(survive_any_crash)(lambda step: recursive(step, max))
wrong(survive_any_crash, "Fails if rank 0 crashes")(lambda step: recursive(step, lambda _: 0))
wrong(survive_any_crash, "and then rank . crashes")(lambda step: recursive(step, min, again=False))
wrong(survive_any_crash, "ChannelClosed")(lambda step: step(0))


@wrong(survive_any_crash, "and then rank . crashes")
def shrinks_outside_the_try(step):
    while True:
        try:
            return step(min(dist.get_process_group_ranks(None)))
        except ChannelClosed as error:
            dist.shrink_group(error.ranks)


def saving(*order, writer=0):
    def save(step, shard):
        for action in order:
            if action == "shard":
                sim.save(shard, f"shard-{dist.get_rank()}-{step}")
            elif action == "barrier":
                dist.barrier()
            elif dist.get_rank() == writer:
                sim.save({"step": step}, "latest")

    return save


right(commit_a_checkpoint)(saving("shard", "barrier", "latest", "barrier"))
right(commit_a_checkpoint)(saving("shard", "barrier", "latest", writer=2))
wrong(commit_a_checkpoint, "no file shard")(saving("shard", "latest", "barrier"))
wrong(commit_a_checkpoint, "no file shard")(saving("barrier", "latest", "shard"))
wrong(commit_a_checkpoint, "must name that step")(saving("shard", "barrier"))
