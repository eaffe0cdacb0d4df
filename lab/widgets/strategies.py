"""Choose a model and a cluster, and see what each way of dividing the work would cost."""

from collections.abc import Iterator
from typing import Any

import ipywidgets

from lab.examples.strategies import STRATEGIES
from lab.progress import DELAY, progress_bar
from lab.scenes.schema import Scene
from lab.scenes.strategies import MODELS, Workload, outcome, strategies
from lab.widgets.comparison import ComparisonView, TaskBar
from lab.widgets.controls import ControlledView
from simulators import context, units
from simulators.network.presets import GPUS_PER_NODE, PRESETS, gpus_per_node

OPTIONS: dict[str, list[Any]] = {
    "model": list(MODELS),
    "batch": [2**power for power in range(11)],
    "length": [2**power for power in range(7, 14)],
    "cluster": [name for name in PRESETS if gpus_per_node(name) == GPUS_PER_NODE],
    "nodes": [1, 2, 4, 8],
}


class StrategyComparison(ComparisonView, ControlledView):
    """A GPT's training step under seven strategies: its time, utilisation, traffic and memory.

    Each strategy trains the example GPT for two steps on shapes alone, in float32 with Adam and
    without activation checkpointing, and its row shows the second step. Choose a row, with the
    mouse or the arrow keys, for its timeline and the Python that repeats it. Hover over a bar, or
    Tab to it, for its parts.

    - The step's time is split as in `run.step`.
    - MFU credits every strategy with the FLOPs of the batch on one GPU. So it is lower than a
      run's own `mfu` where ranks repeat each other's work.
    - Sent is the bytes of all ranks in one step.
    - Peak memory is the fullest rank's, at its fullest moment. The runs have no limit, so a row
      that is out of memory shows what it would need. "At the start" means that only building the
      whole model, before a rank keeps its part, does not fit.

    A strategy that cannot apply says why, and notes explain where the figures differ from the
    lessons' formulas. Ranks that do the same work are simulated once, and share a row of the
    timeline. The wait is about 3 s for the default, and 15 s for 7B on 8 nodes. A pipeline's stages
    all differ, so the longest wait is for 32 of them: half a minute for 7B on 4 nodes. The last 16
    settings answer at once.

    For other models, larger clusters and times to plan with, use `lab.Planner`.

    Args:
        model: "30M", "124M", "355M", "1.3B" or "7B" parameters.
        batch: The sequences in a step, on all ranks together: a power of two up to 1,024.
        length: The tokens in a sequence: a power of two from 128 to 8,192.
        cluster: The name of a preset.
        nodes: 1, 2, 4 or 8, of 8 GPUs each.
        strategy: The row that is chosen at first: "data parallel", "ZeRO-1", "ZeRO-2", "ZeRO-3",
            "tensor parallel", "pipeline" or "mixed". `lab.examples.strategies` has the programs.

    Attributes:
        controls: The ipywidgets, by the names of the first five arguments.
    """

    def __init__(
        self,
        model: str = "30M",
        batch: int = 8,
        length: int = 512,
        cluster: str = "dgx-a100",
        nodes: int = 1,
        strategy: str = "data parallel",
    ) -> None:
        given = Workload(model, batch, length, cluster, nodes)._asdict()
        self.controls = {
            name: ipywidgets.Dropdown(
                options=options,
                value=_checked(name, given[name], options),
                layout={"width": "190px"},
            )
            for name, options in OPTIONS.items()
        }
        names = list(STRATEGIES)
        self._first_row = names.index(_checked("strategy", strategy, names))
        self._bar = TaskBar()
        self._start(self._bar)
        self._scene_widget.on_msg(self._clicked)

    @property
    def code(self) -> str:
        """Python that repeats the chosen row's run, as a start for any other model or mesh.

        It uses the real GPU, so it raises `AllocationError` where the row says "out of memory".
        """
        scene = self._scene["comparison"]
        return scene["rows"][scene["selected"]]["code"]

    def _simulate(self) -> Scene:
        workload = Workload(**{name: control.value for name, control in self.controls.items()})
        try:
            with context.in_batch():
                rows = [outcome(name, workload) for name in self._strategies_with_progress()]
        finally:
            self._bar("", 0, 0)
        is_first = "_scene" not in vars(self)
        selected = self._first_row if is_first else self._scene["comparison"]["selected"]
        return strategies(workload, rows, selected)

    def _strategies_with_progress(self) -> Iterator[str]:
        """Yield the strategies, with a progress bar in the view, or at first in the cell."""
        if "widget" not in vars(self):
            yield from progress_bar(
                iterable=STRATEGIES, desc="Simulating", leave=False, delay=DELAY
            )
            return
        for done, name in enumerate(STRATEGIES):
            self._bar(f"Simulating {name}", done, len(STRATEGIES))
            yield name


def _checked(name: str, value: Any, options: list[Any]) -> Any:
    if not isinstance(options[0], str):
        value = units.whole(value, name)
    if not isinstance(value, str | int) or value not in options:
        raise ValueError(
            f"The comparison takes a {name} from {', '.join(map(repr, options))}, not "
            f"{value!r:.60}. For any other, copy its `code` and change that."
        )
    return value
