"""The parts of a scene that show what a run's ranks did: time, memory, metrics and failures."""

from collections.abc import Sequence
from typing import NamedTuple, NotRequired, TypedDict

Fold = list[float]
"""A long wait that a time axis draws short: its start, its end, and the length that is drawn."""


class ClassStretch(NamedTuple):
    """Neighbouring ranks of a folded run for which one rank stands. It ends at the next one."""

    first: int
    representative: int


class TimelineBar(NamedTuple):
    """One stretch of a rank's time. Texts are sent once, so a bar refers to them by index."""

    row: int
    kind: int  # an index into the timeline's `kinds`
    start: float
    end: float
    name: int  # an index into `texts`
    line: int  # an index into `texts`
    call: int | None  # an index into `calls`


class TimelineCall(NamedTuple):
    """The call behind a bar. `algorithm`, `name`, `status` and `error` are indices into `texts`."""

    algorithm: int
    name: int
    status: int
    bytes: int
    rounds: int
    peer: int | None  # the other end of a message, or a collective's root
    waited_for: int | None
    transfer: int | None  # its `id` in the playback
    error: int


class TimelineHeading(NamedTuple):
    """A row that has no rank, and names the run whose rows follow it."""

    row: int
    title: str


class TotalsColumn(TypedDict):
    """The time that each row spent on one activity, or the number of ranks that it stands for."""

    heading: str
    texts: list[str]


class OverviewShares(NamedTuple):
    """How much of each column of the overview one row spent on one kind of stretch."""

    row: int
    kind: int
    percentages: list[int]


class TimelineOverview(TypedDict):
    """A timeline in columns, for a run that has too many bars to send."""

    edges: list[float]  # the times between columns, with both ends
    shares: list[OverviewShares]
    detailed: tuple[float, float]  # the time for which single bars are sent too


class PartingMark(NamedTuple):
    """Where a faulty run first does something else than the healthy one."""

    time: float
    row: int | None  # None if the rank is not drawn


class SymptomScene(TypedDict):
    """How the run of a finding goes wrong, in words."""

    text: str
    parting: str  # the sentence on where the two runs part, if they do
    note: str


class TimelineScene(TypedDict):
    """A row of bars for each rank."""

    ranks: list[int | None]  # of each row, and None for a heading
    headings: list[TimelineHeading]
    kinds: Sequence[str]  # the keys of `appearance.STRETCHES`
    awaited: list[int]  # the rows of the ranks that held others up
    named: list[int]  # other rows that must have a label
    start: float
    end: float
    totals: list[TotalsColumn]
    overview: TimelineOverview | None
    stretches: list[TimelineBar]  # in the order of their starts
    calls: list[TimelineCall]
    texts: list[str | None]
    sources: dict[str, str]  # the code at each line, such as "train.py:12"
    note: str
    caption: str  # the note without the advice to zoom, for a figure
    parting: NotRequired[PartingMark]


class MemorySeries(TypedDict):
    """What a rank's tensors hold over time."""

    times: list[float]
    held: list[list[int]]  # from each of the times on, the bytes in each category
    peak: int  # an index into both


class MemoryFailure(TypedDict):
    """Where and when running out of memory ended the run."""

    rank: int
    time: float


class RefusedRequest(TypedDict):
    """An allocation that did not fit. The figures are missing if only an error tells of it."""

    time: float
    used: NotRequired[float]
    wanted: NotRequired[float]
    limit: NotRequired[float]  # less than the GPU's capacity if a fault took some away
    text: str


class MemoryScene(TypedDict):
    """The memory of some ranks over time. Ranks that are keys are text, as JSON requires."""

    categories: Sequence[str]
    capacity: float | None  # of a GPU, and None if it is unlimited
    near: bool  # whether the capacity is near enough to the peak to be drawn
    top: float  # of the scale, which all ranks share
    first: int  # the rank to open on
    ranks: int  # how many were simulated
    standsFor: dict[str, int]  # in a folded run, the size of the class of each rank with a curve
    block: int  # how many of the simulated ranks share a bar
    blockStarts: list[int]  # the first rank of each block
    bars: list[int]  # the fullest rank of each block
    curveOf: dict[str, int]  # for a rank, an index into `curves`
    curves: list[MemorySeries]
    failure: MemoryFailure | None
    requests: dict[str, list[RefusedRequest]]  # by rank


class MetricSeries(TypedDict):
    """One metric of one run. The lists have an item for each point, or None if it is not finite."""

    label: str
    style: int  # the number of its colour and dashes
    step: list[float | None]
    time: list[float | None]
    mean: list[float | None]  # over the ranks
    low: list[float | None]
    high: list[float | None]
    steps: int  # how many there were before neighbours were merged into points
    brokenAt: int | None  # the first step with a value that is not finite


class MetricChart(TypedDict):
    """One metric, with a series for each run that recorded it."""

    name: str
    series: list[MetricSeries]


class MetricsScene(TypedDict):
    """What the ranks recorded."""

    x: str  # "time" or "step"
    several: bool  # whether there are several runs
    charts: list[MetricChart]
    note: str


class DiagnosisBox(TypedDict):
    """The ranks that were at one place in the program when the run failed."""

    x: float  # of its centre
    y: float
    who: str
    rank: int  # the one that a click selects
    doing: str
    line: str
    code: str
    waits: bool
    waitsFor: str
    lines: list[str]  # the text in the box, cut to fit


class DiagnosisScene(TypedDict):
    """Who waited for whom. A run that did not fail has no boxes, and a height of 0."""

    title: str
    message: str
    width: int
    height: int
    boxWidth: int
    boxHeight: int
    boxes: list[DiagnosisBox]
    arrows: list[list[list[float]]]  # the start, control point and end of each quadratic curve


class FaultLine(TypedDict):
    """One injected fault, in a sentence."""

    time: float | None  # None if it never fired
    text: str


class FaultList(TypedDict):
    """The faults of a run."""

    lines: list[FaultLine]
    note: str


class SpreadScene(TypedDict):
    """A faulty run against the healthy one, as three tables of text."""

    ranks: list[list[str]]  # the ranks, when the fault reached them, and how they ended
    results: list[list[str]]  # the ranks, their healthy and faulty results, and the difference
    costs: list[list[str]]  # a figure's name, and its healthy and faulty values
    error: str
    note: str
