"""Who waited for whom when a run failed."""

import math
import textwrap

from lab.scenes.faults import ending, halted
from lab.scenes.schema.runs import DiagnosisBox, DiagnosisScene
from simulators import Run, phrases
from simulators.trace.record import Stuck

MOST_BOXES = 8
WIDTH, BOX_WIDTH, BOX_HEIGHT = 760, 232, 78


def diagnosis(run: Run) -> DiagnosisScene:
    """Build the wait-for graph of a failed run, with a box for each group of ranks."""
    scene: DiagnosisScene = {
        "title": "The run did not fail.",
        "message": "",
        "width": WIDTH,
        "height": 0,
        "boxWidth": BOX_WIDTH,
        "boxHeight": BOX_HEIGHT,
        "boxes": [],
        "arrows": [],
    }
    if run.error is None:
        return scene
    rows = _rows(run)
    members = [set(row.ranks) for row in rows]
    height, places = _places(len(rows))
    return scene | {
        "title": type(run.error).__name__,
        "message": "\n".join([str(run.error), *getattr(run.error, "__notes__", [])])[:10_000],
        "height": height,
        "boxes": [_box(run, row, *place) for row, place in zip(rows, places, strict=True)],
        "arrows": [
            _arrow(places[i], places[j])
            for i, row in enumerate(rows)
            for j, others in enumerate(members)
            if not others.isdisjoint(row.waiting_for)
        ],
    }


def _box(run: Run, row: Stuck, x: float, y: float) -> DiagnosisBox:
    who, line = phrases.ranks(row.ranks), row.line or ""
    if (everyone := sum(map(run.record.class_sizes(), row.ranks))) > len(row.ranks):
        who += f" (for {everyone:,})"
    doing = f"in {row.doing}" if row.waiting_for else row.doing
    lines = [textwrap.shorten(who, 26, placeholder=" …")]
    lines += textwrap.wrap(doing, 32, max_lines=2, placeholder="…")
    lines += [line[-32:]] if line else []
    return {
        "x": x,
        "y": y,
        "who": who,
        "rank": row.ranks[0],
        "doing": doing,
        "line": line,
        "code": run.record.sources.get(line, ""),
        "waits": bool(row.waiting_for),
        "waitsFor": phrases.ranks(row.waiting_for) if row.waiting_for else "",
        "lines": lines,
    }


def _rows(run: Run) -> list[Stuck]:
    """Group the ranks by where they were at the end, in at most `MOST_BOXES` groups."""
    gone = halted(run)
    endings = phrases.grouped((ending(gone[rank]), rank) for rank in sorted(gone))
    rows = [
        row._replace(ranks=left, waiting_for=_simulated(run, row.waiting_for))
        for row in run.record.stuck
        if (left := tuple(rank for rank in row.ranks if rank not in gone))
    ]
    rows[1:1] = [Stuck(tuple(ranks), words, None, ()) for words, ranks in endings.items()]
    known = {rank for row in rows for rank in row.ranks}
    if others := {rank for row in rows for rank in row.waiting_for} - known:
        rows.append(Stuck(tuple(sorted(others)), "had not got there yet", None, ()))
    if len(rows) > MOST_BOXES:
        rows, rest = rows[: MOST_BOXES - 1], rows[MOST_BOXES - 1 :]
        ranks = sorted(rank for row in rest for rank in row.ranks)
        awaited = sorted({rank for row in rest for rank in row.waiting_for})
        rows.append(Stuck(tuple(ranks), f"{len(rest):,} other places", None, tuple(awaited)))
    return rows


def _simulated(run: Run, ranks: tuple[int, ...]) -> tuple[int, ...]:
    """Replace ranks by those that stand for them, since only those have boxes in a folded run."""
    return tuple(dict.fromkeys(map(run.record.representative, ranks)))


def _places(count: int) -> tuple[int, list[tuple[float, float]]]:
    """Return the picture's height and the boxes' centres.

    The boxes go clockwise round a rectangle, so that a cycle of waits looks like one.
    """
    if count <= 2:
        return 130, [(WIDTH / 2 + (i - (count - 1) / 2) * 400, 80) for i in range(count)]
    down = math.ceil(count / 2)
    right = [(WIDTH / 2 + 200, 80.0 + 120 * row) for row in range(down)]
    left = [(WIDTH / 2 - 200, y) for _, y in right]
    return 10 + 120 * down, [left[0], *right, *reversed(left[1:])][:count]


def _arrow(start: tuple[float, float], end: tuple[float, float]) -> list[list[float]]:
    """Return the three points of a curve between the edges of the boxes with these centres.

    The curve keeps to one side, so that it does not cover an arrow that comes the other way.
    """
    (x, y), (dx, dy) = start, (end[0] - start[0], end[1] - start[1])
    if start == end:
        top = y - BOX_HEIGHT / 2 - 3
        return [[x - 34, top], [x, top - 62], [x + 34, top]]
    if dx == 0 and abs(dy) > 130:  # go round the boxes in between
        side = math.copysign(1, x - WIDTH / 2)
        edge = x + side * (BOX_WIDTH / 2 + 4)
        return [[edge, y], [edge + side * 90, y + dy / 2], [edge, y + dy]]
    if dx:
        edge, aside = math.copysign(BOX_WIDTH / 2 + 4, dx), math.copysign(9, -dx)
        a, b = [x + edge, y + aside], [x + dx - edge, y + dy + aside]
    else:
        edge, aside = math.copysign(BOX_HEIGHT / 2 + 4, dy), math.copysign(12, dy)
        a, b = [x + aside, y + edge], [x + aside, y + dy - edge]
    return [a, [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2], b]
