"""Asking what a collective would cost, without running ranks."""

import math
from functools import lru_cache
from typing import TypedDict

from simulators import phrases, units
from simulators.collectives.algorithms import ALGORITHMS
from simulators.collectives.kinds import kind_of
from simulators.collectives.plan import Plan
from simulators.collectives.planner import Algorithm, CollectivePlanner, check_algorithm
from simulators.collectives.timing import CollectiveSchedule
from simulators.errors import InvalidRank, UnsupportedOp
from simulators.network.topology import Topology


class Estimate(TypedDict):
    """One algorithm's row in the result of `compare`."""

    algorithm: str
    time: float
    rounds: int
    bus_bandwidth: float
    chosen: bool


class Comparison(list[Estimate]):
    """The result of `compare`: a list of rows that prints as a table."""

    def __repr__(self) -> str:
        rows = [
            (
                row["algorithm"],
                units.show_seconds(row["time"]),
                f"{row['rounds']:,}",
                units.show_bandwidth(row["bus_bandwidth"]),
                "← auto" if row["chosen"] else "",
            )
            for row in self
        ]
        return phrases.table([("algorithm", "time", "rounds", "bus bandwidth", ""), *rows])


def estimate(
    collective: str, nbytes: units.Quantity, topology: Topology, algorithm: Algorithm = "auto"
) -> float:
    """Return the simulated seconds of one collective over all ranks of an idle network.

    It runs no ranks, but uses the same plans and the same cost model as a run.

    Args:
        collective: "all_reduce", "reduce_scatter", "all_gather", "broadcast", "reduce", "gather",
            "scatter" or "all_to_all".
        nbytes: The size of the whole buffer, as in nccl-tests: bytes, or text such as "1 GB". For
            an all-to-all it is what one rank brings.
        algorithm: A name such as "ring", or a `Plan`. The default is the quickest.

    Raises:
        UnsupportedOp: If the collective has no such algorithm on this topology, or if it joins all
            pairs of more than 4,096 ranks.

    Example:
        >>> switch = sim.Topology.switch(8, bandwidth="100 GB/s", latency="5 us")
        >>> round(sim.estimate("all_reduce", "1 GB", switch, algorithm="ring"), 5)
        0.01757
    """
    return schedule_of(collective, nbytes, topology, algorithm).time


def compare(collective: str, nbytes: units.Quantity, topology: Topology) -> Comparison:
    """Estimate each algorithm that "auto" chooses from, and list them fastest first.

    The arguments are those of `sim.estimate`. On a calibrated topology only NCCL's algorithms are
    candidates. On more than 256 ranks, those that join all pairs are left out, but for the
    "pairwise" all-to-all.

    Returns:
        A list of dicts that prints as a table. Each has `algorithm`, `time` in seconds, `rounds`,
            `bus_bandwidth` as nccl-tests defines it, and `chosen`.

    Example:
        >>> cluster = sim.Topology.preset("dgx-a100", nodes=4)
        >>> collectives.compare("all_reduce", "64 MiB", cluster)
        algorithm               time  rounds  bus bandwidth
        double_tree         1.001 ms      18     129.8 GB/s  ← auto
        ring                1.008 ms      62     128.9 GB/s
        ...
    """
    chosen = schedule_of(collective, nbytes, topology).plan.name
    bus_bytes = units.size(nbytes) * kind_of(collective).bus_factor(topology.world_size)
    rows = []
    for name in _planner(topology).candidates(collective):
        schedule = schedule_of(collective, nbytes, topology, name)
        rows.append(
            Estimate(
                algorithm=name,
                time=schedule.time,
                rounds=schedule.plan.round_count,
                bus_bandwidth=bus_bytes / schedule.time if schedule.time else math.inf,
                chosen=name == chosen,
            )
        )
    return Comparison(sorted(rows, key=lambda row: (not row["chosen"], row["time"])))


def make_plan(collective: str, algorithm: str, topology: Topology, root: int = 0) -> Plan:
    """Return a built-in algorithm's plan for all the topology's ranks, to read or to change.

    The algorithms of each collective are:

    - all_reduce: "direct", "ring", "tree", "recursive_doubling", "halving_doubling",
      "hierarchical", "double_tree" and "in_switch".
    - reduce_scatter: "direct", "ring", "halving_doubling", "pairwise" and "hierarchical".
    - all_gather: "direct", "ring", "recursive_doubling", "pairwise" and "hierarchical".
    - broadcast and reduce: "direct", "ring", "tree" and "hierarchical".
    - gather and scatter: "direct" and "tree".
    - all_to_all: "direct" and "pairwise".

    Raises:
        UnsupportedOp: For "auto", an unknown name, or an algorithm that does not suit the topology.

    Example:
        >>> plan = collectives.make_plan("broadcast", "tree", sim.Topology.switch(4))
        >>> for step in plan.unrolled():
        ...     print(step)
        <Round: 0→2 copies chunk 0>
        <Round: 0→1 copies chunk 0, 2→3 copies chunk 0>
    """
    planner = _planner(topology)
    check_algorithm(collective, algorithm, topology.world_size)
    if algorithm not in ALGORITHMS[collective]:
        raise UnsupportedOp(f"Name an algorithm. {phrases.choices('', ALGORITHMS[collective])}")
    if not 0 <= units.whole(root, "root") < topology.world_size:
        raise InvalidRank(root, topology.world_size, message=f"{topology!r} has no rank {root}.")
    return planner.plan(collective, algorithm, root if kind_of(collective).rooted else 0)


def schedule_of(
    collective: str, nbytes: units.Quantity, topology: Topology, algorithm: Algorithm = "auto"
) -> CollectiveSchedule:
    """Check the arguments of `estimate`, and return the timed plan behind its answer."""
    planner = _planner(topology)
    size = units.size(nbytes, "nbytes")
    if math.isinf(size):
        raise ValueError("nbytes must be finite.")
    root = algorithm.root if isinstance(algorithm, Plan) else 0
    check_algorithm(collective, algorithm, topology.world_size, root)
    itemsize = 1 if size % 4 else 4  # float32, as in nccl-tests, where that fits
    buffers = kind_of(collective).buffers(topology.world_size)
    return planner.schedule(collective, algorithm, root, buffers * round(size / itemsize), itemsize)


def _planner(topology: Topology) -> CollectivePlanner:
    if not isinstance(topology, Topology):
        raise TypeError(
            f"topology must be a sim.Topology, such as Topology.switch(8), not {topology!r}."
        )
    return _whole_topology_planner(topology)


@lru_cache(maxsize=4)
def _whole_topology_planner(topology: Topology) -> CollectivePlanner:
    return CollectivePlanner(topology, range(topology.world_size))
