"""Finding the first call at which two runs of one program part, other than in their times."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from simulators.bugs.subject import probe_of
from simulators.calls import Call
from simulators.engine.protocol import Poll, Wait
from simulators.trace.probe import ResultDigest
from simulators.trace.record import CallRow
from simulators.trace.run import Run

OTHER_NUMBERS = "gets other numbers"


class Parting(NamedTuple):
    """Where and when a run with faults first does something else than the undisturbed one.

    Attributes:
        call: The call's number on its rank, as in `run.calls`.
        how: What the rank does there, as a clause.
    """

    time: float
    rank: int
    call: int
    line: str
    how: str

    def __str__(self) -> str:
        return f"The two runs first part at {self.line}, where rank {self.rank} {self.how}."


class Question(NamedTuple):
    """A rank's last poll of a call, or its last wait with a limit, and the answer."""

    time: float
    line: str
    has_finished: bool


class Selection(NamedTuple):
    """A rank has waited for any of several calls, and has gone on with this one."""

    time: float
    line: str
    call: CallRow


class RankHistory:
    """The calls that each rank has made, with what came of them."""

    def __init__(self, run: Run) -> None:
        probe = probe_of(run)
        self.rows = {(row.rank, row.call): row for row in run.record.calls}
        self.digests = {(each.rank, each.call): each.checksum for each in probe.of(ResultDigest)}
        self.calls: dict[int, list[Call]] = defaultdict(list)
        self.questions: dict[tuple[int, int], Question] = {}
        self.choices: dict[int, list[Selection]] = defaultdict(list)
        choosing: dict[int, Wait] = {}
        for entry in probe.entries:
            if type(entry) is Call and entry.time <= run.time:
                self.calls[entry.rank].append(entry)
            elif type(entry) is Wait and entry.any_of:
                choosing[entry.rank] = entry
            elif type(entry) is Wait and (wait := choosing.pop(entry.rank, None)):
                if chosen := self.rows.get((entry.rank, entry.call)):
                    self.choices[entry.rank].append(Selection(entry.time, wait.line, chosen))
            elif type(entry) in (Poll, Wait) and (row := self.rows.get((entry.rank, entry.call))):
                limit = 0 if type(entry) is Poll else entry.limit
                if limit is not None:
                    time, is_done = entry.time + limit, row.status == "done"
                    answer = Question(time, entry.line, is_done and row.end <= time)
                    self.questions[entry.rank, entry.call] = answer


def first_parting(undisturbed: Run, disturbed: Run) -> Parting | None:
    """Return the earliest difference on any rank, or None if all calls go alike."""
    usual, other = RankHistory(undisturbed), RankHistory(disturbed)
    firsts = []
    for rank in set(range(disturbed.world_size)) - set(disturbed.crashed):
        found = list(_of_choices(usual.choices[rank], other.choices[rank]))
        for before, after in zip_longest(usual.calls[rank], other.calls[rank]):
            if after and (parting := _of_the_call(before, after)):
                found.append(parting)
                break  # its later calls no longer correspond
            if not after:
                if disturbed.error is None:
                    how = f"returns without its {before.op}"
                    found.append(Parting(disturbed.time, rank, before.index, before.line, how))
                break
            found += filter(None, [_of_its_outcome(after, usual, other)])
        firsts += sorted(found, key=lambda parting: parting.time)[:1]
    return min(firsts, key=lambda x: (x.time, _is_an_effect(x), x.rank), default=None)


def _is_an_effect(parting: Parting) -> bool:
    """Within an instant, a cause comes before the numbers and errors that others get for it."""
    return parting.how.startswith("gets") and not parting.how.startswith("gets the message")


def forget_what_varies(undisturbed: Run, again: Run) -> None:
    """Values that differ between two undisturbed runs, such as a random name, are no parting."""
    probe, steady = probe_of(undisturbed), set(probe_of(again).of(ResultDigest))
    probe.entries = [x for x in probe.entries if type(x) is not ResultDigest or x in steady]


def _of_choices(usual: list[Selection], other: list[Selection]) -> Iterator[Parting]:
    for before, (time, line, row) in zip(usual, other, strict=False):
        if before.call.call != row.call:
            how = f"hears first from {_partner(row)}, and not from {_partner(before.call)}"
            yield Parting(time, row.rank, row.call, line, how)


def _of_the_call(before: Call | None, after: Call) -> Parting | None:
    if before is None:
        how = f"goes on to a {after.op} that it did not make before"
    elif (before.op, before.line) != (after.op, after.line):
        how = f"calls {after.op} in place of the {before.op} at {before.line}"
    elif (before.peer, before.name) != (after.peer, after.name):
        how = f"makes its {after.op} with {_partner(after)}, and not with {_partner(before)}"
    else:
        return None
    return Parting(after.time, after.rank, after.index, after.line, how)


def _of_its_outcome(call: Call, usual: RankHistory, other: RankHistory) -> Parting | None:
    key = call.rank, call.index
    asked, asks = usual.questions.get(key), other.questions.get(key)
    if asked and asks and asked.has_finished != asks.has_finished:
        how = "already" if asks.has_finished else "not yet"
        return Parting(asks.time, *key, asks.line, f"finds that its {call.op} has {how} finished")
    before, after = usual.rows.get(key), other.rows.get(key)
    if before is None or after is None or after.status == "unfinished":
        return None
    if after.error != before.error:
        how = f"gets {after.error or 'no error'} from its {call.op}"
    elif after.peer != before.peer:
        how = f"gets the message of {_partner(after)}, and not that of {_partner(before)}"
    elif call.kind == "send":  # whose digest is of what the other rank gets
        return None
    elif other.digests.get(key, known := usual.digests.get(key)) != known and known is not None:
        how = f"{OTHER_NUMBERS} from its {call.op}"
    else:
        return None
    return Parting(after.end, *key, call.line, how)


def _partner(call: Call | CallRow) -> str:
    rank = "any rank" if call.peer is None else f"rank {call.peer}"
    return f"{rank} for {call.name}" if call.name else rank
