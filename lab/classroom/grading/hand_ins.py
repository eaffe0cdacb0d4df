"""Finding the hand-ins in a folder or a zip, as learning platforms export them."""

import io
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from lab.classroom.code.cells import NOTEBOOK, Cell, cells_of
from lab.classroom.code.local_files import files_used
from lab.classroom.code.statements import ParsedCode
from lab.classroom.grading.exports import (
    UNREADABLE,
    Listing,
    files_in,
    is_code,
    open_zip,
    unwrapped,
    with_zips_opened,
)
from lab.classroom.lesson import is_at
from simulators.errors import FileError, InvalidFormat

# What the platforms add to an export. Any other file is taken to be a student's.
PAPERWORK = re.compile(r"\.(txt|md|csv|xlsx|xml|json|ya?ml)$|^index\.html$", re.IGNORECASE)

Found = dict[PurePosixPath, "HandIn"]


@dataclass(frozen=True)
class HandIn:
    """One student's code, or else in `refusal` why it cannot be read."""

    student: str
    cells: list[Cell] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)  # her own modules and data
    note: str = ""
    refusal: str = ""


def collect(
    source: Path,
    answers: re.Pattern[str],
    skipped: Collection[Path],
    is_one: bool,
    given: Collection[str] = (),
) -> tuple[list[HandIn], list[str]]:
    """Return the hand-ins by their students' names, and the names of the files that are in none.

    Args:
        answers: Matches code that has an answer to the lesson.
        skipped: The teacher's own files and folders.
        is_one: Whether all the files are one student's.
        given: The paths of the lesson's files, which students may send back.
    """
    listing = unwrapped(files_in(source, {path.resolve() for path in skipped}))
    listing = unwrapped(with_zips_opened(listing))
    folders: dict[str, Listing] = defaultdict(dict)
    for path, read in listing.items():
        if is_one or len(path.parts) > 1:
            folders["" if is_one else path.parts[0]][path] = read
    loose = [path for path in listing if len(path.parts) == 1 and not is_one]
    students = {_stem(path) for path in loose if is_code(path)} | folders.keys()
    found = {
        path: _read(path, {path: listing[path]})
        for path in loose
        if is_code(path) or not (PAPERWORK.search(path.name) or _stem(path) in students)
    }
    for files in folders.values():
        in_folder = _answers_in(files, answers)
        found |= in_folder if is_one else _named_after_folders(in_folder)
    if not found:
        raise FileError(f"There is no notebook or .py file in {source}.")
    counts = Counter(each.student for each in found.values())
    named = [
        each if counts[each.student] == 1 else replace(each, student=_text(path))
        for path, each in found.items()
    ]
    used = _files_of(found) | {path.parent / name for path in found for name in given}
    left_out = [_text(path) for path in listing if path not in found and path not in used]
    return sorted(named, key=lambda x: (x.student.casefold(), x.student)), left_out


def _answers_in(files: Listing, answers: re.Pattern[str]) -> Found:
    """Read the files of a folder that answer the lesson. It may be a student's or a group's."""
    read = {path: _read(path, files) for path in files if is_code(path)}
    found = {
        path: each
        for path, each in read.items()
        if each.refusal or any(answers.search(cell.source) for cell in each.cells)
    }
    notebooks = [path for path in found if NOTEBOOK.search(path.name)]
    in_each = Counter(path.parent for path in notebooks)
    imported, exported = _files_of(found), {path.with_suffix(".py") for path in notebooks}

    def goes_with_another(script: PurePosixPath) -> bool:
        is_beside_one = any(in_each[folder] == 1 for folder in script.parents)
        return is_beside_one or script in imported or script in exported

    if chosen := {x: found[x] for x in found if x in notebooks or not goes_with_another(x)}:
        return chosen
    # The student still gets a row, with the reason.
    first = min(found or files, key=lambda x: (not NOTEBOOK.search(x.name), not is_code(x)))
    return {first: _read(first, files)}


def _named_after_folders(found: Found) -> Found:
    in_each, named = Counter(path.parent for path in found), {}
    for path, each in found.items():
        folder, count = _text(path.parent), in_each[path.parent]
        if count == 1:
            named[path] = replace(each, student=folder)
        else:
            note = f"The folder has {count} hand-ins, and each has a row."
            named[path] = replace(each, student=f"{folder}/{each.student}", note=note)
    return named


def _files_of(found: Found) -> set[PurePosixPath]:
    return {path.parent / name for path, each in found.items() for name in each.files}


def _read(path: PurePosixPath, beside: Listing) -> HandIn:
    def lookup(wanted: str) -> dict[str, Callable[[], bytes]]:
        inside = (each for each in beside if each.is_relative_to(path.parent))
        names = {str(each.relative_to(path.parent)): beside[each] for each in inside}
        return {name: read for name, read in names.items() if is_at(name, wanted)}

    student, name = _stem(path), _text(path.name)
    try:
        if path.suffix.lower() == ".zip":
            open_zip(name, io.BytesIO(beside[path]()))  # which says what is wrong with it
        if not is_code(path):
            raise InvalidFormat(f"{name} is neither a notebook nor a .py file.")
        cells = cells_of(name, beside[path]())
        code = [each.node for each in ParsedCode(cells).statements] if len(beside) > 1 else []
        return HandIn(student, cells, files_used(code, lookup))
    except UNREADABLE as error:
        return HandIn(student, refusal=str(error))


def _stem(path: PurePosixPath) -> str:
    return _text(NOTEBOOK.sub("", path.name) if NOTEBOOK.search(path.name) else path.stem)


def _text(name: object) -> str:
    """Return a file's name as people type it. macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", os.fsencode(str(name)).decode(errors="replace"))
