"""Ranks could not communicate."""

from dataclasses import dataclass

from simulators.errors.base import DistributedError


@dataclass(eq=False)
class InvalidWorldSize(DistributedError, ValueError):
    """The world is empty, over a limit or larger than its topology, or a group is empty.

    Use fewer ranks, or a larger topology from `topology.resized`.

    Attributes:
        world_size: The number of ranks that was refused.
    """

    world_size: int


@dataclass(eq=False)
class InvalidRank(DistributedError, ValueError):
    """A peer, root or member is outside the world or the group.

    The usual cause is a rank within a group where a global rank belongs. Convert it with
    `dist.get_global_rank`, or pass it as `group_src` or `group_dst`. In a ring, look for a missing
    `% world_size`.

    Attributes:
        rank: The rank that was named.
        world_size: The number of ranks to choose from.
    """

    rank: int
    world_size: int


@dataclass(eq=False)
class SelfSend(DistributedError, ValueError):
    """A rank sends to, or receives from, itself.

    A ring of one rank is the usual cause. Copy the buffer instead.

    Attributes:
        rank: That rank.
    """

    rank: int


@dataclass(eq=False)
class SizeMismatch(DistributedError, ValueError):
    """Buffers that must hold equally many elements do not.

    They may be a receive buffer and its message, the buffers of a collective's members, or an
    output and what fills it. Pad the buffers to one size, or send the size ahead.

    Attributes:
        expected: The number of elements that was needed, such as that of the receive buffer.
        got: The number that was given.
    """

    expected: int
    got: int


@dataclass(eq=False)
class TransportError(DistributedError, OSError):
    """A real socket, process or worker failed.

    It comes when a host of another backend dies or freezes, or when `faults.SocketFailure` strikes.
    Run the program on the default backend to tell its own mistakes from those of the machines.
    """

    message: str = ""


@dataclass(eq=False)
class LockPoisoned(DistributedError):
    """A group is used again after an operation on it was aborted.

    Its `__cause__` is the error that aborted the operation. The calls that are pending when a
    member calls `group.abort()` raise it too. Make a new group of the ranks that remain.
    """

    message: str = ""


@dataclass(eq=False)
class ChannelClosed(DistributedError):
    """The call needs `ranks`, which have crashed.

    Go on in a new group of the survivors, or restart from a checkpoint with `recovery.supervise`.

    Attributes:
        ranks: The crashed ranks.
    """

    message: str = ""
    ranks: tuple[int, ...] = ()


@dataclass(eq=False)
class UnsupportedOp(DistributedError, ValueError):
    """There is no such algorithm or reduction for this collective, group or dtype.

    Choose one of those that the message lists, or leave `algorithm` at "auto".
    """

    message: str = ""


class InvalidPlan(UnsupportedOp):
    """A plan is malformed, or does not compute its collective.

    It is also raised for a pipeline schedule that is incomplete or would deadlock. The message
    names the round, chunk or action to mend. `collectives.verify` and `parallel.check_schedule`
    find these without a run.
    """


@dataclass(eq=False)
class Timeout(DistributedError, TimeoutError):
    """A call waited for `ranks` past its limit of `seconds`.

    It is also raised when the run's `wall_timeout` has passed. Find out what the late ranks were
    doing, and raise the limit only if they were rightly slow.

    Attributes:
        seconds: The limit.
        ranks: The ranks that were waited for.
    """

    seconds: float
    ranks: tuple[int, ...] = ()


class Deadlock(Timeout):
    """Nothing that is pending can ever complete the call.

    A cluster would hang until its timeout. The lab raises this kind of `Timeout` at once, and says
    who waits where. The usual causes are a collective under `if rank == 0`, ranks with different
    numbers of batches, and two ranks that both send before they receive. Have all ranks make the
    same calls in the same order.

    Attributes:
        seconds: The timeout that a cluster would have waited for.
        ranks: The ranks that were waited for.

    Example:
        >>> def program(rank):
        ...     if rank == 0:
        ...         dist.barrier()
        >>> error = sim.run(program, 2, check=False).error
        >>> type(error).__name__, error.ranks
        ('Deadlock', (1,))
    """


@dataclass(eq=False)
class NoConnection(DistributedError, ConnectionError):
    """No route leads to `rank`.

    Either the topology has parts that no link joins, or a fault has cut them apart. Add a link,
    wait for the repair, or go on among the ranks that can reach each other.

    Attributes:
        rank: The rank that cannot be reached.
    """

    rank: int


@dataclass(eq=False)
class BackendUnavailable(DistributedError):
    """The backend or device is not installed, or not known.

    The device "cuda" needs CuPy and a GPU. Install what the message names, or choose a backend from
    `sim.list_backends()`.

    Attributes:
        backend: The name that was asked for.
    """

    backend: str
