"""A digest of all that decides what a function computes, which is the same in every process.

The user's code counts by what it does, a library's by its name, and data by its values. A pickle
would not serve: it holds line numbers, caches, and sets in the order of this process's hashes.
"""

import copy
import dataclasses
import enum
import hashlib
import importlib
import importlib.util
import marshal
import random
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from types import CodeType, FunctionType, MappingProxyType, ModuleType, NoneType
from typing import Any, Self

import numpy as np

from lab.sweeps import bytecode
from lab.sweeps.released import (
    ADDED_ATTRIBUTES,
    ADDED_FIELDS,
    RENAMED_ATTRIBUTES,
    released_closure,
    released_function,
    released_name,
)
from simulators import Tensor, Topology
from simulators.code_origin import is_users_file
from simulators.hardware import GPU, nominal
from simulators.runtime.isolation.variables import CodeScan, is_cached_function

DIGITS = 20

_ATOMS = frozenset({NoneType, bool, int, float, complex, str, bytes})
_MARSHAL = 2  # later versions also record which equal strings are one object
# Each process seeds these anew, and `from random import random` is a method of one.
_GLOBAL_GENERATORS = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"])


def fingerprint(value: Any) -> str:
    """Return the digest of a value and of all that it reaches."""
    return Fingerprinter.over(value).digest()


@contextmanager
def refusing_deep_data() -> Iterator[None]:
    """Turn a `RecursionError` in the block into an error that names the cure."""
    try:
        yield
    except RecursionError:
        raise ValueError(
            "The function or the grid holds data that is nested too deeply to tell whether it has "
            "changed. Build that data inside the function."
        ) from None


class Fingerprinter:
    """Traverses all that a value reaches, and feeds it to a hash.

    Stored points are named by the digest. So a change in what is fed, or in its order, makes users
    lose the results that they have stored.
    """

    def __init__(self, root: Any) -> None:
        self.hash = hashlib.sha256()
        self._root = root.func if isinstance(root, partial) else root
        self._is_users = CodeScan(self._root).is_users
        self._seen: ChainMap[int, tuple[int, Any]] = ChainMap()  # holds each, so ids stay unique
        self._count = 0
        self.modules: dict[str, ModuleType] = {}  # the user's
        self._names: set[str] = set()  # all that the user's code mentions
        self.done: set[tuple[str, str]] = set()  # the globals of modules that have been added
        self.functions: list[FunctionType] = []  # the user's
        self.strings: set[str] = set()  # short ones in the data, which may name code

    @classmethod
    def over(cls, root: Any) -> Self:
        """Return a fingerprinter to which `root` has been added, with the globals that it reads."""
        fingerprinter = cls(root)
        with refusing_deep_data():
            fingerprinter.add(root)
            fingerprinter.add_modules()
        return fingerprinter

    def digest(self) -> str:
        """Return the digest of what has been added so far."""
        return self.hash.hexdigest()[:DIGITS]

    def add(self, value: Any) -> None:
        """Feed a value to the hash. A repeated object is fed as a reference to the first."""
        kind = type(value)
        if kind is FunctionType:
            value = released_function(value)
        if kind in _ATOMS or (kind in (list, tuple) and _ATOMS.issuperset(map(type, value))):
            self.hash.update(marshal.dumps(value, _MARSHAL))
        elif kind is tuple:
            self.add(("tuple", len(value)))
            for item in value:
                self.add(item)
        elif kind is np.ndarray and value.dtype.kind in "biufcSUMm":
            self.add(("array", value.dtype.str, *value.shape))
            self.hash.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif kind is CodeType:
            self.add(("code", bytecode.meaning(value)))
        elif isinstance(value, set | frozenset):
            self.add(("set", kind, sorted(map(self._apart, value))))
        elif id(value) in self._seen:
            self.add(("again", self._seen[id(value)][0]))
        else:
            self._count += 1
            self._seen[id(value)] = self._count, value
            self.add(self._parts(value))

    def add_modules(self) -> None:
        """Add the globals of the user's modules that the code may read, as in `config.rate`.

        Any name in the code could be such a global. Adding one may bring more code, so this repeats
        until nothing is new.
        """
        while due := sorted(self._mentioned() - self.done):
            self.done.update(due)
            self.add([(name, vars(self.modules[module])[name]) for module, name in due])

    def _mentioned(self) -> set[tuple[str, str]]:
        return {
            (module, name)
            for module, namespace in self.modules.items()
            for name in self._names & vars(namespace).keys()
            if not name.startswith("__")
        }

    def _apart(self, value: Any) -> str:
        """Return the digest of one item of a set, which must not depend on the items before it."""
        branch = copy.copy(self)
        branch.hash, branch._seen = hashlib.sha256(), self._seen.new_child()
        branch.add(value)
        return branch.hash.hexdigest()

    def _parts(self, value: Any) -> tuple[Any, ...]:
        """Return the values that stand for an object in the digest."""
        kind = type(value)
        if kind is list:
            return "list", *value
        if kind in (dict, MappingProxyType):
            return "dict", list(value), list(value.values())
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, type):
            return self._of_class(value)
        if isinstance(value, ModuleType):
            if self._is_users(value.__name__):
                self.modules[value.__name__] = value
            return "module", value.__name__
        if is_cached_function(value) or isinstance(value, staticmethod | classmethod):
            return kind, value.__wrapped__
        if isinstance(value, property):
            return kind, value.fget, value.fset, value.fdel
        if isinstance(value, cached_property):
            return kind, value.func
        if isinstance(value, enum.Enum):
            return kind, value.name, value.value
        if isinstance(value, Tensor):
            values = None if value.is_meta else value.detach().cpu().numpy()
            return kind, value.dtype.name, tuple(value.shape), value.requires_grad, values
        if any(value is generator for generator in _GLOBAL_GENERATORS):
            return (kind,)
        if kind is Topology and value.storage:
            return kind, value.with_storage(None), value.storage
        if kind is Topology and not value.notes and not value.library:
            return kind, value.fabric, value.gpu, value.name  # stored points are named by these
        if kind is GPU:
            value = nominal(value)  # a card's key does not depend on what its driver keeps
        if dataclasses.is_dataclass(value) and not self._is_users(kind.__module__):
            names = [field.name for field in dataclasses.fields(value)]
            added = ADDED_FIELDS.get(kind, ())
            return kind, *(getattr(value, name) for name in names if name not in added)
        return kind, *_pickled_parts(value)

    def _of_function(self, function: FunctionType) -> tuple[Any, ...]:
        code, module = function.__code__, function.__globals__.get("__name__")
        if not self._is_users(module):  # it may be a decorator's wrapper around the user's
            name = released_name(str(module), code.co_qualname)
            return "function", *name, *_contents(released_closure(function))
        for imported in bytecode.imports(code):
            _import_if_users(imported)
        scan = CodeScan(self._root)
        variables = [variable.get() for variable in scan.variables(function)]
        self._names |= scan.names
        modules = [owner for owner in scan.owners if isinstance(owner, ModuleType)]
        self.functions.append(function)
        self.strings.update(strings_in(variables))
        return "function", code, *variables, *modules

    def _of_class(self, cls: type) -> tuple[Any, ...]:
        if not self._is_users(cls.__module__):
            return "class", *released_name(cls.__module__, cls.__qualname__)
        members = [
            (name, value)
            for name, value in sorted(vars(cls).items())
            if hasattr(type(value), "__get__") or not name.startswith(("__", "_abc_"))
        ]
        return "class", cls.__name__, type(cls), cls.__bases__, members


def strings_in(value: Any, depth: int = 4) -> Iterator[str]:
    """Yield the short strings in a value, or near the top of its containers and attributes."""
    if isinstance(value, str):
        yield from [value] if len(value) <= 200 else []
    elif depth and not isinstance(value, type | ModuleType | FunctionType):
        held = getattr(value, "__dict__", None) or value
        items = held.values() if isinstance(held, dict) else held
        if isinstance(held, dict | list | tuple | set | frozenset) and len(held) <= 1000:
            for item in items:
                yield from strings_in(item, depth - 1)


def _pickled_parts(value: Any) -> tuple[Any, ...]:
    """Return what pickle would rebuild a value from, without its `cached_property` values."""
    try:
        parts = value.__reduce_ex__(4)
    except Exception:  # a lock or a file, say, which has no value to compare
        return ()
    if isinstance(parts, str):
        return getattr(value, "__module__", None), parts
    make, arguments = parts[:2]
    state, items, pairs = (*parts[2:], None, None, None)[:3]
    if added := ADDED_FIELDS.get(type(value)):
        arguments = arguments[: -len(added)]
    if type(state) is dict:
        renamed = RENAMED_ATTRIBUTES.get(type(value), {})
        bases = type(value).__mro__
        usual = {k: v for base in bases for k, v in ADDED_ATTRIBUTES.get(base, {}).items()}
        state = {
            renamed.get(name, name): item
            for name, item in state.items()
            if not isinstance(getattr(type(value), str(name), None), cached_property)
            if not (name in usual and type(item) is type(usual[name]) and item == usual[name])
        } or None
    return make, arguments, state, list(items or ()), list(pairs or ())


def _contents(cells: tuple[Any, ...]) -> list[Any]:
    contents = []
    for cell in cells:
        with suppress(ValueError):  # it is empty
            contents.append(cell.cell_contents)
    return contents


def _import_if_users(name: str) -> None:
    """Import a module of the user's, so that it counts even if only the workers would import it."""
    with suppress(ImportError, ValueError):  # each point will report it
        spec = importlib.util.find_spec(name.partition(".")[0])
        if spec and spec.has_location and is_users_file(spec.origin):
            importlib.import_module(name)
