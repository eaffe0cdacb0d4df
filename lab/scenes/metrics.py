"""What the ranks recorded: for each name and run, the mean and range over ranks at each step."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from lab.scenes.schema.runs import MetricSeries, MetricsScene
from simulators import Run
from simulators.trace.record import MetricRow

MOST_CHARTS, MOST_POINTS = 12, 400


def metrics(runs: Mapping[str, Run], x: str) -> MetricsScene:
    """Build a chart for each recorded name, with a series for each of the labelled runs."""
    charts: dict[str, list[MetricSeries]] = defaultdict(list)
    for number, (label, run) in enumerate(runs.items()):
        by_name: dict[str, list[MetricRow]] = defaultdict(list)
        for row in run.record.metrics:
            by_name[row.name].append(row)
        class_size = run.record.class_sizes()
        for name, rows in by_name.items():
            charts[name].append(_series(label, number, rows, class_size))
    more = f"{MOST_CHARTS} of {len(charts)} metrics; run.metrics has them all."
    return {
        "x": x,
        "several": len(runs) > 1,
        "charts": [{"name": name, "series": charts[name]} for name in list(charts)[:MOST_CHARTS]],
        "note": more if len(charts) > MOST_CHARTS else "",
    }


def _series(
    label: str, style: int, rows: list[MetricRow], class_size: Callable[[int], int]
) -> MetricSeries:
    step, time, value = np.array([(row.step, row.time, row.value) for row in rows]).T
    steps, which = np.unique(step, return_inverse=True)
    # A long curve is thinned by merging neighbours, so that the range still shows every spike.
    point = which * min(len(steps), MOST_POINTS) // len(steps)
    weight = np.array([class_size(row.rank) for row in rows])
    count = np.bincount(point, weight)
    low, high = np.full(len(count), np.inf), np.full(len(count), -np.inf)
    with np.errstate(invalid="ignore"):
        np.minimum.at(low, point, value)
        np.maximum.at(high, point, value)
    broken = step[~np.isfinite(value)]
    return {
        "label": label,
        "style": style,
        "step": _for_json(np.bincount(point, weight * step) / count),
        "time": _for_json(np.bincount(point, weight * time) / count),
        "mean": _for_json(np.bincount(point, weight * value) / count),
        "low": _for_json(low),
        "high": _for_json(high),
        "steps": len(steps),
        "brokenAt": int(broken.min()) if len(broken) else None,
    }


def _for_json(values: Iterable[float]) -> list[float | None]:
    """Round the values to keep the scene small. JSON has no NaN or infinity, so those are None."""
    return [float(f"{value:.7g}") if np.isfinite(value) else None for value in values]
