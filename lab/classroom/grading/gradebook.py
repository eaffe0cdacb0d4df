"""The marks of a whole class, and what a teacher wants to know of them."""

import re
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lab.classroom.grading.marks import AnswerMark, GradedExercise, Sheet
from lab.plots.style import shortened
from simulators import phrases, units

PLACE = re.compile(r" at (?:cell \d+|(?:(?! at ).)+?\.py):\d+")
FIGURE = re.compile(r"(?<![\w.])-?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?|0x[0-9a-f]+")
MOST_MISTAKES, MOST_RANKED = 3, 3  # that are printed. The page has them all.


class Mistake(NamedTuple):
    """One thing that some students got wrong, in the words of the first one's verdict."""

    text: str
    students: list[str]


class Placing(NamedTuple):
    """The students whose answers took the same simulated time."""

    place: int
    time: float
    students: list[str]


@dataclass(repr=False)
class Gradebook:
    """What `grade` returns. It prints as a summary.

    Attributes:
        left_out: The files that were not taken for a hand-in.
        known: How many hand-ins had been graded before.
    """

    lesson: str
    questions: list[GradedExercise]
    sheets: list[Sheet]
    folder: Path
    left_out: list[str]
    known: int
    warnings: list[str] = field(default_factory=list)

    @property
    def table(self) -> Any:
        """The rows of `grades.csv`, as a `pandas.DataFrame`."""
        import pandas

        return pandas.DataFrame(self.rows())

    @property
    def out_of(self) -> float:
        """The points of all the exercises."""
        return round(sum(question.points for question in self.questions), 9)

    @property
    def headline(self) -> str:
        """One sentence on the whole class."""
        median = statistics.median(sheet.points for sheet in self.sheets)
        return (
            f"{phrases.counted(len(self.sheets), 'hand-in')} to {self.lesson}, with a median of "
            f"{median:g} of {self.out_of:g} points."
        )

    def rows(self) -> list[dict[str, Any]]:
        """Return a row for each student, whose note says why any points are lost."""
        return [
            {"student": sheet.student, "points": sheet.points}
            | {name: mark.points for name, mark in sheet.marks.items()}
            | {"note": _note(sheet)}
            for sheet in self.sheets
        ]

    def tally(self, name: str) -> str:
        """Count an exercise's outcomes, as in "7 passed, 2 wrong"."""
        statuses = [sheet.marks[name].status for sheet in self.sheets]
        kinds = "passed", "wrong", "unanswered", "unread"
        return ", ".join(f"{statuses.count(kind)} {kind}" for kind in kinds if kind in statuses)

    def mistakes(self, name: str) -> list[Mistake]:
        """Return an exercise's mistakes, the commonest first. Figures and lines tell none apart."""
        found: dict[str, Mistake] = {}
        for student, mark in self._marks(name, "wrong"):
            text = PLACE.sub("", mark.mistake).rstrip(":")
            found.setdefault(FIGURE.sub("", text), Mistake(text, [])).students.append(student)
        return sorted(found.values(), key=lambda mistake: -len(mistake.students))

    def ranking(self, name: str) -> list[Placing]:
        """Return those who passed an exercise, by the simulated time of their answers."""
        by_time = defaultdict(list)
        for student, mark in self._marks(name, "passed"):
            if mark.time:  # sums in another order differ in their last bits
                by_time[float(f"{mark.time:.9g}")].append(student)
        placings: list[Placing] = []
        for time in sorted(by_time):
            ahead = sum(len(each.students) for each in placings)
            placings.append(Placing(ahead + 1, time, by_time[time]))
        return placings

    def unread(self) -> list[Sheet]:
        """Return the sheets of the hand-ins that could not be read."""
        return [x for x in self.sheets if any(m.status == "unread" for m in x.marks.values())]

    def _marks(self, name: str, status: str) -> list[tuple[str, AnswerMark]]:
        marks = ((sheet.student, sheet.marks[name]) for sheet in self.sheets)
        return [(student, mark) for student, mark in marks if mark.status == status]

    def __repr__(self) -> str:
        lines = [self.headline + f" {self.known} had been graded before." * bool(self.known)]
        for question in self.questions:
            lines += ["", f"{question.title} ({question.name}): {self.tally(question.name)}"]
            for text, students in self.mistakes(question.name)[:MOST_MISTAKES]:
                lines.append(f"  {len(students):>3} × {shortened(text, 140)}")
            if ranking := self.ranking(question.name):
                best = [f"{units.show_seconds(x.time)} ({_some(x.students)})" for x in ranking]
                lines.append(f"  Fastest: {', '.join(best[:MOST_RANKED])}")
        lines.append("")
        if unread := self.unread():
            lines.append(f"Could not be read:{phrases.bullets([sheet.note for sheet in unread])}")
        if self.left_out:
            lines.append(f"Not taken for a hand-in:{phrases.bullets(self.left_out)}")
        lines += [f"Warning: {warning}" for warning in self.warnings]
        lines.append(f"Wrote grades.csv, summary.html and a page for each student to {self.folder}")
        return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", "\n".join(lines))  # not for a terminal


def _note(sheet: Sheet) -> str:
    remarks = dict.fromkeys([sheet.note, *(mark.remark for mark in sheet.marks.values())])
    reasons = [
        f"{name}: {_as_sentence(shortened(mark.mistake, 200))}"
        for name, mark in sheet.marks.items()
        if mark.mistake
    ]
    return " ".join(filter(None, [*remarks, *reasons]))


def _as_sentence(text: str) -> str:
    return text if text.endswith(("?", "!")) else f"{text.rstrip('.: ')}."


def _some(students: list[str]) -> str:
    return students[0] + f" and {len(students) - 1} more" * (len(students) > 1)
