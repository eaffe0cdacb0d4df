"""A flow-level model of the network: transfers share links fairly, and no packet is simulated."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from simulators.collectives.timing import CollectiveSchedule, RoundIndex
from simulators.engine.clock import Clock, Event, Priority
from simulators.engine.fair_queueing import FairQueue
from simulators.engine.flow import Flow
from simulators.network.load import fair_rates

LARGE_GROUP = 32  # with fewer flows, stepping each one is quicker than a `FairQueue`


@dataclass(slots=True, eq=False)
class ContentionGroup:
    """Flows whose rates depend on each other, because they share links directly or in a chain."""

    flows: dict[Flow, None]  # in the order in which they joined
    links: set[int]
    next_change: Event | None = None
    is_alone: bool = True  # it has one flow, whose round and rate are not being tracked
    queue: FairQueue | None = None  # while there is one, it has the flows' true `due` and `rate`
    slow_steps: int = 0  # through every flow, since a queue last paid off


class Network:
    """Decides when each transfer arrives.

    A flow that is alone on its links is one event, however many rounds it has. When a new flow
    touches a link that is in use, it joins the flows there in a `ContentionGroup`. The group is
    then stepped from one change to the next, which is a round that starts or ends. After each
    change the links are shared out anew, at max-min fair rates, until only one flow is left.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._group_on: dict[int, ContentionGroup] = {}  # by link
        self._group_of: dict[Flow, ContentionGroup] = {}
        self._remembered_rates = lru_cache(256)(fair_rates)  # the same few loads meet in each round

    @property
    def is_idle(self) -> bool:
        """Whether no link is in use."""
        return not self._group_on

    def launch(
        self,
        schedule: CollectiveSchedule,
        on_arrival: Callable[[], None],
        progress: float = 0.0,
        stop: RoundIndex | None = None,
    ) -> Flow:
        """Start a whole transfer, or the part of it from `progress` up to the round `stop`."""
        now = self._clock.now
        flow = Flow(schedule, now, on_arrival, stop or schedule.end)
        if progress:
            flow.marks.append((progress, now))
        group = self._group_of[flow] = ContentionGroup({flow: None}, set(schedule.footprint))
        met = [other for other in dict.fromkeys(map(self._group_on.get, group.links)) if other]
        if met:
            # A flow that is taken up in the middle of a round needs its share at once.
            self._merge([*met, group], now if progress else math.inf)
        else:
            self._group_on.update(dict.fromkeys(group.links, group))
            self._schedule_step(group, now + (flow.end - progress))
        return flow

    def abort(self, flow: Flow) -> float:
        """Take a flow off the network, and return its progress."""
        now, has_rounds = self._clock.now, bool(flow.schedule.repeats)
        group = self._group_of.pop(flow)
        self._drop_queue(group)
        if has_rounds and group.is_alone:
            flow.locate(now)
        del group.flows[flow]
        self._share_links(group)
        return flow.progress(now) if has_rounds else 0.0

    def _merge(self, groups: list[ContentionGroup], soonest: float) -> None:
        """Join groups that have shared no link so far. Their rates hold until a change is due."""
        for group in groups:
            if group.is_alone:
                [flow] = group.flows
                flow.locate(self._clock.now)
                soonest = min(soonest, flow.due)
            elif group.next_change:
                soonest = min(soonest, group.next_change.time)
        # The largest takes the others in, so that one new flow does not cost a pass over many.
        *others, largest = sorted(
            groups, key=lambda each: (bool(each.next_change), len(each.links))
        )
        for group in others:
            if group.next_change:
                group.next_change.cancel()
            self._drop_queue(group)
            for flow in group.flows:
                self._group_of[flow] = largest
                if flow.draining:
                    self._drop_queue(largest)
                elif largest.queue:
                    largest.queue.add(flow)
            largest.flows |= group.flows
            largest.links |= group.links
            self._group_on.update(dict.fromkeys(group.links, largest))
        largest.is_alone = False
        self._schedule_step(largest, soonest)

    def _step(self, group: ContentionGroup) -> None:
        """Advance the flows that are due, share the links out anew, and announce the arrivals."""
        now, queue = self._clock.now, group.queue
        due = queue.take_due(now) if queue else list(group.flows)
        arrived = [flow for flow in due if group.is_alone or flow.advance(now)]
        for flow in arrived:
            del group.flows[flow], self._group_of[flow]
        if queue and len(group.flows) > 1 and queue.take_back(due, group.flows):
            self._schedule_step(group, queue.next_due())
        else:
            self._drop_queue(group)
            self._share_links(group)
        for flow in arrived:
            flow.on_arrival()

    def _share_links(self, group: ContentionGroup) -> None:
        """Give each flow its fair rate, and schedule the group's next change."""
        now = self._clock.now
        if not group.flows:
            if group.next_change:
                group.next_change.cancel()
            for link in group.links:
                del self._group_on[link]
        elif len(group.flows) == 1:
            [flow], group.is_alone = group.flows, True
            flow.marks.append((progress := flow.progress(now), now))
            self._schedule_step(group, now + max(0.0, flow.end - progress))
        else:
            if draining := [flow for flow in group.flows if flow.draining]:
                share = self._remembered_rates if len(draining) < LARGE_GROUP else fair_rates
                rates = share(tuple(flow.load for flow in draining))
                for flow, rate in zip(draining, rates, strict=True):
                    bytes_left = (flow.due - now) * flow.rate
                    flow.due, flow.rate = now + bytes_left / rate, rate
            self._schedule_step(group, soonest := min(flow.due for flow in group.flows))
            if len(group.flows) >= LARGE_GROUP and soonest > now:
                self._try_a_queue(group)

    def _try_a_queue(self, group: ContentionGroup) -> None:
        """A try costs a few slow steps, so it is made only after 4, 8, 16 and so on of them."""
        group.slow_steps += 1
        if group.slow_steps >= 4 and group.slow_steps.bit_count() == 1:
            queue = FairQueue(group.flows, self._clock.now)
            group.queue = queue if 2 * queue.class_count <= len(group.flows) else None

    def _drop_queue(self, group: ContentionGroup) -> None:
        if queue := group.queue:
            queue.dissolve(self._clock.now)
            group.queue = None
            if queue.steps > group.slow_steps:  # it paid off, so another is worth trying soon
                group.slow_steps = 0

    def _schedule_step(self, group: ContentionGroup, time: float) -> None:
        if group.next_change:
            group.next_change.cancel()
        # What is due at once waits for the rest of this instant's calls, to be shared out once.
        priority = Priority.ARRIVE if time > self._clock.now else Priority.SHARE
        group.next_change = self._clock.at(time, priority, self._step, group)
