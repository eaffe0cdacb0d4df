"""Deciding whether a run with faults has gone wrong."""

import re
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from simulators import phrases
from simulators.bugs.aiming import only_delays, total_delay
from simulators.bugs.results import OTHER_PARTS, difference, shown
from simulators.bugs.subject import Trial
from simulators.errors import Deadlock, Timeout
from simulators.runtime.source_lines import SourceLines
from simulators.trace.run import Run
from simulators.warnings import UnfinishedFault

Expectation = Callable[[Run], Any]

SPINS, DIFFERS, UNEXPECTED = "spins", "differs", "unexpected"
ABOUT_TIME = re.compile(
    r"\d\s*([nuµm]?s|sec\w*|min\w*)\b|/s(ec)?\b|time|elapsed|took|throughput|latency|bandwidth|mfu",
    re.IGNORECASE,
)
"""A printed line or a metric's name that matches this is expected to change with any delay."""
ABOUT_LEARNING = re.compile(
    r"\b(\w+_)?(loss|acc|accuracy|ppl|perplexity|norm)[ :=]+(nan|inf|-?\d[\d.e+-]*)", re.IGNORECASE
)
"""The figures that still count in such a line, as in "loss 0.52, 31 ms"."""


class Symptom(NamedTuple):
    """How a run has gone wrong.

    Attributes:
        kind: The class of an error or a warning by name, or one of the three words above.
        line: Where that came, if it has a place.
    """

    kind: str
    line: str | None
    text: str

    @property
    def key(self) -> tuple[str, str | None]:
        """What two runs with the same symptom have in common."""
        return self.kind, self.line


class Judge:
    """Compares trials with the undisturbed run, unless there is an `expect` to ask instead.

    Attributes:
        compares_results: False if the program does not even repeat itself.
    """

    def __init__(self, undisturbed: Run, expect: Expectation | None, compares_prints: bool) -> None:
        self._undisturbed, self._expect = undisturbed, expect
        self._compares_prints, self.compares_results = compares_prints, True
        self._usual_warnings: set[tuple[str, str | None]] = set()
        self._longest_wait = max(
            (row.end - row.start for row in undisturbed.record.calls), default=0
        )

    def get_used_to(self, run: Run) -> None:
        """Let this run's warnings pass from now on."""
        self._usual_warnings |= {of_warning(text).key for text in run.warnings}

    def excuse(self, trial: Trial) -> float | None:
        """Return the limit of a timeout that the delays have simply outlasted, which is no bug."""
        error, delay = trial.run.error, total_delay(trial.faults, self._undisturbed.time)
        if has_spun(trial.run):  # a loop that polls would have needed longer
            return delay if delay > 50 * self._undisturbed.time > 0 else None
        while error is not None and not isinstance(error, Timeout):
            error = error.__cause__ if type(error).__name__ != "LockPoisoned" else None
        if error is None or not delay or (isinstance(error, Deadlock) and delay < float("inf")):
            return None
        return error.seconds if error.seconds <= delay + self._longest_wait else None

    def symptom(self, trial: Trial) -> Symptom | None:
        """Return what is wrong with a trial, if anything is. Its files must still be there."""
        run = trial.run
        if self._expect:
            return _ask(self._expect, trial)
        if run.error is not None:
            return _error(run)
        for text in run.warnings:
            symptom = of_warning(text)
            if symptom.kind != UnfinishedFault.__name__ and symptom.key not in self._usual_warnings:
                return symptom
        return self.unlike(trial) if self.compares_results else None

    def unlike(self, trial: Trial) -> Symptom | None:
        """Compare the results of the ranks that have lived to return."""
        usual, run = self._undisturbed, trial.run
        stopped = {r for row in run.record.faults if _stops_for_good(row) for r in row.ranks}
        # With fewer ranks, or after a retry, sums are rightly made in another order.
        is_lenient = not all(map(only_delays, trial.faults))
        for rank in sorted(set(range(run.world_size)) - stopped):
            before, after = usual.results[rank], run.results[rank]
            if words := difference(before, after, is_lenient):
                if words in ("differs", OTHER_PARTS) and shown(after) != shown(before):
                    words = f"it is {shown(after)}, not {shown(before)}"
                is_slight = not difference(before, after, ignores_rounding=True)
                text = f"The result of rank {rank} is unlike the undisturbed run's: {words}."
                return Symptom(DIFFERS, None, text + " That is only rounding." * is_slight)
            if self._compares_prints and len(trial.attempts) == 1 and not stopped:
                before, after = _told(usual, rank), _told(run, rank)
                if before != after:
                    new, old = (next(iter(x), "nothing") for x in (after - before, before - after))
                    text = f"Rank {rank} reports {new} where the undisturbed run has {old}."
                    return Symptom(DIFFERS, None, text)
        return None


def has_spun(run: Run) -> bool:
    """Return whether a run was stopped because it used up its real time."""
    return type(run.error) is Timeout and "wall_timeout" in run.error.message


def _stops_for_good(row: Any) -> bool:
    return row.action in ("crash", "freeze") and row.start is not None and row.end is None


def _told(run: Run, rank: int) -> Counter[str]:
    """Return what a rank has printed and recorded, in any order, apart from times."""
    lines = filter(None, map(_without_times, run.output[rank].splitlines()))
    metrics = [f"{row.name}={row.value!r}" for row in run.record.metrics if row.rank == rank]
    return Counter([*map(repr, lines), *(each for each in metrics if not ABOUT_TIME.search(each))])


def _without_times(line: str) -> str:
    if not ABOUT_TIME.search(line):
        return line[:200]
    # In "loss 3 ms", the figure is the time that the loss took.
    figures = ABOUT_LEARNING.finditer(line)
    return ", ".join(x[0] for x in figures if not ABOUT_TIME.match(line, x.end() - 1))


def _error(run: Run) -> Symptom:
    error = run.error
    assert error is not None
    if has_spun(run):
        line = str(error).partition(" running at ")[2].partition(". ")[0]
        return Symptom(
            SPINS, None, f"The run does not end. A rank was still going round at {line}."
        )
    line = SourceLines({}).to_blame(error.__traceback__)
    where = "" if line in str(error) else f" at {line}"
    return Symptom(type(error).__name__, line, f"{type(error).__name__}{where}: {error}")


def of_warning(text: str) -> Symptom:
    """Return one of a run's warnings as a symptom."""
    kind, place = getattr(text, "category", Warning).__name__, re.search(r"\S+:\d+", text)
    return Symptom(kind, place and place[0], f"{kind}: {text}")


def _ask(expect: Expectation, trial: Trial) -> Symptom | None:
    run, line = trial.run, None
    try:
        verdict = expect(run)
        if verdict is None or verdict:
            return None
        text = "expect(run) is false."
    except Exception as error:
        text = f"expect(run) raises {type(error).__name__}{f': {error}' if str(error) else ''}"
        text += "" if text.endswith((".", "?")) else "."
        frames = traceback.extract_tb(error.__traceback__)[1:]
        line = f"{frames[0].filename}:{frames[0].lineno}" if frames else None
    if run.error is None:
        results = [f"rank {rank}: {shown(result)}" for rank, result in enumerate(run.results)]
        return Symptom(UNEXPECTED, line, f"{text} The results are:{phrases.bullets(results, 4)}")
    failure = _error(run)
    text = f"{text} The run has failed.\n{failure.text}"
    # Whether a crash also ends the run is a matter of its moment, and tells no two bugs apart.
    if any(isinstance(run.error, fault.causes) for fault in trial.faults if not only_delays(fault)):
        return Symptom(UNEXPECTED, line, text)
    return failure._replace(text=text)
