"""The planner against published steps, and the manual against the fitted figures."""

from pathlib import Path
from statistics import fmean

import pytest

from simulators.op_costs.figures import job_figures

PAGE = (Path(__file__).parents[2] / "docs" / "accuracy.md").read_text(encoding="utf-8")


def test_the_manual_has_the_figures_that_predictions_use():
    figures = job_figures()
    for name in ("heat", "untuned_attention", "extra_traffic"):
        assert f"| `{name}` | {getattr(figures, name):.2f} |" in PAGE
    assert f"| `contention` | {figures.contention:.3f} |" in PAGE
    assert f"| `overhead` | {figures.overhead / 1e9:.2f} GB |" in PAGE
    assert f"**{figures.memory_error:.1%}**" in PAGE
    assert f"**{figures.time_error + 1e-9:.1%}**" in PAGE


@pytest.mark.slow
def test_published_steps_without_a_pipeline_are_met(shared_data):
    import published_steps

    steps = [step for step in published_steps.read() if step.layout.pp == 1]
    steps = [step for step in steps if step.topology.world_size <= 256][::4]
    assert len(steps) > 35
    assert fmean(abs(step.simulate().seconds / step.seconds - 1) for step in steps) < 0.07
