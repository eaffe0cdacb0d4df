"""Showing things in a notebook."""

from typing import Any

from IPython.display import display

from lab import magic
from lab.plots.calibration import comparison
from lab.progress import ProgressBar
from lab.widgets.base import View
from lab.widgets.blocks import ShardingView, first_dtensor
from lab.widgets.findings import FindingsView
from lab.widgets.shared import SharedTensorView
from lab.widgets.training import TrainingView
from lab.widgets.views import Dashboard, MetricsView, TopologyView
from simulators import Run, SharedTensor, Topology
from simulators.asynchrony import Training
from simulators.bugs.findings import Finding, Findings
from simulators.calibration.report import Report
from simulators.planning import Prediction, Ranking
from simulators.processes import servers


def show(thing: Any) -> None:
    """Display the view that suits `thing`, from anywhere in a notebook cell.

    After `import lab`, a `Run`, a `Topology`, a finding or a calibration's report at the end of a
    cell shows itself without this call.

    Args:
        thing: A `Run` gets a `Dashboard`, a `Topology` a `TopologyView`, and a `SharedTensor` a
            `SharedTensorView`. A `Training`, or a dict of them, gets a `TrainingView`. A list or
            a dict of runs gets a `MetricsView`. The report of `calibration.evaluate` is shown as
            its table and its plot, a `planning.Prediction` as its summary and its run's dashboard,
            a `planning.Ranking` as its table, and a view as itself. A `DTensor`, or a list of the
            ranks' DTensors, gets a `ShardingView`. The findings of `sim.find_bugs`, or one of them,
            get a `FindingsView`.

    Example:
        >>> lab.show(sim.Topology.ring(4))  # outside a notebook, a view is shown as text
        <TopologyView of ring...; links: 4 of ...>
    """
    if isinstance(thing, Report):
        _show_report(thing)
    elif isinstance(thing, Prediction):
        print(thing)
        show(thing.run)
    elif isinstance(thing, Ranking):
        print(thing)
    else:
        display(_view_of(thing))  # type: ignore[no-untyped-call]


def _show_report(report: Report) -> None:
    print(report)
    display(comparison(report))  # type: ignore[no-untyped-call]


def _view_of(thing: Any) -> View:
    match thing:
        case View():
            return thing
        case Run():
            return Dashboard(thing)
        case Topology():
            return TopologyView(thing)
        case Finding() | Findings():
            return FindingsView(thing)
        case SharedTensor():
            return SharedTensorView(thing)
        case _ if first_dtensor(thing) is not None:
            return ShardingView(thing)
        case Training():
            return TrainingView(thing)
        case dict() if any(isinstance(value, Training) for value in thing.values()):
            return TrainingView(thing)
        case list() | tuple() | dict():
            return MetricsView(thing)
    raise TypeError(
        "lab.show takes a Run, a Topology, a SharedTensor, a DTensor, a Prediction, a finding, "
        f"the report of `evaluate` or a view, not {type(thing).__name__}."
    )


def register(shell: Any) -> None:
    """Give an IPython shell the `%%ranks` magic and, in a notebook, views and a progress bar."""
    magic.register(shell)
    servers.keep(preloaded=["lab"])
    if hasattr(shell, "kernel"):
        formatter = shell.display_formatter.mimebundle_formatter
        for kind in (Run, Topology, Finding, Findings):
            formatter.for_type(kind, lambda thing: _view_of(thing)._repr_mimebundle_())
        shell.display_formatter.ipython_display_formatter.for_type(Report, _show_report)
        bar = ProgressBar()
        bar.install()
        shell.events.register("pre_run_cell", bar.install)  # a cell may get a fresh context
