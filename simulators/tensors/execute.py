"""Carrying out an op: count its memory, charge its time and, if there are values, run its kernel.

An op works out its result's shape, dtype and work by itself. Only its kernel sees arrays, as
`kernel(xp, *arrays)` with NumPy or CuPy for `xp`. So a tensor with no values costs just the same.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np

from simulators import context
from simulators.errors import AllocationError, DeviceMismatch, InvalidOperation, SimulatorError
from simulators.op_costs.work import Work
from simulators.tensors import gpu
from simulators.tensors.devices import Device
from simulators.tensors.dtypes import HALVES, DType, float32
from simulators.tensors.layout import dense
from simulators.tensors.shapes import Shape
from simulators.tensors.storage import Storage
from simulators.tensors.tensor import Tensor

Kernel = Callable[..., Any]

fused_work: ContextVar[list[Work] | None] = ContextVar("fused_work", default=None)
"""Inside `sim.fuse`, the ops list their work here, and are charged together."""


def compute(
    kernel: Kernel,
    inputs: Sequence[Any],
    shape: Shape,
    dtype: DType,
    work: Work = 0,
    *,
    nbytes: float | None = None,
    device: Device | None = None,
) -> Tensor:
    """Make a new tensor from a kernel that returns a new array.

    Inputs that are not tensors reach the kernel as they are. If the kernel does arithmetic (`work`
    is not 0), half precision reaches it as float32. Unless `nbytes` says otherwise, the op is
    charged for reading each input and writing the result once.
    """
    tensors, arrays = _unpacked(inputs)
    device = device or device_of(tensors)
    result = Tensor(Storage(shape, dtype, device), dense(shape))
    tensors.append(result)
    charge(work, nbytes, tensors)
    if device.xp:
        _guarded(_fill, result, kernel, device.xp, arrays, work)
    return result


def compute_many(
    kernel: Kernel,
    inputs: Sequence[Any],
    results: Sequence[tuple[Shape, DType]],
    work: Work = 0,
    *,
    nbytes: float | None = None,
    device: Device | None = None,
) -> list[Tensor]:
    """Do as `compute`, for a kernel that returns an array for each entry of `results`."""
    tensors, arrays = _unpacked(inputs)
    device = device or device_of(tensors)
    outputs = [Tensor(Storage(shape, dtype, device), dense(shape)) for shape, dtype in results]
    charge(work, nbytes, tensors + outputs)
    if device.xp:
        _guarded(_fill_many, outputs, kernel, device.xp, arrays, work)
    return outputs


def update(
    kernel: Kernel,
    targets: Sequence[Tensor],
    inputs: Sequence[Any] = (),
    work: Work = 0,
    *,
    nbytes: float | None = None,
    overwrite: bool = False,
) -> None:
    """Run `kernel(xp, *targets, *inputs)`, which changes the targets. Autograd is not told.

    The arrays keep their dtypes. With `overwrite`, the targets' old values are not read.
    """
    if targets and (storage := targets[0]._storage).kind:  # an optimizer steps a special tensor
        storage.kind._take_over(targets[0], update, (kernel, targets, inputs, work), {})
        return
    tensors, arrays = _unpacked(inputs)
    tensors[:0] = targets
    device = device_of(tensors)
    if not overwrite:
        tensors += _unpacked(targets)[0]
    written = [writable(target) for target in targets]
    charge(work, nbytes, tensors)
    if device.xp:
        _guarded(kernel, device.xp, *written, *arrays)


def readable(tensor: Tensor) -> Any:
    """Return the tensor's values as an array to read, or None on "meta"."""
    return tensor._storage.read(tensor._layout)


def writable(tensor: Tensor) -> Any:
    """Return the tensor's values as an array to overwrite, and count the write for autograd."""
    layout, storage = tensor._layout, tensor._storage
    if not layout.contiguous and layout.distinct != layout.numel:
        raise InvalidOperation(
            "An expanded tensor has many elements at one place in memory, so it cannot be written "
            "to. clone() it first."
        )
    array = storage.write(layout)
    if type(array) is np.ndarray and not array.flags.writeable:
        raise InvalidOperation(
            "This tensor shares the memory of a read-only array, such as one from outside the "
            "program. Begin with a copy: sim.tensor(array), or x.clone()."
        )
    tensor._writes[0] += 1
    return array


def widened(array: Any) -> Any:
    """Convert an array in half precision to float32, and leave anything else as it is."""
    return array.astype(float32) if getattr(array, "dtype", None) in HALVES else array


def device_of(tensors: Sequence[Tensor]) -> Device:
    """Return the device of the tensors, which must all be on the same one."""
    if not tensors:
        raise TypeError("One of the operands must be a tensor. sim.tensor(data) makes one.")
    device = tensors[0]._storage.device
    for tensor in tensors:
        if (other := tensor._storage.device) is not device and other != device:
            advice = (other if other.ledger else device)._if_mixed
            message = f"One operand is on '{device}' and another on '{other}'. {advice}"
            raise DeviceMismatch(message=message)
    return device


def charge(work: Work, nbytes: float | None, tensors: Sequence[Tensor]) -> None:
    """Advance the running rank's clock by an op's time, for the first tensor's device and dtype."""
    if rank := context.running.get():
        first = tensors[0]._storage
        nbytes = traffic(tensors) if nbytes is None else nbytes
        rank.work(work, nbytes, first.dtype.itemsize, first.device)
    elif (chain := fused_work.get()) is not None:
        chain.append(work)


def traffic(tensors: Sequence[Tensor]) -> int:
    """Return the bytes of some tensors. One that is expanded is read only once."""
    nbytes = 0
    for tensor in tensors:
        layout = tensor._layout
        elements = layout.numel if layout.contiguous else layout.distinct
        nbytes += elements * tensor._storage.dtype.itemsize
    return nbytes


def one_launch() -> AbstractContextManager[None]:
    """Return a block whose ops Python launches all at once, like PyTorch's foreach ops."""
    rank = context.running.get()
    return rank.launches.together() if rank else nullcontext()


def _unpacked(inputs: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
    """Return the tensors among the inputs, and all the inputs with arrays in place of tensors."""
    tensors, arrays = [], []
    for value in inputs:
        if isinstance(value, Tensor):
            tensors.append(value)
            value = value._storage.read(value._layout)
        arrays.append(value)
    return tensors, arrays


def _fill(result: Tensor, kernel: Kernel, xp: Any, arrays: list[Any], work: Work) -> None:
    _store(result, xp, kernel(xp, *(map(widened, arrays) if work else arrays)))


def _fill_many(results: Any, kernel: Kernel, xp: Any, arrays: list[Any], work: Work) -> None:
    values = kernel(xp, *(map(widened, arrays) if work else arrays))
    for result, value in zip(results, values, strict=True):
        _store(result, xp, value)


def _store(result: Tensor, xp: Any, value: Any) -> None:
    array = xp.asarray(value, result._storage.dtype, "C")
    assert array.shape == result._layout.shape, "the op has mistaken its result's shape"
    result._storage.array = array.ravel()


@np.errstate(all="ignore")
def _guarded(function: Callable[..., Any], *arguments: Any) -> None:
    """Run a kernel, and turn a failure of CuPy or of real memory into one of the lab's errors.

    Overflow and 0/0 silently give inf and NaN, as in PyTorch.
    """
    try:
        function(*arguments)
    except SimulatorError:
        raise
    except Exception as error:
        if ours := gpu.translated(error):
            raise ours from error
        if isinstance(error, MemoryError):
            raise AllocationError(
                f"This computer's real memory has run out ({error}). With device='meta' the same "
                "program runs on shapes alone."
            ) from error
        raise
