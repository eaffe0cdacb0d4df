"""Which rank holds which block of a tensor, and what a redistribution moves."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lab.plots import blocks as blocks_plot
from lab.plots.style import NotebookFigure, new_figure
from lab.scenes.block_traffic import elements_sent
from lab.scenes.blocks import BlockDrawing
from lab.widgets.base import View
from simulators import phrases
from simulators.parallel import DTensor, Placement
from simulators.parallel.dtensor.placements import checked, sharding
from simulators.parallel.dtensor.plans import check_reachable, plan
from simulators.tensors import dtypes, shapes
from simulators.units import show_size

MOST_RANKS = 2**16


class ShardingView(View):
    """Which rank holds which block of a tensor, and what a redistribution moves.

    Each rank has a card with the outline of the whole tensor, in which its block is coloured. The
    cards lie like the mesh, with its last axis across. With `to`, there is a picture for each step
    that `redistribute` would take: its collective, its bytes, and the blocks before and after.
    Point at a card to read its indices, and what it gets from whom. Up to 64 ranks are drawn.

    The bytes include the padding of uneven blocks. An all-reduce is counted as on a ring.

    Args:
        tensor: A `DTensor` that a rank has returned, or the list of all ranks' results. Or just a
            shape, which needs no run.
        mesh_shape: For a shape, the number of ranks along each axis of the mesh.
        placements: For a shape, a placement for each axis of the mesh.
        to: The placements to redistribute to.
        dtype: For a shape, the type of the elements.
        mesh_dim_names: For a shape, a name for each axis of the mesh.

    Attributes:
        steps: A dict for each step, with its `mesh_dim`, its `collective` or None, the `bytes` that
            all ranks send, and the `placements` after it.

    Example:
        >>> lab.ShardingView((8, 8), (4,), [parallel.Shard(0)], to=[parallel.Shard(1)])
        <ShardingView of float32 (8, 8) on a mesh (4): [Shard(0)]>
          Shard(0) to Shard(1) on mesh axis 0: all_to_all, 192 B
    """

    def __init__(
        self,
        tensor: DTensor | Sequence[DTensor] | Sequence[int],
        mesh_shape: Sequence[int] | None = None,
        placements: Sequence[Placement] | None = None,
        *,
        to: Sequence[Placement] | None = None,
        dtype: Any = None,
        mesh_dim_names: Sequence[str] | None = None,
    ) -> None:
        if (x := first_dtensor(tensor)) is None:
            drawing = _from_shapes(tensor, mesh_shape, placements, dtype, mesh_dim_names)
        elif any(given is not None for given in (mesh_shape, placements, dtype, mesh_dim_names)):
            raise TypeError("A DTensor has its own mesh, placements and dtype. Give only to=.")
        else:
            mesh = x.device_mesh
            drawing = BlockDrawing(x._sharding, (), x.dtype, mesh.mesh, mesh.mesh_dim_names)
        start = drawing.start
        if to is not None:
            target = checked(to, len(start.mesh_shape), len(start.shape))
            check_reachable(start.placements, target)
            drawing.steps = plan(start, target)
        self._drawing, scene = drawing, drawing.scene()
        self._scene = {"title": scene["title"], "panels": ["blocks"], "blocks": scene}
        self.steps: list[dict[str, Any]] = [
            {
                "mesh_dim": step.axis,
                "collective": step.collective,
                "bytes": round(elements_sent(step) * drawing.dtype.itemsize),
                "placements": step.after.placements,
            }
            for step in drawing.steps
        ]

    def figure(self) -> NotebookFigure:
        """Return the cards as a Matplotlib figure."""
        scene = self._scene["blocks"]
        with new_figure(*blocks_plot.size(scene)) as figure:
            blocks_plot.blocks(figure.add_subplot(), scene)
        return figure

    def __repr__(self) -> str:
        lines = [
            f"{step} on mesh axis {step.axis}: "
            + (f"{step.collective}, {show_size(row['bytes'])}" if step.collective else "free")
            for step, row in zip(self._drawing.steps, self.steps, strict=True)
        ]
        start = ", ".join(map(str, self._drawing.start.placements))
        steps = phrases.bullets(lines, most=len(lines))
        return f"<ShardingView of {self._scene['title']}: [{start}]>{steps}"


def first_dtensor(thing: object) -> DTensor | None:
    """Return a DTensor, or the first among the ranks' results, which tells of all blocks."""
    listed = thing if isinstance(thing, list | tuple) else [thing]
    return next((x for x in listed if isinstance(x, DTensor)), None)


def _from_shapes(
    shape: Any, mesh_shape: Any, placements: Any, dtype: Any, names: Any
) -> BlockDrawing:
    if not isinstance(shape, list | tuple) or not isinstance(mesh_shape, list | tuple):
        raise TypeError(
            "This view takes a DTensor, or a shape with a mesh's shape and placements, as in "
            "ShardingView((8, 8), (4,), [Shard(0)])."
        )
    shape, mesh_shape = shapes.sizes([shape]), shapes.sizes([mesh_shape])
    if not mesh_shape or not 1 <= math.prod(mesh_shape) <= MOST_RANKS:
        raise ValueError(f"This view takes a mesh of 1 to {MOST_RANKS:,} ranks, not {mesh_shape}.")
    if names is not None and (isinstance(names, str) or len(names) != len(mesh_shape)):
        raise ValueError(f"mesh_dim_names needs a name for each axis of the mesh, not {names!r}.")
    start = sharding(shape, mesh_shape, checked(placements, len(mesh_shape), len(shape)))
    ranks = np.arange(math.prod(mesh_shape)).reshape(mesh_shape)
    kind = dtypes.float32 if dtype is None else dtypes.resolve(dtype)
    return BlockDrawing(start, (), kind, ranks, names)
