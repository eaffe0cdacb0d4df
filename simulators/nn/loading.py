"""Loading a `state_dict`: everything is checked before anything is copied."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from simulators.autograd.modes import no_grad
from simulators.errors import DataError, InvalidOperation, ShapeMismatch
from simulators.tensors import dtypes
from simulators.tensors.execute import readable
from simulators.tensors.shapes import Shape
from simulators.tensors.special import SpecialTensor
from simulators.tensors.tensor import Tensor

SHOWN = 5  # keys in a message


class Keys(NamedTuple):
    """The names that only the model has, and those that only the `state_dict` has."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"Keys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


def load(targets: Mapping[str, Tensor], state: Mapping[str, Any], strict: bool) -> Keys:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"load_state_dict needs a dict, not {type(state).__name__}. Pass other.state_dict(), "
            "or sim.load(path)."
        )
    keys = Keys([k for k in targets if k not in state], [k for k in state if k not in targets])
    if strict and any(keys):
        raise InvalidOperation(_disagreement(keys))
    shared = [key for key in targets if key in state]
    for key in shared:
        check(key, targets[key].shape, targets[key].is_meta, state[key])
    with no_grad():
        for key in shared:
            targets[key].copy_(state[key])
    return keys


def check(key: str, shape: Shape, for_meta: bool, value: Any) -> None:
    """Raise unless `value` can be copied into a tensor of this shape."""
    if not isinstance(value, Tensor | np.ndarray | np.generic):
        raise TypeError(f"{key!r} must be a tensor or a NumPy array, not {type(value).__name__}.")
    dtypes.resolve(value.dtype)
    if value.shape != shape:
        raise ShapeMismatch(
            shape,
            value.shape,
            message=f"{key!r} has shape {shape} in the model, but {value.shape} in the "
            "state_dict. Build the model with the sizes that it was saved with.",
        )
    if isinstance(value, SpecialTensor):
        value = value._storage.parts[0]
    if isinstance(value, Tensor) and readable(value) is None and not for_meta:
        raise DataError(f"{key!r} is on 'meta' in the state_dict, so it has no values to load.")


def _disagreement(keys: Keys) -> str:
    story = "The state_dict is not this model's."
    for verb, names in zip(("It lacks", "The model has no"), keys, strict=True):
        if names:
            rest = f" and {len(names) - SHOWN} more" if len(names) > SHOWN else ""
            story += f" {verb} {', '.join(map(repr, names[:SHOWN]))}{rest}."
    wrapped = {f"module.{key}" for key in keys.missing_keys} & set(keys.unexpected_keys)
    if wrapped:
        return f"{story} It was saved from a wrapper: save wrapper.module.state_dict() instead."
    return f"{story} With strict=False, the keys that match are loaded."
