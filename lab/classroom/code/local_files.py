"""Finding the files beside a notebook that its code imports or names."""

import ast
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import PurePosixPath

from lab.classroom.code.cells import NOTEBOOK, SCRIPT, UNPARSABLE, cells_of, parse

Lookup = Callable[[str], dict[str, Callable[[], bytes]]]
"""Gives the file at a relative path, or all those in the folder there, and a way to read each."""


def files_used(code: Iterable[ast.AST], lookup: Lookup) -> dict[str, bytes]:
    """Return the modules that this code imports, those that they import, and their data files.

    A data file is one whose path, or that of its folder, is a string in the code.
    """
    found: dict[str, bytes] = {}
    waiting = [(node, "") for node in code]
    while waiting:
        tree, importer = waiting.pop()
        for path, is_module in _mentions(tree, importer):
            for name, read in lookup(path).items() if is_inside(path) else ():
                is_code = NOTEBOOK.search(name) or SCRIPT.search(name)
                if name not in found and (name == path if is_module else not is_code):
                    found[name] = read()
                    with suppress(*UNPARSABLE):  # importing it will say what is wrong
                        cells = cells_of(name, found[name]) if is_module else []
                        waiting += [(parse(cell), name) for cell in cells]
    return found


def is_inside(path: str) -> bool:
    """Return whether a path is relative, leads into its folder, and is not a hidden file's."""
    parts = PurePosixPath(path).parts
    is_plain = path.isprintable() and len(path) < 200 and not {"\\", ":"} & set(path)
    return is_plain and bool(parts) and not any(part.startswith((".", "/")) for part in parts)


def files_of_module(module: str) -> list[str]:
    """Return the two paths at which a module can be."""
    folder = module.replace(".", "/")
    return [f"{folder}.py", f"{folder}/__init__.py"]


def module_imported_from(node: ast.ImportFrom, importer: str) -> str:
    """Return the absolute name of the `x` of `from x import y`, in the file `importer`."""
    package = PurePosixPath(importer).parts[: -node.level] if node.level else ()
    return ".".join([*package, *filter(None, [node.module])])


def _mentions(tree: ast.AST, importer: str) -> Iterator[tuple[str, bool]]:
    """Yield the paths that code may need, each with whether it would be run as Python."""
    for node in ast.walk(tree):
        modules = []
        match node:
            case ast.Import(names):
                modules = [alias.name for alias in names]
            case ast.ImportFrom():
                owner = module_imported_from(node, importer)
                modules = [f"{owner}.{alias.name}".lstrip(".") for alias in node.names]
            case ast.Call(args=[ast.Constant("run"), ast.Constant(str(line))]):  # %run
                yield from ((word, True) for word in line.split() if SCRIPT.search(word))
            case ast.Constant(str(text)):
                yield str(PurePosixPath(text)), False
                if is_inside(text):  # as in `Path(__file__).parent / "cases.json"`
                    yield str(PurePosixPath(importer).parent / text), False
        for parts in (module.split(".") for module in modules):
            for length in range(1, len(parts) + 1):
                yield from ((path, True) for path in files_of_module(".".join(parts[:length])))
