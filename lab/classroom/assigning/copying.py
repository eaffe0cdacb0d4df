"""Making the students' copy of a lesson, in memory."""

import ast
import copy
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import nbformat

from lab.classroom.assigning.secrets import Censor, Place
from lab.classroom.assigning.sources import NOTEBOOK, Paragraph, Sources, paragraphs_of
from lab.classroom.code.cells import SCRIPT, UNPARSABLE, cells_of_notebook, text_of_script
from lab.classroom.code.statements import FUNCTIONS
from lab.classroom.lesson import COPY_MARK, Lesson, files_among
from lab.classroom.markers import without_marked_regions
from simulators.errors import InvalidFormat

SECRET_TAGS = {"solution", "hidden"}
# Any other metadata may have come from a run, as a widget's state does.
OF_A_NOTEBOOK = "kernelspec", "language_info"
OF_A_CELL = "tags", "editable", "deletable", "jupyter", "slideshow"
WITHHOLDING = (
    "from lab.exercises import withhold_solutions\n\nwithhold_solutions()  # hints still work"
)
SHORTEST_TELLTALE = 30  # characters of a solution, below which a likeness may be chance


class Copy(NamedTuple):
    """The students' lesson, what was taken out of it, and what may still give something away."""

    lesson: Lesson
    taken_out: list[str]
    warnings: list[str]


def without_markers(lesson: Lesson) -> tuple[Lesson, set[str]]:
    """Return the lesson without its marked regions, and the words of the hidden tests there."""
    notebook, files, words = copy.deepcopy(lesson.notebook), dict(lesson.files), set[str]()
    for number, cell in enumerate(notebook.cells, 1):
        is_code = cell.cell_type == "code"
        text, hidden = without_marked_regions(cell.source, f"cell {number}", is_code)
        if text == cell.source and cell.metadata.get("nbgrader", {}).get("solution"):
            text = without_marked_regions(
                f"# BEGIN SOLUTION\n{text}\n# END SOLUTION", "", is_code
            ).text
        cell.source = text
        words |= hidden
    for name in filter(SCRIPT.search, lesson.files):
        text, hidden = without_marked_regions(text_of_script(name, files[name]), name)
        files[name] = _in_utf8(text)
        words |= hidden
    return Lesson(lesson.name, notebook, files), words


def students_copy(
    lesson: Lesson, statuses: dict[Place, str], hidden_words: set[str], withholds: bool
) -> Copy:
    """Take the secrets out of a lesson that `without_markers` has returned.

    With `withholds`, the copy begins by telling installed exercises to keep their solutions.
    """
    cells = {f"cell {number}": cell for number, cell in enumerate(lesson.notebook.cells, 1)}
    tagged = {
        name for name, cell in cells.items() if SECRET_TAGS & set(cell.metadata.get("tags", []))
    }
    prose = "\n".join(
        x.source for name, x in cells.items() if x.cell_type != "code" and name not in tagged
    )
    sources = Sources(_paragraphs(lesson))
    strings_before = _strings(sources)
    censor = Censor(sources, prose)
    censor.censor(statuses, tagged, hidden_words)

    texts: dict[str, str] = {}
    for paragraph in (each for own in sources.by_file.values() for each in own):
        texts[paragraph.cell] = texts.get(paragraph.cell, "") + paragraph.text
    secret = strings_before - _strings(sources)  # the names of files that only hidden checks read
    files = {
        name: _in_utf8(texts.get(name, "").lstrip("\n")) if SCRIPT.search(name) else data
        for name, data in lesson.files.items()
        if not {name, name.rpartition("/")[2]} & secret
    }
    notebook = _notebook(lesson.notebook, [*_cells(cells, texts, tagged)], withholds)
    result = Lesson(lesson.name, notebook, {}).with_files(partial(files_among, files))
    return Copy(result, censor.taken_out, [*_likenesses(result, censor.solutions, sources)])


def _paragraphs(lesson: Lesson) -> Iterator[Paragraph]:
    cells = [(cell.source, NOTEBOOK, cell.name) for cell in cells_of_notebook(lesson.notebook)]
    modules = [(lesson.files[x].decode(), x, x) for x in filter(SCRIPT.search, lesson.files)]
    for text, file, name in cells + modules:
        try:
            found = paragraphs_of(text, file, name)
            is_read = not text.lstrip().startswith("%%") or len(found) > 1
        except UNPARSABLE:  # it may be for the students to complete
            found, is_read = [], False
        if not is_read and re.search(r"\bsolution\s*=|\battempt\.hidden", text):
            raise InvalidFormat(
                f"{name} has a solution or a hidden check, but is not plain Python."
            )
        yield from found


def _cells(cells: dict[str, Any], texts: dict[str, str], tagged: set[str]) -> Iterator[Any]:
    for name, cell in cells.items():
        source = texts.get(name, "" if name in tagged else cell.source).strip("\n")
        if source.strip() or not (cell.source.strip() or name in tagged):
            metadata = {key: cell.metadata[key] for key in OF_A_CELL if key in cell.metadata}
            metadata |= {"tags": []} if name in tagged else {}
            result = cell | {"source": source, "metadata": metadata}
            shown = {
                x: data
                for x, data in cell.get("attachments", {}).items()
                if f"attachment:{x}" in source
            }
            yield result | ({"attachments": shown} if "attachments" in cell else {})


def _notebook(master: Any, cells: list[Any], withholds: bool) -> Any:
    builder: Any = nbformat
    if withholds:
        first = next(at for at, cell in enumerate(cells) if cell["cell_type"] == "code")
        cells.insert(first, builder.v4.new_code_cell(WITHHOLDING))
    metadata = {key: master.metadata[key] for key in OF_A_NOTEBOOK if key in master.metadata}
    cells = [cell | {"id": f"cell-{number}"} for number, cell in enumerate(cells, 1)]
    parts = {"cells": cells, "metadata": metadata | {COPY_MARK: True}}
    return builder.from_dict(builder.v4.new_notebook() | parts)


def _likenesses(lesson: Lesson, solutions: list[ast.AST], sources: Sources) -> Iterator[str]:
    """Look for a solution where the graph does not: in text, a comment or another function."""
    texts = {
        f"Cell {n} of the copy": cell.source for n, cell in enumerate(lesson.notebook.cells, 1)
    }
    texts |= {name: data.decode(errors="replace") for name, data in lesson.files.items()}
    squeezed = {name: _squeezed(text) for name, text in texts.items()}
    for solution in solutions:
        if isinstance(solution, FUNCTIONS):
            body = solution.body[ast.get_docstring(solution) is not None :]
            code = _squeezed("".join(map(ast.unparse, body)))
            places = [name for name, text in squeezed.items() if code in text]
            for place in places if len(code) >= SHORTEST_TELLTALE else ():
                yield f"{place} has the same code as the solution {solution.name}."
        elif (
            value := getattr(solution, "value", None)
            if isinstance(solution, ast.stmt)
            else solution
        ):
            names = {x.id for x in getattr(solution, "targets", []) if isinstance(x, ast.Name)}
            for paragraph in sources:
                if any(_compares_answer_with(x, value, names) for x in ast.walk(paragraph.tree)):
                    yield (
                        f"The check at {paragraph.place} names the right answer. To keep that "
                        "secret, move it under `if attempt.hidden:`."
                    )


def _compares_answer_with(node: ast.AST, value: ast.AST, names: set[str]) -> bool:
    sides = (
        [*map(ast.unparse, [node.left, *node.comparators])] if isinstance(node, ast.Compare) else []
    )
    return any(".answer" in side for side in sides) and bool(
        {ast.unparse(value), *names} & {*sides}
    )


def _squeezed(text: str) -> str:
    return re.sub(r"""[\s#'"()]""", "", text)


def _strings(sources: Sources) -> set[object]:
    nodes = (node for paragraph in sources for node in ast.walk(paragraph.tree))
    return {node.value for node in nodes if isinstance(node, ast.Constant)}


def _in_utf8(text: str) -> bytes:
    """Encode a module, which may have declared another encoding."""
    return re.sub(r"\A((?:#.*\n)?#.*?coding[:=][ \t]*)[-\w.]+", r"\1utf-8", text).encode()
