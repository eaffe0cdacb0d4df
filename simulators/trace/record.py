"""The facts that a run writes down. The properties of `Run` explain each column."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from simulators.arrays import Array
from simulators.collectives.payload import Payload
from simulators.collectives.plan import Plan, Round
from simulators.collectives.timing import CollectiveSchedule, vertices_of
from simulators.network.topology import Topology
from simulators.tensors.memory import CATEGORIES
from simulators.trace.probe import Probe

MEMORY_POINTS = 1000

MESSAGE = Plan("broadcast", 2, 1, [Round(0, 1)], name="message")
"""A message is timed, counted and drawn as a plan between its two ranks."""


class CallRow(NamedTuple):
    """One rank's side of one `dist` call: a row of `Run.calls`."""

    rank: int
    call: int
    op: str
    name: str | None
    group: int
    peer: int | None
    tag: int | None
    blocking: bool
    start: float
    transfer_start: float | None
    end: float
    waited_for: int | None
    algorithm: str | None
    rounds: int
    bytes: int
    line: str
    status: str
    transfer: int | None
    error: str | None = None

    @property
    def is_storage(self) -> bool:
        """Whether it is a read or a write of the topology's storage."""
        return self.op.startswith("storage.")

    @property
    def is_local(self) -> bool:
        """Whether it has needed no other rank."""
        return self.is_storage or self.op in ("abort", "set_timeout")


class SpanRow(NamedTuple):
    """An interval of one rank's time: a row of `Run.spans`."""

    rank: int
    kind: str
    name: str
    start: float
    end: float
    depth: int
    line: str
    call: int | None
    flops: float | None = None
    phase: str | None = None
    model_time: float | None = None


class MetricRow(NamedTuple):
    """A number given to `sim.record`: a row of `Run.metrics`."""

    rank: int
    name: str
    step: int
    time: float
    value: float


class FaultAction(StrEnum):
    """What a fault did, as far as the readers of a trace need to tell faults apart."""

    CRASH = "crash"
    FREEZE = "freeze"
    HINDER_RANK = "hinder rank"  # it slowed the rank, took its memory or broke its kernels
    SLOW_LINK = "slow link"
    CUT_LINK = "cut link"
    PARTITION = "partition"
    CORRUPT = "corrupt"
    OTHER = "other"


class FaultRow(NamedTuple):
    """One effect of an injected fault: a row of `Run.faults`."""

    fault: str
    kind: str
    ranks: list[int]
    start: float | None
    end: float | None
    reached: list[int]
    effect: str
    cables: list[int]
    # A trace outlives the fault's class, so it keeps what the views need to know of that class.
    action: FaultAction
    label: str

    def columns(self) -> dict[str, Any]:
        """Return the row as `run.faults` has it."""
        return {name: getattr(self, name) for name in FAULT_COLUMNS}


FAULT_COLUMNS = ("fault", "kind", "ranks", "start", "end", "reached", "effect", "cables")


class Stuck(NamedTuple):
    """Ranks that were in the same state when the run failed."""

    ranks: tuple[int, ...]
    doing: str
    line: str | None
    waiting_for: tuple[int, ...]


class Refusal(NamedTuple):
    """A tensor for which a rank's GPU had no room. The rank may have caught the error."""

    rank: int
    time: float
    tensor: str  # its dtype and shape
    wanted: int
    used: int
    capacity: float  # at that moment, when a fault may have taken some


@dataclass(frozen=True, eq=False)
class TransferSpec:
    """A plan, the ranks that it ran on and the size of its buffer. Equal calls share one."""

    plan: Plan
    members: Sequence[int]
    payload: Payload
    durations: Sequence[float]  # of each of `plan.rounds`, once, on an idle network
    repeats: Sequence[int]
    cut: tuple[int, ...] = ()  # the cables that it had to go round
    siblings: Array | None = None  # in a folded run, the endpoints of each group that it stands for

    @classmethod
    def of(cls, timed: CollectiveSchedule) -> "TransferSpec":
        """Keep those parts of a schedule that a finished run needs."""
        times = timed.durations, timed.repeats
        return cls(timed.plan, timed.members, timed.payload, *times, timed.cut, timed.siblings)

    def endpoints(self, topology: Topology) -> Array:
        """Return the vertices of the plan's endpoints, with a row for each group that ran it."""
        if self.siblings is not None:
            return self.siblings
        return vertices_of(self.plan, topology, self.members)[None]


class Sample(NamedTuple):
    """The inputs of a small transfer, end to end, so that a view can replay the numbers."""

    inputs: Array
    reduction: str


class Transfer(NamedTuple):
    """One message or collective that crossed the network."""

    spec: TransferSpec
    start: float
    end: float
    marks: Sequence[tuple[float, float]]
    """Where other traffic held it up: how far it had got, in idle-network seconds, and when."""
    sample: Sample | None

    def round_times(self) -> Array:
        """Return when each round began, and lastly when the final one ended."""
        idle = np.cumsum([0.0, *np.repeat(self.spec.durations, self.spec.repeats)])
        progress, times = zip((0.0, self.start), *self.marks, (idle[-1], self.end), strict=True)
        return np.asarray(np.interp(idle, progress, times))


class MemoryCurve(NamedTuple):
    """The bytes that one rank holds from each time on, with a column for each category."""

    times: Array
    held: Array

    @classmethod
    def of(cls, times: Array, columns: Array, changes: Array) -> "MemoryCurve":
        """Build the curve from each change in bytes, with its time and its category's column."""
        kept = _moments_to_keep(times, np.cumsum(changes), MEMORY_POINTS)
        held = [np.cumsum(changes * (columns == i))[kept] for i in range(len(CATEGORIES))]
        return cls(times[kept], np.stack(held, axis=1))

    @property
    def peak(self) -> int:
        """The most bytes that were held at once."""
        return int(self.held.sum(axis=1).max())

    def thinned(self, most: int) -> "MemoryCurve":
        """Return the curve with at most `most` points, among which is its peak."""
        kept = _moments_to_keep(self.times, self.held.sum(axis=1), most)
        return MemoryCurve(self.times[kept], self.held[kept])


def _moments_to_keep(times: Array, total: Array, most: int) -> Array:
    """Choose the indices of up to `most` points that keep the shape of a memory curve.

    The points are divided into equal parts. Each part keeps its lowest and highest point, and both
    ends of its longest plateau.
    """
    if len(times) <= most:
        return np.arange(len(times))
    lasts, kept = np.diff(times), [0, len(times) - 1]
    for part in np.array_split(np.arange(len(lasts)), (most - 2) // 4):
        longest = part[lasts[part].argmax()]
        kept += [part[total[part].argmin()], part[total[part].argmax()], longest, longest + 1]
    return np.unique(kept)


@dataclass
class Record:
    """All that the engine and the ranks write down during a run. `Run` presents it as tables."""

    calls: list[CallRow] = field(default_factory=list)
    spans: list[SpanRow] = field(default_factory=list)
    metrics: list[MetricRow] = field(default_factory=list)
    faults: list[FaultRow] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    groups: list[Sequence[int]] = field(default_factory=list)
    stuck: list[Stuck] = field(default_factory=list)
    memory: dict[int, MemoryCurve] = field(default_factory=dict)  # of the ranks that had tensors
    refusals: list[Refusal] = field(default_factory=list)  # by rank, and then in order
    sources: dict[str, str] = field(default_factory=dict)  # the code on each line that is named
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set: see `Run.notes`
    op_costs: str = "roofline"  # as given to `sim.run`
    representatives: list[int] = field(default_factory=list)  # of each rank, if the run is folded
    probe: Probe | None = None

    def class_sizes(self) -> Callable[[int], int]:
        """Return a function that says for how many ranks the rows of a simulated rank stand."""
        sizes = Counter(self.representatives)
        return lambda rank: sizes.get(rank, 1)

    def simulated(self, world_size: int) -> Sequence[int]:
        """Return the ranks that have rows, in order. Unless the run is folded, that is all."""
        return sorted(set(self.representatives)) or range(world_size)

    def representative(self, rank: int) -> int:
        """Return the rank that was simulated in place of this one, which may be itself."""
        return self.representatives[rank] if self.representatives else rank

    def close(self, time: float) -> None:
        """Order the rows by simulated time, and forget what ranks that ran ahead did after it."""
        self.calls.sort(key=lambda row: (row.start, row.rank, row.call))
        self.spans = [
            row if row.end <= time else row._replace(end=time)
            for row in self.spans
            if row.start <= time
        ]
        self.spans.sort(key=lambda row: (row.start, row.rank, row.depth))
        self.metrics = [row for row in self.metrics if row.time <= time]
        self.metrics.sort(key=lambda row: (row.time, row.rank))
