"""Convolution as one matrix product, of the filters with all that the windows see.

That second matrix is not counted as memory, since a GPU's kernel gathers it on the fly.
"""

import math
from typing import Any

from simulators.errors import InvalidShape
from simulators.nn.ops.checks import check_axes, check_one_dtype, check_shape
from simulators.nn.ops.windows import IMAGES, Pair, Windows
from simulators.tensors import shapes
from simulators.tensors.autocast import in_half_precision
from simulators.tensors.execute import compute
from simulators.tensors.graph import track
from simulators.tensors.shapes import Shape
from simulators.tensors.tensor import Tensor, overridable


@overridable
@in_half_precision
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters over images of shape (batch, channels, height, width).

    The batch axis may be left out. Each multiplication by a weight costs 2 FLOPs, and as many again
    for the input's gradient and for the weight's. It saves the input, unless the weight is frozen.

    Args:
        weight: The filters, of shape (out_channels, in_channels / groups, height, width).
        stride: The step between windows. Like the next two, it is one number or (height, width).
        padding: The zeros to add on each side, or "same" to keep the size, or "valid" for none.
        dilation: The distance between the pixels that a filter meets.
        groups: The number of equal groups of channels, each of which has its own filters.
    """
    check_one_dtype("conv2d", input, weight, bias)
    check_axes("conv2d's input", input, *IMAGES)
    check_axes("conv2d's weight", weight, "out_channels, in_channels / groups, height, width")
    check_groups(groups, weight.shape[0])
    channels = weight.shape[1] * groups
    wanted = shapes.replaced(input.shape, input.ndim - 3, channels)
    check_shape(f"The input of a conv2d with in_channels={channels}", input, wanted)
    check_shape("conv2d's bias", bias, weight.shape[:1])
    if input.ndim == 3:
        return conv2d(input[None], weight, bias, stride, padding, dilation, groups).squeeze(0)
    windows = Windows(input.shape[2:], weight.shape[2:], stride, padding, dilation)
    conv = _Convolution(windows, input.shape, weight.shape, groups)
    y = compute(conv.forward, [input, weight, bias], conv.output, input.dtype, conv.flops)
    rules = (input, conv.of_input, weight), (weight, conv.of_weight, input), (bias, _of_bias)
    return track("conv2d", y, *rules)


def check_groups(groups: int, channels: int) -> None:
    if shapes.numbers([groups], "groups")[0] < 1 or channels % groups:
        raise InvalidShape(f"{channels} channels cannot be split into {groups} equal groups.")


class _Convolution:
    """The shapes of one call of `conv2d`, with its kernel and its two large gradient rules."""

    def __init__(self, windows: Windows, input: Shape, weight: Shape, groups: int) -> None:
        self.windows, self.input, self.weight, self.groups = windows, input, weight, groups
        self.output = (input[0], weight[0], *windows.counts)
        self.places = input[0] * math.prod(windows.counts)
        self.flops = 2 * self.places * math.prod(weight)

    def _filters(self, weight: Any) -> Any:
        """Reshape the weight to (groups, outputs, inputs). An input is a channel at one pixel."""
        return weight.reshape(self.groups, len(weight) // self.groups, math.prod(weight.shape[1:]))

    def _columns(self, xp: Any, x: Any) -> Any:
        """Return what the windows see as (groups, inputs, places), which is called im2col."""
        seen = self.windows.unfold(xp, x.swapaxes(0, 1))
        return seen.reshape(self.groups, math.prod(self.weight[1:]), self.places)

    def _by_group(self, g: Any) -> Any:
        """Reshape the output's gradient to (groups, outputs, places)."""
        return g.swapaxes(0, 1).reshape(self.groups, g.shape[1] // self.groups, self.places)

    def forward(self, xp: Any, x: Any, weight: Any, bias: Any) -> Any:
        y = self._filters(weight) @ self._columns(xp, x)
        y = y.reshape(len(weight), len(x), *self.windows.counts)
        if bias is not None:
            y += bias[:, None, None, None]
        return y.swapaxes(0, 1)

    def of_input(self, g: Tensor, weight: Tensor) -> Tensor:
        check_shape("In backward, conv2d's weight", weight, self.weight)

        def kernel(xp: Any, g: Any, weight: Any) -> Any:
            columns = self._filters(weight).mT @ self._by_group(g)
            seen = columns.reshape(self.input[1], self.windows.area, len(g), *g.shape[2:])
            return self.windows.fold(xp, seen).swapaxes(0, 1)

        return compute(kernel, [g, weight], self.input, g.dtype, self.flops)

    def of_weight(self, g: Tensor, x: Tensor) -> Tensor:
        def kernel(xp: Any, g: Any, x: Any) -> Any:
            return (self._by_group(g) @ self._columns(xp, x).mT).reshape(self.weight)

        return compute(kernel, [g, x], self.weight, g.dtype, self.flops)


def _of_bias(g: Tensor) -> Tensor:
    return g.sum((0, 2, 3))
