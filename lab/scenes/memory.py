"""What the ranks' tensors hold over time, each rank's peak, and the requests that did not fit."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from lab.scenes.rank_classes import class_sizes
from lab.scenes.schema.runs import MemoryFailure, MemoryScene, MemorySeries, RefusedRequest
from simulators import Run
from simulators.errors import AllocationError, DeviceError
from simulators.tensors.memory import CATEGORIES
from simulators.trace.record import MemoryCurve, Refusal
from simulators.units import show_seconds, show_size

MOST_BARS, POINT_BUDGET = 64, 16_000
HEADROOM = 1.25  # a request is drawn up to this many times the memory that there was
NOTHING = MemoryCurve(np.zeros(1), np.zeros((1, len(CATEGORIES)), int))


def memory(
    run: Run, window: tuple[float, float], first: int | None = None, others: Iterable[int] = ()
) -> MemoryScene:
    """Build the memory curves within `window`, with those of the ranks `others` included.

    The scene opens on rank `first`, or else on a rank that ran out of memory, or else on the
    fullest. In a folded run, only the simulated ranks have curves and bars.
    """
    curves = {rank: _within(curve, window) for rank, curve in run.record.memory.items()}
    peaks = np.zeros(run.world_size, int)
    peaks[list(curves)] = [curve.peak for curve in curves.values()]
    failure = _failure(run, window)
    refused: dict[int, list[Refusal]] = defaultdict(list)
    for refusal in run.record.refusals:
        if window[0] <= refusal.time <= window[1]:
            refused[refusal.rank].append(refusal)
    if first is None:
        first = failure["rank"] if failure else min(refused, default=int(peaks.argmax()))
    simulated, sizes = run.record.simulated(run.world_size), class_sizes(run)
    block = -(-len(simulated) // MOST_BARS)
    blocks = [simulated[at : at + block] for at in range(0, len(simulated), block)]
    bars = [max(ranks, key=peaks.__getitem__) for ranks in blocks]

    # Ranks that run one program mostly have one curve, which is then sent once.
    distinct: dict[bytes, tuple[int, MemoryCurve]] = {}
    numbers = {}
    for rank in [first, *bars, *others]:
        curve = curves.get(rank, NOTHING)
        key = curve.times.tobytes() + curve.held.tobytes()
        numbers[rank] = distinct.setdefault(key, (len(distinct), curve))[0]
    requests = {rank: _requests(refused[rank]) for rank in sorted(numbers) if rank in refused}
    capacity, most = run.topology.gpu.memory, float(peaks.max())
    if failure and (fatal := _fatal(run)):  # a request that was caught does not squash the rest
        most = max(most, min(fatal.used + fatal.wanted, HEADROOM * fatal.capacity or math.inf))
    elif failure:
        requests.setdefault(failure["rank"], []).append(_request_from_error(run))
    is_near = capacity <= 2 * most
    return {
        "categories": CATEGORIES,
        "capacity": None if math.isinf(capacity) else capacity,
        "near": is_near,
        "top": max(capacity if is_near else 0, most, 1),
        "first": first,
        "ranks": len(simulated),
        "standsFor": {str(rank): sizes[rank] for rank in sorted(numbers) if sizes},
        "block": block,
        "blockStarts": [ranks[0] for ranks in blocks],
        "bars": bars,
        "curveOf": {str(rank): numbers[rank] for rank in sorted(numbers)},
        "curves": [
            _series(curve.thinned(POINT_BUDGET // len(distinct)) if number else curve, failure)
            for number, curve in distinct.values()
        ],
        "failure": failure,
        "requests": {str(rank): own for rank, own in requests.items()},
    }


def curve_of(scene: MemoryScene, rank: int) -> MemorySeries:
    """Return the curve of one of the scene's ranks."""
    return scene["curves"][scene["curveOf"][str(rank)]]


def name_of(scene: MemoryScene, rank: int) -> str:
    """Name one of the scene's ranks, with the number of ranks for which it stands."""
    size = scene["standsFor"].get(str(rank), 1)
    return f"rank {rank} (× {size:,})" if size > 1 else f"rank {rank}"


def time_of_peak(scene: MemoryScene) -> float:
    """Return the time at which the scene's first rank holds the most."""
    curve = curve_of(scene, scene["first"])
    return curve["times"][curve["peak"]]


def _failure(run: Run, window: tuple[float, float]) -> MemoryFailure | None:
    """Return the rank and the time, if the run ended because memory ran out."""
    error = run.error
    if not isinstance(error, AllocationError | DeviceError) or error.raised_at is None:
        return None
    # A shared tensor turns the error into a DeviceError, and a saved run keeps no cause.
    cause = error.__cause__ if isinstance(error, DeviceError) else error
    if not (isinstance(cause, MemoryError) or _fatal(run)) or error.raised_at > window[1]:
        return None
    assert error.raised_on is not None  # it is set together with `raised_at`
    return {"rank": error.raised_on, "time": error.raised_at}


def _fatal(run: Run) -> Refusal | None:
    """Return the refused request that ended the run, if one did."""
    ending = getattr(run.error, "raised_on", None), run.time
    return next((row for row in run.record.refusals[::-1] if (row.rank, row.time) == ending), None)


def _requests(refusals: list[Refusal]) -> list[RefusedRequest]:
    """Describe one rank's refused requests. A view marks all, and prints the last one's text."""
    requests: list[RefusedRequest] = [
        {
            "time": row.time,
            "used": row.used,
            "wanted": row.wanted,
            "limit": row.capacity,
            "text": f"It ran out of memory at {show_seconds(row.time)}: {row.tensor} needed "
            f"{show_size(row.wanted)} more, with {show_size(row.used)} of "
            f"{show_size(row.capacity)} in use.",
        }
        for row in refusals
    ]
    if len(requests) > 1:
        requests[-1]["text"] += " Earlier requests had been refused too."
    return requests


def _request_from_error(run: Run) -> RefusedRequest:
    """Describe a failure for which the run has no record of a request.

    That is so for the memory of a `Device` or of this computer, and for some saved runs.
    """
    assert run.error is not None
    cause = run.error.__cause__ if isinstance(run.error, DeviceError) else run.error
    sentence = str(cause).partition(". ")[0][:300]
    return {"time": run.time, "text": f"It failed at {show_seconds(run.time)}. {sentence}."}


def _within(curve: MemoryCurve, window: tuple[float, float]) -> MemoryCurve:
    """Cut a curve to the window. It begins with what was held when the window began."""
    times, held = np.r_[NOTHING.times, curve.times], np.r_[NOTHING.held, curve.held]
    start = max(0, int(np.searchsorted(times, window[0])) - 1)
    stop = np.searchsorted(times, window[1], "right")
    return MemoryCurve(np.maximum(times[start:stop], window[0]), held[start:stop])


def _series(curve: MemoryCurve, failure: MemoryFailure | None) -> MemorySeries:
    """Turn a curve into lists. Of equal peaks it marks the first, or the last if memory ran out."""
    peak = int(np.flatnonzero(curve.held.sum(axis=1) == curve.peak)[-1 if failure else 0])
    return {"times": curve.times.tolist(), "held": curve.held.tolist(), "peak": peak}
