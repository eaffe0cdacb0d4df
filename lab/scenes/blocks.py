"""A sharded tensor as a card for each rank, laid out like the mesh."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from lab.scenes.appearance import Colour
from lab.scenes.block_traffic import Coordinate, elements, elements_sent, sources
from lab.scenes.schema.blocks import BlockPicture, BlockPiece, BlocksScene, RankCard
from simulators import phrases
from simulators.parallel.dtensor.placements import Block, Placements, Shard, ShardingSpec
from simulators.parallel.dtensor.plans import RedistributionStep
from simulators.tensors.dtypes import DType
from simulators.units import show_size

MOST_RANKS, MOST_COLUMNS, MOST_LINES = 64, 8, 8
WIDTH, GAP, LARGEST_CARD, SPACE, NAME, CAPTION = 880, 40, 110, 8, 18, 24  # in pixels
REDUCED, REDUCED_BLOCK = -1, Colour("#8055B5")  # its place is outside the palette

Part = tuple[Block, int, str]  # with its colour and its text
Contents = Callable[[Coordinate], tuple[list[Part], list[str]]]  # and the lines that explain them


@dataclass
class BlockDrawing:
    """A tensor on a mesh, and the steps of a redistribution, which may be none."""

    start: ShardingSpec
    steps: Sequence[RedistributionStep]
    dtype: DType
    ranks: Any  # the global ranks, in an array of the mesh's shape
    names: Sequence[str] | None

    def scene(self) -> BlocksScene:
        start = self.start
        sizes = list(map(str, start.mesh_shape))
        if self.names:
            sizes = [f"{name}={size}" for name, size in zip(self.names, sizes, strict=True)]
        title = f"{self.dtype} {start.shape} on a mesh ({', '.join(sizes)})"
        pictures = [self._step(number, step) for number, step in enumerate(self.steps, start=1)]
        return {"title": title, "note": self._note(), "pictures": pictures or [self._still()]}

    def _still(self) -> BlockPicture:
        start, colours = self.start, dict[Coordinate, int]()

        def held(at: Coordinate) -> tuple[list[Part], list[str]]:
            pairs = zip(at, start.placements, strict=True)
            what = tuple(place for place, placement in pairs if not placement.is_replicate())
            return [(start.block(at), colours.setdefault(what, len(colours)), "")], []

        most = self._bytes(start.largest)
        note = f"A rank holds up to {most} of the {self._bytes(math.prod(start.shape))}."
        if any(placement.is_replicate() for placement in start.placements):
            note += " Replicas have the same colour."
        return self._picture("Which rank holds which block", note, [(start, held)])

    def _step(self, number: int, step: RedistributionStep) -> BlockPicture:
        def before(at: Coordinate) -> tuple[list[Part], list[str]]:
            return [(step.before.block(at), at[step.axis], "")], []

        def after(at: Coordinate) -> tuple[list[Part], list[str]]:
            found = sources(step, at)
            if step.collective and step.source.is_partial():
                terms = phrases.ranks([self._rank(member) for member, _ in found])
                lines = [f"It combines the terms of {terms}."] if found else []
                return [(step.after.block(at), REDUCED, "Σ")], lines
            lines = [
                f"It keeps {self._block(block)}."
                if member == at
                else f"It gets {self._block(block)} from rank {self._rank(member)}."
                for member, block in found[:MOST_LINES]
            ]
            if len(found) > MOST_LINES:
                lines.append(f"It has {phrases.counted(len(found) - MOST_LINES, 'more piece')}.")
            if len(found) > MOST_RANKS:  # each would be thinner than a pixel
                return [(step.after.block(at), len(found), "")], lines
            return [(block, by[step.axis], str(self._rank(by))) for by, block in found], lines

        axis = repr(self.names[step.axis]) if self.names else f"mesh axis {step.axis}"
        title = f"{number}. {step} along {axis}: {step.collective or 'no communication'}"
        note = "Each rank already has what it needs."
        if step.collective:
            count = self.ranks.size // step.ranks
            groups = f"{count:,} groups of" if count > 1 else "The"
            sent = self._bytes(elements_sent(step))
            note = f"{groups} {step.ranks:,} ranks send {sent} in all. " + (
                "Σ combines the terms of the whole group."
                if step.source.is_partial()
                else "A piece has the colour and the number of the rank that it came from."
            )
        return self._picture(title, note, [(step.before, before), (step.after, after)])

    def _picture(
        self, title: str, note: str, states: list[tuple[ShardingSpec, Contents]]
    ) -> BlockPicture:
        """Lay out the ranks once for each state, side by side unless that makes them too small."""
        drawn = list(islice(np.ndindex(self.start.mesh_shape), MOST_RANKS))
        mesh_shape = self.start.mesh_shape
        line = min(mesh_shape[-1], len(drawn))  # each line of the mesh starts a row
        if len(mesh_shape) > 2 and math.prod(mesh_shape[1:]) <= MOST_COLUMNS:
            line = math.prod(mesh_shape[1:])  # or each plane, if there is room
        columns = min(line, MOST_COLUMNS)
        rows_a_line = -(-line // columns)
        rows = -(-len(drawn) // line) * rows_a_line
        beside = len(states) > 1 and (columns <= 4 or rows > 2)
        room = (WIDTH - GAP) / 2 if beside else WIDTH
        width = min(room / columns - SPACE, LARGEST_CARD if rows <= 2 else 0.7 * LARGEST_CARD)
        height = width * self._aspect
        across, down = width + SPACE, height + NAME + SPACE
        picture: BlockPicture = {
            "title": title, "note": note, "size": (0, 0), "captions": [], "cards": []
        }  # fmt: skip
        for number, (how, contents) in enumerate(states):
            left = SPACE / 2 + number * beside * (room + GAP)
            top = number * (not beside) * (CAPTION + rows * down)
            when = ("Before: ", "After: ")[number] if len(states) > 1 else ""
            picture["captions"].append((left, top + CAPTION / 2, when + _listed(how.placements)))
            for place, at in enumerate(drawn):
                row, column = divmod(place % line, columns)
                y = top + CAPTION + NAME + (place // line * rows_a_line + row) * down
                box = (round(left + column * across, 1), round(y, 1), width, height)
                picture["cards"].append(self._card(at, box, how, *contents(at)))
            picture["size"] = WIDTH, top + CAPTION + rows * down
        return picture

    def _card(
        self, at: Coordinate, box: Any, how: ShardingSpec, parts: list[Part], lines: list[str]
    ) -> RankCard:
        partial = any(placement.is_partial() for placement in how.placements)
        pieces = []
        for block, colour, text in parts:
            if elements(block):
                (y, height), (x, width) = (self._extent(block, dim) for dim in self._axes)
                x, y = box[0] + x * box[2], box[1] + y * box[3]
                width, height = width * box[2], height * box[3]
                fits = height >= 11 and width >= 3 + 7 * len(text)
                place = (round(length, 2) for length in (x, y, width, height))
                pieces.append(BlockPiece._make([*place, colour, partial, text if fits else ""]))
        held = self._block(how.block(at)) if pieces else "nothing"
        first = f"Rank {self._rank(at)}, at {list(at)} in the mesh, holds "
        first += f"one term of {held}." if partial and pieces else f"{held}."
        name = f"rank {self._rank(at)}" if box[2] > 60 else str(self._rank(at))
        return {"box": box, "name": name, "details": "\n".join([first, *lines]), "pieces": pieces}

    @cached_property
    def _cut(self) -> list[int]:
        """The axes of the tensor that are cut at any time."""
        states = [self.start, *(step.after for step in self.steps)]
        return sorted({p.dim for how in states for p in how.placements if isinstance(p, Shard)})

    @cached_property
    def _axes(self) -> list[int | None]:
        """The axes of the tensor that run down and across a card. Those that are cut come first."""
        others = reversed(range(len(self.start.shape)))
        chosen = sorted(list(dict.fromkeys([*self._cut, *others]))[:2])
        return [None, None, *chosen][-2:]

    @cached_property
    def _aspect(self) -> float:
        down, across = (1 if dim is None else self.start.shape[dim] or 1 for dim in self._axes)
        return min(max(down / across, 0.5), 1.25)

    def _extent(self, block: Block, dim: int | None) -> tuple[float, float]:
        """Return where a block starts along an axis, and its length, as shares of the whole."""
        if dim is None:
            return 0, 1
        return block[dim].start / self.start.shape[dim], len(block[dim]) / self.start.shape[dim]

    def _note(self) -> str:
        notes = ["Each outline is the whole tensor, and the coloured part is what that rank holds."]
        if any(placement.is_partial() for placement in self.start.placements):
            notes.append("A pale, dashed block is one term of a pending reduction.")
        if len(self.start.shape) > 2:
            notes.append(f"Axis {self._axes[0]} runs down, and axis {self._axes[1]} across.")
        if hidden := self._cut[2:]:
            notes.append(f"The cut of axis {', '.join(map(str, hidden))} is not drawn.")
        if self.ranks.size > MOST_RANKS:
            notes.append(f"These are the first {MOST_RANKS} of {self.ranks.size:,} ranks.")
        return " ".join(notes)

    def _rank(self, at: Coordinate) -> int:
        return int(self.ranks[at])

    def _bytes(self, count: float) -> str:
        return show_size(count * self.dtype.itemsize)

    def _block(self, block: Block) -> str:
        slices = ", ".join(f"{indices.start}:{indices.stop}" for indices in block)
        return f"[{slices or '...'}] ({self._bytes(elements(block))})"


def _listed(placements: Placements) -> str:
    return f"[{', '.join(map(str, placements))}]"
