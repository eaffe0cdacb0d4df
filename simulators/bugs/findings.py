"""What a search hands back."""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from simulators import phrases
from simulators.bugs.agenda import AT_RANDOM
from simulators.bugs.aiming import only_delays
from simulators.bugs.examiner import Failure
from simulators.bugs.parting import Parting
from simulators.bugs.search import BugSearch
from simulators.bugs.symptoms import DIFFERS
from simulators.bugs.wording import condition
from simulators.faults import Fault
from simulators.trace.run import Run

NO_PROOF = (
    "That is no proof. The search tries few of the possible orders, and only for this number of "
    "ranks, this data and this seed."
)
ONLY_LATER = (
    "Both runs make the same calls, and get the same numbers. If what differs is a time that you "
    "measure, leave it out, or judge the runs with expect=."
)


@dataclass(frozen=True, eq=False, repr=False)
class Finding:
    """One bug that `sim.find_bugs` has found. As text it explains itself, and `lab.show` draws it.

    Attributes:
        faults: The fewest and mildest faults that show it, for `sim.run(..., faults=)`.
        run: The run with those faults. Of a supervised job, it is the last attempt.
        undisturbed: The run without them.
        code: Python that makes `run` again.
        summary: A sentence such as "Fails if rank 2 is 1 ms late at train.py:14."
        symptom: What goes wrong, in words.
        parting: The first call at which the two runs differ in more than its time, with its `rank`,
            `call`, `line` and `time`. It is None if they make the same calls with the same values.
        attempts: Every run of a supervised job, from first to last. Otherwise it has only `run`.
    """

    faults: list[Fault]
    run: Run
    undisturbed: Run
    code: str
    summary: str
    symptom: str
    parting: Parting | None
    attempts: list[Run]

    def __repr__(self) -> str:
        lines = [self.symptom, *([str(self.parting)] if self.parting else []), "To see it again:"]
        details = "\n".join([*lines, textwrap.indent(self.code, "    ")])
        return f"{self.summary}\n{textwrap.indent(details, '  ')}"


class Findings(list[Finding]):
    """The list that `sim.find_bugs` returns. As text, it also says what was tried.

    Attributes:
        tries: How many runs with faults the search has made, apart from shrinking.
        account: The sentences on what was tried.
        was_stopped: Whether Ctrl-C has cut the search short.
    """

    def __init__(
        self,
        findings: Iterable[Finding] = (),
        tries: int = 0,
        account: str = "",
        was_stopped: bool = False,
    ) -> None:
        super().__init__(findings)
        self.tries, self.account, self.was_stopped = tries, account, was_stopped

    def __repr__(self) -> str:
        found = [f"{number}. {finding!r}" for number, finding in enumerate(self, 1)]
        count = phrases.counted(len(self), "bug") if self else "no bug"
        ending = f"Found {count}. {self.account} {'' if self else NO_PROOF}"
        return "\n\n".join([*found, textwrap.fill(ending, 100)])

    def _repr_pretty_(self, printer: object, _: bool) -> None:
        """IPython would otherwise show it as any other list."""
        printer.text(repr(self))  # type: ignore[attr-defined]


def findings_of(search: BugSearch, code: Callable[[Sequence[Fault]], str]) -> Findings:
    """Put a search's failures in words, those with the fewest faults first."""
    undisturbed = search.examiner.undisturbed.run
    findings = [
        Finding(
            list(trial.faults), trial.run, undisturbed, code(trial.faults), condition(trial),
            _symptom(failure), failure.parting, [run for _, run in trial.attempts],
        )
        for failure in sorted(search.failures, key=lambda failure: len(failure.trial.faults))
        for trial in [failure.trial]
    ]  # fmt: skip
    return Findings(findings, search.tried.total(), " ".join(_account(search)), search.was_stopped)


def _symptom(failure: Failure) -> str:
    """Say what goes wrong, with a lead where the calls of the two runs give none."""
    trial, symptom, race = failure.trial, failure.symptom, failure.file_race
    if race and race.kind != symptom.kind:
        return f"{symptom.text}\n{race.text}"
    is_only_later = not failure.parting and all(map(only_delays, trial.faults))
    if symptom.kind == DIFFERS and is_only_later and not trial.has_changed_files:
        return f"{symptom.text}\n{ONLY_LATER}"
    return symptom.text


def _account(search: BugSearch) -> list[str]:
    examiner, tried = search.examiner, search.tried
    if examiner.is_hopeless:
        return ["No fault was tried, since the undisturbed run fails. Mend that first."]
    if not tried:
        why = "" if search.was_stopped else ": no rank computes, communicates or writes"
        return [f"No fault was tried{why}.", *search.remarks]
    names = [getattr(each, "__name__", None) or repr(each) for each in search.chosen]
    aims = sorted(tried, key=lambda aim: (aim == AT_RANDOM, -tried[aim]))
    sentences = [
        f"The search made {phrases.counted(tried.total(), 'run')} with "
        f"{', '.join(['delays', *names])}, aimed at "
        f"{', '.join(f'{aim} ({tried[aim]})' for aim in aims)}."
    ]
    if search.outlasted:
        sentences.append(
            f"In {search.outlasted}, a delay only outlasted a timeout, which is no bug."
        )
    if not search.chosen:
        sentences.append("No rank crashed and no message was lost, since faults= names no class.")
    if not (examiner.repeats and examiner.judge.compares_results):
        sentences.append(
            "Two undisturbed runs differ, so findings may not repeat"
            + ("" if examiner.judge.compares_results else ", and results were not compared")
            + ". Does the program use the real time, an unseeded generator or old files?"
        )
    elif not (examiner.expect or examiner.compares_prints) and _returns_nothing(search):
        sentences.append("The ranks return nothing, so only errors and warnings could show a bug.")
    return [*sentences, *search.remarks]


def _returns_nothing(search: BugSearch) -> bool:
    return all(result is None for result in search.examiner.undisturbed.run.results)
