"""Saying in a sentence what a trial's faults did, and at which of the user's lines."""

from collections.abc import Mapping
from typing import Any

from simulators import phrases
from simulators.bugs.subject import Trial, probe_of
from simulators.calls import Call
from simulators.faults import Crash, Delay, Drop, Fault, Freeze, MessageFault, Straggler
from simulators.trace.probe import FaultPlace, FileUse
from simulators.trace.record import CallRow, SpanRow
from simulators.trace.run import Run
from simulators.units import show_seconds


def condition(trial: Trial) -> str:
    """Return a sentence such as "Fails if rank 2 is 1 ms late at train.py:14."."""
    given = {repr(fault): fault for fault in trial.faults}
    rows = {row["fault"]: row for row in reversed(trial.fired)}  # the first of each
    in_order = sorted(rows.values(), key=lambda row: (row["start"], _turn_of(row, trial)))
    clauses = [_clause(given[row["fault"]], row, trial) for row in in_order]
    return f"Fails if {', and then '.join(clauses)}." if clauses else "Fails with no fault at all."


def _turn_of(row: Mapping[str, Any], trial: Trial) -> int:
    """Of two faults in one instant, that whose call was made later may be the other's effect."""
    faults = [place.fault for place in probe_of(_attempt_of(row, trial)[1]).of(FaultPlace)]
    return faults.index(row["fault"]) if row["fault"] in faults else -1


def _clause(fault: Fault, row: Mapping[str, Any], trial: Trial) -> str:
    start, run = _attempt_of(row, trial)
    where = _where(fault, row["ranks"], run, row["start"] - start)
    if run is not trial.attempts[0][1]:
        where += " in the restarted job"
    match fault:
        case Freeze(duration=float() as duration):
            return f"rank {fault.rank} is {_round_time(duration)} late{where}"
        case Freeze():
            return f"rank {fault.rank} freezes{where}"
        case Crash():
            return f"rank {fault.rank} crashes{where}"
        case Straggler(at=0, duration=None):
            return f"rank {fault.rank} computes {fault.slowdown:g} times as slowly"
        case Delay() | Drop():
            fate = "lost" if fault.hangs else f"{_round_time(fault.holds_for())} late"
            return f"a message from rank {fault.src} to rank {fault.dst}{where} is {fate}"
    return f"{row['effect']}{where}"


def _round_time(seconds: float) -> str:
    """Delays are round in seconds, which minutes would spoil."""
    return show_seconds(seconds) if seconds < 60 else f"{seconds:,.10g} s"


def _where(fault: Fault, ranks: list[int], run: Run, time: float) -> str:
    places = [each for each in probe_of(run).of(FaultPlace) if each.fault == repr(fault)]
    if places:
        return _at(places[0], run)
    if isinstance(fault, MessageFault):
        calls = (
            c for c in run.record.calls if c.rank == fault.src and c.transfer_start is not None
        )
        lines = [c.line for c in calls if (c.transfer_start or 0) <= time <= c.end]
        return f" at {lines[-1]}" if lines else ""
    spans = [span for span in run.record.spans if span.kind != "span"]
    busy: list[CallRow | SpanRow] = [*(call for call in run.record.calls if call.blocking), *spans]
    lines = [each.line for each in busy if [each.rank] == ranks and each.start <= time <= each.end]
    return (
        f" at {lines[-1]}, after {show_seconds(time)}" if lines else f" after {show_seconds(time)}"
    )


def _at(place: FaultPlace, run: Run) -> str:
    """Name the call or the file at which a fault went off, and which of its like that was."""
    event, probe = place.event, probe_of(run)
    earlier = probe.entries[: next(i for i, each in enumerate(probe.entries) if each is place)]
    count = sum(type(each) is type(event) and _traits(each) == _traits(event) for each in earlier)
    again = f" for the {phrases.ordinal(count + 1)} time" if count else ""
    if isinstance(event, FileUse):
        verb = "change" if event.is_write else "read"
        return f" at {event.line}, about to {verb} {event.name}{again}"
    if event.op == "rpc.send_reply":  # it has no line of its own
        return f" as it replies to {event.name}{again}"
    return f" at {event.line}" + f", the {phrases.ordinal(count + 1)} time there" * bool(count)


def _traits(event: Call | FileUse) -> tuple[object, ...]:
    return (
        event.rank,
        event.line,
        event.name,
        event.op if isinstance(event, Call) else event.is_write,
    )


def _attempt_of(row: Mapping[str, Any], trial: Trial) -> tuple[float, Run]:
    """Return the attempt in which a fault fired, with its start. One may end as the next begins."""
    return min(
        (
            (abs(start + own.start - row["start"]), start, run)
            for start, run in trial.attempts
            for own in run.record.faults
            if own.start is not None and (own.kind, own.ranks) == (row["kind"], row["ranks"])
        ),
        key=lambda candidate: candidate[0],
    )[1:]
