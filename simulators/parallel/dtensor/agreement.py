"""Checking that all ranks of a mesh mean the same tensor, when they make a DTensor."""

import zlib
from typing import Any

from simulators import context, dist
from simulators.errors import DTypeMismatch, ShapeMismatch
from simulators.parallel.dtensor import moves
from simulators.parallel.dtensor.placements import ShardingSpec
from simulators.parallel.mesh import DeviceMesh
from simulators.tensors.tensor import Tensor
from simulators.warnings import UnequalBlocks

ADVICE = "If their blocks differ in size, give from_local the whole shape=."

Declaration = tuple[Any, ...]  # the whole shape, the dtype's name and the placements


def agreed(local: Tensor, mesh: DeviceMesh, how: ShardingSpec) -> Tensor:
    """Compare the ranks now, by collectives, and make the replicas equal."""
    for axis, placement in enumerate(how.placements):
        heard: list[Any] = [None] * mesh.size(axis)
        dist.all_gather_object(heard, (how.shape, local.dtype.name), group=mesh.get_group(axis))
        for shape, dtype in heard:
            if shape != how.shape:
                message = f"The ranks take the whole shape to be {how.shape} and {shape}. {ADVICE}"
                raise ShapeMismatch(how.shape, shape, message=message)
            if dtype != local.dtype.name:
                message = f"The ranks' blocks have the dtypes {local.dtype} and {dtype}."
                raise DTypeMismatch(local.dtype.name, dtype, message=message)
        if placement.is_replicate():
            local = moves.broadcast(local, mesh, axis, 0, "from_local")
    return local


def compare_later(local: Tensor, mesh: DeviceMesh, how: ShardingSpec) -> None:
    """Have the ranks compared when the run ends, which sends nothing."""
    which = mesh.shape, zlib.crc32(mesh.mesh.tobytes())
    context.warn_if(UnequalBlocks, _unequal, (which, (how.shape, local.dtype.name, how.placements)))


def _unequal(notes: dict[int, list[Any]]) -> dict[int, str]:
    """Compare each rank's DTensors from one line with those of its mesh's first rank."""
    meshes: dict[Any, dict[int, list[Declaration]]] = {}
    for rank, made in notes.items():
        for mesh, declaration in made:
            meshes.setdefault(mesh, {}).setdefault(rank, []).append(declaration)
    texts = {}
    for members in meshes.values():
        (first, theirs), *others = members.items()
        for rank, own in others:
            # A rank that made more or fewer may have had some for itself, so they do not pair up.
            if len(own) == len(theirs) and own != theirs:
                a, b = next((a, b) for a, b in zip(own, theirs, strict=True) if a != b)
                texts[rank] = (
                    f"Rank {rank} takes this DTensor to be {_described(a)}, and rank {first} to be "
                    f"{_described(b)}. So its sums and means can be wrong. All ranks of a mesh "
                    f"must describe the same tensor. {ADVICE}"
                )
    return texts


def _described(declaration: Declaration) -> str:
    shape, dtype, placements = declaration
    return f"{dtype} of shape {shape} under {list(placements)}"
