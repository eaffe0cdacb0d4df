"""Checkpoints on a topology's storage, and those that are written in the background."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import simulators as sim
from simulators import dist, errors, faults, nn, optim, parallel, recovery
from simulators.parallel import FullyShardedDataParallel as FSDP
from simulators.parallel import async_save_sharded, load_sharded, save_sharded

BYTES = 4 * 40 * 30  # of the model
NETWORK = sim.Topology.switch(8, "unlimited", latency=0)
ONE_SECOND = NETWORK.with_storage(BYTES)


def near(seconds):
    return pytest.approx(seconds, abs=1e-4)


def model_of(version):
    model = FSDP(nn.Linear(40, 30, bias=False))
    set_to(model, version)
    return model


def set_to(model, version):
    for shard in model.parameters():
        nn.init.constant_(shard, version)


def version_in(path):
    version = load_sharded(path, model := nn.Linear(40, 30, bias=False))
    assert set(model.weight.numpy().ravel()) == {version}
    return version


@pytest.fixture
def saved(tmp_path):
    sim.run(lambda rank: save_sharded(tmp_path / "job", model_of(1), extra=1), 2)
    return tmp_path / "job"


# Sharing, against closed forms.


def write(rank, sizes, starts):
    sim.compute(starts[rank])
    recovery.save_checkpoint(np.zeros(sizes[rank], "uint8"))


def ends_of_writes(topology, sizes, starts=None, **options):
    args = sizes, starts or [0] * len(sizes)
    job = recovery.supervise(write, len(sizes), args=args, topology=topology, **options)
    rows = [row for row in job.attempts[0].calls if row["op"] == "storage.write"]
    return [row["end"] for row in sorted(rows, key=lambda row: row["rank"])]


@pytest.mark.parametrize(
    ("storage", "sizes", "starts", "ends"),
    [
        ({}, [100, 200, 600], None, [3, 5, 9]),
        ({}, [300, 100], [0, 1], [4, 3]),
        ({"latency": "2 s"}, [100, 0], None, [3, 2]),
        ({"rank_bandwidth": 40}, [100, 100, 300], None, [3, 3, 8]),
    ],
)
def test_writes_share_the_storage_fairly(storage, sizes, starts, ends):
    assert ends_of_writes(NETWORK.with_storage(100, **storage), sizes, starts) == near(ends)


def test_many_unequal_writes_end_as_in_processor_sharing():
    sizes = np.arange(1, 81) * 10
    expected = np.cumsum(np.diff(sizes, prepend=0) * np.arange(80, 0, -1)) / 1000
    ends = ends_of_writes(sim.Topology.switch(80).with_storage(1000), sizes.tolist())
    assert ends == pytest.approx(expected)


def test_a_frozen_rank_stops_writing_and_a_slow_link_does_not_matter():
    injected = [faults.Freeze(0, at=1, duration=4), faults.SlowLink(1, "switch", slowdown=10)]
    topology = sim.Topology.switch(2).with_storage(100)
    assert ends_of_writes(topology, [100, 100], faults=injected) == near([5.5, 1.5])


def test_a_folded_rank_writes_for_its_class(tmp_path):
    def program(rank):
        recovery.save_checkpoint(sim.empty(25))

    options = {"topology": NETWORK.with_storage(100), "device": "meta", "fold": (2, 4)}
    run = recovery.supervise(program, 8, **options).attempts[0]
    assert run.time == near(8)
    assert "Storage (100 B/s shared): 800 B written, 0 B read, in use for 8 s" in run.summary()
    with pytest.raises(errors.NotSupported, match="cannot be folded"):
        sim.run(lambda rank: save_sharded(tmp_path, nn.Linear(2, 2)), 8, **options)


# save_sharded and load_sharded.


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
def test_a_save_and_a_load_take_their_bytes_on_values_and_on_shapes(tmp_path, size):
    def program(rank, path):
        model = FSDP(nn.Linear(40, 30, bias=False))
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        model(sim.ones(2, 40)).sum().backward()
        optimizer.step()
        save_sharded(path, model, optimizer, extra={"step": 3})
        return sim.now(), load_sharded(path, model, optimizer)["step"], sim.now()

    real, shapes = (
        sim.run(program, size, args=(tmp_path / kind,), topology=ONE_SECOND, device=kind)
        for kind in ("cpu", "meta")
    )
    assert real.results == [(near(2), 3, near(4))] * size
    assert (shapes.results, real.warnings) == (real.results, [])


def test_replicas_are_written_once_but_read_by_all(tmp_path):
    def program(rank):
        model = parallel.DistributedDataParallel(nn.Linear(40, 30, bias=False))
        save_sharded(tmp_path, model)
        return sim.now(), load_sharded(tmp_path, model), sim.now()

    assert sim.run(program, 3, topology=ONE_SECOND).results[2] == (near(1), None, near(4))


def test_shapes_neither_replace_nor_pass_for_values(saved, tmp_path):
    def save(rank, path):
        save_sharded(path, model_of(2))

    options = {"topology": ONE_SECOND, "device": "meta"}
    with pytest.raises(errors.DataError, match="Save to another folder"):
        sim.run(save, 2, args=(saved,), **options)
    assert version_in(saved) == 1
    sim.run(save, 2, args=(tmp_path / "shapes",), **options)
    with pytest.raises(errors.DataError, match="no values to load"):
        version_in(tmp_path / "shapes")


# In the background.


def train_while_saving(rank, path):
    model = model_of(2)
    future = async_save_sharded(path, model, extra=2)
    set_to(model, 99)
    seen = []
    for _ in range(4):
        sim.compute("0.3 s")
        dist.all_reduce(np.ones(3))
        sim.cuda.synchronize()
        seen.append(future.done())
    return seen, future.result()


@pytest.mark.parametrize(
    "backend", ["simulated", *(pytest.param(b, marks=pytest.mark.slow) for b in ("tcp", "dask"))]
)
def test_training_goes_on_and_does_not_reach_the_checkpoint(saved, backend):
    run = sim.run(train_while_saving, 3, args=(saved,), topology=ONE_SECOND, backend=backend)
    assert run.results == [([False, False, False, True], None)] * 3
    assert (run.time, run.warnings) == (near(1.2), [])
    assert (version_in(saved), len(list(saved.iterdir()))) == (2, 2)


def test_the_copy_takes_its_time_at_the_speed_of_pcie(tmp_path):
    def program(rank):
        future = async_save_sharded(tmp_path, FSDP(nn.Linear(2**16, 125_000, bias=False)))
        return sim.now(), future.result(), sim.now()

    topology = NETWORK.with_storage("1 GB/s")
    run = sim.run(program, 8, topology=topology, device="meta")
    copied, _, written = run.results[0]
    (copy,) = [s for s in run.spans if (s["rank"], s["name"]) == (0, "transfer")]
    assert (copy["end"] - copy["start"], written - copied) == near((32.768 / 8 / 32, 32.768))


def save_unevenly(rank, path, save):
    """The writes end at 2 s and, for rank 2, at 3 s. Nobody asks for the result."""
    save(path, model_of(2), extra=np.zeros(BYTES // 2 if rank == 2 else 0, "uint8") if rank else 2)
    sim.compute("10 s")


@pytest.mark.parametrize("victim", [0, 1, 2])
@pytest.mark.parametrize(
    "save", [async_save_sharded, pytest.param(save_sharded, marks=pytest.mark.slow)]
)
def test_a_crash_before_the_last_byte_leaves_the_old_and_after_it_the_new(
    saved, tmp_path, victim, save
):
    options = {"topology": sim.Topology.switch(3).with_storage(BYTES / 2), "check": False}
    calls = sim.run(save_unevenly, 3, args=(tmp_path / "rehearsal", save), **options).calls
    commit = max(c["end"] for c in calls if c["op"] == "storage.write")
    assert commit == near(3)
    edges = np.unique([[c["start"], c["end"]] for c in calls if c["rank"] == victim])
    edges = edges[edges <= commit]
    moments = [*edges, *(edges[1:] + edges[:-1]) / 2, 2.5, commit - 1e-9]
    after = commit + (1e-9 if save is async_save_sharded else 1e-3)
    for number, moment in enumerate([*moments, after]):
        path = shutil.copytree(saved, tmp_path / str(number))
        run = sim.run(
            save_unevenly, 3, args=(path, save), faults=[faults.Crash(victim, at=moment)], **options
        )
        assert version_in(path) == (2 if moment == after else 1), moment
        assert moment == after or type(run.error) is errors.ChannelClosed


def test_it_is_current_from_the_last_byte_even_if_the_run_fails_then(saved):
    def program(rank, seconds):
        async_save_sharded(saved, model_of(2), extra=2)
        sim.compute(seconds)
        raise KeyError

    for seconds, version in [(0.99, 1), (1.01, 2)]:
        sim.run(program, 2, args=(seconds,), topology=ONE_SECOND, check=False)
        assert version_in(saved) == version
    assert len(list(saved.iterdir())) == 2  # the first attempt's shards and its lock are gone


def test_a_second_save_a_load_and_the_return_wait_for_the_first(saved):
    def program(rank):
        first = async_save_sharded(saved, model := model_of(2), extra=2)
        set_to(model, 3)
        async_save_sharded(saved, model, extra=3)
        times = [sim.now(), first.done(), load_sharded(saved, model), sim.now()]
        set_to(model, 4)
        async_save_sharded(saved, model, extra=4)
        return times

    run = sim.run(program, 2, topology=ONE_SECOND)
    assert (run.results[0], run.time) == ([near(1), True, 3, near(3)], near(4))
    assert version_in(saved) == 4


def test_a_wait_can_be_limited_and_a_long_write_is_no_timeout(saved):
    def program(rank):
        future = async_save_sharded(saved, model_of(2), extra=2)
        with pytest.raises(errors.Timeout, match="wait again"):
            future.result(timeout="0.25 s")
        return sim.now(), future.exception(), sim.now()

    run = sim.run(program, 2, topology=ONE_SECOND, timeout="0.1 s")
    assert run.results[0] == (near(0.25), None, near(1))


def test_a_frozen_writer_is_named_and_an_abort_ends_the_save(saved):
    def program(rank, aborts):
        future = async_save_sharded(saved, model_of(2), extra=2)
        if aborts and rank:
            dist.group.WORLD.abort()
        future.result()

    options = {"topology": ONE_SECOND, "check": False}
    frozen = sim.run(program, 2, args=(False,), faults=[faults.Freeze(1, at=0.5)], **options).error
    assert (type(frozen), frozen.ranks) == (errors.Timeout, (1,))
    assert "async_save_sharded" in str(frozen)
    assert type(sim.run(program, 2, args=(True,), **options).error) is errors.LockPoisoned
    assert version_in(saved) == 1


def test_survivors_hear_of_a_failed_save_once_and_save_again(saved):
    def program(rank):
        model = parallel.DistributedDataParallel(nn.Linear(40, 30, bias=False))
        set_to(model, 2)
        error = async_save_sharded(saved, model, extra=2).exception()
        dist.shrink_group(error.ranks)
        async_save_sharded(saved, model, extra=2).result()

    sim.run(program, 3, topology=ONE_SECOND, faults=[faults.Crash(1, at=0.5)])
    assert version_in(saved) == 2


def test_a_commit_that_fails_reaches_every_rank(saved):
    def program(rank):
        return type(async_save_sharded(saved, model_of(2), extra=2).exception())

    (saved / "checkpoint.json").chmod(0o444)
    assert sim.run(program, 2, topology=ONE_SECOND).results == [errors.FileError] * 2
    assert version_in(saved) == 1


def test_it_works_with_no_storage_and_outside_a_run(saved):
    run = sim.run(train_while_saving, 2, args=(saved,))
    assert (run.results[0][0], version_in(saved)) == ([True] * 4, 2)
    set_to(model := nn.Linear(40, 30, bias=False), 3)
    future = async_save_sharded(saved, model, extra=3)
    assert (future.done(), future.result(), version_in(saved)) == (True, None, 3)


# Under a supervisor.


def resumable(rank, path, save):
    model = model_of(0)
    first = load_sharded(path, model) if Path(path, "checkpoint.json").exists() else 0
    for step in range(first, 3):
        sim.compute("10 s")
        dist.barrier()
        if step < 2:
            save(path, model, extra=step + 1)


@pytest.mark.parametrize(
    ("save", "crash", "writing", "lost"),
    [
        (save_sharded, 21.5, 2, 10.75),
        (async_save_sharded, 20.5, 0, 20),
        (async_save_sharded, 22, 0, 10),
    ],
)
def test_a_job_counts_sharded_checkpoints(tmp_path, save, crash, writing, lost):
    options = {"topology": ONE_SECOND, "faults": [faults.Crash(1, at=crash)]}
    job = recovery.supervise(resumable, 2, args=(tmp_path, save), **options)
    expected = {"useful": 30, "writing": writing, "reading": 1, "lost": lost, "restarting": 0}
    assert job.breakdown == near(expected)


def test_a_job_takes_one_figure_for_its_storage():
    with pytest.raises(ValueError, match="leave storage_bandwidth"):
        recovery.supervise(print, 1, topology=ONE_SECOND, storage_bandwidth="1 GB/s")
