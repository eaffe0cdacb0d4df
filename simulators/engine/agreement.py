"""Checking that the calls of a rendezvous mean the same thing.

NCCL checks none of this: calls that disagree hang, or exchange wrong numbers. Each check here
returns the error to raise, or None if all is well.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from simulators import phrases
from simulators.arrays import Array
from simulators.calls import INNER_NAMES, Call
from simulators.collectives.planner import key_of
from simulators.engine.rendezvous import Rendezvous
from simulators.errors import (
    CollectiveMismatch,
    DeviceMismatch,
    DTypeMismatch,
    RankError,
    ShapeMismatch,
    SimulatorError,
    SizeMismatch,
)
from simulators.trace.record import Stuck

_EVERYTHING = attrgetter(
    "kind", "peer", "reduction", "name", "algorithm", "dtype", "shape", "storage"
)
_ONE_STORAGE = "Give every rank its buffer on the same kind of device. A NumPy array is on 'cpu'."


def listed(members: Sequence[int]) -> str:
    """Return a group as text. A small one reads as it was written, order included."""
    return str(list(members)) if len(members) <= 8 else f"[{phrases.ranges(members)}]"


def check_message(send: Call, receive: Call) -> SimulatorError | None:
    """Check that a message fits the buffer that receives it."""
    if (send.dtype, send.numel, send.storage) == (receive.dtype, receive.numel, receive.storage):
        return None
    story = (
        f"Rank {send.rank} sends {_buffer(send)} at {send.line}, but rank {receive.rank} "
        f"receives it into {_buffer(receive)} at {receive.line}."
    )
    if send.dtype != receive.dtype:
        advice = "Dtypes are never cast on the way: convert one side with astype() or to()."
        return DTypeMismatch(receive.dtype.name, send.dtype.name, message=f"{story} {advice}")
    if send.numel == receive.numel:
        places = f"One is on '{send.storage}' and the other on '{receive.storage}'."
        return DeviceMismatch(message=f"{story} {places} {_ONE_STORAGE}")
    advice = "If the size varies, send it first in a message of its own."
    return SizeMismatch(receive.numel, send.numel, message=f"{story} {advice}")


def check_new_group(rendezvous: Rendezvous) -> SimulatorError | None:
    """Check that all ranks ask for the same members."""
    calls = rendezvous.calls()
    if all(call.members is calls[0].members or call.members == calls[0].members for call in calls):
        return None
    lists = {id(call.members): call.members for call in calls}  # most ranks share theirs
    shown = {key: listed(members) for key, members in lists.items()}
    lines = _sides(calls, lambda call: shown[id(call.members)], "asks for", "ask for")
    return RankError(
        f"new_group #{rendezvous.number} has different members on different ranks:{lines}\n"
        "Every rank must create every group, in the same order, even those that it is not in."
    )


def check_collective(rendezvous: Rendezvous, last_agreed: Call | None) -> SimulatorError | None:
    """Check that all ranks make the same collective, on buffers that fit together."""
    calls = rendezvous.calls()
    first = calls[0]
    needs_a_look = first.kind == "all_to_all" or first.like_mpi
    if not needs_a_look and len(set(map(_EVERYTHING, calls))) == 1:
        return None
    if _differ(calls, _meaning):
        before = f"{last_agreed.op} at {last_agreed.line}" if last_agreed else "none"
        advice = "look for one under an `if`, and give every rank the same number of batches."
        if not _differ(calls, lambda call: (call.kind, call.line)):
            advice = "this line's arguments differ by rank. Does it loop over a dict or a set?"
        return CollectiveMismatch(
            f"Collective #{rendezvous.number} of the group is not the same on every rank:"
            f"{_sides(calls, _describe, 'calls', 'call')}\nThe last call that agreed: {before}. "
            f"Every rank must make the same collectives in the same order: {advice}"
        )
    title = f"{first.op} #{rendezvous.number}"
    if _differ(calls, lambda call: call.dtype):
        return DTypeMismatch(
            *_usual_and_odd(calls, lambda call: call.dtype.name),
            message=f"{title} has different dtypes:{_sides(calls, lambda call: call.dtype.name)}\n"
            "Dtypes are never cast on the way: give the buffer one dtype on every rank.",
        )
    if _differ(calls, lambda call: call.storage):
        places = _sides(calls, lambda call: f"a buffer on '{call.storage}'")
        return DeviceMismatch(message=f"{title} mixes devices:{places}\n{_ONE_STORAGE}")
    if first.kind == "all_to_all" and any(call.splits for call in calls):
        return _check_splits(title, calls) if rendezvous.complete else None
    if not _differ(calls, lambda call: call.shape):
        return None
    shapes = _sides(calls, lambda call: f"shape {call.shape}")
    if _differ(calls, lambda call: call.numel):
        cure = "a v form such as Gatherv" if first.like_mpi else "all_gather_object"
        return SizeMismatch(
            *_usual_and_odd(calls, lambda call: math.prod(call.shape)),
            message=f"{title} has buffers of different sizes:{shapes}\n"
            f"Pad them to one size, or use {cure} for things whose size varies.",
        )
    if first.kind in ("all_reduce", "reduce"):
        return ShapeMismatch(
            *_usual_and_odd(calls, lambda call: call.shape),
            message=f"{title} would combine elements that do not belong together:{shapes}\n"
            "Give the buffer one shape on every rank. Is one of them transposed?",
        )
    return None


def sides(calls: Sequence[Call]) -> list[Stuck]:
    """Return calls that disagree, grouped by what they asked for, with the minority first."""

    def asked(call: Call) -> str:
        if call.kind == "new_group":
            return f"new_group({listed(call.members)})"
        what = call.op if call.is_message else _describe(call)
        return what if call.kind == "barrier" else f"{what} on {call.dtype.name} {call.shape}"

    groups = phrases.grouped(((asked(call), call.line), call.rank) for call in calls)
    rows = [Stuck(tuple(ranks), what, line, ()) for (what, line), ranks in groups.items()]
    return sorted(rows, key=lambda row: len(row.ranks))


def sent_splits(calls: Sequence[Call]) -> Array:
    """Return how many elements of an all-to-all each caller sends to each peer."""
    return np.array([call.splits[0] if call.splits else _even(call, len(calls)) for call in calls])


def _expected_splits(calls: Sequence[Call]) -> Array:
    return np.array([call.splits[1] if call.splits else _even(call, len(calls)) for call in calls])


def _even(call: Call, ranks: int) -> Array:
    return np.full(ranks, call.numel // ranks)


def _check_splits(title: str, calls: Sequence[Call]) -> SimulatorError | None:
    sent, expected = sent_splits(calls), _expected_splits(calls).T
    wrong, cure = sent != expected, "split sizes first, with an all_to_all_single of their own"
    if calls[0].like_mpi:  # a rank with one source, as in Scatterv, may offer more room than needed
        wrong &= (sent > expected) | (sent == 0) | (np.count_nonzero(expected, axis=0) > 1)
        cure = "counts first, so that both sides agree on them"
    if not wrong.any():
        return None
    i, j = divmod(int(np.argmax(wrong)), len(calls))
    return SizeMismatch(
        int(expected[i, j]),
        int(sent[i, j]),
        message=f"In {title}, rank {calls[i].rank} sends {phrases.counted(sent[i, j], 'element')} "
        f"to rank {calls[j].rank} at {calls[i].line}, which expects {expected[i, j]:,} at "
        f"{calls[j].line}. Exchange the {cure}.",
    )


def _meaning(call: Call) -> Hashable:
    what = call.op if call.like_mpi else call.kind  # many of MPI's calls share one kind
    return what, call.peer, call.reduction, call.name, key_of(call.algorithm)


def _describe(call: Call) -> str:
    algorithm = call.algorithm
    if not isinstance(algorithm, str):
        algorithm = f"{algorithm.name} (plan {algorithm.fingerprint[:6]})"
    root = "root" if call.like_mpi else "src" if call.kind in ("broadcast", "scatter") else "dst"
    facts = {
        root: call.peer,
        "op": call.reduction,
        "algorithm": None if algorithm == "auto" else algorithm,
        "name": None if call.name in INNER_NAMES else repr(call.name),
    }
    return f"{call.op}({', '.join(f'{k}={v}' for k, v in facts.items() if v is not None)})"


def _buffer(call: Call) -> str:
    return f"{call.dtype.name} of shape {call.shape}"


def _differ(calls: Sequence[Call], key: Callable[[Call], Hashable]) -> bool:
    return len(set(map(key, calls))) > 1


def _usual_and_odd(calls: Sequence[Call], key: Callable[[Call], Any]) -> tuple[Any, Any]:
    groups = phrases.grouped((key(call), call.rank) for call in calls)
    usual, *_, odd = sorted(groups, key=lambda value: -len(groups[value]))
    return usual, odd


def _sides(
    calls: Sequence[Call], what: Callable[[Call], str], singular: str = "has", plural: str = "have"
) -> str:
    """Say who did what, with the minority, which is usually the one in the wrong, first."""
    groups = phrases.grouped((f"{what(call)} at {call.line}", call.rank) for call in calls)
    order = sorted(groups, key=lambda text: len(groups[text]))
    return phrases.bullets([f"{phrases.ranks(groups[t], singular, plural)} {t}" for t in order])
