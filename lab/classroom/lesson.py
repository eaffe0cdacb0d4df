"""The teacher's notebook, with the files beside it that it needs."""

import ast
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from lab.classroom.code.cells import NOTEBOOK, cells_of_notebook, read_notebook
from lab.classroom.code.local_files import Lookup, files_used, is_inside
from lab.classroom.code.statements import DEFINITIONS, Check, ParsedCode
from lab.course import SOURCE
from simulators import fileio, units
from simulators.errors import FileError, InvalidFormat

MOST_BYTES = 100_000_000  # of one file
COPY_MARK = "collective_lab_students_copy"  # a key of the notebook's metadata
LINK = re.compile(r"\]\(([^()\s]+)|src=\"([^\"]+)\"")


@dataclass(frozen=True)
class Lesson:
    """A lesson in memory, so that the jobs that are made from it need none of its files.

    Attributes:
        name: The name of the notebook's file.
        notebook: The notebook, without its outputs.
        files: The modules and data that it uses, by their paths from its folder.
    """

    name: str
    notebook: Any
    files: dict[str, bytes]

    @classmethod
    def read(cls, path: Path) -> "Lesson":
        """Read a notebook and its files, or raise `FileError` or `InvalidFormat`."""
        if not NOTEBOOK.search(path.name):
            raise InvalidFormat(f"The lesson must be a notebook that ends in .ipynb, not {path}.")
        notebook = read_notebook(str(path), read_whole(path))
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs, cell.execution_count = [], None
        return cls(path.name, notebook, {}).with_files(partial(_files_at, path.parent))

    def with_files(self, lookup: Lookup) -> "Lesson":
        """Return the lesson with the files that its code and its links lead to."""
        links = [ast.Constant("".join(link)) for link in LINK.findall(self.prose)]
        code = [statement.node for statement in self.program.statements]
        return Lesson(self.name, self.notebook, files_used([*code, *links], lookup))

    def files_for(self, code: Iterable[ast.AST]) -> dict[str, bytes]:
        """Return those of its files that some of its code needs."""
        return files_used(code, partial(files_among, self.files))

    @property
    def prose(self) -> str:
        """The text of all cells that are not code."""
        return "\n".join(cell.source for cell in self.notebook.cells if cell.cell_type != "code")

    @property
    def has_hidden_checks(self) -> bool:
        """Whether its code, or that of its modules, asks for `attempt.hidden`."""
        modules = [
            data.decode(errors="replace")
            for name, data in self.files.items()
            if name.endswith(".py")
        ]
        texts = [*modules, *(cell.source for cell in self.program.cells)]
        return any(re.search(r"(?<!self)\.hidden\b|BEGIN HIDDEN", text) for text in texts)

    @cached_property
    def program(self) -> ParsedCode:
        """Its code, parsed."""
        return ParsedCode(cells_of_notebook(self.notebook))


def locate_lesson(name: fileio.PathLike) -> Path:
    """Return a lesson's path. A bare name that is not in this folder may be one of the lab's."""
    path = fileio.locate(name)
    is_ours = not path.exists() and len(path.parts) == 1 and (SOURCE / path).is_file()
    return SOURCE / path if is_ours else path


def checks_of(lesson: ParsedCode) -> list[Check]:
    """Return the checks that can set an exercise. One in a loop or a function may be of any."""
    return [
        check
        for check in lesson.checks
        if not isinstance(lesson.statements[check.at].node, (*DEFINITIONS, ast.For, ast.While))
    ]


def files_among(files: dict[str, bytes], path: str) -> dict[str, Callable[[], bytes]]:
    """Be the `Lookup` of files that are in memory."""
    return {name: partial(bytes, files[name]) for name in files if is_at(name, path)}


def is_at(name: str, path: str) -> bool:
    """Return whether a file is the one at `path`, or is in the folder there."""
    return f"{name}/".startswith(f"{path}/")


def read_whole(path: Path) -> bytes:
    """Return a file's bytes, unless it has more than a lesson or a hand-in may."""
    return within_limit(str(path), fileio.read(path, MOST_BYTES + 1))


def within_limit(name: str, data: bytes) -> bytes:
    """Return `data`, or raise if there is too much of it."""
    if len(data) > MOST_BYTES:
        raise FileError(f"{name} is larger than the limit of {units.show_size(MOST_BYTES)}.")
    return data


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    """Put files into a scratch folder."""
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def _files_at(folder: Path, path: str) -> dict[str, Callable[[], bytes]]:
    found = sorted((folder / path).rglob("*")) if os.path.isdir(folder / path) else [folder / path]
    names = {each.relative_to(folder).as_posix(): each for each in found if os.path.isfile(each)}
    return {
        name: partial(read_whole, file)
        for name, file in names.items()
        if is_inside(name) and "__pycache__" not in name
    }
