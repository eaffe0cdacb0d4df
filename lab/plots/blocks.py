"""A sharded tensor: a card for each rank, before and after each step of a redistribution."""

import textwrap

from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.patches import Rectangle

from lab.plots.style import GROUND, IDLE, PALETTE
from lab.scenes.blocks import REDUCED_BLOCK
from lab.scenes.schema.blocks import BlockPicture, BlockPiece, BlocksScene

PIXELS_AN_INCH, LINE, LETTERS = 100, 19, 125  # the height of a line is in pixels


def size(scene: BlocksScene) -> tuple[float, float]:
    """Return the width and the height in inches that the figure needs."""
    notes = [scene["note"], *(picture["note"] for picture in scene["pictures"])]
    height = sum(LINE * (1.5 + len(textwrap.wrap(note, LETTERS))) for note in notes)
    height += sum(picture["size"][1] for picture in scene["pictures"])
    return scene["pictures"][0]["size"][0] / PIXELS_AN_INCH, height / PIXELS_AN_INCH


def blocks(ax: Axes, scene: BlocksScene) -> None:
    """Draw the pictures one below the other."""
    top = _heading(ax, 0, scene["title"], scene["note"])
    for picture in scene["pictures"]:
        top = _heading(ax, top, picture["title"], picture["note"])
        _cards(ax, top, picture)
        top += picture["size"][1]
    ax.set(xlim=(0, scene["pictures"][0]["size"][0]), ylim=(top, 0))
    ax.set_axis_off()


def _heading(ax: Axes, top: float, title: str, note: str) -> float:
    """Write a title and a note, and return where they end."""
    ax.text(4, top + 0.8 * LINE, title, weight="bold", va="center", clip_on=True)
    lines = textwrap.wrap(note, LETTERS)
    for number, line in enumerate(lines):
        ax.text(4, top + (1.8 + number) * LINE, line, size=9, va="center", clip_on=True)
    return top + LINE * (1.5 + len(lines))


def _cards(ax: Axes, top: float, picture: BlockPicture) -> None:
    for x, y, caption in picture["captions"]:
        ax.text(x, top + y, caption, size=9, va="center", clip_on=True)
    patches = []
    for card in picture["cards"]:
        x, y, width, height = card["box"]
        patches.append(Rectangle((x, top + y), width, height, fc=GROUND, ec=IDLE, lw=0.8))
        ax.text(x + width / 2, top + y - 8, card["name"], size=8, ha="center", va="center")
        for piece in card["pieces"]:
            patches.append(_rectangle(piece, top))
            if piece.text:
                middle = piece.x + piece.width / 2, top + piece.y + piece.height / 2
                ax.text(*middle, piece.text, size=8, ha="center", va="center_baseline")
    ax.add_collection(PatchCollection(patches, match_original=True))


def _rectangle(piece: BlockPiece, top: float) -> Rectangle:
    colour = PALETTE[piece.colour % len(PALETTE)] if piece.colour >= 0 else REDUCED_BLOCK.figure
    fill = colour, 0.25 if piece.partial else 0.65
    line = "--" if piece.partial else "-"
    corner = piece.x, top + piece.y
    return Rectangle(corner, piece.width, piece.height, fc=fill, ec=colour, ls=line, lw=0.8)
