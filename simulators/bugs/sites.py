"""Learning from one run where a fault could change the order of events."""

import glob
import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from enum import StrEnum
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from simulators.bugs.subject import probe_of
from simulators.calls import Call
from simulators.engine.protocol import Poll, Wait
from simulators.faults import OnCall, OnFile
from simulators.faults.arguments import CALLS
from simulators.trace.probe import FileUse
from simulators.trace.record import CallRow, SpanRow, TransferSpec
from simulators.trace.run import Run

DEFAULT_TIMEOUT = 600  # that of `sim.run`, which no program counts on


class Reason(StrEnum):
    """Why a place is worth a fault. The first five are those where order is known to matter."""

    ANY_SOURCE = "receives from any source"
    POLL = "polls"
    TIMEOUT = "timeouts"
    FILE = "files"
    CHECKPOINT = "checkpoints"
    CALL = "other calls"
    COMPUTE = "compute"
    TRANSFER = "transfers"

    @property
    def is_telling(self) -> bool:
        """Whether order is known to matter there."""
        return self not in (Reason.CALL, Reason.COMPUTE, Reason.TRANSFER)


class Site(NamedTuple):
    """A moment of one rank, at which it could be late or fail.

    Attributes:
        line: The line that is the reason. For a receive from any source, the site is the sender's.
        at: That moment as a fault's `at`. `time` has it in seconds.
        dst: For a transfer, which is the `nth` from this rank to that one.
        limit: A timeout that would run out if the rank were as late as that.
        polls: Whether this is the rank that polls, which would find more if it were slower.
        windows: The least and the most delay with which just one rival overtakes it, or just two.
    """

    reason: Reason
    line: str
    rank: int
    at: float | OnCall | OnFile
    time: float
    dst: int | None = None
    nth: int = 0
    limit: float = 0.0
    polls: bool = False
    windows: tuple[tuple[float, float], ...] = ()


class SiteFinder:
    """Reads the sites out of a run's record and its probe."""

    def __init__(self, run: Run) -> None:
        self._run, self._probe = run, probe_of(run)
        self._calls = {(call.rank, call.index): call for call in self._probe.of(Call)}
        self._rows = {(row.rank, row.call): row for row in run.record.calls}
        self._partners: dict[int | None, list[CallRow]] = {}  # by transfer
        for row in run.record.calls:
            self._partners.setdefault(row.transfer, []).append(row)

    def sites(self) -> Iterator[Site]:
        """Yield every site, some of them for several reasons."""
        yield from self._races()
        yield from self._polls()
        yield from self._timeouts()
        yield from self._files()
        for key, call in self._calls.items():
            if call.kind != "store" and not call.is_listening:
                is_checkpoint = call.is_storage or call.name == "save_checkpoint"
                yield self._before(key, Reason.CHECKPOINT if is_checkpoint else Reason.CALL)
        for span in self._run.record.spans:
            if span.kind == "compute" and span.end > span.start:
                reason = Reason.CHECKPOINT if span.name in ("write", "read") else Reason.COMPUTE
                yield _in_the_middle(reason, span)
        for row in self._rows.values():
            if row.is_storage:
                yield _in_the_middle(Reason.CHECKPOINT, row)
        yield from self._transfers()

    def _races(self) -> Iterator[Site]:
        """If the sender that won were late, another would win."""
        rivals: dict[int, list[Site]] = defaultdict(list)  # by the rank that receives
        for key, call in self._calls.items():
            if call.is_message and (call.peer is None or call.tag is None):
                rivals[call.rank] += self._partners_of(key, Reason.ANY_SOURCE, call.line)
        for wait in self._probe.of(Wait):
            for key in ((wait.rank, index) for index in wait.any_of):
                rivals[wait.rank] += self._partners_of(key, Reason.ANY_SOURCE, wait.line)
        for sites in rivals.values():
            times = sorted({site.time for site in sites})
            for site in sites:
                later = bisect_right(times, site.time)
                gaps = [time - site.time for time in times[later : later + 3]]
                yield site._replace(windows=tuple(pairwise(gaps)))

    def _polls(self) -> Iterator[Site]:
        """A late partner turns a yes into a no, and a slow poller a no into a yes."""
        polls = {(poll.rank, poll.call): poll for poll in self._probe.of(Poll) if not poll.cancels}
        for key, poll in polls.items():
            yield from self._partners_of(key, Reason.POLL, poll.line)
            yield Site(Reason.POLL, poll.line, poll.rank, poll.time, poll.time, polls=True)

    def _timeouts(self) -> Iterator[Site]:
        limits = {key: (call.timeout, call.line) for key, call in self._calls.items()}
        for wait in self._probe.of(Wait):
            if wait.limit is not None:
                limits[wait.rank, wait.call] = wait.limit, wait.line
        for key, (limit, line) in limits.items():
            if 0 < limit < math.inf and limit != DEFAULT_TIMEOUT:
                for site in self._partners_of(key, Reason.TIMEOUT, line):
                    yield site._replace(limit=limit)

    def _files(self) -> Iterator[Site]:
        uses, seen = self._probe.of(FileUse), Counter[tuple[int, str]]()
        written = {use.name for use in uses if use.is_write}
        for use in uses:
            seen[use.rank, use.name] += 1
            if use.name in written:
                at = OnFile(glob.escape(use.name), seen[use.rank, use.name] - 1)
                yield Site(Reason.FILE, use.line, use.rank, at, use.time)

    def _transfers(self) -> Iterator[Site]:
        """Count the transfers between each two ranks, as a `MessageFault` does."""
        sent, hops = Counter[tuple[int, int]](), dict[TransferSpec, Counter[tuple[int, int]]]()
        transfers = sorted(enumerate(self._run.record.transfers), key=lambda pair: pair[1].start)
        for number, (spec, start, end, *_) in transfers:
            lines = {row.rank: row.line for row in self._partners.get(number, ())}
            if spec not in hops:
                hops[spec] = _hops(spec)
            for (src, dst), count in hops[spec].items():
                if src in lines:
                    middle = (start + end) / 2
                    yield Site(
                        Reason.TRANSFER, lines[src], src, middle, middle, dst, sent[src, dst]
                    )
                sent[src, dst] += count

    def _partners_of(self, key: tuple[int, int], reason: Reason, line: str) -> Iterator[Site]:
        """Yield the moments at which other ranks made the calls that this one has met."""
        row = self._rows.get(key)
        for other in self._partners[row.transfer] if row and row.transfer is not None else ():
            if other.rank != key[0]:
                yield self._before((other.rank, other.call), reason)._replace(line=line)

    def _before(self, key: tuple[int, int], reason: Reason) -> Site:
        call = self._calls[key]
        return Site(reason, call.line, call.rank, self._triggers[key], call.time)

    @cached_property
    def _triggers(self) -> dict[tuple[int, int], OnCall]:
        made, triggers = Counter[tuple[int, str]](), {}
        for key, call in self._calls.items():
            nth, family = made[call.rank, call.family], call.family
            triggers[key] = OnCall(family, nth) if family in CALLS else OnCall(None, call.index)
            made[call.rank, family] += 1
        return triggers


def _in_the_middle(reason: Reason, row: CallRow | SpanRow) -> Site:
    middle = (row.start + row.end) / 2
    return Site(reason, row.line, row.rank, middle, middle)


def _hops(spec: TransferSpec) -> Counter[tuple[int, int]]:
    """Return how many transfers a plan makes from each of its ranks to each other."""
    plan, hops = spec.plan, Counter[tuple[int, int]]()
    owners = [*spec.members, *(None if isinstance(e, str) else spec.members[e] for e in plan.extra)]
    for step in plan.rounds:
        for src, dst in zip(step.src.tolist(), step.dst.tolist(), strict=True):
            if (a := owners[src]) is not None and (b := owners[dst]) is not None and a != b:
                hops[a, b] += step.repeat
    return hops
