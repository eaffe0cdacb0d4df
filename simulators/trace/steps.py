"""The steps of a training run, and where a typical one's time goes."""

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from operator import mul
from typing import NamedTuple

from simulators.trace.activity import Interval, common, in_flight, joined
from simulators.trace.record import Record, SpanRow

ACTION = re.compile(r"[FBW][0-9]+(\.[0-9]+)?")  # as a pipeline's runner names its spans


class Step(NamedTuple):
    """Where the time of a mean training step goes. `Run.step` explains each field."""

    steps: int
    time: float
    compute: float
    exposed: float
    idle: float
    hidden: float
    mfu: float
    peak_memory: int


def typical_step(record: Record) -> Step | None:
    """Return the mean step over all ranks, or None if the run trained nothing."""
    if not record.memory or not (steps := steps_by_rank(record)):
        return None
    count = max(map(len, steps.values()))
    if count == 1:  # a late start or an early end is idle time, which no next step will show
        starts, ends = zip(*(only for (only,) in steps.values()), strict=True)
        steady = {rank: [(min(starts), max(ends))] for rank in steps}
    else:
        steady = {rank: found[1:] for rank, found in steps.items() if found[1:]}
    spans, moving = _spans_by_rank(record), in_flight(record)
    by_rank = [_mean_step(spans[rank], moving[rank], found) for rank, found in steady.items()]
    weights = list(map(record.class_sizes(), steady))
    time, compute, exposed, hidden, at_peak = (
        sum(map(mul, column, weights)) / sum(weights) for column in zip(*by_rank, strict=True)
    )
    idle = _less(time, compute + exposed)
    peak = max(curve.peak for curve in record.memory.values())
    return Step(count, time, compute, exposed, idle, hidden, time and at_peak / time, peak)


def steps_by_rank(record: Record) -> dict[int, list[Interval]]:
    """Return when each step began and ended, on the ranks that made any."""
    trained = {
        rank: own
        for rank, own in _spans_by_rank(record).items()
        if any(span.phase == "backward" for span in own)
    }
    if marked := {rank: found for rank, own in trained.items() if (found := _marked_steps(own))}:
        return marked
    last_call: dict[int, float] = defaultdict(float)
    for call in record.calls if trained else ():
        last_call[call.rank] = max(last_call[call.rank], call.end)
    return {rank: _passes(own, last_call[rank]) for rank, own in trained.items()}


def _spans_by_rank(record: Record) -> dict[int, list[SpanRow]]:
    spans: dict[int, list[SpanRow]] = defaultdict(list)
    for span in record.spans:
        spans[span.rank].append(span)
    return spans


def _marked_steps(spans: Sequence[SpanRow]) -> list[Interval]:
    """Return one rank's steps, each of which ends when the optimizer has done its work.

    With no optimizer, they are the spans that are named "step".
    """
    phased = [span for span in spans if span.phase]
    ends: list[float] = []
    has_gradients = False
    for span in phased:
        if span.phase == "backward":
            has_gradients = True
        elif span.phase == "optimizer" and has_gradients:
            ends.append(span.end)
            has_gradients = False
        elif span.phase == "optimizer" and ends:  # it paused to communicate, or there are two
            ends[-1] = span.end
    named = [(span.start, span.end) for span in spans if (span.kind, span.name) == ("span", "step")]
    return list(zip([phased[0].start, *ends], ends, strict=False)) or named


def _passes(spans: Sequence[SpanRow], last_call: float) -> list[Interval]:
    """Return one rank's steps where nothing marks them: each is a forward and its backward.

    Each runs from the end of one backward pass to the end of the next, and so has a whole turn of
    the loop. A run's only step goes on through what follows, such as the gradients' all-reduce.
    """
    restarts = _restarts(spans)
    ends = {
        bisect(restarts, span.start): span.end for span in spans if span.phase == "backward"
    }  # of each pass, the last
    first = min(ends)
    start = next(s.start for s in spans if s.phase and bisect(restarts, s.start) == first)
    if len(ends) > 1:
        return list(pairwise([start, *ends.values()]))
    if first < len(restarts):  # an evaluation follows, which is no part of the step
        return [(start, restarts[first])]
    return [(start, max(last_call, *(span.end for span in spans)))]


def _restarts(spans: Sequence[SpanRow]) -> list[float]:
    """Return when one rank began a new pass: where it went forward again after backward.

    A pipeline goes back and forth within a step, so it begins anew where an action comes again.
    """
    if actions := [span for span in spans if is_action(span)]:
        return [span.start for span in actions[1:] if span.name == actions[0].name]
    if any(span.phase == "forward" for span in spans):
        turns = pairwise(span for span in spans if span.phase in ("forward", "backward"))
        return [b.start for a, b in turns if (a.phase, b.phase) == ("backward", "forward")]
    # A model that is in no Module has no forward phase, so any other compute parts two passes.
    turns = pairwise(span for span in spans if span.kind == "compute")
    return [b.start for a, b in turns if a.phase != b.phase == "backward"]


def is_action(span: SpanRow) -> bool:
    """Return whether it is the forward, backward or weight gradient of a pipeline's micro-batch."""
    return span.kind == "span" and bool(ACTION.fullmatch(span.name))


def _mean_step(
    spans: Sequence[SpanRow], moving: list[Interval], steps: list[Interval]
) -> list[float]:
    """Return one rank's mean seconds: total, compute, exposed, hidden, and FLOPs at the peak."""
    during = joined(steps)
    busy = common(joined((s.start, s.end) for s in spans if s.kind == "compute"), during)
    hidden = _length(common(moving, busy))
    exposed = _less(_length(common(moving, during)), hidden)
    edges = [edge for step in during for edge in step]
    at_peak = sum(span.model_time or 0 for span in spans if bisect(edges, span.start) % 2)
    totals = _length(during), _length(busy), exposed, hidden, at_peak
    return [total / len(steps) for total in totals]


def _length(intervals: Iterable[Interval]) -> float:
    return sum(end - start for start, end in intervals)


def _less(whole: float, part: float) -> float:
    """Subtract, and return 0 where only a rounding error is left."""
    return whole - part if whole - part > 1e-9 * whole else 0.0
