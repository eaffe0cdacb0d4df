"""Marking one hand-in: running what each answer needs, and giving that to the teacher's checker.

All of this runs in the hand-in's own process. What the hand-in prints or stores is never read.
"""

import ast
import base64
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, NamedTuple

from lab.classroom.code.cells import Cell
from lab.classroom.code.slicing import Slicer
from lab.classroom.code.statements import BrokenCell, Check, ParsedCode, names_in
from lab.classroom.code.workspace import Workspace
from lab.classroom.grading.candidates import Candidate, Candidates, broken_definitions
from lab.classroom.grading.jobs import GradingJob, NextStep, Result, Tell
from lab.classroom.grading.marks import AnswerMark
from lab.classroom.grading.surveying import exercise_of
from lab.classroom.lesson import checks_of
from lab.exercises import Exercise, Verdict, budgets, withhold_solutions
from lab.exercises.checking import WRITE_IT
from lab.widgets.base import View
from lab.widgets.views import DiagnosisView, MemoryView, TimelineView
from simulators import phrases

OWN_SOLUTION = "This is the lesson's own solution, and not an answer of yours."
NOT_WRITTEN = "The answer is not written."
OUT_OF_ORDER = "The cells are out of order, so later ones were run first."
LACKS_A_FILE = re.compile(r"FileNotFoundError|FileError")
BLOCKS = ast.For, ast.If, ast.With, ast.Try
MOST_CHARACTERS = 20_000  # of a message


@dataclass(frozen=True)
class Marking(GradingJob):
    """Marks a hand-in. Each task is an exercise's name, and its result is an `AnswerMark`."""

    cells: list[Cell]

    def run(self, tell: Tell) -> None:
        """Do the tasks, and tell of each step and result."""
        lesson, hand_in = ParsedCode(self.lesson), ParsedCode(self.cells)
        last_checks = {check.name: check for check in checks_of(lesson)}
        slicer = Slicer(hand_in)
        markers = [
            _Marker(
                name, exercise_of(lesson, last_checks[name]), hand_in, slicer, self.stopped, tell
            )
            for name in self.tasks
        ]
        withhold_solutions()
        for name, marker in zip(self.tasks, markers, strict=True):
            tell(NextStep(name))
            mark, verdict = marker.mark(Candidates(name, lesson, hand_in))
            tell(Result(name, mark))
            if verdict is not None and verdict.status == "wrong":
                tell(NextStep(name))  # if drawing takes too long, the mark stands without it
                with suppress(Exception):
                    tell(Result(name, replace(mark, picture=_picture(verdict))))


class _Marked(NamedTuple):
    """A mark, with the verdict if the answer got as far as the checker."""

    mark: AnswerMark
    verdict: Verdict | None = None


class _Marker:
    """Marks a hand-in's answer to one exercise."""

    def __init__(
        self,
        name: str,
        exercise: Exercise,
        hand_in: ParsedCode,
        slicer: Slicer,
        stopped: dict[int, str],
        tell: Tell,
    ) -> None:
        self._name, self._exercise, self._solution = name, exercise, exercise.solution
        self._hand_in, self._slicer = hand_in, slicer
        self._stopped, self._tell = stopped, tell
        self._tried: dict[Candidate, _Marked] = {}

    def mark(self, candidates: Candidates) -> _Marked:
        """Mark the student's last answer, or the one that the lesson asks for if that does better.

        A last check may be an experiment, and that must not cost the points of a right answer.
        """
        best = self._last_written(candidates)
        for check in candidates.as_in_the_lesson():
            if best.mark.status != "passed":
                mark, verdict = self._outcome(check)
                if mark.points > best.mark.points:
                    answer = ast.unparse(check.answer)
                    remark = f"{answer} counts for {self._name}, since the last check does worse."
                    best = _Marked(replace(mark, remark=remark), verdict)
        return best

    def _last_written(self, candidates: Candidates) -> _Marked:
        stubs = []
        for outcome in map(self._outcome, candidates.latest_first()):
            if outcome.mark.status != "unanswered":
                return outcome
            stubs.append(outcome)
        reason = candidates.why_there_is_none()
        return stubs[0] if stubs else _Marked(AnswerMark("unanswered", reason, reason))

    def _outcome(self, candidate: Candidate) -> _Marked:
        if isinstance(candidate, BrokenCell):
            return _Marked(AnswerMark.failed(candidate.error))
        if candidate not in self._tried:
            self._tried[candidate] = self._try(candidate)
        return self._tried[candidate]

    def _try(self, check: Check) -> _Marked:
        statements, end = self._hand_in.statements, check.at
        if end < len(statements) and isinstance(statements[end].node, BLOCKS):
            end += 1  # the block may set the answer, as a loop sets its variable
        needed = self._slicer.needed(names_in(check.answer), end)
        outcome = self._run_and_check(check, needed, end)
        if outcome.mark.status == "wrong" and LACKS_A_FILE.search(outcome.mark.message):
            # A slice follows names, and so cannot tell which statement writes the file.
            checks = {each.at for each in self._hand_in.checks}
            plain = {at for at in range(end) if "get_ipython" not in statements[at].reads}
            second = self._run_and_check(check, sorted({*needed, *(plain - checks)}), end)
            if not LACKS_A_FILE.search(second.mark.message):
                return second
        return outcome

    def _run_and_check(self, check: Check, needed: list[int], end: int) -> _Marked:
        """Run these statements afresh, and check the answer. Those from `end` on come too late."""
        statements, workspace = self._hand_in.statements, Workspace(self._hand_in)
        workspace.run(needed, self._stopped, self._announce)
        self._tell(NextStep(self._name))
        used = names_in(check.answer).union(*(statements[at].reads for at in needed))
        errors = [*workspace.errors.values()]
        errors += [cell.error for cell in broken_definitions(self._hand_in, used)]
        cell = statements[check.at].cell if check.at < len(statements) else "the answer"
        try:
            answer = workspace.evaluate(check.answer, cell)
        except BaseException as error:
            reason = "\n".join(errors) or f"{type(error).__name__}: {error}"
            return _Marked(AnswerMark.failed(_cut(reason)))
        if answer is self._solution and isinstance(answer, FunctionType | type):
            return _Marked(AnswerMark.failed(OWN_SOLUTION))
        verdict = self._exercise.check(answer, hidden=True)
        is_reordered = any(at >= end and statements[at].binds & used for at in needed)
        return _Marked(_mark_of(verdict, errors, OUT_OF_ORDER if is_reordered else ""), verdict)

    def _announce(self, at: int) -> None:
        self._tell(NextStep(self._name, at, self._hand_in.statements[at].place))


def _mark_of(verdict: Verdict, errors: list[str], remark: str) -> AnswerMark:
    message, mistake = verdict.message, verdict.mistake
    if verdict.status == "unanswered":
        message = mistake = message.replace(WRITE_IT, NOT_WRITTEN)
    if errors and not verdict:
        message += f"\nCode that the answer may need has failed:{phrases.bullets(errors)}"
        if mistake.startswith("NameError"):  # then the failure is the cause, and no bystander
            mistake = errors[0].partition("\n")[0]
    stages = [stage for stage, _ in verdict.stages]
    return AnswerMark(
        verdict.status, _cut(message), _cut(mistake), verdict.points, stages, verdict.time, remark
    )


def _cut(text: str) -> str:
    """Shorten a text, and drop what no file can hold."""
    return text[:MOST_CHARACTERS].encode(errors="replace").decode()


def _picture(verdict: Verdict) -> str:
    """Draw what best explains a wrong answer, or return "" if nothing does."""
    run = verdict.run
    if run is None or not (run.record.stuck or run.time):
        return ""
    is_about_memory = verdict.mistake == budgets.MEMORY.mistake
    kind: Callable[[Any], View] = MemoryView if is_about_memory else TimelineView
    view = DiagnosisView(run) if run.record.stuck else kind(run)
    return base64.b64encode(view.figure()._repr_png_()).decode()
