"""Adding to the ends of axes."""

from collections.abc import Sequence

from simulators.errors import InvalidOperation, InvalidShape
from simulators.nn.ops.checks import check_choice
from simulators.tensors import shapes
from simulators.tensors.ops.creation import arange
from simulators.tensors.ops.joining import cat
from simulators.tensors.tensor import Tensor, check_tensor, overridable


@overridable
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Add elements before and after the last axes of a tensor.

    Args:
        pad: The amounts before and after the last axis, then those of the axis before it, and so
            on. A negative amount cuts elements off.
        mode: "constant" adds `value`, by default 0. "reflect" mirrors the tensor, "replicate"
            repeats its edge, and "circular" wraps around.

    Example:
        >>> F.pad(sim.tensor([1, 2]), (1, 2))
        tensor([0, 1, 2, 0, 0])
    """
    check_tensor(input, "pad")
    check_choice("mode of padding", mode, ("constant", "reflect", "replicate", "circular"))
    if value and mode != "constant":
        raise InvalidOperation(f"Only constant padding takes a value, and this is {mode!r}.")
    amounts = shapes.numbers([pad], "An amount of padding")
    if len(amounts) % 2 or len(amounts) > 2 * input.ndim:
        raise InvalidShape(
            f"pad takes two amounts for each of up to {input.ndim} axes, not {amounts}."
        )
    x = input if amounts else input.clone()
    for i in range(0, len(amounts), 2):
        dim, (before, after) = x.ndim - 1 - i // 2, amounts[i : i + 2]
        if mode == "constant":
            x = _with_constant(x, dim, before, after, value or 0)
        else:
            x = _with_its_own(x, dim, before, after, mode)
    return x


def _with_constant(x: Tensor, dim: int, before: int, after: int, value: float) -> Tensor:
    start, length = max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0)
    if length < 0:
        raise InvalidShape(f"Padding {before, after} cuts more than an axis of {x.shape[dim]} has.")
    head, tail = (
        x.new_full(shapes.replaced(x.shape, dim, max(n, 0)), value) for n in (before, after)
    )
    return cat([head, x.narrow(dim, start, length), tail], dim)


def _with_its_own(x: Tensor, dim: int, before: int, after: int, mode: str) -> Tensor:
    size = x.shape[dim]
    too_much = mode != "replicate" and max(before, after) > size - (mode == "reflect")
    if too_much or not size or before + size + after < 1:
        raise InvalidShape(f"An axis of {size} is too short for {mode} padding of {before, after}.")
    places = arange(-before, size + after, device=x.device)
    if mode == "reflect":
        return x.index_select(dim, size - 1 - (size - 1 - places.abs()).abs())
    return x.index_select(dim, places % size if mode == "circular" else places.clamp(0, size - 1))
