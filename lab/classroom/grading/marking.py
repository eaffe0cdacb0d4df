"""Marking one hand-in: finding each answer in its code, and giving that to the teacher's checker.

All of this runs in the hand-in's own process. What the hand-in prints or stores is never read.
"""

import ast
import base64
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from time import monotonic
from types import FunctionType
from typing import Any, NamedTuple

from lab.classroom.code.cells import Cell
from lab.classroom.code.slicing import Slicer
from lab.classroom.code.statements import CHECK_IN_TEXT, BrokenCell, Check, ParsedCode, names_in
from lab.classroom.code.workspace import Workspace
from lab.classroom.grading.marks import AnswerMark, GradedExercise
from lab.classroom.lesson import checks_of
from lab.exercises import Exercise, Verdict, budgets, withhold_solutions
from lab.exercises.checking import WRITE_IT
from lab.widgets.base import View
from lab.widgets.views import DiagnosisView, MemoryView, TimelineView
from simulators import phrases

OWN_SOLUTION = "This is the lesson's own solution, and not an answer of yours."
NOT_WRITTEN = "The answer is not written."
OUT_OF_ORDER = "The cells are out of order, so later ones were run first."
MOST_CHARACTERS = 20_000  # of a message


class NextStep(NamedTuple):
    """What the process is about to do, in case it has to be stopped: a statement, or a check."""

    task: str
    statement: int | None = None
    place: str = ""


class Result(NamedTuple):
    """The outcome of a task. A later one for the same task replaces it."""

    task: str
    outcome: Any


Tell = Callable[[NextStep | Result], None]


@dataclass(frozen=True)
class GradingJob:
    """Work for one process: some tasks, each with a result.

    Attributes:
        lesson: The teacher's cells.
        files: What to put in the working folder.
        tasks: The extra seconds that each task may take, by its name.
        stopped: Why statements had to be stopped in an earlier process, by their indices.
    """

    lesson: list[Cell]
    files: dict[str, bytes]
    tasks: dict[str, float]
    stopped: dict[int, str] = field(default_factory=dict, kw_only=True)

    def run(self, tell: Tell) -> None:
        """Do the tasks, and tell of each step and result."""
        raise NotImplementedError


@dataclass(frozen=True)
class Survey(GradingJob):
    """Finds out which names are exercises, and checks their solutions.

    A result is a `GradedExercise`, None for anything else, or the `AnswerMark` of what is wrong.
    """

    def run(self, tell: Tell) -> None:
        """Do the tasks, and tell of each step and result."""
        for name in self.tasks:
            tell(NextStep(name))
            tell(Result(name, self._question(name)))

    def _question(self, name: str) -> GradedExercise | AnswerMark | None:
        try:
            exercise = _load(ParsedCode(self.lesson), [name])[name]
        except LookupError as error:
            return AnswerMark.failed(str(error))
        if not isinstance(exercise, Exercise):
            return None
        began = monotonic()
        if exercise.solution is not None and not (
            verdict := exercise.check(exercise.solution, hidden=True)
        ):
            return AnswerMark.failed(f"Its own solution does not pass.\n{verdict!r}")
        module = exercise._checker.__module__
        return GradedExercise(name, exercise.title, exercise.points, module, monotonic() - began)


@dataclass(frozen=True)
class Marking(GradingJob):
    """Marks a hand-in. Each task is an exercise's name, and its result is a `AnswerMark`."""

    cells: list[Cell]

    def run(self, tell: Tell) -> None:
        """Do the tasks, and tell of each step and result."""
        lesson = ParsedCode(self.lesson)
        marker = _Marker(lesson, ParsedCode(self.cells), [*self.tasks], self.stopped, tell)
        for name in self.tasks:
            tell(NextStep(name))
            mark, verdict = marker.mark(name)
            tell(Result(name, mark))
            if verdict is not None and verdict.status == "wrong":
                tell(NextStep(name))  # if drawing takes too long, the mark stands without it
                with suppress(Exception):
                    tell(Result(name, replace(mark, picture=_picture(verdict))))


@dataclass(frozen=True)
class Rehearsal(GradingJob):
    """Tries the answers that a lesson has in it, on the visible checks.

    Each task is an index into `checks_of(lesson)`, and its result is a `AnswerMark`.
    """

    def run(self, tell: Tell) -> None:
        """Do the tasks, and tell of each step and result."""
        lesson = ParsedCode(self.lesson)
        for task in self.tasks:
            tell(NextStep(task))
            check, workspace = checks_of(lesson)[int(task)], Workspace(lesson)
            names = names_in(check.exercise) | names_in(check.answer)
            workspace.run(Slicer(lesson).needed(names, check.at))
            try:
                exercise, answer = (workspace.evaluate(each, "") for each in check[:2])
                tell(Result(task, AnswerMark(exercise.check(answer).status, "")))
            except Exception as error:
                tell(Result(task, AnswerMark.failed(repr(error))))


def _load(lesson: ParsedCode, names: list[str]) -> dict[str, Any]:
    """Run what the lesson needs to define these exercises, or raise `LookupError`."""
    checks = {check.name: check for check in checks_of(lesson) if check.name in names}
    slicer, workspace = Slicer(lesson), Workspace(lesson)
    slices = (slicer.needed(names_in(check.exercise), check.at) for check in checks.values())
    workspace.run(sorted(set().union(*slices)))
    try:
        return {name: workspace.evaluate(check.exercise, "") for name, check in checks.items()}
    except Exception as error:
        causes = [*workspace.errors.values(), *(cell.error for cell in lesson.broken)]
        raise LookupError("\n".join(causes) or f"{type(error).__name__}: {error}") from None


class _Marker:
    """Finds a hand-in's answer to each exercise, and marks it."""

    def __init__(
        self,
        lesson: ParsedCode,
        own: ParsedCode,
        names: list[str],
        stopped: dict[int, str],
        tell: Tell,
    ) -> None:
        self._lesson, self._own, self._stopped, self._tell = lesson, own, stopped, tell
        self._slicer = Slicer(own)
        self._exercises: dict[str, Exercise] = _load(lesson, names)
        self._solutions = {name: each.solution for name, each in self._exercises.items()}
        withhold_solutions()

    def mark(self, name: str) -> tuple[AnswerMark, Verdict | None]:
        """Mark the first of the candidates that is more than a stub."""
        unanswered = None
        for candidate in self._candidates(name):
            if isinstance(candidate, BrokenCell):
                return AnswerMark.failed(candidate.error), None
            mark, verdict = self._try(name, candidate)
            if mark.status != "unanswered":
                return mark, verdict
            unanswered = unanswered or mark
        return unanswered or self._missing(name), None

    def _candidates(self, name: str) -> Iterator[Check | BrokenCell]:
        """Yield the hand-in's checks from last to first, and then the answer's usual name."""
        own, end = self._own, len(self._own.statements)
        checks = [check for check in own.checks if check.name == name]
        broken = [cell for cell in own.broken if name in CHECK_IN_TEXT.findall(cell.source)]
        found: list[Check | BrokenCell] = [*reversed(checks), *reversed(broken)]
        yield from sorted(found, key=lambda each: -each.at)
        usual = [*checks, *(check for check in checks_of(self._lesson) if check.name == name)]
        taken = {x for check in own.checks if check.name != name for x in names_in(check.answer)}
        for check in usual:
            names = names_in(check.answer)
            after = check.at if any(check is each for each in checks) else 0
            is_name = all(part.isidentifier() for part in ast.unparse(check.answer).split("."))
            if is_name and not names & taken:
                if any(names & statement.binds for statement in own.statements[after:]):
                    yield check._replace(at=end)
                yield from (cell for cell in own.broken if _defines(cell, names))

    def _try(self, name: str, check: Check) -> tuple[AnswerMark, Verdict | None]:
        statements, workspace = self._own.statements, Workspace(self._own)
        holder = statements[check.at] if check.at < len(statements) else None
        # A check in a loop may be of the loop's variable.
        end = check.at + bool(holder and isinstance(holder.node, ast.For | ast.With | ast.Try))
        needed = self._slicer.needed(names_in(check.answer), end)
        workspace.run(
            needed, self._stopped, lambda at: self._tell(NextStep(name, at, statements[at].place))
        )
        self._tell(NextStep(name))
        used = names_in(check.answer).union(*(statements[at].reads for at in needed))
        errors = [*workspace.errors.values()]
        errors += [cell.error for cell in self._own.broken if _defines(cell, used)]
        try:
            answer = workspace.evaluate(check.answer, holder.cell if holder else "the answer")
        except BaseException as error:
            return AnswerMark.failed(
                _cut("\n".join(errors) or f"{type(error).__name__}: {error}")
            ), None
        if answer is self._solutions[name] and isinstance(answer, FunctionType | type):
            return AnswerMark.failed(OWN_SOLUTION), None
        verdict = self._exercises[name].check(answer, hidden=True)
        is_reordered = any(at >= end and statements[at].binds & used for at in needed)
        return _mark_of(verdict, errors, OUT_OF_ORDER if is_reordered else ""), verdict

    def _missing(self, name: str) -> AnswerMark:
        usual = next(check for check in checks_of(self._lesson) if check.name == name)
        answer = (
            f", and nothing is named {usual.answer.id}"
            if isinstance(usual.answer, ast.Name)
            else ""
        )
        reason = f"The answer is missing: there is no call of {name}.check{answer}."
        return AnswerMark("unanswered", reason, reason)


def _defines(cell: BrokenCell, names: set[str]) -> bool:
    found = re.findall(r"(?m)^(?:def|class)\s+(\w+)|^(\w+)\s*=", cell.source)
    return not names.isdisjoint("".join(groups) for groups in found)


def _mark_of(verdict: Verdict, errors: list[str], remark: str) -> AnswerMark:
    message, mistake = verdict.message, verdict.mistake
    if verdict.status == "unanswered":
        message = mistake = message.replace(WRITE_IT, NOT_WRITTEN)
    if errors and not verdict:
        message += f"\nCode that the answer may need has failed:{phrases.bullets(errors)}"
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
