"""Who gets which block from whom in one step of a redistribution, and the bytes of that."""

import math
from collections.abc import Sequence

import numpy as np

from simulators.parallel.dtensor.placements import Block
from simulators.parallel.dtensor.plans import RedistributionStep

Coordinate = tuple[int, ...]


def group_of(step: RedistributionStep, at: Coordinate) -> list[Coordinate]:
    """Return the coordinates of the ranks that make the step together with the one at `at`."""
    return [(*at[: step.axis], place, *at[step.axis + 1 :]) for place in range(step.ranks)]


def sources(step: RedistributionStep, at: Coordinate) -> list[tuple[Coordinate, Block]]:
    """Return the ranks from which a rank's new block comes, itself included, and what of it."""
    wanted = step.after.block(at)
    members = group_of(step, at) if step.collective else [at]
    parts = [(member, _overlap(step.before.block(member), wanted)) for member in members]
    return [(member, block) for member, block in parts if elements(block)]


def elements_sent(step: RedistributionStep) -> float:
    """Return the elements that all ranks together send, with the padding of uneven blocks."""
    total, others = 0.0, step.ranks - 1
    for at in np.ndindex(step.before.mesh_shape):
        own, first = step.before.block(at), (*at[: step.axis], 0, *at[step.axis + 1 :])
        match step.collective:
            case "all_gather":
                total += others * elements(step.before.block(first))
            case "reduce_scatter":
                total += others * elements(step.after.block(first))
            case "all_reduce":
                total += 2 * others * elements(own) / step.ranks
            case "all_to_all":
                total += elements(own) - elements(_overlap(own, step.after.block(at)))
    return total


def elements(block: Sequence[range]) -> int:
    return math.prod(map(len, block))


def _overlap(one: Block, other: Block) -> Block:
    pairs = zip(one, other, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
