"""Making the students' copy of a lesson, in memory."""

import copy
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import nbformat

from lab.classroom.assigning.leaks import leaks_in
from lab.classroom.assigning.removal import remove_secrets
from lab.classroom.assigning.secrets import Place, find_secrets
from lab.classroom.assigning.sources import NOTEBOOK, Paragraph, Sources, paragraphs_of, strings_in
from lab.classroom.code.cells import SCRIPT, UNPARSABLE, cells_of_notebook, text_of_script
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


class StudentsCopy(NamedTuple):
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
            all_marked = f"# BEGIN SOLUTION\n{text}\n# END SOLUTION"
            text = without_marked_regions(all_marked, f"cell {number}", is_code).text
        cell.source = text
        words |= hidden
    for name in filter(SCRIPT.search, lesson.files):
        text, hidden = without_marked_regions(text_of_script(name, files[name]), name)
        files[name] = _in_utf8(text)
        words |= hidden
    return Lesson(lesson.name, notebook, files), words


def students_copy(
    lesson: Lesson, statuses: dict[Place, str], hidden_words: set[str], withholds: bool
) -> StudentsCopy:
    """Take the secrets out of a lesson that `without_markers` has returned.

    With `withholds`, the copy begins by telling installed exercises to keep their solutions.
    """
    cells = {f"cell {number}": cell for number, cell in enumerate(lesson.notebook.cells, 1)}
    tagged = {name for name, cell in cells.items() if _is_tagged(cell)}
    prose = [x.source for x in cells.values() if x.cell_type != "code" and not _is_tagged(x)]
    sources = Sources(_paragraphs(lesson))
    secrets = find_secrets(sources, statuses, tagged, hidden_words)
    taken_out = secrets.descriptions + remove_secrets(sources, secrets, "\n".join(prose))

    texts = sources.texts()
    left = [*_cells_left(cells, texts)]
    files = _files_left(lesson, sources, texts)
    result = Lesson(lesson.name, _notebook(lesson.notebook, left, withholds), {})
    result = result.with_files(partial(files_among, files))
    return StudentsCopy(result, taken_out, [*dict.fromkeys(leaks_in(result, sources, secrets))])


def _is_tagged(cell: Any) -> bool:
    return not SECRET_TAGS.isdisjoint(cell.metadata.get("tags", []))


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


def _cells_left(cells: dict[str, Any], texts: dict[str, str]) -> Iterator[Any]:
    """Yield the cells with their new texts, apart from those that have lost everything."""
    for name, cell in cells.items():
        source = texts.get(name, "" if _is_tagged(cell) else cell.source).strip("\n")
        if not source.strip() and (cell.source.strip() or _is_tagged(cell)):
            continue
        metadata = {key: cell.metadata[key] for key in OF_A_CELL if key in cell.metadata}
        if _is_tagged(cell):
            del metadata["tags"]
        result = cell | {"source": source, "metadata": metadata}
        if pictures := cell.get("attachments"):
            shown = [file for file in pictures if f"attachment:{file}" in source]
            result["attachments"] = {file: pictures[file] for file in shown}
        yield result


def _files_left(lesson: Lesson, sources: Sources, texts: dict[str, str]) -> dict[str, bytes]:
    """Return the modules with their new texts, and the data that not only secret code names."""
    paragraphs = [each for own in sources.by_file.values() for each in own]
    secret = {text for each in paragraphs for text in strings_in(each.original)}
    secret -= {text for each in paragraphs for text in strings_in(each.tree)}
    return {
        name: _in_utf8(texts.get(name, "").lstrip("\n")) if SCRIPT.search(name) else data
        for name, data in lesson.files.items()
        if not any(f"/{name}".endswith(f"/{text}") for text in secret)
    }


def _notebook(master: Any, cells: list[Any], withholds: bool) -> Any:
    builder: Any = nbformat
    if withholds:
        first = next(at for at, cell in enumerate(cells) if cell["cell_type"] == "code")
        cells.insert(first, builder.v4.new_code_cell(WITHHOLDING))
    metadata = {key: master.metadata[key] for key in OF_A_NOTEBOOK if key in master.metadata}
    cells = [cell | {"id": f"cell-{number}"} for number, cell in enumerate(cells, 1)]
    parts = {"cells": cells, "metadata": metadata | {COPY_MARK: True}}
    return builder.from_dict(builder.v4.new_notebook() | parts)


def _in_utf8(text: str) -> bytes:
    """Encode a module, which may have declared another encoding."""
    return re.sub(r"\A((?:#.*\n)?#.*?coding[:=][ \t]*)[-\w.]+", r"\1utf-8", text).encode()
