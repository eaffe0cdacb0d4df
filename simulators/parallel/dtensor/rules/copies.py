"""Copies, conversions, new tensors like an old one, and an optimizer's step."""

from collections.abc import Sequence
from typing import Any

from simulators.errors import DataError, InvalidOperation
from simulators.parallel.dtensor.placements import without_partial
from simulators.parallel.dtensor.propagation import on_one_mesh
from simulators.parallel.dtensor.tensor import DTensor, block_as, wrapped
from simulators.tensors import dtypes
from simulators.tensors.graph import mark_as_view, track
from simulators.tensors.ops.copying import placement
from simulators.tensors.tensor import Tensor, check_alike


@DTensor._rule("clone contiguous")
def _copy(op: Any, x: DTensor) -> Tensor:
    local = op(x._local)
    y = track(op.__name__, wrapped(local, x.device_mesh, x._sharding), (x, lambda g: g))
    return mark_as_view(y, x) if local is x._local else y


@DTensor._rule("to")
def _to(op: Any, x: Tensor, *targets: Any, copy: bool = False, **options: Any) -> Any:
    if not isinstance(x, DTensor):  # a DTensor only lends its dtype and device
        return op(x, *targets, copy=copy, **options)
    options.pop("non_blocking", None)
    device, dtype = placement(*targets, **options)
    if not copy and device in (None, x.device) and (dtype is None or dtype == x.dtype):
        return x
    how, source = x._sharding, x.device
    if dtype is not None and dtype != x.dtype and dtype not in dtypes.FLOATS:
        how = how.placed(without_partial(how.placements))  # rounding each term is not linear
    local = op(block_as(x, how.placements), device=device, dtype=dtype, copy=copy)
    return track("to", wrapped(local, x.device_mesh, how), (x, lambda g: g.to(source)))


@DTensor._rule("empty_like zeros_like ones_like full_like")
def _like(op: Any, x: DTensor, *arguments: Any, requires_grad: bool = False, **options: Any) -> Any:
    how = x._sharding.placed(without_partial(x.placements))
    local = op(x._local, *arguments, **options)
    return wrapped(local, x.device_mesh, how).requires_grad_(requires_grad)


@DTensor._rule("item")
def _item(op: Any, x: DTensor) -> Any:
    if x.numel() != 1:
        raise DataError(f"A DTensor of shape {x.shape} is not a single number. Reduce it first.")
    return op(x.detach().full_tensor())


@DTensor._rule("update")
def _step(op: Any, kernel: Any, targets: Sequence[Tensor], inputs: Any, work: Any) -> None:
    """Run an optimizer's kernel on the blocks, once the gradient lies as its parameter does."""
    operands = on_one_mesh("An update in place", [*targets, *inputs])
    param = operands[0]
    for x in operands:
        check_alike(param, x, "An optimizer's state", any_dtype=True)
    for x in operands[: len(targets)]:
        if x.placements != without_partial(param.placements):
            raise InvalidOperation(
                "An optimizer needs a parameter and its state in the same placements, and none "
                f"partial. It has {list(param.placements)} and {list(x.placements)}."
            )
    blocks = [block_as(x, param.placements) for x in operands]
    share = blocks[0].numel() / (param.numel() or 1)
    op(kernel, blocks[: len(targets)], blocks[len(targets) :], work * share)
