"""What layers cost a rank, against closed forms and against what PyTorch counts and saves."""

from itertools import pairwise

import pytest

import simulators as sim
from simulators import nn
from simulators.nn import functional as F

ONE_FLOP_A_SECOND = sim.GPU(flops=1, memory_bandwidth="unlimited", memory="unlimited")


def on_a_rank(program):
    topology = sim.Topology.switch(1, gpu=ONE_FLOP_A_SECOND)
    return sim.run(lambda rank: program(), 1, topology=topology, device="meta")


def flops(function, *shapes):
    """Those of forward, and then of each input's gradient by itself."""

    def program():
        inputs = [sim.empty(shape, requires_grad=True) for shape in shapes]
        y, times = function(*inputs), [0, sim.now()]
        for x in inputs:
            sim.autograd.grad(y, x, sim.empty_like(y), retain_graph=True)
            times.append(sim.now())
        return [after - before for before, after in pairwise(times)]

    return on_a_rank(program).results[0]


def test_each_product_of_a_linear_layer_is_charged_by_itself():
    assert flops(F.linear, (2, 3, 5), (7, 5)) == [2 * 6 * 5 * 7] * 3


def test_and_so_is_each_of_a_convolution():
    def convolve(x, weight):
        return F.conv2d(x, weight, stride=2, padding=1, groups=2)

    outputs, inputs_to_each = 5 * 6 * 4 * 4, 2 * 3 * 3
    assert flops(convolve, (5, 4, 8, 8), (6, 2, 3, 3)) == [2 * outputs * inputs_to_each] * 3


@pytest.mark.parametrize(("queries", "keys"), [(6, 6), (4, 7), (7, 4)])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_is_charged_for_the_pairs_that_it_sees(queries, keys, causal):
    def attend(*qkv):
        return F.scaled_dot_product_attention(*qkv, is_causal=causal)

    pairs = sum(not causal or key <= query for key in range(keys) for query in range(queries))
    product = 3 * 2 * pairs * 8
    forward, backward, *_ = flops(attend, (3, queries, 8), (3, keys, 8), (3, keys, 8))
    assert (forward, backward) == (2 * product, 5 * product)


def test_an_embedding_reads_only_its_rows():
    def program(rank):
        F.embedding(sim.empty(10, dtype=sim.int64), sim.empty(10**6, 64))

    gpu = sim.GPU(flops=1, memory_bandwidth=1, memory="unlimited")
    run = sim.run(program, 1, topology=sim.Topology.switch(1, gpu=gpu), device="meta")
    assert run.time == 10 * 8 + 2 * 10 * 64 * 4


@pytest.mark.parametrize(
    "words",
    [
        "T.nn.Linear(64, 96)",
        "T.nn.Linear(64, 96).requires_grad_(False)",
        "T.nn.Conv2d(8, 4, 3)",
        "T.nn.LayerNorm(64)",
        "T.nn.BatchNorm2d(8)",
        "T.nn.GELU()",
        "T.nn.SiLU()",
        "T.nn.ReLU()",
        *[f"T.nn.{name}()" for name in ("ELU", "Mish", "Softplus", "Hardtanh", "Hardswish")],
        "lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True)",
        "lambda x: F.cross_entropy(x.flatten(0, 2), T.zeros(1024, dtype=T.int64))",
    ],
)
def test_backward_keeps_about_as_much_as_pytorchs(words):
    torch = pytest.importorskip("torch")

    def prepared(T):
        layer = eval(words, {"T": T, "F": T.nn.functional})
        return layer, T.ones(4, 8, 32, 64, requires_grad=True)

    def program():
        layer, x = prepared(sim)
        before = sim.cuda.memory_allocated()
        loss = layer(x + 1).sum()
        return sim.cuda.memory_allocated() - before - loss.nbytes

    def count(saved):
        if not isinstance(saved if saved._base is None else saved._base, torch.nn.Parameter):
            kept[saved.data_ptr()] = saved.untyped_storage().nbytes()
        return saved

    kept, (layer, x) = {}, prepared(torch)
    with torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
        layer(x + 1)
    assert on_a_rank(program).results[0] == pytest.approx(sum(kept.values()), rel=0.01)


def test_memory_falls_in_its_categories_and_del_frees_it():
    def program():
        model = nn.Sequential(nn.Linear(10, 20), nn.BatchNorm1d(20)).double()
        model(sim.ones(5, 10, dtype=sim.float64)).sum().backward()
        with sim.no_grad():
            output = model(sim.ones(3, 10, dtype=sim.float64))
        sim.compute(1)
        full = sim.now()
        del model, output
        return full, sim.cuda.memory_allocated()

    run = on_a_rank(program)
    full, left = run.results[0]
    held = [row for row in run.memory if row["time"] < full][-1]
    assert held["parameters"] == held["gradients"] == 8 * (10 * 20 + 3 * 20)
    assert (held["buffers"], held["activations"], left) == (8 * (2 * 20 + 1), 8 * 3 * 20, 0)
