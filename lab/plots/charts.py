"""Things against time: the timeline and metrics."""

import math
import textwrap
from collections import defaultdict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.ticker import MaxNLocator

from lab.plots.style import (
    ALARM,
    INK,
    Folds,
    Options,
    line_style,
    shortened,
    time_axis,
    time_range,
)
from lab.scenes.appearance import LEGENDS, NEVER_MERGED, STRETCHES
from lab.scenes.schema.runs import MetricChart, MetricSeries, TimelineOverview, TimelineScene

MARKERS = {"stuck": "s", "failed": "X", "corrupted": "D"}  # for the kinds that are a moment
ON_TOP: Options = {"clip_on": False, "zorder": 3}
MOST_SPACED_ROWS = 32  # past this, gaps and thin lanes are finer than a pixel, and only shimmer
MOST_LABELLED_ROWS, LETTERS_ACROSS = 16, 140
LINE_HEIGHT, TOTALS_PITCH = 13, 46  # in points


def timeline(ax: Axes, scene: TimelineScene, folds: Folds) -> None:
    """Draw a row of bars for each rank, with its totals on the right."""
    bars = [(bar.row, bar.kind, bar.start, bar.end) for bar in scene["stretches"]]
    row, kind, start, end = np.array(bars).reshape(-1, 4).T
    if scene["overview"]:
        _overview(ax, scene, scene["overview"])
    for number, name in enumerate(scene["kinds"]):
        y, left, right = row[kind == number], start[kind == number], end[kind == number]
        if scene["overview"] and name not in NEVER_MERGED:
            continue
        if name in MARKERS and len(y):
            marker, colour = MARKERS[name], STRETCHES[name].colour.figure
            label = ", ".join(_errors(scene, number)[:3]) if name == "failed" else name
            ax.scatter(left, y + 0.5, marker=marker, color=colour, label=label, **ON_TOP)
        elif name == "micro-batch":
            _microbatches(ax, scene, number)
        elif len(y):
            colour, (top, bottom) = STRETCHES[name].colour.figure, STRETCHES[name].figure_lane
            if len(scene["ranks"]) > MOST_SPACED_ROWS:
                if bottom - top < 0.5:
                    continue
                top, bottom = 0, 1
            corners = [(left, y + top), (right, y + top), (right, y + bottom), (left, y + bottom)]
            boxes = list(np.transpose(corners, (2, 0, 1)))
            label = LEGENDS[name]
            ax.add_collection(PolyCollection(boxes, facecolors=colour, linewidths=0, label=label))
            if name in ("fault", "crashed"):  # either may take no time at all
                ax.vlines(left, y, y + 1, ALARM, linewidth=2, **ON_TOP)
    if (parting := scene.get("parting")) and parting.row is not None:
        ring: Options = {"s": 160, "facecolors": "none", "edgecolors": INK, "linewidths": 1.8}
        ax.scatter(parting.time, parting.row + 0.5, label="the runs part", **ON_TOP | ring)
    ranks = scene["ranks"]
    _label_rows(ax, scene)
    for place, title in scene["headings"]:
        ax.text(
            0.005,
            place + 0.6,
            title,
            weight="bold",
            va="center",
            transform=ax.get_yaxis_transform(),
        )
    ax.set(ylim=(len(ranks), 0), ylabel="rank")
    time_range(ax, scene["start"], scene["end"], folds)
    merged = " Each column has a height for each kind's share of the time." * bool(
        scene["overview"]
    )
    ax.set_xlabel("\n".join([ax.get_xlabel(), *textwrap.wrap(scene["caption"] + merged, 110)]))
    if len(row):
        tight: Options = {"borderaxespad": 0.1, "columnspacing": 1, "handlelength": 1}
        _, labels = ax.get_legend_handles_labels()
        fits = sum(1.3 * len(label) + 4 for label in labels) < _letters_across(scene)
        ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=7 if fits else 4, **tight)


def _letters_across(scene: TimelineScene) -> int:
    """Estimate how many small letters fit along the axis, which the totals have narrowed."""
    return LETTERS_ACROSS - 11 * len(scene["totals"])


def _label_rows(ax: Axes, scene: TimelineScene) -> None:
    """Write the rank and the totals of as many rows as have room, the notable ones first."""
    ranks, awaited = scene["ranks"], scene["awaited"]
    height = ax.bbox.height * 72 / ax.figure.dpi
    every = math.ceil(len(ranks) * LINE_HEIGHT / height)
    rows: list[int] = []
    for row in (*awaited, *scene["named"], *range(0, len(ranks), every)):
        if ranks[row] is not None and all(abs(row - other) >= 0.8 * every for other in rows):
            rows.append(row)
    names = [f"▸ {ranks[row]}" if row in awaited else str(ranks[row]) for row in rows]
    ax.set_yticks([row + 0.5 for row in rows], names)
    notable: Options = {"color": ALARM, "weight": "bold"}
    for row, tick in zip(rows, ax.get_yticklabels(), strict=True):
        tick.set(**notable if row in awaited else {})
    for place, column in enumerate(scene["totals"], start=1):
        style: Options = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points"}
        style |= {"ha": "right", "va": "center", "size": 8, "annotation_clip": False}
        offset = 6 + TOTALS_PITCH * place
        ax.annotate(column["heading"], (1, 0), (offset, 11), weight="bold", **style)
        for row in rows:
            colour = ALARM if row in awaited else INK
            ax.annotate(column["texts"][row], (1, row + 0.5), (offset, 0), color=colour, **style)


def _overview(ax: Axes, scene: TimelineScene, overview: TimelineOverview) -> None:
    """Draw the merged columns, with the kinds stacked in each row by their shares of the time."""
    edges = overview["edges"]
    margin = 0.2 if len(scene["ranks"]) <= MOST_SPACED_ROWS else 0
    reached = {row: np.full(len(edges) - 1, row + margin) for row in range(len(scene["ranks"]))}
    outlines = defaultdict(list)
    x = np.repeat(edges, 2)[1:-1]
    for row, kind, percentages in overview["shares"]:
        top, bottom = reached[row], reached[row] + (1 - 2 * margin) * np.array(percentages) / 100
        y = np.r_[np.repeat(top, 2), np.repeat(bottom, 2)[::-1]]
        outlines[kind].append(np.c_[np.r_[x, x[::-1]], y])
        reached[row] = bottom
    for kind, shapes in sorted(outlines.items()):
        name = scene["kinds"][kind]
        colour = STRETCHES[name].colour.figure
        style: Options = {"facecolors": colour, "linewidths": 0, "snap": False}
        ax.add_collection(PolyCollection(shapes, label=LEGENDS[name], **style))


def _microbatches(ax: Axes, scene: TimelineScene, kind: int) -> None:
    """Frame each micro-batch that is wide enough, and name it "F3", or else just "3"."""
    if len(scene["ranks"]) > MOST_LABELLED_ROWS:
        return
    letter, frames = (scene["end"] - scene["start"]) / _letters_across(scene), []
    for bar in scene["stretches"]:
        start, end = max(bar.start, scene["start"]), min(bar.end, scene["end"])
        row, name = bar.row, scene["texts"][bar.name] or ""
        if bar.kind != kind or end - start <= letter / 2:
            continue
        frames.append([(start, row + 0.2), (end, row + 0.2), (end, row + 0.8), (start, row + 0.8)])
        names = name, name[1:].partition(".")[0]
        if fits := [words for words in names if len(words) * letter < end - start]:
            ax.text((start + end) / 2, row + 0.52, fits[0], ha="center", va="center", size=7)
    ax.add_collection(PolyCollection(frames, facecolors="none", edgecolors="white", lw=0.7))


def _errors(scene: TimelineScene, kind: int) -> list[str]:
    calls = (bar.call for bar in scene["stretches"] if bar.kind == kind and bar.call is not None)
    return sorted({scene["texts"][scene["calls"][call].error] or "" for call in calls})


def metric(ax: Axes, chart: MetricChart, x: str, several: bool) -> None:
    """Draw one metric against `x`: the mean over ranks as a line, and their range as a band."""
    lines = []
    for series in chart["series"]:
        across = series["time"] if x == "time" else series["step"]
        at, mean, low, high = np.array(
            [across, series["mean"], series["low"], series["high"]], float
        )
        style = line_style(series["style"])
        lines += ax.plot(at, mean, marker="o" if len(at) < 10 else "", **style)
        ax.fill_between(at, low, high, color=style["color"], alpha=0.2, linewidth=0)
    ax.set(xlabel="simulated time" if x == "time" else "step", ylabel=shortened(chart["name"], 30))
    if all(value is None for series in chart["series"] for value in series["mean"]):
        ax.text(0.5, 0.5, "no finite values", ha="center", transform=ax.transAxes)
        ax.set(xticks=[], yticks=[])
    elif x == "time":
        time_axis(ax.xaxis, ticks=4)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    if several:
        ax.legend(lines, list(map(_label, chart["series"])))


def _label(series: MetricSeries) -> str:
    broken = series["brokenAt"]
    label = shortened(series["label"], 30)
    return label if broken is None else f"{label}: not finite at step {broken}"
