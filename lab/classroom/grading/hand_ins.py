"""Finding the hand-ins in a folder or a zip, as learning platforms export them."""

import io
import os
import re
import unicodedata
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath

from lab.classroom.code.cells import NOTEBOOK, SCRIPT, Cell, cells_of
from lab.classroom.code.local_files import files_used
from lab.classroom.code.statements import ParsedCode
from lab.classroom.lesson import MOST_BYTES, is_at, read_whole, within_limit
from simulators import phrases
from simulators.errors import FileError, InvalidFormat

MOST_FILES = 50_000
LITTER = {"__MACOSX", "__pycache__", "site-packages", "Thumbs.db", "desktop.ini"}
# What the platforms add to an export. Any other file is taken to be a student's.
PAPERWORK = re.compile(r"\.(txt|md|csv|xlsx|xml|json|ya?ml)$|^index\.html$", re.IGNORECASE)
UNREADABLE = FileError, InvalidFormat

Listing = dict[PurePosixPath, Callable[[], bytes]]


@dataclass(frozen=True)
class HandIn:
    """One student's code, or else in `refusal` why it cannot be read."""

    student: str
    cells: list[Cell] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)  # her own modules and data
    note: str = ""
    refusal: str = ""


def collect(
    source: Path, answers: re.Pattern[str], skipped: Collection[Path], is_one: bool
) -> tuple[list[HandIn], list[str]]:
    """Return the hand-ins by their students' names, and the names of the files that are in none.

    Args:
        answers: Matches code that has an answer to the lesson.
        skipped: The teacher's own files and folders.
        is_one: Whether all the files are one student's.
    """
    listing = _unwrapped(_list(source, {path.resolve() for path in skipped}))
    listing = _unwrapped(_with_zips_opened(listing))
    folders: dict[str, Listing] = defaultdict(dict)
    for path, read in listing.items():
        if is_one or len(path.parts) > 1:
            folders["" if is_one else path.parts[0]][path] = read
    loose = [path for path in listing if len(path.parts) == 1 and not is_one]
    students = {_stem(path) for path in loose if _is_code(path)} | folders.keys()
    others = [
        path
        for path in loose
        if not _is_code(path) and (PAPERWORK.search(path.name) or _stem(path) in students)
    ]
    found = {path: _read(path, {path: listing[path]}) for path in loose if path not in others}
    for files in folders.values():
        found |= _in_folder(files, answers, is_one)
        others += [path for path in files if NOTEBOOK.search(path.name) and path not in found]
    if not found:
        raise FileError(f"There is no notebook or .py file in {source}.")
    counts = Counter(each.student for each in found.values())
    named = [
        x if counts[x.student] == 1 else replace(x, student=_text(p)) for p, x in found.items()
    ]
    return sorted(named, key=lambda x: (x.student.casefold(), x.student)), [*map(_text, others)]


def _in_folder(
    files: Listing, answers: re.Pattern[str], is_one: bool
) -> dict[PurePosixPath, HandIn]:
    """Read the notebooks of a folder that answer the lesson, or else its scripts that do."""
    for kind in (NOTEBOOK, SCRIPT):
        read = {path: _read(path, files) for path in files if kind.search(path.name)}
        found = {
            path: each
            for path, each in read.items()
            if each.refusal or any(answers.search(cell.source) for cell in each.cells)
        }
        if found:
            break
    else:  # the student still gets a row, with the reason
        first = min(files, key=lambda path: (not NOTEBOOK.search(path.name), not _is_code(path)))
        found = {first: _read(first, files)}
    if is_one:
        path, each = min(found.items(), key=lambda item: (bool(item[1].refusal), len(str(item[0]))))
        return {path: replace(each, note=f"Graded {_text(path)}." * (len(found) > 1))}
    in_each = Counter(path.parent for path in found)
    for path, each in found.items():
        folder, count = _text(path.parent), in_each[path.parent]
        note = f"The folder has {count} hand-ins, and each has a row." * (count > 1)
        student = folder if count == 1 else f"{folder}/{each.student}"
        found[path] = replace(each, student=student, note=note)
    return found


def _read(path: PurePosixPath, beside: Listing) -> HandIn:
    def lookup(wanted: str) -> dict[str, Callable[[], bytes]]:
        inside = (each for each in beside if each.is_relative_to(path.parent))
        names = {str(each.relative_to(path.parent)): beside[each] for each in inside}
        return {name: read for name, read in names.items() if is_at(name, wanted)}

    student, name = _stem(path), _text(path.name)
    try:
        if path.suffix.lower() == ".zip":
            _open_zip(name, io.BytesIO(beside[path]()))  # which says what is wrong with it
        if not _is_code(path):
            raise InvalidFormat(f"{name} is neither a notebook nor a .py file.")
        cells = cells_of(name, beside[path]())
        code = [each.node for each in ParsedCode(cells).statements] if len(beside) > 1 else []
        return HandIn(student, cells, files_used(code, lookup))
    except UNREADABLE as error:
        return HandIn(student, refusal=str(error))


# Listing files.


def _list(source: Path, skipped: set[Path]) -> Listing:
    if source.is_dir():
        return _checked(source, _walk(source, skipped))
    if not source.is_file():
        raise FileError(f"There is no folder, zip or notebook {source}.")
    if _is_code(name := PurePosixPath(source.name)):
        return {name: partial(read_whole, source)}
    return _checked(source, _members(_open_zip(str(source), source)))


def _with_zips_opened(listing: Listing) -> Listing:
    """Put the contents of each student's own zip in its place. A damaged one stays."""
    found = dict(listing)
    for path in (path for path in listing if path.suffix.lower() == ".zip"):
        with suppress(*UNREADABLE):
            archive = _open_zip(path.name, io.BytesIO(listing[path]()))
            if inner := _unwrapped(_checked(path, _members(archive))):
                folder = path.parent if path.parent.name else path.with_suffix("")
                del found[path]
                found = {folder / name: read for name, read in inner.items()} | found
    return found


def _checked(source: object, files: Iterator[tuple[PurePosixPath, Callable[[], bytes]]]) -> Listing:
    found: Listing = {}
    for path, read in files:
        if not any(map(_is_litter, path.parts)):
            found[path] = read
        if len(found) > MOST_FILES:
            limit = phrases.counted(MOST_FILES, "file")
            raise FileError(f"{source} has more than {limit}. Name the folder of the hand-ins.")
    return dict(sorted(found.items()))


def _walk(top: Path, skipped: set[Path]) -> Iterator[tuple[PurePosixPath, Callable[[], bytes]]]:
    for folder, folders, names in os.walk(top):
        folders[:] = [
            name
            for name in folders
            if not _is_litter(name) and Path(folder, name).resolve() not in skipped
        ]
        for file in (Path(folder, name) for name in names):
            if (file.is_file() or not file.exists()) and file.resolve() not in skipped:
                yield PurePosixPath(file.relative_to(top).as_posix()), partial(read_whole, file)


def _open_zip(name: str, file: Path | io.BytesIO) -> zipfile.ZipFile:
    try:
        try:  # macOS writes names in UTF-8, and does not say so
            return zipfile.ZipFile(file, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            return zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError, OSError) as error:
        raise InvalidFormat(f"{name} is damaged, or is no zip: {error}.") from None


def _members(archive: zipfile.ZipFile) -> Iterator[tuple[PurePosixPath, Callable[[], bytes]]]:
    def read(member: zipfile.ZipInfo) -> bytes:
        try:
            with archive.open(member) as file:
                return within_limit(member.filename, file.read(MOST_BYTES + 1))
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            cause = "it has a password" if member.flag_bits & 1 else error
            raise InvalidFormat(f"{member.filename} cannot be unpacked: {cause}.") from None

    for member in archive.infolist():
        parts = [part for part in re.split(r"[/\\]", member.filename) if part.strip(".")]
        if parts and not member.filename.endswith(("/", "\\")):
            yield PurePosixPath(*parts), partial(read, member)


def _unwrapped(listing: Listing) -> Listing:
    """Leave out a folder that holds everything."""
    while len({path.parts[0] for path in listing}) == 1 and all(p.parent.name for p in listing):
        listing = {PurePosixPath(*path.parts[1:]): read for path, read in listing.items()}
    return listing


def _is_litter(name: str) -> bool:
    return name in LITTER or name.startswith((".", "~$"))


def _is_code(path: PurePosixPath) -> bool:
    return bool(NOTEBOOK.search(path.name) or SCRIPT.search(path.name))


def _stem(path: PurePosixPath) -> str:
    return _text(NOTEBOOK.sub("", path.name) if NOTEBOOK.search(path.name) else path.stem)


def _text(name: object) -> str:
    """Return a file's name as people type it. macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", os.fsencode(str(name)).decode(errors="replace"))
