"""cloudpickle, extended for the values that it would refuse or change."""

import io
import marshal
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache
from types import CellType, CodeType, TracebackType
from typing import Any

import cloudpickle
import numpy as np
from tblib import pickling_support

from simulators.backends.remote import arrays
from simulators.runtime.isolation.variables import Member, is_cached_function

BufferCallback = Callable[[pickle.PickleBuffer], bool]
_IMMUTABLE_TYPE = 1 << 8  # CPython's flag of a class that no `class` statement made


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Code keeps its file's name, an array its strides, and an error its traceback and cause."""

    def __init__(self, stream: io.BytesIO, buffer_callback: BufferCallback | None = None) -> None:
        super().__init__(stream, protocol=5, buffer_callback=buffer_callback)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return arrays.reduce_alone(value)
        if isinstance(value, np.dtype) and value.isbuiltin == 1:
            return np.dtype, (value.char,)  # which gives NumPy's own object, and not a copy
        if isinstance(value, BaseException | TracebackType):
            return reduce_error(value)
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, CellType):
            return _reduce_cell(value)
        if type(value) is cached_property:  # which holds a lock until Python 3.12
            return cached_property, (value.func,), {"attrname": value.attrname}
        if is_cached_function(value) and not self.is_importable(value.__module__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        recipe = super().reducer_override(value)
        is_in_full = recipe is not NotImplemented and len(recipe) > 2
        return _reduce_class(value, *recipe) if is_in_full and isinstance(value, type) else recipe

    def is_importable(self, module: str) -> bool:
        """Whether the other process can be left to import this module."""
        return module in sys.modules and module != "__main__"


def reduce_error(value: BaseException | TracebackType) -> Any:
    """Return pickle's recipe for an error with its traceback and cause, or for a traceback."""
    if isinstance(value, TracebackType):
        return pickling_support.pickle_traceback(value)
    if type(value).__module__ != "builtins":
        return pickling_support.pickle_exception(value)
    # tblib would skip the constructor, and lose the text of a UnicodeError.
    kind, arguments, *state = tuple(value.__reduce__())
    links = value.__cause__, value.__traceback__, value.__context__
    rebuild = pickling_support.unpickle_exception
    return rebuild, (kind, arguments, *links, value.__suppress_context__), *state


def keeping_interned(value: Any) -> Any:
    """A name in a variable is one object with the same name in the code, and must arrive as one.

    Pickle writes one object only once, so this decides the size of an object collective.
    """
    is_name = type(value) is str and value.isidentifier() and len(value) < 100
    return _Interned(value) if is_name and sys.intern(value) is value else value


@dataclass
class _Interned:
    """Arrives as Python's one copy of the text."""

    text: str

    def __reduce__(self) -> tuple[Any, ...]:
        return sys.intern, (self.text,)


def _reduce_class(cls: type, make: Any, arguments: Any, state: Any, *_: Any) -> tuple[Any, ...]:
    """Add what cloudpickle leaves out: the full name, slots, and all about an enum's members."""
    if cls.__flags__ & _IMMUTABLE_TYPE:
        raise pickle.PicklingError(f"{cls} is compiled, and cannot be imported by its name.")
    attributes, members = state[0], {}
    attributes["__qualname__"] = cls.__qualname__
    if issubclass(cls, Enum):
        values = {name: member.value for name, member in cls.__members__.items()}
        members = {name: vars(member) for name, member in cls.__members__.items()}
        arguments = (*arguments[:3], values, *arguments[4:])
        for name in members:  # an alias is made with the members, and cannot be set later
            attributes.pop(name, None)
    elif "__slots__" in vars(cls) and not issubclass(cls, tuple):  # NamedTuple sets its own
        arguments[3]["__slots__"] = vars(cls)["__slots__"]
    return make, arguments, (attributes, members), None, None, _fill_class


def _fill_class(cls: Any, parts: tuple[dict[str, Any], dict[str, dict[str, Any]]]) -> None:
    """cloudpickle would assign through the metaclass, which may refuse or count that."""
    attributes, members = parts
    for subclass in attributes.pop("_abc_impl", ()):
        cls.register(subclass)
    attributes.pop("__module__", None)  # it has that, and setting it deletes `__firstlineno__`
    for name, value in attributes.items():
        Member.of(cls, name).set(value)
    for name, own in members.items():
        vars(cls[name]).update(own)


def _reduce_cell(cell: CellType) -> Any:
    """A cell is filled after it is made, since it may hold the function that it belongs to."""
    try:
        return _empty_cell, (), (keeping_interned(cell.cell_contents),), None, None, _fill_cell
    except ValueError:
        return _empty_cell, ()


def _empty_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: tuple[Any]) -> None:
    (cell.cell_contents,) = contents


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)
