"""One collective on one machine, as the explorer's controls describe them."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from lab.scenes.costs import costs, schedule
from lab.scenes.network import Drawing
from lab.scenes.playback import playback
from lab.scenes.schema import Scene
from simulators import Topology, units
from simulators.collectives.planner import CollectivePlanner
from simulators.network.presets import PRESETS
from simulators.network.topology import preset_for, reducing_switches
from simulators.trace.record import Record, Transfer, TransferSpec


def _torus(ranks: int, bandwidth: float, latency: float) -> Topology:
    rows = max(n for n in range(1, math.isqrt(ranks) + 1) if ranks % n == 0)
    return Topology.torus((rows, ranks // rows), bandwidth, latency)


def _cluster(ranks: int, bandwidth: float, latency: float) -> Topology:
    """Make nodes of up to 4 GPUs and one NIC each. The figures are those of the NICs."""
    gpus = max(n for n in (1, 2, 3, 4) if ranks % n == 0 and n < ranks)
    network: dict[str, Any] = {"nic_bandwidth": bandwidth, "nic_latency": latency}
    return Topology.cluster(ranks // gpus, gpus, nics_per_node=1, **network)


SHAPES: dict[str, Callable[[int, float, float], Topology]] = {
    "switch": Topology.switch,
    "ring": Topology.ring,
    "full": Topology.full,
    "torus": _torus,
    "cluster": _cluster,
}


def exploration(
    collective: str,
    algorithm: str,
    topology: str,
    ranks: int,
    size: float,
    bandwidth: float,
    latency: float,
    versus: str | None,
) -> Scene:
    """Build the explorer's whole scene from the values of its controls."""
    planner, drawing = _machine(topology, ranks, bandwidth, latency)
    if topology in PRESETS:
        network = planner.topology
        bandwidth, latency = network.bandwidth(0, ranks - 1), network.latency(0, ranks - 1)
    names = planner.candidates(collective)
    note = "" if algorithm in (*names, "auto") else f" ({_lack(algorithm, planner.topology)})"
    timed = schedule(planner, collective, "auto" if note else algorithm, size)
    if versus not in (*names, "auto", None):
        note, versus = f"{note} ({_lack(versus, planner.topology)})", None
    # The values would not change the time, so gigabytes need not be allocated to see it.
    record = Record(transfers=[Transfer(TransferSpec.of(timed), 0.0, timed.time, (), None)])
    return {
        "title": f"{timed.plan.name} {collective} of {units.show_size(size)} on {ranks} ranks "
        f"({topology}): {units.show_seconds(timed.time)}{note}",
        "window": (0, timed.time),
        "panels": ["costs", "network", "grid"],
        "costs": costs(planner, names, timed, versus, size, bandwidth, latency),
        "network": drawing.scene(ranks),
        "playback": playback(record, drawing, (0, timed.time), 0),
        "focus": 0,
    }


def _lack(algorithm: str | None, topology: Topology) -> str:
    """Say why an algorithm cannot run on a topology."""
    if algorithm == "in_switch" and not reducing_switches(topology):
        return "in_switch needs switches that can reduce, as on dgx-h100"
    return f"{algorithm} needs full nodes"


@lru_cache(maxsize=16)
def _machine(
    name: str, ranks: int, bandwidth: float, latency: float
) -> tuple[CollectivePlanner, Drawing]:
    if name in PRESETS:
        topology = preset_for(name, ranks)
    else:
        topology = SHAPES[name](ranks, bandwidth, latency)
    return CollectivePlanner(topology, range(ranks)), Drawing(topology)
