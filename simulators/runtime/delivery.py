"""Moving the values of calls that have met, where all their inputs are in one process."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simulators import phrases
from simulators.arrays import Array
from simulators.collectives import on_gpu, values
from simulators.collectives.timing import CollectiveSchedule, PlanPayload
from simulators.errors import InProcessError
from simulators.runtime.call_buffers import CallBuffers
from simulators.runtime.error_hints import SHARED_ADVICE
from simulators.tensors import gpu
from simulators.tensors.storage import moved
from simulators.trace.record import MESSAGE


def deliver(
    members: Sequence[CallBuffers], collective: PlanPayload, on_overflow: Callable[[], None]
) -> None:
    """Work out each member's result from all members' sources."""
    call, inputs = members[0].call, [member.source for member in members]
    if collective.plan is MESSAGE:
        # A blocking sender may be the first to wake, and reuse its buffer.
        members[1].result = inputs[0].copy() if call.blocking else inputs[0]
    elif collective.payload.numel and not _share_memory(members):
        results = outputs(collective, inputs, call.reduction or "SUM", on_overflow)
        for member, result in zip(members, results, strict=True):
            member.result = result


def deliver_folded(
    present: Sequence[CallBuffers],
    collective: CollectiveSchedule,
    representatives: Sequence[int],
    on_overflow: Callable[[], None],
) -> None:
    """Do the same where only some members are present. Each brings its representative's values."""
    if not collective.payload.numel:
        return
    call, sources = present[0].call, {each.call.rank: each.source for each in present}
    inputs = [sources[rank].copy() for rank in representatives]
    if call.kind in ("broadcast", "scatter"):  # to which only the root brings anything
        ranks = collective.members
        inputs = [x if rank == call.peer else x[:0] for rank, x in zip(ranks, inputs, strict=True)]
    results = outputs(collective, inputs, call.reduction or "SUM", on_overflow)
    for member in present:
        member.result = results[collective.members.index(member.call.rank)]


def outputs(
    collective: PlanPayload, inputs: Sequence[Any], reduction: str, on_overflow: Callable[[], None]
) -> list[Any]:
    """Return the results of a collective, on the device that its inputs are on."""
    if gpu.is_array(inputs[0]):
        return on_gpu.outputs(collective, inputs, reduction, on_overflow)
    with watching(on_overflow):
        return values.outputs(collective, inputs, reduction)


def watching(on_overflow: Callable[[], None]) -> np.errstate:
    """Return a context in which NumPy is silent, but tells `on_overflow` of an overflow."""
    return np.errstate(all="ignore", over="call", call=lambda *_: on_overflow())


def sampled(inputs: Sequence[Any]) -> Array:
    """Return a copy of all inputs, end to end, for the views."""
    return np.concatenate([moved(part, "cpu") for part in inputs])


def _share_memory(members: Sequence[CallBuffers]) -> bool:
    """Catch an array that reached several ranks by a way that the isolation has missed."""
    writers = [member for member in members if member.targets]
    owners = [member.targets[0].memory() for member in writers]
    if len(set(owners)) == len(owners):
        return False
    ranks = max(
        phrases.grouped(zip(owners, (p.call.rank for p in writers), strict=True)).values(), key=len
    )
    call = writers[0].call
    for member in members:
        member.error = InProcessError(
            f"In the {call.op} at {call.line}, {phrases.ranks(ranks)} write to the same array. "
            + SHARED_ADVICE
        )
    return True
