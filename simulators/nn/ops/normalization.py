"""Bringing numbers to mean 0 and variance 1: across an example's features, or across the batch.

Backward keeps the input and its statistics, which are float32 when the input is half precision.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from simulators.autograd.modes import no_grad
from simulators.errors import InvalidOperation, InvalidShape
from simulators.nn.ops.checks import check_axes, check_one_dtype, check_shape
from simulators.nn.ops.linear import column_sums
from simulators.op_costs.work import RowWise
from simulators.tensors import dtypes, shapes
from simulators.tensors.autocast import in_float32
from simulators.tensors.execute import compute, compute_many
from simulators.tensors.graph import Gradients, track, track_together
from simulators.tensors.shapes import Shape
from simulators.tensors.tensor import Tensor, overridable

Moments = tuple[Tensor, Tensor, Any]
"""Each channel's mean and variance, and the number of values in a channel."""


@overridable
@in_float32
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Return `(x - mean) / sqrt(variance + eps) * weight + bias` for each example.

    The mean and the variance are over the last axes, which have `normalized_shape`. An element
    costs 7 FLOPs, and 12 in backward. It saves the input and two numbers for each example.
    """
    return _across_features("layer_norm", input, normalized_shape, weight, bias, eps)


@overridable
@in_float32
def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Divide each example by its root mean square over the last axes, and multiply by `weight`.

    This is `layer_norm` with no mean subtracted and no bias, and costs the same. The default `eps`
    is the machine epsilon of the dtype that it computes in.
    """
    return _across_features("rms_norm", input, normalized_shape, weight, None, eps)


@overridable
def normalize(input: Tensor, p: float = 2.0, dim: shapes.Dims = 1, eps: float = 1e-12) -> Tensor:
    """Divide each vector along `dim` by its p-norm, or by `eps` if that is larger.

    Example:
        >>> F.normalize(sim.tensor([[3.0, 4.0]]))
        tensor([[0.6, 0.8]])
    """
    check_one_dtype("normalize", input)
    return input / input.norm(p, dim, keepdim=True).clamp_min(eps)


def _across_features(
    name: str, x: Tensor, features: Any, weight: Tensor | None, bias: Tensor | None, eps: Any
) -> Tensor:
    check_one_dtype(name, x, weight, bias)
    features, centred = shapes.sizes([features]), name == "layer_norm"
    leading = x.shape[: max(x.ndim - len(features), 0)]
    check_shape(f"The input of a {name} over {features}", x, (*leading, *features))
    check_shape(f"{name}'s weight", weight, features)
    check_shape(f"{name}'s bias", bias, features)
    shape, matrix = x.shape, (math.prod(leading), math.prod(features))

    def kernel(xp: Any, x: Any, weight: Any, bias: Any) -> Any:
        x = x.reshape(matrix)
        mean = _row_means(xp, x) if centred else xp.zeros((len(x), 1), x.dtype)
        y = x - mean
        variance = _row_products(xp, y, y) / matrix[1]
        scale = 1 / xp.sqrt(variance + (np.finfo(x.dtype).eps if eps is None else float(eps)))
        y *= scale
        if weight is not None:
            y *= weight.reshape(-1)
        if bias is not None:
            y += bias.reshape(-1)
        return y.reshape(shape), mean, scale

    statistic = ((matrix[0], 1), dtypes.working(x.dtype))
    results = [(shape, x.dtype), statistic, statistic]
    y, mean, scale = compute_many(kernel, [x, weight, bias], results, RowWise(7 * x.numel()))
    rule = partial(_of_features, features, centred)
    label = "layerNorm" if centred else "rmsNorm"
    return track_together(label, y, [x, weight, bias], rule, [x, mean, scale, weight])


def _row_means(xp: Any, x: Any) -> Any:
    return (x @ xp.ones(x.shape[1], x.dtype))[:, None] / x.shape[1]


def _row_products(xp: Any, a: Any, b: Any) -> Any:
    return xp.einsum("ij,ij->i", a, b)[:, None]


def _of_features(
    features: Shape, centred: bool, g: Tensor, wanted: Sequence[bool], *saved: Any
) -> Gradients:
    shape, width = g.shape, math.prod(features)
    check_shape("In backward, the norm's weight", saved[-1], features)

    def kernel(xp: Any, g: Any, x: Any, mean: Any, scale: Any, weight: Any) -> Any:
        g, normal = g.reshape(len(mean), width), x.reshape(len(mean), width) - mean
        normal *= scale
        of_weight, of_bias = xp.einsum("ij,ij->j", g, normal), column_sums(xp, g)
        of_x = g.copy() if weight is None else g * weight.reshape(-1)
        # What would only stretch or shift a whole row has no effect, so those parts are taken out.
        normal *= _row_products(xp, of_x, normal) / width
        if centred:
            of_x -= _row_means(xp, of_x)
        of_x -= normal
        of_x *= scale
        found = of_x.reshape(shape), of_weight.reshape(features), of_bias.reshape(features)
        return list(compress(found, wanted))

    results = [(own, g.dtype) for own in compress([shape, features, features], wanted)]
    flops = sum(compress([9, 2, 1], wanted)) * g.numel()
    gradients = iter(compute_many(kernel, [g, *saved], results, RowWise(flops)))
    return [next(gradients) if is_wanted else None for is_wanted in wanted]


@overridable
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Bring each channel of axis 1 to mean 0 and variance 1, and then scale and shift it.

    With `training`, it uses the batch's statistics, and moves the running ones towards them by the
    fraction `momentum`, in place. Otherwise it uses the running ones.
    """
    running = running_mean, running_var
    return across_batch(input, moments if training else None, running, weight, bias, momentum, eps)


def across_batch(
    x: Tensor,
    measure: Callable[[Tensor], Moments] | None,
    running: Sequence[Any],
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: Any,
    eps: float,
) -> Tensor:
    """Normalise by the statistics that `measure` returns or, without it, by the running ones.

    Gradients flow back through those statistics, so `measure` may combine those of several ranks.
    """
    check_one_dtype("batch_norm", x, weight, bias)
    precise = dtypes.working(x.dtype)  # statistics may stay float32 in a half-precision model
    check_one_dtype("batch_norm", x, *(s for s in running if getattr(s, "dtype", None) != precise))
    if x.ndim < 2:
        raise InvalidShape(f"batch_norm needs shape (batch, channels, ...), not {x.shape}.")
    for each in (*running, weight, bias):
        if each is not None:
            check_axes("A weight or statistic of batch_norm", each, "channels")
            wanted = shapes.replaced(x.shape, 1, len(each))
            check_shape(f"The input of a batch_norm over {len(each)} channels", x, wanted)
    if measure:
        mean, variance, count = measure(x)
        if isinstance(count, int) and count < 2:
            raise InvalidShape(
                f"Shape {x.shape} has too few values in a channel for batch_norm to find their "
                "variance. Train on larger batches, or call model.eval() first."
            )
        with no_grad():
            for old, new in zip(running, (mean, variance * count / (count - 1)), strict=True):
                if old is not None:
                    old.add_((new - old) * momentum)
    elif any(each is None for each in running):
        raise InvalidOperation("Outside training, batch_norm needs running_mean and running_var.")
    else:
        mean, variance = (each.to(precise, copy=True) for each in running)
    scale = (variance + eps).rsqrt()
    return _rescaled(x, mean, scale if weight is None else scale * weight, bias)


def _other_axes(ndim: int) -> tuple[int, ...]:
    return 0, *range(2, ndim)


def _by_channel(values: Any, x: Any) -> Any:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def moments(x: Tensor) -> Moments:
    """Return each channel's mean and variance over this batch, and its number of values."""
    axes, count = _other_axes(x.ndim), math.prod(shapes.replaced(x.shape, 1))

    def kernel(xp: Any, x: Any) -> Any:
        mean = x.sum(axes) / count
        return xp.stack([mean, xp.square(x - _by_channel(mean, x)).sum(axes) / count])

    def gradient(xp: Any, g: Any, x: Any, both: Any) -> Any:
        of_x = x - _by_channel(both[0], x)
        of_x *= _by_channel(2 * g[1] / count, x)
        of_x += _by_channel(g[0] / count, x)
        return of_x

    def rule(g: Tensor, x: Tensor, both: Tensor) -> Tensor:
        return compute(gradient, [g, x, both], x.shape, x.dtype, 3 * x.numel())

    both = compute(kernel, [x], (2, x.shape[1]), dtypes.working(x.dtype), 4 * x.numel())
    mean, variance = track("moments", both, (x, rule, x, both)).unbind()
    return mean, variance, count


def _rescaled(x: Tensor, mean: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    def kernel(xp: Any, x: Any, mean: Any, scale: Any, bias: Any) -> Any:
        y = x - _by_channel(mean, x)
        y *= _by_channel(scale, x)
        if bias is not None:
            y += _by_channel(bias, x)
        return y

    y = compute(kernel, [x, mean, scale, bias], x.shape, x.dtype, 3 * x.numel())
    return track_together("batchNorm", y, [x, mean, scale, bias], _of_rescaled, [x, mean, scale])


def _of_rescaled(
    g: Tensor, wanted: Sequence[bool], x: Tensor, mean: Tensor, scale: Tensor
) -> Gradients:
    def kernel(xp: Any, g: Any, x: Any, mean: Any, scale: Any) -> Any:
        axes = _other_axes(x.ndim)
        of_bias, of_scale = g.sum(axes), (g * (x - _by_channel(mean, x))).sum(axes)
        found = g * _by_channel(scale, x), -of_bias * scale, of_scale, of_bias
        return list(compress(found, wanted))

    results = list(compress([(x.shape, x.dtype), *[(mean.shape, mean.dtype)] * 3], wanted))
    flops = sum(compress([1, 3, 1], [wanted[0], wanted[2], wanted[1] or wanted[3]])) * x.numel()
    gradients = iter(compute_many(kernel, [g, x, mean, scale], results, flops))
    return [next(gradients) if is_wanted else None for is_wanted in wanted]
