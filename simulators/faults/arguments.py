"""Checking and converting the arguments of faults and triggers, which are known by their names."""

import copy
import math
from dataclasses import MISSING, dataclass, fields
from numbers import Real
from typing import Any, TypeVar

from simulators import phrases, units

CALLS = (
    "all_reduce", "reduce_scatter", "reduce", "all_gather", "gather", "broadcast", "scatter",
    "all_to_all", "barrier", "send", "recv", "new_group", "shrink_group", "write", "read",
)  # fmt: skip
"""What `OnCall` can wait for. Each takes in its variants: "send" is `isend` too."""


@dataclass(frozen=True, repr=False)
class CheckedArguments:
    """A frozen dataclass that checks its fields when it is made, and whose repr makes it again.

    A field's name says what it holds. For example, `duration` is always a positive time, and is
    converted to seconds. Fields with names that `_PARSERS` lacks are left as they are.
    """

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in _PARSERS and not (value is None and field.default is None):
                what = f"{type(self).__name__}'s {field.name}"
                object.__setattr__(self, field.name, _PARSERS[field.name](value, what))

    def __repr__(self) -> str:
        shown = [
            f"{value!r}"
            if field.default is MISSING and not field.kw_only
            else f"{field.name}={value!r}"
            for field in sorted(fields(self), key=lambda field: bool(field.kw_only))
            if (value := getattr(self, field.name)) != field.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


class Trigger(CheckedArguments):
    """The base of the events that can start a fault, in place of a time."""


Checked = TypeVar("Checked", bound=CheckedArguments)


def changed(original: Checked, **values: object) -> Checked:
    """Return a copy with other values, which must be checked and converted already.

    `dataclasses.replace` would not serve for a subclass that has an `__init__` of its own.
    """
    result = copy.copy(original)
    vars(result).update(values)
    return result


def _moment(value: Any, what: str) -> Any:
    return value if isinstance(value, Trigger) else units.seconds(value, what)


def _period(value: Any, what: str) -> float:
    if (seconds := units.seconds(value, what)) == 0:
        raise ValueError(f"{what} must be longer than 0.")
    return seconds


def _count(value: Any, what: str) -> int:
    if (count := units.whole(value, what)) < 0:
        raise ValueError(f"{what} counts from 0, so it cannot be {count}.")
    return count


def _ranks(value: Any, what: str) -> tuple[int, ...]:
    if not hasattr(value, "__iter__") or isinstance(value, str):
        raise TypeError(f"{what} must be a list of ranks, such as [0, 1], not {value!r}.")
    if not (ranks := {units.whole(rank, f"Each of {what}") for rank in value}):
        raise ValueError(f"{what} must have at least one rank.")
    return tuple(sorted(ranks))


def _op(value: Any, what: str) -> str:
    if value not in CALLS:
        raise ValueError(f"{what} is {value!r}, which is no call. {phrases.choices(value, CALLS)}")
    return str(value)


def _endpoint(value: Any, what: str) -> int | str:
    return value if isinstance(value, str) else units.whole(value, what)


def _between(low: float, high: float, meaning: str) -> Any:
    def read(value: Any, what: str) -> float:
        """Return the value as a float, if it is a number in the range."""
        if not isinstance(value, Real) or isinstance(value, bool):
            raise TypeError(f"{what} must be a number, not {value!r}.")
        if not low <= float(value) < high:
            raise ValueError(f"{what} must be {meaning}, not {value}.")
        return float(value)

    return read


_PARSERS = {
    **dict.fromkeys(("rank", "src", "dst", "seed"), units.whole),
    **dict.fromkeys(("duration", "by", "mtbf"), _period),
    **dict.fromkeys(("nth", "element", "bit"), _count),
    **dict.fromkeys(("a", "b"), _endpoint),
    "at": _moment,
    "ranks": _ranks,
    "op": _op,
    "memory": units.size,
    "slowdown": _between(1, math.inf, "1 or more, and finite: 2 is half the speed"),
    "spread": _between(0, math.inf, "0 or more"),
    "keep": _between(0, 1, "a fraction from 0 up to 1"),
}
