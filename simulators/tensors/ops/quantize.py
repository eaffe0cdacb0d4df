"""Compressing floats to a quarter of float32's size, as for gradients on a slow link."""

from simulators import units
from simulators.errors import DTypeMismatch, InvalidOperation, ShapeMismatch, UnsupportedDType
from simulators.tensors.dtypes import float32, int8
from simulators.tensors.execute import compute, compute_many
from simulators.tensors.kernels.quantize import count_blocks, dequantize, quantize
from simulators.tensors.tensor import Tensor, check_tensor, overridable

# Both ops are charged for their bytes alone. They are far from a GPU's limit on arithmetic, and
# with no FLOPs half precision reaches the kernel as it is.


@overridable
def quantize_int8(input: Tensor, block_size: int = 256) -> tuple[Tensor, Tensor]:
    """Compress floats to one byte each, with a scale for each block of elements.

    The elements are taken in row-major order, `block_size` at a time, and the last block may be
    short. A block's scale is its largest magnitude over 127. A block with a NaN or an infinity
    comes back as NaN. No gradient flows through. This function is the lab's own, and works on every
    device.

    Returns:
        The int8 codes, in the shape of `input`, and the float32 scales.

    Example:
        >>> codes, scales = sim.quantize_int8(sim.tensor([254.0, -100.0, 3.1]))
        >>> codes.tolist(), scales.tolist()
        ([127, -50, 2], [2.0])
        >>> sim.dequantize_int8(codes, scales).tolist()
        [254.0, -100.0, 4.0]
    """
    check_tensor(input, "quantize_int8")
    if not input.is_floating_point():
        message = f"quantize_int8 is for floats, not {input.dtype}. Convert it with .float()."
        raise UnsupportedDType(input.dtype.name, message=message)
    size = _checked(block_size)
    results = [(input.shape, int8), ((count_blocks(input.numel(), size),), float32)]
    codes, scales = compute_many(quantize, [input, size], results)
    return codes, scales


@overridable
def dequantize_int8(codes: Tensor, scales: Tensor, block_size: int = 256) -> Tensor:
    """Restore float32 values from the codes and scales of `quantize_int8`.

    Pass the same `block_size` to both. Each value comes back within half of its block's scale,
    unless that scale is itself under 1.2e-38.
    """
    for name, x, dtype in [("codes", codes, int8), ("scales", scales, float32)]:
        check_tensor(x, "dequantize_int8")
        if x.dtype != dtype:
            message = f"The {name} must be {dtype}, as from quantize_int8, not {x.dtype}."
            raise DTypeMismatch(dtype.name, x.dtype.name, message=message)
    size = _checked(block_size)
    wanted = (count_blocks(codes.numel(), size),)
    if scales.shape != wanted:
        raise ShapeMismatch(
            wanted,
            scales.shape,
            message=f"{codes.numel():,} codes in blocks of {size:,} need scales of shape {wanted}, "
            f"not {scales.shape}. Pass the block_size that quantize_int8 was given.",
        )
    return compute(dequantize, [codes, scales, size], codes.shape, float32)


def _checked(block_size: int) -> int:
    if (size := units.whole(block_size, "block_size")) < 1:
        raise InvalidOperation(f"A block holds at least one element, so {size} is no block_size.")
    return size
