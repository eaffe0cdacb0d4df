"""Activation functions and dropout. A fused one saves only its input for backward."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from simulators.errors import InvalidOperation
from simulators.nn.ops.checks import check_choice, check_fraction, check_one_dtype
from simulators.nn.ops.curves import CURVES
from simulators.tensors import dtypes
from simulators.tensors.execute import Kernel, compute, compute_many
from simulators.tensors.graph import track
from simulators.tensors.ops import functions, random
from simulators.tensors.tensor import Tensor, check_tensor, overridable

BLOCK = 2**15  # elements that NumPy takes at a time, so that they stay in the cache

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


def _fused(name: str, x: Tensor, kernel: Kernel, slope: Kernel, flops: int) -> Tensor:
    """Run an activation as one op. `kernel` computes it, and `slope` computes its derivative."""
    check_one_dtype(name, x)

    def gradient(xp: Any, g: Any, x: Any, out: Any) -> None:
        xp.multiply(g, slope(xp, x), out=out)

    def rule(g: Tensor, x: Tensor) -> Tensor:
        return compute(_in_blocks(gradient), [g, x], x.shape, x.dtype, 2 * flops * x.numel())

    y = compute(_in_blocks(kernel), [x], x.shape, x.dtype, flops * x.numel())
    return track(name, y, (x, rule, x))


def _in_blocks(kernel: Kernel) -> Kernel:
    """Wrap a kernel so that NumPy runs it on blocks that stay in the cache."""

    def run(xp: Any, *arrays: Any) -> Any:
        result = xp.empty(arrays[0].shape, arrays[0].dtype)
        flat = [array.reshape(-1) for array in (*arrays, result)]
        step = BLOCK if xp is np else result.size or 1
        for start in range(0, result.size, step):
            kernel(xp, *[array[start : start + step] for array in flat])
        return result

    return run


def _activated(name: str, x: Tensor, *settings: float, inplace: bool = False) -> Tensor:
    """Apply one of the `CURVES`, with its settings such as `alpha`."""
    check_one_dtype(name, x)
    value, slope, flops = CURVES[name]
    numbers = [float(setting) for setting in settings]  # a NumPy float64 would widen the result

    def kernel(xp: Any, x: Any, out: Any) -> None:
        out[...] = value(xp, x, *numbers)

    y = _fused(name, x.clone() if inplace else x, kernel, lambda *x: slope(*x, *numbers), flops)
    return x.copy_(y) if inplace else y


@overridable
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """Replace each negative element by 0. With `inplace`, the input is overwritten.

    Example:
        >>> F.relu(sim.tensor([-1.0, 2.0]))
        tensor([0., 2.])
    """
    check_tensor(input, "relu")
    return input.relu_() if inplace else input.relu()


@overridable
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Multiply each negative element by `negative_slope`, and keep the others."""

    return _activated("leakyRelu", input, negative_slope, inplace=inplace)


@overridable
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Keep each positive element, and replace the others by `alpha * (exp(x) - 1)`.

    Example:
        >>> F.elu(sim.tensor([-100.0, 2.0]))
        tensor([-1.,  2.])
    """
    return _activated("elu", input, alpha, inplace=inplace)


@overridable
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `1.0507 * elu(x, 1.6733)`, which keeps a mean of 0 and a variance of 1."""
    return _activated("selu", input, inplace=inplace)


@overridable
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `x * sigmoid(x)` for each element."""
    return _activated("silu", input, inplace=inplace)


@overridable
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `x * tanh(softplus(x))` for each element."""
    return _activated("mish", input, inplace=inplace)


@overridable
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """Return `log(1 + exp(beta * x)) / beta`, a smooth ReLU, computed without overflow.

    Where `beta * x` is above `threshold`, the result is `x` itself.

    Example:
        >>> F.softplus(sim.tensor([-1000.0, 1000.0]))
        tensor([   0., 1000.])
    """
    return _activated("softplus", input, beta, threshold)


@overridable
def softsign(input: Tensor) -> Tensor:
    """Return `x / (1 + abs(x))` for each element, from -1 to 1."""
    return _activated("softsign", input)


@overridable
def logsigmoid(input: Tensor) -> Tensor:
    """Return `log(sigmoid(x))` for each element, which stays finite for a very negative one."""
    return _activated("logSigmoid", input)


@overridable
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """Limit each element to the range from `min_val` to `max_val`.

    Unlike that of `clamp`, its gradient is 0 at the two limits themselves.
    """
    if min_val > max_val:
        raise InvalidOperation(f"hardtanh's min_val {min_val} is above its max_val {max_val}.")
    return _activated("hardtanh", input, min_val, max_val, inplace=inplace)


@overridable
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """Return 0 below -3, 1 above 3, and the straight line `x / 6 + 1 / 2` between them."""
    return _activated("hardsigmoid", input, inplace=inplace)


@overridable
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `x * hardsigmoid(x)` for each element."""
    return _activated("hardswish", input, inplace=inplace)


@overridable
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Apply a smooth ReLU: x times the probability that a standard normal number is below x.

    With `approximate="tanh"`, it is GPT-2's approximation. An element costs 5 FLOPs, or 8 with
    "tanh", and twice as many in backward. Only the input is saved for backward.
    """
    check_choice("approximation", approximate, ("none", "tanh"))
    if approximate == "tanh":
        return _fused("gelu", input, _tanh_gelu, _tanh_gelu_slope, 8)
    return _fused("gelu", input, _gelu, _gelu_slope, 5)


def _chance_below(xp: Any, x: Any) -> Any:
    return 0.5 + 0.5 * functions.error_function(xp, x * math.sqrt(0.5))


def _gelu(xp: Any, x: Any, out: Any) -> None:
    xp.multiply(x, _chance_below(xp, x), out=out)


def _gelu_slope(xp: Any, x: Any) -> Any:
    return _chance_below(xp, x) + x * xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def _divisor(xp: Any, x: Any, square: Any) -> Any:
    """Return 1 + exp(-2u), whose inverse is (1 + tanh(u)) / 2. exp is faster than tanh."""
    divisor = square * -_CUBIC
    divisor -= _LINEAR
    divisor *= x
    xp.exp(divisor, out=divisor)
    divisor += 1
    return divisor


def _tanh_gelu(xp: Any, x: Any, out: Any) -> None:
    xp.divide(x, _divisor(xp, x, xp.square(x)), out=out)


def _tanh_gelu_slope(xp: Any, x: Any) -> Any:
    """Return the derivative gate * (1 + (1 - gate) * x * 2u'), with few temporary arrays."""
    slope = xp.square(x)
    gate = 1 / _divisor(xp, x, slope)
    slope *= 3 * _CUBIC
    slope += _LINEAR
    slope *= 1 - gate
    slope *= x
    slope += 1
    slope *= gate
    return slope


def survivors(count: int, p: float) -> Callable[[Any], Any]:
    """Draw a dropout mask, and return a function that computes that same mask at every call."""
    values = random.draw(count, None, lambda xp, w, _: random.uniform(xp, w, dtypes.float32) >= p)
    return lambda xp: values(xp, dtypes.boolean)


def boost(p: float) -> float:
    """Return the factor on the elements that dropout keeps, so that the mean stays the same."""
    return 1 / (1 - p) if p < 1 else 0.0


@overridable
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and divide the others by `1 - p`.

    Unless `training` is true, it returns the input itself. An element costs 1 FLOP each way, and
    one byte of the mask that is saved for backward.

    Example:
        >>> set(F.dropout(sim.ones(100), p=0.5).tolist()) == {0.0, 2.0}
        True
    """
    check_fraction("The probability of dropout", p)
    if not training or not p:
        return input
    check_one_dtype("dropout", input)
    shape, count = input.shape, input.numel()
    drawn = survivors(count, p)

    def masked(xp: Any, x: Any, mask: Any) -> Any:
        return x * mask * boost(p)

    def kernel(xp: Any, x: Any) -> Any:
        mask = drawn(xp).reshape(shape)
        return masked(xp, x, mask), mask

    def rule(g: Tensor, mask: Tensor) -> Tensor:
        return compute(masked, [g, mask], shape, g.dtype, count)

    y, mask = compute_many(kernel, [input], [(shape, input.dtype), (shape, dtypes.boolean)], count)
    track("dropout", y, (input, rule, mask))
    return input.copy_(y) if inplace else y
