"""Bytes by pair of ranks and by link, worked out from the stored plans when somebody asks."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from simulators.arrays import Array
from simulators.network.damage import without
from simulators.network.load import load_of, total_by
from simulators.network.topology import Topology
from simulators.trace.record import Transfer, TransferSpec

BATCH = 2**20


class Traffic:
    """The bytes that a run's transfers moved, in total, by pair of ranks and by link.

    The bytes are first added up for each source, destination and channel, so that each such triple
    is routed only once, however many transfers there were.
    """

    def __init__(self, transfers: Iterable[Transfer], topology: Topology) -> None:
        self._topology = topology
        self._specs = specs = Counter(transfer.spec for transfer in transfers)
        self._src, self._dst, self._channel, self._bytes = self._added_up(specs)

    def _added_up(self, specs: Mapping[TransferSpec, int]) -> tuple[Array, Array, Array, Array]:
        topology = self._topology
        vertices = topology.world_size + len(topology.fabric.graph.switches)
        keys, totals = np.zeros(0, int), np.zeros(0)
        for src, dst, channel, nbytes in _batches(specs, topology):
            sent = (src != dst) & (nbytes > 0)
            key = (channel * vertices + src) * vertices + dst
            keys, totals = total_by(np.append(keys, key[sent]), np.append(totals, nbytes[sent]))
        channel, pair = np.divmod(keys, vertices**2)
        return pair // vertices, pair % vertices, channel, totals

    def total(self) -> int:
        """Return all the bytes that were sent."""
        return int(self._bytes.sum())

    def by_pair(self) -> tuple[Array, Array, Array]:
        """Return arrays of source, destination and bytes, for the pairs of ranks with traffic."""
        size = self._topology.world_size
        ranks = np.maximum(self._src, self._dst) < size
        pairs, totals = total_by((self._src * size + self._dst)[ranks], self._bytes[ranks])
        return pairs // size, pairs % size, totals.astype(np.int64)

    def by_link(self) -> tuple[Array, Array]:
        """Return arrays of link number and bytes, for the links with traffic."""
        flows: dict[tuple[int, ...], Any] = {(): (self._src, self._dst, self._channel, self._bytes)}
        if any(cuts := {spec.cut for spec in self._specs}):
            flows = {cut: self._added_up(self._around(cut)) for cut in cuts}
        loads = [load_of(without(self._topology.fabric, cut), *flows[cut]) for cut in flows]
        links, nbytes = total_by(
            np.concatenate([load.links for load in loads]),
            np.concatenate([load.weights for load in loads]),
        )
        return links, nbytes.astype(np.int64)

    def _around(self, cut: tuple[int, ...]) -> dict[TransferSpec, int]:
        """Return the transfers that were routed around exactly these cut cables."""
        return {each: count for each, count in self._specs.items() if each.cut == cut}


def _batches(times: Mapping[TransferSpec, int], topology: Topology) -> Iterator[Array]:
    """Yield arrays with four rows: source vertex, destination vertex, channel and bytes."""
    batch, length = [], 0
    for spec, count in times.items():
        groups = spec.endpoints(topology)
        for step in spec.plan.rounds:
            nbytes = count * spec.payload.bytes_sent(step)
            columns = groups[:, step.src], groups[:, step.dst], step.channel, nbytes
            batch.append(np.stack(np.broadcast_arrays(*columns)).reshape(4, -1))
            if (length := length + len(groups) * len(step)) >= BATCH:
                yield np.concatenate(batch, axis=1)
                batch, length = [], 0
    if batch:
        yield np.concatenate(batch, axis=1)
