"""The net beneath the isolation: finding and undoing changes to objects that ranks shared.

A rank has its own copy of what the program's code names. An object that it reaches in another way,
such as `globals()[name].append(x)`, is the original. So the user's objects are recorded before the
run and compared after it. The record is shallow and bounded, or a notebook with large variables
would slow every run down.
"""

import argparse
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from operator import is_
from queue import Queue, SimpleQueue
from threading import Event
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from simulators.arrays import Array, owner_of
from simulators.runtime.isolation.copies import ATOMS
from simulators.runtime.isolation.namespaces import entries_of
from simulators.runtime.isolation.variables import (
    Attribute,
    is_cached_function,
    is_users_cache,
    wrapped_by,
)
from simulators.tensors.tensor import Tensor

MOST_OBJECTS = 1000  # that are looked at inside the variables, nearest first
MOST_ITEMS = 1000  # of one container or array. Of a larger one, only a sample is recorded.

_MAPPINGS = (dict, defaultdict, OrderedDict, Counter)
_COLLECTIONS = (*_MAPPINGS, list, set, deque)
_PLAIN_BASES = ("builtins", "abc", "typing", "enum", "simulators")

Undo = Callable[[], bool | None]
"""Return None if an object is unchanged, and otherwise whether it could be put back as it was."""


class ObjectSnapshot:
    """Records the values in `namespaces`, which are dictionaries of globals, classes or functions.

    It also records the queues and events among the `uncopied` objects, through which ranks could
    talk as processes cannot. What ranks leave in those is not taken out again.
    """

    def __init__(
        self,
        namespaces: Iterable[Any],
        uncopied: Iterable[tuple[str, Any]],
        is_users: Callable[[str], bool],
    ) -> None:
        self._is_users = is_users
        self._records: list[tuple[str, Undo]] = [
            (name, partial(_notice_traffic, value, _traffic(value)))
            for name, value in uncopied
            if isinstance(value, Queue | SimpleQueue | Event)
        ]
        # These change for other reasons than the program, even if a variable refers to them.
        seen = {id(each) for each in (sys.modules, sys.path, sys.argv, sys.stdout, sys.stderr)}
        namespaces = list(namespaces)
        seen.update(id(entries_of(owner)) for owner in namespaces)
        waiting = deque(chain.from_iterable(map(_variables, namespaces)))
        room = MOST_OBJECTS
        while waiting:
            name, value = waiting.popleft()
            if type(value) not in ATOMS and id(value) not in seen:
                seen.add(id(value))
                parts = islice(self._record(name, value), MOST_ITEMS // 10)
                inside = [(name, part) for part in parts if type(part) not in ATOMS and room > 0]
                waiting += inside
                room -= len(inside)

    def undo(self) -> dict[str, bool]:
        """Put back what has changed. For each such variable, say whether that was possible."""
        changed: dict[str, bool] = {}
        for name, undo in self._records:
            if (is_undone := undo()) is not None:
                changed[name] = is_undone and changed.get(name, True)
        self._records.clear()
        return changed

    def _record(self, name: str, value: Any) -> Iterable[Any]:
        """Record one object, and give the objects inside it."""
        kind = type(value)  # `isinstance` would ask a proxy for its class, and so run its code

        def keep(undo: Callable[..., bool | None], *arguments: Any) -> None:
            self._records.append((name, partial(undo, *arguments)))

        if kind in _COLLECTIONS:
            keep(_undo_collection, value, len(value), _first_items(value))
            return list(islice(value.values() if kind in _MAPPINGS else value, MOST_ITEMS // 10))
        if kind is tuple:
            return value  # type: ignore[no-any-return]
        if kind is np.ndarray and _is_private(value):
            keep(_undo_array, value, _sample(value))
        elif issubclass(kind, Tensor):
            return list(value._storage.parts) if value._storage.kind else [value._storage.array]
        elif is_cached_function(value) and is_users_cache(value, self._is_users):
            keep(_undo_cache, value, value.cache_info())
        elif kind is FunctionType and self._is_users(value.__globals__.get("__name__")):
            cells = [Attribute(name, cell, "cell_contents") for cell in value.__closure__ or ()]
            for cell in cells:
                keep(_undo_assignment, cell, cell.get())
            held = [value.__defaults__, value.__kwdefaults__, vars(value)]
            return [*(cell.get() for cell in cells), *filter(None, held)]
        elif kind in (staticmethod, classmethod, property):
            return wrapped_by(value)
        elif self._is_plain(kind) and hasattr(value, "__dict__"):
            return [vars(value)]
        return ()

    def _is_plain(self, kind: type) -> bool:
        """An object of a library's class, or of one derived from it, may change on its own."""
        if kind in (SimpleNamespace, argparse.Namespace):
            return True
        modules = [str(base.__module__) for base in kind.__mro__]
        return (
            self._is_users(modules[0])
            and not issubclass(kind, type)
            and all(self._is_users(m) or m.partition(".")[0] in _PLAIN_BASES for m in modules)
        )


def _variables(owner: Any) -> Iterator[tuple[str, Any]]:
    prefix = "" if isinstance(owner, dict) else f"{owner.__name__}."
    for name, value in list(entries_of(owner).items()):
        # Python keeps its own records under `__dunder__` names, and `enum` under `_sunder_` ones.
        if isinstance(name, str) and not (name.startswith("_") and name.endswith("_")):
            yield f"`{prefix}{name}`", value


def _first_items(collection: Any) -> list[Any]:
    """Of a mapping, keys and values alternate."""
    if isinstance(collection, dict):
        return list(chain.from_iterable(islice(collection.items(), MOST_ITEMS)))
    return list(islice(collection, MOST_ITEMS))


def _undo_collection(collection: Any, length: int, items: list[Any]) -> bool | None:
    begins_alike = len(collection) >= length and all(map(is_, _first_items(collection), items))
    if begins_alike and len(collection) == length:
        return None
    if length <= MOST_ITEMS:
        collection.clear()
        if isinstance(collection, dict):
            collection.update(dict(zip(items[::2], items[1::2], strict=True)))
        else:
            (collection.update if isinstance(collection, set) else collection.extend)(items)
        return True
    if not begins_alike or isinstance(collection, set):
        return False
    while len(collection) > length:  # it seems only to have grown
        (collection.popitem if isinstance(collection, dict) else collection.pop)()
    return True


def _is_private(array: Array) -> bool:
    """Processes would share an array that is mapped from a file or from shared memory."""
    is_numeric = not array.dtype.hasobject and array.dtype.kind != "T"
    return is_numeric and array.flags.writeable and isinstance(owner_of(array), np.ndarray)


def _sample(array: Array) -> bytes:
    if array.size <= MOST_ITEMS:
        return array.tobytes()
    return array.flat[:: array.size // 64].tobytes()


def _undo_array(array: Array, sample: bytes) -> bool | None:
    if _sample(array) == sample:
        return None
    if is_whole := array.flags.writeable and len(sample) == array.nbytes:
        array[...] = np.frombuffer(sample, array.dtype).reshape(array.shape)
    return is_whole


def _undo_cache(function: Any, before: Any) -> bool | None:
    now = function.cache_info()
    if now.misses == before.misses:
        return None
    function.cache_clear()
    return True if now.hits > before.hits else None  # with no hit, no rank got another's result


def _traffic(channel: Any) -> object:
    if isinstance(channel, Event):
        return channel.is_set()
    return channel.qsize(), getattr(channel, "unfinished_tasks", None)


def _notice_traffic(channel: Any, before: object) -> bool | None:
    return None if _traffic(channel) == before else False


def _undo_assignment(variable: Attribute, original: Any) -> bool | None:
    if variable.get() is original:
        return None
    variable.set(original)
    return True
