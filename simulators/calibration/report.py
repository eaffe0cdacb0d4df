"""A topology's predictions beside measurements."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from statistics import fmean
from typing import TypedDict

from simulators import phrases
from simulators.calibration import nvlink_domains
from simulators.calibration.curves import is_large, listed, placed, shape_of, usable
from simulators.calibration.measurement import Measurement
from simulators.collectives.estimates import schedule_of
from simulators.network.topology import Topology


class PredictionRow(TypedDict):
    """One measured size beside its prediction, in the result of `evaluate`."""

    source: str
    collective: str
    nodes: int
    gpus_per_node: int
    size: int
    measured: float
    predicted: float
    error: float
    algorithm: str


class Report(list[PredictionRow]):
    """A row for each measured size. It prints as a table with a line for each measurement."""

    notes: tuple[str, ...] = ()

    @property
    def error(self) -> float:
        """The mean absolute error at 1 MiB and more or, if no row is as large, at all sizes."""
        return fmean(abs(row["error"]) for row in _large(self))

    def __repr__(self) -> str:
        head = ("collective", "nodes", "GPUs a node", "rows", "mean error", "worst", "log")
        lines: list[Sequence[str]] = [head]
        keys = ("collective", "nodes", "gpus_per_node", "source")
        for (*shape, source), some in groupby(_large(self), lambda row: [*map(row.get, keys)]):
            lines.append((*map(str, shape), *_errors(list(some)), str(source)))
        if len(lines) > 2:
            lines.append(("all", "", "", *_errors(_large(self)), ""))
        return "\n".join([phrases.table(lines), *self.notes])


def evaluate(topology: Topology, measurements: Iterable[Measurement]) -> Report:
    """Compare a topology's predictions with measurements.

    Each measurement is simulated on `topology`, resized to the nodes and GPUs that it ran on. What
    `calibrate` leaves out is left out here too.

    Returns:
        A list with a dict for each measured size, which prints as a table and which `lab.show`
            plots. The keys are `source`, `collective`, `nodes`, `gpus_per_node`, `size`,
            `algorithm`, `measured` and `predicted` in seconds, and `error`, which is predicted /
            measured - 1. The list's own attribute `error` is the mean absolute error at 1 MiB and
            more, and its `notes` name each log whose hosts could not be joined by NVLink.

    Example:
        >>> log = calibration.Measurement("all_reduce", 2, ["1 GB"], ["12.5 ms"], nodes=1)
        >>> switch = sim.Topology.switch(2, "100 GB/s", latency=0)
        >>> round(calibration.evaluate(switch, log)[0]["error"], 2)
        -0.2
    """
    if not isinstance(topology, Topology):
        raise TypeError(f"evaluate takes a Topology and then measurements, not {topology!r:.80}.")
    report = Report()
    for measurement in usable(listed(measurements))[0]:
        domain = topology.gpus_per_node
        if domain > nvlink_domains.LARGEST_HOST or nvlink_domains.is_too_fast_for_nics(measurement):
            measurement = nvlink_domains.regrouped(measurement, domain)
            if not nvlink_domains.fills(measurement, domain):
                cause = nvlink_domains.unfilled(measurement, domain)
                report.notes += (f"Each host counts as a node, since {cause}.",)
        nodes, gpus = shape_of(placed(measurement, domain))
        machine = topology.resized(nodes, gpus)
        for size, measured in zip(measurement.sizes, measurement.times, strict=True):
            schedule = schedule_of(measurement.collective, size, machine)
            report.append(
                PredictionRow(
                    source=measurement.source,
                    collective=measurement.collective,
                    nodes=nodes,
                    gpus_per_node=gpus,
                    size=size,
                    measured=measured,
                    predicted=schedule.time,
                    error=schedule.time / measured - 1,
                    algorithm=schedule.plan.name,
                )
            )
    return report


def _large(rows: Sequence[PredictionRow]) -> Sequence[PredictionRow]:
    return [row for row in rows if is_large(row["size"])] or rows


def _errors(rows: Sequence[PredictionRow]) -> tuple[str, str, str]:
    errors = [row["error"] for row in rows]
    return str(len(rows)), f"{fmean(map(abs, errors)):.1%}", f"{max(errors, key=abs):+.0%}"
