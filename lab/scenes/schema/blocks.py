"""The parts of a scene for a sharded tensor."""

from typing import NamedTuple, TypedDict


class BlockPiece(NamedTuple):
    """A rectangle of the tensor that a rank holds."""

    x: float
    y: float
    width: float
    height: float
    colour: int  # a place in the palette, or -1 for the result of a reduction
    partial: bool
    text: str  # empty where there is no room


class RankCard(TypedDict):
    """The outline of the whole tensor, with one rank's pieces in it."""

    box: tuple[float, float, float, float]  # x, y, width and height
    name: str
    details: str
    pieces: list[BlockPiece]


class BlockPicture(TypedDict):
    """All ranks before and after one step, or just as they are."""

    title: str
    note: str
    size: tuple[float, float]
    captions: list[tuple[float, float, str]]
    cards: list[RankCard]


class BlocksScene(TypedDict):
    """Which rank holds which block, with a picture for each step of a redistribution."""

    title: str
    note: str
    pictures: list[BlockPicture]
