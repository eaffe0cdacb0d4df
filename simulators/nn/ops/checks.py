"""Checks of arguments that the ops of `nn.functional` share."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from simulators import phrases
from simulators.errors import (
    DTypeMismatch,
    IndexOutOfBounds,
    InvalidOperation,
    ShapeMismatch,
    UnsupportedDType,
)
from simulators.tensors import dtypes
from simulators.tensors.shapes import Shape
from simulators.tensors.tensor import Tensor, check_tensor


def check_one_dtype(name: str, input: Tensor, *others: Tensor | None) -> None:
    """Raise unless all the tensors have the same dtype, and it is a float."""
    check_tensor(input, name)
    for other in others:
        if other is None:
            continue
        check_tensor(other, name)
        if other._storage.dtype != input._storage.dtype:
            raise DTypeMismatch(
                other.dtype.name,
                input.dtype.name,
                message=f"{name} needs one dtype, but its input is {input.dtype} and meets "
                f"{other.dtype}. Convert with x.to(dtype) or model.to(dtype). NumPy's arrays are "
                "float64 unless told otherwise.",
            )
    if input._storage.dtype not in dtypes.FLOATS:
        message = f"{name} needs floats, not {input.dtype}. Convert with x.float()."
        raise UnsupportedDType(input.dtype.name, message=message)


def check_shape(what: str, x: Tensor | None, shape: Shape) -> None:
    if x is not None and x.shape != shape:
        message = f"{what} must have shape {shape}, not {x.shape}."
        raise ShapeMismatch(shape, x.shape, message=message)


def check_axes(what: str, x: Tensor, *forms: str) -> None:
    """Raise unless `x` has as many axes as one of the `forms`, such as "batch, channels"."""
    check_tensor(x, what)
    counts = _numbers_of_axes(forms)
    if x.ndim not in counts:
        wanted = " or ".join(f"({form})" for form in forms)
        message = f"{what} must have shape {wanted}, not {x.shape}."
        raise ShapeMismatch((-1,) * counts[0], x.shape, message=message)


@cache
def _numbers_of_axes(forms: tuple[str, ...]) -> list[int]:
    return [form.count(",") + 1 for form in forms]


def check_integers(what: str, x: Tensor) -> None:
    check_tensor(x, what)
    if x.dtype not in dtypes.INTEGERS:
        message = f"{what} must be integers, not {x.dtype}. Convert with x.long()."
        raise DTypeMismatch("int64", x.dtype.name, message=message)


def check_indices(indices: Any, size: int, story: str) -> None:
    """Raise for an array index that is out of bounds, which NumPy or CuPy might wrap around."""
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not 0 <= index < size:
            message = f"{story} run from 0 to {size - 1}, and {index} is not among them."
            raise IndexOutOfBounds(index, size, message=message)


def check_choice(what: str, value: object, options: Sequence[str]) -> None:
    if value not in options:
        raise InvalidOperation(f"There is no {what} {value!r}. {phrases.choices(value, options)}")


def check_fraction(what: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise InvalidOperation(f"{what} lies between 0 and 1, and {value} does not.")
