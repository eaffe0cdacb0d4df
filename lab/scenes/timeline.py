"""One row for each rank: what it did when, and the call behind each stretch."""

from collections.abc import Iterable, Iterator, Mapping

from lab.scenes.appearance import NEVER_MERGED, STRETCHES
from lab.scenes.faults import STOPPED_AS, FiredFault, corrupted, fired_faults, halted
from lab.scenes.phases import NamedStretch, in_training_terms, is_training, last_bubbles
from lab.scenes.rank_classes import class_sizes
from lab.scenes.rows import rows_of
from lab.scenes.schema.runs import (
    TimelineBar,
    TimelineCall,
    TimelineHeading,
    TimelineScene,
    TotalsColumn,
)
from lab.scenes.time_totals import overview, totals
from simulators import Run, units
from simulators.trace.activity import Interval, Stretch, stretches
from simulators.trace.record import CallRow, Record

KINDS = tuple(STRETCHES)
MOST_STRETCHES = 16_000


def timeline(
    run: Run,
    ranks: Iterable[int] | None,
    window: Interval,
    healthy: Run | None = None,
    corrupted_at: Mapping[int, float] | None = None,
    most_bars: int | None = None,
    advice: str = "pass window=(start, end)",
) -> TimelineScene:
    """Build the timeline of `run` within `window`.

    If the same program's `healthy` run is given, its rows come first, and each run has a heading.
    `corrupted_at` says when each rank got corrupted numbers, if more is known than `run` tells.
    Past `most_bars`, the bars are merged, and a note gives the `advice` on how to see the others.
    """
    most_bars = most_bars or MOST_STRETCHES
    chosen = rows_of(run, ranks, window)
    rows: list[int | None] = []
    headings, found = [], []
    for title, each, known in [("Healthy", healthy, None), ("Faulty", run, corrupted_at)]:
        if each and healthy:
            headings.append(TimelineHeading(len(rows), title))
            rows.append(None)
        if each:
            row_of = {rank: len(rows) + i for i, rank in enumerate(chosen.ranks)}
            found += _in_rows(each, row_of, window, corrupted(each) if known is None else known)
            rows += chosen.ranks
    found.sort(key=lambda pair: pair[0].start)
    everything, notes, merged = [stretch for stretch, _ in found], [chosen.note], None
    if len(found) > most_bars:
        has_failed = run.error is not None and window[1] >= run.time
        found, part = _within_budget(found, most_bars, window, has_failed)
        merged = overview(everything, KINDS, window, part)
        notes.append(
            "Bars are merged into columns, with a height for each kind's share of the time. Zoom "
            f"in from {' to '.join(map(units.show_seconds, part))} for single bars, or "
            f"{advice} for another part."
        )

    texts: dict[str | None, int] = {}
    calls: dict[CallRow, int] = {}

    def text(words: str | None) -> int:
        """Return a text's index in the scene's table of texts, adding it if it is new."""
        return texts.setdefault(words, len(texts))

    bars = [
        TimelineBar(
            row=stretch.rank,
            kind=KINDS.index(stretch.activity),
            start=stretch.start,
            end=stretch.end,
            name=text(name),
            line=text(stretch.line),
            call=calls.setdefault(stretch.call, len(calls)) if stretch.call else None,
        )
        for stretch, name in found
    ]
    details = [
        TimelineCall(
            algorithm=text(call.algorithm),
            name=text(call.name),
            status=text(call.status),
            bytes=call.bytes,
            rounds=call.rounds,
            peer=call.peer,
            waited_for=call.waited_for,
            transfer=call.transfer,
            error=text(call.error),
        )
        for call in calls
    ]
    return {
        "ranks": rows,
        "headings": headings,
        "kinds": KINDS,
        "awaited": [row_of[rank] for rank in chosen.awaited if rank in row_of],
        "named": [row_of[rank] for rank in chosen.named if rank in row_of],
        "start": window[0],
        "end": window[1],
        "totals": [*_class_column(run, rows), *totals(everything, rows, window)],
        "overview": merged,
        "stretches": bars,
        "calls": details,
        "texts": list(texts),
        "sources": {line: code for line, code in run.record.sources.items() if line in texts},
        "note": " ".join(notes).strip(),
        "caption": chosen.note,
    }


def _class_column(run: Run, rows: list[int | None]) -> list[TotalsColumn]:
    """Return the column that says for how many ranks each row stands, if the run is folded."""
    if not (sizes := class_sizes(run)):
        return []
    texts = ["" if rank is None else f"× {sizes[rank]:,}" for rank in rows]
    return [{"heading": "ranks", "texts": texts}]


def _within_budget(
    found: list[NamedStretch], most: int, window: Interval, has_failed: bool
) -> tuple[list[NamedStretch], Interval]:
    """Keep the first stretches, or the last before a failure. Also return the time they cover."""
    if has_failed:
        edge = sorted(stretch.end for stretch, _ in found)[-most - 1]
        kept, part = [s.end > edge for s, _ in found], (edge, window[1])
    else:
        edge = found[most][0].start
        kept, part = [i < most for i in range(len(found))], (window[0], edge)
    pairs = zip(found, kept, strict=True)
    return [named for named, keep in pairs if keep or named[0].activity in NEVER_MERGED], part


def _in_rows(
    run: Run, row_of: dict[int, int], window: Interval, corrupted_at: Mapping[int, float]
) -> list[NamedStretch]:
    """List the stretches to draw, each with the number of its row in the field `rank`."""
    record = Record(
        calls=[call for call in run.record.calls if call.rank in row_of],
        spans=[span for span in run.record.spans if span.rank in row_of],
    )
    gone = halted(run)
    found = list(_all_stretches(record, gone))
    if is_training(run.record):
        found = list(in_training_terms(record, found))
        found += [named for named in last_bubbles(run.record) if named[0].rank not in gone]
    return [
        (s._replace(rank=row_of[s.rank]), name)
        for s, name in (*found, *_faults(run, row_of, corrupted_at))
        if s.rank in row_of and s.end >= window[0] and s.start <= window[1]
    ]


def _faults(
    run: Run, shown: Iterable[int], corrupted_at: Mapping[int, float]
) -> Iterator[NamedStretch]:
    for row, start, end in fired_faults(run):
        for rank in row.ranks or shown:
            if state := STOPPED_AS.get(row.action):
                yield Stretch(rank, state, start, end, None, ""), state
            yield Stretch(rank, "fault", start, end, None, ""), row.effect
    for rank, time in corrupted_at.items():
        yield Stretch(rank, "corrupted", time, time, None, ""), "got corrupted numbers"


def _all_stretches(record: Record, gone: dict[int, FiredFault]) -> Iterator[NamedStretch]:
    for stretch in stretches(record):
        if stretch.call:  # the others are compute, whose names are in the spans
            yield stretch, stretch.call.op
    for call in record.calls:
        if call.status != "done" and call.rank in gone and call.end >= gone[call.rank].start:
            continue  # the rank never learnt of it
        if call.error not in (None, "Deadlock"):
            yield Stretch(call.rank, "failed", call.end, call.end, call, call.line), call.op
        elif call.status != "done":
            yield Stretch(call.rank, "stuck", call.end, call.end, call, call.line), call.op
        elif not call.blocking and call.transfer_start is not None:
            start, kind = (
                call.transfer_start,
                "background write" if call.is_storage else "in flight",
            )
            yield Stretch(call.rank, kind, start, call.end, call, call.line), call.op
    for span in record.spans:
        if span.kind in ("compute", "span"):
            kind = "transfer" if (span.kind, span.name) == ("compute", "transfer") else span.kind
            yield Stretch(span.rank, kind, span.start, span.end, None, span.line), span.name
