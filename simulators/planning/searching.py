"""Looking for the fastest layouts that fit."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from itertools import product
from typing import Any

from simulators import context, phrases
from simulators.errors import InvalidShape
from simulators.network.topology import Topology
from simulators.planning.layout import Layout, problems_of
from simulators.planning.prediction import Prediction, check_types, simulate_step
from simulators.planning.screening import RoughCosts, Screening
from simulators.planning.transformer import Transformer, positive
from simulators.trace.summary import Text
from simulators.units import show_seconds, show_size

SHORTEST_PIECE = 8192  # tokens. Context parallelism is not tried with fewer on a rank.
TUNING = "micro_batch", "virtual_stages", "recompute"  # in which the layouts of a family differ
MOST_TRIES = 3  # simulations in one family
MARGIN = 1.05  # a layout is simulated only if its estimate beats its rivals by this factor


class Ranking(list[Prediction]):
    """The predictions that `search` returns, fastest first. It is a list that prints as a table.

    Attributes:
        candidates: How many possible layouts were considered.
        nearest: If none fits, the prediction of the one that needs least memory. Otherwise None.
    """

    candidates = 0
    nearest: Prediction | None = None

    def __repr__(self) -> str:
        if self:
            return "\n".join([self.table(), *self[0].caveats()])
        if self.candidates <= 1:
            return "\n".join(["No layout fits.", *map(repr, filter(None, [self.nearest]))])
        return f"None of {self.candidates:,} layouts fits. This one comes nearest.\n{self.nearest}"

    def table(self) -> str:
        """Return a row for each layout, with its time, its memory and what limits it."""
        sizes = [each.name for each in fields(Layout) if _is_telling(each.name, self)]
        head = [
            "",
            *(_HEADINGS.get(name, name) for name in sizes),
            "step",
            "MFU",
            "memory",
            "limited by",
        ]
        rows = [
            [
                str(place),
                *(str(getattr(each.layout, name)) for name in sizes),
                show_seconds(each.seconds),
                f"{each.mfu:.0%}",
                show_size(each.peak_memory),
                each.bottleneck,
            ]
            for place, each in enumerate(self, 1)
        ]
        return Text(phrases.table([head, *rows]))


_HEADINGS = {"virtual_stages": "chunks", "micro_batch": "micro"}


def _is_telling(setting: str, ranking: Ranking) -> bool:
    """Return whether a setting needs a column. Sequence parallelism usually just goes with tp."""
    layouts = [each.layout for each in ranking]
    if setting in ("cp", "ep"):
        return any(getattr(layout, setting) > 1 for layout in layouts)
    if setting == "sequence_parallel":
        layouts = [layout for layout in layouts if layout.tp > 1]
    values = {getattr(layout, setting) for layout in layouts}
    return len(values) > 1 or setting in ("tp", "pp", "sharding", *TUNING)


def search(
    model: Transformer, topology: Topology, global_batch: int, *, top: int = 8, **choices: Any
) -> Ranking:
    """Return the layouts that fit in memory, fastest first, each with its simulated step.

    Layouts that differ only in `micro_batch`, `virtual_stages` and `recompute` are one family, and
    the list has the best of each. All candidates get a quick estimate, and the most promising are
    simulated, so a layout that is left out may be a few per cent faster than one that is listed.

    Args:
        model: The model to train.
        topology: The cluster, all of whose GPUs are used.
        global_batch: The sequences in a step.
        top: The most layouts to return. The wait grows with it.
        **choices: For any argument of `Layout`, one value or a list of those to try, as in
            `fused=True` or `tp=[4, 8]`. Otherwise the sizes are chosen from those that divide the
            model and the cluster, and `recompute` from all. `sharding` is "zero1", or "zero3" where
            there is no pipeline.

    Raises:
        InvalidShape: If no layout is possible, whatever its memory. The message says why.

    Example:
        >>> model = sim.planning.Transformer.preset("gpt2")
        >>> node = sim.Topology.preset("dgx-a100")
        >>> ranking = sim.planning.search(model, node, 8, tp=1, pp=1, recompute="none")
        >>> sorted(each.layout.sharding for each in ranking)
        ['zero1', 'zero3']
    """
    check_types(model=model, topology=topology)
    top, gpus = positive(top, "top"), topology.world_size
    layouts = _possible(model, gpus, list(_candidates(model, topology, global_batch, choices)))
    with context.in_batch() as report:
        return _rank(model, topology, layouts, top, report)


def _rank(
    model: Transformer,
    topology: Topology,
    layouts: list[Layout],
    top: int,
    report: Callable[[str, int, int], None],
) -> Ranking:
    """Estimate all the layouts, and simulate them in that order while they promise to get in."""
    screening, estimates = Screening(model, topology), dict[Layout, RoughCosts]()
    for layout in layouts:
        report("Estimating layouts", len(estimates), len(layouts))
        estimates[layout] = screening.estimate(layout)
    smallest = min(layouts, key=lambda layout: estimates[layout].memory)
    hopeful = [layout for layout in layouts if estimates[layout].memory <= topology.gpu.memory]
    best: dict[object, Prediction] = {}  # of each family
    too_large: list[Prediction] = []
    ranking, tries, challenges = Ranking(), Counter[object](), top + 2
    for layout in sorted(hopeful, key=estimates.__getitem__) or [smallest]:
        family = tuple(value for name, value in vars(layout).items() if name not in TUNING)
        rivals = [*ranking[top - 1 :], *filter(None, [best.get(family)])]
        promises = all(MARGIN * estimates[layout].seconds < rival.seconds for rival in rivals)
        if tries[family] == MOST_TRIES or (rivals and not (promises and challenges)):
            continue
        report("Simulating the best", min(len(ranking), top - 1), top)
        step = simulate_step(model, layout, topology)
        tries[family] += 1
        challenges -= bool(rivals)
        if not step.fits:
            too_large.append(step)
        elif all(step.seconds < rival.seconds for rival in rivals):
            best[family] = step
            ranking[:] = sorted(best.values(), key=lambda each: each.seconds)[:top]
    if not ranking:
        ranking.nearest = min(too_large, key=lambda each: each.peak_memory)
    ranking.candidates = len(layouts)
    return ranking


def _possible(model: Transformer, gpus: int, layouts: list[Layout]) -> list[Layout]:
    problems = {layout: problems_of(model, layout, gpus) for layout in layouts}
    if possible := [layout for layout in layouts if not problems[layout]]:
        return possible
    closest = min(layouts, key=lambda layout: len(problems[layout]))
    raise InvalidShape(
        f"No layout of {model.name} is possible on {phrases.counted(gpus, 'GPU')}. For example, "
        f"Layout({closest}) cannot run:{phrases.bullets(problems[closest])}"
    )


def _candidates(
    model: Transformer, topology: Topology, global_batch: int, choices: dict[str, Any]
) -> Iterator[Layout]:
    gpus = topology.world_size
    known = [each.name for each in fields(Layout) if each.name != "global_batch"]
    options: dict[str, Iterable[Any]] = {
        "tp": _divisors(math.gcd(topology.gpus_per_node, model.kv_heads), gpus),
        "pp": _divisors(gpus, model.layers),
        "cp": [
            cp for cp in _divisors(gpus, model.sequence // SHORTEST_PIECE) if cp.bit_count() == 1
        ],
        "ep": [ep for ep in _divisors(gpus, model.experts) if model.experts % ep == 0],
        "virtual_stages": [1, 2, 4],
        "micro_batch": [size for size in (1, 2, 4, 8, 16, 32, 64) if _is_modest(model, size)],
        "sharding": ["zero1", "zero3"] if gpus > 1 else ["none"],
        "recompute": ["none", "selective", "full"],
    }
    for name, given in choices.items():
        if name not in known:
            raise TypeError(f"search() has no argument {name!r}. {phrases.choices(name, known)}")
        is_several = isinstance(given, Iterable) and not isinstance(given, str)
        if not (values := list(dict.fromkeys(given)) if is_several else [given]):
            raise ValueError(f"{name}= has no values to try. Give one, or leave it out.")
        options[name] = values
    batch = positive(global_batch, "global_batch")
    for combination in product(*options.values()):
        sizes = dict(zip(options, combination, strict=True))
        layout = Layout(**sizes, global_batch=batch)
        if "sharding" not in choices and layout.tp * layout.pp == gpus > 1:  # nothing to shard over
            if layout.sharding != "zero1":
                continue
            sizes["sharding"] = "none"
        elif "sharding" not in choices and layout.pp > 1 and layout.sharding == "zero3":
            continue  # it would gather the weights for each of a pipeline's many micro-batches
        splits = layout.tp > 1 and model.sequence % (layout.tp * layout.cp) == 0
        sizes.setdefault("sequence_parallel", splits)
        yield Layout(**sizes, global_batch=batch)


def _divisors(number: int, most: int) -> list[int]:
    return [each for each in range(1, max(most, 1) + 1) if number % each == 0]


def _is_modest(model: Transformer, micro_batch: int) -> bool:
    """With over 2²⁸ activations between two layers, a larger micro-batch fills no GPU better."""
    return micro_batch == 1 or micro_batch * model.sequence * model.width <= 2**28
