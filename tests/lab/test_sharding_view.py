"""The view of a sharded tensor shows what a run holds and sends."""

import itertools
import math

import pytest

import lab
import simulators as sim
from simulators import parallel
from simulators.parallel import Partial, Replicate, Shard

R, S0, S1, P = Replicate(), Shard(0), Shard(1), Partial()


def cards(view, picture=0):
    return view._scene["blocks"]["pictures"][picture]["cards"]


@pytest.mark.parametrize("mesh_shape", [(3,), (5,), (2, 3)])
def test_the_steps_are_the_calls_and_the_bytes_of_a_run(mesh_shape):
    shape = 700_001, 7  # large enough for the algorithms that waste no bytes

    def program(rank, source, target):
        mesh = parallel.init_device_mesh("cpu", mesh_shape)
        x = parallel.distribute_tensor(sim.empty(shape), mesh, source, src_data_rank=None)
        x.redistribute(mesh, target)

    sources = itertools.product([S0, S1, P], repeat=len(mesh_shape))
    for source, target in zip(sources, itertools.cycle([(S1, R), (R, S0), (S1, S1), (R, R)])):
        target = target[: len(mesh_shape)]
        run = sim.run(program, math.prod(mesh_shape), args=(source, target), device="meta")
        steps = lab.ShardingView(shape, mesh_shape, source, to=target).steps
        made = [row["op"] for row in run.calls if row["rank"] == 0 and row["op"] != "new_group"]
        assert [step["collective"] for step in steps if step["collective"]] == made
        assert sum(step["bytes"] for step in steps) == sum(pair["bytes"] for pair in run.pairs)


def test_a_card_says_what_its_rank_gets_from_whom():
    view = lab.ShardingView((5, 7), (4,), [S0], to=[S1])
    before, after = cards(view)[:4], cards(view)[4:]
    assert [len(card["pieces"]) for card in before] == [1, 1, 1, 0]
    assert after[1]["details"].splitlines() == [
        "Rank 1, at [1] in the mesh, holds [0:5, 2:4] (40 B).",
        "It gets [0:2, 2:4] (16 B) from rank 0.",
        "It keeps [2:4, 2:4] (16 B).",
        "It gets [4:5, 2:4] (8 B) from rank 2.",
    ]


def test_the_results_of_a_run_are_drawn_with_their_own_ranks(capsys):
    def program(rank):
        mesh = parallel.DeviceMesh("cpu", [[3, 1], [2, 0]], mesh_dim_names=("dp", "tp"))
        return parallel.distribute_tensor(sim.ones(3, 2).half(), mesh, [R, S0])

    results = sim.run(program, 4).results
    view = lab.ShardingView(results)
    assert [card["name"] for card in cards(view)] == ["rank 3", "rank 1", "rank 2", "rank 0"]
    assert [card["pieces"][0].colour for card in cards(view)] == [0, 1, 0, 1]
    lab.show(results)
    assert "float16 (3, 2) on a mesh (dp=2, tp=2)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("shape", "mesh_shape", "placements", "to"),
    [
        ((), (2,), [P], [R]),
        ((0, 3), (2,), [S0], [S1]),
        ((2, 3, 4), (2, 2, 2), [S0, S1, Shard(2)], None),
        ((4096, 8), (1024,), [S0], [R]),
        ((4096, 8), (3, 11), [S0, P], [S0, S1]),
    ],
)
def test_odd_shapes_and_large_meshes_stay_in_the_frame(shape, mesh_shape, placements, to):
    view = lab.ShardingView(shape, mesh_shape, placements, to=to)
    for picture in view._scene["blocks"]["pictures"]:
        assert len(picture["cards"]) <= 128
        for x, y, width, height in (card["box"] for card in picture["cards"]):
            assert 0 < x < x + width <= picture["size"][0]
            assert 0 < y < y + height <= picture["size"][1]
    assert view.figure().axes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((sim.ones(2),), "takes a DTensor, or a shape"),
        (((2, 2), (0,), [R]), "mesh of 1 to"),
        (((2, 2), (2, 2), [R]), "needs 2 placements"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises((TypeError, ValueError, sim.errors.InvalidOperation), match=message):
        lab.ShardingView(*arguments)
