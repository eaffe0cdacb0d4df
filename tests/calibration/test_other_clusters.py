"""Calibration on machines unlike those of the presets, and far from the logs' own size."""

import math
from dataclasses import replace

import numpy as np
import pytest

import simulators as sim
from simulators.calibration import Measurement, calibrate, evaluate

# Microseconds on 2 nodes of 8 A100s, for each doubling of size up to 1 GiB. The figures are from
# argonne-lcf/alcf-nccl-tests (385be33604cc), results_sophia/n2.g8.
ALL_REDUCE = [
    37.17, 35.17, 35.19, 35.41, 35.19, 34.9, 35.96, 37.18, 38.41, 39.91, 43.13, 44.93, 45.09, 45.76,
    46.74, 56.29, 73.21, 79.9, 85.3, 103.1, 123.8, 189.0, 295.9, 460.6, 861.4, 1428.7, 2759.0,
    5692.0, 11298.0,
]  # fmt: skip
ALL_GATHER = [77.65, 120.9, 103.2, 126.7, 165.1, 246.2, 500.2, 774.8, 1454.9, 2937.9, 5723.1]


def sophia(collective, microseconds):
    sizes = 2 ** np.arange(31 - len(microseconds), 31)
    return Measurement(collective, 16, sizes, np.array(microseconds) / 1e6, 2, "A100")


@pytest.fixture(scope="module")
def two_nodes():
    return calibrate(sophia("all_reduce", ALL_REDUCE))


def test_an_all_reduce_on_two_nodes_predicts_their_all_gather(two_nodes):
    assert evaluate(two_nodes, sophia("all_gather", ALL_GATHER)).error < 0.15


@pytest.mark.parametrize(("mebibytes", "correction"), [(16, 0.8), (64, 0.9), (512, 1)])
def test_a_tree_on_256_nodes_is_close_to_nccls_own_model(two_nodes, mebibytes, correction):
    """The figures are those of NCCL's src/graph/tuning.cc for a tree with the protocol LL128."""
    latency = (14 + 2 * (7 * 1.25 + math.log2(256) * 8.5)) * 1e-6
    bandwidth = 186e9 * 0.92 * 120 / 128 * correction
    expected = latency + 2 * mebibytes * 2**20 / bandwidth
    predicted = sim.estimate("all_reduce", mebibytes * 2**20, two_nodes.resized(256))
    assert predicted == pytest.approx(expected, rel=0.25)


def test_the_floor_of_an_all_reduce_on_an_nvswitch_is_paid_by_an_all_gather_too():
    sizes = 2 ** np.arange(3, 34)
    times = np.maximum(28e-6, 15e-6 + 1.75 * sizes / 360e9)  # the launches set the floor
    machine = calibrate(Measurement("all_reduce", 8, sizes, times, 1, "H100"))
    assert sim.estimate("all_gather", "1 MiB", machine) == pytest.approx(28e-6, rel=0.2)


def rack(ranks=72, collective="all_reduce"):
    sizes, passes = 2 ** np.arange(24, 34), 2 if collective == "all_reduce" else 1
    times = 60e-6 + passes * (ranks - 1) / ranks * sizes / 700e9
    return Measurement(collective, ranks, sizes, times, ranks // 4, "NVIDIA GB200")


def test_hosts_that_nvlink_joins_become_one_node():
    machine = calibrate(rack())
    assert (machine.nodes, machine.gpus_per_node, machine.gpu.name) == (1, 72, "b200")
    assert "NVLink is taken to join 72 GPUs" in str(machine)
    assert evaluate(machine, [rack(), rack(16)]).error < 0.15


def test_the_size_of_the_domain_can_be_given():
    assert calibrate(rack(), gpus_per_node=36).nodes == 2


@pytest.mark.parametrize(
    ("logs", "options", "cause"),
    [
        ([rack(24)], {"gpus_per_node": 16}, "24 ranks of a measurement do not fill NVLink domains"),
        ([rack(80), rack(44)], {}, "44 ranks of a measurement do not fill NVLink domains of 40"),
        ([rack(24), replace(rack(28), nodes=None)], {}, "do not fill NVLink domains of 24"),
        ([rack(24)], {"topology": sim.Topology.switch(4, "900 GB/s")}, "fewer than 24 GPUs"),
    ],
)
def test_hosts_stay_nodes_with_a_note_if_they_cannot_be_joined(logs, options, cause):
    machine = calibrate(logs, **options)
    assert (machine.world_size, machine.gpus_per_node) == (max(m.world_size for m in logs), 4)
    assert any(cause in note for note in machine.notes)


@pytest.mark.parametrize("slowdown", [1, 10])
def test_a_log_that_does_not_fill_the_domains_is_evaluated_on_its_own_hosts(slowdown):
    racks = sim.Topology.preset("gb200-nvl72", nodes=2)
    log = replace(rack(80), times=[slowdown * time for time in rack(80).times])
    report = evaluate(racks, log)
    hosts = racks.resized(20, 4)
    assert report[0]["predicted"] == sim.estimate("all_reduce", log.sizes[0], hosts)
    assert "80 ranks of a measurement do not fill NVLink domains of 72" in str(report)
    assert not evaluate(racks, rack()).notes


def test_hosts_that_nics_could_join_stay_apart_and_gpus_per_node_is_not_ignored_in_silence():
    log = rack(8)
    slow = replace(log, times=[4 * time for time in log.times])
    machine = calibrate(slow, gpus_per_node=8)
    assert (machine.nodes, machine.gpus_per_node) == (2, 4)
    assert "gpus_per_node= has no effect" in str(machine)


@pytest.mark.parametrize(
    ("card", "name"), [("NVIDIA H200", "h200"), ("NVIDIA L40S", "l40s"), ("Tesla T4", "t4")]
)
def test_compute_is_timed_as_on_the_card_that_the_logs_name(card, name):
    sizes = 2 ** np.arange(10, 31, 2)
    log = Measurement("all_reduce", 2, sizes, 1e-5 + sizes / 20e9, 1, card)
    assert calibrate(log).gpu.name == name


def test_a_rack_is_one_node_and_two_racks_use_enough_nics():
    racks = sim.Topology.preset("gb200-nvl72", nodes=2)
    assert (racks.world_size, racks.route(0, 71)[1]) == (144, "node0/switch")
    one, two = (sim.estimate("all_gather", "64 GB", racks.resized(nodes)) for nodes in (1, 2))
    assert one < two < 1.1 * one
