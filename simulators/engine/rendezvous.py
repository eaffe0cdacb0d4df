"""Calls that belong together: one collective on all members of a group, or a send and its receive.

As in MPI and NCCL, nothing marks the calls of one collective as belonging together. The nth call of
each member simply meets the nth call of all the others.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from simulators.calls import Call
from simulators.collectives.planner import CollectivePlanner
from simulators.engine.clock import Event
from simulators.engine.faulty_network import FaultyFlow
from simulators.engine.flow import Flow
from simulators.engine.protocol import Reply
from simulators.errors import SimulatorError


@dataclass(slots=True, eq=False)
class PostedCall:
    """A call that the engine has received, with what has become of it so far."""

    call: Call
    peer: int | None  # that of the call or, once a receive from any source is matched, its sender
    timeout: float  # that of the call, unless a member has changed the group's
    rendezvous: "Rendezvous | None" = None
    finished: bool = False
    finished_at: float = 0.0
    moved: tuple[float, float] | None = None  # the start and the end of a collective's transfer
    reply: Reply = None
    is_watched: bool = False  # see `protocol.WatchCall`
    expiry: Event | None = None  # the timeout of an RPC


@dataclass(slots=True, eq=False)
class Rendezvous:
    """The calls that make up one collective or one message. Its transfer starts when all are in."""

    members: Sequence[int]
    number: int = 0  # among its group's collectives, from 1
    posted: dict[int, PostedCall] = field(default_factory=dict)  # by rank, in order of arrival
    flow: Flow | FaultyFlow | None = None
    _first_absent: int = 0  # all members before this position are known to have arrived

    @property
    def complete(self) -> bool:
        """Whether every member has made its call."""
        return len(self.posted) == len(self.members)

    def awaited_by(self, call: Call) -> int | None:
        """Return whom a caller waited for: the last rank to arrive, or one that never did."""
        if len(self.posted) == len(self.members):
            last = next(reversed(self.posted.values())).call
            return last.rank if last.time > call.time else None
        while self.members[self._first_absent] in self.posted:
            self._first_absent += 1
        return self.members[self._first_absent]

    def in_order(self) -> list[PostedCall]:
        """Return the calls that have arrived, in the order of the members."""
        return [self.posted[rank] for rank in self.members if rank in self.posted]

    def calls(self) -> list[Call]:
        """Return the same without the engine's notes."""
        return [self.posted[rank].call for rank in self.members if rank in self.posted]


class CollectiveQueue:
    """A group's collectives that have not finished, oldest first.

    A rank that makes async calls may have joined several before a slower rank joins the first.
    """

    def __init__(self, members: Sequence[int]) -> None:
        self.members = members
        self.open: deque[Rendezvous] = deque()
        self.last_agreed: Call | None = None  # for the error message, should the next one disagree
        self._calls_made: Counter[int] = Counter()  # by rank
        self._opened = 0

    def join(self, posted: PostedCall) -> Rendezvous:
        """Add a rank's next call to the collective that it belongs to, and return that."""
        rank = posted.call.rank
        number = self._calls_made[rank] = self._calls_made[rank] + 1
        if number > self._opened:
            self._opened = number
            self.open.append(Rendezvous(self.members, number))
        rendezvous = posted.rendezvous = self.open[number - self._opened - 1]
        rendezvous.posted[rank] = posted
        return rendezvous


@dataclass(eq=False)
class Communicator:
    """The engine's side of a process group."""

    collectives: CollectiveQueue
    commits: CollectiveQueue  # of background writes, which hold up no collective
    planner: CollectivePlanner
    timeout: float | None = None  # once a member has set one
    aborted_by: SimulatorError | None = None  # after which every call on it fails
    dead: list[int] = field(default_factory=list)  # its members that have crashed


def creators_of(call: Call) -> tuple[int, ...]:
    """Return the ranks that must join a call of `new_group`. An empty tuple stands for all."""
    return call.members if call.members_only else ()
