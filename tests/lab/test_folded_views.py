"""The views of a folded run, against those of the same run with every rank simulated."""

import json

import numpy as np
import pytest

import lab
import simulators as sim
from simulators import dist, faults, parallel
from simulators.errors import InvalidRank
from simulators.planning import Layout, Transformer, simulate_step

SHAPE = (2, 4, 2)


def two_stages(rank):
    mesh = parallel.init_device_mesh("meta", SHAPE, mesh_dim_names=("pp", "dp", "tp"))
    stage = mesh.get_local_rank("pp")
    held, message = sim.empty(250_000 * (stage + 1)), sim.empty(100_000)
    sim.compute(f"{stage + 1} ms")
    dist.all_reduce(held, group=mesh.get_group("dp"), algorithm="ring")
    sim.record(stage=stage, time=sim.now())
    if stage:
        dist.recv(message, rank - 8)
    else:
        dist.send(message, rank + 8)


def run_of(program=two_stages, ranks=16, **options):
    return sim.run(program, ranks, topology=sim.Topology.switch(ranks), device="meta", **options)


@pytest.fixture(scope="module")
def folded():
    return run_of(fold=SHAPE)


@pytest.fixture(scope="module")
def whole():
    return run_of()


def test_the_timeline_has_the_representatives_rows_and_says_for_how_many_they_stand(folded, whole):
    scene = lab.TimelineView(folded)._scene["timeline"]
    assert scene["ranks"] == [0, 8]
    sizes, *times = scene["totals"]
    assert sizes == {"heading": "ranks", "texts": ["× 8", "× 8"]}
    assert times == lab.TimelineView(whole, [0, 8])._scene["timeline"]["totals"]
    assert "each of its 2 simulated ranks stands for 8" in scene["note"]


def test_a_rank_that_was_not_simulated_is_shown_by_its_representative(folded):
    assert lab.TimelineView(folded, [13, 14, 3])._scene["timeline"]["ranks"] == [8, 0]
    assert repr(lab.MemoryView(folded, 3)).startswith("<MemoryView: rank 0 (× 8) peaks at 1.4 MB>")
    with pytest.raises(InvalidRank):
        lab.TimelineView(folded, [-1])


def test_memory_has_a_bar_for_each_representative(folded):
    view = lab.MemoryView(folded)
    assert view._scene["memory"]["bars"] == [0, 8]
    ticks = view.figure().axes[1].get_xticklabels()
    assert [tick.get_text() for tick in ticks] == ["0\n× 8", "8\n× 8"]


def test_the_replay_has_the_whole_worlds_messages_and_loads(folded, whole):
    def replayed(run):
        scene = lab.TrafficView(run)._scene
        specs = [scene["playback"]["specs"][t["spec"]] for t in scene["playback"]["transfers"]]
        rounds = [step for spec in specs for step in spec["rounds"]]
        paths = sorted(move.path for step in rounds for move in step["moves"])
        busy = {edge for step in rounds for edge in step["load"]["edges"][::2]}
        return paths, busy, sum(step["bytes"] for step in rounds), scene["totals"]["matrix"]

    assert replayed(folded) == replayed(whole)
    assert "and 1 more like it" in repr(lab.TrafficView(folded))


def test_classes_of_unequal_sizes_are_weighted():
    def program(rank):
        for _ in range(4):
            sim.compute("1 ms")
            sim.record(arrival=sim.now())
            dist.barrier()

    slow = [faults.Straggler(5, 3)]
    folded, whole = (run_of(program, 12, fold=fold, faults=slow) for fold in [(1, 12), None])
    means = [
        lab.MetricsView(run)._scene["metrics"]["charts"][0]["series"][0]["mean"]
        for run in (folded, whole)
    ]
    assert means[0] == pytest.approx(means[1])
    assert set(whole.summary().splitlines()) <= set(folded.summary().splitlines())
    scene = lab.Dashboard(folded)._scene
    assert scene["timeline"]["totals"][0]["texts"] == ["× 11", "× 1"]
    assert scene["classes"] == [(0, 0), (5, 5), (6, 0)]


def test_a_diagnosis_has_boxes_for_representatives_alone():
    def facing(rank):
        dist.recv(np.empty(1), (rank + 4) % 8)

    scene = lab.DiagnosisView(run_of(facing, 8, fold=(2, 4), check=False))._scene["diagnosis"]
    assert [box["who"] for box in scene["boxes"]] == ["rank 0 (for 4)", "rank 4 (for 4)"]
    assert len(scene["arrows"]) == 2


def test_the_chrome_trace_has_a_process_for_each_representative(folded, tmp_path):
    folded.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert names == ["rank 0 (stands for 8 ranks)", "rank 8 (stands for 8 ranks)"]
    assert {event["pid"] for event in events} == {0, 8}


def test_a_prediction_is_shown_with_its_error_and_its_run(capsys):
    model = Transformer(layers=2, width=64, heads=4, vocabulary=128, sequence=32)
    lab.show(simulate_step(model, Layout(pp=2), sim.Topology.preset("dgx-h100")))
    shown = capsys.readouterr().out
    assert "Expect an error" in shown
    assert "<Dashboard of 8 ranks" in shown


@pytest.mark.slow
def test_the_page_of_16384_ranks_is_small(tmp_path):
    model = Transformer.preset("llama3-8b", layers=16)
    layout = Layout(tp=8, pp=16, sharding="zero1", sequence_parallel=True, fused=True)
    view = lab.Dashboard(simulate_step(model, layout, sim.Topology.preset("dgx-h100", 2048)).run)
    view.save_html(tmp_path / "page.html")
    assert view._scene["timeline"]["ranks"] == list(range(0, 16_384, 1024))
    assert (tmp_path / "page.html").stat().st_size < 5e6
