"""The network of a run with faults. A run without any never comes here, and pays nothing for it."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from simulators.collectives.timing import CollectiveSchedule, RoutedPlan
from simulators.engine.clock import Clock, Event, Priority
from simulators.engine.flow import Flow
from simulators.engine.message_triggers import FaultSite, MessageTriggers
from simulators.engine.network import Network
from simulators.engine.storage import StorageSchedule
from simulators.errors import NoConnection, SimulatorError
from simulators.faults.base import Fault
from simulators.faults.injection import Injection
from simulators.faults.messages import MessageFault
from simulators.network.damage import Damage, Damaged
from simulators.network.topology import Topology
from simulators.trace.record import MESSAGE


@dataclass(eq=False)
class FaultyFlow:
    """A transfer that crosses the network in segments, each of which is an ordinary `Flow`."""

    healthy: CollectiveSchedule
    schedule: CollectiveSchedule  # the same plan, on the network as it is now
    start: float
    on_arrival: Callable[[], None]
    on_failure: Callable[[SimulatorError], None]
    ahead: deque[FaultSite]  # the faults that it has yet to come to
    corruptions: list[FaultSite] = field(default_factory=list)
    is_lost: bool = False  # a message whose sender will think that it has arrived
    marks: list[tuple[float, float]] = field(default_factory=list)  # as those of a `Flow`
    progress: float = 0.0  # when the present segment began
    segment: Flow | None = None  # None while it is held up
    timer: Event | None = None  # ends the hold-up
    held_until: float = 0.0
    held_by: tuple[int, ...] = ()  # the ranks that a diagnosis should name for it


class FaultyNetwork:
    """Splits each transfer at every fault, so that the fault can pause, reroute or corrupt it.

    `trigger` is called with a fault of a rank or a link when the transfer that it waits for starts.
    """

    def __init__(
        self,
        clock: Clock,
        network: Network,
        topology: Topology,
        triggers: MessageTriggers,
        trigger: Callable[[Injection[Fault]], None],
    ) -> None:
        self._clock, self._network, self._topology = clock, network, topology
        self._triggers, self._trigger = triggers, trigger
        self._flows: dict[FaultyFlow, None] = {}
        self._frozen_until: dict[int, float] = {}  # by rank
        self._damage, self._damaged_topology = Damage(), topology
        self._rerouted: dict[CollectiveSchedule, CollectiveSchedule] = {}

    @property
    def is_held_for_now(self) -> bool:
        """Whether some transfer is standing still, and will go on."""
        return any(flow.timer for flow in self._flows)

    @property
    def is_held_for_good(self) -> bool:
        """Whether some transfer is standing still, and will never go on."""
        return any(not (flow.segment or flow.timer) for flow in self._flows)

    def launch(
        self,
        healthy: CollectiveSchedule,
        dtype: np.dtype[Any],
        on_arrival: Callable[[], None],
        on_failure: Callable[[SimulatorError], None],
    ) -> FaultyFlow:
        """Start a transfer that was planned for the undamaged network."""
        is_storage = isinstance(healthy, StorageSchedule)  # which only its rank's faults reach
        schedule = self._reroute(healthy)
        sites = deque(() if is_storage else self._triggers.sites_in(healthy, dtype))
        flow = FaultyFlow(healthy, schedule, self._clock.now, on_arrival, on_failure, sites)
        self._flows[flow] = None
        self._start_segment(flow)
        return flow

    def abort(self, flow: FaultyFlow) -> None:
        """Take a transfer off the network."""
        self._interrupt(flow)
        self._triggers.rearm(flow.ahead)
        self._flows.pop(flow, None)

    def freeze(self, rank: int, until: float) -> None:
        """Hold up every transfer that the rank takes part in."""
        self._frozen_until[rank] = max(until, self._frozen_until.get(rank, 0))
        for flow in self._flows:
            if rank in flow.schedule.members:
                self._interrupt(flow)
                self._start_segment(flow)

    def set_damage(self, damage: Damage) -> None:
        """Change the network. Transfers go on from where they are, by the routes that are left."""
        self._damage, self._rerouted = damage, {}
        fabric = Damaged(self._topology.fabric, damage)
        self._damaged_topology = replace(self._topology, fabric=fabric)
        for flow in list(self._flows):
            if flow not in self._flows:  # it was aborted along with one that has just failed
                continue
            try:
                schedule = self._reroute(flow.healthy)
            except NoConnection as error:
                flow.on_failure(error)
                continue
            if schedule is not flow.schedule:
                self._interrupt(flow)
                _change_schedule(flow, schedule)
                self._start_segment(flow)

    def _reroute(self, healthy: CollectiveSchedule) -> CollectiveSchedule:
        """Return the schedule of the same plan on the network as it is now."""
        if isinstance(healthy, StorageSchedule):
            return healthy
        if healthy not in self._rerouted:
            schedule, payload = healthy, healthy.payload
            if self._damage.sides or not self._damage.links.isdisjoint(healthy.footprint):
                where = (self._damaged_topology, healthy.members, payload.edges)
                routed = RoutedPlan(healthy.plan, *where, built_in=healthy.built_in)
                schedule = CollectiveSchedule(routed, payload.numel, payload.itemsize)
            self._rerouted[healthy] = schedule
        return self._rerouted[healthy]

    def _start_segment(self, flow: FaultyFlow) -> None:
        """Send a transfer on as far as its next fault, unless something holds it up."""
        now, schedule = self._clock.now, flow.schedule
        frozen = {
            rank: until
            for rank, until in self._frozen_until.items()
            if until > now and rank in schedule.members
        }
        flow.timer = None
        if (held_until := max([flow.held_until, *frozen.values()])) > now:
            flow.held_by = tuple(frozen) or flow.held_by
            if held_until < math.inf:
                flow.timer = self._clock.at(held_until, Priority.ARRIVE, self._start_segment, flow)
            return
        flow.held_by = ()
        flow.marks.append((flow.progress, now))
        stop = flow.ahead[0].stop if flow.ahead else schedule.end
        if schedule.start_of(*stop) > flow.progress:
            flow.segment = self._network.launch(
                schedule, lambda: self._on_segment_end(flow), flow.progress, stop
            )
        else:  # it is there already
            flow.timer = self._clock.at(now, Priority.SHARE, self._on_segment_end, flow)

    def _interrupt(self, flow: FaultyFlow) -> None:
        if flow.timer:
            flow.timer.cancel()
            flow.timer = None
        if flow.segment:
            self._close_segment(flow, flow.segment, self._network.abort(flow.segment))

    def _close_segment(self, flow: FaultyFlow, segment: Flow, progress: float) -> None:
        flow.segment, flow.progress = None, progress
        flow.marks += [*segment.marks, (progress, self._clock.now)]

    def _on_segment_end(self, flow: FaultyFlow) -> None:
        """A transfer has come to its next fault, or to its end."""
        flow.timer = None
        if flow.segment:
            self._close_segment(flow, flow.segment, flow.segment.end)
        if not flow.ahead:
            del self._flows[flow]
            flow.on_arrival()
        elif error := self._apply_fault(flow, flow.ahead.popleft()):
            flow.on_failure(error)
        else:
            self._start_segment(flow)

    def _apply_fault(self, flow: FaultyFlow, site: FaultSite) -> SimulatorError | None:
        """Let a fault act on a transfer, and return the error if it makes the transfer fail."""
        fault, now = site.injection.fault, self._clock.now
        if not isinstance(fault, MessageFault):
            # All that wait for this transfer start now, since the first may well abort the flow.
            alike = [other for other in flow.ahead if _also_triggers(other, site)]
            for other in alike:
                flow.ahead.remove(other)
            for each in (site, *alike):
                self._trigger(each.injection)
            return None
        site.injection.start = now
        site.injection.took_effect(now)
        if fault.corrupts:
            flow.corruptions.append(site)
        if fault.hangs and flow.schedule.plan is MESSAGE:
            flow.is_lost = True
        elif fault.holds_for():
            flow.held_until, flow.held_by = now + fault.holds_for(), (fault.src,)
        return fault.error(site.elements)


def _also_triggers(other: FaultSite, site: FaultSite) -> bool:
    """Return whether `other` is a fault of a rank or link that waits for the same transfer."""
    is_same_transfer = (other.round, other.transfer) == (site.round, site.transfer)
    return is_same_transfer and not isinstance(other.injection.fault, MessageFault)


def _change_schedule(flow: FaultyFlow, new: CollectiveSchedule) -> None:
    """Express a flow's progress so far on a schedule in which the same rounds take other times."""
    old = flow.schedule
    if flow.marks and old.time:
        # The conversion bends at the start of each round, so each of those needs a mark.
        progress, times = map(np.array, zip(*flow.marks, strict=True))
        passed = [start for start in old.starts if 0 < start < flow.progress]
        marks = [*flow.marks, *zip(passed, np.interp(passed, progress, times), strict=True)]
        flow.marks = [(_converted(p, old, new), float(time)) for p, time in sorted(marks)]
        flow.progress = _converted(flow.progress, old, new)
    flow.schedule = new


def _converted(progress: float, old: CollectiveSchedule, new: CollectiveSchedule) -> float:
    """Return the same point of the same round: as far through its latency, or through its bytes."""
    entry = min(bisect_right(old.starts, progress), len(old.durations)) - 1
    repetition, into = divmod(progress - old.starts[entry], old.durations[entry] or math.inf)
    before, after = ([0, each.waits[entry], each.durations[entry]] for each in (old, new))
    return new.start_of(entry, int(repetition)) + (into and float(np.interp(into, before, after)))
