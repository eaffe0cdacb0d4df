"""A topology as shapes and lines, and the way from its links to those lines."""

import numpy as np

from lab.scenes.layouts import HEIGHT, HUB_RADIUS, layout_of
from lab.scenes.schema.traffic import (
    LinkLoads,
    NetworkEdge,
    NetworkScene,
    NetworkShape,
    OutsideLabel,
    ShapeKind,
)
from simulators import Topology, phrases
from simulators.arrays import Array
from simulators.units import show_bandwidth, show_seconds

MOST_NOTES = 24
LETTER_WIDTH = 7.8  # in pixels, of a label outside a shape


class Drawing:
    """A topology as shapes and edges, with the map from its vertices and links to them.

    In a large topology several vertices share a shape, and several cables share an edge. `shape_of`
    has each vertex's shape. Edge `k` is drawn from its shape `a` to its shape `b`. Direction `2k`
    runs that way, and direction `2k + 1` runs back.
    """

    def __init__(self, topology: Topology) -> None:
        self.topology, self.graph = topology, topology.fabric.graph
        self._layout = layout_of(topology.fabric)
        _, first, same = np.unique(
            self._layout.xy.round(3), axis=0, return_index=True, return_inverse=True
        )
        self._first = np.sort(first)
        self.shape_of: Array = np.searchsorted(self._first, first[same.ravel()])
        self._xy = self._layout.xy[self._first]
        gaps = np.linalg.norm(self._xy[:, None] - self._xy, axis=2)
        self._radius = float(
            np.clip(0.43 * gaps[gaps > 0].min(initial=99), 2.5, self._layout.most_radius)
        )

        a, b = self.shape_of[self.graph.ends.T]
        pair = np.where(a == b, -1, np.minimum(a, b) * len(self._xy) + np.maximum(a, b))
        self._pairs = np.unique(pair[pair >= 0])
        self._edge_of = np.where(a == b, -1, np.searchsorted(self._pairs, pair))

    def directions(self, links: Array) -> Array:
        """Return the direction that each link is drawn as, or a negative one inside a shape."""
        backward = self.shape_of[self.graph.tail(links)] > self.shape_of[self.graph.head(links)]
        return np.asarray(2 * self._edge_of[links >> 1] + backward)

    def edge_between(self, a: int, b: int) -> int:
        """Return the edge that joins two shapes."""
        return int(np.searchsorted(self._pairs, min(a, b) * len(self._xy) + max(a, b)))

    def a_cable_of_each_edge(self) -> list[tuple[int | str, ...]]:
        """Return one cable for each edge, by its ends: ranks or the names of switches."""
        edges, first = np.unique(self._edge_of, return_index=True)
        cables = np.sort(self.graph.ends[first[edges >= 0]])
        return [tuple(map(self.graph.label, ends)) for ends in cables]

    def loads(self, links: Array, busy: Array) -> LinkLoads:
        """Give each direction and each shape the load of its busiest link."""
        direction = self.directions(links)
        inside = direction < 0
        return {
            "edges": _greatest(direction[~inside], busy[~inside]),
            "shapes": _greatest(self.shape_of[self.graph.tail(links[inside])], busy[inside]),
        }

    def scene(self, ranks: int | None = None) -> NetworkScene:
        """Build the drawing, in which devices past the first `ranks` are marked as unused."""
        members = np.split(
            np.argsort(self.shape_of, kind="stable"), np.cumsum(np.bincount(self.shape_of))[:-1]
        )
        shapes = [self._shape(index, vertices) for index, vertices in enumerate(members)]
        folded = max(len(shape["ranks"]) for shape in shapes)
        holders = [shape for shape in shapes if shape["ranks"]]
        noun = "node" if self.topology.nodes > 1 and folded > 1 else "rank"
        note = (
            f"Each square stands for up to {folded:,} ranks, and is numbered by its first {noun}."
        )
        if folded == 1:
            note = "The small squares are NICs." if self.topology.nodes > 1 else ""
        scene: NetworkScene = {
            "title": repr(self.topology)[len("<Topology ") : -1],
            "note": note,
            "provenance": _provenance(self.topology.notes),
            "tags": self._tags(holders, noun),
            "width": self._layout.width,
            "height": HEIGHT,
            "used": ranks or self.graph.devices,
            "radius": self._radius,
            "boxes": self._layout.boxes,
            "shapes": shapes,
            "edges": self._edges(),
        }
        if self.topology.storage:
            scene["storage"] = f"storage: {self.topology.storage}"
        return scene

    def _tags(self, shapes: list[NetworkShape], noun: str) -> list[OutsideLabel]:
        """If the shapes' labels do not all fit inside, erase them and return a few for outside."""
        if 5.4 * max(len(shape["label"]) for shape in shapes) <= 2 * self._radius:
            return []
        tags: list[OutsideLabel] = []
        for index, shape in enumerate(shapes):
            if index % -(-len(shapes) // 8) == 0:
                out = np.array([shape["x"] - self._layout.width / 2, shape["y"] - HEIGHT / 2])
                out /= np.linalg.norm(out) or 1
                x, y = ((shape["x"], shape["y"]) + out * (self._radius + 11)).tolist()
                side = round(float(np.clip(2 * out[0], -1, 1)))
                text = f"{noun} {shape['label']}"
                room = LETTER_WIDTH * len(text) * abs(side)  # or a long number would be cut off
                x = min(max(x, room), self._layout.width - room)
                tags.append({"x": x, "y": y, "side": side, "text": text})
            shape["label"] = ""
        return tags

    def _shape(self, index: int, vertices: Array) -> NetworkShape:
        ranks = vertices[vertices < self.graph.devices].tolist()
        name = str(self.graph.label(vertices[0]))
        half_width = self._layout.bars.get(vertices[0], 0)
        kind: ShapeKind
        if not ranks:
            label = name.rpartition("/")[2]
            kind = "nic" if "/" in name and label.startswith("nic") else "switch"
            kind = "hub" if vertices[0] == self._layout.hub else kind
            if kind == "nic" or 6.2 * len(label) > (2 * half_width or self._room(index)):
                label = ""
            name += f" and {len(vertices) - 1} more" if len(vertices) > 1 else ""
        elif len(vertices) == 1:
            kind, label, name = "device", name, f"rank {name}"
        else:
            nodes = sorted({rank // self.topology.gpus_per_node for rank in ranks})
            kind, label, name = "block", str(ranks[0]), phrases.ranks(ranks)
            if self.topology.nodes > 1:
                label, name = str(nodes[0]), f"node {phrases.ranges(nodes)} ({name})"
        x, y = self._xy[index].round(1).tolist()
        return {
            "x": x,
            "y": y,
            "kind": kind,
            "name": name,
            "label": label,
            "halfWidth": HUB_RADIUS if kind == "hub" else half_width,
            "ranks": ranks,
        }

    def _room(self, index: int) -> float:
        gaps = np.linalg.norm(self._xy - self._xy[index], axis=1)
        return float(gaps[gaps > 0].min(initial=999)) * 1.1

    def _edges(self) -> list[NetworkEdge]:
        drawn = self._edge_of >= 0
        edge = self._edge_of[drawn]
        cables = np.bincount(edge)
        bandwidth = np.bincount(edge, self.graph.bandwidth[drawn])
        latency = np.bincount(edge, self.graph.latency[drawn]) / np.maximum(cables, 1)
        widest = bandwidth[np.isfinite(bandwidth)].max(initial=1)
        thickest = min(5, 0.4 * self._radius, (4 * len(self._xy) / (len(cables) or 1)) ** 2 + 0.5)
        stroke = 1 + np.sqrt(np.minimum(bandwidth / widest, 1.3)) * thickest
        return [
            {
                "a": a,
                "b": b,
                "points": self._line(a, b).round(1).tolist(),
                "stroke": round(float(stroke[k]), 2),
                "bandwidth": show_bandwidth(bandwidth[k]),
                "latency": show_seconds(latency[k]),
                "cables": int(cables[k]),
            }
            for k, (a, b) in enumerate(divmod(pair, len(self._xy)) for pair in self._pairs.tolist())
        ]

    def _line(self, a: int, b: int) -> Array:
        """Return an edge's points: a straight line, or an arc if another shape is in the way."""
        start, end = self._port(a, b), self._port(b, a)
        along = end - start
        length = float(np.linalg.norm(along))
        normal = np.array([-along[1], along[0]]) / length
        others = np.delete(self._xy, [a, b], axis=0) - start
        between = (others @ along > 0) & (others @ along < length**2)
        if not (between & (abs(others @ normal) < self._radius * 0.8)).any():
            return np.array([start, end])
        outward = (start + end) / 2 - (self._layout.width / 2, HEIGHT / 2)
        bend = min(self._layout.most_bend, 14 + 0.13 * length) * (1 if normal @ outward > 0 else -1)
        t = np.linspace(0, 1, 17)[:, None]
        return np.asarray(start + t * along + bend * (4 * t * (1 - t)) ** 0.7 * normal)

    def _port(self, shape: int, toward: int) -> Array:
        """Return where an edge meets a shape. It meets a wide switch at the nearest point."""
        if self._first[shape] == self._layout.hub:
            out = self._xy[toward] - self._xy[shape]
            return np.asarray(self._xy[shape] + HUB_RADIUS * out / np.linalg.norm(out))
        (x, y), reach = self._xy[shape], self._layout.bars.get(self._first[shape], 0)
        return np.array([np.clip(self._xy[toward, 0], x - reach, x + reach), y])


def _provenance(notes: tuple[str, ...]) -> list[str]:
    """Shorten a topology's notes, since a file may hold any number of any length."""
    shown = [note if len(note) <= 500 else f"{note[:499]}…" for note in notes[:MOST_NOTES]]
    if hidden := len(notes) - len(shown):
        shown.append(f"And {hidden:,} more, in topology.notes.")
    return shown


def _greatest(index: Array, busy: Array) -> list[int]:
    """Return each distinct index and its greatest load in thousandths, in one flat list."""
    distinct, which = np.unique(index, return_inverse=True)
    most = np.zeros(len(distinct))
    np.maximum.at(most, which, busy)
    return [int(n) for n in np.stack([distinct, np.ceil(1000 * most - 1e-6)], axis=1).ravel()]
