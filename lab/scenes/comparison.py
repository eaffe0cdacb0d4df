"""What the planner and the comparison of strategies share: a table of ways to divide a step."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lab.scenes.appearance import OVERHEAD, PALETTE, Colour
from lab.scenes.schema import Scene
from lab.scenes.schema.tools import BarPart, ComparisonRow, ComparisonScene, FigureColumn
from simulators.tensors.memory import CATEGORIES
from simulators.units import show_size

LOW_MFU = 0.01
MFU = FigureColumn("MFU", "MFU {}")


class TableDesign(NamedTuple):
    """What a table's rows are, and which parts and figures each of them has."""

    noun: str
    step_name: str
    time_parts: dict[str, Colour]
    memory_parts: Sequence[str]
    columns: list[FigureColumn]
    note: str


def comparison(
    title: str,
    design: TableDesign,
    rows: Sequence[ComparisonRow],
    capacity: float,
    remarks: Iterable[str],
    selected: int = 0,
) -> Scene:
    """Build the scene of these rows, on GPUs with `capacity` bytes. Empty remarks are dropped."""
    most = max((sum(row.get("held", [])) for row in rows), default=0) or 1
    colours = dict(zip(CATEGORIES, PALETTE, strict=False))
    table: ComparisonScene = {
        "noun": design.noun,
        "stepName": design.step_name,
        "rows": rows,
        "selected": selected,
        "timeParts": [_part(name, colour) for name, colour in design.time_parts.items()],
        "memoryParts": [_part(name, colours.get(name, OVERHEAD)) for name in design.memory_parts],
        "columns": design.columns,
        "capacity": None if math.isinf(capacity) else capacity,
        "top": max(capacity, most) if capacity <= 2 * most else most,
        "note": design.note,
        "remarks": [remark for remark in dict.fromkeys(remarks) if remark],
        "alerts": [],
    }
    return {"title": title, "panels": ["comparison"], "comparison": table}


def show_mfu(share: float) -> str:
    """Format MFU as a whole percentage, with more digits where that would be "0%"."""
    return f"{100 * share:.1g}%" if share < LOW_MFU else f"{share:.0%}"


def full_name(row: ComparisonRow) -> str:
    """Return a row's name with its detail, on one line."""
    return f"{row['name']} ({row['detail']})" if "detail" in row else row["name"]


def figures_of(scene: ComparisonScene, row: ComparisonRow) -> str:
    """Return a row's figures in words, such as "MFU 40%, 2 GB sent"."""
    pairs = zip(scene["columns"], row["figures"], strict=True)
    return ", ".join(column.phrase.format(figure) for column, figure in pairs)


def summary_of(scene: ComparisonScene, row: ComparisonRow) -> str:
    """Return a whole row as a line of text."""
    if row["refusal"]:
        return f"{full_name(row)}: {row['refusal']}"
    peak = show_size(sum(row["held"])) + (f" ({row['verdict']})" if row["verdict"] else "")
    return f"{full_name(row)}: {row['duration']} a step, {figures_of(scene, row)}, peak {peak}"


def _part(name: str, colour: Colour) -> BarPart:
    return BarPart(name, colour.css, colour.figure)
