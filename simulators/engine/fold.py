"""Which ranks do the same work, so that one of them can be simulated in place of all."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from simulators import phrases, units
from simulators.arrays import Array
from simulators.engine.agreement import listed
from simulators.errors import InvalidWorldSize, NotSupported
from simulators.faults.base import Fault, OnMessage
from simulators.faults.injection import Injection
from simulators.faults.ranks import RankFault

ADVICE = "Give fold= the shape of the program's own mesh, or run without it."


class Fold:
    """The ranks of a mesh, in classes of those that do the same work.

    Each place along the first axis is a class, as each stage of a pipeline is. A rank that a fault
    strikes is a class of its own. It holds up the ranks that share a group with it, and they hold
    up others, so each of its coordinates is kept apart throughout the mesh.

    Attributes:
        representatives: For each rank, the lowest rank of its class, which is the one simulated.
        simulated: Those ranks, in order.
    """

    def __init__(self, shape: Sequence[int], struck: Iterable[int] = ()) -> None:
        coordinates, struck = np.indices(shape).reshape(len(shape), -1), list(struck)
        for along in coordinates[1:]:
            is_folded = ~np.isin(along, along[struck])
            along[is_folded] = along[is_folded].min(initial=len(along))
        self._of = np.asarray(np.ravel_multi_index(tuple(coordinates), shape))
        self.representatives: list[int] = self._of.tolist()
        self.simulated: list[int] = np.unique(self._of).tolist()

    def simulated_among(self, members: Sequence[int]) -> list[int]:
        """Return the members of a group that are representatives."""
        return [rank for rank in members if self.representatives[rank] == rank]

    def siblings(self, members: Sequence[int]) -> Array:
        """Return a group and those that the other ranks of its classes have in its place.

        In a mesh they are the same group, shifted along the other axes. Each is one row.
        """
        group = np.array(members)
        classes = self._of[group]
        is_left = np.isin(self._of, classes)
        rows = []
        for start in np.flatnonzero(self._of == classes[group.argmin()]).tolist():
            if is_left[start]:
                row = group - group.min() + start
                if row.max() >= len(is_left) or (self._of[row] != classes).any():
                    break
                rows.append(row)
                is_left[row] = False
        if is_left.any() or not np.isin(classes, group).all():
            raise NotSupported(
                f"The group {listed(members)} does not lie along the axes of the folded mesh, so "
                f"the groups of the other ranks cannot be told from it. {ADVICE}"
            )
        return np.array(rows)

    def sibling_messages(self, members: Sequence[int], src: int, dst: int) -> Array:
        """Return a row of sender and receiver for each message that this one stands for.

        Each rank of the sender's class sends equally many places on in its own group.
        """
        groups = self.siblings(members)
        onward = np.roll(groups, members.index(src) - members.index(dst), axis=1)
        sends = self._of[groups] == self._of[src]
        if (sends != (self._of[onward] == self._of[dst])).any():
            raise NotSupported(
                f"A message from rank {src} to rank {dst} cannot be folded, since the ranks that "
                "those two stand for do not pair off. Where a fault strikes a ring, run without "
                "fold=."
            )
        return np.stack([groups[sends], onward[sends]], axis=1)

    def __str__(self) -> str:
        simulated = phrases.ranks(self.simulated, "was", "were")
        return (
            f"The run is folded: only {simulated} simulated. Each of the other ranks is taken to "
            "make the same calls, with the same values, as the one that stands for it."
        )


def fold_for(shape: Any, world_size: int, injections: Sequence[Injection[Fault]]) -> Fold:
    """Check the `fold=` of a run, and keep the ranks apart that its faults concern."""
    if not isinstance(shape, tuple | list | np.ndarray):
        raise TypeError(
            f"fold is the shape of a mesh, such as (1, {world_size}) if all ranks do the same "
            f"work, not {shape!r:.60}."
        )
    shape = tuple(units.whole(size, "Each size in fold") for size in shape)
    if min(shape, default=0) < 1 or math.prod(shape) != world_size:
        message = f"fold={shape} does not fit {phrases.counted(world_size, 'rank')}. Its sizes "
        message += "must be positive, and their product the number of ranks."
        raise InvalidWorldSize(world_size, message=message)
    struck = []
    for injection in injections:
        fault = injection.fault
        if not isinstance(fault, RankFault) or isinstance(fault.trigger, OnMessage):
            raise NotSupported(
                f"{injection.given!r} concerns a link or a message, and a folded run takes only "
                "the faults of ranks. Run without fold=."
            )
        struck += [fault.rank, fault.rank if injection.caller is None else injection.caller]
    return Fold(shape, struck)
