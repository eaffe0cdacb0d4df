"""The two kinds of piece in a checkpoint, and cutting those of one layout from another's.

A piece is a `start` and a `stop`. As numbers they count elements as if the tensor were flat, which
is how ZeRO cuts it. As lists they are opposite corners of a block, which is what a `DTensor` holds.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from simulators.errors import NotSupported
from simulators.parallel.dtensor import DTensor
from simulators.parallel.dtensor.placements import without_partial
from simulators.parallel.pieces import piece_of
from simulators.parallel.sharded.manifest import size_of
from simulators.tensors.ops.creation import empty
from simulators.tensors.ops.joining import cat
from simulators.tensors.shapes import Shape
from simulators.tensors.tensor import Tensor

Place = Sequence[Any]  # a start and a stop


def held_part(x: Tensor) -> tuple[Shape, Any, Any]:
    """Return the shape of the whole tensor, and the start and the stop of this rank's piece."""
    if not isinstance(x, DTensor):
        return piece_of(x)
    if x.placements != without_partial(x.placements):
        raise NotSupported(
            f"A checkpoint cannot be loaded into a DTensor with {list(x.placements)}, or keep an "
            "optimizer's state for one. Redistribute it to Replicate or Shard first."
        )
    if not x.numel() or not any(placement.is_shard() for placement in x.placements):
        return x.shape, 0, x.numel()
    block = x._sharding.block(x.device_mesh.get_coordinate())
    start = [along.start for along in block]
    return x.shape, start, [along.start + len(along) for along in block]


def reduced(x: Tensor) -> Tensor:
    """Take a tensor's pending sums, if it has any. That is a collective."""
    if isinstance(x, DTensor) and (settled := without_partial(x.placements)) != x.placements:
        return x.detach().redistribute(placements=settled)
    return x


def local_part(x: Tensor) -> Tensor:
    """Return what this rank holds of a tensor, in the same memory."""
    return x.detach().to_local() if isinstance(x, DTensor) else x


def part_like(parameter: Tensor, state: Tensor) -> Tensor:
    """Return what this rank holds of an optimizer's state, which must lie as its parameter does."""
    if isinstance(state, DTensor) and state.ndim and held_part(state) != held_part(parameter):
        raise NotSupported(
            f"The optimizer keeps a DTensor with {list(state.placements)}, which is not cut as its "
            "parameter is. Redistribute it to the parameter's placements."
        )
    return local_part(state)


def distributed_like(local: Tensor, x: Tensor) -> Tensor:
    """Return a tensor that is spread as `x` is, and of which this rank holds `local`."""
    if not isinstance(x, DTensor):
        return local
    return DTensor.from_local(local, x.device_mesh, x.placements, shape=x.shape)


def overlap(shape: Shape, one: Place, other: Place) -> bool:
    """Return whether two pieces share elements. Between the two kinds it may err towards True."""
    if isinstance(one[0], int) or isinstance(other[0], int):
        (first, last), (start, stop) = _flat_bounds(shape, one), _flat_bounds(shape, other)
        return first < stop and start < last
    return bool((np.maximum(one[0], other[0]) < np.minimum(one[1], other[1])).all())


def recut(parts: Sequence[Tensor], places: Sequence[Place], target: Tensor) -> Tensor:
    """Cut this rank's piece of `target` out of the saved pieces that overlap it."""
    (shape, start, stop), own_shape = held_part(target), local_part(target).shape
    if isinstance(start, int) and isinstance(places[0][0], int):
        cuts = [slice(max(start - first, 0), max(stop - first, 0)) for first, _ in places]
        flats = [part.reshape(-1)[cut] for part, cut in zip(parts, cuts, strict=True)]
        return cat(flats).view(own_shape)
    whole = empty(shape, dtype=parts[0].dtype, device=parts[0].device)
    for part, place in zip(parts, places, strict=True):
        region = _region(whole, *place)
        region.copy_(part.reshape(region.shape))
    return _region(whole, start, stop).clone().reshape(own_shape)


def _region(whole: Tensor, start: Any, stop: Any) -> Tensor:
    if isinstance(start, int):
        return whole.view(-1)[start:stop]
    return whole[tuple(map(slice, start, stop))]


def _flat_bounds(shape: Shape, place: Place) -> tuple[int, int]:
    start, stop = place
    if isinstance(start, int):
        return start, stop
    if not size_of(start, stop):
        return 0, 0
    last = [end - 1 for end in stop]
    return int(np.ravel_multi_index(start, shape)), int(np.ravel_multi_index(last, shape)) + 1
