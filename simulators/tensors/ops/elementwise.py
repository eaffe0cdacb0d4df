"""What all elementwise ops share: broadcasting, promotion, and a form that works in place."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from simulators.errors import DTypeMismatch
from simulators.tensors import dtypes, shapes
from simulators.tensors.dtypes import DType
from simulators.tensors.execute import Kernel, compute, update
from simulators.tensors.graph import check_writable, is_tracked, overwritten
from simulators.tensors.ops.creation import scalar
from simulators.tensors.shapes import Shape
from simulators.tensors.tensor import Op, Tensor, method, named

_into: ContextVar[Tensor | None] = ContextVar("into", default=None)

IN_PLACE_TOO: list[str] = []
"""The names of the elementwise ops that have a form in place."""


def outcome(values: Sequence[Any]) -> tuple[Shape, DType]:
    """Return the shape that these tensors and numbers broadcast to, and their common dtype."""
    specs: list[Any] = [
        (x._layout.shape, x._storage.dtype) if isinstance(x, Tensor) else type(x) for x in values
    ]
    return _outcome(*specs)


@lru_cache(maxsize=4096)
def _outcome(*operands: tuple[Shape, DType] | type) -> tuple[Shape, DType]:
    shape: Shape = ()
    weighted = []
    for operand in operands:
        if isinstance(operand, type):
            weighted.append((dtypes.OF_NUMBER[operand], 0))
        else:
            shape = shapes.broadcast(shape, operand[0])
            weighted.append((operand[1], 2 if operand[0] else 1))
    return shape, dtypes.common(weighted)


def result_type(*values: Any) -> DType:
    return outcome(values)[1]


def apply(
    kernel: Kernel | str,
    *values: Any,
    dtype: DType | None = None,
    gives: DType | None = None,
    flops: float = 1,
) -> Tensor:
    """Run an elementwise kernel on tensors and numbers, which are broadcast against each other.

    Inside an in-place op, the result is written into that op's tensor, and no new one is made.

    Args:
        kernel: A function `kernel(xp, *arrays)`, or the name of a NumPy ufunc.
        dtype: What the operands are converted to. The default is their common dtype.
        gives: The result's dtype, if that is not `dtype`.
        flops: The arithmetic for each element.
    """
    shape, common = outcome(values)
    dtype = common if dtype is None else dtype
    gives, working = dtype if gives is None else gives, dtypes.working(dtype)
    flops *= math.prod(shape)

    def run(xp: Any, *arrays: Any, **out: Any) -> Any:
        alike = []
        for x in arrays:
            if type(x) in dtypes.OF_NUMBER:
                x = scalar(x, working)
            alike.append(x if x.dtype == working else x.astype(working))
        return getattr(xp, kernel)(*alike, **out) if isinstance(kernel, str) else kernel(xp, *alike)

    if (target := _into.get()) is None:
        return compute(run, values, shape, gives, flops)

    def run_into(xp: Any, array: Any, *arrays: Any) -> None:
        if isinstance(kernel, str) and array.dtype == working:
            run(xp, *arrays, out=array)
        else:
            array[...] = run(xp, *arrays)

    shapes.check_fits(shape, target.shape)
    if not dtypes.can_hold(target.dtype, gives):
        message = f"A {gives} result cannot be stored in place in {target.dtype}. Write x = x + y."
        raise DTypeMismatch(target.dtype.name, gives.name, message=message)
    update(run_into, [target], values, flops, overwrite=True)
    return target


def in_place_too(*, saves_operands: bool = True) -> Callable[[Op], Op]:
    """Return a decorator that attaches an op as two methods: `x.op(...)` and `x.op_(...)`.

    The op must call `apply` exactly once. With `saves_operands`, its gradient rules need the
    operands, so the in-place form copies those that it is about to overwrite.
    """

    def decorate(op: Op) -> Op:
        op = method(op)

        def in_place(x: Tensor, *others: Any, **options: Any) -> Tensor:
            given = [x, *others]
            if tracked := is_tracked(*given, *options.values()) and x.is_floating_point():
                check_writable(x)
                if saves_operands:  # backward needs them as they were
                    given = [_apart_from(x, value) for value in given]
                    options = {name: _apart_from(x, value) for name, value in options.items()}
            token = _into.set(x.detach())
            try:
                result = op(*given, **options)
            finally:
                _into.reset(token)
            if tracked:
                overwritten(x, result)
            return x

        IN_PLACE_TOO.append(name := op.__name__)
        doc = f"Do `{name}` in place, and return this tensor."
        attached: Any = method(named(f"{name}_", in_place, doc))
        attached.__signature__ = inspect.signature(op)  # what help() shows in place of *others
        return op

    return decorate


def _apart_from(x: Tensor, value: Any) -> Any:
    """Return a copy of `value` if it shares the storage of `x`, and otherwise `value` itself."""
    return value.clone() if isinstance(value, Tensor) and value._storage is x._storage else value


def floating(*values: Any) -> DType:
    """Return the common dtype of the values or, if that is not a float, float32."""
    return dtypes.floating(result_type(*values))
