"""Choosing, building and remembering the plans of one group of ranks."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property

import numpy as np

from simulators import phrases
from simulators.arrays import Array
from simulators.collectives.algorithms import ALGORITHMS, joins_all_pairs
from simulators.collectives.algorithms.request import PlanRequest
from simulators.collectives.kinds import kind_of
from simulators.collectives.plan import Plan
from simulators.collectives.timing import CollectiveSchedule, RoutedPlan
from simulators.collectives.verifier import verify
from simulators.errors import InvalidPlan, UnsupportedOp
from simulators.network.library import Library
from simulators.network.recipes import MAX_QUADRATIC_RANKS
from simulators.network.rings import find_rings
from simulators.network.topology import Topology, reducing_switches

Algorithm = str | Plan

MAX_AUTO_PEERS = 256
"""In a larger group, `auto` avoids plans that join all pairs: they take p² work to estimate."""


def check_algorithm(collective: str, algorithm: object, size: int, root: int = 0) -> None:
    """Refuse what could not run, before any work is spent on it."""
    kind = kind_of(collective)
    if isinstance(algorithm, Plan):
        wanted = (collective, size, root if kind.rooted else algorithm.root)
        if (algorithm.collective, algorithm.world_size, algorithm.root) != wanted:
            where = f" with root {root} (the plan's is {algorithm.root})" if kind.rooted else ""
            raise InvalidPlan(
                f"{algorithm!r} does not fit this {collective} on {size} ranks{where}."
            )
    elif not isinstance(algorithm, str):
        call = " Call it, and pass the Plan that it returns." if callable(algorithm) else ""
        raise UnsupportedOp(f"algorithm= takes a name or a Plan, not {algorithm!r}.{call}")
    elif algorithm != "auto" and algorithm not in ALGORITHMS[collective]:
        hint = phrases.choices(algorithm, ["auto", *ALGORITHMS[collective]])
        raise UnsupportedOp(f"{collective} has no algorithm {algorithm!r}. {hint}")
    if size > MAX_QUADRATIC_RANKS and (
        collective == "all_to_all" or joins_all_pairs(collective, str(algorithm))
    ):
        raise UnsupportedOp(
            f"This {collective} has every rank send to every other, which is limited to "
            f"{MAX_QUADRATIC_RANKS:,} ranks, not {size:,}. Use smaller groups."
        )


def key_of(algorithm: Algorithm) -> str:
    """Return a text that identifies an algorithm: its name, or the fingerprint of a user's plan."""
    return algorithm if isinstance(algorithm, str) else algorithm.fingerprint


class CollectivePlanner:
    """Turns one group's collective calls into timed plans, and caches every step on the way.

    A call goes through three steps. Each depends on more than the one before it:

    1. The algorithm builds a `Plan`, which says who sends which chunk to whom in each round.
    2. A `RoutedPlan` lays that over the network, and finds the load on each link.
    3. A `CollectiveSchedule` adds the buffer's size, and so has the seconds of each round.

    A training loop repeats the same few calls, so after its first step a call is one look-up. For
    "auto", the planner times each candidate on the idle network and takes the quickest.

    Attributes:
        members: The global ranks of the group, in its order.
        plan: `plan(collective, algorithm, root)` returns a built-in algorithm's plan.
    """

    def __init__(self, topology: Topology, members: Sequence[int]) -> None:
        self.topology, self.members = topology, members
        self.plan = cache(self._plan)
        self._routed: dict[tuple[str, str, int], RoutedPlan] = {}
        self._schedules: dict[tuple[str, str, int, int, int], CollectiveSchedule] = {}

    def schedule(
        self,
        collective: str,
        algorithm: Algorithm,
        root: int,
        numel: int,
        itemsize: int,
        edges: Array | None = None,
    ) -> CollectiveSchedule:
        """Return the timed plan for a buffer of `numel` elements of `itemsize` bytes.

        In an all-to-all, `numel` counts all ranks' buffers together. `edges` gives the element at
        which each chunk begins, if the chunks are uneven. Such calls are not cached.
        """
        key = (collective, key_of(algorithm), root, numel, itemsize)
        if edges is None and key in self._schedules:
            return self._schedules[key]
        if algorithm == "auto":
            schedule = self._cheapest(collective, root, numel, itemsize, edges)
        else:
            schedule = CollectiveSchedule(
                self._route(collective, algorithm, root, edges), numel, itemsize
            )
        if edges is None:
            self._schedules[key] = schedule
        return schedule

    def candidates(self, collective: str, root: int = 0) -> list[str]:
        """Return the names of the algorithms that "auto" considers for this group."""
        names, library = list(ALGORITHMS[collective]), self.topology.library
        if library and library.only_kernels:
            names = [name for name in names if library.kernel(collective, name)] or names
            if len(names) > 1 and np.ptp(self._node_of) == 0:  # NCCL's trees only join nodes
                names = [name for name in names if name != "double_tree"]
        if len(self.members) > MAX_AUTO_PEERS:
            names = [name for name in names if not joins_all_pairs(collective, name)]
        fitting = []
        for name in names or ["pairwise"]:  # an all-to-all cannot avoid joining all pairs
            with suppress(UnsupportedOp):
                fitting.append(self.plan(collective, name, root).name)
        return fitting

    def _cheapest(
        self, collective: str, root: int, numel: int, itemsize: int, edges: Array | None
    ) -> CollectiveSchedule:
        """Return the quickest schedule among the candidates.

        Routing a plan is costly. So they are tried in order of their number of rounds, until the
        latency of the rounds alone exceeds the best time so far.
        """
        plans = [self.plan(collective, name, root) for name in self.candidates(collective, root)]
        first, *rest = sorted(plans, key=lambda plan: plan.round_count)
        best = self.schedule(collective, first.name, root, numel, itemsize, edges)
        library = self.topology.library or Library()
        a_round = min(self.topology.fabric.least_latency, library.ring_step)
        for plan in rest:
            if library.overhead + plan.round_count * a_round > best.time:
                break
            schedule = self.schedule(collective, plan.name, root, numel, itemsize, edges)
            if schedule.time < best.time * (1 - 1e-9):
                best = schedule
        return best

    def _route(
        self, collective: str, algorithm: Algorithm, root: int, edges: Array | None
    ) -> RoutedPlan:
        key = (collective, key_of(algorithm), root)
        if edges is None and key in self._routed:
            return self._routed[key]
        if isinstance(algorithm, Plan):
            plan = verify(algorithm)
        else:
            plan = self.plan(collective, algorithm, root)
        built_in = isinstance(algorithm, str)
        routed = RoutedPlan(plan, self.topology, self.members, edges, built_in=built_in)
        if edges is None:
            self._routed[key] = routed
        return routed

    def _plan(self, collective: str, algorithm: str, root: int) -> Plan:
        library = self.topology.library
        sliced = bool(library and library.kernel(collective, algorithm))
        switch_of = reducing_switches(self.topology)
        request = PlanRequest(
            collective, algorithm, root, self._node_of, lambda: self._rings, sliced, switch_of
        )
        return ALGORITHMS[collective][algorithm](request)

    @cached_property
    def _node_of(self) -> Array:
        return np.asarray(np.array(self.members) // self.topology.gpus_per_node)

    @cached_property
    def _rings(self) -> Array:
        """The rings that suit the network, as `[channel, position]` of ranks within the group."""
        members = np.array(self.members)
        order = np.argsort(members)
        return np.take(
            order, np.searchsorted(members[order], find_rings(self.topology.fabric, members))
        )
