"""Choose a model, a cluster and a batch, and see the fastest layouts that fit."""

import warnings
from collections.abc import Callable, Iterator
from contextvars import copy_context
from dataclasses import replace
from typing import Any

import ipywidgets

from lab.progress import BatchBar
from lab.scenes.planner import layouts, no_layouts, shown_of
from lab.widgets.comparison import ComparisonView, TaskBar
from lab.widgets.model_choice import ModelChoice
from simulators import Topology, context, fileio, planning, units
from simulators.errors import InvalidShape, SimulatorError, SimulatorWarning
from simulators.network.presets import PRESETS
from simulators.planning import Prediction, Ranking, Transformer
from simulators.planning.transformer import flag

STALE = "The settings have changed. Press Search to find their layouts."
KEPT = "The layouts below are those of the last search that succeeded."


class Planner(ComparisonView):
    """The fastest layouts that fit, for a model, a cluster and a batch of your choice.

    Each row is a step that `planning.search` has simulated, with the error to expect beside its
    time. Choose a row, with the mouse or the arrow keys, for its timeline and the Python that
    repeats it. Hover over a bar, or Tab to it, for its parts.

    - The step's time is split as in `Prediction.time`, and "limited by" is its `bottleneck`.
    - Peak memory is the fullest GPU's, with the overhead of the context and the allocator.
    - If nothing fits, the only row is the layout that needs least memory.

    The planner searches when it is made, and again when you press Search. The default takes a few
    seconds, and hundreds of GPUs may take a minute. A bad `config.json`, sizes that allow no layout
    or an interrupt give a message in the view, which keeps its settings and its last layouts.

    Args:
        model: The name of a preset, a `planning.Transformer`, or the path of a Hugging Face
            `config.json`. In the view you can also type a path or upload the file.
        cluster: The name of a preset, or a `Topology`.
        nodes: The number of the preset's nodes. The default is 1. A `Topology` has its own.
        global_batch: The sequences in a step. The default is two for each GPU.
        sequence: The tokens in a sequence. The default is the model's own.
        fused: Whether the code is tuned as Megatron's or a compiler's is. See `planning.Layout`.
        **choices: Other arguments of `planning.search`, such as `top=4`, `pp=1` or `tp=[4, 8]`.

    Attributes:
        ranking: What the last search that succeeded returned. Before one has, it is empty.
        error: Why the last search failed, or None if it did not.
        controls: The ipywidgets, by the names of the first six arguments.

    Example:
        >>> planner = lab.Planner("gpt2", "dgx-a100", global_batch=8, tp=1, pp=1, top=1)
        >>> planner.prediction.fits, planner.prediction.layout.micro_batch
        (True, 1)
    """

    def __init__(
        self,
        model: str | Transformer | fileio.PathLike = "llama2-7b",
        cluster: str | Topology = "dgx-h100",
        nodes: int | None = None,
        global_batch: int | None = None,
        *,
        sequence: int | None = None,
        fused: bool = False,
        **choices: Any,
    ) -> None:
        if "batch" in choices:  # as `StrategyComparison` calls it
            raise TypeError("The planner calls the sequences in a step global_batch, not batch.")
        topology = _topology_of(cluster, nodes)
        clusters: list[tuple[str, Any]] = [(name, name) for name in PRESETS]
        clusters += [(f"{topology.name} (yours)", topology)] * (cluster is topology)
        batch = 2 * topology.world_size if global_batch is None else global_batch
        self._models = ModelChoice(model)
        self.controls = {
            "model": self._models.menu,
            "cluster": ipywidgets.Dropdown(options=clusters, value=cluster),
            "nodes": ipywidgets.IntText(topology.nodes, disabled=cluster is topology),
            "global_batch": ipywidgets.IntText(units.whole(batch, "global_batch")),
            "sequence": ipywidgets.Text(
                "" if sequence is None else str(units.whole(sequence, "sequence")),
                placeholder="the model's own",
            ),
            "fused": ipywidgets.Checkbox(flag(fused, "fused"), indent=False),
        }
        self._choices: dict[str, Any] = {  # every search goes through them again
            name: list(given) if isinstance(given, Iterator) else given
            for name, given in choices.items()
        }
        self.ranking = Ranking()
        self.error: BaseException | None = None
        self._scene = no_layouts()
        self._warnings: list[str] = []
        self._attempt(context.batch_progress.get() or BatchBar())
        self._lay_out()

    @property
    def prediction(self) -> Prediction | None:
        """The chosen row's prediction, or None if no search has succeeded."""
        shown = shown_of(self.ranking)
        return shown[self._scene["comparison"]["selected"]] if shown else None

    @property
    def code(self) -> str:
        """Python that repeats the chosen row's prediction, or "" if there is no row."""
        return selected["code"] if (selected := self._selected()) else ""

    def search(self) -> None:
        """Search with the controls' present values, as the button does."""
        self._button.disabled, self._remark.value = True, ""
        try:
            self._attempt(self._bar)
        finally:
            self._button.disabled = False
            self._scene_widget.draw(self._scene)
            self._changed()

    def _attempt(self, report: Callable[[str, int, int], None]) -> None:
        """Search and build the scene. If that fails, keep the last scene and add the reason."""
        self._searched, reporting = self._settings(), copy_context()
        reporting.run(context.batch_progress.set, report)
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", SimulatorWarning)
                ranking = reporting.run(planning.search, **self._arguments(), **self._choices)
            report("Drawing the timelines", 1, 1)
            self._scene, self.ranking, self.error = layouts(ranking), ranking, None
            self._warnings = list(dict.fromkeys(f"Warning: {each.message}" for each in caught))
        except BaseException as error:
            self.error = error
            if not isinstance(error, SimulatorError):  # an interrupt, or a mistake in the call
                raise
        finally:
            report("", 0, 0)
            self._scene["comparison"]["alerts"] = [*self._complaint(), *self._warnings]

    def _complaint(self) -> list[str]:
        if self.error is None:
            return []
        reason = "Interrupted." if isinstance(self.error, KeyboardInterrupt) else str(self.error)
        return [f"{reason}\n{KEPT}" if self._scene["comparison"]["rows"] else reason]

    def _settings(self) -> dict[str, Any]:
        return {name: control.value for name, control in self.controls.items()}

    def _arguments(self) -> dict[str, Any]:
        """Return the arguments of `planning.search` that the controls stand for."""
        settings, model = self._settings(), self._models.model()
        if length := settings["sequence"].strip():
            model = replace(model, sequence=_tokens(length))
        cluster = settings["cluster"]
        return {
            "model": model,
            "topology": _topology_of(
                cluster, settings["nodes"] if isinstance(cluster, str) else None
            ),
            "global_batch": settings["global_batch"],
            "fused": settings["fused"],
        }

    def _lay_out(self) -> None:
        controls, models = self.controls, self._models
        widths = {"config": 290, "nodes": 140, "global_batch": 180, "sequence": 210, "fused": 70}
        for name, control in (controls | {"config": models.path}).items():
            control.description, control.continuous_update = name.replace("_", " "), False
            control.layout.width = f"{widths.get(name, 250)}px"
            control.style.description_width = "55px" if name in ("model", "cluster") else "initial"
            control.layout.margin = "2px 16px 2px 2px"
        for control in controls.values():
            control.observe(self._changed, "value")
        self._button = ipywidgets.Button(description="Search", button_style="primary")
        self._button.on_click(lambda _: self.search())
        self._bar, self._remark = TaskBar(), ipywidgets.Label(style={"font_weight": "bold"})
        rows = [
            [models.menu, models.path, models.upload],
            [control for name, control in controls.items() if name != "model"],
        ]
        boxes = [ipywidgets.Box(row, layout={"flex_flow": "row wrap"}) for row in rows]
        status = ipywidgets.HBox([self._button, self._remark, self._bar])
        self.widget = ipywidgets.VBox([*boxes, status, self._scene_widget])
        self._scene_widget.on_msg(self._clicked)

    def _changed(self, _: object = None) -> None:
        """Adapt the controls to each other, and say if they have changed since the last search."""
        cluster, nodes = self.controls["cluster"].value, self.controls["nodes"]
        nodes.disabled = isinstance(cluster, Topology)
        if nodes.disabled:
            nodes.value = cluster.nodes
        self._remark.value = STALE if self._settings() != self._searched else ""


def _topology_of(cluster: Any, nodes: int | None) -> Topology:
    if not isinstance(cluster, Topology):
        return Topology.preset(cluster, 1 if nodes is None else nodes)
    if nodes not in (None, cluster.nodes):
        raise ValueError(f"nodes={nodes!r} is for a preset's name. {cluster!r} has its own.")
    return cluster


def _tokens(text: str) -> int:
    try:
        return int(text.replace(",", ""))
    except ValueError:
        message = f"sequence must be a whole number of tokens, such as 4096, not {text!r:.60}."
        raise InvalidShape(message) from None
