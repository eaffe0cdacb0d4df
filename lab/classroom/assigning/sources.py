"""A lesson's code as paragraphs, and the graph of which paragraph uses which."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator

from lab.classroom.assigning.editing import Edit, edited, paragraphs
from lab.classroom.code.cells import Cell, parse
from lab.classroom.code.local_files import files_of_module, module_imported_from
from lab.classroom.code.statements import DEFINITIONS, IMPORTS, Statement

NOTEBOOK = ""  # the name of the file of the notebook's own paragraphs

Symbol = tuple[str, str]  # a module's file, and a global name in it


class Paragraph:
    """A top-level statement with the comments above it, as text that can be edited.

    Attributes:
        file: The module that it is in, or `NOTEBOOK`.
        cell: The name of its cell or its module.
        place: That and its line.
        lines_above: How many lines of the cell come before its text.
        original: Its syntax tree before any edit.
    """

    def __init__(self, text: str, file: str, cell: str, line: int) -> None:
        self.file, self.cell, self.lines_above = file, cell, line
        self._read(text)
        self.original = self.tree
        self.place = f"{cell}:{line + (self.tree.body[0].lineno if self.tree.body else 1)}"

    def edit(self, edits: Iterable[Edit]) -> None:
        """Change its text."""
        self._read(edited(self.text, edits))

    def remove(self) -> None:
        """Leave it out."""
        self._read("")

    @property
    def is_import(self) -> bool:
        """Whether it only imports."""
        return bool(self.tree.body) and all(isinstance(x, IMPORTS) for x in self.tree.body)

    @property
    def is_definition(self) -> bool:
        """Whether it defines a function or a class."""
        return any(isinstance(node, DEFINITIONS) for node in self.tree.body)

    def _read(self, text: str) -> None:
        self.text, self.tree = text, parse(Cell(self.cell, text))
        parts = [Statement(node, self.cell) for node in self.tree.body]
        self.reads = {name for part in parts for name in part.reads}
        self.binds = {name for part in parts for name in part.binds}
        self.writes_into = {name for part in parts for name in part.writes_into}
        self.replaces = all(part.replaces for part in parts)


def paragraphs_of(text: str, file: str, cell: str) -> list[Paragraph]:
    """Cut a cell or a module into paragraphs. It raises if that is not valid Python."""
    body = parse(Cell(cell, text)).body
    is_all_one_magic = text.lstrip().startswith("%%") and len(body) == 1
    pieces = [text] if is_all_one_magic else paragraphs(text, body)
    found, line = [], 0
    for piece in pieces:
        found.append(Paragraph(piece, file, cell, line))
        line += piece.count("\n")
    return found


class Sources:
    """All the paragraphs of a notebook and its modules, by file."""

    def __init__(self, everything: Iterable[Paragraph]) -> None:
        self.by_file: dict[str, list[Paragraph]] = defaultdict(list)
        self._from_imports: dict[str, list[tuple[str, ast.alias]]] = defaultdict(list)
        self._modules: dict[Symbol, set[str]] = defaultdict(set)  # that a name may stand for
        for paragraph in everything:
            self.by_file[file := paragraph.file].append(paragraph)
            for module, alias in imports_in(paragraph.tree, file):
                if module is None:
                    root = alias.name.partition(".")[0]
                    self._modules[file, alias.asname or root].add(
                        alias.name if alias.asname else root
                    )
                else:
                    self._from_imports[file].append((module, alias))
                    self._modules[file, alias.asname or alias.name].add(
                        f"{module}.{alias.name}".lstrip(".")
                    )

    def __iter__(self) -> Iterator[Paragraph]:
        return (paragraph for own in self.by_file.values() for paragraph in own if paragraph.text)

    def texts(self) -> dict[str, str]:
        """Return the present text of each cell and module, by its name."""
        found: dict[str, str] = defaultdict(str)
        for paragraph in (each for own in self.by_file.values() for each in own):
            found[paragraph.cell] += paragraph.text
        return dict(found)

    def used_by(self, user: Paragraph, part: ast.AST | None = None) -> set[Paragraph]:
        """Return the paragraphs that define or fill what a paragraph, or a part of it, reads."""
        nodes = [*ast.walk(part or user.tree)]
        names = (
            {x.id for x in nodes if isinstance(x, ast.Name)} & user.reads if part else user.reads
        )
        found = {each for name in names for each in self.definers((user.file, name), user)}
        for node in nodes:
            if isinstance(node, ast.Attribute):  # as in `module.name`
                root, *rest = ast.unparse(node.value).split(".")
                for module in self._modules.get((user.file, root), ()):
                    found |= self.in_module(".".join([module, *rest]), node.attr)
        for owner, alias in [] if user.is_import else imports_in(part or user.tree, user.file):
            found |= self.in_module(owner or "", alias.name)
        return found - {user}

    def in_module(self, module: str, name: str, depth: int = 0) -> set[Paragraph]:
        """Return the paragraphs that give a module's name its value, if the module is local."""
        return {
            x for file in files_of_module(module) for x in self.definers((file, name), None, depth)
        }

    def definers(
        self, symbol: Symbol, user: Paragraph | None = None, depth: int = 0
    ) -> set[Paragraph]:
        """Return the paragraphs that give a name its value, as `user` sees it or at the end.

        An import is followed to the module that it is from, and is not itself returned.
        """
        file, name = symbol
        own = self.by_file.get(file, []) if depth < 20 else []  # modules may import in a circle
        end = own.index(user) if user in own else len(own)
        binders = [at for at, each in enumerate(own) if name in each.binds]
        start = max((at for at in binders if at < end and own[at].replaces), default=0)
        later = min((at for at in binders if at >= end and start in binders), default=len(own))
        is_module = any(own[at].is_import for at in binders)
        found = {
            each
            for each in own[start:later]
            if not each.is_import
            and name in each.binds | (set() if is_module else each.writes_into)
        }
        for module, alias in self._from_imports[file] if own else ():
            if (alias.asname or alias.name) == name and not found:
                found = self.in_module(module, alias.name, depth + 1)
            elif alias.name == "*" and not binders:
                found |= self.in_module(module, name, depth + 1)
        return found

    def closure(self, start: Iterable[Paragraph]) -> set[Paragraph]:
        """Return these paragraphs and all that they use, directly or not."""
        found, waiting = set[Paragraph](), set(start)
        while waiting:
            found.add(paragraph := waiting.pop())
            waiting |= self.used_by(paragraph) - found
        return found


def imports_in(tree: ast.AST, file: str) -> Iterator[tuple[str | None, ast.alias]]:
    """Yield each name that is imported, after the module that it is from, if any."""
    for node in ast.walk(tree):
        if isinstance(node, IMPORTS):
            module = module_imported_from(node, file) if isinstance(node, ast.ImportFrom) else None
            yield from ((module, alias) for alias in node.names)


def strings_in(tree: ast.AST) -> Iterator[str]:
    """Yield the strings that are written out in some code."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
