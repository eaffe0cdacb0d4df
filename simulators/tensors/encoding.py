"""Python values as JSON with arrays on the side. Nothing here can run code when it is read."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulators.tensors.dtypes import bfloat16
from simulators.tensors.ops.creation import as_tensor, empty
from simulators.tensors.special import SpecialTensor
from simulators.tensors.tensor import Tensor

Place = tuple[Any, ...]
"""The keys and indices that lead to a value."""

_COLLECTIONS: dict[str, Callable[[Any], Any]] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset)
}


class Unkeepable(Exception):
    """The value is not plain data. The message is the name of its type.

    `advice` says what to keep instead, if the type has advice of its own.
    """

    def __init__(self, kind: str, place: Place = (), advice: str | None = None) -> None:
        super().__init__(kind)
        self.place, self.advice = place, advice


class Arrays(bytearray):
    """The arrays of one file, end to end.

    They are not a tensor each, because safetensors lacks some of NumPy's dtypes, and limits its
    header to about a million tensors, which a list of losses from every rank can exceed.
    """

    def put(self, array: NDArray[Any], place: Place = ()) -> list[Any]:
        """Append an array's bytes, and return the offset, dtype and shape that `take` needs."""
        if array.dtype != bfloat16 and array.dtype.kind not in "biufcSUMm":
            raise Unkeepable(f"ndarray of {array.dtype}", place)
        offset = len(self)
        self.extend(array.tobytes())
        return [offset, "bfloat16" if array.dtype == bfloat16 else array.dtype.str, array.shape]

    def take(self, offset: int, dtype: str, shape: list[int]) -> NDArray[Any]:
        return np.frombuffer(self, dtype, math.prod(shape), offset).reshape(shape).copy()

    def put_tensor(self, tensor: Tensor, place: Place) -> dict[str, Any]:
        if tensor.is_meta:
            return {"meta": [tensor.dtype.name, tensor.shape]}
        return {"tensor": self.put(tensor.numpy())}

    def take_tensor(self, content: list[Any]) -> Tensor:
        return as_tensor(self.take(*content), device="cpu")


def encode(value: Any, arrays: Arrays, place: Place = ()) -> Any:
    """Return `value` as plain JSON data, and put the contents of its arrays into `arrays`."""
    kind = type(value)
    if kind is int and value.bit_length() > 64:  # Python limits the digits of a decimal
        return {"int": hex(value)}
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is np.ndarray:
        return {"array": arrays.put(value, place)}
    if isinstance(value, SpecialTensor):  # sparse or distributed, so not one array
        raise Unkeepable(value._storage.kind.__name__, place, value._advice)
    if isinstance(value, Tensor):
        return arrays.put_tensor(value, place)
    if isinstance(value, np.generic):
        return {"scalar": arrays.put(np.asarray(value), place)}
    if kind is bytes:
        return {"bytes": value.hex()}
    if kind is complex:
        return {"complex": [value.real, value.imag]}
    if kind in (dict, OrderedDict):
        pairs = [
            [encode(part, arrays, (*place, key)) for part in (key, item)]
            for key, item in value.items()
        ]
        return {"dict": pairs}
    if kind in _COLLECTIONS.values():
        return {kind.__name__: [encode(item, arrays, (*place, i)) for i, item in enumerate(value)]}
    raise Unkeepable(kind.__name__, place)


def decode(data: Any, arrays: Arrays) -> Any:
    """Rebuild the value that `encode` was given."""
    if not isinstance(data, dict):
        return data
    [(kind, content)] = data.items()
    match kind:
        case "array":
            return arrays.take(*content)
        case "tensor":
            return arrays.take_tensor(content)
        case "meta":
            return empty(content[1], dtype=content[0], device="meta")
        case "scalar":
            return arrays.take(*content)[()]
        case "int":
            return int(content, 16)
        case "bytes":
            return bytes.fromhex(content)
        case "complex":
            return complex(*content)
        case "dict":
            return {decode(key, arrays): decode(item, arrays) for key, item in content}
    return _COLLECTIONS[kind](decode(item, arrays) for item in content)
