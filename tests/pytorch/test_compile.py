"""The time of `torch.compile`, against closed forms, the uncompiled program and `sim.fuse`."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import simulators as sim
from simulators.op_costs.figures import figures_for, launch_seconds

pytestmark = pytest.mark.pytorch

GPU = sim.GPU(flops=1e15, memory_bandwidth="1 GB/s")
PAIR = sim.Topology.switch(2, "1000 GB/s", latency=0, gpu=GPU)
SIDE = 1000
PASS = 4 * SIDE**2 / (1e9 * figures_for(GPU).streaming)  # the seconds to read or write one tensor


def seconds_of(work):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    result = work()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / 1e3, result


def passes(function, ranks=1):
    """Return how many tensors a function of two moves in forward, and how many in backward."""

    def program(rank):
        dist.init_process_group("nccl")
        torch.cuda.set_device(rank)
        a, b, seed = (torch.ones(SIDE, SIDE, device="cuda", requires_grad=i < 2) for i in range(3))
        forward, y = seconds_of(lambda: function()(a, b))
        backward, _ = seconds_of(lambda: torch.autograd.grad(y, (a, b), seed))
        return forward / PASS, backward / PASS

    return tuple(round(x, 1) for x in sim.pytorch.run(program, ranks, topology=PAIR).results[0])


def swiglu(gate, up):
    return F.silu(gate) * up


class SwiGLU(nn.Module):
    def forward(self, gate, up):
        return swiglu(gate, up)


def compiled_in_place():
    (module := SwiGLU()).compile()
    return module


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.compile(swiglu),
        lambda: torch.compile(fullgraph=True)(swiglu),
        lambda: torch.compile(SwiGLU()),
        lambda: copy.deepcopy(torch.compile(SwiGLU())),
        lambda: torch.compile(lambda a, b: torch.compile(SwiGLU())(a, b * 1) * 1),
        compiled_in_place,
    ],
)
def test_a_chain_moves_only_what_enters_and_leaves_it(make):
    assert passes(make) == (3, 5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: swiglu,
        lambda: torch.compile(swiglu, backend="eager"),
        lambda: torch.compile(swiglu, disable=True),
    ],
)
def test_without_the_compiler_each_op_moves_its_own_tensors(make):
    assert passes(make) == (5, 9)


def test_ops_around_a_compiled_function_are_not_fused_with_it():
    def outer(a, b):
        return torch.compile(swiglu)(a * 2, b) * 2

    assert passes(lambda: outer) == (2 + 3 + 2, 2 + 5 + 2)


def test_a_product_is_a_kernel_of_its_own_between_two_chains():
    def chained(a, b):
        return ((a * 2 * 2) @ b) * 2 * 2

    def single(a, b):
        return ((a * 4) @ b) * 4

    assert passes(lambda: torch.compile(chained)) == passes(lambda: single)


def test_a_result_that_a_later_kernel_reads_is_written_once():
    def residual(a, b):
        x = a + b
        return x + (x * 2).cumsum(0)

    assert passes(lambda: torch.compile(residual))[0] == 4 + 2 + 3


def test_a_collective_ends_a_chain():
    def reduced(a, b):
        x = a + b + 1
        dist.all_reduce(x.detach())
        return x * 2 * 2

    assert passes(lambda: torch.compile(reduced), ranks=2) == (3 + 2, 2)


def test_a_chain_with_a_softmax_takes_the_time_of_sim_fuse():
    def chain(a, b):
        return (a * b + 1).tanh().softmax(-1)

    def program(rank, library, fuse, device):
        a, b = (library.ones(SIDE, SIDE, **device) for _ in range(2))
        fuse(chain)(a, b)

    options = {"topology": PAIR, "op_costs": "measured"}
    real = sim.pytorch.run(lambda r: program(r, torch, torch.compile, {}), 1, **options)
    own = sim.run(lambda r: program(r, sim, sim.fuse, {}), 1, **options)
    assert real.time == pytest.approx(own.time, rel=0.01)


def test_a_chain_is_launched_once():
    def program(rank):
        x = torch.ones(1, device="cuda")
        torch.cuda.synchronize()
        return seconds_of(lambda: torch.compile(lambda: sum([x] * 100))())[0]

    [seconds] = sim.pytorch.run(program, 1, topology=PAIR).results
    assert seconds == pytest.approx(launch_seconds() + figures_for(GPU).products.latency, rel=0.05)


class Block(nn.Module):
    def __init__(self, checkpoints):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(32, 32)
        self.checkpoints = checkpoints

    def branch(self, x):
        y = F.dropout(swiglu(*self.up(self.norm(x)).chunk(2, -1)), 0.1)
        return self.down(F.rms_norm(y, [32]))

    def forward(self, x):
        if self.checkpoints:
            return x + checkpoint(self.branch, x, use_reentrant=False)
        return x + self.branch(x)


def train(rank, compiles, wrap, checkpoints):
    dist.init_process_group("nccl")
    torch.cuda.set_device(rank)
    model = wrap(nn.Sequential(Block(checkpoints), Block(checkpoints)).cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    model, losses = torch.compile(model, disable=not compiles), []
    for _ in range(3):
        loss = model(torch.randn(50, 32, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("wrap", "checkpoints"), [(nn.parallel.DistributedDataParallel, False), (fully_shard, True)]
)
def test_training_is_faster_with_the_same_values_and_memory(wrap, checkpoints):
    plain, fused = (sim.pytorch.run(train, 3, args=(c, wrap, checkpoints)) for c in (False, True))
    assert (fused.results, fused.peak_memory) == (plain.results, plain.peak_memory)
    assert fused.time < 0.95 * plain.time
    assert {row["phase"] for row in fused.spans} == {row["phase"] for row in plain.spans}
    assert any("Memory is that of the uncompiled model" in note for note in fused.notes)


def test_the_roofline_fuses_nothing():
    plain, compiled = (
        sim.pytorch.run(train, 1, args=(c, lambda model: model, False), op_costs="roofline")
        for c in (False, True)
    )
    assert compiled.time == plain.time
    assert any("would fuse ops" in note for note in compiled.notes)
