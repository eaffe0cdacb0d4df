"""All that passes between the engine and the host on which the ranks live.

The host reports what its ranks ask for, as requests. Each has a `time`, which is the rank's own
clock and may be ahead of the engine's. The engine answers by waking ranks, and by having the host
move the values of calls that have finished.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from simulators.calls import Call
from simulators.collectives.timing import CollectiveSchedule
from simulators.engine.message_triggers import FaultSite
from simulators.errors import SimulatorError
from simulators.trace.probe import Observation
from simulators.trace.record import Sample


class Wait(NamedTuple):
    """The rank blocks until one of its async calls has finished, or for `limit` seconds.

    A rank with several CUDA streams has several clocks, and waits as early as it can, so that the
    engine does not get ahead of any. It says in `idle_from` when it runs out of other work. It is
    woken with the time at which the call finished, even if that is in the past.

    With `any_of`, it waits for the first of those calls, and the reply is only that call's index.
    """

    rank: int
    time: float
    call: int  # its index
    line: str
    limit: float | None
    may_give_up: bool = False  # then the answer is NOT_YET where it would be a deadlock
    idle_from: float | None = None
    any_of: tuple[int, ...] = ()
    began: float | None = None  # if `FinishedCalls` has cut it short, its limits count from here


class Poll(NamedTuple):
    """The rank asks whether one of its async calls has finished. The answer may be `NOT_YET`."""

    rank: int
    time: float
    call: int  # its index
    line: str
    cancels: bool = False  # a message's call that has no partner yet then finishes, with no reply


class WatchCall(NamedTuple):
    """The rank wants to hear of the end of this async call, whichever it then waits for or polls.

    The answer to that `Wait` or `Poll` is `FinishedCalls`.
    """

    rank: int
    time: float
    call: int  # its index


class Pause(NamedTuple):
    """The rank has run far ahead, and lets the engine catch up."""

    rank: int
    time: float
    stands_aside: bool = False  # it goes on only once nothing else is left to happen


class TriggerFault(NamedTuple):
    """A rank is about to make the call that a fault waits for."""

    injection: int  # its number
    time: float


class Exit(NamedTuple):
    """The rank's function has returned, or has raised `error`."""

    rank: int
    time: float
    error: BaseException | None


Request = Call | Wait | Poll | WatchCall | Pause | TriggerFault | Exit | Observation


class StoreReply(NamedTuple):
    """What the key-value store has answered."""

    value: object


class FinishedCalls(NamedTuple):
    """The watched calls that have ended, each as its index, its reply and its `Wakeup.moved`."""

    calls: "list[tuple[int, Reply, tuple[float, float] | None]]"


Reply = int | Call | StoreReply | FinishedCalls | SimulatorError | None
"""The answer to a call: the source of a message, a new group's number, or an error to raise.

A receive of an RPC, and a receive or a probe by MPI's rules, gets the send that it has matched.
"""

NOT_YET = -1
"""The reply to a poll or a wait for a call that has not finished."""


class Wakeup(NamedTuple):
    """A rank goes on from `time`, with the reply to what it asked for."""

    rank: int
    time: float
    reply: Reply
    moved: tuple[float, float] | None = None  # when the async collective that it awaited ran


class Host(Protocol):
    """What the engine needs of the place where the ranks live."""

    def resume(self, wakeups: Sequence[Wakeup]) -> list[Request]:
        """Run each of these ranks until it blocks or ends, and return what they asked for."""

    def deliver(
        self, calls: Sequence[Call], schedule: CollectiveSchedule, keep: bool
    ) -> Sample | None:
        """Move the values of calls whose transfer has arrived.

        With `keep`, also return their inputs, for the views to show.
        """

    def deliver_corrupted(
        self, calls: Sequence[Call], schedule: CollectiveSchedule, sites: Sequence[FaultSite]
    ) -> SimulatorError | None:
        """Move the values with faults on the way. Return the error if a checksum notices one."""

    def commit(self, rank: int) -> SimulatorError | None:
        """Make what this rank's group has written the checkpoint, or return why that failed."""
