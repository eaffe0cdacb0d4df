"""Messages between two ranks. They match in order, for each group, source, destination and tag."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from simulators import units
from simulators.buffers import Buffer
from simulators.calls import Call
from simulators.dist.arguments import Data, buffer
from simulators.dist.caller import Caller, ProcessGroup
from simulators.dist.work import Work
from simulators.errors import SelfSend


def send(
    tensor: Data,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    """Send `tensor` to rank `dst`, and block until it has been received.

    Messages match first in, first out, for each group, source, destination and tag. The receiver's
    buffer needs the same dtype and number of elements.

    Raises:
        Deadlock: If no receive can ever match it, as when both ranks send first.
        SelfSend: If `dst` is this rank.

    Example:
        >>> def program(rank):
        ...     x = sim.tensor([7 if rank == 0 else 0])
        ...     dist.send(x, dst=1) if rank == 0 else dist.recv(x, src=0)
        ...     return x.item()
        >>> sim.run(program, 2).results
        [7, 7]
    """
    message(Caller("send", group), tensor, dst, group_dst, tag)


def recv(
    tensor: Data,
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_src: int | None = None,
) -> int:
    """Receive a message into `tensor`, and return the rank that sent it.

    Without `src` it takes the earliest send, and of simultaneous ones that of the lowest rank.

    Example:
        >>> def program(rank):
        ...     if rank == 0:
        ...         return [dist.recv(sim.zeros(1)) for _ in range(2)]
        ...     sim.compute(3 - rank)
        ...     dist.send(sim.ones(1), dst=0)
        >>> sim.run(program, 3).results
        [[2, 1], None, None]
    """
    return int(message(Caller("recv", group), tensor, src, group_src, tag))


def isend(
    tensor: Data,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Work:
    """Start a `send`, and return its `Work` at once.

    Leave `tensor` alone until you have waited for it.

    Example:
        >>> def program(rank):
        ...     received = sim.tensor([-1])
        ...     work = dist.isend(sim.tensor([rank]), dst=(rank + 1) % 3)
        ...     dist.recv(received, src=(rank - 1) % 3)
        ...     work.wait()
        ...     return received.item()
        >>> sim.run(program, 3).results
        [2, 0, 1]
    """
    work: Work = message(Caller("isend", group), tensor, dst, group_dst, tag)
    return work


def irecv(
    tensor: Data,
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Work:
    """Start a `recv`, and return its `Work` at once.

    `tensor` is filled when you wait for it.
    """
    work: Work = message(Caller("irecv", group), tensor, src, group_src, tag)
    return work


@dataclass(frozen=True, eq=False)
class P2POp:
    """An `isend` or an `irecv`, with its arguments, for `batch_isend_irecv` to start.

    Attributes:
        op: The function `dist.isend` or `dist.irecv`.
        peer: The global rank at the other end. `group_peer` counts within `group` instead.
    """

    op: Callable[..., Work]
    tensor: Data
    peer: int | None = None
    group: ProcessGroup | None = None
    tag: int = 0
    group_peer: int | None = None

    def __post_init__(self) -> None:
        if self.op not in (isend, irecv):
            raise TypeError(f"A P2POp takes dist.isend or dist.irecv, not {self.op!r}.")


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    """Start several sends and receives together, and return a `Work` for each.

    On NCCL, this is the safe way for a rank to send and receive at the same time.

    Example:
        >>> def program(rank):
        ...     received = sim.tensor([-1])
        ...     send = dist.P2POp(dist.isend, sim.tensor([rank]), (rank + 1) % 3)
        ...     receive = dist.P2POp(dist.irecv, received, (rank - 1) % 3)
        ...     for work in dist.batch_isend_irecv([send, receive]):
        ...         work.wait()
        ...     return received.item()
        >>> sim.run(program, 3).results
        [2, 0, 1]
    """
    if not isinstance(p2p_op_list, list | tuple) or {*map(type, p2p_op_list)} - {P2POp}:
        raise TypeError("batch_isend_irecv takes a list of dist.P2POp.")
    return [
        message(Caller(p.op.__name__, p.group), p.tensor, p.peer, p.group_peer, p.tag, True)
        for p in p2p_op_list
    ]


def message(
    me: Caller,
    tensor: Data | Buffer,
    peer: int | None,
    group_peer: int | None,
    tag: int,
    is_batched: bool = False,
) -> Any:
    """Make the send or the receive that `me.op` names."""
    kind = me.op.removeprefix("i")
    sending = kind == "send"
    data = [buffer(me, tensor, written=not sending)]
    if sending or peer is not None or group_peer is not None:
        peer = me.peer("dst" if sending else "src", peer, group_peer)
    call = describe_message(me, kind, data[0], peer, tag, async_op=me.op != kind)
    inputs, outputs = (data, []) if sending else ([], data)
    return me.issue(call, inputs, outputs, is_batched)


def describe_message(
    me: Caller, kind: str, data: Buffer, peer: int | None, tag: int, async_op: bool
) -> Call:
    """Return the description of a send to, or a receive from, the global rank `peer`."""
    if peer == me.rank.rank or me.size == 1:
        text = f"{me} has itself as the peer. Within one rank, copy the array instead."
        raise SelfSend(me.rank.rank, message=text)
    call = me.describe(kind, async_op)
    call.peer, call.tag = peer, units.whole(tag, "tag")
    call.shape, call.numel = data.shape, data.size
    return call
