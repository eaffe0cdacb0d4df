"""Who am I, who else is there, and groups of some of them."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from simulators import context, units
from simulators.calls import WORLD
from simulators.dist import nccl
from simulators.dist.caller import Caller, DefaultGroup, ProcessGroup
from simulators.errors import InvalidRank, InvalidWorldSize, RankError

_WORLD = DefaultGroup(WORLD, (), 0, None, None)


class _OnRanksOnly:
    """A class attribute that is the default group on a rank, and None anywhere else."""

    def __get__(self, *_: object) -> ProcessGroup | None:
        return _WORLD if is_initialized() else None


class group:
    """Holds `dist.group.WORLD`, which is the group of all ranks, and None outside a run."""

    WORLD = _OnRanksOnly()


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: units.Duration | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: Any = None,
    group_name: str = "",
    pg_options: Any = None,
    device_id: Any = None,
) -> None:
    """Check `world_size` and `rank`, and set this rank's `timeout` for calls.

    The call is optional, since simulated ranks start connected. With `backend="nccl"`, calls that
    NCCL would refuse, mix up or hang in get a warning. `device_id` matters only to those warnings,
    and the other arguments are ignored.
    """
    me = Caller("init_process_group", None)
    if world_size not in (-1, me.size):
        message = f"{me} has world_size={world_size}, but the run has {me.size} ranks."
        raise InvalidWorldSize(world_size, message=message)
    if rank not in (-1, me.position):
        raise InvalidRank(
            rank, me.size, message=f"{me} has rank={rank}. Pass the rank's own number."
        )
    me.rank.dist.has_initialized = True
    nccl.choose_backend(me.rank, WORLD, backend, device_id)
    if timeout is not None:
        me.rank.dist.timeout = units.seconds(timeout, "timeout") or me.rank.dist.timeout


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Do nothing but check `group`, since groups end with the run."""
    Caller("destroy_process_group", group, member=False)


def is_available() -> bool:
    """Return True, as a build of PyTorch with distributed support does."""
    return True


def is_initialized() -> bool:
    """Return whether this code is running on a rank."""
    return context.running.get() is not None


def get_backend(group: ProcessGroup | None = None) -> str:
    """Return the `backend` that was given to `sim.run`, such as "simulated"."""
    return Caller("get_backend", group, member=False).rank.backend


def get_rank(group: ProcessGroup | None = None) -> int:
    """Return this rank's number within the group, or -1 if it is not a member.

    Example:
        >>> sim.run(lambda rank: dist.get_rank(), 3).results
        [0, 1, 2]
    """
    return Caller("get_rank", group, member=False).position


def get_world_size(group: ProcessGroup | None = None) -> int:
    """Return the number of ranks in the group, or -1 if this rank is not a member.

    Example:
        >>> sim.run(lambda rank: dist.get_world_size(), 3).results
        [3, 3, 3]
    """
    me = Caller("get_world_size", group, member=False)
    return me.size if me.position >= 0 else -1


def get_global_rank(group: ProcessGroup | None, group_rank: int) -> int:
    """Return the global rank of the group's member number `group_rank`."""
    return Caller("get_global_rank", group, member=False).peer("rank", None, group_rank)


def get_group_rank(group: ProcessGroup | None, global_rank: int) -> int:
    """Return the number within the group of the member whose global rank is `global_rank`."""
    me = Caller("get_group_rank", group, member=False)
    return me.members.index(me.peer("global_rank", global_rank, None))


def get_process_group_ranks(group: ProcessGroup | None) -> list[int]:
    """Return the global ranks of the group's members, in the group's order."""
    return list(Caller("get_process_group_ranks", group, member=False).members)


def new_group(
    ranks: Iterable[int] | None = None,
    timeout: units.Duration | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: Any = None,
    sort_ranks: bool = True,
) -> ProcessGroup:
    """Make a group of some of the ranks, for the `group=` of other calls.

    Every rank must make the call, in the same order, whether it is a member or not. One that is not
    gets a group whose `rank()` is -1, where PyTorch gives a marker value.

    Args:
        ranks: The members' global ranks. The default is all ranks.
        timeout: How long a call on the group may wait, in simulated time.
        backend: With "nccl", calls that NCCL would refuse or hang in get a warning.
        use_local_synchronization: Let only the members make the call.
        sort_ranks: With False, members are numbered in the order of `ranks`.

    Raises:
        RankError: If the ranks ask for different members, or some do not make the call.

    Example:
        >>> def program(rank):
        ...     groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]  # all make both
        ...     x = sim.tensor([rank])
        ...     dist.all_reduce(x, group=groups[rank // 2])
        ...     return x.item()
        >>> sim.run(program, 4).results
        [1, 1, 5, 5]
    """
    me = Caller("new_group", None)
    members = checked_members(me, me.members if ranks is None else ranks, sort_ranks)
    return make_group(me, members, timeout, backend, use_local_synchronization, device_id)


def make_group(
    me: Caller,
    members: tuple[int, ...],
    timeout: units.Duration | None,
    backend: str | None,
    members_only: bool = False,
    device_id: Any = None,
) -> ProcessGroup:
    """Do the work of `new_group`, once its members have been checked."""
    position = members.index(me.rank.rank) if me.rank.rank in members else -1
    # Once the world has shrunk, not every rank is there to call.
    members_only = members_only or me.rank.dist.default_group is not None
    limit = None if timeout is None else units.seconds(timeout, "timeout")
    number = -1
    if position >= 0 or not members_only:
        number = create(me, members, members_only)
        nccl.choose_backend(me.rank, number, backend, device_id)
    return ProcessGroup(number, members, position, limit, me.rank.dist.run)


def shrink_group(
    ranks_to_exclude: Iterable[int],
    group: ProcessGroup | None = None,
    shrink_flags: int = 0,
    pg_options: Any = None,
) -> ProcessGroup:
    """Return the group without some ranks, so that the others can go on after a crash.

    All the ranks that stay must make the call. If it shrinks the default group, the new one takes
    that group's place. Unlike PyTorch's, it takes global ranks, and ranks keep their global
    numbers.

    Example:
        >>> def program(rank):
        ...     try:
        ...         dist.barrier()
        ...     except errors.ChannelClosed as error:
        ...         dist.shrink_group(error.ranks)
        ...     return dist.get_world_size()
        >>> sim.run(program, 3, faults=[faults.Crash(1)]).results
        [2, None, 2]
    """
    me = Caller("shrink_group", group)
    excluded = checked_members(me, ranks_to_exclude, sort=True)
    if me.rank.rank in excluded:
        raise RankError(f"{me} excludes this very rank. Only those that stay make the call.")
    members = _without(me.members, excluded)
    number = create(me, members, members_only=True)
    if me.group in me.rank.dist.nccl_groups:
        me.rank.dist.nccl_groups[number] = me.rank.dist.nccl_groups[me.group]
    shrunk = ProcessGroup(
        number, members, members.index(me.rank.rank), me.timeout, me.rank.dist.run
    )
    if group in (None, _WORLD, me.rank.dist.default_group):
        me.rank.dist.default_group = shrunk
    return shrunk


def create(me: Caller, members: tuple[int, ...], members_only: bool) -> int:
    """Wait for the other ranks that make the group, and return its number."""
    call = me.describe("new_group")
    call.members, call.members_only = members, members_only
    call.name = "local" if members_only else None  # as `run.calls` shows it
    return int(me.issue(call))


@lru_cache(maxsize=64)
def _without(members: Sequence[int], excluded: tuple[int, ...]) -> tuple[int, ...]:
    gone = set(excluded)
    return tuple(rank for rank in members if rank not in gone)


def checked_members(me: Caller, ranks: Iterable[int], sort: bool) -> tuple[int, ...]:
    """Return the ranks that were given for a group, if they can make one."""
    try:
        members, lowest, highest, distinct = _examined(
            ranks if isinstance(ranks, range) else tuple(ranks), sort
        )
    except TypeError:
        raise TypeError(
            f"{me} takes a list of ranks as whole numbers, such as [0, 1], not {ranks!r:.80}."
        ) from None
    if not members:
        raise InvalidWorldSize(0, message=f"{me} has no ranks, and needs at least one.")
    if lowest < 0 or highest >= (world := me.rank.world_size):
        wrong = lowest if lowest < 0 else highest
        message = f"{me} names rank {wrong}, but the ranks go from 0 to {world - 1}."
        raise InvalidRank(wrong, world, message=message)
    if distinct < len(members):
        raise RankError(f"{me} names a rank more than once.")
    return members


@lru_cache(maxsize=64)
def _examined(ranks: Sequence[int], sort: bool) -> tuple[tuple[int, ...], int, int, int]:
    """All ranks pass the same list. Checking and keeping it once saves p² time and memory."""
    given = [units.whole(rank, "A rank") for rank in ranks]
    members = tuple(sorted(given) if sort else given)
    return members, min(given, default=0), max(given, default=0), len(set(given))
