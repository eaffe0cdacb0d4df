"""What the planner and the comparison of strategies share: rows, of which one is chosen."""

import textwrap
from typing import Any

import ipywidgets

from lab.plots import charts
from lab.plots import comparison as comparison_plot
from lab.plots.style import ALARM, NotebookFigure, new_figure
from lab.scenes.comparison import full_name, summary_of
from lab.scenes.schema.tools import ComparisonRow
from lab.widgets.base import View
from simulators import phrases


class TaskBar(ipywidgets.IntProgress):  # type: ignore[misc]
    """A progress bar within a view, which can serve as `context.batch_progress`."""

    def __init__(self) -> None:
        super().__init__(layout={"visibility": "hidden", "width": "380px"})
        self.style.description_width = "initial"

    def __call__(self, task: str, done: int, total: int) -> None:
        # In hundredths, so that a thousand small steps do not send a thousand messages.
        self.value, self.description = 100 * done // (total or 1), task
        self.layout.visibility = "visible" if total else "hidden"


class ComparisonView(View):
    """A table of ways to divide a training step, with the timeline and code of the chosen one.

    A subclass sets a `_scene` from `scenes.comparison`, and passes the page's messages to
    `_clicked`.
    """

    def figure(self) -> NotebookFigure:
        """Return the bars, and the chosen row's timeline, as a Matplotlib figure."""
        scene, selected = self._scene["comparison"], self._selected()
        remarks = self._remarks(width=165)
        if selected is None:
            with new_figure(11, 0.4 + 0.16 * len(remarks)) as figure:
                figure.text(0.01, 0.5, "\n".join(remarks), va="center", size=8.5, color=ALARM)
            return figure
        above = max(1.0 + 0.37 * len(scene["rows"]), 2)
        heights = [above]
        if "timeline" in selected:
            heights.append(min(1.6 + 0.18 * len(selected["timeline"]["ranks"]), 4.5))
        with new_figure(11, sum(heights) + 0.16 * len(remarks)) as figure:
            figure.supxlabel("\n".join(remarks), x=0.01, ha="left", size=8.5)
            figure.suptitle(textwrap.fill(self._scene["title"], 120))
            # Each part has margins of its own, so that long names do not narrow the timeline.
            parts: Any = figure.subfigures(len(heights), height_ratios=heights, squeeze=False).flat
            left, right = parts[0].subplots(1, 2, width_ratios=[5, 4])
            comparison_plot.times(left, scene)
            comparison_plot.memory(right, scene)
            if "timeline" in selected:
                below = parts[1].add_subplot()
                charts.timeline(below, selected["timeline"], ())
                _, *caption = below.get_xlabel().splitlines()
                axis = f"simulated time, in {scene['stepName']}: {full_name(selected)}"
                below.set_xlabel("\n".join([axis, *caption]))
        return figure

    def __repr__(self) -> str:
        scene = self._scene["comparison"]
        lines = [summary_of(scene, row) for row in scene["rows"]]
        heading = f"<{type(self).__name__}: {self._scene['title']}>"
        return "\n".join([heading + phrases.bullets(lines, len(lines)), *self._remarks(width=100)])

    def _remarks(self, width: int) -> list[str]:
        scene = self._scene["comparison"]
        given = "\n".join([*scene["alerts"], *scene["remarks"]]).splitlines()
        return [line for text in given for line in textwrap.wrap(text, width)]

    def _selected(self) -> ComparisonRow | None:
        scene = self._scene["comparison"]
        return scene["rows"][scene["selected"]] if scene["rows"] else None

    def _clicked(self, _: object, message: dict[str, Any], __: object) -> None:
        """Note the row that was clicked. The page has every timeline, so nothing is redrawn.

        A click that came while the kernel was simulating is on a table that has been replaced.
        """
        scene = self._scene["comparison"]
        if message["title"] == self._scene["title"] and message["row"] < len(scene["rows"]):
            scene["selected"] = message["row"]
