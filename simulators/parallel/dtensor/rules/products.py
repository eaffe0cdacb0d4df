"""Matrix products. Cutting the axis that is summed over leaves a partial result."""

from typing import Any

from simulators.errors import ShapeMismatch
from simulators.parallel.dtensor.propagation import blocks_for, chosen, mixed, on_one_mesh
from simulators.parallel.dtensor.rules.elementwise import broadcast_labels
from simulators.parallel.dtensor.strategies import OpAxes, linear_in_each
from simulators.parallel.dtensor.tensor import DTensor, wrapped
from simulators.tensors import shapes
from simulators.tensors.autocast import in_half_precision
from simulators.tensors.graph import track
from simulators.tensors.ops import products
from simulators.tensors.shapes import Shape
from simulators.tensors.special import composed
from simulators.tensors.tensor import Tensor

DTensor._rule("mm bmm mv dot outer")(composed)


def _axes(_: None, a: Shape, b: Shape) -> OpAxes:
    batch = shapes.broadcast(a[:-2], b[:-2])
    labels = [
        [*broadcast_labels(a[:-2], batch), "m", "k"],
        [*broadcast_labels(b[:-2], batch), "k", "n"],
        [*range(len(batch)), "m", "n"],
    ]
    return OpAxes(labels, (*batch, a[-2], b[-1]), linear_in_each(2, [0, 1]))


@DTensor._rule("matmul")
@in_half_precision
def matmul(op: Any, input: Any, other: Any) -> Any:
    if not isinstance(input, DTensor) or not isinstance(other, DTensor):
        raise mixed("matmul")
    a, b = operands = on_one_mesh("matmul", (input, other))
    products.check_product(a, b)
    if a.ndim == 1 or b.ndim == 1:
        return op(a, b)  # it makes matrices of them, and comes back here
    choice = chosen(_axes, None, False, a._sharding, b._sharding)
    y = wrapped(op(*blocks_for(choice, operands)), a.device_mesh, choice.result)
    # The gradients are products of DTensors too, and choose their own collectives. So an operand
    # that had to be gathered is not kept whole until backward.
    return track("matmul", y, (a, _of_left, b), (b, _of_right if b.ndim > 2 else _of_matrix, a))


def _of_left(g: Tensor, b: Tensor) -> Tensor:
    return g @ b.mT


def _of_right(g: Tensor, a: Tensor) -> Tensor:
    return a.mT @ g


def _rows_axes(_: None, a: Shape, b: Shape) -> OpAxes:
    rows = range(len(a) - 1)
    labels = [[*rows, "k"], [*rows, "n"], ["k", "n"]]
    return OpAxes(labels, (a[-1], b[-1]), linear_in_each(2, [0, 1]))


def _of_matrix(g: Tensor, a: Tensor) -> Tensor:
    return _over_rows(a, g)


def _over_rows(a: Tensor, b: Tensor) -> Tensor:
    """Return `a.T @ b`, summed over any batches in the same product."""
    operands = on_one_mesh("The backward of a product", (a, b))
    choice = chosen(_rows_axes, None, False, *[x._sharding for x in operands])
    left, right = (x.unsqueeze(0).flatten(0, -2) for x in blocks_for(choice, operands))
    return wrapped(left.T @ right, operands[0].device_mesh, choice.result)


def _linear_axes(_: None, x: Shape, weight: Shape, *bias: Shape) -> OpAxes:
    if len(weight) != 2 or x[-1:] != weight[1:] or bias not in ((), (weight[:1],)):
        message = (
            f"linear cannot apply a weight of shape {weight} to shape {x}. It takes the shapes "
            "(..., in_features), (out_features, in_features) and, for a bias, (out_features,)."
        )
        raise ShapeMismatch((*x[:-1], *weight[-1:]), x, message=message)
    rows = range(len(x) - 1)
    labels = [[*rows, "k"], ["n", "k"], *[["n"]] * len(bias), [*rows, "n"]]
    partials = linear_in_each(2 + len(bias), [0, 1])
    return OpAxes(labels, (*x[:-1], weight[0]), partials, has_bias=bool(bias))


@DTensor._rule("linear")
@in_half_precision
def linear(op: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    operands = on_one_mesh("linear", (input, weight) if bias is None else (input, weight, bias))
    choice = chosen(_linear_axes, None, False, *[x._sharding for x in operands])
    y = wrapped(op(*blocks_for(choice, operands)), operands[0].device_mesh, choice.result)
    rules = (input, products.matmul, weight), (weight, _over_rows, input), (bias, lambda g: g)
    return track("linear", y, *rules)
