"""Choosing what to try next.

Tries wait in queues, one for each line, reason and class of fault. The queues take turns, so that a
line in a long loop does not crowd out one that is passed once. Those for places where order is
known to matter get more turns. This is stride scheduling (Waldspurger and Weihl, 1995).
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, zip_longest
from random import Random
from typing import NamedTuple

from simulators.bugs.aiming import DURATIONS, delays_at, faults_at, rounded_down, rounded_up
from simulators.bugs.examiner import TryOutcome
from simulators.bugs.sites import Reason, Site
from simulators.faults import Delay, Fault, Freeze, MessageFault

AT_RANDOM = "random places"
AIMED_FIRST, RANDOM_EVERY = 60, 4  # after so many tries, every fourth is a random one
MOST_FAULTS = 3  # in a random try
STALL, MOST_STALLS = 500.0, 16  # the longest round delay within the default timeout, and its tries


class Try(NamedTuple):
    """The faults for one run, with the kind of place that the last of them is aimed at."""

    faults: tuple[Fault, ...]
    aim: str


@dataclass
class TryQueue:
    """Tries that are alike. The queue whose `turn` is lowest goes next, and adds its `stride`."""

    stride: float
    turn: float
    tries: list[Try] = field(default_factory=list)


class Agenda:
    """The tries that are left. `length` is the simulated time of the undisturbed run."""

    def __init__(
        self, sites: Sequence[Site], chosen: Sequence[type[Fault] | Fault], length: float, seed: int
    ) -> None:
        self._sites, self._random = sites, Random(seed)
        self._classes = [each for each in chosen if isinstance(each, type)]
        self._long = rounded_up(max(2 * length, 1e-3))
        self._queues: dict[Hashable, TryQueue] = {}
        self._now = 0.0  # the latest turn
        self._tried: set[str] = set()
        for fault in chosen:
            if isinstance(fault, Fault):
                self._queue("given", 0).tries.append(Try((fault,), "the faults given"))
        for site in sites:
            self._aim((), site, site.reason.is_telling)
        self._aim_stalls()

    def take(self, count: int) -> list[Try]:
        """Return the next tries, or fewer if no new ones can be found."""
        tries: list[Try] = []
        for _ in range(100 * count if self._sites or self._queues else 0):
            number = len(self._tried)
            is_random = number >= AIMED_FIRST and number % RANDOM_EVERY == 0
            each = (None if is_random else self._next_aimed()) or self._draw()
            if each and repr(each.faults) not in self._tried:
                self._tried.add(repr(each.faults))
                tries.append(each)
            if len(tries) == count:
                break
        return tries

    def learn(self, tried: Try, outcome: TryOutcome) -> None:
        """Add the tries that follow from one that has been made."""
        *earlier, last = tried.faults
        if outcome.outlasted and tried.aim != Reason.TIMEOUT and isinstance(last, Freeze | Delay):
            name, within = "by" if isinstance(last, Delay) else "duration", outcome.outlasted / 2
            shorter = replace(last, **{name: rounded_down(within)})  # type: ignore[arg-type]
            self._queue("within the timeout", 0.5).tries.append(Try((*earlier, shorter), tried.aim))
        for is_new, site in outcome.leads:
            self._aim(tried.faults, site, is_new)

    def _aim(self, earlier: tuple[Fault, ...], site: Site, is_promising: bool) -> None:
        harms = [fault for kind in self._classes for fault in faults_at(kind, site, self._long)]
        for variant, fault in [*enumerate(delays_at(site, self._long)), *((0, x) for x in harms)]:
            is_chosen = fault in harms
            is_its_usual_place = site.reason is Reason.CALL or isinstance(fault, MessageFault)
            stride = 1 if is_promising else 2 if is_chosen and is_its_usual_place else 5
            stride *= 3 if variant or (earlier and not is_chosen) else 1
            key = (*map(type, earlier), type(fault), site.reason, site.line, bool(variant))
            tries = self._queue(key, stride).tries
            # Many first faults lead to one line, and the latest of them should have its chance too.
            place = self._random.randint(0, len(tries)) if earlier else len(tries)
            tries.insert(place, Try((*earlier, fault), site.reason))

    def _aim_stalls(self) -> None:
        """Hold a rank up for minutes, as it may ask its own clock whether it is time to save."""
        if any(site.reason in (Reason.POLL, Reason.TIMEOUT) for site in self._sites):
            return  # a loop that waits in small steps would take too long to sit that out
        by_line: dict[str, list[Site]] = defaultdict(list)
        for site in self._sites:
            if site.reason is Reason.COMPUTE:
                by_line[site.line].append(site)
        in_turns = filter(None, chain.from_iterable(zip_longest(*by_line.values())))
        for site in islice(in_turns, MOST_STALLS):
            stall = Try((Freeze(site.rank, site.at, STALL),), site.reason)
            self._queue("stalls", 5).tries.append(stall)

    def _queue(self, key: Hashable, stride: float) -> TryQueue:
        queue = self._queues.setdefault(key, TryQueue(stride, self._now + stride))
        if not queue.tries:  # it has saved up no turns while it was empty
            queue.turn = max(queue.turn, self._now)
        return queue

    def _next_aimed(self) -> Try | None:
        waiting = (queue for queue in self._queues.values() if queue.tries)
        if (queue := min(waiting, key=lambda queue: queue.turn, default=None)) is None:
            return None
        self._now, queue.turn = queue.turn, queue.turn + queue.stride
        return queue.tries.pop(0)

    def _draw(self) -> Try | None:
        """Return up to three faults at any sites, with delays of any order of magnitude."""
        random, faults = self._random, list[Fault]()
        top = DURATIONS.index(self._long) + 3
        for site in random.choices(
            self._sites, k=random.randint(1, MOST_FAULTS) * bool(self._sites)
        ):
            duration = random.choice(DURATIONS[max(top - 13, 0) : top])
            options: Iterable[Fault] = delays_at(site._replace(limit=0, windows=()), duration)
            if self._classes and random.random() < 0.5:
                options = faults_at(random.choice(self._classes), site, duration)
            faults += random.sample(found := list(options), min(len(found), 1))
        return Try(tuple(faults), AT_RANDOM) if faults else None
