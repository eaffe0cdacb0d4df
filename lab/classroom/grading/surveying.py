"""The jobs that run the teacher's own notebook, to find its exercises and try its answers."""

from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from lab.classroom.code.slicing import Slicer
from lab.classroom.code.statements import Check, ParsedCode, names_in
from lab.classroom.code.workspace import Workspace
from lab.classroom.grading.jobs import GradingJob, NextStep, Result, Tell
from lab.classroom.grading.marks import AnswerMark, GradedExercise
from lab.classroom.lesson import checks_of
from lab.exercises import Exercise


@dataclass(frozen=True)
class Survey(GradingJob):
    """Finds out which names are exercises, and checks their solutions.

    A result is a `GradedExercise`, None for anything else, or the `AnswerMark` of what is wrong.
    """

    def run(self, tell: Tell) -> None:
        """Do the tasks, and tell of each step and result."""
        lesson = ParsedCode(self.lesson)
        for name in self.tasks:
            tell(NextStep(name))
            tell(Result(name, _surveyed(lesson, name)))


@dataclass(frozen=True)
class Rehearsal(GradingJob):
    """Tries the answers that a lesson has in it, on the visible checks.

    Each task is an index into `checks_of(lesson)`, and its result is an `AnswerMark`.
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
                exercise = workspace.evaluate(check.exercise, "")
                verdict = exercise.check(workspace.evaluate(check.answer, ""))
                tell(Result(task, AnswerMark(verdict.status, "")))
            except Exception as error:
                tell(Result(task, AnswerMark.failed(repr(error))))


def exercise_of(lesson: ParsedCode, check: Check) -> Any:
    """Run what the lesson needs to define the exercise of a check, or raise `LookupError`."""
    workspace = Workspace(lesson)
    workspace.run(Slicer(lesson).needed(names_in(check.exercise), check.at))
    try:
        return workspace.evaluate(check.exercise, "")
    except Exception as error:
        causes = [*workspace.errors.values(), *(cell.error for cell in lesson.broken)]
        raise LookupError("\n".join(causes) or f"{type(error).__name__}: {error}") from None


def _surveyed(lesson: ParsedCode, name: str) -> GradedExercise | AnswerMark | None:
    *earlier, last = (check for check in checks_of(lesson) if check.name == name)
    namesakes = []
    for check in earlier:
        with suppress(LookupError):
            namesakes.append(exercise_of(lesson, check))
    try:
        exercise = exercise_of(lesson, last)
    except LookupError as error:
        return AnswerMark.failed(str(error))
    if not isinstance(exercise, Exercise):
        return None
    for other in namesakes:
        if isinstance(other, Exercise) and other.title != exercise.title:
            return AnswerMark.failed(
                f"It is the name of both {other.title!r} and {exercise.title!r}. Give each its own."
            )
    began = monotonic()
    if exercise.solution is not None:
        verdict = exercise.check(exercise.solution, hidden=True)
        if not verdict:
            return AnswerMark.failed(f"Its own solution does not pass.\n{verdict!r}")
    module = exercise._checker.__module__
    return GradedExercise(name, exercise.title, exercise.points, module, monotonic() - began)
