"""The search: try faults, and shrink each new way in which the job fails."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from simulators import context
from simulators.bugs import ctrl_c
from simulators.bugs.agenda import Agenda, Try
from simulators.bugs.examiner import Examiner, Failure, TryOutcome
from simulators.bugs.shrinking import Shrinker
from simulators.bugs.spreading import DaskExaminer
from simulators.faults import Fault

BATCH = 20  # tries that are chosen together. It is fixed, so that a cluster changes no finding.
MOST_SHRINKS, MOST_SPINS = 12, 5
PATIENCE = 3  # a run that seems to spin gets so many times as long, lest the computer was only busy


class BugSearch:
    """One search, whose attributes say what it has done so far.

    Attributes:
        failures: The simplest failure of each cause.
        tried: How many tries were aimed at each kind of place.
        outlasted: How many of them only outlasted a timeout.
        remarks: Sentences on whatever has limited the search.
        was_stopped: Whether Ctrl-C has ended it.
    """

    def __init__(self, examiner: Examiner, chosen: Sequence[type[Fault] | Fault]) -> None:
        self.examiner, self.chosen = examiner, chosen
        self.failures: list[Failure] = [examiner.failure] if examiner.failure else []
        self.tried: Counter[str] = Counter()
        self.remarks: list[str] = []
        self.outlasted = self._shrinks = self._spins = 0
        self.was_stopped = False
        self._marks: set[Hashable] = set()

    def run(self, tries: int, client: Any) -> None:
        """Make up to so many tries. Ctrl-C ends the search, and what it has found stays."""
        examiner = self.examiner
        length, seed = examiner.undisturbed.run.time, examiner.subject.options["seed"]
        agenda = Agenda(examiner.sites, self.chosen, length, seed)
        try:
            examine_all = self._where_to_examine(client)
            with context.in_batch() as report:
                while batch := agenda.take(min(BATCH, tries - self.tried.total())):
                    report(self._task(), self.tried.total(), tries)
                    outcomes = examine_all([each.faults for each in batch])
                    for each, outcome in zip(batch, outcomes, strict=True):
                        ctrl_c.check()
                        agenda.learn(each, outcome)
                        self._note(each, outcome)
                        report(self._task(), self.tried.total(), tries)
                        if self._spins >= MOST_SPINS:
                            self.remarks.append("It stopped early, as runs that spin take long.")
                            return
        except KeyboardInterrupt:
            self.was_stopped = True
            self.remarks.append("It was stopped before its end.")

    def _task(self) -> str:
        return (
            f"Looking for bugs ({len(self.failures)} found)"
            if self.failures
            else "Looking for bugs"
        )

    def _where_to_examine(
        self, client: Any
    ) -> Callable[[Sequence[Sequence[Fault]]], Iterable[TryOutcome]]:
        if client is not None and not self.examiner.undisturbed.has_changed_files:
            return DaskExaminer(self.examiner, client).examine_all
        if client is not None:
            self.remarks.append("The tries ran here, one by one, since they share the same files.")
        return lambda tries: map(self.examiner.examine, tries)

    def _note(self, tried: Try, outcome: TryOutcome) -> None:
        self.tried[tried.aim] += 1
        self.outlasted += outcome.outlasted is not None
        self._spins += outcome.has_spun
        if outcome.mark is None or outcome.mark in self._marks:
            return
        self._marks.add(outcome.mark)
        failure = self.examiner.fail(tried.faults, PATIENCE)
        if failure is None and not outcome.has_spun:
            self._remark("A try has failed, but not when it was made again.")
        elif failure and not any(_explains(known, failure) for known in self.failures):
            self._shrink(failure)

    def _shrink(self, failure: Failure) -> None:
        shrinker = Shrinker(failure, self.examiner.fail)
        try:
            if self._shrinks < MOST_SHRINKS:
                self._shrinks += 1
                shrinker.shrink()
            else:
                self._remark("There were so many failures that some are not shrunk.")
        finally:
            best = shrinker.best
            if not any(_explains(known, best) for known in self.failures):
                self.failures = [each for each in self.failures if not _explains(best, each)]
                self.failures.append(best)

    def _remark(self, remark: str) -> None:
        if remark not in self.remarks:
            self.remarks.append(remark)


def _explains(known: Failure, other: Failure) -> bool:
    """Return whether two failures have one cause, and the first shows it with no more faults.

    A warning of the undisturbed run gives way to a run in which the harm that it foretells is done.
    """
    is_as_simple = (len(known.trial.faults) or math.inf) <= (len(other.trial.faults) or math.inf)
    return is_as_simple and not known.causes.isdisjoint(other.causes)
