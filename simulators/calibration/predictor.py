"""Predicting a curve quickly, for the thousands of sets of parameters that a fit tries.

Routing is the slow part of an estimate, and routes do not depend on the parameters. So each plan is
routed only twice: once with NICs so fast that only the links in a node count, and once with NICs so
slow that only they count. A prediction scales those two results, takes the slower for each round,
and applies the cost model.
"""

from dataclasses import replace

import numpy as np

from simulators.arrays import Array
from simulators.calibration.curves import TimingCurve
from simulators.calibration.parameters import Parameters, topology_of
from simulators.collectives.cost_model import Demand, round_costs
from simulators.collectives.planner import CollectivePlanner, check_algorithm
from simulators.collectives.timing import RoutedPlan
from simulators.network.library import Library
from simulators.network.topology import Topology

_FAST, _SLOW = 1e12, 1e-12
_INSIDE = {"bandwidth": 1.0, "latency": 1.0, "nic_bandwidth": _FAST, "nic_latency": 1 / _FAST}
_OUTSIDE = {"bandwidth": 1.0, "latency": 1.0, "nic_bandwidth": _SLOW, "nic_latency": 1 / _SLOW}


class CurvePredictor:
    """The routed plans of one curve's candidate algorithms, ready to be timed again and again."""

    def __init__(self, curve: TimingCurve, start: Topology, figures: Parameters) -> None:
        self.curve, self._gpu = curve, start.gpu
        inside, outside = (
            topology_of(start, {**figures, **probe}).resized(curve.nodes, curve.gpus_per_node)
            for probe in (_INSIDE, _OUTSIDE)
        )
        ranks = range(inside.world_size)
        check_algorithm(curve.collective, "auto", len(ranks))
        planner = CollectivePlanner(inside, ranks)
        self._routed = []
        for name in planner.candidates(curve.collective):
            plan = planner.plan(curve.collective, name, 0)
            near, far = _merged(*(RoutedPlan(plan, t, ranks).demand for t in (inside, outside)))
            share = near.largest * plan.kind.buffers(len(ranks)) / plan.chunks
            self._routed.append((name, near, far, curve.sizes[:, None] * share))

    def times(self, figures: Parameters, library: Library) -> Array:
        """Return what `sim.estimate` gives on `topology_of(start, figures)`, at each size."""
        options = []
        for name, near, far, sizes in self._routed:
            demand, kernel = _scaled(near, far, figures), library.kernel(near.collective, name)
            nbytes = self.curve.sizes[:, None]
            waits, drains = round_costs(demand, sizes, nbytes, library, kernel, self._gpu)
            options.append((waits + drains) @ demand.repeats)
        quickest: Array = np.min(options, axis=0)
        return quickest


def _scaled(near: Demand, far: Demand, figures: Parameters) -> Demand:
    """Combine the demands inside nodes (`near`) and between them (`far`) at these speeds."""
    inside, outside = 1 / figures["bandwidth"], _SLOW / figures["nic_bandwidth"]
    return replace(
        near,
        latency=np.maximum(
            near.latency * figures["latency"], far.latency * _SLOW * figures["nic_latency"]
        ),
        seconds_per_byte=np.maximum(near.seconds_per_byte * inside, far.seconds_per_byte * outside),
        together=max(near.together * inside, far.together * outside),
    )


def _merged(*demands: Demand) -> list[Demand]:
    """Merge equal rounds into one that repeats: a chain through 2,048 ranks has only two kinds."""
    names = ("latency", "seconds_per_byte", "largest", "peers", "across_nodes")
    table = np.array([getattr(demand, name) for demand in demands for name in names])
    _, first, kind = np.unique(table, return_index=True, return_inverse=True, axis=1)
    repeats = np.bincount(kind.ravel(), demands[0].repeats)
    return [
        replace(demand, repeats=repeats, **{name: getattr(demand, name)[first] for name in names})
        for demand in demands
    ]
