"""The figure of a faulty run beside the healthy one, and that of a search's findings."""

import textwrap
from collections.abc import Sequence
from typing import Any

from lab.plots import charts
from lab.plots import network as network_plot
from lab.plots import spread as spread_plot
from lab.plots.style import NotebookFigure, new_figure, shortened
from lab.scenes.schema import Scene

MOST_SYMPTOM_LINES = 8


def with_fault(scene: Scene, told: Sequence[str]) -> NotebookFigure:
    """Draw the injector's scene, below its title and the sentences `told`."""
    below = ["network", "metrics"] if "metrics" in scene["panels"] else ["network"]
    findings = spread_plot.lines(scene["spread"]) if "spread" in scene else []
    above = {"timeline": 2.8, "spread": spread_plot.LINE_HEIGHT * len(findings)}
    above = above if findings else {}
    # The last row is a mosaic of its own, so that the timeline's totals do not narrow it.
    mosaic: Any = [*([name] for name in above), [[below]]]
    heights = [*above.values(), 3.6]
    with new_figure(11, 1.2 + sum(heights)) as figure:
        axes = figure.subplot_mosaic(mosaic, height_ratios=heights)
        lines = [scene["title"], *told]
        figure.suptitle("\n".join(textwrap.fill(shortened(line, 220), 110) for line in lines))
        network_plot.network(axes["network"], scene["network"])
        if findings:
            spread_plot.findings(axes["spread"], findings)
            charts.timeline(axes["timeline"], scene["timeline"], scene["folds"])
        if "metrics" in axes:
            charts.metric(axes["metrics"], scene["metrics"]["charts"][0], "step", True)
    return figure


def of_search(scene: Scene) -> NotebookFigure:
    """Draw each finding as text, and the two runs of the first on one timeline."""
    scenes, rows = scene.get("findings", [scene]), []
    for each in scenes:
        symptom = each["symptom"]
        told = [*symptom["text"].splitlines()[:MOST_SYMPTOM_LINES], symptom["parting"]]
        rows += _rows([each["title"]], is_heading=True)
        code = textwrap.indent(each["code"], "      ").splitlines()
        rows += _rows([*told, symptom["note"], "To see it again:", *code])
        rows.append(spread_plot.TextRow([""]))
    if "account" in scene:
        rows += _rows([f"{scene['title']}. {scene['account']}"])
    heights = [spread_plot.LINE_HEIGHT * len(rows), *[3.0] * bool(scenes)]
    with new_figure(11, 0.2 + sum(heights)) as figure:
        text, *below = figure.subplots(len(heights), height_ratios=heights, squeeze=False).flat
        spread_plot.findings(text, rows)
        if scenes:
            charts.timeline(below[0], scenes[0]["timeline"], scenes[0]["folds"])
    return figure


def _rows(texts: Sequence[str], is_heading: bool = False) -> list[spread_plot.TextRow]:
    lines = (line for text in texts for line in textwrap.wrap(text, 125))
    return [spread_plot.TextRow([line], is_heading=is_heading) for line in lines]
