"""The search, turned on the lab's own ways to train, to restart, to call and to save."""

import os

import numpy as np
import pytest

import simulators as sim
from lab.examples import regression
from simulators import asynchrony, dist, errors, faults, nn, optim, parallel, recovery, rpc
from simulators.bugs import entry
from simulators.bugs.findings import findings_of
from simulators.bugs.subject import Subject

pytestmark = pytest.mark.slow

TRIES = int(os.environ.get("BUG_TRIES", 20))  # raise it after a change to one of these libraries
DAMAGE = [faults.Truncate, faults.SocketFailure]
HARMS = [faults.Crash, faults.Freeze, faults.Drop, *DAMAGE]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_none(findings):
    assert not findings, str(findings)


def lost_for_good(run):
    """Return the ranks that have crashed or never thawed."""
    stops = [row for row in run.faults if row["kind"] in ("Crash", "Freeze")]
    return {r for row in stops if row["start"] is not None is row["end"] for r in row["ranks"]}


def search_training(how, arguments, options, kinds, expect):
    def start(_, world_size, faults, **unused):
        topology = sim.Topology.switch(world_size)
        try:
            training = how(
                regression.model(), regression.data(24), topology, *arguments,
                loss=regression.loss, lr=0.05, jitter=0.7, faults=faults, **options,
            )  # fmt: skip
        except errors.SimulatorError as error:
            error.run.error = error
            return error.run
        training.run.training = training
        return training.run

    return findings_of(entry.search(Subject(start, how, 4, {"seed": 0}), kinds, expect, TRIES), str)


SERVE, FIVE = asynchrony.train_with_server, {"steps": 5, "evict_after": 0.2}


@pytest.mark.parametrize(
    ("how", "arguments", "options"),
    [
        (SERVE, [asynchrony.Synchronous()], FIVE),
        (SERVE, [asynchrony.Synchronous(backup_workers=1)], FIVE),
        (SERVE, [asynchrony.Asynchronous()], FIVE | {"slack": 1}),
        (SERVE, [asynchrony.FederatedAverage(2)], FIVE),
        (SERVE, [asynchrony.GossipAverage(2)], FIVE),
        (asynchrony.train_federated, [], {"local_steps": 1, "rounds": 5, "evict_after": 0.2}),
    ],
)
def test_a_server_trains_to_the_end_while_it_has_two_workers(how, arguments, options):
    def expect(run):
        lost = lost_for_good(run)
        if 0 not in lost and len(lost) + sum(row["kind"] == "Drop" for row in run.faults) < 2:
            assert run.error is None
            is_long = any((row["end"] or 0) - (row["start"] or 0) > 1 for row in run.faults)
            assert run.training.steps == 5 or is_long

    assert_none(search_training(how, arguments, options, HARMS, expect))


@pytest.mark.parametrize(
    ("how", "arguments", "options"),
    [
        (asynchrony.train_gossip, ["ring"], {"steps": 3}),
        (asynchrony.train_gossip, ["exponential"], {"steps": 3}),
        (asynchrony.train_local_sgd, [], {"local_steps": 1, "rounds": 3}),
    ],
)
def test_training_with_no_server_outlives_crashes(how, arguments, options):
    def expect(run):
        return run.error is None and run.training.steps == 3 and np.isfinite(run.training.loss)

    assert_none(search_training(how, arguments, options, [faults.Crash], expect))


@pytest.mark.filterwarnings("ignore:The server starved rank 3")
def test_a_backup_worker_whose_notice_of_giving_up_is_lost_is_not_evicted():
    def train(*lost):
        topology, strategy = sim.Topology.switch(4), asynchrony.Synchronous(backup_workers=1)
        return asynchrony.train_with_server(
            regression.model(), regression.data(24), topology, strategy, loss=regression.loss,
            lr=0.05, steps=40, evict_after=0.2, faults=[faults.Straggler(3, slowdown=5), *lost],
        )  # fmt: skip

    def of_the_straggler(training):
        return [row["outcome"] or row["event"] for row in training.events if row["worker"] == 3]

    # It gives every step up, so all that it ever sends is such a notice.
    assert set(of_the_straggler(train())) == {"pull", "cancelled"}
    training = train(faults.Drop(3, 0, nth=1))
    assert all(row["start"] is not None for row in training.run.faults)
    assert set(of_the_straggler(training)) == {"pull", "cancelled"}
    assert of_the_straggler(training).count("cancelled") > 10


def test_a_supervised_job_ends_as_if_nothing_had_happened():
    def program(rank):
        step, total = recovery.load_checkpoint() or (0, sim.zeros(3))
        while step < 3:
            dist.all_reduce(gradient := sim.randn(3))
            step, total = step + 1, total + gradient
            recovery.save_checkpoint((step, total))
        return total

    assert_none(sim.find_bugs(program, 3, faults=HARMS, tries=TRIES))


def fetch(rref):
    return rref.to_here(timeout=1), rref.rpc_sync(timeout=1).count(1)


def on_the_gpu():
    return (sim.ones(2) + 1).sum().item()


def calls_in_every_way(rank):
    try:
        rpc.init_rpc(f"worker{rank}")
    except errors.SimulatorError:
        return "never joined"
    for call in [
        lambda: rpc.rpc_sync(2, fetch, (rpc.remote(1, list, ([1] * 2000,)),), timeout=3),
        lambda: rpc.rpc_async(3, on_the_gpu, timeout=1).wait(),
    ] * (rank == 0):
        try:
            call()
        except errors.SimulatorError as error:
            print(error)
    rpc.shutdown()
    return "ended"


@pytest.mark.parametrize("kinds", [[faults.Crash], DAMAGE, [faults.Drop, faults.KernelFailure]])
def test_those_who_have_joined_rpc_shut_down(kinds):
    def expect(run):
        hangs = run.error and "rpc.shutdown" in str(run.error) and faults.Drop in kinds
        return run.error is None or (hangs and isinstance(run.error, errors.Timeout))

    assert_none(sim.find_bugs(calls_in_every_way, 4, faults=kinds, expect=expect, tries=TRIES))


@pytest.mark.parametrize(
    "fault",
    [
        faults.KernelFailure(0, at="50 us"),  # as its worker threads begin to listen
        faults.KernelFailure(0, at=faults.OnCall("all_reduce")),
        faults.Truncate(0, 1, nth=3),  # this message is one of `shutdown`
        faults.SocketFailure(0, 1, nth=3),
    ],
    ids=repr,
)
def test_rpc_repeats_a_call_of_its_own_that_fails(fault):
    assert sim.run(calls_in_every_way, 4, faults=[fault]).results == ["ended"] * 4


@pytest.mark.parametrize("save", [parallel.save_sharded, parallel.async_save_sharded, sim.save])
def test_a_checkpoint_is_always_whole(save):
    def program(rank):
        model = parallel.FullyShardedDataParallel(nn.Linear(2, 2, bias=False))
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        for step in (1, 2):
            for parameter in model.parameters():
                parameter.detach().fill_(step)
            if save is not sim.save:
                save("saved", model, optimizer, extra=step)
            elif rank == 0:
                sim.save({"weight": sim.full((2, 2), step), "step": step}, "saved")
            sim.compute("1 ms")

    def expect(run):
        if not os.path.exists("saved" if save is sim.save else "saved/checkpoint.json"):
            assert run.error or lost_for_good(run)
            return
        if save is sim.save:
            weight, step = sim.load("saved").values()
        else:
            step = parallel.load_sharded("saved", model := nn.Linear(2, 2, bias=False))
            weight = model.weight
        assert (weight == step).all()
        assert step == 2 or run.error or lost_for_good(run)

    options = {"topology": sim.Topology.switch(2).with_storage("1 MB/s"), "tries": TRIES}
    assert_none(sim.find_bugs(program, 2, faults=HARMS, expect=expect, **options))
