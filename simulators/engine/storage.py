"""Reads and writes of the storage, as transfers over two links of their own."""

import math

import numpy as np

from simulators.calls import Call
from simulators.collectives.timing import CollectiveSchedule, RoundIndex
from simulators.network.load import Load
from simulators.network.storage import SharedStorage
from simulators.trace.record import MESSAGE

SHARED_LINK = -1  # the network's links count up from 0, and the ranks' own ones down from here
INSTANT = SharedStorage(math.inf, 0.0, math.inf)


class StorageSchedule(CollectiveSchedule):
    """One read or write: a single round, over the rank's own link and the one that all share.

    So the `Network` shares the storage out as it does any link. In a folded run, the call
    `stands_for` those of a whole class of ranks.
    """

    def __init__(self, storage: SharedStorage | None, call: Call, stands_for: int) -> None:
        storage = storage or INSTANT
        self.plan, self.members = MESSAGE, (call.rank,)
        self.footprint = [SHARED_LINK, SHARED_LINK - 1 - call.rank]
        bandwidths = np.array([storage.bandwidth, storage.rank_bandwidth])
        load = Load(np.array(self.footprint), np.array([stands_for, 1.0]), bandwidths, 0.0)
        self.load = lambda _: load
        self.repeats, self.end = [1], RoundIndex(1, 0)
        self.set_times(np.array([storage.latency]), np.array([call.numel * load.seconds_per_byte]))
