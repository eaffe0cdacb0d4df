"""The parts of a scene that show a topology and the traffic on it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, NotRequired, TypedDict

ShapeKind = Literal["device", "block", "nic", "switch", "hub"]
"""A block stands for several ranks, and a hub is a switch that is drawn as a disc in the middle."""


class NetworkShape(TypedDict):
    """A device or a switch, or several that are drawn as one."""

    x: float
    y: float
    kind: ShapeKind
    name: str  # for the tooltip
    label: str  # written on the shape, and empty if there is no room
    halfWidth: float  # of a wide switch or a hub, and otherwise 0
    ranks: list[int]


class NetworkEdge(TypedDict):
    """All the cables between two shapes, drawn as one line.

    Edge `k` has two directions: `2k` runs from `a` to `b`, and `2k + 1` runs back.
    """

    a: int  # an index into the shapes
    b: int
    points: list[list[float]]  # the x and y of each corner, from `a` to `b`
    stroke: float  # the line's width, which grows with the bandwidth
    bandwidth: str
    latency: str
    cables: int


class NodeBox(TypedDict):
    """The frame round one node of a cluster."""

    x: float
    y: float
    width: float
    height: float
    label: str
    labelY: float


class OutsideLabel(TypedDict):
    """A label that stands beside its shape, because the shape is too small for it."""

    x: float
    y: float
    side: int  # the text lies to the left of the point (-1), on it (0) or to its right (1)
    text: str


class FaultPeriod(TypedDict):
    """The time for which a fault's mark is active."""

    start: float
    end: float | None  # None if the mark stays


class DamagedEdge(FaultPeriod):
    """A dashed or dotted line over an edge that is slow or cut."""

    edge: int
    cut: bool


class FaultBadge(FaultPeriod):
    """A word, such as "crashed", at the place that a fault hit."""

    word: str
    x: float
    y: float
    line: int  # how many lines below the point it stands, since badges may share a place


class FaultMarks(TypedDict):
    """What a run's faults add to the drawing of its topology."""

    lines: list[DamagedEdge]
    badges: list[FaultBadge]


class FaultTargets(TypedDict):
    """What the injector's fault is aimed at, and what a click may aim it at."""

    shapes: list[int]
    edges: list[int]
    takesLinks: bool
    hint: str


class TargetClick(TypedDict, total=False):
    """The message that the browser sends when a rank or a link is clicked in the injector."""

    rank: int
    edge: int


class NetworkScene(TypedDict):
    """The drawing of a topology."""

    title: str
    note: str
    provenance: list[str]  # the topology's own notes on what was measured and what is assumed
    tags: list[OutsideLabel]
    width: int
    height: int
    used: int  # ranks from this one on took no part in the run
    radius: float  # of a device
    boxes: list[NodeBox]
    shapes: list[NetworkShape]
    edges: list[NetworkEdge]
    storage: NotRequired[str]  # the words on the bar that stands for it, below the drawing
    damage: NotRequired[FaultMarks]


class LinkLoads(TypedDict):
    """How busy links are, in thousandths of the time. Those that are not listed are idle."""

    edges: list[int]  # direction, load, direction, load, ...
    shapes: list[int]  # shape, load, shape, load, ..., for the links hidden inside a block


class ChunkMove(NamedTuple):
    """One message of a round."""

    chunk: int | None  # the first that it carries, or None if only some moves are shown
    chunks: int  # how many it carries
    reduces: bool  # whether the receiver combines them with its own, or copies them
    path: list[int]  # the directions that it travels along


class PlaybackRound(TypedDict):
    """One round of a plan. Once the playback's budget is spent, a round has only its time."""

    duration: float  # of one repeat, on an idle network
    repeat: int
    count: NotRequired[int]  # of messages
    bytes: NotRequired[float]  # of all messages together
    moves: NotRequired[list[ChunkMove]]
    load: NotRequired[LinkLoads]
    upstream: NotRequired[list[int]]  # for each move, the one whose chunk it carries next time


class PlaybackSpec(TypedDict):
    """What transfers with the same plan, ranks and size have in common."""

    what: str  # such as "(ring) on ranks 0-3, 1 MB"
    ranks: list[int]  # empty for a large group
    message: bool  # a send and a receive, and not a collective
    empty: bool  # it carries no data, as a barrier does not
    grid: int | None  # an index into the playback's grids
    load: LinkLoads | None  # over the whole call, if its rounds overlap
    rounds: list[PlaybackRound]


History = list[list[int | str]]
"""The contents of a grid at the start, and then what each round changed.

Each list reads cell, content, cell, content, ... Cells are numbered row by row.
"""


class PlaybackTransfer(TypedDict):
    """One collective or message of the run."""

    id: int  # as in the column `transfer` of `run.calls`
    spec: int  # an index into the playback's specs
    start: float
    end: float
    op: str
    line: NotRequired[str]
    marks: NotRequired[list[tuple[float, float]]]  # idle-network progress, and when it was reached
    numbers: NotRequired[History]  # a content is the chunk's values, as text


class Contributors(TypedDict):
    """The ranks whose data a cell of the grid holds."""

    count: int
    parts: list[int]  # their ranks within the group, and empty for a large group
    text: str


class GridScene(TypedDict):
    """Which rank holds which chunk after each round of a plan."""

    rows: list[str]
    ranks: list[int]  # of each row, and -1 for a switch or a scratch buffer
    columns: list[int]  # the chunks
    wanted: int  # how many contributors a finished chunk has
    note: str
    symbols: list[Contributors]
    history: History  # a content is an index into `symbols`


class Playback(TypedDict):
    """All that the browser needs to replay a run's traffic without the kernel."""

    transfers: list[PlaybackTransfer]  # in the order of their starts
    gaps: list[tuple[float, float]]  # the times whose transfers were left out
    specs: list[PlaybackSpec]
    grids: list[GridScene]
    note: str


class BusyLink(TypedDict):
    """One direction of a cable, with its traffic over the whole run."""

    name: str
    bytes: int
    busy: float  # a share of the run's time


class TrafficTotals(TypedDict):
    """The traffic of a whole run."""

    ranks: int
    block: int  # how many ranks share a row or a column of the matrix
    matrix: Sequence[Sequence[float]]  # bytes, by sender and then by receiver
    load: LinkLoads
    note: str
    linksUsed: int
    links: list[BusyLink]  # the busiest few
