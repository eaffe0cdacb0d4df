"""A `dist` call in the making: who makes it, where, and on which group."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from simulators import context, phrases, units
from simulators.buffers import Buffer
from simulators.calls import WORLD, Call
from simulators.dist import nccl
from simulators.dist.work import Work
from simulators.engine.agreement import listed
from simulators.errors import InProcessError, InvalidRank, RankError


@dataclass(frozen=True)
class ProcessGroup:
    """Some of the ranks, as one rank sees them. `dist.new_group` makes one.

    Once a call on a group has been aborted, by a mismatch, a timeout, a deadlock or `abort`, later
    calls on it raise `LockPoisoned`. Other groups, and new ones, still work.
    """

    _id: int
    _members: Sequence[int]
    _position: int
    _timeout: float | None
    _run: object = field(repr=False)

    def rank(self) -> int:
        """Return this rank's number within the group, or -1 if it is not a member."""
        return self._position

    def size(self) -> int:
        """Return the number of members."""
        return len(self._members)

    def abort(self) -> None:
        """Close the group for every member. One member makes the call, and it takes no time.

        The calls that are pending on the group, and all later ones, raise `LockPoisoned`. It says
        who aborted the group, where and when. In PyTorch, the other members hear of an abort only
        when their connections break or their timeouts run out.

        Example:
            >>> def program(rank):
            ...     if rank == 0:
            ...         sim.compute("2 s")
            ...         return dist.group.WORLD.abort()
            ...     try:
            ...         dist.barrier()
            ...     except errors.LockPoisoned:
            ...         return sim.now()
            >>> sim.run(program, 3).results
            [None, 2.0, 2.0]
        """
        me = Caller("abort", self)
        me.issue(me.describe("abort"))

    def set_timeout(self, timeout: units.Duration) -> None:
        """Change how long every member's calls on the group may wait. One member makes the call.

        A wait that is under way counts the new timeout from its own start. A call that was given a
        `timeout=` keeps that. In PyTorch, only the caller's later calls are affected.

        Example:
            >>> def program(rank):
            ...     if rank == 0:
            ...         dist.group.WORLD.set_timeout("2 h")
            ...         sim.compute("1 h")
            ...     dist.barrier()
            >>> round(sim.run(program, 2, timeout="10 min").time)
            3600
        """
        me = Caller("set_timeout", self)
        me.timeout = units.seconds(timeout, "timeout")
        if not me.timeout:
            raise ValueError(f"{me} needs a positive timeout. For none, pass 'unlimited'.")
        me.issue(me.describe("set_timeout"))

    def __deepcopy__(self, _: object) -> "ProcessGroup":
        return self

    def __repr__(self) -> str:
        return f"<ProcessGroup of {phrases.ranks(self._members)}>"


class DefaultGroup(ProcessGroup):
    """`dist.group.WORLD`. Like `group=None`, it means the default group of whoever uses it."""

    def rank(self) -> int:
        return Caller("group.WORLD.rank", None).position

    def size(self) -> int:
        return Caller("group.WORLD.size", None).size

    def __repr__(self) -> str:
        return "<ProcessGroup WORLD>"


class Caller:
    """The first step of every `dist` function: who is calling it, from which line, on which group.

    As text, it is the start of an error message. With `member=False`, the rank need not be in the
    group.
    """

    __slots__ = ("_own_timeout", "_timeout", "group", "line", "members", "op", "position", "rank")

    def __init__(self, op: str, group: ProcessGroup | None, member: bool = True) -> None:
        self.op = op
        self.rank = rank = context.running.get() or context.current(f"dist.{op}")
        self.line = rank.line(sys._getframe(2))
        self.members: Sequence[int] = range(rank.world_size)
        self.group, self.position, self._timeout = WORLD, rank.rank, rank.dist.timeout
        self._own_timeout = False
        if group is not None and type(group) is not DefaultGroup:
            self._join(group, member)
        elif rank.dist.default_group:
            self._join(rank.dist.default_group, member)

    def __str__(self) -> str:
        return f"{self.op} on rank {self.rank.rank} at {self.line}"

    @property
    def size(self) -> int:
        """The number of members of the group."""
        return len(self.members)

    @property
    def timeout(self) -> float:
        """How long the call may wait. One that is set here outranks the group's `set_timeout`."""
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._timeout, self._own_timeout = seconds, True

    def peer(self, name: str, world_rank: int | None, group_rank: int | None) -> int:
        """Return the global rank that was given as `src` or `dst`, or in their `group_` forms."""
        if (world_rank is None) == (group_rank is None):
            raise TypeError(f"{self} needs either {name}= or group_{name}=.")
        if group_rank is not None:
            if not 0 <= units.whole(group_rank, f"group_{name}") < self.size:
                message = (
                    f"{self} has group rank {group_rank}, but the group has {self.size} ranks."
                )
                raise InvalidRank(group_rank, self.size, message=message)
            return self.members[group_rank]
        peer = units.whole(world_rank, name)
        if peer in self.members:
            return peer
        if self.group == WORLD:
            hint = "To wrap around, use % dist.get_world_size()."
        else:
            guess = f": did you mean {self.members[peer]}?" if 0 <= peer < self.size else "."
            hint = f"{name} is a global rank, not a place in the group{guess}"
        raise InvalidRank(
            peer,
            self.rank.world_size,
            message=f"{self} has {name}={peer}, but the members are {listed(self.members)}. "
            + hint,
        )

    def describe(self, kind: str, async_op: bool = False) -> Call:
        """Return the description of this call, to which the function adds its own arguments."""
        rank = self.rank
        return Call(
            rank.rank, rank.dist.calls_made, rank.now, self.op, kind, self.line, self.group,
            self._timeout, not async_op, self._own_timeout,
        )  # fmt: skip

    def issue(
        self,
        call: Call,
        inputs: Sequence[Buffer] = (),
        outputs: Sequence[Buffer] = (),
        is_batched: bool = False,
    ) -> Any:
        """Make the call on these buffers. Return the engine's reply, or a `Work` if it is async."""
        rank = self.rank
        if buffers := inputs or outputs:
            call.dtype, call.storage = buffers[0].dtype, buffers[0].kind
        if self.group in rank.dist.nccl_groups:
            nccl.check(rank, call, is_batched)
        if call.blocking:
            return rank.call(call, inputs, outputs)
        return Work(rank.start(call, inputs, outputs))

    def _join(self, group: ProcessGroup, member: bool) -> None:
        if not isinstance(group, ProcessGroup):
            raise TypeError(
                f"{self}: group must come from dist.new_group(ranks), not be {group!r}."
            )
        if group._run is not self.rank.dist.run:
            raise InProcessError(
                f"{self} uses a group from another run, or one that came in a message, as that of "
                "a mesh or a DTensor can. Call dist.new_group on this rank, inside this program."
            )
        self.group, self.members, self.position = group._id, group._members, group._position
        self._timeout = group._timeout or self._timeout
        if member and self.position < 0:
            raise RankError(
                f"{self} uses the group of {phrases.ranks(self.members)}, which it is not in. "
                "Only members make calls on a group: put it under `if rank in ...`."
            )
