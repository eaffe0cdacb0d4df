"""Checking what one rank passes to a call, before any other rank is involved."""

import enum
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from simulators import phrases, units
from simulators.arrays import Array
from simulators.buffers import Buffer
from simulators.dist.buffers import GpuBuffer, TensorBuffer
from simulators.dist.caller import Caller
from simulators.errors import (
    DeviceMismatch,
    DTypeMismatch,
    InProcessError,
    InvalidBuffer,
    InvalidOperation,
    SizeMismatch,
    UnsupportedDType,
    UnsupportedOp,
)
from simulators.runtime.error_hints import SHARED_ADVICE
from simulators.tensors import dtypes, gpu
from simulators.tensors.sparse.tensor import SparseTensor
from simulators.tensors.tensor import Tensor

Data = Tensor | Array
"""What a call takes as a buffer. A CuPy array counts as an array."""

_DTYPES = frozenset(map(np.dtype, [*"?bBhHiIlLqQefdgFDG", dtypes.bfloat16]))
_GPU_DTYPES = dtypes.FLOATS | dtypes.INTEGERS | {dtypes.boolean}


class ReduceOp(enum.Enum):
    """How a reduction combines the ranks' values.

    `SUM` and `PRODUCT` take every dtype, `AVG` floats and complex numbers, `MIN` and `MAX` all but
    complex numbers, and `BAND`, `BOR` and `BXOR` integers and bools. Floats that overflow become
    `inf` with a warning, and integers wrap around in silence.

    Example:
        >>> def program(rank):
        ...     x = sim.tensor([float(rank)])
        ...     dist.all_reduce(x, op=dist.ReduceOp.AVG)
        ...     return x.item()
        >>> sim.run(program, 3).results
        [1.0, 1.0, 1.0]
    """

    SUM = "sum"
    AVG = "avg"
    PRODUCT = "product"
    MIN = "min"
    MAX = "max"
    BAND = "band"
    BOR = "bor"
    BXOR = "bxor"


_BITWISE = (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)


def reduction(me: Caller, op: ReduceOp, dtype: np.dtype[Any]) -> str:
    """Return the name of a reduction, after checking that it suits the dtype."""
    if op is ReduceOp.SUM:
        return "SUM"
    if not isinstance(op, ReduceOp):
        names = ", ".join(ReduceOp.__members__)
        raise UnsupportedOp(f"{me} has op={op!r}. Use one of dist.ReduceOp's: {names}.")
    exact = dtype.kind in "biu"
    if op is ReduceOp.AVG and exact:
        raise UnsupportedOp(f"{me} cannot average {dtype}. Use SUM and divide, or use floats.")
    if op in _BITWISE and not exact:
        raise InvalidOperation(f"{me}: {op.name} needs integers or bools, not {dtype}.")
    if op in (ReduceOp.MIN, ReduceOp.MAX) and dtype.kind == "c":
        raise InvalidOperation(f"{me}: complex numbers have no order, so they have no {op.name}.")
    return op.name


def buffer(me: Caller, value: Any, name: str = "tensor", *, written: bool) -> Buffer:
    """Check that the argument `name` can be sent or, if it is `written`, received into."""
    if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
        found, array, contiguous = Buffer(value, value.size), value, value.flags.c_contiguous
    elif isinstance(value, Tensor):
        if type(value) is SparseTensor:
            raise InvalidBuffer(
                f"{me}: {name} is sparse, and only all_reduce takes a sparse tensor. Call "
                "to_dense() first, or send it as an object, as all_gather_object does."
            )
        if written:
            value._storage.own()
        found = TensorBuffer(value, value.numel(), value.device.kind)
        array, contiguous = value._storage.array, value.is_contiguous()
    elif gpu.is_array(value):
        found = GpuBuffer(value, value.size, "cuda")
        array, contiguous = value, value.flags.c_contiguous
    elif isinstance(value, Buffer):  # another library's tensor, which its adapter has checked
        return value
    else:
        raise InvalidBuffer(f"{me}: {name} {_not_an_array(value)}")
    if found.dtype not in (_DTYPES if found.kind == "cpu" else _GPU_DTYPES):
        raise UnsupportedDType(
            str(found.dtype),
            message=f"{me}: {name} has dtype {found.dtype}, but only numbers and bools in native "
            "byte order can be sent, and from a GPU only real ones. For other things use "
            "all_gather_object or broadcast_object_list.",
        )
    if not contiguous:
        cure = "x.contiguous()" if isinstance(value, Tensor) else "np.ascontiguousarray(x)"
        raise InvalidBuffer(
            f"{me}: {name} is not contiguous; it may be a transposed or strided view. Write "
            f"x = {cure} first, and keep x: a temporary copy made in the call would take the "
            "result with it, and lose it."
        )
    if written and found.kind == "cpu" and not array.flags.writeable:
        if me.rank.shares(array):
            raise InProcessError(f"{me} writes to an array that all ranks share. {SHARED_ADVICE}")
        raise InvalidBuffer(f"{me} writes to {name}, which is read-only. Pass a copy, and keep it.")
    return found


def buffer_list(me: Caller, arrays: Any, name: str, *, written: bool) -> list[Buffer]:
    """Check a list that must have one buffer for each member of the group."""
    if not isinstance(arrays, list | tuple):
        raise InvalidBuffer(
            f"{me}: {name} must be a list with an array for each rank, not {type(arrays).__name__}."
        )
    if len(arrays) != me.size:
        given, ranks = phrases.counted(len(arrays), "array"), phrases.counted(me.size, "rank")
        message = f"{me}: {name} has {given}, but the group has {ranks}. Pass one for each."
        raise SizeMismatch(me.size, len(arrays), message=message)
    flat = [buffer(me, array, f"{name}[{i}]", written=written) for i, array in enumerate(arrays)]
    if written and _overlap(flat):
        raise InvalidBuffer(
            f"{me}: {name} has the same memory more than once, as [x] * n would. Write "
            f"[{'sim' if isinstance(arrays[0], Tensor) else 'np'}.empty_like(x) for _ in range(n)]."
        )
    return flat


def matching(
    me: Caller, name: str, buffers: Sequence[Buffer], like: Buffer, size: int | None
) -> None:
    """Check that the buffers have the dtype and device of `like` and, if it is given, `size`."""
    for each in buffers:
        if each.dtype != (dtype := like.dtype):
            message = f"{me}: {name} is {each.dtype} where it must be {dtype}. Nothing is cast."
            raise DTypeMismatch(dtype.name, each.dtype.name, message=message)
        if each.kind != like.kind:
            raise DeviceMismatch(
                message=f"{me}: {name} is on '{each.kind}', and the call's other buffers are on "
                f"'{like.kind}'. A NumPy array is on 'cpu'."
            )
        if size is not None and each.size != size:
            raise SizeMismatch(
                size,
                each.size,
                message=f"{me}: {name} has {phrases.counted(each.size, 'element')}, where this "
                f"call on {phrases.counted(me.size, 'rank')} needs {size:,}.",
            )


def splits(me: Caller, array: Buffer, rows: Sequence[int] | None, name: str) -> Array:
    """Return the number of elements for each member, from sizes along the first axis."""
    length = array.shape[0] if array.shape else 1
    if rows is None or len(rows) == 0:
        if length % me.size:
            raise SizeMismatch(
                -(-length // me.size) * me.size,
                length,
                message=f"{me}: {length:,} rows do not divide among {me.size} ranks. Give {name}=.",
            )
        return np.full(me.size, array.size // me.size)
    counts = np.array([units.whole(count, f"Each of {name}") for count in rows])
    if len(counts) != me.size:
        message = f"{me}: {name} needs a size for each of {me.size} ranks, but has {len(counts)}."
        raise SizeMismatch(me.size, len(counts), message=message)
    if counts.min() < 0 or counts.sum() != length:
        message = f"{me}: {name} must be sizes of 0 or more that add up to the {length:,} rows."
        raise SizeMismatch(length, int(counts.sum()), message=message)
    return np.asarray(counts * (array.size // max(length, 1)))


def _overlap(buffers: Sequence[Buffer]) -> bool:
    if len({each.memory() for each in buffers}) == len(buffers):
        return False
    spans = sorted((each.memory(), *each.extent()) for each in buffers if each.size)
    return any(a == b and start < stop for (a, _, stop), (b, start, _) in pairwise(spans))


def _not_an_array(thing: object) -> str:
    kind = type(thing)
    if thing is None:
        return (
            "is None, not an array. If it is a parameter's .grad, call loss.backward() first: "
            "there is no gradient before that, after zero_grad(), or for a parameter that the loss "
            "does not use. A dist call returns None too, as it works in place."
        )
    if any(base.__module__.partition(".")[0] == "torch" for base in kind.__mro__):
        return (
            "is a real PyTorch tensor. Make it with sim.tensor, or pass tensor.detach().numpy(), "
            "which shares its memory, so that the result lands in the tensor."
        )
    if isinstance(thing, int | float | complex | np.generic):
        return (
            f"is a number ({kind.__name__}), which cannot be changed in place. Write "
            "x = np.array([value]) or x = sim.tensor([value]), pass x, and read x[0]."
        )
    return (
        f"is a {kind.__name__}, not an array. Write x = np.array(values) and pass x, or use "
        "all_gather_object or broadcast_object_list."
    )
