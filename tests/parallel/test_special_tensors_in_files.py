"""Sparse and distributed tensors, in the files that cannot hold them."""

import pytest

import simulators as sim
from simulators import errors, nn, parallel, recovery


def distributed():
    mesh = parallel.init_device_mesh("cpu", (2,))
    return parallel.distribute_tensor(sim.ones(3, 2), mesh, [parallel.Shard(0)])


KINDS = pytest.mark.parametrize(
    ("make", "kind", "advice"),
    [
        (distributed, "DTensor", "full_tensor"),
        (lambda: nn.Parameter(distributed()), "DTensor", "full_tensor"),
        (lambda: sim.eye(2).to_sparse_csr(), "SparseTensor", "to_dense"),
    ],
)
DEVICES = pytest.mark.parametrize("place", ["cpu", "meta"])


@KINDS
@DEVICES
def test_a_run_is_saved_without_such_results(make, kind, advice, place, tmp_path):
    run = sim.run(lambda rank: ([make()], 7)[rank], 2, device=place)
    with pytest.warns(errors.SimulatorWarning, match=f"rank 0, because it can keep no {kind}\\."):
        run.save(tmp_path / "run")
    loaded = sim.load_run(tmp_path / "run")
    assert (loaded.results, loaded.time) == ([None, 7], run.time)


@KINDS
@DEVICES
def test_files_and_checkpoints_say_what_to_keep_instead(make, kind, advice, place, tmp_path):
    def program(rank):
        state, words = {"w": make()}, f"'w'.* of type {kind}\\..*{advice}"
        with pytest.raises(errors.NotSupported, match=words):
            sim.save(state, tmp_path / f"{rank}.safetensors")
        with pytest.raises(errors.NotSupported, match=words):
            recovery.save_checkpoint(state)

    recovery.supervise(program, 2, device=place)


@DEVICES
@pytest.mark.parametrize("call", ["save_sharded", "async_save_sharded", "load_sharded"])
def test_a_sharded_checkpoint_names_the_sparse_tensor(call, place, tmp_path):
    def program(rank):
        getattr(parallel, call)(tmp_path, {"graph": {"edges": sim.eye(2).to_sparse()}})

    topology = sim.Topology.switch(2).with_storage("1 GB/s")
    with pytest.raises(errors.NotSupported, match=r"graph\.edges is sparse"):
        sim.run(program, 2, device=place, topology=topology)
