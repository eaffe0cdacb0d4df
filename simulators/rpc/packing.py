"""Turning the arguments and results of RPCs into bytes, and saying how many the network carries.

As in PyTorch, functions and classes travel by name, and the values of tensors and arrays travel
beside the pickle. Tensors on "meta" have no values, but count as if they had.
"""

import io
import pickle
from contextvars import ContextVar
from types import FunctionType, TracebackType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from simulators import context
from simulators.backends.remote.pickler import reduce_error
from simulators.errors import InvalidBuffer
from simulators.tensors import devices, execute
from simulators.tensors.dtypes import DType
from simulators.tensors.layout import dense
from simulators.tensors.shapes import Shape
from simulators.tensors.storage import Storage, moved
from simulators.tensors.tensor import Tensor
from simulators.warnings import RefusedByPyTorch

BLOCK = 512
"""A pickle counts in whole blocks of so many bytes, so that the length of a name moves no time."""

DEVICES = "cpu", "cuda", "meta"

is_packing: ContextVar[bool] = ContextVar("is_packing", default=False)


class Packet(NamedTuple):
    """An object as a pickle and the memory of its arrays, with its size on the network."""

    pickled: bytes
    arrays: list[bytearray]
    nbytes: int

    def unpack(self) -> Any:
        """Return a copy of the object."""
        return pickle.loads(self.pickled, buffers=self.arrays)


def pack(thing: Any, what: str) -> Packet:
    """Copy an object into a packet. `what` is the subject of the error if that cannot be done."""
    stream, arrays = io.BytesIO(), list[bytearray]()
    pickler = RpcPickler(
        stream, 5, buffer_callback=lambda each: arrays.append(bytearray(each.raw()))
    )
    token = is_packing.set(True)
    try:
        pickler.dump(thing)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidBuffer(
            f"{what} cannot be pickled: {error}. Send plain data and tensors, or leave the object "
            "where it is and send an rpc.RRef to it."
        ) from error
    finally:
        is_packing.reset(token)
    nbytes = -(-stream.tell() // BLOCK) * BLOCK + sum(map(len, arrays)) + pickler.absent_bytes
    return Packet(stream.getvalue(), arrays, nbytes)


class RpcPickler(pickle.Pickler):
    """Sends only a tensor's own elements, and an error with its traceback."""

    absent_bytes = 0  # of the tensors on "meta"

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and isinstance(value._storage, Storage):
            return self._reduce_tensor(value)
        if isinstance(value, BaseException | TracebackType):
            return reduce_error(value)
        if isinstance(value, FunctionType | type) and "<" in value.__qualname__:
            context.warn(
                RefusedByPyTorch,
                f"PyTorch sends a function or a class by its name, and could not find "
                f"{value.__qualname__} on the other rank. Here that rank gets a copy of it and of "
                "the variables that it uses, so changes to those are lost. Define it with a name "
                "at the top level of a module or a cell.",
            )
            return cloudpickle.loads, (cloudpickle.dumps(value),)
        return NotImplemented

    def _reduce_tensor(self, tensor: Tensor) -> tuple[Any, ...]:
        if (values := execute.readable(tensor)) is None:
            values = np.empty(0)
            self.absent_bytes += tensor.nbytes
        memory = pickle.PickleBuffer(moved(values, "cpu").flatten().view(np.uint8))
        state = tensor.__getstate__()
        for name in ("_storage", "_layout", "_writes", "_grad"):
            state.pop(name, None)
        device = DEVICES.index(tensor.device.kind)  # as a number, which is equally long for all
        return _rebuilt, (type(tensor), tensor.shape, tensor.dtype, device, memory), state


def _rebuilt(kind: type[Tensor], shape: Shape, dtype: DType, device: int, memory: Any) -> Tensor:
    storage = Storage(shape, dtype, devices.device(DEVICES[device]))
    storage.array = moved(np.frombuffer(memory, np.uint8).view(dtype), DEVICES[device])
    tensor = object.__new__(kind)
    Tensor.__init__(tensor, storage, dense(shape))
    return tensor
