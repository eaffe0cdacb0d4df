"""One AdamW step on arrays, in place: a fused kernel on the GPU, and its twin for NumPy."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from simulators.errors import DTypeMismatch, ShapeMismatch
from simulators.tensors.kernels.loading import PACK, THREADS, c_type, kernel

CACHED_ELEMENTS = 2**15  # five arrays of this many stay in a core's cache through all the passes


class Factors(NamedTuple):
    """The numbers that all elements share in a step. The last two include the bias corrections."""

    decay: float
    gain1: float
    beta2: float
    gain2: float
    eps: float
    step_size: float


def adamw_step(
    xp: Any,
    param: Any,
    grad: Any,
    exp_avg: Any,
    exp_avg_sq: Any,
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """Take one step of AdamW in place. `step` counts from 1, and halves are widened to float32."""
    arrays = (param, grad, exp_avg, exp_avg_sq)
    for array in arrays:  # a kernel would run past the end of a smaller one
        if array.shape != param.shape:
            raise ShapeMismatch(param.shape, array.shape)
        if array.dtype != param.dtype:
            raise DTypeMismatch(str(param.dtype), str(array.dtype))
    beta1, beta2 = betas
    root = math.sqrt(1 - beta2**step)
    step_size = lr * root / (1 - beta1**step)
    factors = Factors(1 - lr * weight_decay, 1 - beta1, beta2, 1 - beta2, eps * root, step_size)

    if xp is np and param.size <= CACHED_ELEMENTS:  # it need not be flattened and cut up
        _one_block(arrays, factors)
        return
    packed = [array if array.flags.c_contiguous else array.copy() for array in arrays]
    update = _in_blocks if xp is np else _fused
    update([array.reshape(-1) for array in packed], factors)
    for array, result in zip(arrays, packed, strict=True):
        if result is not array and array is not grad:
            array[...] = result


def _wide(array: Any) -> type[np.floating[Any]]:
    return np.float64 if array.itemsize == 8 else np.float32


def _fused(arrays: Sequence[Any], factors: Factors) -> None:
    """Launch the CUDA kernel, which reads and writes each array once."""
    size, dtype = arrays[0].size, arrays[0].dtype
    numbers = tuple(map(_wide(arrays[0]), factors))
    per_pack = PACK // dtype.itemsize
    aligned = not any(array.data.ptr % PACK for array in arrays)
    body = size - size % per_pack if aligned else 0
    # Whole packs first, and then one by one what is left.
    for start, count, width in [(0, body // per_pack, per_pack), (body, size - body, 1)]:
        if count:
            rest = [array[start:] for array in arrays] if start else arrays
            launch = kernel("adamw.cu", f"adamw<{c_type(dtype)}, {width}>")
            launch((-(-count // THREADS),), (THREADS,), (*rest, np.int64(count), *numbers))


def _in_blocks(arrays: Sequence[Any], factors: Factors) -> None:
    """Take the step with NumPy, on blocks that are small enough to stay in the cache."""
    for start in range(0, arrays[0].size, CACHED_ELEMENTS):
        _one_block([array[start : start + CACHED_ELEMENTS] for array in arrays], factors)


@np.errstate(all="ignore")
def _one_block(arrays: Sequence[Any], factors: Factors) -> None:
    """Take the step with NumPy, on arrays of any shape and strides."""
    wide = _wide(arrays[0])
    param, grad, mean, square = [array.astype(wide, copy=False) for array in arrays]
    decay, gain1, beta2, gain2, eps, step_size = map(wide, factors)
    change = np.empty(param.shape, wide)

    np.subtract(grad, mean, out=change)
    change *= gain1
    mean += change

    np.multiply(grad, gain2, out=change)
    change *= grad
    square *= beta2
    square += change

    np.sqrt(square, out=change)
    change += eps
    np.divide(mean, change, out=change)
    change *= step_size
    if decay != 1:
        param *= decay
    param -= change

    if param is not arrays[0]:
        arrays[0][...], arrays[2][...], arrays[3][...] = param, mean, square
