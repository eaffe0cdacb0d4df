"""Simulated time as a PyTorch program reads it, against closed forms and the lab's own tensors."""

import time
import timeit
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import simulators as sim
from lab.examples import models
from simulators.op_costs.figures import job_figures, launch_seconds
from simulators.tensors.memory import CATEGORIES

pytestmark = pytest.mark.pytorch

GPU = sim.GPU(flops=1e9, memory_bandwidth="1000 GB/s")
PAIR = sim.Topology.switch(2, "1 MB/s", latency=0, gpu=GPU)
PRODUCT = 2 * 100**3 / 1e9  # the seconds of one product of 100 × 100 matrices
ALL_REDUCE = 4000 / 1e6  # and those of an all-reduce of 1,000 floats


by_roofline = partial(sim.pytorch.run, op_costs="roofline")


def timed(program, ranks=1, **options):
    def on_rank(rank):
        dist.init_process_group("nccl")
        torch.cuda.set_device(rank)
        return program(torch.ones(100, 100, device="cuda"), torch.ones(1000, device="cuda"))

    return by_roofline(on_rank, ranks, topology=PAIR, **options)


def near(seconds):
    return pytest.approx(seconds, rel=0.01, abs=1e-5)


@pytest.mark.parametrize("clock", ["time", "perf_counter", "monotonic"])
@pytest.mark.parametrize(
    ("wait", "expected"),
    [
        (lambda y: None, 0),
        (lambda y: torch.cuda.synchronize(), PRODUCT),
        (lambda y: y[0, 0].item(), PRODUCT),
        (lambda y: y.cpu(), PRODUCT),
        (lambda y: y.tolist(), PRODUCT),
        (lambda y: y.to("cpu", non_blocking=True), 0),
        (lambda y: time.sleep(5), 5),
    ],
)
def test_python_runs_ahead_of_the_gpu_until_it_waits(clock, wait, expected):
    def program(x, _):
        start = getattr(time, clock)()
        wait(x @ x)
        return getattr(time, clock)() - start

    [seconds] = timed(program).results
    assert seconds == near(expected)
    assert seconds > 0


def test_python_runs_ahead_by_no_more_than_the_queue_of_launches():
    [seconds] = timed(lambda x, _: timeit.timeit(lambda: x @ x, number=1124)).results
    assert seconds == near(100 * PRODUCT)


def test_ops_block_python_in_a_program_with_no_cuda():
    def program(rank):
        x = torch.ones(100, 100)
        return timeit.timeit(lambda: x @ x, number=3)

    assert by_roofline(program, 1, topology=PAIR).results == [near(3 * PRODUCT)]


def test_a_loop_that_watches_the_clock_or_an_event_ends():
    def program(x, _):
        x @ x
        (event := torch.cuda.Event()).record()
        while not event.query():
            pass
        start = time.time()
        while time.time() < start + 0.1:
            pass

    assert timed(program).time == near(PRODUCT + 0.1)


def test_events_time_the_gpu_and_must_be_waited_for():
    def program(x, _):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        x @ x
        start.record()
        x @ x
        end.record()
        with pytest.raises(RuntimeError, match="must be completed"):
            start.elapsed_time(end)
        end.synchronize()
        return start.elapsed_time(end) / 1000

    assert timed(program).results == [near(PRODUCT)]


def test_nccl_holds_up_the_stream_and_gloo_holds_up_python():
    def program(_, v):
        gloo, readings = dist.new_group(backend="gloo"), [time.time()]
        for wait in (lambda: dist.all_reduce(v), torch.cuda.synchronize):
            wait()
            readings.append(time.time())
        dist.all_reduce(v, group=gloo)
        return [readings[1] - readings[0], readings[2] - readings[0], time.time() - readings[2]]

    assert timed(program, 2).results[0] == [near(0), near(ALL_REDUCE), near(ALL_REDUCE)]


def test_an_async_call_overlaps_with_compute():
    def program(x, v):
        work = dist.all_reduce(v, async_op=True)
        x @ x
        work.wait()
        return v[0].item()

    run = timed(program, 2)
    assert (run.results, run.time) == ([2, 2], near(ALL_REDUCE))


def test_a_side_stream_overlaps_and_its_later_ops_get_the_result():
    def program(x, v):
        side, other = torch.cuda.Stream(), dist.new_group()
        with torch.cuda.stream(side):
            dist.all_reduce(v)
            w = v.div_(4).double() + 1
        x @ x
        dist.all_reduce(x[0, :0], group=other)  # which must not wait for the side stream
        (end := torch.cuda.Event()).record()
        end.synchronize()
        before = time.perf_counter() - 1
        torch.cuda.current_stream().wait_stream(side)
        return before, w[0].item()

    run = timed(program, 2)
    assert (run.results[0], run.time) == ((near(PRODUCT), 1.5), near(ALL_REDUCE))


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_result_that_is_read_too_early_gets_a_warning(on_side_stream):
    def program(_, v):
        with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
            dist.all_reduce(v, async_op=not on_side_stream)
        return v.sum().item()

    with pytest.warns(sim.warnings.ReadInFlight, match="all_reduce at test_time.py"):
        timed(program, 2)


def test_a_copy_to_the_gpu_goes_over_pcie():
    run = by_roofline(lambda rank: torch.empty(8 * 10**6).cuda().shape, 1)
    assert run.time == near(32e6 / 32e9)


def test_named_ranges_become_spans():
    def program(x, _):
        with torch.profiler.record_function("outer"):
            x @ x
            with torch.cuda.nvtx.range("inner"):
                x @ x

    spans = [row for row in timed(program).spans if row["kind"] == "span"]
    found = {row["name"]: (row["depth"], row["end"] - row["start"]) for row in spans}
    assert found == {"outer": (0, near(2 * PRODUCT)), "inner": (1, near(PRODUCT))}


def test_an_op_with_no_rule_is_listed_and_one_of_the_users_is_charged_by_its_parts():
    def program(x, _):
        @torch.library.custom_op("mine::square", mutates_args=())
        def square(x: torch.Tensor) -> torch.Tensor:
            return x @ x

        torch.fft.rfft(square(x))
        with torch.inference_mode():
            F.linear(x, x)

    run = timed(program)
    assert [note.split()[2] for note in run.notes] == ["aten::_fft_r2c"]
    assert run.time == near(2 * PRODUCT)


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


@pytest.mark.parametrize(
    ("op", "shapes", "flops"),
    [
        (torch.matmul, [(3, 40, 50), (50, 60)], 2 * 3 * 40 * 50 * 60),
        (torch.bmm, [(3, 40, 50), (3, 50, 60)], 2 * 3 * 40 * 50 * 60),
        (torch.addmm, [(60,), (40, 50), (50, 60)], 2 * 40 * 50 * 60),
        (torch.mv, [(40, 50), (50,)], 2 * 40 * 50),
        (lambda a, b, c: torch.mm(a, b, out=c), [(40, 50), (50, 60), (40, 60)], 2 * 40 * 50 * 60),
        (F.conv2d, [(2, 3, 10, 10), (8, 3, 3, 3)], 2 * (2 * 8 * 8 * 8) * 27),
        (F.scaled_dot_product_attention, [(1, 2, 32, 8)] * 3, 2 * 2 * 2 * 32 * 32 * 8),
        (lambda x: nn.LSTM(50, 60)(x), [(7, 3, 50)], 2 * 7 * 3 * 4 * 60 * (50 + 60)),
        (
            lambda a, b: F.grouped_mm(a, b, offs=offsets(16, 48)),
            [(48, 32), (2, 32, 64)],
            2 * 48 * 32 * 64,
        ),
    ],
)
def test_an_op_is_charged_for_its_arithmetic(op, shapes, flops):
    run = by_roofline(lambda rank: op(*map(torch.ones, shapes)) is None, 1, topology=PAIR)
    assert (run.time, run.notes) == (pytest.approx(flops / GPU.flops, rel=0.01), [])


def test_by_default_a_launch_takes_pythons_time_and_small_ops_wait_for_it():
    def program(rank):
        x = torch.ones(8, device="cuda")
        return timeit.timeit(x.neg, number=200)

    run = sim.pytorch.run(program, 1)
    assert [run.results[0], run.time] == pytest.approx([200 * launch_seconds()] * 2, rel=0.02)


def test_a_side_streams_op_is_launched_when_it_is_queued_and_is_long_done_later():
    def program(rank):
        dist.init_process_group("nccl")
        v = torch.ones(8, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.all_reduce(v)
            v.mul_(3)
        time.sleep(1)
        return v.sum().item()

    run = sim.pytorch.run(program, 2)
    assert (run.results, run.warnings) == ([48, 48], [])


def test_float32_products_heed_pytorchs_flag_for_tf32():
    def program(rank, precision):
        torch.set_float32_matmul_precision(precision)
        x = torch.empty(4096, 4096, device="cuda")
        x @ x

    plain, tf32 = (
        sim.pytorch.run(program, 1, args=(precision,), device="meta").time
        for precision in ("highest", "high")
    )
    assert 2 * 4096**3 / plain == pytest.approx(19.5e12, rel=0.15)
    assert plain > 6 * tf32


# Whole models.

SIZES = {"vocabulary": 8192, "context": 256, "layers": 4, "heads": 8, "width": 512}


def with_torch(rank, wrap, sizes, batch):
    peers = import_module("torch_models")
    dist.init_process_group("nccl")
    torch.cuda.set_device(rank % 8)
    torch.set_default_device("cuda")
    model = wrap(peers.GPT(**sizes))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        text = torch.randint(sizes["vocabulary"], (batch, sizes["context"]))
        loss = F.cross_entropy(model(text).flatten(0, 1), text.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def with_the_labs(rank, wrap, sizes, batch):
    model = wrap(models.GPT(models.GPTConfig(**sizes)))
    optimizer = sim.optim.AdamW(model.parameters())
    for _ in range(3):
        text = sim.randint(sizes["vocabulary"], (batch, sizes["context"]))
        models.GPT.loss(model(text), text).backward()
        optimizer.step()
        optimizer.zero_grad()


def sharded(model):
    policy = MixedPrecisionPolicy(torch.bfloat16)
    for part in (*model.blocks, model):
        fully_shard(part, mp_policy=policy)
    return model


def labs_sharded(model):
    precision = sim.parallel.MixedPrecision(sim.bfloat16)
    return sim.parallel.FullyShardedDataParallel(model, mixed_precision=precision)


@pytest.fixture
def _peers(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks" / "peers")


@pytest.mark.usefixtures("_peers")
@pytest.mark.parametrize(
    ("theirs", "ours", "ranks", "sizes", "batch"),
    [
        (lambda model: model, lambda model: model, 1, {"vocabulary": 256, "context": 64}, 16),
        (lambda model: model, lambda model: model, 1, SIZES, 32),
        (nn.parallel.DistributedDataParallel, sim.parallel.DistributedDataParallel, 4, SIZES, 32),
        (sharded, labs_sharded, 4, SIZES | {"width": 2048}, 32),
    ],
)
@pytest.mark.parametrize("op_costs", ["roofline", "measured"])
def test_a_model_takes_the_time_that_it_takes_with_the_labs_tensors(
    theirs, ours, ranks, sizes, batch, op_costs
):
    options = {"device": "meta", "op_costs": op_costs}
    real = sim.pytorch.run(with_torch, ranks, args=(theirs, sizes, batch), **options)
    own = sim.run(with_the_labs, ranks, args=(ours, sizes, batch), **options)
    for figure in ("time", "compute", "mfu"):
        assert getattr(real.step, figure) == pytest.approx(getattr(own.step, figure), rel=0.1)
    assert real.step.peak_memory == pytest.approx(own.step.peak_memory, rel=0.25)
    if ranks > 1:
        assert real.step.hidden > real.step.exposed / 2
    assert "recomputation" not in {row["name"] for row in real.spans}
    assert {row["phase"] for row in real.spans} == {None, "forward", "backward", "optimizer"}


@pytest.mark.usefixtures("_peers")
@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, sharded])
def test_shapes_alone_give_the_same_times_traffic_and_memory(wrap):
    args = wrap, {"vocabulary": 256, "context": 64, "layers": 2}, 4
    real, shapes, again = (
        sim.pytorch.run(with_torch, 2, args=args, device=device)
        for device in ("cpu", "meta", "meta")
    )
    assert shapes.pairs == real.pairs
    # In half precision, the CPU keeps a layer norm's statistics narrower than a GPU does.
    assert [shapes.time, *shapes.peak_memory] == pytest.approx([real.time, *real.peak_memory], 1e-3)
    assert shapes.results == again.results != real.results
    assert "mean nothing" in shapes.summary()


def test_memory_is_told_apart_by_what_it_is_for():
    def program(rank):
        model = nn.Sequential(nn.Linear(100, 100, bias=False), nn.Tanh()).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(7, 100, device="cuda")).sum().backward()
        optimizer.step()
        kept, data = model(torch.ones(7, 100, device="cuda")), torch.ones(3, device="cuda")
        return torch.cuda.memory_summary(), kept.shape, data.shape

    assert sim.pytorch.run(program, 1).results[0][0].splitlines()[:5] == [
        "parameters: 40 kB",
        "gradients: 40 kB",
        "optimizer: 80 kB",
        "activations: 2.8 kB",
        "buffers: 2.812 kB",
    ]


def test_attention_with_dropout_is_one_kernel_that_stores_no_scores():
    def program(rank, dropout):
        q = torch.ones(1, 2, 1024, 16, device="cuda", requires_grad=True)
        F.scaled_dot_product_attention(q, q, q, None, dropout, True).sum().backward()

    plain, dropped = (sim.pytorch.run(program, 1, args=(p,)) for p in (0.0, 0.1))
    assert dropped.time == pytest.approx(plain.time, rel=0.1)
    assert dropped.peak_memory[0] < 2 * 1024**2 * 4 / 4


@pytest.mark.usefixtures("_peers")
def test_fsdps_gathered_weights_and_whole_gradients_are_not_taken_for_activations():
    sizes = {"vocabulary": 8, "context": 2, "layers": 3, "width": 2048}
    run = sim.pytorch.run(with_torch, 4, args=(sharded, sizes, 1), device="meta")
    most = dict(zip(CATEGORIES, run.record.memory[0].held.max(axis=0), strict=True))
    assert most["activations"] < most["gradients"] / 10


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_recomputes_for_as_long_as_its_forward_took(is_reentrant):
    def program(x, _):
        def block(x):
            return F.rms_norm(x @ x @ x, [100])

        checkpoint(block, x.requires_grad_(), use_reentrant=is_reentrant).sum().backward()

    again = [row for row in timed(program).spans if row["name"] == "recomputation"]
    assert sum(row["end"] - row["start"] for row in again) == pytest.approx(2 * PRODUCT, 0.02)


def test_a_collective_on_another_stream_slows_the_kernels_beside_it():
    def program(rank, elements):
        dist.init_process_group("nccl")
        torch.cuda.set_device(rank)
        a = torch.empty(8192, 8192, dtype=torch.bfloat16, device="cuda")
        with torch.cuda.stream(side := torch.cuda.Stream()):
            dist.all_reduce(torch.empty(elements, device="cuda"))
        for _ in range(10):
            a @ a
        torch.cuda.current_stream().wait_stream(side)
        a @ a

    pair = sim.Topology.preset("dgx-h100").resized(1, 2)
    alone, beside = (
        sim.pytorch.run(program, 2, args=(elements,), topology=pair, device="meta").time
        for elements in (1, 2**28)
    )
    lost = job_figures().contention * sim.estimate("all_reduce", 2**30, pair)
    assert beside - alone == pytest.approx(lost, rel=0.05)
