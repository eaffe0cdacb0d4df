"""Which rank holds which block of a tensor. This is arithmetic on shapes, and needs no run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from simulators import phrases, units
from simulators.errors import DimOutOfBounds, InvalidOperation
from simulators.tensors.shapes import Shape

REDUCE_OPS = "sum", "avg", "product", "max", "min"

Block = tuple[range, ...]  # the indices that it covers along each axis of the tensor


class Placement:
    """How a tensor lies along one axis of a mesh: `Replicate`, `Shard` or `Partial`."""

    def is_replicate(self) -> bool:
        """Return whether this is `Replicate()`."""
        return isinstance(self, Replicate)

    def is_shard(self, dim: int | None = None) -> bool:
        """Return whether this is a `Shard`, and with `dim`, whether it cuts that axis."""
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_partial(self, reduce_op: str | None = None) -> bool:
        """Return whether this is a `Partial`, and with `reduce_op`, whether of that kind."""
        return isinstance(self, Partial) and reduce_op in (None, self.reduce_op)


@dataclass(frozen=True)
class Replicate(Placement):
    """The placement in which every rank along a mesh axis holds the same values.

    Example:
        >>> parallel.Replicate().is_replicate()
        True
    """


@dataclass(frozen=True)
class Shard(Placement):
    """The placement in which the tensor's axis `dim` is cut among the ranks along a mesh axis.

    It is cut as by `chunk`: 5 rows on 4 ranks are 2, 2, 1 and 0. If several mesh axes cut the same
    axis, each cuts the pieces that the one before it has left.

    Example:
        >>> parallel.Shard(1)
        Shard(dim=1)
    """

    dim: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", units.whole(self.dim, "Shard's dim"))

    def __str__(self) -> str:
        return f"Shard({self.dim})"


@dataclass(frozen=True, repr=False)
class Partial(Placement):
    """The placement in which each rank along a mesh axis holds one term of a sum not yet taken.

    Args:
        reduce_op: How the terms combine: "sum", "avg", "product", "max" or "min".

    Example:
        >>> parallel.Partial()
        Partial(sum)
    """

    reduce_op: str = "sum"

    def __post_init__(self) -> None:
        if self.reduce_op not in REDUCE_OPS:
            choices = phrases.choices(self.reduce_op, REDUCE_OPS)
            raise InvalidOperation(f"Partial has no reduce_op {self.reduce_op!r}. {choices}")

    def __repr__(self) -> str:
        return f"Partial({self.reduce_op})"


Placements = tuple[Placement, ...]  # one for each axis of the mesh

REPLICATE = Replicate()
LINEAR = Partial("sum"), Partial("avg")
"""The partial placements that a linear op can leave as they are."""


@dataclass(frozen=True, eq=False)
class ShardingSpec:
    """A tensor's whole shape, the shape of its mesh, and a placement for each axis of the mesh.

    `sharding` makes one. It hashes by identity, which makes it a quick key for the caches of plans
    and strategies.
    """

    shape: Shape
    mesh_shape: Shape
    placements: Placements

    def block(self, coordinate: Sequence[int]) -> Block:
        """Return the indices that the rank at this position in the mesh holds."""
        block = [range(size) for size in self.shape]
        for placement, ranks, at in zip(self.placements, self.mesh_shape, coordinate, strict=True):
            if isinstance(placement, Shard):
                block[placement.dim] = piece(block[placement.dim], ranks, at)
        return tuple(block)

    def local_shape(self, coordinate: Sequence[int]) -> Shape:
        return tuple(map(len, self.block(coordinate)))

    @property
    def largest(self) -> int:
        """The elements of the largest block, which is always the first rank's."""
        return math.prod(self.local_shape([0] * len(self.mesh_shape)))

    def pieces(self, dim: int) -> int:
        """Return into how many pieces the tensor's axis `dim` is cut."""
        pairs = zip(self.placements, self.mesh_shape, strict=True)
        return math.prod(ranks for placement, ranks in pairs if placement.is_shard(dim))

    def placed(self, placements: Placements) -> "ShardingSpec":
        return sharding(self.shape, self.mesh_shape, placements)

    def __reduce__(self) -> tuple[Any, ...]:
        return sharding, (self.shape, self.mesh_shape, self.placements)


@lru_cache(maxsize=2**14)
def sharding(shape: Shape, mesh_shape: Shape, placements: Placements) -> ShardingSpec:
    return ShardingSpec(shape, mesh_shape, placements)


def piece(indices: range, ranks: int, at: int) -> range:
    """Return one rank's piece of an axis. The last ranks may get fewer indices, or none."""
    size = -(-len(indices) // ranks)
    return indices[at * size : (at + 1) * size]


def without_partial(placements: Placements) -> Placements:
    return tuple(REPLICATE if placement.is_partial() else placement for placement in placements)


def checked(placements: Any, mesh_ndim: int, ndim: int) -> Placements:
    """Return a user's placements as a tuple, with axes counted from the front. None replicates."""
    if placements is None:
        return (REPLICATE,) * mesh_ndim
    if not isinstance(placements, list | tuple) or not all(
        isinstance(placement, Replicate | Shard | Partial) for placement in placements
    ):
        raise TypeError(
            "placements is a list with one for each axis of the mesh, such as [Shard(0)] or "
            f"[Replicate(), Partial()], not {placements!r}."
        )
    if len(placements) != mesh_ndim:
        raise InvalidOperation(
            f"A mesh with ndim {mesh_ndim} needs {phrases.counted(mesh_ndim, 'placement')}, not "
            f"{list(placements)}. There is one for each axis of the mesh, and not of the tensor."
        )
    partials = {placement for placement in placements if placement.is_partial()}
    if len(partials) > 1 and not partials <= set(LINEAR):
        raise InvalidOperation(
            f"The value of {list(placements)} would depend on which reduction comes first. Use "
            "one reduce_op on all axes."
        )
    for placement in placements:
        if isinstance(placement, Shard) and not -ndim <= placement.dim < ndim:
            message = f"{placement} cuts an axis that a tensor with ndim {ndim} does not have."
            raise DimOutOfBounds(placement.dim, ndim, message=message)
    return tuple(Shard(p.dim % ndim) if isinstance(p, Shard) else p for p in placements)
