"""The Trace Event Format, which Perfetto and chrome://tracing open. A rank is a process."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from simulators.tensors.memory import CATEGORIES
from simulators.trace.record import CallRow, Record, SpanRow


def to_json(record: Record, ranks: int) -> bytes:
    """Return the whole record as the JSON of a trace file."""
    return json.dumps(
        {"traceEvents": list(_events(record, ranks)), "displayTimeUnit": "ms"}
    ).encode()


def _events(record: Record, ranks: int) -> Iterator[dict[str, Any]]:
    for span in record.spans:
        yield _slice(span, span.name, span.kind, 0)
    busy_until: dict[int, list[float]] = defaultdict(list)
    for row in record.calls:
        track = 0 if row.blocking else 1 + _free_track(busy_until[row.rank], row)
        yield _slice(row, row.op, "storage" if row.is_storage else "communication", track)
    for metric in record.metrics:
        if math.isfinite(metric.value):  # JSON has no NaN
            counter = {"ph": "C", "name": metric.name, "pid": metric.rank, "ts": metric.time * 1e6}
            yield counter | {"args": {"value": metric.value}}
    for fault in record.faults:
        if fault.start is not None:
            instant = {"ph": "i", "s": "g", "pid": 0, "tid": 0, "ts": fault.start * 1e6}
            yield instant | {"name": fault.fault, "args": {"effect": fault.effect}}
    for rank, curve in record.memory.items():
        for time, held in zip(curve.times.tolist(), curve.held.tolist(), strict=True):
            counter = {"ph": "C", "name": "memory", "pid": rank, "ts": time * 1e6}
            yield counter | {"args": dict(zip(CATEGORIES, held, strict=True))}
    class_size = record.class_sizes()
    for rank in record.simulated(ranks):
        about = {"ph": "M", "pid": rank, "tid": 0}
        stands_for = f" (stands for {class_size(rank):,} ranks)" * (class_size(rank) > 1)
        yield about | {"name": "process_name", "args": {"name": f"rank {rank}{stands_for}"}}
        yield about | {"name": "process_sort_index", "args": {"sort_index": rank}}
        for track in range(1 + len(busy_until[rank])):
            name = f"async {track}" if track else "program"
            yield about | {"name": "thread_name", "tid": track, "args": {"name": name}}


def _slice(row: CallRow | SpanRow, name: str, category: str, track: int) -> dict[str, Any]:
    start, end = round(row.start * 1e6, 3), round(row.end * 1e6, 3)  # viewers keep nanoseconds
    return {
        "ph": "X",
        "name": name,
        "cat": category,
        "pid": row.rank,
        "tid": track,
        "ts": start,
        "dur": round(end - start, 3),
        "args": {key: value for key, value in row._asdict().items() if value is not None},
    }


def _free_track(busy_until: list[float], row: CallRow) -> int:
    """Book the first track that is free for an async call, and return its number.

    Slices on one track must nest, so calls that overlap need a track each.
    """
    track = next((i for i, end in enumerate(busy_until) if end <= row.start), len(busy_until))
    busy_until[track : track + 1] = [row.end]
    return track
