"""The lessons in a folder, and the verdicts that were saved with them."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from simulators import fileio
from simulators.errors import FileError, InvalidFormat

_PACKAGE = Path(__file__).parent
# A wheel carries the notebooks inside the package. A checkout has them beside it.
SOURCE = (
    _PACKAGE / "notebooks" if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent / "notebooks"
)
LARGEST = 50_000_000  # bytes, which is a hundred times the largest lesson

# How a verdict begins, from worst to best. Saved notebooks have these words, so they must stay.
STATUSES = UNANSWERED, WRONG, PASSED = ("○ Unanswered", "✗ Not yet", "✓ Passed")
_STATUS = f"({'|'.join(STATUSES)}): "
_SCORE = r"(?: \([\d.e+-]+ of [\d.e+-]+ points(?:, for .*)?\))?"
# A label may come first. An indented verdict is an example that `help` has printed, and where a
# title ends inside a list is only clear to one who knows the title.
_HEADING = re.compile(rf"(?:[^\s(\[{{].*?)??{_STATUS}(.+?){_SCORE}$")
_CHECK = re.compile(r"\b(\w+)\.check\((?!\))")
_IMPORT = re.compile(r"\blab\.exercises(?:\.| import )(\w+(?:, *\w+)*)")
_LINK = re.compile(r"\]\(([\w-]+\.ipynb)\)")


@dataclass
class SavedNotebook:
    """What one file says about exercises.

    Attributes:
        heading: Its first heading, or else its name.
        imports: The names that it imports from `lab.exercises`.
        verdict_lines: The lines of its outputs that have the heading of a verdict in them.
        checks: The variable before each `.check(`, with the title of its verdict if that is clear.
        titles: Each exercise in order: its title, or its variable if it shows no verdict.
    """

    path: Path
    heading: str
    imports: set[str] = field(default_factory=set)
    verdict_lines: list[str] = field(default_factory=list)
    checks: dict[str, str | None] = field(default_factory=dict)
    titles: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class SavedLesson:
    """A lesson with all its copies taken together.

    Attributes:
        name: The file's name as it is shipped, or as it is in the folder for a teacher's own.
        path: The copy that has come furthest.
        statuses: The best status of each exercise, by title.
    """

    name: str
    heading: str
    path: Path
    statuses: dict[str, str]

    @property
    def passed(self) -> int:
        return list(self.statuses.values()).count(PASSED)

    @property
    def is_done(self) -> bool:
        return self.passed == len(self.statuses)


def read_lessons(folder: Path) -> tuple[list[SavedLesson], list[str]]:
    """Return the folder's lessons, the lab's own first, and why any notebooks were left out."""
    notebooks, problems = _read_folder(folder)
    originals = [each for each in _read_folder(SOURCE)[0] if each.titles]
    copies: dict[Path, list[SavedNotebook]] = {original.path: [] for original in originals}
    others: dict[tuple[str, str], list[SavedNotebook]] = {}
    for notebook in notebooks:
        if original := next((each for each in originals if _is_copy(notebook, each)), None):
            copies[original.path].append(notebook)
        elif notebook.titles:
            # A teacher may give every lesson the course's name as its heading.
            key = notebook.heading, next(iter(notebook.checks), "")
            others.setdefault(key, []).append(notebook)
    lessons = [_merge(copies[each.path], each) for each in originals if copies[each.path]]
    return lessons + [_merge(group) for group in others.values()], problems


def prerequisites() -> dict[str, list[str]]:
    """Return the files that each lesson needs first, from the last column of the index's table."""
    text = "\n".join(source for _, source, _ in _cells(SOURCE / "index.ipynb"))
    rows = [line.strip("| ").split("|") for line in text.splitlines() if line.startswith("| [")]
    return {name: _LINK.findall(row[-1]) for row in rows for name in _LINK.findall(row[0])}


def suggestions(lessons: Sequence[SavedLesson]) -> list[SavedLesson]:
    """Return the unfinished lessons that are begun, and then those whose prerequisites are done."""
    needs, by_name = prerequisites(), {lesson.name: lesson for lesson in lessons}

    def is_ready(name: str) -> bool:
        # A lesson that is not in the folder cannot be taken, so look at what it needs in turn.
        return all(
            by_name[needed].is_done if needed in by_name else is_ready(needed)
            for needed in needs.get(name, [])
        )

    unfinished = [lesson for lesson in lessons if not lesson.is_done]
    begun = [lesson for lesson in unfinished if lesson.passed]
    return begun + [each for each in unfinished if not each.passed and is_ready(each.name)]


def _is_copy(notebook: SavedNotebook, original: SavedNotebook) -> bool:
    """Tell a copy under any name from a teacher's lesson that borrows some of the exercises."""
    if not notebook.imports & original.imports:
        return False
    if notebook.path.name == original.path.name or notebook.heading == original.heading:
        return True
    return bool(notebook.titles) and set(notebook.titles) <= {*original.titles, *original.checks}


def _merge(copies: list[SavedNotebook], original: SavedNotebook | None = None) -> SavedLesson:
    # "-Copy1" and the like only ever lengthen a name.
    first = original or min(copies, key=lambda copy: len(copy.path.name))
    titles = _titles([first, *copies], original)
    found = {copy.path: _statuses(copy.verdict_lines, titles) for copy in copies}

    def progress(path: Path) -> tuple[int, bool]:
        return list(found[path].values()).count(PASSED), path.name == first.path.name

    best = _statuses([line for copy in copies for line in copy.verdict_lines], titles)
    return SavedLesson(first.path.name, first.heading, max(found, key=progress), best)


def _titles(notebooks: list[SavedNotebook], original: SavedNotebook | None) -> list[str]:
    """List a lesson's exercises. One with no verdict in any copy goes by its variable's name."""
    known = {name: title for each in notebooks for name, title in each.checks.items() if title}
    titles = []
    for notebook in notebooks:
        for title in notebook.titles:
            if title not in notebook.checks:
                titles.append(title)
            elif title in known:
                titles.append(known[title])
            elif original is None or notebook is original:  # in a copy of ours, it is a typo
                titles.append(title)
    return list(dict.fromkeys(titles))


def _statuses(lines: list[str], titles: list[str]) -> dict[str, str]:
    """Find each title's best verdict, also after a label or inside a list."""
    text, statuses = "\n".join(lines), {}
    for title in titles:
        # After a comma, only another verdict may follow, or this is the start of a longer title.
        pattern = rf"{_STATUS}{re.escape(title)}{_SCORE}(?:[,)\]}}]*$|, {_STATUS})"
        found = [match[1] for match in re.finditer(pattern, text, re.MULTILINE)]
        statuses[title] = max(found, key=STATUSES.index, default=UNANSWERED)
    return statuses


def _read_folder(folder: Path) -> tuple[list[SavedNotebook], list[str]]:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise FileError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    notebooks, problems = [], []
    for path in paths:
        if path.suffix == ".ipynb" and not path.name.startswith("."):
            try:
                notebooks.append(_read_notebook(path))
            except InvalidFormat as error:
                problems.append(f"{path.name} is not counted, because {error}.")
    return notebooks, problems


def _read_notebook(path: Path) -> SavedNotebook:
    cells = _cells(path)
    prose = "\n".join(source for kind, source, _ in cells if kind == "markdown")
    heading = re.search(r"^# +(\S.*)", prose, re.MULTILINE)
    name = re.sub(r"-Copy\d+$| ?\(\d+\)$", "", path.stem)  # as JupyterLab and browsers name copies
    notebook = SavedNotebook(path, heading[1].strip() if heading else name)

    # A verdict may be kept in a variable, and shown by any cell before the next check.
    groups: list[tuple[list[str], list[str]]] = [([], [])]
    for kind, source, output in cells:
        if kind == "code":
            code = re.sub(r"(?m)^[ \t]*#.*", "", source)
            notebook.imports.update(re.findall(r"\w+", ",".join(_IMPORT.findall(code))))
            if names := _CHECK.findall(code):
                groups.append((list(dict.fromkeys(names)), []))
            groups[-1][1].extend(_verdict_lines(output))

    # Other things have a `check` too, so a call with no verdict needs a second sign.
    has_exercises = any("exercise" in source.lower() for _, source, _ in cells)
    for names, lines in groups:
        titles = list(dict.fromkeys(found[2] for found in map(_HEADING.match, lines) if found))
        notebook.verdict_lines += lines
        notebook.titles += titles or names * has_exercises
        notebook.checks |= {name: notebook.checks.get(name) for name in names}
        if len(names) == len(titles):
            notebook.checks.update(zip(names, titles, strict=True))
    return notebook


def _verdict_lines(output: str) -> list[str]:
    lines = filter(re.compile(_STATUS).search, output.splitlines())
    # A loop may have printed the same verdict a million times, or all of them on one line.
    return [line.rstrip() for line in dict.fromkeys(lines) if len(line) < 1000]


def _cells(path: Path) -> list[tuple[str, str, str]]:
    """Return each cell's type, source and plain output.

    This reads the JSON itself, because importing nbformat takes many times as long as the rest.
    """
    try:
        if not path.is_file():
            raise InvalidFormat("it is not an ordinary file")
        data = fileio.read(path, LARGEST + 1)
    except OSError as error:
        raise InvalidFormat("it cannot be read") from error
    if len(data) > LARGEST:
        raise InvalidFormat(f"it is over {LARGEST // 10**6} MB. Clear its longest outputs")
    try:
        return [
            (cell["cell_type"], "".join(cell["source"]), "\n".join(_texts(cell.get("outputs", []))))
            for cell in json.loads(data)["cells"]
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidFormat("it is damaged, or is not a notebook") from error


def _texts(outputs: Iterable[dict[str, Any]]) -> Iterator[str]:
    for output in outputs:
        yield "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))
