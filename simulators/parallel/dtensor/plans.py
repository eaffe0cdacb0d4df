"""A redistribution as data: the steps that lead from some placements to others.

A step changes the placement on one axis of the mesh, with at most one collective among the ranks
along that axis. The same steps are priced in `strategies.py`, made in `moves.py` and drawn by the
lab's view.

| From      | to Replicate | to Shard       | to Partial |
|-----------|--------------|----------------|------------|
| Replicate |              | nothing        | nothing    |
| Shard     | all_gather   | all_to_all     |            |
| Partial   | all_reduce   | reduce_scatter |            |
"""

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from simulators.errors import InvalidOperation
from simulators.parallel.dtensor.placements import (
    REPLICATE,
    Partial,
    Placement,
    Placements,
    Replicate,
    Shard,
    ShardingSpec,
)

COLLECTIVES: dict[tuple[type, type], str | None] = {
    (Replicate, Shard): None,
    (Replicate, Partial): None,
    (Shard, Replicate): "all_gather",
    (Shard, Shard): "all_to_all",
    (Partial, Replicate): "all_reduce",
    (Partial, Shard): "reduce_scatter",
}


@dataclass(frozen=True)
class RedistributionStep:
    """A change of the placement on the mesh axis `axis`, from one sharding to the next."""

    axis: int
    before: ShardingSpec
    after: ShardingSpec

    @property
    def source(self) -> Placement:
        return self.before.placements[self.axis]

    @property
    def target(self) -> Placement:
        return self.after.placements[self.axis]

    @property
    def ranks(self) -> int:
        """The size of each group that makes the collective."""
        return self.before.mesh_shape[self.axis]

    @cached_property
    def collective(self) -> str | None:
        """The name of the `dist` call, or None if each rank already has what it needs."""
        return COLLECTIVES[type(self.source), type(self.target)] if self.ranks > 1 else None

    @cached_property
    def sent(self) -> float:
        """The elements that a rank with the largest block sends, if no algorithm wastes any."""
        others = self.ranks - 1
        match self.collective:
            case "all_gather":
                return others * self.before.largest
            case "reduce_scatter":
                return others * self.after.largest
            case "all_to_all":
                return others * self.before.largest / self.ranks
            case "all_reduce":
                return 2 * others * self.before.largest / self.ranks
        return 0

    def __str__(self) -> str:
        return f"{self.source} to {self.target}".replace("()", "")


Steps = tuple[RedistributionStep, ...]


@lru_cache(maxsize=4096)
def plan(source: ShardingSpec, target: Placements) -> Steps:
    """Return the steps with the fewest collectives, and among those the ones that send least.

    This is the A* search for a shortest path. It finds that slicing goes first and gathering last,
    so that the collectives in between work on small blocks.
    """
    arrivals = itertools.count()  # settles ties, so that every rank finds the same plan
    queue: list[tuple[int, float, int, int, ShardingSpec, Steps]] = [(0, 0, 0, 0, source, ())]
    seen = set()
    while True:
        _, sent, _, _, here, steps = heapq.heappop(queue)
        if here.placements == target:
            return steps
        if here.placements not in seen:
            seen.add(here.placements)
            for step in _steps_from(here, target):
                path = (*steps, step)
                calls = sum(bool(s.collective) for s in path) + fewest_calls(step.after, target)
                cost = calls, sent + step.sent, len(path)
                heapq.heappush(queue, (*cost, next(arrivals), step.after, path))


def fewest_calls(here: ShardingSpec, target: Placements) -> int:
    """Return a lower bound on the collectives that lead to the target, which guides the search."""
    calls = 0
    made_or_undone: list[Placement] = []  # by the mesh axes so far
    for old, new, ranks in zip(here.placements, target, here.mesh_shape, strict=True):
        if ranks > 1 and old != new:
            calls += not old.is_replicate()
            made_or_undone += old, new
        elif ranks > 1 and old.is_shard():
            calls += old in made_or_undone  # it has to get out of their way
    return calls


def _steps_from(here: ShardingSpec, target: Placements) -> Iterator[RedistributionStep]:
    """Yield the steps that are possible and could be of use.

    A mesh axis can neither make nor undo a cut of pieces that a later mesh axis has cut again. The
    later one must get out of the way first, so an axis may have to leave its target and come back.
    """
    for axis, (old, wanted) in enumerate(zip(here.placements, target, strict=True)):
        later = zip(here.placements[axis + 1 :], here.mesh_shape[axis + 1 :], strict=True)
        blocked = {
            p for p, ranks in later if p.is_shard() and min(ranks, here.mesh_shape[axis]) > 1
        }
        for new in dict.fromkeys([wanted, REPLICATE, *_detours(here, target, axis)]):
            if new != old and (type(old), type(new)) in COLLECTIVES and not blocked & {old, new}:
                placements = (*here.placements[:axis], new, *here.placements[axis + 1 :])
                yield RedistributionStep(axis, here, here.placed(placements))


def _detours(here: ShardingSpec, target: Placements, axis: int) -> list[Shard]:
    """Return the cuts in which an axis may wait for its turn, if its own is contested."""
    shards = [p for p in (here.placements[axis], target[axis]) if p.is_shard()]
    others = [p for ends in (here.placements, target) for i, p in enumerate(ends) if i != axis]
    return [Shard(dim) for dim in range(len(here.shape))] if set(shards) & set(others) else []


def check_reachable(source: Placements, target: Placements) -> None:
    """Refuse a request to make a tensor partial, as PyTorch does."""
    for old, new in zip(source, target, strict=True):
        if new.is_partial() and new != old:
            raise InvalidOperation(
                f"redistribute cannot turn {old} into {new}, since only ops leave a reduction "
                "pending. To declare that local tensors are its terms, use DTensor.from_local."
            )
