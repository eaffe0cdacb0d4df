"""Writing a gradebook as a table, as pages, and for Gradescope."""

import csv
import io
import json
import re
from itertools import count
from typing import Any

import jinja2

from lab.classroom.grading.gradebook import Gradebook
from lab.classroom.grading.marks import Sheet
from lab.classroom.grading.store import MarkStore
from simulators import fileio, units

MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# What a spreadsheet would run as a formula, or turn into a date or a number that reads otherwise.
NOT_TAKEN_AS_TEXT = re.compile(
    rf"\s*([-+=@].*|0\d+|\d{{12,}}|[\d.,]+e[-+]?\d+|\d+[-/.,:][-/.,:\d]+|true|false"
    rf"|{MONTH}[- ]?\d+|\d+[- ]?{MONTH})",
    re.IGNORECASE | re.DOTALL,
)
NOT_IN_A_FILES_NAME = re.compile(r'[\x00-\x1f<>:"/\\|?*]')
HEADINGS = {
    "passed": "Passed",
    "wrong": "Not passed",
    "unanswered": "Unanswered",
    "unread": "Not read",
}


def write(book: Gradebook, store: MarkStore, has_hidden_checks: bool) -> None:
    """Write all the results into the gradebook's folder."""
    _write_table(book, store)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True,
        lstrip_blocks=True, undefined=jinja2.StrictUndefined,
    )  # fmt: skip
    templates.filters.update(points=_points, seconds=units.show_seconds, heading=HEADINGS.get)
    names = _names_of_files(book.sheets)
    fileio.make_folder(book.folder / "feedback")
    for sheet in book.sheets:
        name = names[sheet.student]
        page = templates.get_template("feedback.html").render(book=book, sheet=sheet)
        fileio.write(book.folder / "feedback" / f"{name}.html", page.encode())
        results = json.dumps(_for_gradescope(book, sheet, has_hidden_checks), indent=2)
        folder = book.folder if len(book.sheets) == 1 else book.folder / "gradescope" / name
        fileio.make_folder(folder)
        fileio.write(folder / "results.json", results.encode())
    page = templates.get_template("summary.html").render(book=book, pages=names)
    fileio.write(book.folder / "summary.html", page.encode())


def _write_table(book: Gradebook, store: MarkStore) -> None:
    """Write grades.csv. If the teacher has changed the one from before, that is kept beside it."""
    rows, text = book.rows(), io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([[*rows[0]], *([*map(_cell, row.values())] for row in rows)])
    table, as_written = book.folder / "grades.csv", store.folder / "grades.csv"
    data = text.getvalue().encode("utf-8-sig")  # without the mark, Excel does not assume UTF-8
    ours = data, fileio.read(as_written) if as_written.exists() else b""
    if table.is_file() and (before := fileio.read(table)) not in ours:
        spares = (table.with_name(f"grades-edited-{number}.csv") for number in count(1))
        fileio.write(spare := next(each for each in spares if not each.exists()), before)
        book.warnings.append(f"grades.csv had been edited. That version is now {spare.name}.")
    fileio.write(table, data)
    fileio.write(as_written, data)


def _cell(value: str | float) -> str | float:
    if isinstance(value, str):
        value = re.sub(r"[\x00-\x1f]", " ", value)
        return f"'{value}" if NOT_TAKEN_AS_TEXT.fullmatch(value) else value
    return _points(value)


def _points(value: float) -> float:
    return int(value) if value == int(value) else value


def _names_of_files(sheets: list[Sheet]) -> dict[str, str]:
    """Give each student a name that any system allows, and that differs in more than its case."""
    names, taken = {}, set[str]()
    for sheet in sheets:
        plain = NOT_IN_A_FILES_NAME.sub("_", sheet.student).encode()[:200].decode(errors="ignore")
        plain = plain.strip(". ") or "_"
        spellings = (f"{plain}-{number}" if number > 1 else plain for number in count(1))
        name = names[sheet.student] = next(x for x in spellings if x.casefold() not in taken)
        taken.add(name.casefold())
    return names


def _for_gradescope(book: Gradebook, sheet: Sheet, has_hidden_checks: bool) -> dict[str, Any]:
    marks = [(question, sheet.marks[question.name]) for question in book.questions]
    tests = [
        {
            "name": question.title,
            "score": _points(mark.points),
            "max_score": _points(question.points),
            "status": "passed" if mark.status == "passed" else "failed",
            "output": mark.message,
            "output_format": "text",
        }
        for question, mark in marks
    ]
    leaderboard = [
        {"name": f"{question.title} (ms)", "value": round(mark.time * 1e3, 6), "order": "asc"}
        for question, mark in marks
        if mark.status == "passed" and mark.time
    ]
    return {
        "score": _points(sheet.points),
        "output": sheet.note,
        "output_format": "text",
        # A verdict tells what a hidden check expects, and students may hand in again.
        "visibility": "after_published" if has_hidden_checks else "visible",
        "tests": tests,
        "leaderboard": leaderboard,
    }
