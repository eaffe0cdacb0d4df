"""A rank's side of a run's faults. Its clock leads the engine's, so it works out their effects."""

import math
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from simulators.calls import Call
from simulators.faults.base import Fault, OnCall, OnFile
from simulators.faults.injection import Injection, is_of
from simulators.faults.ranks import RankFault
from simulators.trace.probe import FileUse


class RankFaults:
    """The faults that are on one rank, and those that its calls set off."""

    def __init__(self, rank: int, injections: Sequence[Injection[Fault]]) -> None:
        self._rank = rank
        self._own = [
            each for each in injections if is_of(each, RankFault) and each.fault.rank == rank
        ]
        self._triggered_here = [each for each in injections if each.caller == rank]
        self.wait_for_a_file = any(type(e.fault.trigger) is OnFile for e in self._triggered_here)
        self._slowdowns = {each: math.inf for each in self._own if each.fault.freezes}
        self._breaking = [each for each in self._own if each.fault.breaks]
        self._memory_left: dict[Injection[RankFault], float] = {}

    @classmethod
    def by_rank(cls, injections: Sequence[Injection[Fault]]) -> dict[int, "RankFaults"]:
        """Sort a run's faults by rank. A rank that none of them concerns is left out."""
        concerning: dict[int, list[Injection[Fault]]] = {}
        for each in injections:
            victim = each.fault.rank if isinstance(each.fault, RankFault) else None
            for rank in {victim, each.caller}:
                if rank is not None:
                    concerning.setdefault(rank, []).append(each)
        return {rank: cls(rank, own) for rank, own in concerning.items()}

    @property
    def wait_for_others(self) -> bool:
        """Whether something elsewhere may yet set one off. Then the rank must not run ahead."""
        return any(
            each.start == math.inf
            and each.caller != self._rank
            and not isinstance(each.fault.trigger, float)
            for each in self._own
        )

    @property
    def halts_at(self) -> float:
        """When the rank crashes, or freezes for good."""
        stopping = (each for each in self._own if each.fault.kills or each.fault.freezes)
        return min((each.start for each in stopping if each.end == math.inf), default=math.inf)

    def triggered_by(self, event: Call | FileUse) -> Iterator[Injection[Fault]]:
        """Count a call or a file that the rank is about to use, and yield what that sets off."""
        for injection in self._triggered_here:
            trigger = injection.fault.trigger
            assert isinstance(trigger, OnCall | OnFile)
            if _counts(trigger, event):
                injection.seen += 1
                if injection.seen == trigger.nth + 1:
                    if injection in self._own:  # other ranks hear of it from the engine
                        injection.start = event.time
                    yield injection

    def has_thawed(self, start: float, end: float) -> bool:
        """Return whether a freeze has ended after `start` and by `end`."""
        return any(each.fault.freezes and start < each.end <= end for each in self._own)

    def draw_slowdowns(self) -> None:
        """Ask each fault how much it slows the stretch of compute that is beginning."""
        self._slowdowns = {each: each.fault.stretch(each.random) for each in self._own}

    def end_of_work(self, start: float, seconds: float) -> float:
        """Return when work that would take `seconds` ends.

        The rank's speed is constant between the moments at which faults begin and end, so the work
        is done piece by piece, from one such moment to the next.
        """
        now = start
        while now < self.halts_at:
            slowing = [each for each, by in self._slowdowns.items() if by > 1 and each.end > now]
            active = [each for each in slowing if each.start <= now]
            slowdown = math.prod(self._slowdowns[each] for each in active)
            changes = [each.end if each in active else each.start for each in slowing]
            next_change = min(changes, default=math.inf)
            for injection in active if seconds else ():
                if not injection.fault.freezes:  # the engine records those
                    injection.took_effect(now)
            if slowdown < math.inf and now + seconds * slowdown < next_change:
                return min(now + seconds * slowdown, self.halts_at)
            seconds, now = max(seconds - (next_change - now) / slowdown, 0), next_change
        return self.halts_at

    def kernel_failure(self, start: float, end: float) -> Injection[RankFault] | None:
        """Return the first fault that breaks a kernel which runs from `start` to `end`."""
        broken = [
            each
            for each in self._breaking
            if each.start <= end and each.end > start
            if not (each.fault.once and each.struck is not None)
        ]
        return min(broken, key=lambda each: each.start, default=None)

    def capacity(self, now: float, used: int, wanted: int) -> float:
        """Return the memory that faults leave to a rank which has `used` and wants more."""
        least = math.inf
        for injection in self._own:
            if injection.start <= now < injection.end:
                left = self._memory_left.setdefault(injection, injection.fault.capacity(used))
                if used + wanted > left:
                    injection.took_effect(now)
                least = min(least, left)
        return least


def _counts(trigger: OnCall | OnFile, event: Call | FileUse) -> bool:
    if isinstance(event, FileUse):
        return isinstance(trigger, OnFile) and fnmatchcase(event.name, trigger.name)
    return isinstance(trigger, OnCall) and trigger.op in (None, event.family)
