"""Noting which files the ranks read and write, so that `hazards.files` can look for races.

Python's audit events tell of every file that Python opens, for whichever library. Compiled code,
such as that of `safetensors`, raises none. For its writes, the log keeps the turns in which the
process wrote anything at all, to be compared with the time of a file that is read.
"""

import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from time import time_ns
from traceback import walk_stack
from typing import Any

from simulators import context
from simulators.hazards.files import FileAccess, FileAccesses, Turn
from simulators.hazards.ordering import Point
from simulators.runtime.source_lines import SourceLines

EVENTS = frozenset({"open", "os.rename", "os.remove", "os.truncate", "shutil.rmtree"})
PYTHONS_OWN = ("importlib.", "linecache")  # the modules that load code, and cache it in files
IO_COUNTERS = "/proc/self/io"  # only Linux has them

# Reading the counters takes microseconds. So once a run is under way, that is done only after a
# turn of so many nanoseconds, or after many shorter ones.
FIRST_TURNS, LONG_TURN, MOST_TURNS = 64, 300_000, 64


class FileLog:
    """The file accesses of one host's ranks."""

    def __init__(self, lines: SourceLines) -> None:
        _listen()
        self.resumed: tuple[int, float, int, bool] = 0, 0.0, 0, False  # the start of `Turn`
        self._accesses, self._lines = FileAccesses(), lines
        self._noted: set[tuple[str, Point, bool]] = set()
        self._began = self._turn_began = time_ns()
        self._uncounted: list[tuple[tuple[int, float, int, bool], int, int]] = []
        self._counters: int | None = None
        with suppress(OSError):
            self._counters = os.open(IO_COUNTERS, os.O_RDONLY)
            weakref.finalize(self, os.close, self._counters).atexit = False
        self._turns_taken, self._written = 0, self._bytes_written()

    def note(self, point: Point, path: str, is_write: bool) -> None:
        """Log that the running rank, which is at `point`, is about to read or change a file."""
        if (path, point, is_write) in self._noted:
            return
        self._noted.add((path, point, is_write))
        access = FileAccess(path, point, self._lines.to_blame(sys._getframe()))
        if is_write:
            self._accesses.writes.append(access)
            return
        with suppress(OSError):  # the reader will hear of that itself
            if (modified := os.stat(path).st_mtime_ns) >= self._began:
                self.end_turn()  # what it writes after this read cannot have made the file
                self._count()
                access = access._replace(written_within=(modified, self._turn_began))
        self._accesses.reads.append(access)

    def end_turn(self) -> None:
        """Log that the rank in `resumed` has parked or ended."""
        start, end = self._turn_began, time_ns()
        self._uncounted.append((self.resumed, start, end))
        self._turn_began, self._turns_taken = end, self._turns_taken + 1
        if (
            end - start > LONG_TURN
            or len(self._uncounted) >= MOST_TURNS
            or self._turns_taken <= FIRST_TURNS
        ):
            self._count()

    def finish(self) -> FileAccesses:
        """Return all that has been logged."""
        self._count()
        return self._accesses

    def _count(self) -> None:
        """Keep the turns since the last count, if anything was written in them."""
        before, self._written = self._written, self._bytes_written()
        if self._written != before:
            self._accesses.turns += [Turn(*at, start, end) for at, start, end in self._uncounted]
        self._uncounted.clear()

    def _bytes_written(self) -> int:
        if self._counters is None or sys.platform == "win32":
            return 0
        return int(os.pread(self._counters, 64, 0).split()[3])


@cache
def _listen() -> None:
    """Python cannot take a hook away again, so there is one for all runs."""
    vars(_on_audit_event)["__cantrace__"] = True  # a rank may park in it, and others be debugged
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in EVENTS or (rank := context.running.get()) is None or rank.halted:
        return
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in walk_stack(sys._getframe()))
    if any(module.startswith(PYTHONS_OWN) for module in modules):
        return
    for name, is_write in _touched(event, arguments):
        if not isinstance(name, int):  # a file that is already open
            with suppress(OSError, ValueError):  # the call itself is about to say what is wrong
                path = os.path.realpath(os.fsdecode(name))
                if not path.startswith(("/dev/", "/proc/")):
                    rank.note_file_access(path, is_write)


def _touched(event: str, arguments: tuple[Any, ...]) -> Iterator[tuple[Any, bool]]:
    """Yield the names in an audit event, each with whether the file changes."""
    if event == "open":
        name, _, flags = arguments
        if flags & os.O_RDWR and os.path.isdir(name):  # `TemporaryFile` names only its folder
            return
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            yield name, False
        if flags & (os.O_WRONLY | os.O_RDWR):
            yield name, True
    elif event == "os.rename":
        yield from ((name, True) for name in arguments[:2])
    elif event == "os.remove" and os.path.islink(arguments[0]):  # which leaves its target alone
        return
    elif event != "os.remove" or arguments[1] in (None, -1):  # else it is a step of rmtree
        yield arguments[0], True
