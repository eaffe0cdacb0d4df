"""Elementwise ops. Any axis may be cut, and a pending sum survives only an op that is linear."""

import inspect
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

from simulators.errors import NotSupported
from simulators.parallel.dtensor.propagation import (
    blocks_for,
    chosen,
    mixed,
    on_one_mesh,
    propagate,
)
from simulators.parallel.dtensor.strategies import OpAxes, Strategy, linear_in_all, linear_in_each
from simulators.parallel.dtensor.tensor import DTensor
from simulators.tensors import shapes
from simulators.tensors.graph import check_writable, is_tracked
from simulators.tensors.ops.elementwise import IN_PLACE_TOO
from simulators.tensors.shapes import Shape
from simulators.tensors.special import composed
from simulators.tensors.tensor import Tensor

OTHERS = "maximum minimum logaddexp where isnan isinf isfinite isclose logical_not bitwise_not"
ACTIVATIONS = (
    "relu leaky_relu gelu silu elu selu mish softplus softsign hardtanh hardsigmoid hardswish "
    "logsigmoid"
)

DTensor._rule("mse_loss l1_loss binary_cross_entropy_with_logits normalize")(composed)


def broadcast_labels(shape: Shape, whole: Shape) -> list[int | None]:
    """Label each axis with its place in `whole`. One that is stretched to fit cannot be cut."""
    places = range(len(whole) - len(shape), len(whole))
    return [at if size == whole[at] else None for at, size in zip(places, shape, strict=True)]


def _axes(call: tuple[str, tuple[int, ...]], *operands: Shape) -> OpAxes:
    whole = reduce(shapes.broadcast, operands)
    if call[0].endswith("_"):
        shapes.check_fits(whole, operands[0])
    labels = [broadcast_labels(shape, whole) for shape in (*operands, whole)]
    return OpAxes(labels, whole, _linearity(call[0].rstrip("_"), call[1]))


def _linearity(name: str, places: tuple[int, ...]) -> list[Strategy]:
    """Return the partial strategies of an op whose tensors are at these places in its call."""
    count = len(places)
    if name in ("neg", "zero") or (name in ("add", "sub", "copy") and places == (0, 1)):
        return linear_in_all(count)  # but x + 1 would add 1 on every rank
    if name == "mul":
        return linear_in_each(count, range(count))
    return linear_in_each(count, [0]) if name == "div" and places[0] == 0 else []


def _prepared(
    op: Any, arguments: tuple[Any, ...], options: dict[str, Any], in_place: bool
) -> tuple[Callable[..., Tensor], list[DTensor], Any]:
    """Return the op as a function of its tensors alone, those tensors, and how it will run."""
    name, values = op.__name__, [*arguments, *options.values()]
    places, tensors = [], []
    for place, value in enumerate(values):
        if isinstance(value, Tensor):
            places.append(place)
            tensors.append(value)
        elif isinstance(value, list | tuple) or getattr(value, "shape", None):
            raise mixed(name)
    operands = on_one_mesh(name, tensors)

    def local_op(*blocks: Tensor) -> Any:
        for place, block in zip(places, blocks, strict=True):
            values[place] = block
        return op(*values[: len(arguments)], **dict(zip(options, values[len(arguments) :])))  # noqa: B905

    if options and (places[-1] >= len(arguments) or options.get("rounding_mode")):
        name = "other_" if in_place else "other"  # not known to be linear
    shardings = [x._storage.form[1] for x in operands]
    choice = chosen(_axes, (name, tuple(places)), in_place, *shardings)
    return op if len(places) == len(arguments) and not options else local_op, operands, choice


@DTensor._rule(" ".join([*IN_PLACE_TOO, OTHERS]))
def elementwise(op: Any, *arguments: Any, **options: Any) -> Tensor:
    if op.__name__ == "where" and len(arguments) + len(options) == 1:
        raise NotSupported(f"A DTensor has no rule for where(condition). {DTensor._advice}")
    return propagate(op.__name__, *_prepared(op, arguments, options, in_place=False))


@DTensor._rule(" ".join(f"{name}_" for name in (*IN_PLACE_TOO, "copy", "fill", "zero")))
def in_place(op: Any, x: Tensor, *others: Any, **options: Any) -> Tensor:
    if not isinstance(x, DTensor):
        raise mixed(op.__name__)
    local_op, operands, choice = _prepared(op, (x, *others), options, in_place=True)
    if not is_tracked(*operands) or not x.is_floating_point():
        local_op(*blocks_for(choice, operands))
        return x
    check_writable(x)

    def on_copies(*blocks: Tensor) -> Tensor:  # backward may need the values as they were
        return local_op(*[b.clone() if b._storage is x._local._storage else b for b in blocks])

    result = propagate(op.__name__, on_copies, operands, choice)
    x._local.copy_(result._local)
    x._node, x._output = result._node, result._output
    return x


@DTensor._rule(ACTIVATIONS)
def activation(op: Any, *arguments: Any, **options: Any) -> Tensor:
    if len(arguments) == 1 and not options:
        return elementwise(op, *arguments)
    settings = _signature(op).bind(*arguments, **options).arguments
    x = settings.pop("input")
    if settings.pop("inplace", False):
        overwritten: Tensor = x.copy_(elementwise(op, x.clone(), **settings))
        return overwritten
    return elementwise(op, x, **settings)


@DTensor._rule("dropout")
def dropout(
    op: Any, input: Tensor, p: float = 0.5, training: bool = True, *_: Any, **__: Any
) -> Any:
    if training and p:
        raise NotSupported(
            "A DTensor has no rule for dropout in training, where replicas would need the same "
            f"random numbers and shards different ones. {DTensor._advice}"
        )
    return input


_signature = cache(inspect.signature)
