"""Why ranks are stuck, told the way a colleague would tell it."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from simulators import phrases
from simulators.calls import INNER_NAMES, SIZES, WORLD, Call
from simulators.engine.agreement import listed
from simulators.engine.drift import Drift, drifts
from simulators.engine.faulty_network import FaultyFlow
from simulators.engine.inbox import fits
from simulators.engine.rendezvous import PostedCall, Rendezvous
from simulators.engine.waiting import BlockedRank
from simulators.errors import Deadlock, RankError, SimulatorError, Timeout
from simulators.trace.record import Record, Stuck
from simulators.units import show_seconds

FEW = 8  # up to this many ranks on one line of code, each one's peer is named
LONGER_TIMEOUT = "If that is only slow and not stuck, give it a longer timeout=."
ON_SERVING = "A rank serves RPCs only while it waits, and only if a worker thread is free."


def missing_ranks(posted: PostedCall, record: Record) -> tuple[int, ...]:
    """Return the ranks that a call is waiting for."""
    if rendezvous := posted.rendezvous:
        if isinstance(rendezvous.flow, FaultyFlow):
            return rendezvous.flow.held_by
        return tuple(rank for rank in rendezvous.members if rank not in rendezvous.posted)
    if posted.peer is not None:
        return (posted.peer,)
    return tuple(rank for rank in record.groups[posted.call.group] if rank != posted.call.rank)


class Diagnosis:
    """The wait-for graph of one instant, and the errors that explain it.

    Each blocked rank points to the ranks that its call needs. A deadlock is a cycle in that graph,
    or an edge to a rank that has returned. `faults` has a sentence on each injected fault that
    makes ranks wait through no mistake of theirs, and these take the place of any advice.
    `unfinished` has the calls that are still posted, whether or not a rank waits for them.
    """

    def __init__(
        self,
        blocked: Mapping[int, BlockedRank],
        returned: set[int],
        record: Record,
        faults: Sequence[str] = (),
        unfinished: Sequence[PostedCall] = (),
    ) -> None:
        self._unfinished = unfinished
        self._faults = " ".join(faults[:FEW])
        self._blocked = dict(sorted(blocked.items()))
        self._returned, self._record = returned, record
        self._missing: dict[object, tuple[int, ...]] = {}

    def deadlocks(self) -> list[tuple[PostedCall, SimulatorError]]:
        """Return each blocked call with its error. Calls that are alike share one."""
        errors: dict[object, SimulatorError] = {}
        found = []
        for posted in (waiter.posted for waiter in self._blocked.values()):
            call = posted.call
            key = _collective_of(posted) or (call.op, posted.peer, call.tag, call.group, call.name)
            if key not in errors:
                errors[key] = self.deadlock(posted)
            found.append((posted, errors[key]))
        return found

    def deadlock(self, posted: PostedCall) -> SimulatorError:
        """Return the error for a call that can never finish."""
        if (creating := self._first_new_group) and not self._faults:
            advice = (
                "Every rank that stays must make the call, and exclude the same ranks."
                if creating.call.op == "shrink_group"
                else "Every rank must create every group, in the same order, even those that it "
                "is not in."
            )
            return RankError(
                f"{self._title(creating)} for {listed(creating.call.members)} is not called by "
                f"{phrases.ranks(self._needs(creating))}:{self._who_waits_where}\n{advice}"
            )
        advice = self._faults or self._with_drift(posted, self._advice(posted))
        message = f"{self._title(posted)} can never finish:{self._who_waits_where}\n{advice}"
        return Deadlock(posted.timeout, self._needs(posted), message=message)

    def timeout(self, posted: PostedCall, limit: float) -> Timeout:
        """Return the error for a call that has waited for `limit` seconds."""
        call, late = posted.call, self._needs(posted)
        advice = self._advice(posted) if call.is_rpc else self._with_drift(posted, LONGER_TIMEOUT)
        cause = phrases.ranks(late) if late else "a transfer that is under way"
        if any(self._is_in_the_same_call(rank, posted) for rank in late):
            cause = f"a message from {cause}"  # it has made the call, but a fault holds that up
        is_a_cycle = call.is_rpc and not self._faults and call.rank in self._cycle(_awaits_a_reply)
        return (Deadlock if is_a_cycle else Timeout)(
            limit,
            late,
            message=f"{self._title(posted)} on rank {call.rank} at {call.line} has waited "
            f"{show_seconds(limit)} of simulated time for {cause}.{self._who_waits_where}\n"
            + (self._faults or advice),
        )

    def stuck(self) -> list[Stuck]:
        """Return the blocked ranks, grouped by what they do, and the returned ones they need."""
        return [*self._waiting, *self._gone]

    # The graph.

    def _needs(self, posted: PostedCall) -> tuple[int, ...]:
        if (key := posted.rendezvous or posted) not in self._missing:
            self._missing[key] = missing_ranks(posted, self._record)
        return self._missing[key]

    def _is_in_the_same_call(self, rank: int, posted: PostedCall) -> bool:
        waiter = self._blocked.get(rank)
        return bool(waiter and posted.rendezvous and waiter.posted.rendezvous is posted.rendezvous)

    @cached_property
    def _first_new_group(self) -> PostedCall | None:
        calls = (waiter.posted for waiter in self._blocked.values())
        return next((posted for posted in calls if posted.call.kind == "new_group"), None)

    def _cycle(self, counts: Callable[[Call], bool] = lambda _: True) -> list[int]:
        """Follow each rank to the first blocked rank that it needs, until one comes up again."""
        blocked = {rank for rank, waiter in self._blocked.items() if counts(waiter.posted.call)}
        cleared: set[int] = set()
        successor: dict[object, int | None] = {}
        for start in sorted(blocked):
            path: dict[int, int] = {}
            rank: int | None = start
            while rank is not None and rank not in cleared and rank not in path:
                path[rank] = len(path)
                posted = self._blocked[rank].posted
                if (key := posted.rendezvous or posted) not in successor:
                    needed = self._needs(posted)
                    successor[key] = next((each for each in needed if each in blocked), None)
                rank = successor[key]
            if rank is not None and rank in path:
                return list(path)[path[rank] :]
            cleared.update(path)
        return []

    # Who waits where.

    @cached_property
    def _who_waits_where(self) -> str:
        lines = [
            f"{phrases.ranks(row.ranks, 'waits', 'wait')} in {row.doing} at {row.line}"
            + self._which_call(row.ranks[0])
            for row in self._waiting
        ]
        gone = [f"{phrases.ranks(row.ranks)} {row.doing}" for row in self._gone]
        return phrases.bullets(lines) + phrases.bullets(gone, 4)

    @cached_property
    def _waiting(self) -> list[Stuck]:
        places = phrases.grouped(
            ((_named(waiter.posted.call), waiter.line, _collective_of(waiter.posted)), rank)
            for rank, waiter in self._blocked.items()
        )
        rows = []
        for (op, line, collective), ranks in places.items():
            calls = [self._blocked[rank].posted for rank in ranks]
            if collective:
                doing = op + self._on_group(calls[0].call)
                rows.append(Stuck(tuple(ranks), doing, line, self._needs(calls[0])))
            elif len(ranks) <= FEW:
                rows += [
                    Stuck((each.call.rank,), self._title(each), line, self._needs(each))
                    for each in calls
                ]
            else:
                one_per_peer = {(each.peer, each.call.group): each for each in calls}.values()
                needed = {rank for each in one_per_peer for rank in self._needs(each)}
                rows.append(Stuck(tuple(ranks), op, line, tuple(sorted(needed))))
        return rows

    @cached_property
    def _gone(self) -> list[Stuck]:
        """The ranks that have returned, although others need them."""
        endings: dict[int, str] = {}
        for row in self._waiting:
            posted = self._blocked[row.ranks[0]].posted
            for rank in self._returned.intersection(row.waiting_for).difference(endings):
                made = self._calls_before_leaving(rank, posted)
                endings[rank] = (
                    f"made {phrases.counted(made, 'call')} from that line and returned"
                    if made
                    else f"returned without {'that' if posted.rendezvous else 'a matching'} call"
                )
        groups = phrases.grouped((endings[rank], rank) for rank in sorted(endings))
        return [Stuck(tuple(ranks), ending, None, ()) for ending, ranks in groups.items()]

    @cached_property
    def _made(self) -> Counter[tuple[int, str, str]]:
        """Finished calls by rank, op and line. The size exchange of an object call is not one."""
        rows = (row for row in self._record.calls if row.name != SIZES)
        return Counter((row.rank, row.op, row.line) for row in rows)

    def _calls_before_leaving(self, rank: int, posted: PostedCall) -> int:
        """Return how often a rank made this collective if it left the loop early, and else 0."""
        call = posted.call
        made, wanted = (self._made[each, call.op, call.line] for each in (rank, call.rank))
        return made if made <= wanted and _collective_of(posted) else 0

    def _which_call(self, rank: int) -> str:
        waiter = self._blocked[rank]
        call = waiter.posted.call
        if waiter.line != call.line:
            return f" (started at {call.line})"
        made = self._made[rank, call.op, call.line]
        return f", the {phrases.ordinal(made + 1)} call from this line" if made else ""

    def _title(self, posted: PostedCall) -> str:
        call = posted.call
        if collective := _collective_of(posted):
            return f"{call.op} #{collective.number}"
        if call.request:
            return f"{call.op}({call.name!r})"
        if call.is_rpc:
            return call.title if call.is_listening else f"{call.title} to rank {call.peer}"
        direction = "to" if call.kind == "send" else "from"
        peer = "any rank" if posted.peer is None else f"rank {posted.peer}"
        tag = f" with tag {call.tag}" if call.tag else ""
        return f"{call.op} {direction} {peer}{tag}{self._on_group(call)}"

    def _on_group(self, call: Call) -> str:
        members = self._record.groups[call.group]
        return "" if call.group == WORLD else f" on the group {listed(members)}"

    # What to do about it.

    def _advice(self, posted: PostedCall) -> str:
        if posted.call.request:
            return "No rank sets that key before it blocks or ends. Is it spelt alike everywhere?"
        if posted.call.is_rpc:
            return self._advice_on_an_rpc(posted.call)
        if posted.call.like_mpi and (near_miss := self._near_miss(posted.call)):
            return near_miss
        if posted.call.is_message and self._mixes_objects(posted):
            return "Only a recv_object_list takes what send_object_list sends, and nothing else."
        if self._advice_on_a_cycle:
            return self._advice_on_a_cycle
        if not _collective_of(posted):
            return "Each send needs one receive, with the same group and tag."
        if any(self._calls_before_leaving(rank, posted) for rank in self._needs(posted)):
            return "Give every rank the same number of batches."
        return "Every rank of the group must make the call. Is it under an `if rank == ...`?"

    def _mixes_objects(self, posted: PostedCall) -> bool:
        """Return whether one end of a message has objects in mind, and the other a buffer."""
        call = posted.call
        others = (self._blocked[r].posted.call for r in self._needs(posted) if r in self._blocked)
        return any(
            {call.kind, other.kind} == {"send", "recv"}
            and (call.name == SIZES) != (other.name == SIZES)
            for other in others
        )

    def _advice_on_an_rpc(self, call: Call) -> str:
        if call.is_listening:
            return "No RPC is under way whose handler could complete the future."
        if cycle := self._cycle(_awaits_a_reply):
            return f"Their RPCs wait for each other in the cycle {_hops(cycle)}. {ON_SERVING}"
        return ON_SERVING if math.isinf(call.timeout) else f"{ON_SERVING} {LONGER_TIMEOUT}"

    def _near_miss(self, receive: Call) -> str:
        """A buffered message holds up no rank, so the list of who waits where does not show it."""
        for posted in self._unfinished if receive.kind in ("recv", "probe") else ():
            send = posted.call
            is_its_fit = send.group == receive.group and fits(send, receive)
            if send.buffered and send.peer == receive.rank and not is_its_fit:
                return (
                    f"The {send.op} of rank {send.rank} at {send.line} has left a message with tag "
                    f"{send.tag}{self._on_group(send)} for rank {receive.rank}. To take that one, "
                    f"the {receive.op} needs the same communicator, source and tag. "
                    + self._advice_on_a_cycle
                ).strip()
        return ""

    @cached_property
    def _advice_on_a_cycle(self) -> str:
        if not (cycle := self._cycle()):
            return ""
        kinds = {self._blocked[rank].posted.call.kind for rank in cycle}
        cure = _cure(kinds, self._blocked[cycle[0]].posted.call.like_mpi)
        return f"They wait for each other in the cycle {_hops(cycle)}. {cure}"

    @cached_property
    def _drifts(self) -> dict[int, Drift | None]:
        return drifts(self._record)

    def _with_drift(self, posted: PostedCall, advice: str) -> str:
        """Where the ranks clearly fell out of step earlier, other advice would mislead."""
        if not _collective_of(posted) or not (drift := self._drifts.get(posted.call.group)):
            return advice
        return drift.story if drift.is_telling else f"{advice}\n{drift.story}"


def _collective_of(posted: PostedCall) -> Rendezvous | None:
    return None if posted.call.is_message else posted.rendezvous


def _awaits_a_reply(call: Call) -> bool:
    return call.is_rpc and not call.is_listening


def _hops(cycle: Sequence[int]) -> str:
    hops = list(map(str, [*cycle, cycle[0]]))
    return " → ".join(hops if len(hops) <= 10 else [*hops[:4], "...", *hops[-3:]])


def _named(call: Call) -> str:
    """Return the op, with what tells it from others that the same line makes."""
    if call.op == "shrink_group":
        return f"shrink_group to {listed(call.members)}"
    if call.is_rpc:
        return call.title
    has_name = call.kind != "new_group" and call.name not in INNER_NAMES
    return f"{call.op}(name={call.name!r})" if has_name else call.op


def _cure(kinds: set[str], like_mpi: bool) -> str:
    """Return the advice for a cycle of calls of these kinds."""
    if like_mpi and kinds == {"send"}:
        return (
            "A large or synchronous send waits for its receive: let one rank receive first, or use "
            "Sendrecv or Isend."
        )
    if like_mpi and kinds <= {"recv", "probe"}:
        return "Nobody sends before receiving: let one rank send first, or use Sendrecv or Irecv."
    safely = "(on NCCL, in a batch_isend_irecv)"
    if kinds == {"send"}:
        return f"A send waits for its receive: let one rank receive first, or use isend {safely}."
    if kinds == {"recv"}:
        return f"Nobody sends before receiving: let one rank send first, or use irecv {safely}."
    if kinds == {"send", "recv"}:
        return "A send and its receive need the same group and tag, and must name each other."
    return "Make the calls in the same order on every rank."
