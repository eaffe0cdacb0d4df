"""The formulas of the activation functions, on arrays, each with its derivative.

Where a curve has a kink, its slope there is the one that PyTorch chooses.
"""

from typing import Any, NamedTuple

from simulators.tensors.execute import Kernel

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


class Curve(NamedTuple):
    """An activation and its derivative, as `f(xp, x, *settings)`, and its FLOPs for an element."""

    value: Kernel
    slope: Kernel
    flops: int


def _leak(xp: Any, x: Any, negative_slope: float) -> Any:
    return xp.where(x > 0, x.dtype.type(1), x.dtype.type(negative_slope))


def _elu(xp: Any, x: Any, alpha: float) -> Any:
    return xp.where(x > 0, x, alpha * xp.expm1(x))


def _elu_slope(xp: Any, x: Any, alpha: float) -> Any:
    return xp.where(x > 0, 1, alpha * xp.exp(x))


def _sigmoid(xp: Any, x: Any) -> Any:
    return 1 / (1 + xp.exp(-x))


def _silu_slope(xp: Any, x: Any) -> Any:
    gate = _sigmoid(xp, x)
    return gate * (1 + x * (1 - gate))


def _softplus(xp: Any, x: Any, beta: float, threshold: float) -> Any:
    return xp.where(beta * x > threshold, x, xp.logaddexp(beta * x, 0) / beta)


def _softplus_slope(xp: Any, x: Any, beta: float, threshold: float) -> Any:
    return xp.where(beta * x > threshold, 1, _sigmoid(xp, beta * x))


def _mish_gate(xp: Any, x: Any) -> Any:
    return xp.tanh(xp.logaddexp(x, 0))


def _mish_slope(xp: Any, x: Any) -> Any:
    gate = _mish_gate(xp, x)
    return gate + x * _sigmoid(xp, x) * (1 - gate * gate)


def _hardtanh(xp: Any, x: Any, low: float, high: float) -> Any:
    return xp.minimum(xp.maximum(x, low), high)


def _between(xp: Any, x: Any, low: float, high: float) -> Any:
    return ((low < x) & (x < high)).astype(x.dtype)


def _hardsigmoid(xp: Any, x: Any) -> Any:
    return _hardtanh(xp, x + 3, 0, 6) / 6


def _hardswish_slope(xp: Any, x: Any) -> Any:
    return xp.where(x <= -3, 0, xp.where(x < 3, x / 3 + 0.5, 1))


CURVES = {
    "leakyRelu": Curve(lambda xp, x, slope: x * _leak(xp, x, slope), _leak, 1),
    "elu": Curve(_elu, _elu_slope, 3),
    "selu": Curve(
        lambda xp, x: SELU_SCALE * _elu(xp, x, SELU_ALPHA),
        lambda xp, x: SELU_SCALE * _elu_slope(xp, x, SELU_ALPHA),
        4,
    ),
    "silu": Curve(lambda xp, x: x * _sigmoid(xp, x), _silu_slope, 4),
    "mish": Curve(lambda xp, x: x * _mish_gate(xp, x), _mish_slope, 6),
    "softplus": Curve(_softplus, _softplus_slope, 4),
    "softsign": Curve(lambda xp, x: x / (1 + abs(x)), lambda xp, x: (1 + abs(x)) ** -2, 3),
    "logSigmoid": Curve(lambda xp, x: -xp.logaddexp(-x, 0), lambda xp, x: _sigmoid(xp, -x), 4),
    "hardtanh": Curve(_hardtanh, _between, 2),
    "hardsigmoid": Curve(_hardsigmoid, lambda xp, x: _between(xp, x, -3, 3) / 6, 4),
    "hardswish": Curve(lambda xp, x: x * _hardsigmoid(xp, x), _hardswish_slope, 5),
}
