"""Reducing a failure to the fewest and mildest faults that still show it, in round numbers."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from simulators.bugs.aiming import DURATIONS, SLOWDOWNS, only_delays
from simulators.bugs.examiner import Failure
from simulators.faults import Fault, OnCall, OnFile
from simulators.faults.arguments import changed

LADDERS = {"duration": DURATIONS, "by": DURATIONS, "slowdown": SLOWDOWNS}
MOST_RUNS = 60  # for one failure


class Shrinker:
    """Tries simpler faults, and keeps each with which the run still fails in the same way.

    Attributes:
        best: The simplest failure so far. It is sound even if Ctrl-C stops the work.
    """

    def __init__(self, failure: Failure, fail: Callable[[Sequence[Fault]], Failure | None]) -> None:
        self.best, self._fail = failure, fail
        self._passed: set[str] = set()
        self.runs = 0

    def shrink(self) -> None:
        """Drop faults, and then move each earlier and make it milder."""
        self._drop()
        for place in range(len(self._faults)):
            self._move_earlier(place)
            for name, ladder in LADDERS.items():
                if name in vars(self._faults[place]):
                    self._descend(place, name, ladder)
        self._drop()

    @property
    def _faults(self) -> Sequence[Fault]:
        return self.best.trial.faults

    def _drop(self) -> None:
        """If fewer faults fail in any way, then the others have only changed how that ends."""
        for place in reversed(range(len(self._faults))):
            if len(faults := self._faults) > 1:
                self._accepts([*faults[:place], *faults[place + 1 :]], in_any_way=True)

    def _move_earlier(self, place: int) -> None:
        fault = self._faults[place]
        for values in _simpler_moments(fault):
            if self._accepts_with(place, **values):
                break

    def _descend(self, place: int, name: str, ladder: Sequence[float]) -> None:
        """Bisect for the mildest value that fails. One that is None lasts for good."""
        value = vars(self._faults[place])[name] or math.inf
        milder = [each for each in ladder if each < value]
        if value == math.inf and only_delays(self._faults[place]):
            return  # a slow rank is easier to think of than one that is slow for a while
        if value == math.inf:  # a fault that ends after the run does is no milder
            milder = [each for each in milder if each < self.best.trial.run.time]
        bisect_left(milder, True, key=lambda each: self._accepts_with(place, **{name: each}))

    def _accepts_with(self, place: int, **values: Any) -> bool:
        faults = list(self._faults)
        faults[place] = changed(faults[place], **values)
        return self._accepts(faults)

    def _accepts(self, faults: Sequence[Fault], in_any_way: bool = False) -> bool:
        if self.runs >= MOST_RUNS or repr(faults) in self._passed:
            return False
        self.runs += 1
        failure = self._fail(faults)
        if failure is None or not (in_any_way or failure.symptom.kind == self.best.symptom.kind):
            self._passed.add(repr(faults))
            return False
        self.best = failure
        return True


def _simpler_moments(fault: Fault) -> Iterator[dict[str, Any]]:
    """Yield other arguments for a fault, the simplest first."""
    at = vars(fault).get("at")
    if isinstance(at, OnCall | OnFile):
        yield from ({"at": replace(at, nth=nth)} for nth in _counts_below(at.nth))
    elif isinstance(at, float) and at:
        for digits in range(1, 5):
            step = 10.0 ** (math.floor(math.log10(at)) + 1 - digits)
            below, above = (
                float(f"{way(at / step) * step:.{digits}g}") for way in (math.floor, math.ceil)
            )
            if at in (below, above):
                return
            yield from ({"at": each} for each in sorted([below, above], key=lambda x: abs(x - at)))
    yield from ({"nth": nth} for nth in _counts_below(vars(fault).get("nth", 0)))


def _counts_below(nth: int) -> list[int]:
    """Return 0, 1, 2, 4, 8 and so on, since a bug may need the first checkpoint to have passed."""
    return [each for each in (0, *(2**power for power in range(nth.bit_length()))) if each < nth]
