"""What a run also writes down while it is being searched for bugs. None of this is saved."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

Entry = TypeVar("Entry")


class FileUse(NamedTuple):
    """A rank is about to read or change a file of this name."""

    rank: int
    time: float
    name: str
    is_write: bool
    line: str


class ResultDigest(NamedTuple):
    """A checksum of what a call has delivered, so that two runs can be compared."""

    rank: int
    call: int
    checksum: int


class FaultPlace(NamedTuple):
    """A rank has set a fault off, as it was about to make a `Call` or a `FileUse`."""

    fault: str  # its repr
    event: Any


Observation = FileUse | ResultDigest | FaultPlace


@dataclass
class Probe:
    """All that the ranks have told the engine: their requests, and their observations.

    Each rank's entries are in its own order.
    """

    entries: list[Any] = field(default_factory=list)

    def of(self, kind: type[Entry]) -> list[Entry]:
        """Return the entries of one class."""
        return [entry for entry in self.entries if type(entry) is kind]
