"""The colours, labels and orders that Matplotlib and the browser both use.

`lab.plots` imports these tables. `lab.widgets.bundle` writes them into the JavaScript, as the
module "tables.js", and into the style sheet. A figure always has a white background, but the
browser follows a light or dark theme. Where that calls for two values, they stand side by side.
"""

from typing import NamedTuple


class Colour(NamedTuple):
    """A colour for figures, and the CSS colour that the browser uses if that is another."""

    figure: str
    themed: str = ""

    @property
    def css(self) -> str:
        """The colour in the browser."""
        return self.themed or self.figure


def _tint(variable: str, percent: int) -> str:
    """Return CSS that mixes one of the style sheet's colours into the theme's background."""
    return f"color-mix(in srgb, var(--{variable}) {percent}%, var(--paper))"


# Okabe and Ito's colours, which stay apart for colour-blind readers.
BLUE = Colour("#0072B2", "#0B84CB")  # lighter in the browser, so that it shows on a dark theme
ORANGE = Colour("#E69F00")
GREEN = Colour("#009E73")
PINK = Colour("#CC79A7")
SKY = Colour("#56B4E9")
ALARM = Colour("#D55E00")
PALETTE = (BLUE, ORANGE, GREEN, PINK, SKY, ALARM, Colour("#B8A500"), Colour("#808080", "#8A8A8A"))
DASHES = ((), (6, 2), (2, 2), (7, 2, 2, 2))  # lengths of line and gap, which repeat the colours

HEAT = ("#FDC328", "#ED7953", "#B12A90")  # a link's load, from light to dark to read in grey too
STORAGE = Colour("#8F8200", "#B8A500")
IDLE = Colour("#B4B9BF", "var(--idle)")
REFUSED_REQUEST = Colour("#B12A90", "#C8369F")


class Lane(NamedTuple):
    """The top and the bottom of a bar, as shares of its row's height."""

    top: float
    bottom: float


class StretchStyle(NamedTuple):
    """How a timeline draws one kind of stretch."""

    colour: Colour
    figure_lane: Lane = Lane(0.2, 0.8)
    browser_lane: Lane = Lane(0.22, 0.8)
    legend: str = ""  # if it is not the kind's own name


_STOPPED_LANE, _MOMENT_LANE = Lane(0.2, 0.82), Lane(0.1, 0.9)

STRETCHES = {  # in the order in which they are painted
    "fault": StretchStyle(Colour("#F7DFCC", ALARM.css), Lane(0, 1), Lane(0, 1)),
    "compute": StretchStyle(Colour(BLUE.figure)),
    "communication": StretchStyle(ORANGE),
    "waiting": StretchStyle(Colour("#C9CDD2", _tint("ink", 24))),
    "in flight": StretchStyle(ALARM, Lane(0.82, 0.95), Lane(0.82, 0.96)),
    "storage": StretchStyle(STORAGE),
    "background write": StretchStyle(STORAGE, Lane(0.9, 1), Lane(0.9, 1)),
    "span": StretchStyle(GREEN, Lane(0.07, 0.17), Lane(0.06, 0.19)),
    "transfer": StretchStyle(PINK),
    "forward": StretchStyle(SKY),
    "backward": StretchStyle(Colour("#2FB58C")),
    "weight gradient": StretchStyle(Colour("#B4E2C8")),
    "recomputation": StretchStyle(Colour("#B9B4F0")),
    "optimizer": StretchStyle(Colour("#8055B5")),
    "exposed": StretchStyle(ORANGE, legend="exposed communication"),
    "hidden": StretchStyle(
        Colour("#B86E14"), Lane(0.82, 0.97), Lane(0.82, 0.98), "hidden communication"
    ),
    "bubble": StretchStyle(Colour("#E2E2E2", _tint("ink", 13))),
    "micro-batch": StretchStyle(Colour("none")),  # only a frame round other bars
    "frozen": StretchStyle(Colour("#BFE3F7"), browser_lane=_STOPPED_LANE),
    "crashed": StretchStyle(Colour("#3C3C3C", "var(--faint)"), browser_lane=_STOPPED_LANE),
    "stuck": StretchStyle(ALARM, browser_lane=_MOMENT_LANE),
    "failed": StretchStyle(Colour(ALARM.figure, "none"), browser_lane=_MOMENT_LANE),
    "corrupted": StretchStyle(Colour("#B12A90"), browser_lane=_MOMENT_LANE),
}
LEGENDS = {kind: style.legend or kind for kind, style in STRETCHES.items()}

COMPUTE = ("compute", "forward", "backward", "weight gradient", "recomputation", "optimizer")
BLOCKED = ("communication", "exposed", "waiting", "bubble", "storage")
MERGEABLE = (*COMPUTE, *BLOCKED, "transfer")  # these never overlap, so they can share a column
STOPPED = ("frozen", "crashed")
NEVER_MERGED = ("fault", *STOPPED, "stuck", "failed", "corrupted")

STEP_PARTS = {  # for a field of `run.step`, its name in a legend and its colour
    "compute": (LEGENDS["compute"], STRETCHES["compute"].colour),
    "exposed": (LEGENDS["exposed"], STRETCHES["exposed"].colour),
    "idle": ("idle", Colour(STRETCHES["waiting"].colour.figure, IDLE.css)),
}
PREDICTION_PARTS = {  # for a part of a `Prediction`'s time, its colour
    "compute": STRETCHES["compute"].colour,
    "recomputation": STRETCHES["recomputation"].colour,
    "optimizer": STRETCHES["optimizer"].colour,
    "tensor parallelism": ORANGE,
    "context parallelism": PINK,
    "expert parallelism": GREEN,
    "data parallelism": ALARM,
    "pipeline": STEP_PARTS["idle"][1],
}
OVERHEAD = PALETTE[-1]  # the memory that holds no tensor

PUSHES = {  # the fill of a worker's bar, by how its push ended
    "accepted": Colour("#B8D7E9", _tint("accent", 35)),
    "refused": Colour("#F3D2B8", _tint("alarm", 35)),
    "unfinished": Colour("white", "var(--wash)"),
}

COPY_STATES = {  # of a shared tensor's copy: the colour and the line of its card's border
    "fresh": (GREEN, "solid"),
    "stale": (ORANGE, "dashed"),
    "absent": (IDLE, "dotted"),
}
SHARING_BUTTONS = {  # methods of `SharedTensor`, with their tooltips
    "read": "Bring this copy up to date",
    "read_write": "Bring it up to date, make it the only fresh one, and add 1",
    "write_only": "Make it the only fresh one with no transfer, and fill it",
    "drop": "Free this copy",
}

SQUARE_SIZES = {"block": 0.85, "nic": 0.5}  # half a side, as a share of a device's radius
MOST_ARROWS = 16  # a round with more moves than this gets no arrows
NO_METRICS = "Nothing was recorded. Call sim.record(loss=...) on a rank."
