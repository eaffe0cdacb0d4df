"""One rank's file of a checkpoint. On "meta", a shape and a dtype stand in for each tensor."""

from pathlib import Path
from typing import Any

import numpy as np

from simulators.tensors import dtypes, files
from simulators.tensors.devices import Device
from simulators.tensors.ops import creation
from simulators.tensors.tensor import Tensor
from simulators.utils.pytree import mapped

_SHAPE_ALONE = "(a tensor on meta)"


def write(contents: dict[str, Any], file: Path, has_values: bool) -> None:
    """Write the file, which takes no simulated time."""
    files.save(contents if has_values else mapped(_described, contents), file)


def read(file: Path, host: Device, has_values: bool) -> Any:
    """Return what `write` was given, with its tensors in the host's memory."""
    contents = files.load(file, host)
    return contents if has_values else _revived(contents, Device(host.name, "meta"))


def _described(x: Tensor) -> Any:
    return {_SHAPE_ALONE: (tuple(x.shape), x.dtype.name)} if x.is_meta else x


def _revived(value: Any, host: Device) -> Any:
    if isinstance(value, dict) and _SHAPE_ALONE in value:
        shape, dtype = value[_SHAPE_ALONE]
        # It is copied, from nothing, so that it takes as long as a tensor with values.
        zeros = np.broadcast_to(np.zeros((), dtypes.resolve(dtype)), shape)
        return creation.tensor(zeros, dtype, host)
    if isinstance(value, dict):
        return {key: _revived(item, host) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_revived(item, host) for item in value)
    return value
