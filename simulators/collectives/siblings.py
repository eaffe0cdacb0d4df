"""One transfer that stands for many, which run the same plan at the same time on other ranks."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from simulators.arrays import Array
from simulators.collectives.timing import CollectiveSchedule, RoutedPlan, vertices_of
from simulators.network.load import Load, LoadSum


class Siblings:
    """A routed plan, with the load that it and its siblings put on the links together.

    Siblings that share a link would each get an equal part of it. So together they are one flow,
    which loads each link with the sum of their weights, and drains that much more slowly.

    Args:
        routed: The plan of one of the groups.
        groups: The ranks of each group, as a row.
    """

    def __init__(self, routed: RoutedPlan, groups: Array) -> None:
        self.groups, self._routed, self._vertices = groups, routed, _vertices(routed, groups)
        alone = self._loads(routed, vertices_of(routed.plan, routed.topology, routed.members))
        together = self._loads(routed, self._vertices)
        outermost = self._loads(routed, self._vertices[[0, -1]])
        self._slowdowns = [
            max(joint.seconds_per_byte / own.seconds_per_byte, 1) if own.seconds_per_byte else 1
            for own, joint in zip(alone, together, strict=True)
        ]
        self._joint = [_thinned(*loads) for loads in zip(together, outermost, strict=True)]
        if routed.kernel:  # its rounds overlap, so they all have the one load
            weights = self._joint[0].weights / (alone[0].weights.max(initial=0) or 1)
            rounds = len(routed.demand.repeats)
            self._joint = [replace(self._joint[0], weights=weights)] * rounds
            self._slowdowns *= rounds
        self._footprint = sorted(
            {link for load in set(self._joint) for link in load.links.tolist()}
        )

    def together(self, schedule: CollectiveSchedule) -> CollectiveSchedule:
        """Turn the schedule of one of them into that of all."""
        joint = copy.copy(schedule)
        joint.load, joint.footprint = self._joint.__getitem__, self._footprint
        joint.siblings = self._vertices
        joint.set_times(np.array(schedule.waits), np.multiply(schedule.drains, self._slowdowns))
        return joint

    def busy(self, schedule: CollectiveSchedule) -> Array:
        """Return for how long they keep each directed link busy, given the schedule of one."""
        routed, drains = self._routed, np.multiply(schedule.drains, schedule.repeats)
        alone = self._loads(routed, vertices_of(routed.plan, routed.topology, routed.members))
        seconds = np.zeros(2 * len(routed.topology.fabric.graph.bandwidth))
        rounds = [drains.sum()] if routed.kernel else drains
        for own, joint, drain in zip(
            alone, self._loads(routed, self._vertices), rounds, strict=True
        ):
            if own.seconds_per_byte:
                seconds[joint.links] += (
                    drain / own.seconds_per_byte * joint.weights / joint.bandwidths
                )
        return seconds

    @staticmethod
    def _loads(routed: RoutedPlan, vertices: Array) -> list[Load]:
        """Return the load of each round between these endpoints, or for a kernel their sum."""
        routes = [routed.route(step, vertices) for step in routed.plan.rounds]
        if not routed.kernel:
            return [load for load, _ in routes]
        total = LoadSum(routed.topology.fabric)
        for step, (load, size) in zip(routed.plan.rounds, routes, strict=True):
            total.add(load, size.max(initial=0) * step.repeat)
        return [total.load()]


def slowest_of(kinds: Sequence[tuple[Siblings, CollectiveSchedule]]) -> CollectiveSchedule:
    """Return one schedule for siblings of several kinds, each kind with a plan of its own.

    It is that of the slowest kind, which drains more slowly still if the others use its links.
    """
    joint = [siblings.together(alone) for siblings, alone in kinds]
    slowest = max(joint, key=lambda schedule: schedule.time)
    if len(kinds) > 1:
        busy = [siblings.busy(alone) for siblings, alone in kinds]
        own = busy[joint.index(slowest)].max()
        slowdown = np.sum(busy, axis=0).max() / own if own else 1
        slowest.set_times(np.array(slowest.waits), np.multiply(slowest.drains, slowdown))
        groups = np.concatenate([siblings.groups for siblings, _ in kinds])
        slowest.siblings = _vertices(slowest.routed, groups)  # for the traffic, which is alike
    return slowest


def _vertices(routed: RoutedPlan, groups: Array) -> Array:
    """Return the endpoints of each group's plan: its ranks, and the switches of its own nodes."""
    plan, topology, nodes = routed.plan, routed.topology, groups // routed.topology.gpus_per_node
    own_nodes = np.array(routed.members) // topology.gpus_per_node
    extra = vertices_of(plan, topology, routed.members)[plan.world_size :]
    columns = []
    for end, vertex in zip(plan.extra, extra, strict=True):
        if not isinstance(end, str):
            columns.append(groups[:, end])
        elif routed.built_in:  # the switch of node n is the nth vertex after the ranks
            member = np.argmax(own_nodes == vertex - topology.world_size)
            columns.append(topology.world_size + nodes[:, member])
        else:
            columns.append(np.full(len(groups), vertex))
    return np.column_stack([groups, *columns])


def _thinned(joint: Load, outermost: Load) -> Load:
    """Keep the links of the first and the last group, and the busiest link.

    Those of the groups between are like these, and there may be thousands. It is also at the two
    ends that a class of ranks shares a node or a rack with the next.
    """
    kept = np.isin(joint.links, outermost.links)
    if len(kept):
        kept[(joint.weights / joint.bandwidths).argmax()] = True
    return Load(joint.links[kept], joint.weights[kept], joint.bandwidths[kept], joint.latency)
