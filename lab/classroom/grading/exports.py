"""Listing the files of a folder or a zip, without the litter that systems leave there."""

import io
import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

from lab.classroom.code.cells import NOTEBOOK, SCRIPT
from lab.classroom.lesson import MOST_BYTES, read_whole, within_limit
from simulators import phrases
from simulators.errors import FileError, InvalidFormat

MOST_FILES = 50_000
LITTER = {"__MACOSX", "__pycache__", "site-packages", "Thumbs.db", "desktop.ini"}
UNREADABLE = FileError, InvalidFormat

Listing = dict[PurePosixPath, Callable[[], bytes]]
"""For each file's path, a way to read it."""


def files_in(source: Path, skipped: set[Path]) -> Listing:
    """List a folder, a zip or one file of code, without the `skipped` files and folders."""
    if source.is_dir():
        return _checked(source, _walk(source, skipped))
    if not source.is_file():
        raise FileError(f"There is no folder, zip or notebook {source}.")
    if is_code(name := PurePosixPath(source.name)):
        return {name: partial(read_whole, source)}
    return _checked(source, _members(open_zip(str(source), source)))


def with_zips_opened(listing: Listing) -> Listing:
    """Put the contents of each student's own zip in its place. A damaged one stays."""
    found = dict(listing)
    in_each = Counter(x.parent for x in listing if is_code(x) or x.suffix.lower() == ".zip")
    for path in (path for path in listing if path.suffix.lower() == ".zip"):
        with suppress(*UNREADABLE):
            archive = open_zip(path.name, io.BytesIO(listing[path]()))
            if inner := unwrapped(_checked(path, _members(archive))):
                # Two zips may have files of the same name, and neither must replace the other's.
                is_alone = path.parent.name and in_each[path.parent] == 1
                folder = path.parent if is_alone else path.with_suffix("")
                if any(folder / name in found for name in inner):
                    folder = path
                del found[path]
                found |= {folder / name: read for name, read in inner.items()}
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


def open_zip(name: str, file: Path | io.BytesIO) -> zipfile.ZipFile:
    """Open a zip, or raise `InvalidFormat`."""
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


def unwrapped(listing: Listing) -> Listing:
    """Leave out a folder that holds everything."""
    while len({path.parts[0] for path in listing}) == 1 and all(p.parent.name for p in listing):
        listing = {PurePosixPath(*path.parts[1:]): read for path, read in listing.items()}
    return listing


def _is_litter(name: str) -> bool:
    is_hidden = name.startswith(".") and not NOTEBOOK.search(name)  # she may have named it ".ipynb"
    return name in LITTER or is_hidden or name.startswith(("._", ".~", "~$"))


def is_code(path: PurePosixPath) -> bool:
    """Return whether a file is a notebook or a script."""
    return bool(NOTEBOOK.search(path.name) or SCRIPT.search(path.name))
