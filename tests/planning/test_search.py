"""The search against simulating every candidate."""

from contextvars import copy_context
from dataclasses import replace
from itertools import product

import pytest

import simulators as sim
from simulators import context
from simulators.errors import InvalidShape
from simulators.hardware import GPUS
from simulators.planning import Layout, Transformer, search, simulate_step

MODEL = Transformer(layers=8, width=4096, heads=32, vocabulary=32_000, sequence=2048)


def cluster(preset="dgx-a100", nodes=1, memory="16 GB"):
    return sim.Topology.preset(preset, nodes, gpu=replace(GPUS["a100"], memory=memory))


def test_the_list_fits_and_is_in_order_and_repeats():
    reports, here = [], copy_context()
    here.run(context.batch_progress.set, lambda *report: reports.append(report))
    choices = {"tp": [1, 2], "pp": 1, "micro_batch": [1, 2]}
    ranking = here.run(search, MODEL, cluster(), 16, top=3, **choices)
    times = [each.seconds for each in ranking]
    assert len(times) == 3
    assert times == sorted(times)
    assert all(each.fits and each.layout.global_batch == 16 for each in ranking)
    assert simulate_step(MODEL, ranking[0].layout, cluster()).seconds == times[0]
    assert "Expect an error" in repr(ranking)
    assert ("Simulating the best", 2, 3) in reports
    assert reports[-1][2] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "topology",
    [cluster(memory="12 GB"), cluster(nodes=2, memory="80 GB"), cluster("ethernet", 2)],
    ids=["little memory", "much memory", "slow network"],
)
def test_the_best_is_as_fast_as_the_best_of_all(topology):
    options = {
        "tp": [1, 2, 8],
        "pp": [1, 2],
        "micro_batch": [1, 2],
        "virtual_stages": [1, 2],
        "sharding": ["zero1", "zero3"],
        "recompute": ["none", "full"],
    }
    times = []
    for values in product(*options.values()):
        layout = Layout(**dict(zip(options, values, strict=True)), global_batch=32)
        try:
            step = simulate_step(MODEL, replace(layout, sequence_parallel=layout.tp > 1), topology)
        except InvalidShape:
            continue
        times += [step.seconds] * step.fits
    assert search(MODEL, topology, 32, top=4, **options)[0].seconds <= 1.02 * min(times)


@pytest.mark.slow
def test_messages_between_stages_count_on_a_thin_network():
    thin = sim.Topology.cluster(4, 8, nics_per_node=1, nic_bandwidth="25 Gb/s", gpu="h100")
    model, by_hand = Transformer.preset("llama2-13b"), Layout(tp=8, pp=4, global_batch=32)
    best = search(model, thin, 32, top=2)[0]
    assert best.seconds <= 1.02 * simulate_step(model, by_hand, thin).seconds


def test_poor_estimates_do_not_shorten_the_list():
    """This model waits for its launches, which the estimates leave out."""
    tiny = Transformer(layers=4, width=64, heads=4, vocabulary=64, sequence=16)
    choices = {"tp": [1, 2], "pp": 2, "micro_batch": 1, "sharding": ["none", "zero1"]}
    assert len(search(tiny, cluster(), 4, top=3, **choices)) == 3


def test_a_tied_head_is_not_counted_twice_and_the_table_shows_what_differs():
    model = replace(MODEL, layers=1, vocabulary=500_000, tied=True, sequence=16)
    one = sim.Topology.switch(1)
    needed = simulate_step(model, Layout(dtype="fp16"), one).peak_memory
    small = replace(one, gpu=replace(one.gpu, memory=1.01 * needed))
    ranking = search(model, small, 1, recompute="none", dtype=["bf16", "fp16"])
    assert all(word in ranking.table() for word in ("dtype", "bf16", "fp16"))


def test_when_nothing_fits_the_nearest_is_shown():
    ranking = search(MODEL, cluster(memory="3 GB"), 8, tp=1, pp=1)
    assert ranking == []
    assert (ranking.nearest.layout.sharding, ranking.nearest.layout.recompute) == ("zero3", "full")
    assert "None of 6 layouts fits" in repr(ranking)


def test_wrong_choices_are_explained():
    with pytest.raises(InvalidShape, match=r"(?s)No layout .* tp=3 × pp=1"):
        search(MODEL, cluster(), 8, tp=3)
    with pytest.raises(TypeError, match="Did you mean 'micro_batch'"):
        search(MODEL, cluster(), 8, microbatch=2)
    with pytest.raises(ValueError, match="tp= has no values"):
        search(MODEL, cluster(), 8, tp=[])
