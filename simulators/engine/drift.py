"""Finding where ranks fell out of step, which may be long before their calls stop fitting."""

from collections import defaultdict
from typing import NamedTuple

from simulators import phrases
from simulators.calls import INNER_NAMES
from simulators.trace.record import CallRow, Record


class Drift(NamedTuple):
    """The first collective of a group that ranks called from different lines."""

    story: str
    is_telling: bool  # a rank was at a line that others call too, only at another time


def drifts(record: Record) -> dict[int, Drift | None]:
    """Return, by the number of each group, where its ranks first fell out of step."""
    groups: dict[int, list[CallRow]] = defaultdict(list)
    for call in record.calls:
        if call.transfer is not None and call.algorithm is not None:  # a message has none
            groups[call.group].append(call)
    return {group: _drift(calls) for group, calls in groups.items()}


def _drift(finished: list[CallRow]) -> Drift | None:
    collectives: dict[int | None, list[CallRow]] = defaultdict(list)
    callers: dict[str, set[int]] = defaultdict(set)
    for call in finished:
        collectives[call.transfer].append(call)
        callers[call.line].add(call.rank)
    first = None
    for number, calls in enumerate(collectives.values(), start=1):
        sides = phrases.grouped((call.line, call.rank) for call in calls)
        is_telling = any(len(ranks) < len(callers[line]) for line, ranks in sides.items())
        # A root often has a branch of its own.
        if len(sides) == 1 or (len(sides) == 2 and [calls[0].peer] in sides.values()):
            continue
        if is_telling:
            return Drift(_story(number, calls[0], sides), is_telling)
        first = first or Drift(_story(number, calls[0], sides), is_telling)
    return first


def _story(number: int, call: CallRow, sides: dict[str, list[int]]) -> str:
    name = "" if call.name in INNER_NAMES else f" (name={call.name!r})"
    places = [f"{phrases.ranks(ranks)} at {line}" for line, ranks in sides.items()]
    return (
        f"The first calls that met from different lines were {call.op} #{number}{name}:"
        f"{phrases.bullets(places, 4)}\nIf those are not meant to be one collective, the ranks "
        "fell out of step there. Look for a loop that runs more often on some ranks."
    )
