"""How long a plan takes on an idle network, and what each of its rounds asks of the links."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from simulators.arrays import Array
from simulators.collectives.cost_model import Demand, round_costs
from simulators.collectives.payload import Payload
from simulators.collectives.plan import Plan, Round
from simulators.network.load import Load, LoadSum, load_of
from simulators.network.topology import Topology, vertex_of

KEPT_LINKS = 2**21


def vertices_of(plan: Plan, topology: Topology, members: Sequence[int]) -> Array:
    """Return the vertex in the topology's graph of each endpoint of the plan."""
    extra = [
        vertex_of(topology, end) if isinstance(end, str) else members[end] for end in plan.extra
    ]
    return np.array([*members, *extra])


class RoutedPlan:
    """A plan laid over a network. It holds for any buffer size, so it is worked out once.

    A round that repeats is one entry here. Its transfers are measured in chunks or, where `edges`
    gives uneven chunks, in elements.
    """

    def __init__(
        self,
        plan: Plan,
        topology: Topology,
        members: Sequence[int],
        edges: Array | None = None,
        *,
        built_in: bool = True,
    ) -> None:
        self.plan, self.members, self.edges, self.built_in = plan, members, edges, built_in
        self.topology, library = topology, topology.library
        self.kernel = library.kernel(plan.collective, plan.name) if library and built_in else None
        self._vertex = vertices_of(plan, topology, members)
        self._loads: dict[int, Load] = {}
        total, sent = LoadSum(topology.fabric), np.zeros(len(self._vertex))
        node, rows, room = self._vertex // topology.gpus_per_node, [], KEPT_LINKS
        for index, step in enumerate(plan.rounds):
            load, size = self.route(step, self._vertex)
            largest = size.max(initial=0)
            peers = _most_peers(step) if library and not self.kernel and len(step) > 1 else 1
            leaving = np.mean(node[step.src] != node[step.dst]) if step.repeat > 1 else 0
            rows.append((step.repeat, load.latency, load.seconds_per_byte, largest, peers, leaving))
            total.add(load, largest * step.repeat)
            if self.kernel:
                np.add.at(sent, step.src, size * step.repeat)
            elif (room := room - len(load.links)) > 0:
                self._loads[index] = load
        whole = total.load()
        self.footprint: list[int] = whole.links.tolist()
        self._overlapped = whole.normalized() if self.kernel else None
        repeats, latency, seconds_per_byte, chunks, most_peers, across = np.reshape(rows, (-1, 6)).T
        self.demand = Demand(
            plan.collective,
            plan.world_size,
            repeats,
            latency,
            seconds_per_byte,
            chunks,
            most_peers,
            across,
            together=whole.seconds_per_byte,
            most_sent=sent[: plan.world_size].max(),
        )

    def load(self, index: int) -> Load:
        """Return what the round at `index` asks of the links, for sharing them with others.

        Each transfer weighs its size over that of the round's largest. A kernel's rounds overlap,
        so each of them loads the links as the whole plan does.
        """
        known = self._overlapped or self._loads.get(index)
        return known or self.route(self.plan.rounds[index], self._vertex)[0]

    def route(self, step: Round, vertices: Array) -> tuple[Load, Array]:
        """Return a round's load and sizes. `vertices` may have a row for each of several groups."""
        size = step.count
        if self.edges is not None:
            elements = Payload(self.edges[-1], 1, self.plan.chunks, self.edges)
            size = elements.bytes_sent(step) // step.repeat
        src, dst = vertices[..., step.src].ravel(), vertices[..., step.dst].ravel()
        channel, weight = step.channel, size / max(size.max(initial=0), 1)
        if vertices.ndim > 1:
            channel, weight = np.tile(channel, len(vertices)), np.tile(weight, len(vertices))
        return load_of(self.topology.fabric, src, dst, channel, weight), size


def _most_peers(step: Round) -> int:
    """Return the most transfers that one rank sends or receives on one channel in a round.

    Each channel has threads of its own, so the channels do not add up.
    """
    channels = step.channel.max(initial=0) + 1
    ends = (end * channels + step.channel for end in (step.src, step.dst))
    return max(int(np.unique(end, return_counts=True)[1].max(initial=0)) for end in ends)


class PlanPayload(Protocol):
    """The part of a `CollectiveSchedule` that is needed to move the values."""

    @property
    def plan(self) -> Plan:
        """The rounds to carry out."""

    @property
    def payload(self) -> Payload:
        """How the buffer is cut into the plan's chunks."""

    @property
    def built_in(self) -> bool:
        """Whether a built-in algorithm made the plan, and not the user."""


class RoundIndex(NamedTuple):
    """One round of a plan, in which a round that repeats is a single entry."""

    entry: int
    repetition: int


class CollectiveSchedule:
    """A routed plan for one buffer, with the times of its rounds on an idle network.

    Attributes:
        waits: For each round, the seconds of latency and overhead before its bytes flow.
        drains: For each round, the seconds for which they flow if no other traffic is in the way.
        starts: When each round begins, counted from the first, and lastly when the plan ends.
        footprint: All the links that the plan uses.
        siblings: In a folded run, a row of endpoints for each group that this one stands for.
    """

    def __init__(self, routed: RoutedPlan, numel: int, itemsize: int) -> None:
        plan, topology, demand = routed.plan, routed.topology, routed.demand
        self.plan, self.members, self.built_in = plan, routed.members, routed.built_in
        self.routed, self.cut = routed, topology.fabric.cut
        self.siblings: Array | None = None
        self.payload = Payload(numel, itemsize, plan.chunks, routed.edges)
        self.load: Callable[[int], Load] = routed.load
        self.footprint = routed.footprint
        self.repeats: list[int] = demand.repeats.astype(int).tolist()
        elements = demand.largest.astype(int).tolist()
        if routed.edges is None:
            elements = [-(-numel * count // plan.chunks) for count in elements]
        sizes = np.array(elements, float) * itemsize
        waits, drains = demand.latency, sizes * demand.seconds_per_byte
        if library := topology.library:
            nbytes = numel * itemsize / plan.kind.buffers(plan.world_size)
            waits, drains = round_costs(demand, sizes, nbytes, library, routed.kernel, topology.gpu)
        self.end = RoundIndex(len(self.repeats), 0)  # just past the last round
        self.set_times(waits, drains)

    def set_times(self, waits: Array, drains: Array) -> None:
        """Take the seconds of each round."""
        self.waits: list[float] = waits.tolist()
        self.drains: list[float] = drains.tolist()
        self.durations: list[float] = (waits + drains).tolist()
        self.starts: list[float] = [0.0, *np.cumsum((waits + drains) * self.repeats).tolist()]

    @property
    def time(self) -> float:
        """The seconds of the whole collective."""
        return self.starts[-1]

    def start_of(self, entry: int, repetition: int) -> float:
        """Return when one repetition of a round begins, counted from the first round."""
        return self.starts[entry] + (repetition and repetition * self.durations[entry])
