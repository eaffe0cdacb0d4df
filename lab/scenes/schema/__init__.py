"""The shape of everything that a scene holds.

A scene goes to the browser as JSON, in which a `TypedDict` is an object and a `NamedTuple` is an
array. Rows of which there are thousands are tuples, so that their field names are not sent. Times
are in simulated seconds, sizes in bytes, and positions in pixels from the top left corner.
"""

from typing import TypedDict

from lab.scenes.schema.blocks import BlocksScene
from lab.scenes.schema.runs import (
    ClassStretch,
    DiagnosisScene,
    FaultList,
    Fold,
    MemoryScene,
    MetricsScene,
    SpreadScene,
    SymptomScene,
    TimelineScene,
)
from lab.scenes.schema.tools import (
    AtlasScene,
    ComparisonScene,
    CostsScene,
    SharingScene,
    TrainingScene,
)
from lab.scenes.schema.traffic import FaultTargets, NetworkScene, Playback, TrafficTotals


class Scene(TypedDict, total=False):
    """All that one view shows. It has a title, `panels`, and the parts that those panels need."""

    title: str
    panels: list[str]  # in order, by their names in `PANELS` of main.js

    # What the panels of a run have in common.
    window: tuple[float, float]  # the time that the slider covers
    folds: list[Fold]
    classes: list[ClassStretch]  # empty unless one rank was simulated in place of several
    opensAt: float  # where the slider starts, if not at the window's start
    focus: int | None  # the transfer to open at, by its `id`
    faults: FaultList

    network: NetworkScene
    playback: Playback
    totals: TrafficTotals
    timeline: TimelineScene
    memory: MemoryScene
    metrics: MetricsScene
    diagnosis: DiagnosisScene

    atlas: AtlasScene
    blocks: BlocksScene
    comparison: ComparisonScene
    costs: CostsScene
    sharing: SharingScene
    training: TrainingScene

    # The fault injector's parts.
    targets: FaultTargets
    spread: SpreadScene
    refusal: str  # why the chosen fault cannot be injected
    code: str  # Python that repeats the runs

    # The parts of a search for bugs.
    findings: list["Scene"]  # each has the injector's parts, and a symptom
    account: str  # what was tried
    symptom: SymptomScene
