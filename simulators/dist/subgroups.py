"""Dividing the ranks into several groups with one call."""

from collections.abc import Iterable
from typing import Any

from simulators import units
from simulators.dist.caller import Caller, ProcessGroup
from simulators.dist.groups import checked_members, make_group
from simulators.errors import InvalidWorldSize, RankError

Subgroups = tuple[ProcessGroup | None, list[ProcessGroup]]


def new_subgroups(
    group_size: int | None = None,
    group: ProcessGroup | None = None,
    timeout: units.Duration | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
) -> Subgroups:
    """Divide `group` into groups of `group_size` neighbours, and return this rank's and all.

    The default size is that of a node. Every rank must make the call, as with `new_group`.

    Raises:
        InvalidWorldSize: If `group_size` does not divide the number of ranks.

    Example:
        >>> def program(rank):
        ...     own, _ = dist.new_subgroups(2)
        ...     return dist.get_process_group_ranks(own)
        >>> sim.run(program, 4).results
        [[0, 1], [0, 1], [2, 3], [2, 3]]
    """
    members, me = (
        Caller("new_subgroups", group, member=False).members,
        Caller("new_subgroups", None),
    )
    if group_size is None:
        group_size = min(me.rank.dist.run.gpus_per_node, len(members))
    size = units.whole(group_size, "group_size")
    if size < 1 or len(members) % size:
        message = f"{me} cannot divide {len(members):,} ranks into groups of {size:,}. Give a "
        raise InvalidWorldSize(size, message=f"{message}group_size that divides their number.")
    lists = [members[first : first + size] for first in range(0, len(members), size)]
    return _make_all(me, lists, timeout, backend)


def new_subgroups_by_enumeration(
    ranks_per_subgroup_list: Iterable[Iterable[int]],
    timeout: units.Duration | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
) -> Subgroups:
    """Make a group of each list of ranks, and return this rank's and all.

    Every rank must make the call, with the same lists. One that is in none of them gets None.

    Raises:
        RankError: If a rank is in two of the lists.

    Example:
        >>> def program(rank):
        ...     return dist.new_subgroups_by_enumeration([[0, 2], [3]])[0]
        >>> [own and own.size() for own in sim.run(program, 4).results]
        [2, None, 2, 1]
    """
    me = Caller("new_subgroups_by_enumeration", None)
    if not isinstance(ranks_per_subgroup_list, Iterable):
        raise TypeError(f"{me} takes a list of lists of ranks, such as [[0, 1], [2, 3]].")
    return _make_all(me, ranks_per_subgroup_list, timeout, backend)


def _make_all(
    me: Caller, lists: Iterable[Iterable[int]], timeout: units.Duration | None, backend: str | None
) -> Subgroups:
    checked = [checked_members(me, ranks, sort=True) for ranks in lists]
    if not checked:
        raise InvalidWorldSize(0, message=f"{me} has no groups, and needs at least one.")
    seen: set[int] = set()
    for members in checked:
        if twice := seen.intersection(members):
            raise RankError(f"{me} has rank {min(twice)} in two groups. Make those with new_group.")
        seen.update(members)
    groups = [make_group(me, members, timeout, backend) for members in checked]
    return next((each for each in groups if each.rank() >= 0), None), groups
