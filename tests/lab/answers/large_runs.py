"""Answers to lesson 18, on planning a large run."""

from dataclasses import replace

import numpy as np

from answers import right, wrong
from lab.exercises.large_runs import a_thin_network, back_of_the_envelope, meet_a_deadline
from simulators.planning import Layout, simulate_step


@right(back_of_the_envelope)
def adds_up_the_three_parts(parameters, layout, gpus):
    stage = ["none", "zero1", "zero2", "zero3"].index(layout.sharding)
    whole = parameters // layout.tp // layout.pp
    shard = parameters // gpus
    return sum(
        size * (shard if stage >= first else whole) for size, first in [(12, 1), (4, 2), (2, 3)]
    )


def by_the_table(sharding, n):
    table = {"none": 18, "zero1": 6 + 12 / n, "zero2": 2 + 16 / n, "zero3": 18 / n}
    return table[sharding]


@right(back_of_the_envelope)
def looks_it_up(parameters, layout, gpus):
    each = by_the_table(layout.sharding, layout.replicas(gpus) * layout.cp)
    return np.float32(each * parameters / layout.tp / layout.pp)


@wrong(back_of_the_envelope, r"(?s)gives 16 bytes .* and not 18.*2 \+ 4 \+ 12")
def keeps_gradients_in_half_precision(parameters, layout, gpus):
    return 16 * parameters


@wrong(back_of_the_envelope, "every replica holds all")
def always_divides_by_the_gpus(parameters, layout, gpus):
    return 18 * parameters / gpus


@wrong(back_of_the_envelope, "only its share of the layers")
def forgets_the_pipeline(parameters, layout, gpus):
    return looks_it_up(parameters, replace(layout, pp=1), gpus)


@wrong(back_of_the_envelope, "ZeRO-1 shards the master weights")
def takes_every_stage_for_the_third(parameters, layout, gpus):
    sharding = "none" if layout.sharding == "none" else "zero3"
    return looks_it_up(parameters, replace(layout, sharding=sharding), gpus)


@wrong(back_of_the_envelope, "How many of the 64 are they")
def shards_between_all_the_gpus(parameters, layout, gpus):
    return by_the_table(layout.sharding, gpus) * parameters / layout.tp / layout.pp


@wrong(back_of_the_envelope, "splits the tokens and not the model")
def shards_between_the_replicas_alone(parameters, layout, gpus):
    return by_the_table(layout.sharding, layout.replicas(gpus)) * parameters / layout.tp / layout.pp


@wrong(back_of_the_envelope, "Give bytes, not GB")
def gives_gigabytes(parameters, layout, gpus):
    return looks_it_up(parameters, layout, gpus) / 1e9


@wrong(back_of_the_envelope, "one number of bytes, not None")
def forgets_to_return(parameters, layout, gpus):
    looks_it_up(parameters, layout, gpus)


def layout(**choices):
    return Layout(**{"global_batch": 32, "sharding": "zero1"} | choices)


right(a_thin_network)(layout(tp=4, pp=4, virtual_stages=2, sequence_parallel=True))
right(a_thin_network)(layout(tp=4, pp=4, virtual_stages=3, sharding="zero2"))
wrong(a_thin_network, "are activations. Split the model further")(layout())
wrong(a_thin_network, "Sharding does nothing about those")(layout(tp=2, pp=4, micro_batch=8))
wrong(a_thin_network, "(?s)most on data parallelism.*the one NIC")(layout(tp=8))
wrong(a_thin_network, "most on data parallelism")(layout(sharding="zero3", recompute="full"))
wrong(a_thin_network, "(?s)most on pipeline.*The bubble")(
    layout(tp=4, pp=4, micro_batch=4, recompute="full")
)
wrong(a_thin_network, "most on recomputation")(
    layout(tp=4, pp=4, virtual_stages=2, recompute="full")
)
wrong(a_thin_network, "tp=3 .* does not divide 32")(layout(tp=3))
wrong(a_thin_network, "Set global_batch=32")(Layout(tp=4, pp=4))
wrong(a_thin_network, "Leave fused as it is")(layout(tp=8, pp=4, fused=True))
wrong(a_thin_network, "Give a Layout")({"tp": 4, "pp": 4})


def days_of(step, tokens):
    steps = tokens / (step.layout.global_batch * step.model.sequence)
    return steps * step.seconds * (1 + step.expected_error) / 3600 / 24


def those_that_will_do(model, layout, offers, tokens, days):
    steps = [(cluster, simulate_step(model, layout, cluster)) for cluster in offers]
    return [cluster for cluster, step in steps if step.fits and days_of(step, tokens) < days]


@right(meet_a_deadline)
def simulates_them_all(*task):
    return min(those_that_will_do(*task), key=lambda cluster: cluster.world_size, default=None)


@right(meet_a_deadline)
def uses_up_the_list(model, layout, offers, tokens, days):
    while offers:
        step = simulate_step(model, layout, cluster := offers.pop(0))
        if step.peak_memory <= cluster.gpu.memory and days_of(step, tokens) <= days:
            return cluster
    return None


@wrong(meet_a_deadline, "chooses 32 GPUs, but 8 GPUs will do")
def takes_the_largest(*task):
    return those_that_will_do(*task)[-1]


@wrong(meet_a_deadline, "does not fit is still timed")
def ignores_memory(model, layout, offers, tokens, days):
    in_time = (c for c in offers if days_of(simulate_step(model, layout, c), tokens) <= days)
    return next(in_time, None)


@wrong(meet_a_deadline, "longer by the expected error")
def takes_the_prediction_for_exact(model, layout, offers, tokens, days):
    error = simulate_step(model, layout, offers[0]).expected_error
    return simulates_them_all(model, layout, offers, tokens, days * (1 + error))


@wrong(meet_a_deadline, "twice the GPUs are not twice as fast")
def scales_up_one_node(model, layout, offers, tokens, days):
    on_one = days_of(simulate_step(model, layout, offers[0]), tokens)
    return next((cluster for cluster in offers if on_one / cluster.nodes <= days), None)


@wrong(meet_a_deadline, "returns None, but 8 GPUs will do.* global_batch × sequence")
def takes_sequences_for_tokens(model, layout, offers, tokens, days):
    return simulates_them_all(model, layout, offers, tokens * model.sequence, days)


@wrong(meet_a_deadline, "one of the offers, or None, and not 1")
def returns_the_nodes(*task):
    return simulates_them_all(*task).nodes
