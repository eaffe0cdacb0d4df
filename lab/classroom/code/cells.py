"""The code cells of a notebook or a script, as plain Python."""

import ast
import re
import textwrap
import warnings
from importlib.util import decode_source
from itertools import pairwise
from typing import Any, NamedTuple

import nbformat
from IPython.core.inputtransformer2 import TransformerManager

from simulators.errors import InvalidFormat

NOTEBOOK = re.compile(r"\.ipynb(\.json|\.txt)?$", re.IGNORECASE)  # a browser may add the second
SCRIPT = re.compile(r"\.py$", re.IGNORECASE)
UNPARSABLE = SyntaxError, ValueError, RecursionError, MemoryError
_ONLY_WATCHES = re.compile(r"\A(\s*)%(?=%(time|capture|prun)\b)")  # its cell runs as it would
_PARAGRAPH = re.compile(r"(?<=\n\n)(?=[\w@#])(?!(?:else|elif|except|finally)\b)")


class Cell(NamedTuple):
    """Code that is parsed as one. Its `name` is what messages call it, as in "cell 12"."""

    name: str
    source: str


def read_notebook(name: str, data: bytes) -> Any:
    """Parse a notebook of any version, or raise `InvalidFormat`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # those on the ids of cells
            reader: Any = nbformat
            notebook = reader.convert(reader.reader.reads(data), 4)
        if all(cell.cell_type and isinstance(cell.source, str) for cell in notebook.cells):
            return notebook
        cause = "a cell has no text"
    except Exception as error:  # nbformat raises whatever the JSON happens to cause
        cause = "it is empty" if not data.strip() else f"{error.__cause__ or error}"
    raise InvalidFormat(f"{name} is damaged, or is no notebook: {cause.splitlines()[0][:200]}.")


def cells_of_notebook(notebook: Any) -> list[Cell]:
    """Return the code cells, numbered among all cells as in JupyterLab's status bar."""
    numbered = enumerate(notebook.cells, 1)
    return [
        Cell(f"cell {number}", textwrap.dedent(re.sub(r"\r\n?", "\n", cell.source)))
        for number, cell in numbered
        if cell.cell_type == "code"
    ]


def cells_of(name: str, data: bytes) -> list[Cell]:
    """Return the cells of a notebook or a script, or raise `InvalidFormat`."""
    if NOTEBOOK.search(name):
        return cells_of_notebook(read_notebook(name, data))
    text = text_of_script(name, data)
    try:
        parse(Cell(name, text))
    except UNPARSABLE:  # a slip in one function must not cost the others
        starts = [0, *(found.start() for found in _PARAGRAPH.finditer(text)), len(text)]
        return [Cell(name, "\n" * text.count("\n", 0, a) + text[a:b]) for a, b in pairwise(starts)]
    return [Cell(name, text)]


def text_of_script(name: str, data: bytes) -> str:
    """Decode a file as Python would, or raise `InvalidFormat`."""
    try:
        return decode_source(data)
    except (SyntaxError, UnicodeError, LookupError):
        raise InvalidFormat(f"{name} is not Python text in UTF-8.") from None


def parse(cell: Cell) -> ast.Module:
    """Parse a cell, with IPython's magics as calls. Other code keeps its lines and columns."""
    source = _ONLY_WATCHES.sub(r"\1#", cell.source)
    source = re.sub(r"(?m)^([ \t]*)%time ", r"\1pass; ", source)
    with warnings.catch_warnings(action="ignore"):  # those on escapes in strings
        try:
            return ast.parse(source, cell.name)
        except SyntaxError:
            magics: Any = TransformerManager
            blank_lines = len(source) - len(source.lstrip("\n"))  # which IPython leaves out
            python: str = magics().transform_cell(source)
            return ast.parse("\n" * blank_lines + python, cell.name)
