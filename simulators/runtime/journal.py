"""Undoing what runs have done to files, so that the next run starts from the same ones.

Python's audit events tell of a change just before it is made. A journal is a folder, in which the
first change to each path leaves a copy of what was there. Ranks in other processes write to the
same folder. What compiled code writes by itself raises no event, and so is not undone.
"""

import hashlib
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

# For each event, which of its arguments name what it changes, each with the handle of its folder.
CHANGES = {
    "os.rename": [(0, 2), (1, 3)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.mkdir": [(0, 2)],
    "os.symlink": [(1, 2)],
    "os.link": [(1, 3)],
    "shutil.rmtree": [(0, 1)],
}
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
    """Put back all that a journal has kept, and empty it. Return whether there was anything."""
    entries = sorted(Path(journal).iterdir(), key=lambda entry: int((entry / "time").read_text()))
    for entry in reversed(entries):  # a folder may have been copied with a file that had changed
        path = Path(os.fsdecode((entry / "path").read_bytes()))
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif os.path.lexists(path) and not _is_overwritten_in_place(path, entry / "original"):
            path.unlink()
        if os.path.lexists(entry / "original"):
            path.parent.mkdir(parents=True, exist_ok=True)
            _copy(entry / "original", path)
        shutil.rmtree(entry)
    return bool(entries)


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
            is_read_only = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if not (is_read_only or (path := Path(os.fsdecode(arguments[0])).resolve()).is_dir()):
                yield path
            return
        for name, handle in CHANGES[event]:
            path = Path(os.path.abspath(os.fsdecode(arguments[name])))
            is_in_vain = event == "os.mkdir" and os.path.lexists(path)
            if arguments[handle] in (None, -1) and not is_in_vain:  # else it is a step of rmtree
                yield path.parent.resolve() / path.name


def _keep(journal: str, path: Path) -> None:
    entry = Path(journal, hashlib.sha256(os.fsencode(path)).hexdigest())
    if entry.exists():
        return
    draft = entry.with_name(f"{entry.name}.{os.getpid()}")
    draft.mkdir()
    try:
        (draft / "time").write_text(str(time.time_ns()))
        (draft / "path").write_bytes(os.fsencode(path))
        if os.path.lexists(path):
            _copy(path, draft / "original")
        with suppress(OSError):  # a rank in another process has been quicker
            draft.rename(entry)
    finally:  # half a copy must never be put back
        shutil.rmtree(draft, ignore_errors=True)


def _is_overwritten_in_place(path: Path, original: Path) -> bool:
    """A file that is copied over stays the same file to a program that has it open."""
    return all(each.is_file() and not each.is_symlink() for each in (path, original))


def _copy(source: Path, target: Path) -> None:
    if source.is_dir() and not source.is_symlink():
        shutil.copytree(source, target, symlinks=True)
    else:
        shutil.copy2(source, target, follow_symlinks=False)
