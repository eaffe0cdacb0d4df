"""Ranks on a grid with named axes, so that each kind of parallelism gets groups of its own."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from simulators import dist, phrases, units
from simulators.errors import DimOutOfBounds, InvalidOperation, InvalidWorldSize, RankError

Axis = int | str | None


class DeviceMesh:
    """A grid of ranks with a process group for each axis, for combining kinds of parallelism.

    A rank's group along an axis is the ranks whose coordinates differ from its own along that axis
    alone. `mesh["dp"]` is the line through this rank along that axis, and `mesh["dp", "tp"]` the
    plane. Only the members make the mesh. `init_device_mesh` makes one of all ranks.

    Args:
        device_type: It is kept, and changes nothing.
        mesh: The global ranks, in nested lists. The attribute `mesh` has them as an array.
        mesh_dim_names: A name for each axis.

    Example:
        >>> def program(rank):
        ...     mesh = parallel.DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("dp", "tp"))
        ...     return mesh["tp"].mesh.tolist()
        >>> sim.run(program, 4).results
        [[0, 2], [1, 3], [0, 2], [1, 3]]
    """

    def __init__(
        self, device_type: str, mesh: Any, *, mesh_dim_names: Sequence[str] | None = None
    ) -> None:
        if not isinstance(device_type, str):
            raise TypeError("A mesh begins with a device type, as in init_device_mesh('cpu', ...).")
        self.device_type = device_type
        self.mesh = _checked_grid(mesh)
        self.mesh_dim_names = _checked_names(mesh_dim_names, self.ndim)
        self._rank = dist.get_global_rank(None, dist.get_rank())
        if self._rank not in self.mesh:
            raise RankError(f"Rank {self._rank} is not in {self!r}. Only its members make a mesh.")
        self._groups = [
            dist.new_group(
                self._through_me([axis]).tolist(), use_local_synchronization=True, sort_ranks=False
            )
            for axis in range(self.ndim)
        ]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of ranks along each axis."""
        return tuple(self.mesh.shape)

    def size(self, mesh_dim: Axis = None) -> int:
        """Return the number of ranks along an axis, or in the whole mesh."""
        return self.mesh.size if mesh_dim is None else self.shape[self._axis(mesh_dim)]

    def get_group(self, mesh_dim: Axis = None) -> dist.ProcessGroup:
        """Return this rank's process group along an axis, given by name or number.

        A mesh of one axis needs no argument.
        """
        return self._groups[self._axis(mesh_dim)]

    def get_local_rank(self, mesh_dim: Axis = None) -> int:
        """Return this rank's coordinate along an axis."""
        return self.get_group(mesh_dim).rank()

    def get_coordinate(self) -> list[int]:
        """Return this rank's position along each axis."""
        return [int(place) for place in np.argwhere(self.mesh == self._rank)[0]]

    def __getitem__(self, names: str | tuple[str, ...]) -> "DeviceMesh":
        """The line, or the plane, through this rank along these axes. It sends nothing."""
        names = names if isinstance(names, tuple) else (names,)
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f"A mesh is indexed by names, such as mesh['dp'], not by {names!r}.")
        axes = [self._axis(name) for name in names]
        part = copy.copy(self)
        part.mesh_dim_names = _checked_names(names, len(names))
        part.mesh, part._groups = self._through_me(axes), [self._groups[axis] for axis in axes]
        return part

    def __eq__(self, other: object) -> bool:
        """Two meshes are equal if they have the same ranks in the same places, and names."""
        return isinstance(other, DeviceMesh) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[Any, ...]:
        return self.mesh.shape, self.mesh.tobytes(), self.mesh_dim_names

    def __repr__(self) -> str:
        sizes = list(map(str, self.shape))
        if self.mesh_dim_names:
            sizes = [f"{name}={n}" for name, n in zip(self.mesh_dim_names, sizes, strict=True)]
        return f"<DeviceMesh ({', '.join(sizes)}) of {phrases.ranks(self.mesh.ravel().tolist())}>"

    def _through_me(self, axes: list[int]) -> Any:
        fixed = [place for axis, place in enumerate(self.get_coordinate()) if axis not in axes]
        return np.moveaxis(self.mesh, axes, range(-len(axes), 0))[tuple(fixed)]

    def _axis(self, mesh_dim: Axis) -> int:
        if mesh_dim is None:
            if self.ndim > 1:
                raise InvalidOperation(f"{self!r} has {self.ndim} axes. Say which one you mean.")
            return 0
        if isinstance(mesh_dim, str):
            names = self.mesh_dim_names or ()
            if mesh_dim not in names:
                advice = phrases.choices(mesh_dim, names) if names else "Give it mesh_dim_names=."
                raise InvalidOperation(f"{self!r} has no axis {mesh_dim!r}. {advice}")
            return names.index(mesh_dim)
        if not -self.ndim <= units.whole(mesh_dim, "An axis") < self.ndim:
            raise DimOutOfBounds(mesh_dim, self.ndim, message=f"{self!r} has no axis {mesh_dim}.")
        return mesh_dim % self.ndim


def init_device_mesh(
    device_type: str, mesh_shape: Sequence[int], *, mesh_dim_names: Sequence[str] | None = None
) -> DeviceMesh:
    """Lay all ranks on a grid, row by row, and return it as a `DeviceMesh`.

    Neighbours along the last axis are neighbours in the cluster, so that is the place for the
    parallelism that communicates most. `device_type` changes nothing.

    Raises:
        InvalidWorldSize: If the product of `mesh_shape` is not the number of ranks.

    Example:
        >>> def program(rank):
        ...     mesh = parallel.init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "tp"))
        ...     return mesh.get_coordinate(), mesh.get_group("dp")
        >>> sim.run(program, 8).results[6]
        ([1, 2], <ProcessGroup of ranks 2, 6>)
    """
    if not isinstance(mesh_shape, Sequence):
        raise TypeError(f"mesh_shape is a tuple of sizes, such as (2, 4), not {mesh_shape!r}.")
    shape = tuple(units.whole(size, "The size of an axis") for size in mesh_shape)
    ranks = dist.get_process_group_ranks(None)
    if min(shape, default=0) < 1 or math.prod(shape) != len(ranks):
        raise InvalidWorldSize(
            len(ranks),
            message=f"A mesh of shape {shape} does not fit {phrases.counted(len(ranks), 'rank')}. "
            "Its sizes must be positive, and their product the number of ranks.",
        )
    return DeviceMesh(device_type, np.reshape(ranks, shape), mesh_dim_names=mesh_dim_names)


def _checked_grid(mesh: Any) -> Any:
    story = f"A mesh is a grid of ranks, such as [[0, 1], [2, 3]], and {mesh!r:.80} is not."
    try:
        grid = np.array(mesh)
    except ValueError:
        raise InvalidOperation(story) from None
    if not grid.ndim or grid.dtype.kind not in "iu":
        raise InvalidOperation(story)
    if len(np.unique(grid)) < grid.size:
        raise RankError("A mesh names a rank more than once.")
    return grid.astype(np.int64)


def _checked_names(names: Sequence[str] | None, ndim: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"mesh_dim_names is a tuple of names, such as ('dp',), not {names!r}.")
    if not len(set(names)) == len(names) == ndim:
        raise InvalidOperation(f"A mesh needs a name of its own for each axis, not {names!r}.")
    return tuple(names)
