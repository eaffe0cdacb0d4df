"""Hosts that NVLink joins, as in a GB200 rack. To the simulator, such a domain is one node.

A log lists each rank's host, and does not say what joins the hosts. Only its speed can tell.
"""

from collections.abc import Sequence
from dataclasses import replace

from simulators.calibration.measurement import Measurement
from simulators.collectives.kinds import KINDS
from simulators.network.presets import GPUS_PER_RACK

LARGEST_HOST = 16  # a node with more GPUs is a domain
FASTEST_NIC = 100e9  # 800 Gb/s
GB200_NIC = 50e9


def is_too_fast_for_nics(log: Measurement) -> bool:
    """Return whether a log's hosts exchanged more than a NIC for each GPU could have carried."""
    hosts, ranks = log.nodes or 1, log.world_size
    if hosts == 1 or log.collective not in ("all_reduce", "all_gather", "reduce_scatter"):
        return False
    # Whatever the algorithm, a host must send and receive as much as a ring of the hosts does.
    least_sent = KINDS[log.collective].bus_factor(hosts)
    rate = max(least_sent * size / time for size, time in zip(log.sizes, log.times, strict=True))
    return rate > ranks / hosts * (GB200_NIC if "GB200" in (log.gpu or "") else FASTEST_NIC)


def likely_size(logs: Sequence[Measurement]) -> int:
    """Return the GPUs in a domain: an equal share of the largest log's, and at most a rack's."""
    ranks = max(log.world_size for log in logs)
    return max(size for size in range(1, GPUS_PER_RACK + 1) if ranks % size == 0)


def fills(log: Measurement, size: int) -> bool:
    """Return whether a log's ranks fit in one domain of `size` GPUs, or fill several."""
    return log.world_size <= size or log.world_size % size == 0


def regrouped(log: Measurement, size: int) -> Measurement:
    """Return a log whose nodes are domains of `size` GPUs, or as it is if it does not fill them."""
    if log.nodes is None or log.world_size >= size * log.nodes or not fills(log, size):
        return log
    return replace(log, nodes=max(log.world_size // size, 1))


def unfilled(log: Measurement, size: int) -> str:
    """Return the words for a log that does not fill domains of `size` GPUs."""
    return (
        f"the {log.world_size} ranks of {log.source or 'a measurement'} do not fill NVLink domains "
        f"of {size} GPUs"
    )
