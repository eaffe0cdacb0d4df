"""Undoing what runs have done to files, so that the next run starts from the same ones.

Python's audit events tell of a change just before it is made. A journal is a folder, in which the
first change to each path leaves a copy of what was there. Ranks in other processes write to the
same folder. What compiled code, a thread or a subprocess writes is not seen, and so is not undone.
"""

import filecmp
import gc
import hashlib
import io
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from simulators.errors import FileError

# For each event, which of its arguments name what it changes, each with the handle of its folder.
CHANGES = {
    "os.rename": [(0, 2), (1, 3)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.mkdir": [(0, 2)],
    "os.symlink": [(1, 2)],
    "os.link": [(0, 2), (1, 3)],  # the old name's file can then be written under the new one
    "shutil.rmtree": [(0, 1)],
}
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
CACHES = ("__pycache__", ".cache")  # what is in these need not be made again for each run

_in_use: ContextVar[str | None] = ContextVar("journal", default=None)


@contextmanager
def keeping(journal: str | None) -> Iterator[None]:
    """Enter in this journal, if there is one, the changes that the block makes."""
    if journal:
        _listen()
    token = _in_use.set(journal)
    try:
        yield
    finally:
        _in_use.reset(token)


def roll_back(journal: str) -> bool:
    """Put back all that a journal has kept, and only then remove it. Return whether it had any."""
    # A name with a suffix is a draft, whose process was killed before it could make its change.
    entries = [entry for entry in Path(journal).iterdir() if not entry.suffix]
    entries.sort(key=lambda entry: int((entry / "time").read_text()))
    try:
        # The latest comes first, as a folder may have been copied with a file that had changed.
        failures = [failure for entry in reversed(entries) if (failure := _put_back(entry))]
    except KeyboardInterrupt:  # it has to wait, and a second pass does no harm
        roll_back(journal)
        raise
    if failures:
        raise FileError(" ".join(failures))
    shutil.rmtree(journal, ignore_errors=True)
    return bool(entries)


# Keeping.


@cache
def _listen() -> None:
    """Python cannot take a hook away again, so there is one for all runs."""
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if (event in CHANGES or event in ("open", "os.truncate")) and (journal := _in_use.get()):
        for path in _changed_by(event, arguments):
            is_ordinary = path.is_file() or path.is_dir() or path.is_symlink() or not path.exists()
            if is_ordinary and not any(part in CACHES for part in path.parts):
                Context().run(_keep, journal, path)  # on no rank, so that no hook sees the copying


def _changed_by(event: str, arguments: tuple[Any, ...]) -> Iterator[Path]:
    with suppress(OSError, ValueError, TypeError):  # the call itself is about to say what is wrong
        if event not in CHANGES:  # these two follow a symbolic link
            is_read_only = event == "open" and not arguments[2] & WRITING
            if not (is_read_only or (path := Path(os.fsdecode(arguments[0])).resolve()).is_dir()):
                yield path
            return
        for name, handle in CHANGES[event]:
            folder = (
                "." if arguments[handle] in (None, -1) else f"/proc/self/fd/{arguments[handle]}"
            )
            path = Path(folder, os.fsdecode(arguments[name]))
            path = path.parent.resolve(strict=True) / path.name
            # Only two calls can take away a folder with something in it. The others fail, as
            # `os.removedirs` counts on, and the folder may be the user's whole home.
            takes_a_tree = name == 0 and event in ("os.rename", "shutil.rmtree")
            is_in_vain = event == "os.mkdir" and os.path.lexists(path)
            if not is_in_vain and (takes_a_tree or not (_is_folder(path) and os.listdir(path))):
                yield path


def _keep(journal: str, path: Path) -> None:
    entry, *of_its_folders = (
        Path(journal, hashlib.sha256(os.fsencode(each)).hexdigest())
        for each in (path, *path.parents)
    )
    if entry.exists() or any(each.exists() for each in of_its_folders):
        return
    draft = entry.with_suffix(f".{os.getpid()}")
    draft.mkdir()
    try:
        (draft / "time").write_text(str(time.time_ns()))
        (draft / "path").write_bytes(os.fsencode(path))
        if os.path.lexists(path):
            (draft / "inode").write_text(str(path.lstat().st_ino))
            _restore(path, draft / "original")
        with suppress(OSError):  # a rank in another process has been quicker
            draft.rename(entry)
    finally:  # half a copy must never be put back
        shutil.rmtree(draft, ignore_errors=True)


# Putting back.


def _put_back(entry: Path) -> str | None:
    """Undo the changes to one path, or return why that has failed."""
    path, original = Path(os.fsdecode((entry / "path").read_bytes())), entry / "original"
    try:
        # Another file under the old name may be a hard link to one that must not be touched.
        is_same_file = _is_file(original) and _is_file(path)
        if is_same_file := is_same_file and (entry / "inode").read_text() == str(
            path.stat().st_ino
        ):
            _flush_writes_to(path)
        _restore(original, path, in_place=is_same_file)
    except OSError as error:
        kept = f" What it held is kept in {original}." if os.path.lexists(original) else ""
        return f"A run has changed {path}, which cannot be put back: {error}.{kept}"
    return None


def _restore(source: Path, target: Path, in_place: bool = False) -> None:
    """Make `target` like `source`, which may be missing, and touch only what differs.

    A file that is written `in_place` stays the same file to a program that has it open.
    """
    if _is_folder(target) and not _is_folder(source):
        shutil.rmtree(target)
    elif _is_file(source) and _is_file(target) and _has_same_bytes(source, target):
        with suppress(OSError):  # it may be another user's
            shutil.copystat(source, target)
        return
    elif os.path.lexists(target) and not (in_place or _is_folder(target)):
        target.unlink()
    if _is_folder(source):
        target.mkdir(parents=True, exist_ok=True)
        for name in {*os.listdir(source), *os.listdir(target)}:
            _restore(source / name, target / name)
        shutil.copystat(source, target)
    elif os.path.lexists(source):
        shutil.copy2(source, target, follow_symlinks=False)


def _flush_writes_to(path: Path) -> None:
    """A rank may have left the file open, and its buffer would later land in what is put back."""
    handles, own = set(), path.stat()
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with suppress(OSError):
            if os.path.samestat(os.fstat(int(name)), own):
                handles.add(int(name))
    for each in gc.get_objects() if handles else ():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):  # it is closed, or is no file
                if each.fileno() in handles:
                    each.flush()


def _has_same_bytes(first: Path, second: Path) -> bool:
    filecmp.clear_cache()  # which goes by times that may be too coarse
    return filecmp.cmp(first, second, shallow=False)


def _is_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
