"""What `sim.run` hands to a backend."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from simulators.engine.fold import Fold
from simulators.network.topology import Topology
from simulators.runtime.settings import RunSettings


@dataclass(frozen=True)
class Launch:
    """All that a backend needs to make a run."""

    program: Callable[..., Any]
    args: Sequence[Any]
    settings: RunSettings
    topology: Topology
    hosts: int | None = None  # how many processes were asked for
    client: Any = None
    fold: Fold | None = None

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self.settings.world_size

    def local_hosts(self) -> int:
        """Return how many processes to start: by default one for each core, from 2 up to 8."""
        return min(self.hosts or min(max(os.cpu_count() or 1, 2), 8), self.world_size)
