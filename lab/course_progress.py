"""The table of passed exercises that the index shows."""

import html
import os
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from lab import course
from lab.course import PASSED, STATUSES, WRONG, SavedLesson
from simulators import fileio, phrases

MOST_SUGGESTIONS = 3
# JupyterLab drops style sheets and CSS variables from a notebook that it does not trust. So the
# text keeps the theme's colour, and the marks have colours that show on both white and black.
COLOURS = {PASSED: "#2a9147", WRONG: "#cc6600"}
LEFT = 'style="text-align: left"'
UNBROKEN = 'style="display: inline-block; margin-right: 16px"'  # lines break between exercises


class CourseProgress:
    """Which exercises you have passed, and which lessons you can take next.

    It reads the verdicts in the outputs of saved notebooks, so save a lesson for it to count. An
    exercise has the best verdict that any cell of any copy of its lesson shows. It is unanswered
    if there is none, as after the outputs were cleared. Nothing is run, and nothing is written.

    Args:
        folder: Where the notebooks are. Folders inside it are not searched.

    Raises:
        FileError: The folder cannot be read. A notebook that cannot be read only gets a note.

    Example:
        >>> import nbformat
        >>> verdict = nbformat.v4.new_output("stream", text="✓ Passed: The largest")
        >>> cell = nbformat.v4.new_code_cell("print(largest.check(mine))", outputs=[verdict])
        >>> nbformat.write(nbformat.v4.new_notebook(cells=[cell]), "homework.ipynb")
        >>> lab.CourseProgress()
        You have passed 1 of 1 exercise, and finished 1 of 1 lesson.
        <BLANKLINE>
        homework: ✓ The largest
        ...
    """

    def __init__(self, folder: fileio.PathLike = ".") -> None:
        self._folder = fileio.locate(folder).absolute()
        self._lessons, self._problems = course.read_lessons(self._folder)
        self._suggestions = course.suggestions(self._lessons)[:MOST_SUGGESTIONS]

    def __repr__(self) -> str:
        rows = [
            f"{lesson.heading}{_copy(lesson)}: "
            + "  ".join(f"{status[0]} {title}" for title, status in lesson.statuses.items())
            for lesson in self._lessons
        ]
        parts = [[self._total(), *self._advice(lambda lesson: lesson.heading)], rows, self._notes()]
        return "\n\n".join("\n".join(map(_printable, lines)) for lines in parts if lines)

    def _repr_html_(self) -> str:
        summary = "<br>".join([f"<b>{_escape(self._total())}</b>", *self._advice(_link)])
        rows = "\n".join(map(_row, self._lessons))
        head = "".join(f"<th {LEFT}>{name}</th>" for name in ("Lesson", "Passed", "Exercises"))
        table = f"<table><thead><tr>{head}</tr></thead><tbody>\n{rows}\n</tbody></table>"
        notes = "<br>".join(map(_escape, self._notes()))
        body = f"<p>{summary}</p>\n{table if rows else ''}\n<p>{notes}</p>"
        # The class keeps MathJax from taking the text between two dollar signs for a formula.
        return f'<div class="mathjax_ignore">{body}</div>'

    def _total(self) -> str:
        if not self._lessons:
            return f"No notebook in {self._folder} has exercises."
        passed = sum(lesson.passed for lesson in self._lessons)
        exercises = sum(len(lesson.statuses) for lesson in self._lessons)
        finished = sum(lesson.is_done for lesson in self._lessons)
        return (
            f"You have passed {passed} of {phrases.counted(exercises, 'exercise')}, "
            f"and finished {finished} of {phrases.counted(len(self._lessons), 'lesson')}."
        )

    def _advice(self, name: Callable[[SavedLesson], str]) -> list[str]:
        begun = [name(lesson) for lesson in self._suggestions if lesson.passed]
        ready = [name(lesson) for lesson in self._suggestions if not lesson.passed]
        advice = {"Go on with": begun, "You are ready for": ready}
        return [f"{words}: {' · '.join(names)}" for words, names in advice.items() if names]

    def _notes(self) -> list[str]:
        key = ", ".join(status.lower() for status in reversed(STATUSES))
        reminder = f"{key}. Only verdicts in saved notebooks count."
        return [reminder, *self._problems] if self._lessons else self._problems


def _row(lesson: SavedLesson) -> str:
    exercises = " ".join(_exercise(*entry) for entry in lesson.statuses.items())
    count = f"{lesson.passed}&nbsp;of&nbsp;{len(lesson.statuses)}"
    cells = [
        _link(lesson) + _escape(_copy(lesson)),
        f"<b>{count}</b>" if lesson.is_done else count,
        exercises,
    ]
    return f"<tr>{''.join(f'<td {LEFT}>{cell}</td>' for cell in cells)}</tr>"


def _exercise(title: str, status: str) -> str:
    mark, words = status.split(" ", 1)
    colour = f' style="color: {COLOURS[status]}"' if status in COLOURS else ""
    return f'<span title="{words}" {UNBROKEN}><b{colour}>{mark}</b> {_escape(title)}</span>'


def _link(lesson: SavedLesson) -> str:
    """Link to a lesson. JupyterLab starts from the notebook's folder, as its kernel does."""
    try:
        target = Path(os.path.relpath(lesson.path)).as_posix()
    except ValueError:  # on Windows, no relative path leads to another drive
        return _escape(lesson.heading)
    return f'<a href="{quote(os.fsencode(target))}">{_escape(lesson.heading)}</a>'


def _copy(lesson: SavedLesson) -> str:
    return "" if lesson.path.name == lesson.name else f" (in {lesson.path.name})"


def _escape(text: str) -> str:
    return html.escape(_printable(text))


def _printable(text: str) -> str:
    """Replace what a terminal would obey, or UTF-8 cannot hold."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)
