"""The topology, and the traffic on it."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.colors import Normalize
from matplotlib.patches import Circle, Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lab.plots.style import ALARM, GROUND, IDLE, INK, LOAD, PALETTE, Options, with_units
from lab.scenes.appearance import MOST_ARROWS, SQUARE_SIZES, STORAGE
from lab.scenes.schema.traffic import (
    ChunkMove,
    GridScene,
    History,
    LinkLoads,
    NetworkScene,
    NetworkShape,
    TrafficTotals,
)
from simulators.units import show_size


def network(ax: Axes, scene: NetworkScene, load: LinkLoads | None = None, legend: str = "") -> None:
    """Draw the topology. With a `load`, colour the links, and add a scale labelled `legend`."""
    busy = np.zeros(2 * len(scene["edges"]))
    if load:
        busy[load["edges"][::2]] = np.array(load["edges"][1::2]) / 1000
    colours = [LOAD(most) if most else IDLE for most in busy.reshape(-1, 2).max(axis=1)]
    lines = [edge["points"] for edge in scene["edges"]]
    widths = [edge["stroke"] for edge in scene["edges"]]
    ax.add_collection(LineCollection(lines, colors=colours, linewidths=0.55 * np.array(widths)))
    for box in scene["boxes"]:
        corner = (box["x"], box["y"])
        ax.add_patch(Rectangle(corner, box["width"], box["height"], fill=False, color=IDLE))
        ax.text(box["x"] + 6, box["labelY"], box["label"], size=7, color=INK)
    patches = [_patch(shape, scene["radius"]) for shape in scene["shapes"]]
    ax.add_collection(PatchCollection(patches, match_original=True, zorder=3))
    for shape in scene["shapes"]:
        colour = IDLE if min(shape["ranks"], default=0) >= scene["used"] else INK
        size = min(9, 0.6 * scene["radius"]) if shape["ranks"] else 7
        if shape["label"]:
            ax.text(
                shape["x"],
                shape["y"],
                shape["label"],
                size=size,
                ha="center",
                va="center_baseline",
                color=colour,
            )
    for tag in scene["tags"]:
        align = ["right", "center", "left"][tag["side"] + 1]
        ax.text(tag["x"], tag["y"], tag["text"], size=7, ha=align, va="center", color=INK)
    if "damage" in scene:
        _damage(ax, scene)
    bottom = scene["height"]
    if "storage" in scene:
        frame = {"boxstyle": "round,pad=0.4", "fc": "#E4E7EA", "ec": STORAGE.figure}
        middle = scene["width"] / 2, bottom + 28
        ax.text(*middle, scene["storage"], size=7, ha="center", va="center", color=INK, bbox=frame)
        bottom += 60
    ax.set(xlim=(0, scene["width"]), ylim=(bottom, 0), aspect="equal")
    ax.set_title(scene["title"].replace(" on ", "\non "), size=10)
    ax.text(
        0.5,
        0,
        scene["note"].partition(",")[0],
        size=7,
        ha="center",
        va="top",
        transform=ax.transAxes,
    )
    ax.set_axis_off()
    if scene["provenance"] and len(ax.figure.axes) == 1:  # among other charts there is no room
        _provenance(ax, scene["provenance"])
    if load:
        scale = ScalarMappable(Normalize(0, 1), LOAD)
        bar = ax.inset_axes((0.3, -0.08, 0.4, 0.025))
        ax.figure.colorbar(
            scale,
            bar,
            orientation="horizontal",
            label=legend,
            ticks=[0, 0.5, 1],
            format=PercentFormatter(1),
        )


def _provenance(ax: Axes, notes: list[str]) -> None:
    """Write the topology's notes below it. The figure grows, so the drawing keeps its size."""
    figure: Any = ax.figure
    width, height = figure.get_size_inches()
    width = max(width, 6.5)
    wrap = textwrap.TextWrapper(int(15 * width), "•  ", "    ").wrap
    lines = [line for note in notes for line in wrap(note)]
    below = 0.15 + 0.15 * len(lines)
    figure.set_size_inches(width, height + below)
    share = below / (height + below)
    figure.get_layout_engine().set(rect=(0, share, 1, 1 - share))
    figure.text(0.02, 0.95 * share, "\n".join(lines), size=8, va="top", linespacing=1.3, color=INK)


def _damage(ax: Axes, scene: NetworkScene) -> None:
    """Mark every fault of the run at once, since a figure has no time slider."""
    for line in scene["damage"]["lines"]:
        edge = scene["edges"][line["edge"]]
        x, y = np.transpose(edge["points"])
        dashes = (1, 2) if line["cut"] else (4, 1)
        width = 0.55 * edge["stroke"] + 0.5
        ax.plot(x, y, color=ALARM, gapcolor="white", dashes=dashes, linewidth=width)
    box = {"boxstyle": "round,pad=0.2", "facecolor": "white", "edgecolor": ALARM}
    style: Options = {"size": 7, "ha": "center", "va": "center", "bbox": box}
    for badge in scene["damage"]["badges"]:
        at, aside = (badge["x"], badge["y"]), (0, -11 * badge["line"])
        ax.annotate(badge["word"], at, aside, textcoords="offset points", **style)


def _patch(shape: NetworkShape, radius: float) -> Circle | Rectangle:
    x, y = shape["x"], shape["y"]
    if shape["kind"] == "hub":
        return Circle((x, y), shape["halfWidth"], facecolor="#E4E7EA", edgecolor=INK, linewidth=0.7)
    if shape["kind"] == "device":
        return Circle((x, y), radius, facecolor="white", edgecolor=INK, linewidth=0.9)
    if shape["kind"] in SQUARE_SIZES:
        height = SQUARE_SIZES[shape["kind"]] * radius
    else:
        height = 9 if shape["label"] else 4
    width = shape["halfWidth"] or height
    if shape["kind"] == "switch":
        width = max(width, 3.8 * len(shape["label"]) + 4)
    face = "white" if shape["ranks"] else "#E4E7EA"
    return Rectangle((x - width, y - height), 2 * width, 2 * height, fc=face, ec=INK, lw=0.7)


def moves(ax: Axes, scene: NetworkScene, moves: list[ChunkMove]) -> None:
    """Draw an arrow from sender to receiver for each message of a round, if they are few."""
    for *_, path in moves if len(moves) <= MOST_ARROWS else []:
        if path:
            first, last = (scene["edges"][way >> 1]["points"] for way in (path[0], path[-1]))
            start, end = first[-(path[0] % 2)], last[path[-1] % 2 - 1]
            style: Options = {"arrowstyle": "-|>", "connectionstyle": "arc3,rad=-0.2", "color": INK}
            style |= {"shrinkA": 9, "shrinkB": 9, "lw": 0.8}
            ax.annotate("", (end[0], end[1]), (start[0], start[1]), arrowprops=style)


def matrix(ax: Axes, scene: TrafficTotals) -> None:
    """Draw the bytes that each rank sent to each other as a heat map."""
    cells, block = np.array(scene["matrix"]), scene["block"]
    edge = len(cells) * block - 0.5
    shown = np.ma.masked_equal(cells, 0)
    image = ax.imshow(shown, LOAD, vmin=0, vmax=cells.max() or 1, extent=(-0.5, edge, edge, -0.5))
    if cells.any():
        with_units(ax.figure.colorbar(image, ax=ax, shrink=0.6).ax.yaxis, show_size, ticks=4)
    title = "Bytes sent" + (f", by blocks of {block} ranks" if block > 1 else "")
    title += f"\n{scene['note']}" if scene["note"] else ""
    ax.set(title=title, xlabel="to rank", ylabel="from rank", facecolor=GROUND)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(
            MaxNLocator(8 if len(cells) <= 8 else 5, integer=True, min_n_ticks=1)
        )
    if edge > 2000:  # numbers of four or five digits would run into each other
        ax.xaxis.set_major_locator(MaxNLocator(2, integer=True))


def grid(ax: Axes, scene: GridScene, numbers: History | None, after: int) -> None:
    """Draw whose contributions each rank holds once `after` rounds are over."""
    columns, wanted = len(scene["columns"]), scene["wanted"]
    patches = [
        Rectangle((x + 0.05, y + 0.1), 0.9, 0.8, fc=GROUND)
        for y, x in np.ndindex(len(scene["rows"]), columns)
    ]
    for cell, number in _replayed(scene["history"], after).items():
        (y, x), symbol = divmod(cell, columns), scene["symbols"][number]
        parts = [(0, symbol["count"] / wanted, 0)]
        if wanted == 1:
            parts = [(0, 1, symbol["parts"][0])]
        elif wanted * columns <= 160:
            parts = [(part / wanted, 1 / wanted, part) for part in symbol["parts"]]
        top = 0.68 if numbers and columns <= 16 else 0.1
        patches += [
            Rectangle(
                (x + 0.05 + 0.9 * at, y + top),
                0.9 * width,
                0.9 - top,
                fc=PALETTE[owner % len(PALETTE)],
            )
            for at, width, owner in parts
        ]
    ax.add_collection(PatchCollection(patches, match_original=True))
    for cell, text in _replayed(numbers if numbers and columns <= 16 else [], after).items():
        y, x = divmod(cell, columns)
        ax.text(
            x + 0.5,
            y + 0.38,
            textwrap.shorten(text, max(4, 44 // columns), placeholder="…"),
            size=7,
            ha="center",
            va="center",
        )
    every = -(-columns * len(str(scene["columns"][-1])) // 16)
    ax.set_xticks(np.arange(0, columns, every) + 0.5, map(str, scene["columns"][::every]))
    ax.set_yticks(np.arange(len(scene["rows"])) + 0.5, scene["rows"], size=8)
    rounds = len(scene["history"]) - 1
    ax.set(xlim=(0, columns), ylim=(len(scene["rows"]), 0), xlabel="chunk")
    ax.set_title(f"Whose parts each rank holds\nafter round {after} of {rounds}")


def _replayed(history: History, after: int) -> dict[int, Any]:
    """Return the content of each cell once `after` rounds are over."""
    changes: list[Any] = [item for changes in history[: after + 1] for item in changes]
    return dict(zip(changes[::2], changes[1::2], strict=True))
