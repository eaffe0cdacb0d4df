"""Sending a value to another process, together with the user's code that it needs.

Sent by name, a function from the user's file could not be imported on another machine, and would
run as it was when a worker first imported that file. So each `load` builds new copies of the
user's modules, with the values that their globals have now, and the functions belong to those.
"""

import io
import os
import pickle
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from simulators.arrays import owner_of
from simulators.backends.remote import arrays, modules
from simulators.backends.remote.pickler import Pickler, keeping_interned
from simulators.backends.remote.references import (
    References,
    find_users_module,
    is_plain_import,
    is_python_module_of_users,
    with_parents,
)
from simulators.code_origin import is_users_file
from simulators.runtime.isolation.copies import ATOMS
from simulators.runtime.isolation.indirect import LARGE_PACKAGE
from simulators.runtime.isolation.variables import is_cached_function

_REGISTRY = threading.Lock()  # cloudpickle has one for the whole process
_PLAIN_DATA = ATOMS | {tuple, list, dict, set, np.ndarray}
_HISTORY = {"In", "Out"}  # a notebook's record of all its cells
# An empty module is made with these, or they belong to this process's import system.
_NOT_SENT = {
    "__builtins__", "__cached__", "__file__", "__loader__", "__name__", "__package__", "__path__",
    "__spec__", "__warningregistry__",
}  # fmt: skip


class PickledCode(NamedTuple):
    """A value in the form in which it travels, with the user's code and globals that it needs."""

    data: bytes
    buffers: list[memoryview]  # the memory of large arrays, which is not copied into `data`
    code: list[Any]  # the classes, functions and modules that came up, in the order of `load`


def dump(value: Any, is_large: Callable[[memoryview], bool] = lambda _: False) -> PickledCode:
    """Try to send every global, then those that can be pickled, and then only modules' names."""
    with suppress(Exception):
        return _Shipper(is_large).ship(value)
    with suppress(Exception):
        return _Shipper(is_large, tests_globals=True).ship(value)
    return _Shipper(is_large, tests_globals=True, copies_modules=False).ship(value)


def load(data: Any, buffers: Sequence[Any] = ()) -> tuple[Any, list[Any], modules.Modules]:
    """Return the value, the copies of its `code`, and the modules to install while that runs."""
    unpickler = pickle.Unpickler(io.BytesIO(data), buffers=buffers)
    copies = modules.Modules({}, unpickler.load())
    copies.forget_listings()
    with copies.installed():
        value = unpickler.load()
        while entries := unpickler.load():
            for module, name, entry in entries:
                vars(module)[name] = entry
        by_name, gaps, code = unpickler.load()
    copies.by_name |= by_name
    with copies.installed():
        for module, missing, is_needed in gaps:
            if is_needed:
                modules.complete_from_file(module)
            else:
                modules.supply_on_demand(module, missing)
    return value, code, copies


@dataclass(eq=False)
class _ModuleGlobals:
    """The globals of one of the user's modules, scripts or notebooks. They arrive as a module."""

    entries: dict[str, Any]
    is_whole: bool = False  # the code has the module itself, and so may ask it for anything
    wanted: set[str] = field(default_factory=set)  # names that are yet to be sent
    sent: set[str] = field(default_factory=set)
    refused: set[str] = field(default_factory=set)  # those that cannot be pickled

    @property
    def name(self) -> str:
        return str(self.entries.get("__name__"))

    @property
    def is_imported(self) -> bool:
        return getattr(sys.modules.get(self.name), "__dict__", None) is self.entries

    @property
    def has_file(self) -> bool:
        """A script's file does not count, since running it would start the job again."""
        return self.name != "__main__" and bool(self.entries.get("__file__"))

    def __reduce__(self) -> tuple[Any, ...]:
        file, package, path = map(self.entries.get, ("__file__", "__package__", "__path__"))
        return modules.empty_module, (self.name, file, package, path and list(path))


@dataclass
class _Globals:
    """Arrives as the dictionary of the namespace's module."""

    namespace: _ModuleGlobals

    def __reduce__(self) -> tuple[Any, ...]:
        return vars, (self.namespace,)


class _Shipper(Pickler):
    """Pickles a value, and then the globals that its code may ask for."""

    def __init__(
        self,
        is_large: Callable[[memoryview], bool],
        tests_globals: bool = False,
        copies_modules: bool = True,
    ) -> None:
        buffers: list[memoryview] = []

        def set_aside(buffer: pickle.PickleBuffer) -> bool:
            if large := is_large(buffer.raw()):
                buffers.append(buffer.raw())
            return not large

        self._stream, self._buffers = io.BytesIO(), buffers
        super().__init__(self._stream, set_aside)
        self._tests_globals, self._copies_modules = tests_globals, copies_modules
        self._namespaces: dict[int, _ModuleGlobals] = {}
        self._references = References()
        self._code: list[Any] = []
        self._arrays: set[int] = set()

    def ship(self, value: Any) -> PickledCode:
        folders = [os.path.abspath(folder) for folder in sys.path]
        with _own_registry():
            self.dump([folder for folder in folders if is_users_file(folder + os.sep)])
            self.dump(value)
            while entries := self._next_entries():  # each may bring more code, which needs more
                self.dump(entries)
            self.dump([])
            namespaces, code = list(self._namespaces.values()), list(self._code)
            by_name = {each.name: each for each in namespaces if each.is_imported}
            self.dump((by_name, [self._gap(each) for each in namespaces if each.has_file], code))
        return PickledCode(self._stream.getvalue(), self._buffers, code)

    def is_importable(self, module: str) -> bool:
        is_copied = self._copies_modules and is_python_module_of_users(sys.modules.get(module))
        return super().is_importable(module) and not is_copied

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            self._arrays.add(id(value))
            return arrays.reduce_with_base(value, id(owner_of(value)) in self._arrays)
        if isinstance(value, ModuleType) and self._is_copied(vars(value)):
            self._code.append(value)
            (namespace := self._namespace(vars(value))).is_whole = True
            return _same, (namespace,)
        is_code = isinstance(value, FunctionType | type)
        if is_code or is_cached_function(value):
            self._keep_name(value)
        recipe = super().reducer_override(value)
        self._code += [value] if is_code else []
        if not is_code or recipe is NotImplemented or len(recipe) == 2:  # it goes by name
            return recipe
        if isinstance(value, type):
            # With its tracking id, cloudpickle would overwrite the class that a worker had before.
            make, (*arguments, _tracking_id, extra), *rest = recipe
            return make, (*arguments, None, extra), *rest
        return self._of_function(value, *recipe)

    def _keep_name(self, code: Any) -> None:
        """Send a class or function in full, and let `pickle` find it by name at the other end."""
        module = sys.modules.get(code.__module__)
        if module and not self.is_importable(code.__module__):
            cloudpickle.register_pickle_by_value(module)
            name = getattr(code, "__qualname__", "")
            if "<" not in name:
                self._namespace(vars(module)).wanted.add(name.partition(".")[0])

    def _of_function(
        self, function: FunctionType, make: Any, arguments: Any, state: Any, *rest: Any
    ) -> tuple[Any, ...]:
        """cloudpickle would give the function globals and closure cells of its own."""
        code, globals_, name, defaults, _ = arguments
        if self._is_copied(function.__globals__):
            self._references.add(code, function.__globals__.get("__package__"))
            globals_ = _Globals(namespace := self._namespace(function.__globals__))
            used = state[1]["__globals__"]
            state[1]["__globals__"] = {
                key: keeping_interned(used[key]) for key in used if self._sends(namespace, key)
            }
        return make, (code, globals_, name, defaults, function.__closure__), state, *rest

    def _is_copied(self, entries: dict[str, Any]) -> bool:
        return not self.is_importable(str(entries.get("__name__")))

    def _namespace(self, entries: dict[str, Any]) -> _ModuleGlobals:
        if id(entries) not in self._namespaces:
            namespace = self._namespaces[id(entries)] = _ModuleGlobals(entries)
            parent = namespace.name.rpartition(".")[0]
            if namespace.is_imported and not self.is_importable(parent) and parent in sys.modules:
                self._namespace(vars(sys.modules[parent]))
        return self._namespaces[id(entries)]

    def _sends(self, namespace: _ModuleGlobals, name: str, is_a_guess: bool = False) -> bool:
        """Whether a global is sent. If not, it is left out or made from the module's file."""
        is_new = name not in namespace.sent and name not in namespace.refused
        if is_new and namespace.has_file and not _can_be_rebuilt(namespace.entries[name]):
            namespace.refused.add(name)
        elif is_new and self._tests_globals and (is_a_guess or namespace.has_file):
            try:
                _TrialPickler(lambda _: True, False, self._copies_modules).dump(
                    namespace.entries[name]
                )
            except Exception:
                namespace.refused.add(name)
        if name in namespace.refused and (is_a_guess or namespace.has_file):
            return False
        namespace.sent.add(name)
        return True

    def _next_entries(self) -> list[tuple[_ModuleGlobals, str, Any]]:
        for name in self._importable_by_the_code():
            if name in sys.modules and not self.is_importable(name):
                self._namespace(vars(sys.modules[name])).is_whole = True
        return [
            (namespace, name, keeping_interned(namespace.entries[name]))
            for namespace in list(self._namespaces.values())
            for name in self._names_due(namespace)
            if name not in namespace.sent and self._sends(namespace, name, is_a_guess=True)
        ]

    def _importable_by_the_code(self) -> list[str]:
        """A computed name may mean any module, and one that is not yet imported may import any."""
        references = self._references
        names = sorted(references.imports)
        if references.imports_by_string or any(
            name not in sys.modules and find_users_module(name) for name in names
        ):
            users = [
                name for name, each in sys.modules.copy().items() if is_plain_import(name, each)
            ]
            sizes = Counter(with_parents(name)[0] for name in sys.modules.copy())
            named = {with_parents(text)[0] for text in (*references.strings, *names)}
            small = {package for package, size in sizes.items() if size <= LARGE_PACKAGE}
            names += [name for name in users if with_parents(name)[0] in small | named]
        return names

    def _names_due(self, namespace: _ModuleGlobals) -> list[str]:
        entries, references = namespace.entries.copy(), self._references
        by_string = references.reads_globals_by_string
        if namespace.name != "__main__" and (namespace.is_whole or by_string):
            return [name for name in entries if name not in _NOT_SENT]
        names = namespace.wanted | (references.names if namespace.is_whole else set())
        if by_string or (namespace.is_whole and references.looks_up_by_string):
            names.update(references.likely_globals(entries))
            plain = {name for name, value in entries.items() if type(value) in _PLAIN_DATA}
            names.update(name for name in plain - _HISTORY if name[:1] != "_")
        return [name for name in entries if name in names and name not in _NOT_SENT]

    def _gap(self, namespace: _ModuleGlobals) -> tuple[_ModuleGlobals, set[str], bool]:
        """The globals that were not sent, and whether the code names one of those."""
        missing = namespace.entries.keys() - namespace.sent - _NOT_SENT
        return namespace, missing, bool(namespace.refused & self._references.names)


class _TrialPickler(_Shipper):
    """Tries whether one value can be pickled, apart from the globals that its functions use."""

    def _sends(self, namespace: _ModuleGlobals, name: str, is_a_guess: bool = False) -> bool:
        return False


def _can_be_rebuilt(value: Any) -> bool:
    """Return False for a value that pickle writes but cannot read back, such as `np.finfo`."""
    if type(value) in ATOMS:
        return True
    kept: list[Any] = []  # code and arrays are neither in doubt nor cheap, so they are set aside

    def set_aside(part: Any) -> int | None:
        if not isinstance(part, FunctionType | type | ModuleType | np.ndarray):
            return None
        kept.append(part)
        return len(kept) - 1

    class TrialUnpickler(pickle.Unpickler):
        """Takes what was set aside from `kept`."""

        def persistent_load(self, place: int) -> Any:
            return kept[place]

    pickler = Pickler(stream := io.BytesIO())
    pickler.persistent_id = set_aside
    try:
        pickler.dump(value)
        TrialUnpickler(io.BytesIO(stream.getvalue())).load()
    except Exception:
        return False
    return True


@contextmanager
def _own_registry() -> Iterator[None]:
    with _REGISTRY:
        before = cloudpickle.list_registry_pickle_by_value()
        try:
            yield
        finally:
            for name in cloudpickle.list_registry_pickle_by_value() - before:
                cloudpickle.unregister_pickle_by_value(sys.modules[name])


def _same(module: ModuleType) -> ModuleType:
    return module
