"""Where a run's time, bytes and memory went, for the verdict on a budget that it missed."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from simulators import Run, phrases, units
from simulators.tensors.memory import CATEGORIES
from simulators.trace.activity import Stretch, common, in_flight, joined, stretches
from simulators.trace.record import CallRow
from simulators.trace.steps import steps_by_rank
from simulators.trace.traffic import Traffic
from simulators.units import show_seconds, show_size

MOST_ITEMS = 4
NEGLIGIBLE = 0.001  # of a rank's time
HELD_AS = {"optimizer": "the optimizer's state", "buffers": "other tensors"}


def where_the_time_went(run: Run, in_last_step: bool = False) -> str:
    """List what the rank that finished last spent its time on, by line, the longest first."""
    everybodys = list(_in_last_step(run) if in_last_step else stretches(run.record))
    if not everybodys:
        return ""
    rank = min(everybodys, key=lambda stretch: (-stretch.end, stretch.rank)).rank
    own = [stretch for stretch in everybodys if stretch.rank == rank]
    by_place: dict[tuple[str, str, str], list[Stretch]] = defaultdict(list)
    for stretch in own:
        op = stretch.call.op if stretch.call else ""
        by_place[stretch.activity, op, stretch.line].append(stretch)
    since = own[0].start if in_last_step else 0
    lines = [
        f"{show_seconds(_duration(alike))} {_doing(run, alike, since)}"
        for alike in sorted(by_place.values(), key=_duration, reverse=True)
        if _duration(alike) >= NEGLIGIBLE * _duration(own)
    ]
    listed = phrases.bullets(lines, MOST_ITEMS)
    if in_last_step:
        return f" In its last step, rank {rank} spent:{listed}"
    return f" Rank {rank} spent:{listed}{_on_latency(run, own)}"


def where_the_bytes_went(run: Run) -> str:
    """List the bytes that each line of the program sent, the most first."""
    senders: dict[int, CallRow] = {}
    for row in run.record.calls:
        if row.transfer is not None and row.op not in ("recv", "irecv"):
            senders.setdefault(row.transfer, row)
    by_place: dict[tuple[str, str], dict[int, CallRow]] = defaultdict(dict)
    for transfer, row in senders.items():
        by_place[row.op, row.line][transfer] = row
    items = []
    for (_, line), rows in by_place.items():
        traffic = Traffic([run.record.transfers[transfer] for transfer in rows], run.topology)
        items.append((int(traffic.by_pair()[2].sum()), f"at {line}, {_calls([*rows.values()])}"))
    items.sort(key=lambda item: item[0], reverse=True)
    lines = [f"{show_size(sent)} {place}" for sent, place in items]
    return f" The ranks sent:{phrases.bullets(lines, MOST_ITEMS)}"


def where_the_memory_went(run: Run) -> str:
    """List what the fullest rank held at its peak, the most first."""
    peak = max(run.memory, key=lambda row: row["total"], default=None)
    if peak is None:
        return ""
    held = sorted((name for name in CATEGORIES if peak[name]), key=lambda name: -peak[name])
    lines = [f"{show_size(peak[name])} of {HELD_AS.get(name, name)}" for name in held]
    return f" At {show_seconds(peak['time'])}, rank {peak['rank']} held:{phrases.bullets(lines)}"


def most_exposed(run: Run) -> float:
    """Return the most seconds for which any rank had a transfer under way and computed nothing."""
    computing = defaultdict(list)
    for span in run.record.spans:
        if span.kind == "compute":
            computing[span.rank].append((span.start, span.end))
    exposed = [
        sum(end - start for start, end in moving)
        - sum(end - start for start, end in common(moving, joined(computing[rank])))
        for rank, moving in in_flight(run.record).items()
    ]
    return round(max([0.0, *exposed]), 15)  # so that a budget of 0 can be met


class Resource(NamedTuple):
    """Something that a budget limits, with how to read an amount, show it and account for it."""

    name: str
    read: Callable[[Any, str], float]
    show: Callable[[float], str]
    explain: Callable[[Run], str]

    @property
    def mistake(self) -> str:
        """What all answers that need too much of it have in common."""
        return f"Over the budget for {self.name}."

    def per_step(self) -> "Resource":
        """Return the same resource, for a budget of one training step."""
        return self._replace(explain=partial(where_the_time_went, in_last_step=True))


TIME = Resource("time", units.seconds, show_seconds, where_the_time_went)
EXPOSED = Resource("exposed communication", units.seconds, show_seconds, where_the_time_went)
BYTES = Resource("bytes", units.size, show_size, where_the_bytes_went)
MEMORY = Resource("memory", units.size, show_size, where_the_memory_went)


def _in_last_step(run: Run) -> list[Stretch]:
    """Return the parts of all stretches that lie in their ranks' last steps, in order."""
    steps, found = steps_by_rank(run.record), []
    for stretch in stretches(run.record):
        for start, end in common([(stretch.start, stretch.end)], steps.get(stretch.rank, [])[-1:]):
            found.append(stretch._replace(start=start, end=end))
    return sorted(found, key=lambda stretch: stretch.start)


def _on_latency(run: Run, own: list[Stretch]) -> str:
    """Return a remark on latency, if it took most of the run beyond the links' busy time."""
    communicating = _duration([each for each in own if each.activity == "communication"])
    if communicating - sum(link["busy"] for link in run.links) <= run.time / 2:
        return ""
    return (
        "\nMost of that is latency, which every round pays however little it carries. Can fewer "
        "calls, or another algorithm, do it in fewer rounds?"
    )


def _duration(alike: list[Stretch]) -> float:
    return sum(stretch.end - stretch.start for stretch in alike)


def _doing(run: Run, alike: list[Stretch], since: float) -> str:
    activity, line = alike[0].activity, alike[0].line
    calls = [stretch.call for stretch in alike if stretch.call]
    if activity == "compute":
        return f"computing at {line}"
    if activity == "waiting":
        late = {call.waited_for for call in calls if call.waited_for is not None}
        whom = phrases.ranks(late) if late else "its earlier calls"
        return f"waiting at {line} for {whom}, before {calls[0].op} could start"
    # Async calls overlap, so a rank may wait for just one of those that a line made.
    made = {(call.rank, call.op, call.line) for call in calls}
    rows = [row for row in run.record.calls if (row.rank, row.op, row.line) in made]
    rows = [row for row in rows if row.end > since or not since]
    return f"communicating at {line}, {_calls(rows)}"


def _calls(calls: list[CallRow]) -> str:
    """Sum up calls, as in "in 2 calls of all_reduce on 8 kB (ring, 28 rounds)"."""
    algorithms = " and ".join(dict.fromkeys(call.algorithm for call in calls if call.algorithm))
    size = show_size(sum(call.bytes for call in calls))
    rounds = phrases.counted(sum(call.rounds for call in calls), "round")
    text = f"in {phrases.counted(len(calls), 'call')} of {calls[0].op} on {size}"
    return f"{text} ({algorithms}, {rounds})" if algorithms else text  # a message has neither
