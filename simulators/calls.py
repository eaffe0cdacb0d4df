"""A `dist` call as plain data. This is all that the engine learns of it: it never sees a value."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from simulators.arrays import Array

WORLD = 0  # the number of the group of all ranks
SIZES = "(sizes)"  # the name of the call with which an object collective begins
PICKLES = "(pickles)"  # that of the message which follows the sizes in `send_object_list`
MONITORED = "(monitored)"  # that of a monitored barrier, which must not meet a plain one
INNER_NAMES = (None, SIZES, PICKLES, MONITORED)  # no user gave them, so no error shows them
MESSAGE_KINDS = frozenset({"send", "recv", "probe"})
STORAGE_KINDS = frozenset({"write", "read", "commit"})
LOCAL_KINDS = frozenset({"write", "read", "abort", "set_timeout"})  # they need no other rank


class StoreRequest(NamedTuple):
    """A method of `engine.store.KeyValueStore`, to be called once all of `needs` are there."""

    method: str
    arguments: tuple[Any, ...]
    needs: tuple[str, ...] = ()


@dataclass(slots=True, eq=False)
class Call:
    """The description of one call by one rank. All ranks in it are global ranks.

    A `dist` function fills it in, and from then on nothing changes it. The engine keeps its own
    notes in a `PostedCall`.
    """

    rank: int
    index: int  # how many calls this rank has made before
    time: float
    op: str  # as the user wrote it, such as "isend" or "all_gather_object"
    kind: str  # what it does: a collective, "barrier", "new_group", "store", or a kind above
    line: str
    group: int
    timeout: float
    blocking: bool = True
    has_own_timeout: bool = False  # which the group's `set_timeout` leaves alone
    peer: int | None = None  # the other end of a message, or the root of a collective
    tag: int | None = None
    name: str | None = None
    like_mpi: bool = False  # it is matched by MPI's rules, and errors advise in MPI's words
    buffered: bool = False  # a send that its rank never waits for, and that outlives the rank
    is_rpc: bool = False  # a message of any size, whose timeout runs whether or not its rank waits
    reply_call: int = -1  # of an RPC's request: the index of the receive that fails if it does

    # Its buffers.
    dtype: np.dtype[Any] = np.dtype(np.uint8)  # noqa: RUF009 (a dtype is immutable)
    storage: str = "cpu"  # the kind of device that they are on
    shape: tuple[int, ...] = (0,)  # of the one buffer on which all members must agree
    numel: int = 0  # of the whole collective or message
    checksummed: bool = False  # even in a run without checksums

    # Collectives only.
    reduction: str | None = None
    algorithm: Any = "auto"  # a name, or a `collectives.Plan`
    splits: tuple[Array, Array] | None = None  # of an all-to-all: elements to and from each member

    # New groups only.
    members: tuple[int, ...] = ()
    members_only: bool = False  # whether only its members make the call, and not every rank

    request: StoreRequest | None = None  # for the key-value store only

    @property
    def is_message(self) -> bool:
        """Whether this is a send, a receive, or a probe that only looks at a send."""
        return self.kind in MESSAGE_KINDS

    @property
    def is_listening(self) -> bool:
        """Whether this is a receive with which an idle RPC thread takes anybody's request."""
        return self.is_rpc and self.peer is None

    @property
    def has_any_size(self) -> bool:
        """Whether the receiver learns what was sent, and sees by itself to the room for it."""
        return self.like_mpi or self.is_rpc

    @property
    def family(self) -> str:
        """What `faults.OnCall` counts it as."""
        return "shrink_group" if self.op == "shrink_group" else self.kind

    @property
    def title(self) -> str:
        """What an error calls it. A rank waits for a listening receive only for want of another."""
        if self.is_rpc:
            return "Future.wait" if self.is_listening else f"RPC {self.name}"
        return self.op

    @property
    def is_storage(self) -> bool:
        """Whether this reads or writes the storage, or commits what a group has written."""
        return self.kind in STORAGE_KINDS

    @property
    def is_on_group(self) -> bool:
        """Whether it communicates on its group, and so cannot once that has been aborted."""
        return not (self.kind in LOCAL_KINDS or self.kind == "new_group" or self.request)

    @property
    def channel(self) -> object:
        """What a send and its receive must share: the tag or, for objects, the inner name."""
        return self.name if self.name in (SIZES, PICKLES) else self.tag


class NcclMessage(NamedTuple):
    """How a send or a receive was made on a group that asked for NCCL."""

    is_batched: bool  # by `batch_isend_irecv`
    is_eager: bool  # the group was given a `device_id`, so its ranks connected when it was made


@dataclass(slots=True, eq=False)
class SharedDistState:
    """What `dist` remembers for all ranks of one run. It also marks that run's groups."""

    gpus_per_node: int
    has_storage: bool
    is_folded: bool
    in_set_loop: dict[str, bool] = field(default_factory=dict)  # by the line of a collective


class BackgroundWrite(Protocol):
    """A checkpoint that is being written while its rank goes on. See `dist/storage.py`."""

    def commit(self) -> None:
        """Make it the current one. The host calls this, when the engine says that it is time."""

    def wait(self) -> None:
        """Block until it has been committed, or raise the error that it has ended in."""

    def close(self) -> None:
        """Let go of what it holds, however far it has got."""


@dataclass(slots=True)
class DistState:
    """What `dist` remembers on one rank from call to call."""

    timeout: float
    run: SharedDistState
    calls_made: int = 0
    default_group: Any = None  # a `ProcessGroup`, once the world has been shrunk
    background: BackgroundWrite | None = None  # until the rank has learnt how it ended
    has_initialized: bool = False  # by the optional `init_process_group`
    has_joined_rpc: bool = False
    rpc_agent: Any = None  # from `init_rpc` until `shutdown`
    nccl_groups: dict[int, bool] = field(default_factory=dict)  # with `is_eager` for each
    nccl_messages: dict[int, NcclMessage] = field(default_factory=dict)  # by the call's index
