"""The parts of a scene for the explorer, shared tensors, the atlas, training and comparisons."""

from collections.abc import Sequence
from typing import NamedTuple, NotRequired, TypedDict

from lab.atlas.entries import ListingLine
from lab.scenes.schema.runs import TimelineScene


class CostCurve(TypedDict):
    """One algorithm's time against the buffer's size."""

    name: str
    label: str
    times: list[float]  # at each of the scene's `sizes`
    dots: list[tuple[float, float]]  # the size and time of marks that tell equal curves apart


class TextbookCurve(TypedDict):
    """The time that the textbook's formula gives at each size."""

    label: str
    times: list[float]


class Crossover(TypedDict):
    """A size at which one algorithm overtakes another."""

    size: float
    time: float
    below: str  # the algorithm that is quicker below this size
    above: str
    text: str


class CostsScene(TypedDict):
    """The explorer's chart."""

    algorithm: str
    versus: str | None
    size: float  # of the call on show
    time: float
    sizes: list[int]
    curves: list[CostCurve]
    textbook: TextbookCurve | None
    crossovers: list[Crossover]  # where the quickest of all algorithms changes
    crossings: list[Crossover]  # where `algorithm` and `versus` cross
    no_crossing: str  # why those two never do


class DeviceCard(TypedDict):
    """One device's copy of a shared tensor."""

    name: str
    about: str  # the device's bandwidth and memory
    state: str  # "fresh", "stale" or "absent"
    values: str


class CopyTransfer(NamedTuple):
    """One transfer of a shared tensor between devices."""

    number: int
    ends: str
    cost: str


class SharingScene(TypedDict):
    """A shared tensor's copies, and how they came about."""

    title: str
    devices: list[DeviceCard]
    lines: list[str]  # the latest button presses, as Python
    error: str  # of the last press
    transfers: list[CopyTransfer]  # the latest
    total: str


class AtlasFamily(TypedDict):
    """A base class of errors, and the names of its subclasses."""

    name: str
    meaning: str
    members: list[str]


class AtlasPage(TypedDict):
    """One class of error, with a program that raises it and one that does not."""

    name: str
    meaning: str
    about: str  # its base classes and its fields
    note: str
    failing: list[ListingLine]
    message: str
    cure: str
    cured: list[ListingLine]


class AtlasScene(TypedDict):
    """The error atlas."""

    families: list[AtlasFamily]
    pages: dict[str, AtlasPage]
    chosen: str  # the page to open at


class PushBar(TypedDict):
    """The time from a worker's pull to its push."""

    start: float
    end: float
    version: int  # of the weights that it pulled
    outcome: str  # as in `training.events`, or "unfinished" if no push came
    staleness: int | None


class WorkerLane(TypedDict):
    """What one worker did within the window."""

    worker: int
    acceptance: float | None  # the share of its pushes that were accepted
    bars: list[PushBar]
    evictions: list[float]


class TrainingRun(TypedDict):
    """One training run. `steps`, `times` and `losses` have an item for each point of its curve."""

    label: str
    summary: str
    warnings: Sequence[str]
    steps: list[int]
    times: list[float]
    losses: list[float | None]  # None where the loss is not finite
    shares: list[float]  # of the accepted pushes, in each bin of staleness
    lanes: list[WorkerLane]
    note: str


class TrainingScene(TypedDict):
    """Training runs side by side."""

    runs: list[TrainingRun]
    start: float  # of the time that the lanes show
    end: float
    binWidth: int  # in steps of staleness
    low: float  # the ends of the axis of loss
    high: float
    log: bool


class ComparisonRow(TypedDict):
    """What a step costs, divided in one way. One with a `refusal` has none of the later fields."""

    name: str
    detail: NotRequired[str]  # a second line below the name
    code: str  # Python that repeats its run
    refusal: str | None  # why this way cannot apply
    duration: NotRequired[str]  # the step's time, with the error to expect if that is known
    times: NotRequired[list[float]]  # for each of the scene's `timeParts`
    hidden: NotRequired[float]  # the seconds of communication that compute covers
    figures: NotRequired[list[str]]  # for each of the scene's `columns`
    held: NotRequired[list[int]]  # for each of the scene's `memoryParts`, at the fullest moment
    verdict: NotRequired[str | None]  # that it runs out of memory, if it does
    window: NotRequired[tuple[float, float]]  # the step, within its run
    timeline: NotRequired[TimelineScene]


class StrategyRow(ComparisonRow):
    """The row of a strategy, with the measurements that its texts were made from."""

    remark: NotRequired[str]
    step: NotRequired[dict[str, float]]  # the fields of `run.step`
    sent: NotRequired[int]  # by all ranks in one step


class BarPart(NamedTuple):
    """One part of a stacked bar, with its colour in the browser and in a figure."""

    name: str
    css: str
    figure: str


class FigureColumn(NamedTuple):
    """A column of figures in a comparison."""

    heading: str
    phrase: str  # how a line of text gives the figure, such as "{} sent"


class ComparisonScene(TypedDict):
    """Ways to divide a training step, side by side."""

    noun: str  # what a row is: "Strategy" or "Layout"
    stepName: str  # which step the timelines show
    rows: Sequence[ComparisonRow]
    selected: int  # an index into the rows
    timeParts: list[BarPart]
    memoryParts: list[BarPart]
    columns: list[FigureColumn]
    capacity: float | None  # of a GPU, and None if it is unlimited
    top: float  # of the scale of memory, which all rows share
    note: str  # how to read the table
    remarks: list[str]  # on these figures in particular
    alerts: list[str]  # errors and warnings
