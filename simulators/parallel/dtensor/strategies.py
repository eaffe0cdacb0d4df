"""Choosing the placements in which an op runs.

A *strategy* gives each operand and the result a placement, such that the op on the blocks gives the
block of the result. For `mk,kn->mn`, cutting `m` is one: `Shard(0) @ Replicate -> Shard(0)`.
Cutting `k` is another, and since the result has no `k`, it is `Partial`. Each axis of the mesh
takes a strategy of its own, and the op takes the combination that its operands reach most cheaply.
"""

import heapq
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from simulators.parallel.dtensor.placements import (
    LINEAR,
    REPLICATE,
    Partial,
    Placement,
    Shard,
    ShardingSpec,
    sharding,
)
from simulators.parallel.dtensor.plans import RedistributionStep, fewest_calls, plan
from simulators.tensors.shapes import Shape

# A rough price list in microseconds, close to PyTorch's so that both choose alike. It only ranks
# the strategies. The time that a run charges comes from its topology.
PER_CALL, PER_HOP, PER_ELEMENT, PER_ALL_TO_ALL = 6.6, 0.6, 4 / 94_000, 1.0

Strategy = tuple[Placement, ...]  # of each operand, and last of the result
Labels = Sequence[Hashable]  # a name for each axis as in einsum, or None if it must stay whole


class OpAxes(NamedTuple):
    """What an op does with the axes of its operands, from which its strategies follow.

    Attributes:
        labels: Those of each operand, and last those of the result.
        shape: The result's whole shape.
        partials: The strategies in which an operand is partial.
        reduction: What the result is if an axis that it lacks is cut.
        even: The labels whose axes can be cut only into equal pieces.
        has_bias: Whether the last operand is added to the result, and so is partial if that is.
    """

    labels: Sequence[Labels]
    shape: Shape
    partials: Sequence[Strategy] = ()
    reduction: Partial = LINEAR[0]
    even: Labels = ()
    has_bias: bool = False


class Choice(NamedTuple):
    """The shardings that an op's operands must have, and that of its result."""

    operands: tuple[ShardingSpec, ...]
    result: ShardingSpec
    moves: bool  # whether any operand must be redistributed


def linear_in_all(count: int) -> list[Strategy]:
    """The strategies of an op such as `a + b`, whose operands may be partial all at once."""
    return [(partial,) * (count + 1) for partial in LINEAR]


def linear_in_each(count: int, which: Sequence[int]) -> list[Strategy]:
    """The strategies of an op such as `a * b`, where one of `which` may be partial."""
    return [
        (*[partial if i == one else REPLICATE for i in range(count)], partial)
        for partial in LINEAR
        for one in which
    ]


def choose(axes: OpAxes, operands: Sequence[ShardingSpec], in_place: bool = False) -> Choice | None:
    """Return the cheapest way to run an op, or None if in place there is none.

    An op in place must leave the placements of its first operand as they are.
    """
    mesh_shape = operands[0].mesh_shape
    strategies = list(_strategies(axes, operands))
    if axes.has_bias:
        strategies = [(*s[:-2], s[-1], s[-1]) if s[-1].is_partial() else s for s in strategies]
    offers, as_they_are = [], []
    for now in zip(*[x.placements for x in operands], strict=True):
        offers.append([s for s in strategies if not in_place or s[0] == s[-1] == now[0]])
        as_they_are.append([s for s in offers[-1] if s[:-1] == now])

    def choices(offers: list[list[Strategy]]) -> Iterator[Choice]:
        for combination in itertools.product(*offers):
            *needed, gives = zip(*combination, strict=True)
            wanted = tuple(x.placed(new) for x, new in zip(operands, needed, strict=True))
            result = sharding(axes.shape, mesh_shape, gives)
            if _is_even(axes, (*wanted, result)):
                yield Choice(wanted, result, needed != [x.placements for x in operands])

    # Mesh axes that already fit are left alone if they can be, which keeps the search small.
    likely = [fitting[:1] or others for fitting, others in zip(as_they_are, offers, strict=True)]
    return _cheapest([*choices(likely)] or [*choices(offers)], operands)


def _cheapest(choices: list[Choice], operands: Sequence[ShardingSpec]) -> Choice | None:
    """Return the first of the choices that the operands reach most cheaply.

    A plan takes long to find, and a mesh of four axes has hundreds of choices. So this is branch
    and bound: each choice waits in a heap at a price that it cannot beat, and the one at the top
    has its next operand planned.
    """
    queue: list[tuple[bool, float, int, list[float], int]] = []
    for number, choice in enumerate(choices):
        moves = [(x, y.placements) for x, y in zip(operands, choice.operands, strict=True)]
        # To gather a shard only to make it partial leaves more to do later, so it is a last resort.
        is_wasteful = any(
            old.is_shard() and new.is_partial()
            for x, target in moves
            for old, new in zip(x.placements, target, strict=True)
        )
        prices = [fewest_calls(*move) * (PER_CALL + PER_HOP) for move in moves]
        heapq.heappush(queue, (is_wasteful, round(sum(prices), 9), number, prices, 0))
    while queue:
        is_wasteful, _, number, prices, planned = heapq.heappop(queue)
        if planned == len(operands):
            return choices[number]
        steps = plan(operands[planned], choices[number].operands[planned].placements)
        prices[planned] = sum(map(_price, steps))
        heapq.heappush(queue, (is_wasteful, round(sum(prices), 9), number, prices, planned + 1))
    return None


def _strategies(axes: OpAxes, operands: Sequence[ShardingSpec]) -> Iterator[Strategy]:
    """Yield the strategies for one axis of the mesh. Of two equally cheap ones, the first wins."""
    *given, gives = axes.labels
    yield (REPLICATE,) * len(axes.labels)
    cut = {  # an op does not begin to cut an axis that all of its operands have whole
        labels[placement.dim]
        for x, labels in zip(operands, given, strict=True)
        for placement in x.placements
        if isinstance(placement, Shard)
    } - {None}
    ordered = dict.fromkeys(label for labels in given for label in labels if label in cut)
    for label in sorted(ordered, key=lambda label: -sum(label in each for each in given)):
        cuts = [Shard(each.index(label)) if label in each else REPLICATE for each in given]
        yield (*cuts, Shard(gives.index(label)) if label in gives else axes.reduction)
    yield from axes.partials


def _is_even(axes: OpAxes, shardings: Sequence[ShardingSpec]) -> bool:
    return not any(
        x.shape[dim] % x.pieces(dim)
        for x, labels in zip(shardings, axes.labels, strict=True)
        for dim, label in enumerate(labels)
        if label in axes.even
    )


def _price(step: RedistributionStep) -> float:
    if not step.collective:
        return 0
    hops = (step.ranks - 1) * (2 if step.collective == "all_reduce" else 1)
    extra = PER_ALL_TO_ALL if step.collective == "all_to_all" else 0
    return PER_CALL + hops * PER_HOP + step.sent * PER_ELEMENT + extra
