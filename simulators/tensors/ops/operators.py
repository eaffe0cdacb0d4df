"""Python's operators, and NumPy's functions, on tensors."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from simulators.errors import NotSupported
from simulators.tensors import gpu
from simulators.tensors.ops import arithmetic, choices, comparisons, functions, products, views
from simulators.tensors.ops.missing import INSTEAD
from simulators.tensors.tensor import SPECIAL, Tensor, method

Binary = Callable[[Any, Any], Tensor]

# The name in Python's data model, the op, and NumPy's ufunc.
ARITHMETIC: list[tuple[str, Binary, np.ufunc]] = [
    ("add", arithmetic.add, np.add),
    ("sub", arithmetic.sub, np.subtract),
    ("mul", arithmetic.mul, np.multiply),
    ("truediv", arithmetic.div, np.true_divide),
    ("floordiv", arithmetic.floor_divide, np.floor_divide),
    ("mod", arithmetic.remainder, np.remainder),
    ("pow", arithmetic.pow, np.power),
    ("and", comparisons.bitwise_and, np.bitwise_and),
    ("or", comparisons.bitwise_or, np.bitwise_or),
    ("xor", comparisons.bitwise_xor, np.bitwise_xor),
    ("lshift", comparisons.bitwise_left_shift, np.left_shift),
    ("rshift", comparisons.bitwise_right_shift, np.right_shift),
    ("matmul", products.matmul, np.matmul),
]
COMPARISONS: list[tuple[str, Binary, np.ufunc]] = [
    ("eq", comparisons.eq, np.equal),
    ("ne", comparisons.ne, np.not_equal),
    ("lt", comparisons.lt, np.less),
    ("le", comparisons.le, np.less_equal),
    ("gt", comparisons.gt, np.greater),
    ("ge", comparisons.ge, np.greater_equal),
]
UFUNCS: dict[np.ufunc, Any] = {ufunc: op for _, op, ufunc in ARITHMETIC + COMPARISONS} | {
    np.negative: functions.neg,
    np.absolute: functions.abs,
    np.maximum: choices.maximum,
    np.minimum: choices.minimum,
    **{getattr(np, name): getattr(Tensor, name) for name in ("exp", "log", "sqrt", "tanh")},
    **{getattr(np, name): getattr(Tensor, name) for name in ("sin", "cos", "isnan", "isfinite")},
}
ONLY_LOOK = frozenset(
    {np.allclose, np.isclose, np.array_equal, np.shape, np.ndim, np.size, np.atleast_1d, np.ravel}
    | {np.shares_memory, np.may_share_memory, np.broadcast_arrays}
)
"""NumPy functions that get the values, since nobody expects a tensor or a gradient from them."""

_OPERANDS = (Tensor, int, float, np.generic, np.ndarray, list, tuple)


def _operator(op: Binary, reflected: bool = False) -> Binary:
    """Wrap an op as the method behind an operator. A reflected one serves `2 - x`."""
    op = getattr(op, "__wrapped__", op)  # an operator has no keywords to check

    def operator(x: Tensor, other: Any) -> Tensor:
        if not isinstance(other, _OPERANDS) and not gpu.is_array(other):
            return NotImplemented  # type: ignore[no-any-return]  # Python then asks `other`
        if type(x) in SPECIAL or type(other) in SPECIAL:
            special: Any = x if type(x) in SPECIAL else other
            result: Tensor = special._take_over(op, (other, x) if reflected else (x, other), {})
            return result
        return op(other, x) if reflected else op(x, other)

    return operator


def _unchanged(x: Tensor) -> Tensor:
    return x


def _reversed_axes(x: Tensor) -> Tensor:
    """A view with the axes in reverse order, which for a matrix is its transpose."""
    return views.permute(x, [*reversed(range(x.ndim))])


def _transposed_matrices(x: Tensor) -> Tensor:
    """A view with the last two axes swapped, which transposes each matrix of a batch."""
    return views.transpose(x, -2, -1)


def _where(x: Tensor, condition: Any, other: Any) -> Tensor:
    """Return this tensor's elements where `condition` is true, and `other` elsewhere."""
    chosen: Tensor = choices.where(condition, x, other)
    return chosen


for _name, _op, _ in ARITHMETIC + COMPARISONS:
    setattr(Tensor, f"__{_name}__", _operator(_op))
for _name, _op, _ in ARITHMETIC:
    setattr(Tensor, f"__r{_name}__", _operator(_op, reflected=True))
    if _in_place := getattr(Tensor, f"{_op.__name__}_", None):
        setattr(Tensor, f"__i{_name}__", _operator(_in_place))
for _name, _other in {
    "__neg__": functions.neg,
    "__pos__": _unchanged,
    "__abs__": functions.abs,
    "__invert__": comparisons.bitwise_not,
    "T": property(_reversed_axes),
    "mT": property(_transposed_matrices),
    "clip": choices.clamp,
    "where": _where,
}.items():
    setattr(Tensor, _name, _other)


@method
def __iter__(x: Tensor) -> Iterator[Tensor]:
    return (x[i] for i in range(len(x)))


@method
def __contains__(x: Tensor, element: Any) -> bool:
    return bool(comparisons.eq(x, element).any())


@method
def __array_ufunc__(_: Tensor, ufunc: np.ufunc, how: str, *inputs: Any, **options: Any) -> Any:
    """Run our own op for a NumPy ufunc. This is also how `array + tensor` gives a tensor."""
    if how != "__call__" or options or ufunc not in UFUNCS:
        raise _not_offered(ufunc.__name__ if how == "__call__" else f"{ufunc.__name__}.{how}")
    return UFUNCS[ufunc](*inputs)


@method
def __array_function__(_: Tensor, function: Any, __: Any, arguments: Any, options: Any) -> Any:
    """Hand the values to a NumPy function that only inspects them, and refuse any other."""
    if function not in ONLY_LOOK:
        raise _not_offered(function.__name__)
    return function(*[np.asarray(x) if isinstance(x, Tensor) else x for x in arguments], **options)


def _not_offered(name: str) -> NotSupported:
    own = f"Write x.{name}(), or give" if hasattr(Tensor, name) else "Give"
    if name in INSTEAD:
        own = f"{INSTEAD[name]} Or give"
    return NotSupported(
        f"NumPy's {name} does not take tensors in this way: it would lose their device, gradient "
        f"and cost. {own} NumPy x.detach().numpy()."
    )
