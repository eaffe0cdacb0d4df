"""What the coordinator tells a host, and what the host answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from simulators.arrays import Array
from simulators.collectives.payload import Payload
from simulators.collectives.plan import Plan
from simulators.engine.message_triggers import FaultSite
from simulators.engine.protocol import Exit, Request, Wakeup
from simulators.errors import SimulatorError
from simulators.runtime.corruption import CorruptedResults
from simulators.runtime.settings import RunSettings
from simulators.runtime.source_lines import Cells
from simulators.trace.record import Record


class Start(NamedTuple):
    """Set up a block of ranks. The frames of the program follow this command."""

    host: int
    edges: Sequence[int]  # host i has the ranks from edges[i] up to edges[i + 1]
    settings: RunSettings
    cells: Cells


class Delivery(NamedTuple):
    """Take part in moving the values of one collective or message."""

    number: int
    members: Sequence[int]
    calls: Mapping[int, int]  # of this host's members, by rank
    plan: int
    payload: Payload
    built_in: bool
    keep: bool
    sites: Sequence[FaultSite]


@dataclass
class TakeTurn:
    """Take part in these deliveries, which all hosts do in one order, and then wake these ranks."""

    plans: dict[int, Plan] = field(default_factory=dict)  # those that are new to this host
    deliveries: list[Delivery] = field(default_factory=list)
    starts: Mapping[int, float] = field(default_factory=dict)  # of faults that have been set off
    wakeups: list[Wakeup] = field(default_factory=list)


class Commit(NamedTuple):
    """Commit the checkpoint that this rank's group has written in the background."""

    rank: int


class Finish(NamedTuple):
    """Unwind the ranks, and report."""

    now: float
    halted: Mapping[int, float]
    until: float
    culprit: int | None


class Quit(NamedTuple):
    """The run is over, however far it has got."""


@dataclass
class Answer:
    """A host's answer to any command. It has only what is new since the last one."""

    requests: list[Request] = field(default_factory=list)
    record: Record = field(default_factory=Record)  # what is new in it
    printed: Mapping[int, str] = field(default_factory=dict)
    echoes: Sequence[str] = ("", "")  # for sys.stdout and sys.stderr
    samples: dict[int, Array] = field(default_factory=dict)  # these three by delivery
    outcomes: dict[int, CorruptedResults] = field(default_factory=dict)
    overflows: set[int] = field(default_factory=set)
    stopped: Exit | None = None  # by the wall timeout
    in_a_rank: bool = False  # and not just between two
    report: Any = None
    refusal: SimulatorError | None = None  # why a commit has failed
    injections: Mapping[int, tuple[float | None, int]] = field(default_factory=dict)
    broken: BaseException | None = None  # what keeps the host itself from going on
