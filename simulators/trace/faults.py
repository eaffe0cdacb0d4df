"""The rows of `run.faults`, which say what became of the faults that a run was given."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from simulators import phrases
from simulators.faults.base import Fault, OnCall, OnFile, OnMessage
from simulators.faults.injection import Injection
from simulators.faults.links import LinkFault, NetworkFault, Partition
from simulators.faults.messages import MessageFault
from simulators.faults.ranks import RankFault
from simulators.network.topology import Topology
from simulators.trace.record import FAULT_COLUMNS, FaultAction, FaultRow
from simulators.units import show_seconds

IMPLIED_BY_KIND = {
    "Crash": (FaultAction.CRASH, "crashed"),
    "Freeze": (FaultAction.FREEZE, "frozen"),
    "Straggler": (FaultAction.HINDER_RANK, "slow"),
    "SlowLink": (FaultAction.SLOW_LINK, "slow"),
    "CutLink": (FaultAction.CUT_LINK, "cut"),
    "Partition": (FaultAction.PARTITION, "cut off"),
    **{kind: (FaultAction.CORRUPT, kind) for kind in ("BitFlip", "NaN")},
    **{
        kind: (FaultAction.HINDER_RANK, kind)
        for kind in ("Jitter", "OutOfMemory", "DeviceFailure", "KernelFailure", "CudaFailure")
    },
}
"""The action and label of a fault in a saved run that gives only the name of its class.

This is a part of the file format. A new fault needs no entry, because its file spells both out.
"""


def rows_of(
    injections: Sequence[Injection[Fault]], until: float, topology: Topology
) -> list[FaultRow]:
    """Return a row for each thing that happened, in order, then one for each fault that did not."""
    return [row for row, _ in rows_with_injections(injections, until, topology)]


def rows_with_injections(
    injections: Sequence[Injection[Fault]], until: float, topology: Topology
) -> list[tuple[FaultRow, Injection[Fault]]]:
    """Return the rows as `rows_of` does, each with the first injection that it tells of."""
    events: dict[object, list[Injection[Fault]]] = {}
    for each in injections:
        if each.struck is not None and each.struck <= until:
            events.setdefault(_event_key(each), []).append(each)
    rows = [(_fired(parts, topology), parts[0]) for parts in events.values()]
    rows.sort(key=lambda pair: pair[0].start or 0)
    fired = {id(each.given) for _, each in rows}
    idle = {id(each.given): each for each in injections if id(each.given) not in fired}
    return rows + [(_never_fired(each, until), each) for each in idle.values()]


def told(row: FaultRow) -> str:
    """Return a row as a sentence."""
    return told_from_columns(row.columns())


def told_from_columns(row: Mapping[str, Any]) -> str:
    """Return a row of `run.faults` as a sentence."""
    if row["start"] is None:
        return f"{row['fault']} never fired: {row['effect']}."
    return f"At {show_seconds(row['start'])}, {row['effect']}."


def encode_faults(rows: Sequence[FaultRow]) -> dict[str, Any]:
    """Return the entries of a saved run's manifest that hold the rows."""
    table = {"columns": FAULT_COLUMNS, "rows": [list(row.columns().values()) for row in rows]}
    traits = [(row.action, row.label) for row in rows]
    is_implied = traits == [_implied_by(row.kind) for row in rows]
    return {"faults": table} | ({} if is_implied else {"fault_traits": traits})


def decode_faults(manifest: Mapping[str, Any]) -> list[FaultRow]:
    """Return the rows that `encode_faults` put into a manifest."""
    table = manifest["faults"]
    rows = [dict(zip(table["columns"], values, strict=True)) for values in table["rows"]]
    traits = manifest.get("fault_traits") or [_implied_by(row["kind"]) for row in rows]
    return [
        FaultRow(**row, action=FaultAction(action), label=label)
        for row, (action, label) in zip(rows, traits, strict=True)
    ]


def _implied_by(kind: str) -> tuple[FaultAction, str]:
    return IMPLIED_BY_KIND.get(kind, (FaultAction.OTHER, kind))


def _event_key(injection: Injection[Fault]) -> tuple[object, ...]:
    """Return what parts have in common if they share a row, as a `Jitter` on every rank does."""
    fault = injection.fault
    ranks = () if _action(fault) is FaultAction.HINDER_RANK else _ends(fault)
    return id(injection.given), type(fault), injection.story, fault.trigger, fault.lasts, ranks


def _fired(parts: Sequence[Injection[Fault]], topology: Topology) -> FaultRow:
    first, fault = min(parts, key=lambda each: each.struck or 0), parts[0].fault
    story, action = first.story, _action(fault)
    if action is FaultAction.CORRUPT:
        reached = phrases.ranks(first.reached) if first.reached else "no rank"
        story += f", and changed the result on {reached}"
    is_instant = isinstance(fault, MessageFault) or (isinstance(fault, RankFault) and fault.once)
    damaged = fault.damage(topology).links if isinstance(fault, NetworkFault) else ()
    return FaultRow(
        fault=repr(first.given),
        kind=type(fault).__name__,
        ranks=sorted({rank for each in parts for rank in _ranks(each.fault)}),
        start=first.struck,
        end=first.struck if is_instant else None if math.isinf(first.end) else first.end,
        reached=list(first.reached),
        effect=story,
        cables=sorted({link >> 1 for link in damaged}),  # a cable is two links, one each way
        action=action,
        label=first.label,
    )


def _never_fired(injection: Injection[Fault], until: float) -> FaultRow:
    given, trigger = injection.given, injection.fault.trigger
    if injection.start <= until and given is injection.fault:
        reason = "it found nothing to act on"
    elif isinstance(trigger, OnMessage):
        sent = phrases.counted(injection.seen, "transfer")
        unfit = ", and none that it could act on" if injection.seen > trigger.nth else ""
        reason = f"rank {trigger.src} made {sent} to rank {trigger.dst}{unfit}"
    elif isinstance(trigger, OnCall):
        reason = f"rank {injection.caller} made {phrases.counted(injection.seen, 'such call')}"
    elif isinstance(trigger, OnFile):
        reason = (
            f"rank {injection.caller} used such a file {phrases.counted(injection.seen, 'time')}"
        )
    else:
        reason = f"the run ended at {show_seconds(until)}"
    ranks, kind = _ranks(given) if given is injection.fault else [], type(given).__name__
    return FaultRow(repr(given), kind, ranks, None, None, [], reason, [], *_implied_by(kind))


def _action(fault: Fault) -> FaultAction:
    match fault:
        case RankFault(kills=True):
            return FaultAction.CRASH
        case RankFault(freezes=True):
            return FaultAction.FREEZE
        case RankFault():
            return FaultAction.HINDER_RANK
        case LinkFault():
            return FaultAction.CUT_LINK if math.isinf(fault.slows_by()) else FaultAction.SLOW_LINK
        case Partition():
            return FaultAction.PARTITION
        case MessageFault(corrupts=True):
            return FaultAction.CORRUPT
    return FaultAction.OTHER


def _ends(fault: Fault) -> tuple[int | str, ...]:
    """Return the ranks and switches that a basic fault names."""
    match fault:
        case RankFault():
            return (fault.rank,)
        case MessageFault():
            return fault.src, fault.dst
        case LinkFault():
            return fault.a, fault.b
        case Partition():
            return tuple(fault.ranks)
    return ()


def _ranks(fault: Fault) -> list[int]:
    return [end for end in _ends(fault) if isinstance(end, int)]
