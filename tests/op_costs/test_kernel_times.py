"""`op_costs="measured"`: the shape of its times, and their distance from published kernels."""

import csv
import runpy
import tomllib
from pathlib import Path

import numpy as np
import pytest

import simulators as sim
from simulators import dist, nn
from simulators.hardware import GPUS
from simulators.nn import functional as F
from simulators.op_costs import figures
from simulators.op_costs.launches import DEPTH

ROOT = Path(__file__).parents[2]
LAUNCH = figures.launch_seconds()


def measured(program, gpu="h100", ranks=1, **options):
    options = {"device": "meta", "op_costs": "measured"} | options
    return sim.run(program, ranks, topology=sim.Topology.switch(ranks, gpu=gpu), **options)


def kernel_time(op, *shapes, gpu="h100", dtype=sim.bfloat16, **options):
    """Python is ahead after a long compute, so the op's time has no launch in it."""

    def program(rank):
        operands = [sim.empty(shape, dtype=dtype) for shape in shapes]
        sim.compute("1 s")
        op(*operands)
        return sim.now() - 1

    return measured(program, gpu, **options).results[0]


def product(m, n, k, **options):
    return kernel_time(F.linear, (m, k), (n, k), **options)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("dtype", [sim.bfloat16, sim.float32, sim.float64])
@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (sim.matmul, [(4096, 4096)] * 2),
        (sim.matmul, [(1, 8192), (8192, 8192)]),
        (causal, [(4, 16, 2048, 128)] * 3),
        (F.conv2d, [(64, 256, 32, 32), (256, 256, 3, 3)]),
        (sim.add, [(10**8,)] * 2),
        (lambda x: x.softmax(-1), [(10**4, 10**4)]),
    ],
)
def test_no_kernel_beats_the_roofline(gpu, dtype, op, shapes):
    roofline = kernel_time(op, *shapes, gpu=gpu, dtype=dtype, op_costs="roofline")
    assert roofline < kernel_time(op, *shapes, gpu=gpu, dtype=dtype) < 40 * roofline


def test_a_gpu_of_unlimited_speed_takes_only_a_kernels_latency():
    gpu = sim.GPU(flops=np.inf, memory_bandwidth="unlimited")
    latency = figures.figures_for(gpu).products.latency
    assert product(4096, 4096, 4096, gpu=gpu) == pytest.approx(latency)


def test_one_more_row_costs_a_whole_wave():
    full = 108 * 128  # an A100 has 108 multiprocessors
    below, at, above = (product(m, 256, 512, gpu="a100") for m in (full - 100, full, full + 1))
    assert at == pytest.approx(below, rel=0.01)
    assert above > 1.1 * at


def test_a_long_product_is_throttled():
    short, long = (product(8192, 8192, k) / k for k in (2048, 65536))
    assert long > 1.05 * short


def test_a_causal_mask_saves_less_on_short_sequences():
    def saving(length):
        shapes = [(2**16 // length, 32, length, 64)] * 3
        return kernel_time(F.scaled_dot_product_attention, *shapes) / kernel_time(causal, *shapes)

    assert 1 < saving(256) < 1.4 < 1.9 < saving(16384) < 2


@pytest.mark.parametrize(("gpu", "least", "most"), [("a100", 6, 8), ("h100", 5, 8), ("v100", 1, 1)])
def test_tf32_is_faster_only_where_it_is_allowed_and_there(gpu, least, most):
    def with_tf32(a, b):
        sim.set_float32_matmul_precision("high")
        return a @ b

    plain, fast = (
        kernel_time(op, *[(4096, 4096)] * 2, gpu=gpu, dtype=sim.float32)
        for op in (sim.matmul, with_tf32)
    )
    assert least <= plain / fast <= most


def test_each_rank_has_its_own_precision():
    def program(rank):
        if rank == 0:
            sim.set_float32_matmul_precision("medium")
        dist.barrier()
        sim.empty(4096, 4096) @ sim.empty(4096, 4096)
        return sim.now()

    fast, plain = measured(program, ranks=2).results
    assert plain > 4 * fast
    with pytest.raises(ValueError, match="'highest'"):
        sim.set_float32_matmul_precision("hihgest")


def small_ops(count):
    x = sim.empty(8)
    for _ in range(count):
        x.neg()


def test_small_ops_are_as_slow_as_their_launches():
    assert measured(lambda rank: small_ops(100)).time == pytest.approx(100 * LAUNCH, rel=0.01)


@pytest.mark.parametrize(
    ("wait", "is_hidden"),
    [(lambda x: None, True), (lambda x: x.item(), False), (sim.cuda.synchronize, False)],
)
def test_launches_hide_behind_a_long_kernel_until_python_waits(wait, is_hidden):
    def program(rank):
        x = sim.zeros(())
        sim.compute("1 s")
        wait(x)
        small_ops(100)

    each = figures.figures_for(GPUS["h100"]).products.latency if is_hidden else LAUNCH
    assert measured(program, device="cpu").time - 1 == pytest.approx(100 * each, rel=0.1)


def test_python_is_ahead_by_no_more_than_the_queue():
    def program(rank):
        sim.compute("1 s")
        small_ops(3 * DEPTH)

    assert measured(program).time - 1 == pytest.approx(2 * DEPTH * LAUNCH, rel=0.01)


def train(rank):
    model = sim.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)))
    optimizer = sim.optim.AdamW(model.parameters())
    for _ in range(2):
        model(sim.ones(32, 64)).sum().backward()
        optimizer.step()


def test_the_time_is_the_same_with_values_and_in_other_processes():
    runs = [
        measured(train, ranks=2, **options)
        for options in ({}, {"device": "cpu"}, {"device": "cpu", "backend": "tcp"})
    ]
    assert runs[0].time == runs[1].time == runs[2].time


@pytest.mark.parametrize("op_costs", ["roofline", "measured"])
def test_a_run_says_how_it_was_timed_even_from_a_file(op_costs, tmp_path):
    measured(train, op_costs=op_costs).save(tmp_path / "run")
    run = sim.load_run(tmp_path / "run")
    assert (run.op_costs, run.notes) == (op_costs, [])
    assert f"Op costs: {op_costs}" in run.summary()


@pytest.mark.parametrize(("gpu", "lender"), [("t4", "l40s"), (sim.GPU(flops=1e12), "a100")])
def test_a_card_with_no_timings_says_what_is_assumed(gpu, lender):
    [note] = measured(train, gpu).notes
    assert f"as they do on '{lender}'" in note


def test_a_misspelt_model_is_refused():
    with pytest.raises(ValueError, match="'measured'"):
        sim.run(train, 1, op_costs="mesured")


def test_a_call_has_the_overhead_of_a_process_for_each_gpu():
    def barrier(name, op_costs):
        topology = sim.Topology.preset(name)
        return sim.run(lambda rank: dist.barrier(), 8, topology=topology, op_costs=op_costs).time

    assert barrier("dgx-a100", "measured") < 15e-6 < 34e-6 < barrier("dgx-a100", "roofline")
    assert barrier("dgx-h100", "measured") == barrier("dgx-h100", "roofline")


# Against published timings.


def sample(folder, name, count=200):
    with (folder / "kernels" / f"{name}.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return rows[:: len(rows) // count]


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["a100", "h100", "h200", "b200"])
def test_a_linear_layer_takes_about_the_published_time(shared_data, gpu):
    errors = [
        product(*(int(row[size]) for size in "mnk"), gpu=gpu) / float(row["seconds"]) - 1
        for row in sample(shared_data, f"gemm_aic_{gpu}_sxm")
    ]
    assert np.median(np.abs(errors)) < 0.1


def test_attention_with_its_backward_takes_about_the_published_time(shared_data):
    def program(rank, shape, is_causal):
        q = sim.empty(shape, dtype=sim.float16, requires_grad=True)
        k = sim.empty_like(q)
        F.scaled_dot_product_attention(q, k, k, is_causal=is_causal).backward(k)

    errors = []
    for row in sample(shared_data, "attention_fwd_bwd_flash", 60):
        if row["kernel"] == "flash2":
            shape = [int(row[size]) for size in ("batch", "heads", "length", "head_size")]
            run = measured(program, row["gpu"][:4], args=(shape, row["causal"] == "1"))
            errors.append(abs(run.time / float(row["seconds"]) - 1))
    assert len(errors) > 20
    assert np.median(errors) < 0.1


@pytest.mark.slow
def test_the_figures_and_the_published_errors_are_those_of_the_fit(shared_data):
    tool = runpy.run_path(str(ROOT / "tools" / "fit_kernels.py"))
    fitter = tool["Fitter"](shared_data / "kernels")
    fitted = tool["fit_all"](fitter)
    stored = tomllib.loads(Path(figures.__file__).with_suffix(".toml").read_text("utf-8"))
    for card in GPUS:
        assert stored[card]["products"] == pytest.approx(fitted[card]["products"], rel=0.05)
        assert stored[card]["attention"]["forward"] == pytest.approx(
            fitted[card]["attention"]["forward"], rel=0.05
        )
    page = (ROOT / "docs" / "accuracy.md").read_text(encoding="utf-8")
    head, _, *rows = (
        [cell.strip(" `") for cell in line.split("|")[1:-1]]
        for line in page.split("## Kernels")[1].split("\n\n")[2].splitlines()
    )
    published = {
        (row[0], card): float(cell.rstrip("%"))
        for row in rows
        for card, cell in zip(head[1:], row[1:], strict=True)
        if cell
    }
    medians = {title: 100 * np.median(errors) for title, errors in fitter.errors.items()}
    assert published == pytest.approx(medians, abs=1)


@pytest.mark.parametrize(("gigabytes", "fits"), [(40, True), (84, False)])
def test_a_summary_adds_the_memory_that_no_tensor_holds(gigabytes, fits):
    def program(rank):
        sim.empty(gigabytes * 10**9, dtype=sim.uint8)

    ideal, real = (
        sim.run(program, 1, device="meta", op_costs=model).summary()
        for model in ("roofline", "measured")
    )
    assert "CUDA's context" in real
    assert "CUDA's context" not in ideal
    assert ("would not fit" not in real) == fits
