"""Time against size for each algorithm, where the winner changes, and what the textbook says."""

import math
from collections.abc import Callable
from itertools import pairwise

from lab.scenes.schema.tools import CostCurve, CostsScene, Crossover, TextbookCurve
from simulators.collectives.kinds import KINDS
from simulators.collectives.planner import CollectivePlanner
from simulators.collectives.timing import CollectiveSchedule
from simulators.units import show_size

SIZES = [4, *(step * 10**power for power in range(1, 10) for step in (1, 2, 5))]
TIE = 1e-9  # times whose ratio is this near to 1 differ only by rounding

Curves = dict[str, list[float]]
"""For each algorithm, its time at each of `SIZES`."""

Time = Callable[[str, float], float]
"""An algorithm's time at any size."""

Counts = Callable[[int, int], tuple[float, float]]
"""From p and ⌈log₂p⌉: how many latencies, and how many times n/B, on one switch."""

_RING: tuple[str, Counts] = ("(p−1)α + (p−1)/p · n/B", lambda p, log: (p - 1, (p - 1) / p))
_HALF: tuple[str, Counts] = ("log₂p · α + (p−1)/p · n/B", lambda p, log: (log, (p - 1) / p))
_TREE: tuple[str, Counts] = ("log₂p · (α + n/B)", lambda p, log: (log, log))
_PIECES: tuple[str, Counts] = ("α + (p−1)/p · n/B", lambda p, log: (1, (p - 1) / p))
_WHOLES: tuple[str, Counts] = ("α + (p−1) · n/B", lambda p, log: (1, p - 1))

TEXTBOOK: dict[str, dict[str, tuple[str, Counts]]] = {
    "all_reduce": {
        "direct": ("2α + 2(p−1) · n/B", lambda p, log: (2, 2 * (p - 1))),
        "ring": ("2(p−1)α + 2(p−1)/p · n/B", lambda p, log: (2 * (p - 1), 2 * (p - 1) / p)),
        "tree": ("2 log₂p · (α + n/B)", lambda p, log: (2 * log, 2 * log)),
        "recursive_doubling": _TREE,
        "halving_doubling": (
            "2 log₂p · α + 2(p−1)/p · n/B",
            lambda p, log: (2 * log, 2 * (p - 1) / p),
        ),
    },
    "all_gather": {
        "direct": _PIECES,
        "ring": _RING,
        "pairwise": _RING,
        "recursive_doubling": _HALF,
    },
    "reduce_scatter": {
        "direct": _PIECES,
        "ring": _RING,
        "pairwise": _RING,
        "halving_doubling": _HALF,
    },
    "broadcast": {"direct": _WHOLES, "tree": _TREE},
    "reduce": {"direct": _WHOLES, "tree": _TREE},
    "gather": {"direct": _PIECES, "tree": _HALF},
    "scatter": {"direct": _PIECES, "tree": _HALF},
    "all_to_all": {"direct": _PIECES, "pairwise": _RING},
}


def schedule(
    planner: CollectivePlanner, collective: str, algorithm: str, nbytes: float
) -> CollectiveSchedule:
    """Plan and time a collective on `nbytes` of float32, as `sim.estimate` does."""
    buffers = KINDS[collective].buffers(len(planner.members))
    return planner.schedule(collective, algorithm, 0, buffers * math.ceil(nbytes / 4), 4)


def costs(
    planner: CollectivePlanner,
    names: list[str],
    chosen: CollectiveSchedule,
    versus: str | None,
    size: float,
    bandwidth: float,
    latency: float,
) -> CostsScene:
    """Build the explorer's chart, with a curve for each algorithm in `names`.

    `chosen` is the call on show, and `versus` an algorithm to compare with its own.
    """
    collective, algorithm = chosen.plan.collective, chosen.plan.name
    rival = versus and schedule(planner, collective, versus, size).plan.name  # what "auto" means

    def time(name: str, nbytes: float) -> float:
        """Return the seconds that an algorithm takes at one size."""
        return schedule(planner, collective, name, nbytes).time

    curves = {name: [time(name, nbytes) for nbytes in SIZES] for name in names}
    textbook: TextbookCurve | None = None
    if algorithm in TEXTBOOK[collective]:
        formula, counts = TEXTBOOK[collective][algorithm]
        waits, passes = counts(p := len(planner.members), (p - 1).bit_length())
        times = [waits * latency + passes * nbytes / bandwidth for nbytes in SIZES]
        setting = "one switch, no overhead" if planner.topology.library else "one switch"
        textbook = {"label": f"textbook ({setting}): {formula}", "times": times}
    pair = {name: curves[name] for name in (algorithm, rival) if name}
    crossings = _crossovers(pair, time)
    return {
        "algorithm": algorithm,
        "versus": rival,
        "size": size,
        "time": chosen.time,
        "sizes": SIZES,
        "curves": [_curve(name, curves) for name in names],
        "textbook": textbook,
        "crossovers": _crossovers(curves, time),
        "crossings": [point | {"text": _crossing_text(point)} for point in crossings],
        "no_crossing": _why_no_crossing(algorithm, rival, curves)
        if rival and not crossings
        else "",
    }


def _curve(name: str, curves: Curves) -> CostCurve:
    """Build one algorithm's curve.

    Curves often lie on top of each other. Each gets dots at sizes of its own, so that all can be
    seen.
    """
    times, number = curves[name], [*curves].index(name)
    middles = [
        (math.sqrt(SIZES[i] * SIZES[i + 1]), math.sqrt(times[i] * times[i + 1]))
        for i in range(number, len(SIZES) - 1, max(len(curves), 4))
    ]
    twin = next(other for other in curves if _is_same(curves[other], times))
    label = name if twin == name else f"{name} (the same as {twin})"
    return {"name": name, "label": label, "times": times, "dots": middles}


def _is_same(first: list[float], second: list[float]) -> bool:
    return all(math.isclose(a, b, rel_tol=TIE) for a, b in zip(first, second, strict=True))


def _crossovers(curves: Curves, time: Time) -> list[Crossover]:
    """Find by bisection the sizes at which another algorithm becomes the fastest.

    A tie keeps the algorithm that was winning.
    """
    winner = min(curves, key=curves.__getitem__)  # at the first size at which they differ
    found: list[Crossover] = []
    for index, (low, high) in enumerate(pairwise(map(float, SIZES)), start=1):
        best = min(curves, key={name: times[index] for name, times in curves.items()}.__getitem__)
        if curves[best][index] < curves[winner][index] * (1 - TIE):
            for _ in range(12):
                middle = math.sqrt(low * high)
                beaten = time(best, middle) < time(winner, middle)
                low, high = (low, middle) if beaten else (middle, high)
            text = f"from {show_size(high)}, {best} beats {winner}"
            found.append(
                Crossover(size=high, time=time(best, high), below=winner, above=best, text=text)
            )
            winner = best
    return found


def _crossing_text(point: Crossover) -> str:
    size, below, above = show_size(point["size"]), point["below"], point["above"]
    return f"{below} and {above} cross at {size}: above it, {above} is quicker"


def _why_no_crossing(first: str, second: str, curves: Curves) -> str:
    if _is_same(curves[first], curves[second]):
        return f"{first} and {second} take the same time at every size"
    quicker = min(first, second, key=lambda name: sum(map(math.log, curves[name])))
    return f"{first} and {second} do not cross: {quicker} is never slower"
