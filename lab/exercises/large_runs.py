"""The exercises of lesson 18, on planning a large run.

No checker holds a predicted figure. Each simulates what it compares with, so that it stays right
when the model of the hardware is fitted again.
"""

import math
from dataclasses import fields, replace
from functools import cache

import simulators as sim
from lab.exercises.attempt import Attempt, Unmet
from lab.exercises.checking import exercise
from lab.exercises.differences import brief, number
from simulators.planning import Layout, Prediction, Transformer, simulate_step
from simulators.units import show_seconds, show_size

DAY = 86_400  # seconds


def state_bytes(parameters: float, layout: sim.planning.Layout, gpus: int) -> float:
    own = parameters / (layout.tp * layout.pp)
    copies = gpus // (layout.tp * layout.pp)  # context-parallel ranks have the same weights too
    sharded = {"none": 0, "zero1": 12, "zero2": 16, "zero3": 18}[layout.sharding]
    return own * (18 - sharded + sharded / copies)


# Each case brings in one new thing, so the first that fails says what the answer lacks.
STATE_CASES = [
    (Layout(), "Without sharding, every replica holds all 2 + 4 + 12 bytes of each parameter."),
    (Layout(tp=4), "A tensor-parallel rank has only a slice of each matrix."),
    (Layout(tp=4, pp=2), "A stage has only its share of the layers."),
    (Layout(sharding="zero1"), "ZeRO-1 shards the master weights and Adam's two means alone."),
    (Layout(sharding="zero2"), "ZeRO-2 shards the gradients too, and leaves the weights whole."),
    (Layout(sharding="zero3"), "ZeRO-3 shards all 18 bytes."),
    (
        Layout(tp=4, pp=2, sharding="zero1"),
        "ZeRO shards between the GPUs that have the same parameters. How many of the 64 are they?",
    ),
    (
        Layout(tp=2, cp=4, sharding="zero2"),
        "Context parallelism splits the tokens and not the model, so its ranks have the same "
        "parameters, and ZeRO shards between them too.",
    ),
]


@exercise(
    "The back of the envelope",
    hint="First find the parameters of one GPU's slice of the model, and how many GPUs have that "
    "same slice. Then divide only the bytes that this stage of ZeRO shards by that number.",
    solution=state_bytes,
)
def back_of_the_envelope(attempt: Attempt) -> None:
    cases = [(8 * 10**9, 64, layout, advice) for layout, advice in STATE_CASES]
    cases.append((7 * 10**10, 96, Layout(pp=3, sharding="zero3"), "Use all three arguments."))
    for parameters, gpus, layout, advice in cases:
        answer, wanted = (
            attempt.call(parameters, layout, gpus),
            state_bytes(parameters, layout, gpus),
        )
        got = number(answer)
        attempt.require(not math.isnan(got), f"Return one number of bytes, not {brief(answer)}.")
        attempt.require(not math.isclose(got * 1e9, wanted, rel_tol=1e-3), "Give bytes, not GB.")
        attempt.require(
            math.isclose(got, wanted, rel_tol=1e-3),
            f"For {parameters / 1e9:g} billion parameters and Layout({layout}) on {gpus} GPUs, it "
            f"gives {got / parameters:.4g} bytes for each parameter of the model, and not "
            f"{wanted / parameters:.4g}.\n{advice}",
        )


MODEL = Transformer.preset("llama2-13b")
CLUSTER = sim.Topology.cluster(
    4, 8, bandwidth="230 GB/s", nics_per_node=1, nic_bandwidth="100 Gb/s", gpu="a100-40gb"
)
BATCH = 32
REFERENCE = Layout(tp=4, pp=4, virtual_stages=2, global_batch=BATCH, sharding="zero1")
SLACK = 1.1
KERNEL_OPTIONS = "attention", "fused", "overlap_tp", "dtype"

# What to think about, by the part of a step's time that most exceeds the reference's.
TIME_ADVICE = {
    "compute": "Thin slices of a matrix keep a GPU less busy. Can tp or cp be smaller?",
    "recomputation": "Backward repeats the forward. Can a split of the model save that memory?",
    "optimizer": "Every replica makes the same update. Shard it.",
    "tensor parallelism": "Its collectives do not shrink with tp, and nothing hides them. Use "
    "only as much as memory needs, and stay inside a node.",
    "context parallelism": "These sequences are too short to hide the ring behind attention.",
    "data parallelism": "Weights or gradients cross the one NIC of a node. Which kind of "
    "parallelism sends least? Let only that one run between the nodes.",
    "pipeline": "The bubble shrinks with more micro-batches for each replica, with fewer stages "
    "and with virtual stages. But each stage that ends a node sends through its one NIC.",
}
FEWER_ACTIVATIONS = (
    "Sharding does nothing about those, but tp, a smaller micro_batch and recompute do."
)
LESS_STATE = "Split the model further with tp or pp, or shard its state."


@exercise(
    "A thin network",
    hint="A node's eight GPUs share one slow NIC, so make each node one stage of a pipeline. "
    "Inside it, use just enough tensor parallelism to fit. Then shrink the bubble.",
    solution=REFERENCE,
)
def a_thin_network(attempt: Attempt) -> None:
    step = simulate_step(MODEL, _allowed(attempt), CLUSTER)
    if not step.fits:
        activations = step.memory["activations"]
        advice = FEWER_ACTIVATIONS if activations > step.peak_memory / 2 else LESS_STATE
        raise Unmet(
            f"It needs {show_size(step.peak_memory)}, and a GPU has {show_size(CLUSTER.gpu.memory)}"
            f". Of that, {show_size(activations)} are activations. {advice}"
        )
    seconds, parts = _reference_times()
    worst = max(TIME_ADVICE, key=lambda part: step.time[part] - parts[part])
    attempt.require(
        step.seconds <= SLACK * seconds,
        f"It fits, but a step takes {show_seconds(step.seconds)}, and the budget is "
        f"{show_seconds(SLACK * seconds)}. It loses most on {worst}: "
        f"{show_seconds(step.time[worst])}, where {show_seconds(parts[worst])} is enough.\n"
        f"{TIME_ADVICE[worst]}",
    )


def _allowed(attempt: Attempt) -> Layout:
    layout = attempt.answer
    if not isinstance(layout, Layout):
        raise Unmet(f"Give a Layout, such as Layout(global_batch={BATCH}), not {brief(layout)}.")
    attempt.require(
        layout.global_batch == BATCH,
        f"Set global_batch={BATCH}. Another batch would be another training run.",
    )
    for option in fields(Layout):
        attempt.require(
            option.name not in KERNEL_OPTIONS or getattr(layout, option.name) == option.default,
            f"Leave {option.name} as it is. The task is to divide the work, with the same kernels.",
        )
    return layout


@cache
def _reference_times() -> tuple[float, dict[str, float]]:
    step = simulate_step(MODEL, REFERENCE, CLUSTER)
    return step.seconds, step.time


def smallest_cluster(
    model: sim.planning.Transformer,
    layout: sim.planning.Layout,
    offers: list[sim.Topology],
    tokens: float,
    days: float,
) -> sim.Topology | None:
    for cluster in offers:
        step = sim.planning.simulate_step(model, layout, cluster)
        seconds = tokens / step.tokens_per_second * (1 + step.expected_error)
        if step.fits and seconds <= days * 86_400:
            return cluster
    return None


@exercise(
    "Meet a deadline",
    hint="Simulate the offers in turn, since twice the GPUs are not twice as fast. A prediction "
    "has .fits, .tokens_per_second and .expected_error, and a day has 86,400 seconds.",
    solution=smallest_cluster,
)
def meet_a_deadline(attempt: Attempt) -> None:
    attempt.require(
        callable(attempt.answer), f"The answer must be a function, not {brief(attempt.answer)}."
    )
    model = Transformer(layers=4, width=4096, heads=32)
    layout, tokens = Layout(micro_batch=2, global_batch=64, sharding="zero3"), 1e11
    offers = [sim.Topology.preset("dgx-h100", nodes=n).resized(nics_per_node=2) for n in (1, 2, 4)]
    steps = [simulate_step(model, layout, cluster) for cluster in offers]
    error = steps[0].expected_error
    predicted = [_days(step, tokens) for step in steps]
    one, _, four = (days * (1 + error) for days in predicted)
    for days in (
        1.5 * one,  # every offer will do
        1.01 * four,  # one node is too slow
        one / (1 + error / 2),  # one node will do only if the prediction is exact
        0.95 * min(predicted),  # four nodes would do if they were four times as fast as one
    ):
        _check_the_choice(attempt, offers, steps, tokens, days)

    # With smaller GPUs the state fits only if it is sharded between more than one node.
    gpu = replace(offers[0].gpu, memory=(steps[0].peak_memory + steps[1].peak_memory) // 2)
    offers = [replace(cluster, gpu=gpu) for cluster in offers]
    steps = [simulate_step(model, layout, cluster) for cluster in offers]
    _check_the_choice(attempt, offers, steps, tokens, 10 * one)


def _days(step: Prediction, tokens: float) -> float:
    return tokens / step.tokens_per_second / DAY


def _check_the_choice(
    attempt: Attempt,
    offers: list[sim.Topology],
    steps: list[Prediction],
    tokens: float,
    days: float,
) -> None:
    # Not through attempt.call, since the answer starts runs of its own.
    chosen = attempt.answer(steps[0].model, steps[0].layout, list(offers), tokens, days)
    attempt.require(
        chosen is None or (isinstance(chosen, sim.Topology) and chosen in offers),
        f"Return one of the offers, or None, and not {brief(chosen)}.",
    )
    task = f"For {tokens / 1e9:g} billion tokens in {days:.3g} days,"
    choice = "returns None" if chosen is None else f"chooses {chosen.world_size} GPUs"
    for cluster, step in zip(offers, steps, strict=True):
        objection = _objection(step, tokens, days)
        if cluster == chosen:
            attempt.require(not objection, f"{task} it {choice}. {objection}")
            return
        attempt.require(
            objection,
            f"{task} it {choice}, but {cluster.world_size} GPUs will do: they fit, and need "
            f"{_days(step, tokens):.3g} days. A step has global_batch × sequence tokens, and the "
            "first offer that will do is the cheapest.",
        )


def _objection(step: Prediction, tokens: float, days: float) -> str:
    """Return why this cluster will not do, or nothing if it will."""
    needed = _days(step, tokens)
    at_worst = needed * (1 + step.expected_error)
    if not step.fits:
        return (
            f"There a step needs {show_size(step.peak_memory)}, and a GPU has "
            f"{show_size(step.run.topology.gpu.memory)}. A layout that does not fit is still timed."
        )
    if needed > days:
        return (
            f"They need {needed:.3g} days. Simulate each offer, since twice the GPUs are not twice "
            "as fast, and return None if none will do."
        )
    if at_worst > days:
        return (
            f"They need {needed:.3g} days as predicted, but {at_worst:.3g} if steps are longer by "
            f"the expected error of {step.expected_error:.0%}."
        )
    return ""
