"""Planned steps against every rank simulated, the real modules, and closed forms."""

import random
from dataclasses import replace

import pytest

import simulators as sim
from simulators import dist, optim, parallel
from simulators.errors import InvalidShape
from simulators.models import Llama, LlamaBlock
from simulators.planning import Layout, Transformer, layers, simulate_step
from simulators.planning.layout import problems_of
from simulators.planning.transformer import config_of

SMALL = Transformer(layers=8, width=2048, heads=16, kv_heads=8, ffn_width=5632, gated=True)
LLAMA = replace(Transformer.preset("llama3-8b"), layers=4, vocabulary=8192, sequence=4096)


def h100s(nodes=1):
    return sim.Topology.preset("dgx-h100", nodes)


def seeded_case(seed, nodes):
    draw = random.Random(seed).choice
    oversubscribed = sim.Topology.cluster(
        nodes, 8, nics_per_node=2, oversubscription=4, nodes_per_rack=2
    )
    presets = [sim.Topology.preset(name, nodes) for name in ("dgx-a100", "dgx-h100", "ethernet")]
    topology, gpus = draw([*presets, oversubscribed]), 8 * nodes
    while True:
        model = replace(SMALL, layers=draw([4, 5]), experts=draw([0, 0, 8]), tied=draw([0, 1]))
        layout = Layout(
            tp=draw([1, 2, 4, 8]),
            pp=draw([1, 2, 4]),
            cp=draw([1, 1, 2]),
            ep=draw([1, 4, 8]),
            virtual_stages=draw([1, 2]),
            sharding=draw(["none", "zero1", "zero2", "zero3"]),
            sequence_parallel=draw([False, True]),
            recompute=draw(["none", "selective", "full"]),
            fused=draw([False, True]),
        )
        if not problems_of(model, layout, gpus):
            return model, layout, topology


LARGE = [pytest.param(seed, 4 << seed % 4, marks=pytest.mark.slow) for seed in range(4, 16)]


@pytest.mark.parametrize(("seed", "nodes"), [(0, 1), (1, 2), (2, 2), (3, 2), *LARGE])
def test_folding_changes_nothing(seed, nodes):
    folded, whole = (simulate_step(*seeded_case(seed, nodes), fold=how) for how in (True, False))
    assert folded.seconds == pytest.approx(whole.seconds, rel=0.005)
    assert folded.peak_memory == pytest.approx(whole.peak_memory, rel=0.005)
    assert folded.run.traffic().sum() == pytest.approx(whole.run.traffic().sum())
    assert folded.time == pytest.approx(whole.time, abs=0.01 * whole.seconds)


@pytest.mark.parametrize(("tp", "preset"), [(3, "dgx-h100"), (6, "ethernet")])
def test_groups_that_straddle_nodes_fold_nearly_right_and_say_so(tp, preset):
    model, cluster = Transformer.preset("gpt2", layers=1), sim.Topology.preset(preset, 3)
    folded, whole = (
        simulate_step(model, Layout(tp=tp, micro_batch=8), cluster, fold=how)
        for how in (True, False)
    )
    assert folded.seconds == pytest.approx(whole.seconds, rel=0.1)
    assert "not quite equal" in folded.summary()


def test_tied_ends_agree_on_a_vocabulary_that_does_not_divide():
    model, four = Transformer.preset("gpt2", layers=2), h100s().resized(1, 4)
    assert simulate_step(model, Layout(tp=2, pp=2), four, fold=False).fits


@pytest.mark.parametrize("ep", [1, 2])
def test_experts_are_sharded_over_all_the_ranks_that_have_them(ep):
    model, layout = replace(SMALL, experts=8), {"sequence_parallel": True, "sharding": "zero3"}
    step = simulate_step(model, Layout(tp=4, ep=ep, **layout), h100s())
    assert step.memory["optimizer"] == pytest.approx(model.parameters, rel=0.05)  # 8 bytes over 8


def really_train(rank, layout):
    with parallel.deferred():
        model = Llama(config_of(LLAMA))
    precision = parallel.MixedPrecision(param_dtype=sim.bfloat16, reduce_dtype=sim.float32)
    stage = int(layout.sharding[-1])
    sharded = parallel.FullyShardedDataParallel(
        model, stage=stage, units=[LlamaBlock], mixed_precision=precision
    )
    optimizer = optim.AdamW(sharded.parameters())
    tokens = sim.zeros(layout.micro_batch, LLAMA.sequence, dtype=sim.int64)
    for _ in range(2):
        dist.barrier()
        start = sim.now()
        optimizer.zero_grad()
        model.loss(sharded(tokens).float(), tokens).backward()
        optimizer.step()
    return sim.now() - start


@pytest.mark.parametrize("sharding", ["zero1", "zero2", "zero3"])
def test_a_plan_costs_what_the_labs_own_fsdp_costs(sharding, monkeypatch):
    monkeypatch.setattr(layers, "slowdowns", lambda *_: {})  # other codebases have those
    layout = Layout(micro_batch=4, sharding=sharding)
    options = {"topology": h100s(2), "device": "meta", "op_costs": "measured", "fold": (1, 16)}
    real = sim.run(really_train, 16, args=(layout,), **options)
    planned = simulate_step(LLAMA, layout, h100s(2))
    assert planned.seconds == pytest.approx(real.results[0], rel=0.05)
    assert planned.run.peak_memory[0] == pytest.approx(real.peak_memory[0], rel=0.1)


@pytest.mark.parametrize(("fused", "share"), [(True, 1), (False, 0.75)])
def test_recomputation_is_a_forward_pass_without_what_pytorch_skips(fused, share):
    model, one = replace(LLAMA, vocabulary=64, sequence=512), h100s().resized(1, 1)
    step = simulate_step(model, Layout(micro_batch=32, recompute="full", fused=fused), one)
    forward = sum(
        span["end"] - span["start"]
        for span in step.run.spans
        if (span["kind"], span["phase"]) == ("compute", "forward")
    )
    assert step.time["recomputation"] == pytest.approx(share * forward, rel=0.08)


@pytest.mark.parametrize(
    ("sharding", "bytes_each"),
    [("none", 18), ("zero1", 6 + 12 / 8), ("zero2", 2 + 16 / 8), ("zero3", 16 / 8)],
)
def test_the_state_is_that_of_the_zero_paper(sharding, bytes_each):
    """The gradients are in float32. What is over is a few layers that are whole for a while."""
    model = replace(SMALL, layers=100, vocabulary=64, sequence=16)
    step = simulate_step(model, Layout(sharding=sharding), h100s())
    assert 0 <= step.run.peak_memory[0] / model.parameters - bytes_each < 0.3


@pytest.mark.parametrize("chunks", [1, 2])
def test_the_bubble_is_that_of_the_megatron_paper(chunks):
    layout = Layout(pp=4, virtual_stages=chunks, micro_batch=2, global_batch=16)
    step = simulate_step(replace(LLAMA, layers=8, vocabulary=64), layout, h100s().resized(1, 4))
    bubble = step.time["pipeline"] / step.time["compute"]
    assert bubble == pytest.approx(3 / (8 * chunks), rel=0.06)
    assert step.bottleneck == "pipeline"
    assert sum(step.time.values()) == pytest.approx(step.seconds)


@pytest.mark.parametrize(
    ("model", "layout", "part"),
    [
        (SMALL, Layout(tp=8), "tensor parallelism"),
        (SMALL, Layout(sharding="zero3"), "data parallelism"),
        (replace(SMALL, experts=16), Layout(ep=16, micro_batch=16), "expert parallelism"),
    ],
)
def test_a_slow_network_is_blamed_on_what_uses_it(model, layout, part):
    cluster = sim.Topology.preset("ethernet", 4).resized(gpus_per_node=4)
    layout = replace(layout, pp=2) if layout.tp > 1 else layout
    step = simulate_step(model, layout, cluster)
    assert step.time[part] > step.time["compute"]
    assert sum(step.time.values()) == pytest.approx(step.seconds, rel=0.01)


def test_a_layout_that_does_not_fit_is_still_timed():
    step = simulate_step(Transformer.preset("llama2-13b"), Layout(), h100s())
    assert (step.fits, step.bottleneck) == (False, "memory")
    assert step.peak_memory > 18 * 13e9
    assert step.tokens_per_second == pytest.approx(8 * 4096 / step.seconds)
    assert step.mfu == pytest.approx(6 * 13e9 * step.tokens_per_second / (8 * 989e12), rel=0.15)
    assert "does not fit" in repr(step)
    assert f"± {step.expected_error:.0%}" in repr(step)


def test_what_no_published_step_covers_is_said():
    model, cluster = replace(SMALL, experts=8), sim.Topology.preset("dgx-b200")
    assert "'b200' or experts" in simulate_step(model, Layout(ep=8), cluster).summary()


@pytest.mark.parametrize(
    ("layout", "complaint"),
    [
        (Layout(tp=3), "tp=3 × pp=1 × cp=1 is 3, which does not divide 16"),
        (Layout(tp=16), "tp=16 does not divide the model's 8 heads of keys and values"),
        (Layout(global_batch=20), "global_batch=20 .* micro_batch=1 × the 16 data-parallel"),
        (Layout(pp=16), "pp=16 × virtual_stages=1 is more than the model's 8 layers"),
        (Layout(ep=2), "ep=2 needs a model with experts"),
        (Layout(global_batch=2**30), "too many to simulate"),
    ],
)
def test_an_impossible_layout_names_its_sizes(layout, complaint):
    with pytest.raises(InvalidShape, match=complaint):
        simulate_step(SMALL, layout, h100s(2))


def test_a_name_is_not_taken_for_the_thing():
    with pytest.raises(TypeError, match=r"model must be a Transformer such as Transformer\.preset"):
        simulate_step("llama3-8b", Layout(), h100s())
    with pytest.raises(ValueError, match="Did you mean 'zero3'"):
        Layout(sharding="zero-3")
