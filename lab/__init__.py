"""What a person sees and touches: views of runs and topologies, lessons and their exercises."""

from IPython.core.getipython import get_ipython as _get_ipython

from lab import display as _display
from lab.course_progress import CourseProgress
from lab.display import show
from lab.sweeps.plot import plot_sweep
from lab.sweeps.running import replay, sweep
from lab.widgets.atlas import ErrorAtlas
from lab.widgets.blocks import ShardingView
from lab.widgets.explorer import Explorer
from lab.widgets.findings import FindingsView
from lab.widgets.injector import FaultInjector
from lab.widgets.planner import Planner
from lab.widgets.shared import SharedTensorView
from lab.widgets.strategies import StrategyComparison
from lab.widgets.training import StaleUpdates, TrainingView
from lab.widgets.views import (
    Dashboard,
    DiagnosisView,
    MemoryView,
    MetricsView,
    TimelineView,
    TopologyView,
    TrafficView,
)
from simulators import code_origin as _code_origin

__all__ = [
    "CourseProgress",
    "Dashboard",
    "DiagnosisView",
    "ErrorAtlas",
    "Explorer",
    "FaultInjector",
    "FindingsView",
    "MemoryView",
    "MetricsView",
    "Planner",
    "ShardingView",
    "SharedTensorView",
    "StrategyComparison",
    "StaleUpdates",
    "TimelineView",
    "TopologyView",
    "TrafficView",
    "TrainingView",
    "plot_sweep",
    "replay",
    "show",
    "sweep",
]

_code_origin.mark_as_library(__path__)
if (_shell := _get_ipython()) is not None:
    _display.register(_shell)
