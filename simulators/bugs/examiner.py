"""Running and judging one try. This is the part of the search that dask's workers do."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from random import Random
from time import monotonic
from typing import NamedTuple

from simulators.bugs.aiming import only_delays
from simulators.bugs.parting import OTHER_NUMBERS, Parting, first_parting, forget_what_varies
from simulators.bugs.sites import Reason, Site, SiteFinder
from simulators.bugs.subject import Subject, Trial
from simulators.bugs.symptoms import SPINS, Expectation, Judge, Symptom, of_warning
from simulators.faults import Fault, OnFile
from simulators.warnings import FileRace

MOST_SITES, MOST_LEADS = 1000, 32  # of one line and reason, for a first fault and for a second
WALL_FACTOR, LEAST_WALL = 20, 1.0  # a try may take so many times as long in real time, or a second


@dataclass
class Failure:
    """A trial that has gone wrong, with how, and with a warning of the race that may be why."""

    trial: Trial
    symptom: Symptom
    parting: Parting | None
    file_race: Symptom | None = None

    @property
    def causes(self) -> frozenset[Hashable]:
        """Marks of its cause. Two failures that have one in common are taken for one bug.

        A race may end in many ways, but the runs part where the race is. After a crash they part
        wherever that was, and so what counts is how the run ends.
        """
        kind, line = self.symptom.key
        if harms := [fault for fault in self.trial.faults if not only_delays(fault)]:
            # A fault's own error comes wherever it strikes. To fail only at a second is new.
            is_unhandled = any(kind == each.__name__ for fault in harms for each in fault.causes)
            classes = {type(fault).__name__ for fault in harms}
            return frozenset((each, kind, len(harms) if is_unhandled else line) for each in classes)
        marks = [self.parting and self.parting.line, line, self.file_race and self.file_race.line]
        return frozenset(filter(None, marks)) or frozenset([kind])


class TryOutcome(NamedTuple):
    """What the search needs to know of a try. It is small, and can be pickled.

    Attributes:
        mark: For a failure, something that those alike have in common.
        outlasted: The limit of a timeout that its delays have outlasted.
        leads: For a try that went well, the sites for a further fault, by whether they are new.
    """

    mark: Hashable = None
    has_spun: bool = False
    outlasted: float | None = None
    leads: Sequence[tuple[bool, Site]] = ()


@dataclass
class Examiner:
    """A job with its undisturbed run, against which it holds the others."""

    subject: Subject
    expect: Expectation | None
    compares_prints: bool
    failure: Failure | None = field(default=None, init=False)  # that of the undisturbed run

    def begin(self) -> None:
        """Make the undisturbed run, and make it again to see whether it repeats."""
        with self.subject.trial([]) as self.undisturbed:
            run = self.undisturbed.run
            self.judge = Judge(run, self.expect, self.compares_prints)
            if symptom := self.judge.symptom(self.undisturbed):
                self.failure = Failure(self.undisturbed, symptom, None)
        self.judge.get_used_to(run)
        if self.is_hopeless:
            return
        began = monotonic()
        with self.subject.trial([]) as again:
            self.wall_limit = max(LEAST_WALL, WALL_FACTOR * (monotonic() - began))
        self.judge.compares_results = not self.judge.unlike(again)
        self.repeats = type(again.run.error) is type(run.error) and again.run.time == run.time
        forget_what_varies(run, again.run)
        sites = list(SiteFinder(run).sites())
        self._lines = {site.line for site in sites}
        # A temporary file has another name in each run.
        self._files = _files_of(sites) & _files_of(SiteFinder(again.run).sites())
        self.sites = self._sample(sites, MOST_SITES)

    @property
    def is_hopeless(self) -> bool:
        """Whether the undisturbed run fails so that faults could tell nothing more."""
        return bool(self.failure and (self.expect or self.undisturbed.run.error))

    def fail(self, faults: Sequence[Fault], patience: float = 1) -> Failure | None:
        """Make a try, and return how it has gone wrong, if it has."""
        return self._try(faults, patience)[1]

    def examine(self, faults: Sequence[Fault]) -> TryOutcome:
        """Make a try, and sum it up."""
        trial, failure = self._try(faults, 1)
        if failure:
            mark = failure.causes, failure.symptom.key, len(faults)
            return TryOutcome(mark, has_spun=failure.symptom.kind == SPINS)
        if (limit := self.judge.excuse(trial)) is not None:
            return TryOutcome(outlasted=limit)
        return TryOutcome(leads=self._leads(trial) if len(trial.fired) == len(faults) == 1 else ())

    def _try(self, faults: Sequence[Fault], patience: float) -> tuple[Trial, Failure | None]:
        with self.subject.trial(faults, patience * self.wall_limit) as trial:
            is_judged = trial.fired and self.judge.excuse(trial) is None
            symptom = self.judge.symptom(trial) if is_judged else None
        if symptom is None:
            return trial, None
        parting = first_parting(self.undisturbed.run, trial.attempts[0][1])
        return trial, Failure(trial, symptom, parting, self._file_race(trial, parting))

    def _file_race(self, trial: Trial, parting: Parting | None) -> Symptom | None:
        """Return either run's `FileRace`, unless a harm or an order of calls explains as much."""
        is_in_the_calls = parting and not parting.how.startswith(OTHER_NUMBERS)
        if is_in_the_calls or not all(map(only_delays, trial.faults)):
            return None
        warnings = map(of_warning, [*self.undisturbed.run.warnings, *trial.run.warnings])
        return next((each for each in warnings if each.kind == FileRace.__name__), None)

    def _leads(self, trial: Trial) -> list[tuple[bool, Site]]:
        """Return the sites after the fault. Those on new lines are in the code that handles it."""
        start, run = trial.attempts[-1]
        if only_delays(trial.faults[0]) and not first_parting(self.undisturbed.run, run):
            return []
        sites = [s for s in SiteFinder(run).sites() if start + s.time >= trial.fired[0]["start"]]
        if len(trial.attempts) > 1:  # a trigger would go off in the first attempt
            sites = [
                site._replace(at=start + site.time, time=start + site.time, dst=None)
                for site in sites
            ]
        return [(site.line not in self._lines, site) for site in self._sample(sites, MOST_LEADS)]

    def _sample(self, sites: Iterable[Site], most: int) -> list[Site]:
        """Keep some of each line's sites, in an order in which the ranks take turns."""
        alike: dict[tuple[Reason, str], dict[int, list[Site]]] = defaultdict(dict)
        for site in sites:
            if not isinstance(site.at, OnFile) or site.at.name in self._files:
                alike[site.reason, site.line].setdefault(site.rank, []).append(site)
        random, kept = Random(self.subject.options["seed"]), list[Site]()
        for by_rank in alike.values():
            ranks = _ends_first(sorted(by_rank), random)[:most]
            shuffled = [random.sample(by_rank[rank], len(by_rank[rank])) for rank in ranks]
            in_turns = filter(None, chain.from_iterable(zip_longest(*shuffled)))
            kept += islice(in_turns, most)
        return kept


def _files_of(sites: Iterable[Site]) -> set[str]:
    return {site.at.name for site in sites if isinstance(site.at, OnFile)}


def _ends_first(ranks: list[int], random: Random) -> list[int]:
    """The first and the last rank are those that programs treat differently."""
    return list(dict.fromkeys([ranks[0], ranks[-1], *random.sample(ranks, len(ranks))]))
