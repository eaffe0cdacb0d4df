"""New tensors. Without `device=` they go to the default device, which in a run is the run's."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.lib.stride_tricks import as_strided

from simulators.errors import DataError, InvalidOperation, InvalidShape
from simulators.tensors import devices, dtypes, gpu, shapes
from simulators.tensors.devices import DeviceLike
from simulators.tensors.dtypes import DType, float32, int64
from simulators.tensors.execute import Kernel, compute
from simulators.tensors.layout import TensorLayout, strided
from simulators.tensors.storage import Storage, moved
from simulators.tensors.tensor import Tensor, method, named, public


class TensorOptions(TypedDict, total=False):
    """The keywords that every function for new tensors takes."""

    dtype: Any
    device: DeviceLike
    requires_grad: bool


def create(
    kernel: Kernel,
    size: Sequence[Any],
    usual: DType = float32,
    nbytes: int | None = None,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Make a tensor from `kernel(xp, shape, dtype)`. `usual` is its dtype if none is given."""
    shape, dtype = shapes.sizes(size), usual if dtype is None else dtypes.resolve(dtype)
    place = devices.device(device)
    made = compute(
        lambda xp: kernel(xp, shape, dtype), (), shape, dtype, nbytes=nbytes, device=place
    )
    return made.requires_grad_() if requires_grad else made


@public
def tensor(
    data: Any, dtype: Any = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Make a tensor by copying a number, nested lists, an array or another tensor.

    Args:
        dtype: By default Python's floats become float32 and its integers int64, and an array or a
            tensor keeps its dtype.
        device: The default is the run's device, or "cpu" outside a run. A tensor stays on its own.
        requires_grad: Whether `backward()` computes a gradient for the new tensor.

    Raises:
        DataError: If the rows of nested lists differ in length.

    Example:
        >>> sim.tensor([[1, 2], [3, 4]]).shape
        (2, 2)
        >>> sim.tensor([0.5], requires_grad=True)
        tensor([0.5], requires_grad=True)
    """
    if isinstance(data, Tensor):
        copy: Tensor = data.detach().to(device or data.device, dtype, copy=True)
        return copy.requires_grad_(requires_grad)
    array, usual = as_array(data)

    def copied(xp: Any, _: object, dtype: DType) -> Any:
        return moved(array.astype(dtype), "cpu" if xp is np else "cuda")

    return create(
        copied, array.shape, usual, dtype=dtype, device=device, requires_grad=requires_grad
    )


def as_array(data: Any) -> tuple[Any, DType]:
    """Return the data as an array, and the dtype that a tensor of it has by default."""
    if gpu.is_array(data):
        return data, dtypes.resolve(data.dtype)
    try:
        array = np.asarray(data := _on_host(data))
    except DataError:  # also a ValueError
        raise
    except ValueError as error:
        raise DataError(
            "These lists are ragged: their rows differ in length, so they cannot be a tensor. Pad "
            "them to one length."
        ) from error
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    plain_floats = array.dtype == np.float64 and not hasattr(first, "dtype")
    return array, float32 if plain_floats else dtypes.resolve(array.dtype.newbyteorder("="))


def _on_host(data: Any) -> Any:
    """Replace tensors by NumPy arrays, also inside lists, as in `sim.tensor([loss, accuracy])`."""
    if isinstance(data, list | tuple) and not set(map(type, data)) <= dtypes.OF_NUMBER.keys():
        return list(map(_on_host, data))
    return data.numpy() if isinstance(data, Tensor) else data


@public
def as_tensor(data: Any, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """Convert data to a tensor as `tensor` does, but share its memory where that is possible.

    A tensor that already has the dtype and device is returned as it is. A NumPy array is shared on
    "cpu". On another device it is copied, at the same simulated cost.
    """
    if isinstance(data, Tensor):
        return data.to(device or data.device, dtype)
    place = devices.device(device)
    if not _can_share(data) or (dtype is not None and dtypes.resolve(dtype) != data.dtype):
        return tensor(data, dtype, place)
    # An array in another kind of storage is copied, but at no more cost and in the same layout.
    layout = strided(data.shape, tuple([stride // data.itemsize for stride in data.strides]), 0)
    storage = Storage((data.size,), dtypes.resolve(data.dtype), place)
    storage.size = len(layout.span)
    storage.array = moved(_underlying(data, layout), place.kind)
    return Tensor(storage, layout)


def _underlying(array: Any, layout: TensorLayout) -> Any:
    """Return the flat memory of an array, from its first element to its last."""
    size = len(layout.span)
    if gpu.is_array(array):
        return array.reshape(-1) if layout.contiguous else gpu.strided(array, (size,), (1,), 0)
    if layout.contiguous:
        return np.asarray(array).reshape(-1)
    raw = array.view(f"V{array.itemsize}")  # as_strided would lose bfloat16
    return as_strided(raw, (size,), (array.itemsize,)).view(array.dtype)


def _can_share(array: Any) -> bool:
    if not isinstance(array, np.ndarray) and not gpu.is_array(array):
        return False
    forwards = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
    return forwards and array.dtype.isnative


def from_numpy(array: Any) -> Tensor:
    """Make a tensor that shares the memory of a NumPy array.

    Unlike PyTorch's, it follows the default device. If that is not "cpu", the tensor is a copy
    there, at the same simulated cost.

    Example:
        >>> array = np.zeros(2, "float32")
        >>> _ = sim.from_numpy(array).add_(1)
        >>> array
        array([1., 1.], dtype=float32)
    """
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy needs an array, not {type(array).__name__}. Use sim.tensor.")
    return as_tensor(array)


def from_dlpack(other: Any) -> Tensor:
    """Make a tensor that shares the memory of another library's tensor or array.

    That memory may be on the host or on a GPU. On the host, bfloat16 cannot be shared.
    """
    if isinstance(other, Tensor):
        return other.detach()
    if not hasattr(other, "__dlpack_device__"):
        raise TypeError(f"from_dlpack needs an array or a tensor, not {type(other).__name__}.")
    on_host = other.__dlpack_device__()[0] == 1
    place = devices.device("cpu" if on_host else "cuda")
    try:
        return as_tensor(place.xp.from_dlpack(other), device=place)
    except (BufferError, RuntimeError) as error:
        raise DataError(f"This {type(other).__name__} cannot be shared: {error}") from error


@public
def empty(*size: Any, **options: Unpack[TensorOptions]) -> Tensor:
    """Make a tensor that you will fill in yourself, which takes no simulated time.

    Unlike PyTorch's, it holds zeros, so that every run is the same. It takes the arguments of
    `zeros`.
    """
    return create(lambda xp, shape, dtype: xp.zeros(shape, dtype), size, nbytes=0, **options)


@public
def zeros(*size: Any, **options: Unpack[TensorOptions]) -> Tensor:
    """Make a tensor of zeros.

    Args:
        size: The shape, as in `zeros(2, 3)` or `zeros((2, 3))`.
        options: `dtype`, by default float32; `device`, by default the run's; and `requires_grad`.

    Example:
        >>> sim.zeros(3, dtype=sim.int64)
        tensor([0, 0, 0])
    """
    return create(lambda xp, shape, dtype: xp.zeros(shape, dtype), size, **options)


@public
def ones(*size: Any, **options: Unpack[TensorOptions]) -> Tensor:
    """Make a tensor of ones. It takes the arguments of `zeros`.

    Example:
        >>> sim.ones(2, 3).shape
        (2, 3)
    """
    return full(shapes.numbers(size), 1.0, **options)


@public
def full(size: Any, fill_value: Any, **options: Unpack[TensorOptions]) -> Tensor:
    """Make a tensor of shape `size` in which every element is `fill_value`.

    The default dtype follows the value: float32, int64 or bool. The options are those of `zeros`.

    Example:
        >>> sim.full((3,), 7)
        tensor([7, 7, 7])
    """
    value = _item(fill_value)

    def filled(xp: Any, shape: shapes.Shape, dtype: DType) -> Any:
        return xp.full(shape, scalar(value, dtype), dtype)

    return create(filled, [size], dtypes.OF_NUMBER[type(value)], **options)


@public
def arange(
    start: float, end: float | None = None, step: float = 1, **options: Unpack[TensorOptions]
) -> Tensor:
    """Make a vector that counts from `start` up to, but not including, `end`.

    `arange(n)` counts from 0. The default dtype is int64, or float32 if any argument is a float.
    The options are those of `zeros`.

    Example:
        >>> sim.arange(4), sim.arange(0, 1, 0.5)
        (tensor([0, 1, 2, 3]), tensor([0.0, 0.5]))
    """
    start, end, step = map(_item, (0, start, step) if end is None else (start, end, step))
    if not step or not 0 <= (end - start) / step < math.inf:
        raise InvalidShape(f"arange cannot get from {start} to {end} in steps of {step}.")
    count, whole = math.ceil((end - start) / step), float not in map(type, (start, end, step))
    usual = int64 if whole else float32
    return create(lambda xp, *_: start + step * xp.arange(count), [count], usual, **options)


@public
def linspace(start: float, end: float, steps: int, **options: Unpack[TensorOptions]) -> Tensor:
    """Make a vector of `steps` evenly spaced numbers from `start` to `end`, both included."""
    start, end = _item(start), _item(end)
    return create(lambda xp, *_: xp.linspace(start, end, steps), [steps], **options)


@public
def eye(n: int, m: int | None = None, **options: Unpack[TensorOptions]) -> Tensor:
    """Make an identity matrix with `n` rows and `m` columns, by default as many as rows."""
    size = (n, n if m is None else m)
    return create(lambda xp, shape, _: xp.eye(*shape, dtype=float32), size, **options)


def like(x: Tensor, options: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the dtype and the device of `x`, where the options give none."""
    dtype, device = options.get("dtype"), options.get("device")
    return {**options, "dtype": x.dtype if dtype is None else dtype, "device": device or x.device}


def _relatives(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """From `zeros`, attach the method `new_zeros` and return the function `zeros_like`."""

    def new(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return make(*arguments, **like(x, options))

    def alike(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return make(x.shape, *arguments, **like(x, options))

    name = make.__name__
    value = ", fill_value" if name == "full" else ""
    new.__doc__ = f"Return `sim.{name}(size{value})` with this tensor's dtype and device."
    alike.__doc__ = (
        f"Return `sim.{name}(x.shape{value})` with the dtype and device of `x`.\n\n"
        "It also takes `dtype`, `device` and `requires_grad` as keywords."
    )
    method(named(f"new_{name}", new))
    return public(named(f"{name}_like", alike))


empty_like, zeros_like = _relatives(empty), _relatives(zeros)
ones_like, full_like = _relatives(ones), _relatives(full)


@method
def new_tensor(x: Tensor, data: Any, **options: Unpack[TensorOptions]) -> Tensor:
    """Return `sim.tensor(data)` with this tensor's dtype and device."""
    return tensor(data, **like(x, options))


def number(value: Any) -> Any:
    """Convert a NumPy scalar, or a subclass of a Python number, to a plain bool, int or float."""
    if isinstance(value, np.generic):
        return float(value) if dtypes.resolve(value.dtype) in dtypes.FLOATS else value.item()
    for kind in dtypes.OF_NUMBER:
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"Expected a tensor or a real number, not {type(value).__name__}.")


def _item(value: Any) -> Any:
    return number(value.item() if isinstance(value, Tensor) else value)


def scalar(value: float, dtype: DType) -> Any:
    """Convert a number to a dtype. An integer that does not fit wraps around, as it does in C."""
    if dtype.kind == "f":
        return dtype.type(value)
    if dtype in dtypes.INTEGERS and not -(2**63) <= value < 2**64:
        raise InvalidOperation(f"{value} does not fit in {dtype}. Use a float dtype.")
    return np.array(float(value) if dtype in dtypes.FLOATS else value).astype(dtype)[()]


def operands(*values: Any) -> Sequence[Any]:
    """Return the values as tensors and Python numbers.

    An array or a list becomes a tensor, on the device of the first tensor among the values.
    """
    for value in values:
        if not isinstance(value, Tensor) and type(value) not in dtypes.OF_NUMBER:
            device = next((x.device for x in values if isinstance(x, Tensor)), None)
            return [_operand(x, device) for x in values]
    return values


def _operand(value: Any, device: DeviceLike) -> Any:
    if isinstance(value, np.ndarray | list | tuple) or gpu.is_array(value):
        return tensor(value, device=device)
    return value if isinstance(value, Tensor) else number(value)
