"""From calls that have met to the schedule of their transfer: its rounds, routes and times."""

from collections.abc import Sequence

import numpy as np

from simulators.calls import Call
from simulators.collectives.planner import CollectivePlanner
from simulators.collectives.timing import CollectiveSchedule, RoutedPlan
from simulators.engine.agreement import sent_splits
from simulators.engine.rendezvous import Rendezvous
from simulators.network.topology import Topology
from simulators.trace.record import MESSAGE


def schedule_of_collective(
    planner: CollectivePlanner, rendezvous: Rendezvous
) -> CollectiveSchedule:
    """Have the group's planner choose and time an algorithm for calls that agree."""
    call = rendezvous.posted[rendezvous.members[0]].call
    root = 0 if call.peer is None else rendezvous.members.index(call.peer)
    numel, edges = call.numel, None
    if call.kind == "all_to_all":  # its plan covers every rank's buffer, end to end
        calls = rendezvous.calls()
        numel = sum(each.numel for each in calls)
        if any(each.splits for each in calls):
            edges = np.append(0, np.cumsum(sent_splits(calls)))
    kind = "all_reduce" if call.kind == "barrier" else call.kind
    return planner.schedule(kind, call.algorithm, root, numel, call.dtype.itemsize, edges)


class MessageSchedules:
    """The schedules of messages between two ranks. Each is worked out once."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._routes: dict[Sequence[int], RoutedPlan] = {}
        self._schedules: dict[tuple[Sequence[int], int, int], CollectiveSchedule] = {}

    def of(self, ends: Sequence[int], send: Call) -> CollectiveSchedule:
        """Return the schedule of a send from `ends[0]` to `ends[1]`."""
        key = (ends, send.numel, send.dtype.itemsize)
        if key not in self._schedules:
            if ends not in self._routes:
                self._routes[ends] = RoutedPlan(MESSAGE, self._topology, ends)
            route = self._routes[ends]
            self._schedules[key] = CollectiveSchedule(route, send.numel, send.dtype.itemsize)
        return self._schedules[key]
