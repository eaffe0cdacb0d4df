"""What all the ranks in one process have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, TextIO

from greenlet import getcurrent, greenlet

from simulators.calls import SharedDistState
from simulators.engine.protocol import Request
from simulators.faults.ranks import RankFault
from simulators.op_costs.figures import assumption_for
from simulators.op_costs.kernels import KernelTimes
from simulators.op_costs.work import Work, flops_of
from simulators.runtime.file_log import FileLog
from simulators.runtime.gpu_memory import CycleCollector, RankMemory
from simulators.runtime.settings import RunSettings
from simulators.runtime.source_lines import SourceLines
from simulators.trace.record import Record
from simulators.warnings.log import WarningLog


@dataclass(eq=False)
class HostState:
    """The part of `LocalRanks` that each of its ranks reads and writes."""

    settings: RunSettings
    record: Record
    lines: SourceLines
    files: FileLog
    collector: CycleCollector
    is_shared: Callable[[Any], bool]  # whether an array is one that all ranks read
    echo_to: Sequence[TextIO] | None = None  # where the ranks' stdout and stderr are shown
    hub: greenlet = field(default_factory=getcurrent)  # to which a rank switches when it parks
    outbox: list[Request] = field(default_factory=list)  # for the engine
    memories: dict[int, RankMemory] = field(default_factory=dict)  # of the ranks with tensors
    warnings: WarningLog = field(default_factory=WarningLog)

    @cached_property
    def dist(self) -> SharedDistState:
        """What `dist` knows of the run."""
        settings = self.settings
        return SharedDistState(settings.gpus_per_node, settings.has_storage, settings.is_folded)

    @cached_property
    def keeps_in_step(self) -> bool:
        """Whether no rank may run ahead, lest it come to a real file before one that was late."""
        faults = (each.fault for each in self.settings.injections)
        return any(isinstance(f, RankFault) and f.freezes and not f.hangs for f in faults)

    @property
    def is_measured(self) -> bool:
        """Whether ops cost what they do on a real GPU."""
        return self.settings.op_costs == "measured"

    @cached_property
    def kernels(self) -> KernelTimes | None:
        """The times of real kernels on the ranks' GPU, or None if ops are timed by the roofline."""
        if not self.is_measured:
            return None
        if assumed := assumption_for(self.settings.gpu):
            self.record.notes[assumed] = None
        return KernelTimes(self.settings.gpu)

    @cached_property
    def op_seconds(self) -> Callable[[Work, float, int, bool], float]:
        """The function that times an op on the GPU. A model repeats few shapes, so it remembers."""
        gpu, kernels = self.settings.gpu, self.kernels

        @lru_cache(maxsize=4096, typed=True)
        def seconds(work: Work, nbytes: float, itemsize: int, allows_tf32: bool) -> float:
            if kernels and nbytes:  # with no bytes to move, there is no kernel
                return kernels.seconds(work, nbytes, itemsize, allows_tf32)
            return gpu.roofline(flops_of(work), nbytes, itemsize)

        return seconds
