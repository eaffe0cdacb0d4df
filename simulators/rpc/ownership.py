"""Knowing when no rank refers to an owned value any more, so that its memory can be freed.

A plain count would not do. One rank may pass a reference on and then drop its own, and the owner
may hear of the drop first. So this is Goldberg's generational reference counting (1989). A copy of
a reference is one generation later than its source. When a reference is dropped, it reports its
generation and how many copies were made of it. Whatever the order of those reports, the counts of
all generations are zero only when the last reference is gone.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from simulators.futures import Future

RRefId = tuple[int, int]  # the rank that made the first reference, and that rank's own number


class Release(NamedTuple):
    """The report of a reference that has been dropped."""

    id: RRefId
    generation: int
    copies: int


@dataclass
class OwnedValue:
    """The future of a value, and the references to it in each generation."""

    future: Future = field(default_factory=Future)
    references: Counter[int] = field(default_factory=lambda: Counter({0: 1}))


class Ownership:
    """The values that one rank owns, and the reports that it owes to other owners.

    A report costs no message of its own, but goes with the next one to its owner.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._owned: defaultdict[RRefId, OwnedValue] = defaultdict(OwnedValue)
        self._reports: defaultdict[int, list[Release]] = defaultdict(list)  # by owner

    def future_of(self, id: RRefId) -> Future:
        """Return the future of an owned value. The request to make it may have yet to arrive."""
        return self._owned[id].future

    def release(self, owner: int, release: Release) -> None:
        """Note that a reference is gone."""
        if owner != self._rank:
            self._reports[owner].append(release)
            return
        references = self._owned[release.id].references
        references[release.generation] -= 1
        references[release.generation + 1] += release.copies
        if not any(references.values()):
            del self._owned[release.id]

    def take_reports(self, owner: int) -> list[Release]:
        """Return the reports that a message to this rank is to take along."""
        return self._reports.pop(owner, [])
