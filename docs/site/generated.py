"""A Sphinx extension that adds what would clutter the pages as plain files.

It writes a page of docstrings for each public module, and makes the navigation from the links on
the index page.
"""

import importlib
import inspect
import json
import re
import shutil
from functools import cached_property
from pathlib import Path

from public_api import MODULES, public_objects

FOLDER = "docs/reference"
OWN_PAGE = 25  # a class with more members than this gets a page to itself
PUBLIC = [value for value in public_objects().values() if inspect.isclass(value)]
KINDS_OF_METHOD = (property, cached_property, classmethod, staticmethod)


def write_reference(app):
    folder = Path(app.srcdir, FOLDER)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    described = []  # a class that two modules offer can be in the index only once
    for module in map(importlib.import_module, MODULES):
        values = {name: getattr(module, name) for name in module.__all__}
        names = [name for name, value in values.items() if not inspect.ismodule(value)]
        large = [name for name in names if _is_large(values[name])]
        for name in large:
            body = _entry(name, values[name], with_summary=True)
            _write(folder, f"{module.__name__}.{name}", module, body)
        summary = _directive("autosummary", "", [":nosignatures:"], names)
        pages = [f"{name} <{module.__name__}.{name}>" for name in large]
        entries = [
            _entry(name, values[name], is_repeated=any(values[name] is x for x in described))
            for name in names
            if name not in large
        ]
        described += values.values()
        parts = [_directive("automodule", module.__name__), summary, *entries]
        parts += [_directive("toctree", "", [":hidden:"], pages)] if pages else []
        _write(folder, module.__name__, module, "".join(parts))


def _write(folder, title, module, body):
    text = f"{title}\n{'=' * len(title)}\n\n.. currentmodule:: {module.__name__}\n\n{body}"
    (folder / f"{title}.rst").write_text(text, "utf-8")


def _members(cls):
    """Return a class's own members, with those of bases that have no entry to show them."""
    documented = [base for base in cls.__mro__[1:] if base in PUBLIC]
    return {
        name: None
        for base in cls.__mro__
        if base.__module__.startswith(("simulators", "lab"))
        and not any(issubclass(other, base) for other in documented)
        for name, member in vars(base).items()
        if not name.startswith("_") and _is_method(member)
    }


def _is_method(member):
    return inspect.isfunction(member) or isinstance(member, KINDS_OF_METHOD)


def _is_large(value):
    return inspect.isclass(value) and len(_members(value)) > OWN_PAGE


def _entry(name, value, with_summary=False, is_repeated=False):
    if not inspect.isclass(value):
        return _directive("autofunction" if inspect.isroutine(value) else "py:data", name)
    members = sorted(_members(value)) if with_summary else list(_members(value))
    options = [f":members: {', '.join(members)}", ":inherited-members:"] if members else []
    options += [":show-inheritance:"] if set(value.__bases__) & set(PUBLIC) else []
    options += [":no-index:"] if is_repeated else []
    return _directive("autoclass", name, options)


def _directive(kind, argument, options=(), content=()):
    lines = [f".. {kind}:: {argument}", *(f"   {each}" for each in options), ""]
    return "\n".join([*lines, *(f"   {each}" for each in content), "", ""])


def add_navigation(app, page, source):
    if page == "docs/index":
        for caption, body in re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", source[0], re.M):
            links = re.findall(r"^- \[(.*?)\]\((.*?)\)", body, re.M)
            source[0] += _toctree([f"{text} <{path}>" for text, path in links], caption)
    elif page == "notebooks/index":
        notebook = json.loads(source[0])
        lessons = sorted(path.stem for path in Path(app.srcdir, "notebooks").glob("[0-9]*.ipynb"))
        notebook["cells"][0]["source"].append("\n" + _toctree(lessons))
        source[0] = json.dumps(notebook)
    elif page == "docs/api":
        source[0] = re.sub(r"(?m)^\| `([\w.]+)` \|", r"| [`\1`](reference/\1.rst) |", source[0])
        source[0] += _toctree([f"reference/{module}" for module in MODULES])


def _toctree(entries, caption=""):
    options = ":hidden:\n" + (f":caption: {caption}\n" if caption else "")
    return "\n```{toctree}\n" + options + "\n" + "\n".join(entries).replace("`", "") + "\n```\n"


def setup(app):
    app.connect("builder-inited", write_reference)
    app.connect("source-read", add_navigation)
    return {"parallel_read_safe": True}
