"""Making images smaller, by the largest or the mean value in each window."""

import math
from typing import Any

from simulators.errors import InvalidShape
from simulators.nn.ops.checks import check_axes, check_one_dtype
from simulators.nn.ops.windows import IMAGES, Pair, Windows, pair
from simulators.tensors.dtypes import int64
from simulators.tensors.execute import compute, compute_many
from simulators.tensors.graph import track
from simulators.tensors.shapes import Shape
from simulators.tensors.tensor import Tensor, overridable


def _check_images(name: str, x: Tensor) -> None:
    check_one_dtype(name, x)
    check_axes(f"{name}'s input", x, *IMAGES)


def _windows(
    x: Tensor, kernel: Pair, stride: Pair | None, padding: Pair, dilation: Pair
) -> Windows:
    windows = Windows(x.shape[-2:], kernel, kernel if stride is None else stride, padding, dilation)
    if any(2 * max(windows.margins[i]) > windows.kernel[i] for i in (0, 1)):
        raise InvalidShape(f"Pooling's padding is at most half its kernel {kernel}, not {padding}.")
    return windows


def _planes(images: Any) -> Any:
    """Treat each channel as an image of its own, since channels are pooled separately."""
    return images.reshape(1, math.prod(images.shape[:-2]), *images.shape[-2:])


@overridable
def max_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
) -> Tensor:
    """Shrink images by taking the largest value in each window of `kernel_size`.

    The default `stride` is `kernel_size`, and `padding` is at most half of that size. Backward
    keeps where each largest value was. PyTorch's `ceil_mode` is not offered.
    """
    _check_images("max_pool2d", input)
    windows = _windows(input, kernel_size, stride, padding, dilation)
    old, new = input.shape, (*input.shape[:-2], *windows.counts)

    def kernel(xp: Any, x: Any) -> Any:
        seen = windows.unfold(xp, _planes(x), -math.inf)
        return seen.max(1).reshape(new), seen.argmax(1).reshape(new)

    def gradient(xp: Any, g: Any, winners: Any) -> Any:
        won = xp.arange(windows.area).reshape(1, -1, 1, 1, 1) == _planes(winners)
        return windows.fold(xp, xp.where(won, _planes(g), g.dtype.type(0))).reshape(old)

    def rule(g: Tensor, winners: Tensor) -> Tensor:
        return compute(gradient, [g, winners], old, g.dtype, g.numel())

    flops = math.prod(new) * windows.area
    y, winners = compute_many(kernel, [input], [(new, input.dtype), (new, int64)], flops)
    return track("maxPool2d", y, (input, rule, winners))


@overridable
def avg_pool2d(
    input: Tensor, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0
) -> Tensor:
    """Shrink images by taking the mean of each window of `kernel_size`.

    The default `stride` is `kernel_size`. Padding counts as zeros in the mean. PyTorch's
    `ceil_mode` is not offered.
    """
    _check_images("avg_pool2d", input)
    windows = _windows(input, kernel_size, stride, padding, 1)
    old, new = input.shape, (*input.shape[:-2], *windows.counts)
    flops = math.prod(new) * windows.area

    def kernel(xp: Any, x: Any) -> Any:
        return windows.unfold(xp, _planes(x)).mean(1).reshape(new)

    def gradient(xp: Any, g: Any) -> Any:
        shares = _planes(g) / windows.area
        seen = xp.broadcast_to(shares, (1, windows.area, *shares.shape[1:]))
        return windows.fold(xp, seen).reshape(old)

    y = compute(kernel, [input], new, input.dtype, flops)
    return track("avgPool2d", y, (input, lambda g: compute(gradient, [g], old, g.dtype, flops)))


@overridable
def adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    """Average images of any size to the height and width `output_size`.

    That is one number or a pair, in which None keeps a size as it is.
    """
    _check_images("adaptive_avg_pool2d", input)
    old = input.shape
    if isinstance(output_size, tuple | list) and len(output_size) == 2:
        output_size = [old[i] if output_size[i] is None else output_size[i] for i in (-2, -1)]
    new = (*old[:-2], *pair(output_size, "output_size"))
    flops = max(input.numel(), math.prod(new))

    def kernel(xp: Any, x: Any) -> Any:
        down, across = _averages(xp, old, new, x.dtype)
        return down @ x @ across.T

    def gradient(xp: Any, g: Any) -> Any:
        down, across = _averages(xp, old, new, g.dtype)
        return down.T @ g @ across

    def rule(g: Tensor) -> Tensor:
        return compute(gradient, [g], old, g.dtype, flops)

    y = compute(kernel, [input], new, input.dtype, flops)
    return track("adaptiveAvgPool2d", y, (input, rule))


def _averages(xp: Any, old: Shape, new: Shape, dtype: Any) -> list[Any]:
    """Return a matrix for each axis, whose row i averages the pixels in the ith equal part."""
    matrices = []
    for pixels, parts in zip(old[-2:], new[-2:], strict=True):
        pixel, part = xp.arange(pixels), xp.arange(parts)[:, None]
        overlaps = ((pixel + 1) * parts > part * pixels) & (pixel * parts < (part + 1) * pixels)
        matrices.append((overlaps / overlaps.sum(1, keepdims=True)).astype(dtype))
    return matrices
