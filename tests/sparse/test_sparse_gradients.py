"""Sparse gradients through autograd, the optimizers, `all_reduce` and data parallelism."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import oracle
import pytest
from oracle import normal

import simulators as sim
from simulators import dist, errors, faults, nn, optim, parallel
from simulators.nn import functional as F
from simulators.parallel import DistributedDataParallel, comm_hooks
from simulators.warnings import ReadInFlight, RefusedByPyTorch

SCRIPT = Path(__file__).with_name("sparse_training.py")
BATCHES = [[[1, 4], [4, 0]], [], [5], [2, 1, 1]]


@pytest.mark.parametrize(
    "options",
    [{}, {"maximize": True}, {"momentum": 0.9, "dampening": 0.2}, {"momentum": 0.5, "nesterov": 1}],
)
def test_sgd_steps_an_embedding_as_pytorchs_does(options, device):
    def train(T, **place):
        table = T.tensor(normal(6, 3), requires_grad=True, **place)
        optimizer = T.optim.SGD([table], lr=0.1, **options)
        for step, batch in enumerate(BATCHES):
            optimizer.zero_grad(set_to_none=step % 2)
            for _ in range(2):
                ids = T.tensor(batch, dtype=T.int64, **place)
                T.nn.functional.embedding(ids, table, 0, sparse=True).sin().sum().backward()
            optimizer.step()
            yield table.grad.coalesce().indices(), table.grad.to_dense(), table.detach().clone()

    torch = pytest.importorskip("torch")
    for ours, theirs in zip(train(sim, device=device), train(torch), strict=True):
        for x, y in zip(ours, theirs, strict=True):
            oracle.assert_same(x, y)


@pytest.mark.parametrize("first", [True, False])
def test_a_dense_gradient_makes_the_sum_dense(first):
    table = sim.ones(3, 2, requires_grad=True)
    losses = [F.embedding(sim.tensor([1, 1]), table, sparse=True).sum(), table.sum()]
    (losses[0] + losses[1]).backward(retain_graph=True)
    table.grad, both = None, table.grad
    for loss in losses if first else losses[::-1]:
        loss.backward()
    assert both.tolist() == table.grad.tolist() == [[1, 1], [3, 3], [1, 1]]


def test_the_gradient_keeps_neither_the_indices_nor_the_seed():
    table, ids, seed = nn.Embedding(3, 2, sparse=True), sim.tensor([2]), sim.ones(1, 2)
    table(ids).backward(seed)
    ids.zero_(), seed.zero_()
    assert table.weight.grad.to_dense().tolist() == [[0, 0], [0, 0], [1, 1]]


def test_a_step_costs_the_same_for_any_size_of_table():
    def program(rank, rows):
        table = nn.Embedding(rows, 16, sparse=True)
        optimizer, start = optim.SGD(table.parameters()), sim.now()
        table(sim.arange(8)).sum().backward()
        optimizer.step()
        return sim.now() - start, sim.cuda.max_memory_allocated() - table.weight.nbytes

    [small] = sim.run(program, 1, args=(10,)).results
    [large] = sim.run(program, 1, args=(10**8,), device="meta").results
    assert small == pytest.approx(large)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda weights: optim.SGD(weights, weight_decay=0.1).step(), "weight_decay=0"),
        (lambda weights: optim.AdamW(weights).step(), "AdamW takes no sparse gradient"),
        (lambda weights: nn.utils.clip_grad_norm_(weights, 1), "sparse"),
    ],
)
def test_what_pytorch_refuses_is_refused(step, words):
    table = nn.Embedding(3, 2, sparse=True)
    table(sim.tensor([1])).sum().backward()
    with pytest.raises(errors.NotSupported, match=words):
        step([table.weight])


@pytest.mark.parametrize(("factor", "moved"), [(1.0, -1), (1e38, 0)])
def test_a_scaler_unscales_and_sees_an_overflow(factor, moved):
    table = sim.zeros(2, 1, requires_grad=True)
    scaler, optimizer = sim.amp.GradScaler(), optim.SGD([table], lr=1)
    scaler.scale(F.embedding(sim.tensor([1]), table, sparse=True).sum() * factor).backward()
    scaler.step(optimizer)
    assert table.tolist() == [[0], [moved]]


def entries(rank):
    """Rank 0 has none, and the others have more and more, some with equal indices."""
    where = np.random.default_rng(rank).integers(11, size=(1, 2 * rank))
    return sim.sparse_coo_tensor(where, normal(2 * rank, 3), (11, 3))


def total(ranks):
    return sum(entries(rank).to_dense().numpy() for rank in ranks)


def summed(rank, how="blocking"):
    x = entries(rank)
    work = dist.all_reduce(x, async_op=how != "blocking")
    if how == "poll":
        while not work.is_completed():
            pass
    elif how == "future":
        assert work.get_future().wait()[0] is x
    elif how == "synchronize":
        sim.cuda.synchronize()
        x = x.coalesce()
    elif work:
        work.wait()
    return x


@pytest.mark.parametrize(
    ("ranks", "how"),
    [(1, "blocking"), (2, "wait"), (3, "poll"), (3, "future"), (5, "synchronize"), (8, "blocking")],
)
def test_all_reduce_gives_the_dense_sum(ranks, how, device):
    touched = sorted({i for rank in range(ranks) for i in entries(rank)._indices()[0].tolist()})
    for x in sim.run(summed, ranks, args=(how,), device=device).results:
        np.testing.assert_allclose(x.to_dense().numpy(), total(range(ranks)))
        assert how == "synchronize" or x.indices().tolist() == [touched]


def test_all_reduce_keeps_to_its_group():
    def program(rank):
        x, group = entries(rank), dist.new_group([1, 3, 4])
        if rank in (1, 3, 4):
            dist.all_reduce(x, group=group, algorithm="ring", name="table")
        return x.to_dense()

    for rank, x in enumerate(sim.run(program, 5).results):
        np.testing.assert_allclose(x, total([1, 3, 4] if rank in (1, 3, 4) else [rank]))


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_only_the_touched_rows_are_sent(ranks):
    def program(rank, rows):
        model = DistributedDataParallel(nn.Embedding(rows, 16, sparse=True), init_sync=False)
        model(sim.arange(6) + 6 * rank).sum().backward()

    real = sim.run(program, ranks, args=(50,))
    meta = sim.run(program, ranks, args=(10**8,), device="meta")
    each = 64 + 6 * (8 + 16 * 4)  # a description, and then an index and a row for each lookup
    assert real.traffic().sum() == meta.traffic().sum() == ranks * (ranks - 1) * each


@pytest.mark.parametrize(
    ("odd", "error", "words"),
    [
        (lambda x: x.to_dense(), errors.CollectiveMismatch, "ranks 0, 2 call sparse_all_reduce"),
        (lambda x: x.float(), errors.DTypeMismatch, "rank 1 has float32"),
        (lambda x: x.sum(1), errors.ShapeMismatch, r"rank 1 has shape \(11,\)"),
        (lambda x: x.to_dense().to_sparse(), errors.ShapeMismatch, "rank 1 .* sparse_dim 2"),
        (lambda x: x.to_dense().to_sparse_csr(), errors.InvalidBuffer, "COO"),
    ],
)
def test_ranks_that_disagree_are_told(odd, error, words):
    with pytest.raises(error, match=words):
        sim.run(lambda rank: dist.all_reduce(odd(entries(1)) if rank == 1 else entries(1)), 3)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: dist.all_reduce(x, dist.ReduceOp.AVG), errors.UnsupportedOp, "only be summed"),
        (lambda x: dist.broadcast(x, 0), errors.InvalidBuffer, "only all_reduce"),
        (lambda x: dist.all_reduce(x, async_op=True), errors.WorkError, "without waiting"),
        (
            lambda x: [dist.all_reduce(x, async_op=True), x.zero_()][0].wait(),
            errors.WorkError,
            "ch",
        ),
    ],
)
def test_a_wrong_call_is_named(call, error, words):
    with pytest.raises(error, match=words):
        sim.run(lambda rank: call(entries(1)), 2)


def test_a_read_in_flight_warns_and_gets_the_old_entries():
    def program(rank):
        work = dist.all_reduce(x := entries(rank), async_op=True)
        return x.to_dense(), work.wait()

    with pytest.warns(ReadInFlight):
        np.testing.assert_allclose(sim.run(program, 3).results[1][0], total([1]))


def test_faults_slow_it_or_end_it_with_their_errors():
    plain, slow = (sim.run(summed, 3, faults=f) for f in ([], [faults.SlowLink(0, 1, slowdown=9)]))
    assert slow.time > plain.time
    np.testing.assert_allclose(slow.results[0].to_dense(), total(range(3)))
    for nth in range(3):
        crash = faults.Crash(1, at=faults.OnCall("all_gather", nth=nth))
        with pytest.raises(errors.ChannelClosed):
            sim.run(summed, 3, args=("wait",), faults=[crash])
    with pytest.raises(errors.ChecksumMismatch):
        sim.run(summed, 3, faults=[faults.BitFlip(1, 2)])


def passed_round(rank, outside):
    everybodys = [None] * dist.get_world_size()
    dist.all_gather_object(everybodys, entries(rank))
    return summed(rank, "wait"), sum(everybodys[1:], everybodys[0]), outside.mul_(rank + 1)


@pytest.mark.parametrize(
    "backend", ["simulated", *[pytest.param(b, marks=pytest.mark.slow) for b in ("tcp", "dask")]]
)
def test_sparse_tensors_pass_into_between_and_out_of_ranks(backend):
    outside = entries(2)
    for rank, found in enumerate(
        sim.run(passed_round, 3, args=(outside,), backend=backend).results
    ):
        for x, wanted in zip(found, [total(range(3))] * 2 + [total([2]) * (rank + 1)], strict=True):
            np.testing.assert_allclose(x.to_dense(), wanted)
    np.testing.assert_allclose(outside.to_dense(), total([2]))


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        sim.manual_seed(0)
        self.users, self.mix = nn.Embedding(50, 4, sparse=True), nn.Linear(4, 4)
        self.items, self.score = nn.Embedding(9, 4, sparse=True), nn.Linear(4, 1)

    def forward(self, ids, with_items=True):
        x = self.mix(self.users(ids))
        return self.score(x * self.items(ids % 9) if with_items else x).square().sum()


def accumulated(rank, hook=None, **options):
    model, size = DistributedDataParallel(Recommender(), **options), dist.get_world_size()
    if hook:
        model.register_comm_hook(*hook)
    with model.no_sync():
        (size * model(sim.arange(7)[rank::size])).backward()
    (size * model(sim.arange(5, 11)[rank::size])).backward()
    assert model.module.users.weight.grad.indices().tolist() == [list(range(11))]
    return model


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(2, {}), (3, {"bucket_cap_mb": 0}), (5, {"gradient_as_bucket_view": True}), (8, {})],
)
def test_data_parallel_gradients_are_one_devices(ranks, options):
    parallel.check_gradients(lambda rank: accumulated(rank, **options), ranks)


def with_a_future(_, bucket):
    """A hook as it is written for PyTorch."""
    summed = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return summed.then(lambda done: done.value()[0].div_(dist.get_world_size()))


@pytest.mark.parametrize(
    "hook",
    [
        (None, with_a_future),
        (None, comm_hooks.fp16_compress_hook),
        (None, comm_hooks.int8_compress_hook),
        (comm_hooks.TopKState(fraction=1), comm_hooks.topk_compress_hook),
    ],
)
def test_the_hooks_take_sparse_buckets(hook):
    parallel.check_gradients(lambda rank: accumulated(rank, hook), 2, rtol=0.05)


@pytest.mark.parametrize("users", [[], [1]])
def test_an_unused_embedding_counts_as_no_entries_and_warns(users):
    def program(rank):
        model = DistributedDataParallel(Recommender(), find_unused_parameters=True)
        alone = Recommender()
        model(sim.tensor([3]), rank in users).backward()
        alone(sim.tensor([3])).backward()
        return model.module.items.weight.grad, alone.items.weight.grad.to_dense()

    with pytest.warns(RefusedByPyTorch, match="items.weight"):
        results = sim.run(program, 2).results
    for mean, own in results:
        assert sim.allclose(mean.to_dense(), own / 2) if users else mean is None


@pytest.mark.parametrize(
    ("declared", "words"), [(True, "has a dense gradient"), (False, "has a sparse gradient")]
)
def test_a_gradient_must_be_as_the_layer_declared(declared, words):
    def program(rank):
        model = DistributedDataParallel(nn.Embedding(3, 2, sparse=declared))
        model.module.sparse = not declared
        model(sim.tensor([1])).sum().backward()

    with pytest.raises(errors.InvalidOperation, match=words):
        sim.run(program, 2)


def test_a_sparse_buffer_loads_but_is_not_broadcast():
    def program(rank):
        model = nn.Linear(2, 2)
        model.register_buffer("graph", sim.eye(2).to_sparse())
        model.load_state_dict(model.state_dict() | {"graph": sim.ones(2, 2).to_sparse()})
        assert model.graph._nnz() == 4
        DistributedDataParallel(model)

    with pytest.raises(errors.NotSupported, match="plain attribute"):
        sim.run(program, 2)


def test_sharding_makes_a_sparse_gradient_dense_and_says_so():
    def program(rank):
        model = parallel.FullyShardedDataParallel(nn.Embedding(4, 2, sparse=True))
        model(sim.tensor([1, 2 * rank])).sum().backward()
        return model.full_gradients()["weight"][:, 0].tolist()

    with pytest.warns(RefusedByPyTorch, match="every row is sent"):
        assert sim.run(program, 2).results == [[0.5, 1, 0.5, 0]] * 2


@pytest.mark.slow
def test_all_reduce_and_data_parallel_training_are_those_of_gloo(tmp_path):
    pytest.importorskip("torch")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", "--nproc-per-node=3"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*launcher, *options, SCRIPT, tmp_path]
    subprocess.run(command, env=os.environ | loopback, check=True, timeout=300)
    program = runpy.run_path(str(SCRIPT))["program"]
    run = sim.run(lambda rank: program(rank, sim, dist, DistributedDataParallel), 3)
    for rank, ours in enumerate(run.results):
        theirs = json.loads((tmp_path / f"{rank}.json").read_text())
        assert ours.keys() == theirs.keys()
        for key, parts in theirs.items():
            for found, wanted in zip(ours[key], parts, strict=True):
                np.testing.assert_allclose(found, wanted, 1e-9, err_msg=key)
