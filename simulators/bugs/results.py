"""What a rank returned, in a few words, and how that differs from what it returned before."""

import inspect
import reprlib
from collections import OrderedDict
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np

from simulators import dist, nn
from simulators.errors import SimulatorError
from simulators.tensors.special import SpecialTensor
from simulators.tensors.tensor import Tensor

DIGITS, MOST_DIGITS = 4, 17  # the last digits differ from CPU to CPU, so they show only if needed
MOST_ELEMENTS, MOST_LETTERS, MOST_DEPTH = 4, 80, 50
OTHER_PARTS = "it has other parts"

Leaf = tuple[str, Any]  # the way to a value, such as "['loss'][3]", and the value


class ShortRepr(reprlib.Repr):
    """A `repr` that is short and holds no address, so that it is the same in every run."""

    def repr1(self, x: Any, level: int) -> str:
        """Show a tensor or an array by its first few elements."""
        if not isinstance(plain := _plain(x), np.ndarray):
            return (
                plain
                if isinstance(x, Tensor) and isinstance(plain, str)
                else super().repr1(plain, level)
            )
        texts = [_number(element) for element in plain.flat[:MOST_ELEMENTS]]
        rest = f", … of {plain.size:,}" if plain.size > MOST_ELEMENTS else ""
        return f"[{', '.join(texts)}{rest}]" if plain.ndim else texts[0]

    def repr_int(self, x: int, level: int) -> str:
        """Leave out the digits of a huge integer, which Python refuses to convert."""
        return super().repr_int(x, level) if x.bit_length() < 1000 else "<int>"

    def repr_instance(self, x: Any, level: int) -> str:
        """Show a subclass of a container as that container, and other objects by their class."""
        if isinstance(x, dict | list | tuple):  # such as a state_dict
            kind = next(kind for kind in (dict, list, tuple) if isinstance(x, kind))
            return self.repr1(kind(x), level)
        if x is None or isinstance(x, bool | bytes | range):
            return super().repr_instance(x, level)
        return f"<{type(x).__name__}>"


def shown(result: Any) -> str:
    """Describe a result in at most `MOST_LETTERS` characters."""
    text = ShortRepr().repr(result)
    return text if len(text) <= MOST_LETTERS else f"{text[: MOST_LETTERS - 1]}…"


def difference(healthy: Any, faulty: Any, ignores_rounding: bool = False) -> str | None:
    """Describe the first place at which two results differ, or return None. NaN equals NaN."""
    for before, after in zip_longest(_leaves(healthy, {}), _leaves(faulty, {})):
        if before is None or after is None or before[0] != after[0]:
            return OTHER_PARTS
        if change := _change(before[1], after[1], ignores_rounding):
            index, words = change
            place = before[0] + index
            if not place and shown(healthy) != shown(faulty):
                return "differs"  # the two values, side by side, say the rest
            return f"{place or 'it'} is {words}"
    return None


def _change(old: Any, new: Any, ignores_rounding: bool) -> tuple[str, str] | None:
    """Return the index of the first element that differs, and its two values in words."""
    if not (isinstance(old, np.ndarray) and isinstance(new, np.ndarray)):
        is_same = type(old) is type(new) and old == new
        return None if is_same else ("", f"{shown(new)}, not {shown(old)}")
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return "", f"{new.dtype} {new.shape}, not {old.dtype} {old.shape}"
    if not len(changed := np.argwhere((old != new) & ((old == old) | (new == new)))):
        return None
    if ignores_rounding and _differ_by_rounding(old, new):
        return None
    index = tuple(changed[0].tolist())
    digits = DIGITS
    while digits < MOST_DIGITS and _number(old[index], digits) == _number(new[index], digits):
        digits += 1
    words = f"{_number(new[index], digits)}, not {_number(old[index], digits)}"
    more = f"; {len(changed):,} of {old.size:,} differ" if len(changed) > 1 else ""
    return str(list(index)) if index else "", words + more


def _differ_by_rounding(old: Any, new: Any) -> bool:
    """Return whether two arrays of floats are as near as sums in another order would leave them."""
    if old.dtype.kind in "biuSU":
        return False
    precision = {2: 1e-2, 4: 1e-5}.get(old.real.itemsize, 1e-11)
    old, new = old.astype(complex), new.astype(complex)
    scale = np.abs(old[np.isfinite(old)]).max(initial=0)
    return np.allclose(new, old, rtol=0, atol=precision * scale, equal_nan=True)


def _leaves(value: Any, seen: dict[int, Any], place: str = "", depth: int = 0) -> Iterator[Leaf]:
    """Yield every number and text in a value. An object that occurs twice is visited once."""
    if isinstance(plain := _plain(value), np.ndarray | int | str | bytes | None):
        yield place, plain
    elif depth < MOST_DEPTH and (isinstance(plain, tuple) or id(plain) not in seen):
        seen[id(plain)] = plain
        for step, part in _parts(plain):
            yield from _leaves(part, seen, place + step, depth + 1)


def _parts(value: Any) -> list[Leaf]:
    """List the parts of a container, or those that `pickle` would save of another object."""
    if isinstance(value, dict):
        # As for `==`, the order in which a plain dict was filled makes no difference.
        keys = value if isinstance(value, OrderedDict) else sorted(value, key=_sort_key)
        return [(f"[{shown(key)}]", value[key]) for key in keys]
    if isinstance(value, list | tuple):
        return [(f"[{index}]", part) for index, part in enumerate(value)]
    if isinstance(value, set | frozenset):
        return [("", part) for part in sorted(value, key=_sort_key)]
    if isinstance(value, type) or inspect.isroutine(value):
        return [("", value.__name__)]
    if isinstance(value, nn.Module):  # whose hooks and caches are no part of what it has learnt
        tensors = [*value.named_parameters(), *value.named_buffers()]
        gradients = [(f".{name}.grad", tensor.grad) for name, tensor in tensors]
        return [*((f".{name}", tensor) for name, tensor in tensors), *gradients]
    if isinstance(value, dist.Work):  # which leads to the whole run
        return [("", repr(value))]
    try:
        _, arguments, *rest = value.__reduce_ex__(4)
    except Exception:  # such as a generator, which does not show what it holds
        return [("", type(value).__name__)]
    state, *items = [*rest, None][:3]
    named = state if isinstance(state, dict) else {"": state}
    parts = [(f".{name}".rstrip("."), part) for name, part in named.items()]
    return [*parts, ("", arguments), *(("", list(each)) for each in items if each is not None)]


def _sort_key(key: Any) -> str:
    """Sort keys of any mixed types. `shown` would cut long texts down to the same few letters."""
    return key if isinstance(key, str) else shown(key)


def _plain(value: Any) -> Any:
    """Turn tensors and floats into NumPy arrays, so that all are compared and shown alike."""
    if isinstance(value, SpecialTensor):
        return value._storage.parts
    if hasattr(type(value), "__torch_function__") and not value.is_meta:  # its pickle has addresses
        return np.asarray(value.detach().to_dense().tolist())
    if isinstance(value, Tensor):
        try:
            return value.detach().numpy()
        except SimulatorError:  # it is on "meta", or was the output of an aborted call
            return f"{value.dtype} {value.shape} with no values"
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.tolist()
    return (
        np.asarray(value) if isinstance(value, float | complex | np.generic | np.ndarray) else value
    )


def _number(value: Any, digits: int = DIGITS) -> str:
    value = value.item()
    return f"{value:.{digits}g}" if isinstance(value, float | complex) else repr(value)
