from dataclasses import astuple
from pathlib import Path

import pytest

import simulators as sim
from lab.cli import main
from lab.scenes.network import Drawing
from lab.scenes.timeline import timeline
from lab.sweeps.fingerprint import fingerprint
from simulators import Topology, errors

FIXTURE = Path(__file__).parents[1] / "fixtures" / "topology-v4.toml"
STORED = Topology.switch(4).with_storage("2 GB/s", "5 ms", rank_bandwidth="4 Gb/s")


def test_units_are_read_and_the_storage_stays_with_the_topology():
    assert astuple(STORED.storage) == (2e9, 0.005, 5e8)
    assert STORED != STORED.with_storage(None) == Topology.switch(4)
    assert Topology.cluster(2, node=STORED).resized(nodes=3).storage == STORED.storage


def test_files_keep_it(tmp_path):
    assert Topology.load(FIXTURE) == STORED
    unlimited = Topology.preset("dgx-h100").with_storage("1 TB/s")
    unlimited.save(tmp_path / "saved.toml")
    assert Topology.load(tmp_path / "saved.toml") == unlimited
    sim.run(lambda rank: None, 2, topology=unlimited).save(tmp_path / "run")
    assert sim.load_run(tmp_path / "run").topology == unlimited


@pytest.mark.parametrize(
    ("arguments", "words"),
    [((0,), "positive"), (("2 GB",), "not a rate"), (("2 gb/s",), "bits"), ((1, "inf"), "finite")],
)
def test_bad_figures_are_named(arguments, words):
    with pytest.raises(errors.TopologyError, match=words):
        STORED.with_storage(*arguments)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('storage = "2 GB/s"', r"must be a table \[storage\]"),
        ("[storage]\nlatency = 1", "lacks the field 'bandwidth'"),
        ("[storage]\nbandwith = 1", "no field 'bandwith'"),
        ("[storage]\nbandwidth = true", "must be a number"),
    ],
)
def test_a_bad_table_is_named(tmp_path, text, words):
    (file := tmp_path / "own.toml").write_text(f'kind = "switch"\nn = 2\n{text}\n')
    with pytest.raises(errors.InvalidFormat, match=words):
        Topology.load(file)


def test_sweeps_tell_storages_apart():
    presets = [Topology.preset("dgx-a100").with_storage(rate) for rate in (None, 1, 2)]
    assert len({fingerprint(each) for each in (*presets, STORED, Topology.switch(4))}) == 5


def test_the_command_and_the_views_show_it(tmp_path, capsys):
    (script := tmp_path / "job.py").write_text(
        "import simulators as sim\nfrom simulators import nn, parallel\n"
        f"path, model = {str(tmp_path / 'saved')!r}, nn.Linear(25, 10, bias=False)\n"
        "parallel.save_sharded(path, model)\n"
        "parallel.async_save_sharded(path, model)\n"
        "sim.compute(2)\n"
    )
    run = tmp_path / "run"
    assert main(["run", str(script), "-n", "1", "--storage", "1 kB/s", "--save", str(run)]) == 0
    assert "Storage (1 kB/s shared): 2 kB written, 0 B read" in capsys.readouterr().out
    run = sim.load_run(run)
    scene = timeline(run, None, (0, run.time))
    bars = {scene["kinds"][bar.kind]: bar.end - bar.start for bar in scene["stretches"]}
    assert (bars["storage"], bars["background write"]) == pytest.approx((1, 1))
    assert Drawing(run.topology).scene()["storage"] == "storage: 1 kB/s shared"
