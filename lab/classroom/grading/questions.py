"""Finding out what a lesson asks, and making the job that marks a hand-in to it."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress

from lab.classroom.code.cells import SCRIPT, text_of_script
from lab.classroom.code.slicing import Slicer
from lab.classroom.code.statements import IMPORTS, names_in
from lab.classroom.grading import pool
from lab.classroom.grading.hand_ins import HandIn
from lab.classroom.grading.marking import Marking
from lab.classroom.grading.marks import AnswerMark, GradedExercise
from lab.classroom.grading.supervision import ProcessLimits
from lab.classroom.grading.surveying import Survey
from lab.classroom.lesson import Lesson, checks_of
from lab.classroom.markers import without_marked_regions
from simulators.errors import InvalidFormat

TEACHERS_LIMITS = ProcessLimits(seconds=600, memory=float("inf"))
SLACK = 5  # a check gets so many times as long as the solution's, beyond the time limit
RESERVED = "student", "points", "note"  # the other columns of the table
HOW_TO_SET = (
    "A cell must call each exercise's check by the exercise's name, as in "
    "exercises.keep_in_step.check(step), and not in a loop or a function."
)


def survey(lesson: Lesson, batch: str) -> list[GradedExercise]:
    """Return the lesson's exercises in order, or raise if it has none or a solution fails."""
    program = lesson.program
    names = dict.fromkeys((check.name for check in checks_of(program)), 0.0)
    found = pool.run(batch, Survey([*program.cells], lesson.files, names), TEACHERS_LIMITS)
    for name, outcome in found.items():
        if isinstance(outcome, AnswerMark):
            is_missing = "ModuleNotFoundError" in outcome.message
            hint = "\nA module of yours must be beside the notebook, or installed." * is_missing
            raise InvalidFormat(f"{lesson.name}: {name} does not work. {outcome.message}{hint}")
    questions = [found[name] for name in names if found[name]]
    if not questions:
        raise InvalidFormat(
            f"{lesson.name} sets no exercise. {HOW_TO_SET}"
            + "".join(f"\n{cell.error}" for cell in program.broken)
        )
    return questions


def checks_passed_over(lesson: Lesson) -> Iterator[str]:
    """Yield a warning for each check that sets no exercise, since one may have gone ungraded."""
    program = lesson.program
    names = {check.name for check in checks_of(program)}
    for statement in program.statements:
        for node in ast.walk(statement.node):
            match node:
                case ast.Call(ast.Attribute(owner, "check") as method, [_]):
                    if ast.unparse(owner).rpartition(".")[2] not in names:
                        place = f"{statement.cell}:{node.lineno}"
                        yield f"{ast.unparse(method)} at {place} sets no exercise. {HOW_TO_SET}"


class MarkingScheme:
    """What all hand-ins to a lesson are marked with."""

    def __init__(self, lesson: Lesson, questions: list[GradedExercise]) -> None:
        program = lesson.program
        self._cells = [*program.cells]
        self._tasks = {question.name: SLACK * question.seconds for question in questions}
        if taken := self._tasks.keys() & RESERVED:
            raise InvalidFormat(f"Rename the exercise {taken.pop()}: a column has that name.")
        checks = [check for check in checks_of(program) if check.name in self._tasks]
        slicer, statements = Slicer(program), program.statements
        of_checkers = {
            at for check in checks for at in slicer.needed(names_in(check.exercise), check.at)
        }
        self._teachers = lesson.files_for(statements[at].node for at in of_checkers)
        # A module that the answers come from is the student's to hand in.
        usual = {name for check in checks for name in names_in(check.answer)}
        imports = (x.node for x in statements if isinstance(x.node, IMPORTS) and x.binds & usual)
        theirs = lesson.files_for(imports)
        self._given = {
            name: _as_given(name, data)
            for name, data in lesson.files.items()
            if not (name in theirs and SCRIPT.search(name))
        }
        calls, names = ("|".join(map(re.escape, each)) for each in (self._tasks, usual or ["."]))
        self.answers = re.compile(rf"(?m)\b({calls})\s*\.check\b|^(def |class )?({names})\b")

    def job(self, hand_in: HandIn) -> Marking:
        """Return the job for a hand-in. Her own copy of a checker's module is not used."""
        files = self._given | hand_in.files | self._teachers
        return Marking(self._cells, files, self._tasks, hand_in.cells)


def _as_given(name: str, data: bytes) -> bytes:
    with suppress(InvalidFormat):
        if SCRIPT.search(name):
            return without_marked_regions(text_of_script(name, data), name).text.encode()
    return data
