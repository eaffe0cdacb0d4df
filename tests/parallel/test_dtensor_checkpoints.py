import json
from pathlib import Path

import numpy as np
import pytest

import simulators as sim
from simulators import errors, nn, optim, parallel
from simulators.parallel import Partial, Replicate, Shard, load_sharded, save_sharded

WHOLE = np.arange(35, dtype="float32").reshape(5, 7)
LAYOUTS = {
    "rows on 8": ((8,), [Shard(0)]),
    "columns on 3": ((3,), [Shard(1)]),
    "both": ((2, 3), [Shard(0), Shard(1)]),
    "rows twice": ((2, 2), [Shard(0), Shard(0)]),
    "half replicated": ((2, 2), [Replicate(), Shard(1)]),
    "replicated": ((2,), [Replicate()]),
}


def size_of(layout):
    return int(np.prod(LAYOUTS[layout][0])) if layout in LAYOUTS else 5


def spread(values, layout):
    shape, placements = LAYOUTS[layout]
    mesh = parallel.init_device_mesh("cpu", shape)
    return parallel.distribute_tensor(sim.tensor(values), mesh, placements)


def save(rank, path, layout, how=save_sharded):
    how(path, {"layer": {"w": spread(WHOLE, layout)}, "plain": sim.ones(2)}, extra=7)


@pytest.mark.parametrize("before", LAYOUTS)
def test_any_layout_loads_into_any_other_and_into_plain_tensors(tmp_path, before):
    def load(rank, layout):
        w = spread(0 * WHOLE, layout)
        assert load_sharded(tmp_path, {"layer.w": w, "plain": sim.zeros(2)}) == 7
        return w.full_tensor().tolist()

    how = parallel.async_save_sharded if "on" in before else save_sharded
    topology = sim.Topology.switch(8).with_storage("1 GB/s")
    run = sim.run(save, size_of(before), args=(tmp_path, before, how), topology=topology)
    assert sum(c["bytes"] for c in run.calls if c["op"] == "storage.write") == WHOLE.nbytes + 8
    for after in LAYOUTS:
        results = sim.run(load, size_of(after), args=(after,)).results
        assert results == [WHOLE.tolist()] * size_of(after)
    load_sharded(tmp_path, plain := {"layer.w": sim.zeros(5, 7), "plain": sim.zeros(2)})
    assert (plain["layer.w"].tolist(), plain["plain"].tolist()) == (WHOLE.tolist(), [1, 1])


def start(layout):
    model = nn.Linear(7, 5, bias=False)
    if layout in LAYOUTS:
        model.weight = nn.Parameter(spread(WHOLE / 35, layout))
    else:
        model.weight.data.copy_(sim.tensor(WHOLE / 35))
        model = parallel.FullyShardedDataParallel(model) if layout == "zero" else model
    return model, optim.Adam(model.parameters(), lr=0.1)


def learn(model, optimizer, layout, steps):
    x = sim.linspace(-1, 1, 21).view(3, 7)
    if layout in LAYOUTS:
        x = parallel.distribute_tensor(x, model.weight.device_mesh)
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).tanh().sum().backward()
        optimizer.step()
    weight = model.state_dict()["weight"]
    return (weight.full_tensor() if layout in LAYOUTS else weight).numpy()


@pytest.mark.parametrize(
    ("before", "after"),
    [("both", "rows on 8"), ("columns on 3", "zero"), ("zero", "both"), ("rows twice", "plain")],
)
def test_training_goes_on_with_the_optimizers_state(tmp_path, before, after):
    def first(rank):
        learn(*(parts := start(before)), before, 2)
        save_sharded(tmp_path, *parts)

    def second(rank):
        load_sharded(tmp_path, *(parts := start(after)))
        return learn(*parts, after, 2)

    sim.run(first, size_of(before))
    for result in sim.run(second, size_of(after)).results:
        np.testing.assert_allclose(result, learn(*start("plain"), "plain", 4), atol=1e-5)


def test_shapes_alone_take_the_same_time(tmp_path):
    def program(rank, path):
        save_sharded(path, *start("both"))
        load_sharded(path, *start("both"))

    topology = sim.Topology.switch(6).with_storage("70 B/s")
    real, shapes = (
        sim.run(program, 6, args=(tmp_path / kind,), topology=topology, device=kind).time
        for kind in ("cpu", "meta")
    )
    assert shapes == real == pytest.approx(4, abs=0.01)


def test_a_pending_sum_is_taken_and_cannot_be_loaded_into(tmp_path):
    def program(rank):
        mesh = parallel.init_device_mesh("cpu", (3,))
        terms = {"w": parallel.DTensor.from_local(sim.full((2,), rank + 1.0), mesh, [Partial()])}
        save_sharded(tmp_path, terms)
        with pytest.raises(errors.NotSupported, match="Redistribute it"):
            load_sharded(tmp_path, terms)

    sim.run(program, 3)
    load_sharded(tmp_path, plain := {"w": sim.zeros(2)})
    assert plain["w"].tolist() == [6, 6]


def test_replicas_that_differ_and_a_part_of_the_mesh_are_refused(tmp_path):
    def drifted(rank):
        w = spread(WHOLE, "half replicated")
        w.to_local().add_(rank // 2)
        save_sharded(tmp_path, {"w": w})

    def half(rank):
        w = spread(WHOLE, "both")
        save_sharded(tmp_path / str(rank // 3), {"w": w}, process_group=w.device_mesh.get_group(1))

    with pytest.raises(errors.InvalidOperation, match="different values as w"):
        sim.run(drifted, 4)
    with pytest.raises(errors.InvalidOperation, match="do not make up the whole"):
        sim.run(half, 6)


def test_blocks_that_do_not_tile_are_damage(tmp_path):
    sim.run(save, 6, args=(tmp_path, "both"))
    fields = json.loads((file := tmp_path / "checkpoint.json").read_text())
    fields["parameters"]["layer.w"]["pieces"][0][1][0] -= 1
    file.write_text(json.dumps(fields))
    with pytest.raises(errors.InvalidFormat, match=r"'pieces' of layer\.w"):
        load_sharded(tmp_path, {})


def test_version_3_still_loads():
    plain = {"layer.w": sim.zeros(5, 7), "plain": sim.zeros(2)}
    assert load_sharded(Path(__file__).parents[1] / "fixtures/sharded-checkpoint-v3", plain) == 7
    assert plain["layer.w"].tolist() == WHOLE.tolist()


def test_a_crash_in_the_first_save_leaves_a_folder_that_says_it_has_no_checkpoint(tmp_path):
    def save(rank):
        parallel.async_save_sharded(tmp_path, {"w": spread(WHOLE, "columns on 3")}).result()

    topology = sim.Topology.switch(3).with_storage(WHOLE.nbytes)  # so the save takes a second
    with pytest.raises(errors.ChannelClosed):
        sim.run(save, 3, topology=topology, faults=[sim.faults.Crash(1, at=0.5)])
    with pytest.raises(errors.FileError, match="No save into that folder has finished"):
        load_sharded(tmp_path, {"w": sim.zeros(5, 7)})
