"""One rank's memory over time, and every rank's peak, both stacked by category."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lab.plots.style import ALARM, INK, PALETTE, Folds, Options, time_range, with_units
from lab.scenes import appearance
from lab.scenes.memory import curve_of, name_of
from lab.scenes.schema.runs import MemoryScene, RefusedRequest
from simulators.units import show_size

COLOURS, REFUSED = PALETTE[:5], appearance.REFUSED_REQUEST.figure
MOST_TICKS = 8
ON_TOP: Options = {"clip_on": False, "zorder": 3}


def at_peak(scene: MemoryScene, rank: int) -> list[int]:
    """Return a rank's bytes by category at its peak."""
    curve = curve_of(scene, rank)
    return list(curve["held"][curve["peak"]])


def over_time(ax: Axes, scene: MemoryScene, window: tuple[float, float], folds: Folds) -> None:
    """Draw the memory of the scene's first rank as stacked areas."""
    rank = scene["first"]
    curve, peak = curve_of(scene, rank), at_peak(scene, rank)
    time_range(ax, *window, folds)
    times, held = [*curve["times"], ax.get_xlim()[1]], np.array([*curve["held"], curve["held"][-1]])
    labels = [
        f"{name}, {show_size(size)} at the peak" if column.any() else "_unused"
        for name, size, column in zip(scene["categories"], peak, held.T, strict=True)
    ]
    ax.stackplot(times, held.T, labels=labels, colors=COLOURS, step="post", linewidth=0)
    ax.step(times, held.sum(axis=1), where="post", color=INK, linewidth=0.4)
    label = f"peak {show_size(sum(peak))}"
    ax.plot(times[curve["peak"]], sum(peak), "D", mfc="white", color=INK, label=label, **ON_TOP)
    _memory_axis(ax, scene)
    if requests := scene["requests"].get(str(rank)):
        _refused(ax, requests, scene["capacity"])
    ax.set_ylabel(f"memory of {name_of(scene, rank)}")
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0.1)


def _refused(ax: Axes, requests: list[RefusedRequest], capacity: float | None) -> None:
    """Draw each refused request on top of what was in use, with an arrowhead if it is cut off."""
    ceiling, last = ax.get_ylim()[1], requests[-1]
    for request in requests:
        time, label = request["time"], "out of memory" if request is last else ""
        ax.axvline(time, color=ALARM, linewidth=1.5, label=label, **ON_TOP)
        if "wanted" in request:
            top = min(request["used"] + max(request["wanted"], ceiling / 50), ceiling)
            label = f"refused request, {show_size(request['wanted'])}" if label else ""
            ax.vlines(time, request["used"], top, REFUSED, linewidth=14, label=label, **ON_TOP)
            if top == ceiling:
                ax.plot(time, top, "^", color=REFUSED, markersize=18, **ON_TOP)
    if (limit := last.get("limit", ceiling)) != capacity and limit < ceiling:
        label = f"left by the fault, {show_size(limit)}"
        ax.axhline(limit, color=ALARM, linestyle=":", linewidth=1.2, label=label)
    ax.set_xlabel(f"{ax.get_xlabel()}\n{textwrap.fill(last['text'], 120)}")


def peaks(ax: Axes, scene: MemoryScene) -> None:
    """Draw a stacked bar for the peak of each rank, or of each block of ranks."""
    held, block = np.array([at_peak(scene, rank) for rank in scene["bars"]]).T, scene["block"]
    middles = block * np.arange(len(scene["bars"])) + (block - 1) / 2
    for sizes, tops, colour in zip(held, held.cumsum(axis=0), COLOURS, strict=True):
        ax.bar(middles, sizes, 0.8 * block, tops - sizes, color=colour)
    _memory_axis(ax, scene, ticks=2)
    ax.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 4, 8, 10]))
    ax.set(xlim=(-0.5, block * len(middles) - 0.5), ylabel="peak")
    noun = "simulated rank" if scene["standsFor"] else "rank"
    ax.set_xlabel(noun if block == 1 else f"{noun} (the fullest of every {block})")
    if sizes := scene["standsFor"]:  # they are not evenly spaced, so each tick names its own
        every = -(-len(middles) // MOST_TICKS)
        names = [f"{rank}\n× {sizes[str(rank)]:,}" for rank in scene["bars"][::every]]
        ax.set_xticks(middles[::every], names)


def _memory_axis(ax: Axes, scene: MemoryScene, ticks: int = 5) -> None:
    if scene["near"] and scene["capacity"] is not None:
        label = f"capacity {show_size(scene['capacity'])}"
        ax.axhline(scene["capacity"], color=ALARM, linestyle="--", linewidth=1.2, label=label)
    ax.set_ylim(0, 1.08 * scene["top"])
    with_units(ax.yaxis, show_size, ticks)
