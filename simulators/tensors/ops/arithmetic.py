"""Elementwise arithmetic on several operands, any of which may be a number."""

import math
from typing import Any

from simulators.errors import InvalidOperation, NotSupported
from simulators.tensors import dtypes
from simulators.tensors.graph import no_gradient, track
from simulators.tensors.ops.creation import operands
from simulators.tensors.ops.elementwise import apply, floating, in_place_too, result_type
from simulators.tensors.tensor import Tensor, method


@in_place_too(saves_operands=False)
def add(input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    """Return `input + alpha * other`, element by element.

    As in all arithmetic, the shapes broadcast, and an operand may be a number, a list or a NumPy
    array. A number does not widen the dtype of a tensor of its own kind.

    Example:
        >>> sim.add(sim.ones(2, 2), sim.tensor([1.0, 2.0]), alpha=10)
        tensor([[11., 21.],
                [11., 21.]])
    """
    a, b = operands(input, other)
    if alpha == 1:
        return track("add", apply("add", a, b), (a, lambda g: g), (b, lambda g: g))
    a, b, k = operands(a, b, alpha)
    y = apply(lambda xp, a, b, k: a + k * b, a, b, k, flops=2)
    return track("add", y, (a, lambda g: g), (b, mul, k))


@in_place_too(saves_operands=False)
def sub(input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    """Return `input - alpha * other`, element by element."""
    a, b = operands(input, other)
    if result_type(a, b) == dtypes.boolean:
        raise InvalidOperation("Bools cannot be subtracted. Use a ^ b, or ~a to invert a mask.")
    if alpha != 1:
        return add(a, b, alpha=-alpha)
    return track("sub", apply("subtract", a, b), (a, lambda g: g), (b, lambda g: -g))


@in_place_too()
def mul(input: Any, other: Any) -> Tensor:
    """Return `input * other`, element by element."""
    a, b = operands(input, other)
    return track("mul", apply("multiply", a, b), (a, mul, b), (b, mul, a))


@in_place_too()
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    """Return `input / other`, element by element.

    Args:
        rounding_mode: None gives floats, also for integers. "floor" rounds each quotient down, and
            "trunc" rounds it towards zero.
    """
    if rounding_mode == "floor":
        return floor_divide(input, other)
    a, b = operands(input, other)
    if rounding_mode == "trunc":
        return track("div", apply(_towards_zero, a, b, flops=3), (a, no_gradient), (b, no_gradient))
    if rounding_mode is not None:
        raise NotSupported(f"rounding_mode is None, 'floor' or 'trunc', not {rounding_mode!r}.")
    return track(
        "div",
        apply("true_divide", a, b, dtype=floating(a, b)),
        (a, div, b),
        (b, lambda *saved: apply(lambda xp, g, a, b: -g * (a / b / b), *saved, flops=3), a, b),
    )


def _towards_zero(xp: Any, a: Any, b: Any) -> Any:
    return xp.trunc(a / b) if a.dtype.kind == "f" else (a - xp.fmod(a, b)) // b


@in_place_too(saves_operands=False)
def floor_divide(input: Any, other: Any) -> Tensor:
    """Return `input // other`: each quotient, rounded down.

    Unlike in PyTorch, an integer divided by 0 gives 0.
    """
    a, b = operands(input, other)
    return track("floorDivide", apply("floor_divide", a, b), (a, no_gradient), (b, no_gradient))


@in_place_too()
def remainder(input: Any, other: Any) -> Tensor:
    """Return `input % other`, which has the sign of `other`.

    Unlike in PyTorch, the remainder of an integer divided by 0 is 0.
    """
    a, b = operands(input, other)
    y = apply("remainder", a, b)
    return track("remainder", y, (a, lambda g: g), (b, lambda g, a, b: -g * (a // b), a, b))


@in_place_too()
def pow(input: Any, exponent: Any) -> Tensor:
    """Return `input ** exponent`, element by element.

    Raises:
        InvalidOperation: If an integer is raised to a negative integer power.
    """
    x, n = operands(input, exponent)

    def of_base(xp: Any, g: Any, x: Any, n: Any) -> Any:
        return xp.where(n == 0, 0, g * n * _power(xp, x, n - 1))

    def of_exponent(xp: Any, g: Any, x: Any, n: Any) -> Any:
        return xp.where((x == 0) & (n >= 0), 0, g * xp.power(x, n) * xp.log(x))

    return track(
        "pow",
        apply(_power, x, n),
        (x, lambda *saved: apply(of_base, *saved, flops=3), x, n),
        (n, lambda *saved: apply(of_exponent, *saved, flops=4), x, n),
    )


def _power(xp: Any, x: Any, n: Any) -> Any:
    if x.dtype.kind != "f" and (n < 0).any():
        raise InvalidOperation("An integer has no negative powers. Make it a float first.")
    if n.ndim == 0 and x.ndim and n in (1, 2, 3):  # many times faster than the general power
        return math.prod([x] * (int(n) - 1), start=x) if n > 1 else x.copy()
    return xp.power(x, n)


@in_place_too()
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    """Return `input + value * tensor1 * tensor2`, computed in one pass over memory."""
    x, a, b, k = operands(input, tensor1, tensor2, value)
    y = apply(lambda xp, x, a, b, k: x + k * a * b, x, a, b, k, flops=3)

    def rule(g: Tensor, other: Any, k: Any) -> Any:
        return g * other * k

    return track("addcmul", y, (x, lambda g: g), (a, rule, b, k), (b, rule, a, k))


@in_place_too()
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    """Return `input + value * tensor1 / tensor2`, computed in one pass over memory."""
    x, a, b, k = operands(input, tensor1, tensor2, value)
    return track(
        "addcdiv",
        apply(lambda xp, x, a, b, k: x + k * a / b, x, a, b, k, dtype=floating(x, a, b), flops=3),
        (x, lambda g: g),
        (a, lambda g, b, k: g * k / b, b, k),
        (b, lambda g, a, b, k: -g * k * a / b / b, a, b, k),
    )


@in_place_too()
def lerp(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    """Interpolate in a straight line: return `input + weight * (end - input)`."""
    a, b, w = operands(input, end, weight)
    return track(
        "lerp",
        apply(lambda xp, a, b, w: a + w * (b - a), a, b, w, dtype=floating(a, b, w), flops=3),
        (a, lambda g, w: g * (1 - w), w),
        (b, mul, w),
        (w, lambda g, a, b: g * (b - a), a, b),
    )


@method
def logaddexp(input: Any, other: Any) -> Tensor:
    """Return `log(exp(input) + exp(other))` for each pair of elements, without overflow.

    Example:
        >>> sim.logaddexp(sim.tensor([1000.0]), sim.tensor([0.0]))
        tensor([1000.])
    """
    a, b = operands(input, other)

    def rule(*saved: Any) -> Tensor:
        return apply(lambda xp, g, mine, rival: g / (1 + xp.exp(rival - mine)), *saved, flops=4)

    y = apply("logaddexp", a, b, dtype=floating(a, b), flops=4)
    return track("logaddexp", y, (a, rule, a, b), (b, rule, b, a))
