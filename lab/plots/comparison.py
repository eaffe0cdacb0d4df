"""Ways to divide a step, side by side: where the time goes, and what fills the memory."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from lab.plots.style import ALARM, time_axis, with_units
from lab.scenes.comparison import figures_of
from lab.scenes.schema.tools import BarPart, ComparisonScene
from simulators.units import show_size


def times(ax: Axes, scene: ComparisonScene) -> None:
    """Draw each row's step as a bar of its parts, with its figures beside it."""
    rows, parts = scene["rows"], scene["timeParts"]
    sizes = [row.get("times", [0] * len(parts)) for row in rows]
    _stack(ax, sizes, parts)
    for y, row in enumerate(rows):
        if row["refusal"]:
            _beside(ax, 0, y, textwrap.fill(row["refusal"], 70), size=8)
        else:
            lines = textwrap.wrap(f"{row['duration']}, {figures_of(scene, row)}", 44)
            _beside(ax, sum(row["times"]), y, "\n".join(lines), size=9 if len(lines) == 1 else 8)
    names = [f"{row['name']}\n{row.get('detail', '')}".strip() for row in rows]
    ax.set_yticks(range(len(rows)), names, size=8.5 if "detail" in rows[0] else None)
    room = 2.4 if "detail" in rows[0] else 1.9  # for the words, on an axis that long names narrow
    ax.set(xlim=(0, room * max(map(sum, sizes)) or 1), xlabel="step time")
    time_axis(ax.xaxis)
    _legend(ax)


def memory(ax: Axes, scene: ComparisonScene) -> None:
    """Draw each row's peak memory as a bar, by category."""
    rows, parts, capacity = scene["rows"], scene["memoryParts"], scene["capacity"]
    _stack(ax, [row.get("held", [0] * len(parts)) for row in rows], parts)
    for y, row in enumerate(rows):
        if not row["refusal"]:
            peak = sum(row["held"])
            words = ", ".join(filter(None, [show_size(peak), row["verdict"]]))
            _beside(ax, peak, y, words)
    if capacity and capacity <= scene["top"]:
        ax.axvline(capacity, color=ALARM, linestyle="--", linewidth=1.2, label="capacity")
    ax.set(xlim=(0, 1.6 * scene["top"]), yticks=[])
    limit = f", of {show_size(capacity)} on each GPU" if capacity else ""
    ax.set_xlabel(f"peak memory in a step{limit}")
    with_units(ax.xaxis, show_size, 4)
    _legend(ax)


def _stack(ax: Axes, rows: Sequence[Sequence[float]], parts: Sequence[BarPart]) -> None:
    columns = np.array(rows, float).T
    for sizes, ends, part in zip(columns, columns.cumsum(0), parts, strict=True):
        ax.barh(range(len(rows)), sizes, 0.65, ends - sizes, color=part.figure, label=part.name)
    ax.set_ylim(len(rows) - 0.5, -0.5)


def _beside(ax: Axes, x: float, y: int, words: str, size: int = 9) -> None:
    ground = {"color": "white", "pad": 0}  # or the capacity's line would cross the words out
    ax.annotate(words, (x, y), (4, 0), "data", "offset points", va="center", size=size, bbox=ground)


def _legend(ax: Axes) -> None:
    tight = {"borderaxespad": 0.1, "columnspacing": 1, "handlelength": 1.4}
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, **tight)
