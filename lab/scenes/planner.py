"""The layouts that a search has found, as the rows of a comparison."""

from dataclasses import fields
from string import Template

from lab.scenes.appearance import IDLE, PREDICTION_PARTS
from lab.scenes.comparison import MFU, TableDesign, comparison, show_mfu
from lab.scenes.schema import Scene
from lab.scenes.schema.tools import ComparisonRow, FigureColumn
from lab.scenes.timeline import timeline
from simulators import phrases
from simulators.bugs.code import topology_code
from simulators.planning import Layout, Prediction, Ranking, Transformer
from simulators.planning.presets import PRESETS
from simulators.units import show_seconds

ALL_BARS, FEWEST_BARS = 24_000, 500  # the page has every row's timeline, so they share a budget
OTHER_BARS = "give the planner's prediction.run and a window to lab.TimelineView"

DESIGN = TableDesign(
    noun="Layout",
    step_name="one step",
    time_parts={},  # those that some layout has
    memory_parts=[],
    columns=[
        MFU,
        FigureColumn("Tokens/s", "{} tokens/s"),
        FigureColumn("Limited by", "limited by {}"),
    ],
    note="Times are those of the average GPU, and memory is the fullest one's. A kind of "
    "parallelism counts for as long as a GPU waits for it. MFU is model FLOPs utilisation.",
)

CODE = Template("""\
import simulators as sim
from simulators.planning import Layout, Transformer, simulate_step

model = $model
$cluster
layout = Layout($layout)
prediction = simulate_step(model, layout, cluster)
prediction""")


def shown_of(ranking: Ranking) -> list[Prediction]:
    """Return the predictions that get a row: those that fit, or else the nearest."""
    return list(ranking) or ([ranking.nearest] if ranking.nearest else [])


def no_layouts() -> Scene:
    """Build the scene of a planner whose first search has failed."""
    return comparison("no layouts", DESIGN, [], 0, [])


def layouts(ranking: Ranking) -> Scene:
    """Build the scene of a search's result."""
    shown = shown_of(ranking)
    first, candidates = shown[0], phrases.counted(ranking.candidates, "possible layout")
    # Rounding leaves a trace of some parts, which would only lengthen the legend.
    used = [part for part in first.time if any(p.time[part] > 1e-9 * p.seconds for p in shown)]
    design = DESIGN._replace(
        time_parts={part: PREDICTION_PARTS.get(part, IDLE) for part in used},
        memory_parts=list(first.memory),
    )
    found = (
        f"These are the fastest that fit, of {candidates}. Each has the best micro-batch, virtual "
        "stages and recomputation that the search found for it."
    )
    if not ranking:
        found = (
            f"Nothing fits, of {candidates}. This one needs the least memory. Try more nodes or "
            "shorter sequences."
        )
    rows = [_row(each, used, shown) for each in shown]
    capacity = first.run.topology.gpu.memory
    return comparison(_title(first), design, rows, capacity, [found, *first.caveats()])


def _title(prediction: Prediction) -> str:
    topology, layout = prediction.run.topology, prediction.layout
    assert layout.global_batch
    batch = phrases.counted(layout.global_batch, "sequence")
    gpus = f"{topology.world_size:,} × {topology.gpu.name} ({topology.name})"
    return f"{prediction.model}, {batch} a step, on {gpus}{', fused' * layout.fused}"


def _row(prediction: Prediction, parts: list[str], shown: list[Prediction]) -> ComparisonRow:
    run, layout = prediction.run, prediction.layout
    window, most_bars = (0.0, run.time), max(ALL_BARS // len(shown), FEWEST_BARS)
    return {
        "name": _mesh(layout, run.world_size),
        "detail": _detail(layout, [each.layout for each in shown]),
        "code": _code(prediction),
        "refusal": None,
        "duration": f"{show_seconds(prediction.seconds)} ± {prediction.expected_error:.0%}",
        "times": [max(prediction.time[part], 0) for part in parts],
        "figures": [
            show_mfu(prediction.mfu),
            f"{prediction.tokens_per_second:,.0f}",
            prediction.bottleneck,
        ],
        "held": list(prediction.memory.values()),
        "verdict": None if prediction.fits else "does not fit",
        "window": window,
        "timeline": timeline(run, None, window, most_bars=most_bars, advice=OTHER_BARS),
    }


def _mesh(layout: Layout, gpus: int) -> str:
    """Name a layout by its sizes, such as "tp 2 × dp 4, zero1"."""
    sizes = {"tp": layout.tp, "cp": layout.cp, "dp": layout.replicas(gpus), "pp": layout.pp}
    mesh = " × ".join(f"{name} {size:,}" for name, size in sizes.items() if size > 1) or "one GPU"
    experts = f", ep {layout.ep}" * (layout.ep > 1)  # which takes no GPUs of its own
    return mesh + experts + f", {layout.sharding}" * (layout.sharding != "none")


def _detail(layout: Layout, all_shown: list[Layout]) -> str:
    """List a layout's other settings: the usual ones, and any in which the rows differ."""
    words = [f"micro-batch {layout.micro_batch}"]
    words += [f"{layout.virtual_stages} virtual stages"] * (layout.virtual_stages > 1)
    words += [f"{layout.recompute} recompute"] * (layout.recompute != "none")
    for name in ("attention", "dtype", "overlap_tp", "sequence_parallel"):
        is_relevant = name in ("attention", "dtype")
        rivals = [other for other in all_shown if is_relevant or min(other.tp, layout.tp) > 1]
        if len({getattr(other, name) for other in rivals}) > 1:
            words.append(f"{name}={getattr(layout, name)}")
    return ", ".join(words)


def _code(prediction: Prediction) -> str:
    recipe = topology_code(prediction.run.topology)
    unknown = "# First set cluster to the Topology that you gave the planner."
    return CODE.substitute(
        model=_model_code(prediction.model),
        cluster=f"cluster = {recipe}" if recipe else unknown,
        layout=prediction.layout,
    )


def _model_code(model: Transformer) -> str:
    if model.name in PRESETS and model == Transformer.preset(model.name, sequence=model.sequence):
        return f"Transformer.preset({model.name!r}, sequence={model.sequence})"
    sizes = ((each.name, getattr(model, each.name), each.default) for each in fields(model))
    lines = (f"    {name}={value!r},\n" for name, value, default in sizes if value != default)
    return f"Transformer(\n{''.join(lines)})"
