"""Naming the line of the user's code that a rank is at: "train.py:12", or "In[3]:5" in a cell."""

import linecache
import os
import sys
from functools import cache
from traceback import walk_stack, walk_tb
from types import FrameType, TracebackType

from simulators.code_origin import is_simulators_file, is_users_file

Cells = dict[str, tuple[str, list[str]]]
"""For the file of each cell of a notebook, what to call it, and its lines."""


class SourceLines:
    """The names of the lines that ranks call from, with the text of each in `sources`.

    With `skips_libraries`, a call that PyTorch makes on the user's behalf gets the user's line.
    """

    def __init__(
        self, sources: dict[str, str], cells: Cells | None = None, skips_libraries: bool = False
    ) -> None:
        self._sources, self._cells, self._skips_libraries = sources, cells or {}, skips_libraries
        self._is_ours = cache(is_simulators_file)  # it is asked for each frame of each call
        self._names: dict[tuple[str, int], str] = {}

    def of_frame(self, frame: FrameType, default: str | None = None) -> str:
        """Return the innermost line, from this frame outwards, that is not the simulator's."""
        if self._skips_libraries:
            return self._users_line(frame)
        is_ours = self._is_ours
        while is_ours(filename := frame.f_code.co_filename) and (outer := frame.f_back):
            frame = outer
        if default and is_ours(filename):
            return default
        return self._names.get((filename, frame.f_lineno)) or self.name(filename, frame.f_lineno)

    def to_blame(self, stack: FrameType | TracebackType | None) -> str:
        """Return the user's line at which a rank failed, even if it was deep inside a library."""
        steps = walk_stack(stack) if isinstance(stack, FrameType) else [*walk_tb(stack)][::-1]
        places = [(frame.f_code.co_filename, line) for frame, line in steps if not _is_ours(frame)]
        places = [place for place in places if is_users_file(place[0])] or places
        return self.name(*places[0]) if places else "the edge of the program"

    def name(self, filename: str, number: int) -> str:
        """Return the name of a line, and keep its text."""
        if (filename, number) not in self._names:
            short, lines = self._cells.get(filename) or _file(filename)
            name = self._names[filename, number] = f"{short}:{number}"
            self._sources[name] = "".join(lines[number - 1 : number]).strip()
        return self._names[filename, number]

    def _users_line(self, innermost: FrameType) -> str:
        """A program that is itself installed, as with `-m`, has its line outside PyTorch named."""
        frame: FrameType | None = innermost
        while frame and not is_users_file(frame.f_code.co_filename):
            frame = frame.f_back
        if frame is None or frame.f_back is None:  # the outermost is the one that starts a process
            outer = (each for each, _ in walk_stack(innermost) if not _is_ours(each))
            frame = next((each for each in outer if _package(each) != "torch"), innermost)
        return self.name(frame.f_code.co_filename, frame.f_lineno)


def notebook_cells() -> Cells:
    """Return the cells that this kernel has run, for a process that does not have them."""
    return {name: _file(name) for name in list(linecache.cache) if _cell_name(name)}


def traceback_to(frame: FrameType) -> TracebackType | None:
    """Return the traceback that an exception would have, if it were raised in `frame` now."""
    traceback = None
    for outer, line in walk_stack(frame):
        traceback = TracebackType(traceback, outer, outer.f_lasti, line)
    return traceback


def without_our_frames(
    traceback: TracebackType | None, keep_innermost: bool
) -> TracebackType | None:
    """Drop the frames that started the rank and, unless they may be at fault, those it called."""
    while traceback and _is_ours(traceback.tb_frame):
        traceback = traceback.tb_next
    last_of_user = entry = traceback
    while entry:
        if not _is_ours(entry.tb_frame):
            last_of_user = entry
        entry = entry.tb_next
    if last_of_user and not keep_innermost:
        last_of_user.tb_next = None
    return traceback


def _is_ours(frame: FrameType) -> bool:
    return is_simulators_file(frame.f_code.co_filename)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _file(filename: str) -> tuple[str, list[str]]:
    return _cell_name(filename) or os.path.basename(filename), linecache.getlines(filename)


def _cell_name(filename: str) -> str | None:
    """A cell's file has another name in every kernel, so it goes by its number."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell and shell.compile.format_code_name(filename)
    return str(cell[1]) if cell else None
