"""The file system to which a cluster's ranks write their checkpoints."""

import math
from dataclasses import dataclass, fields
from typing import Any

from simulators import phrases, units
from simulators.errors import TopologyError


@dataclass(frozen=True)
class SharedStorage:
    """Storage whose bandwidth all reads and writes share. `Topology.with_storage` explains it."""

    bandwidth: float
    latency: float
    rank_bandwidth: float

    @classmethod
    def of(
        cls, bandwidth: Any, latency: Any = 0, rank_bandwidth: Any = math.inf
    ) -> "SharedStorage":
        """Check the figures, which may be text with units."""
        try:
            storage = cls(
                units.bandwidth(bandwidth, "The storage's bandwidth"),
                units.seconds(latency, "The storage's latency"),
                units.bandwidth(rank_bandwidth, "The storage's rank_bandwidth"),
            )
        except ValueError as error:
            raise TopologyError(str(error)) from None
        if not (storage.bandwidth and storage.rank_bandwidth):
            raise TopologyError("The storage's bandwidths must be positive, such as '2 GB/s'.")
        if math.isinf(storage.latency):
            raise TopologyError("The storage's latency must be finite, such as '5 ms'.")
        return storage

    @classmethod
    def from_table(cls, table: Any) -> "SharedStorage":
        """Build it from the `[storage]` table of a file."""
        known = [figure.name for figure in fields(cls)]
        if not isinstance(table, dict):
            raise TopologyError("'storage' must be a table [storage], with a 'bandwidth' in it.")
        for name in table:
            if name not in known:
                raise TopologyError(
                    f"[storage] has no field {name!r}. {phrases.choices(name, known)}"
                )
        if "bandwidth" not in table:
            raise TopologyError("[storage] lacks the field 'bandwidth'.")
        return cls.of(**table)

    def __str__(self) -> str:
        text = f"{units.show_bandwidth(self.bandwidth)} shared"
        if self.rank_bandwidth < math.inf:
            text += f", at most {units.show_bandwidth(self.rank_bandwidth)} a rank"
        return text + (f", latency {units.show_seconds(self.latency)}" if self.latency else "")
