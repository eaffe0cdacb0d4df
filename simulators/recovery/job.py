"""The result of `supervise`, and where its time went."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from simulators import phrases
from simulators.dist.storage import StorageAccess
from simulators.trace.faults import told_from_columns
from simulators.trace.run import Run, Table
from simulators.trace.summary import Text
from simulators.units import show_seconds

KINDS = ("useful", "writing", "reading", "lost", "restarting")


class JobPhase(NamedTuple):
    """A stretch of a job's time, of one of the `KINDS`. It begins where the one before ends."""

    attempt: int
    kind: str
    end: float


def phases_of(
    accesses: Iterable[StorageAccess], length: float, finished: bool
) -> list[tuple[str, float]]:
    """Divide an attempt into phases, and return the kind and the end of each.

    Work is useful as far as a checkpoint, or the attempt's success, has kept it.
    """
    done = [(each.end, each) for each in accesses if each.end is not None and each.start <= length]
    kept = max((end for end, each in done if each.made_a_checkpoint), default=0)
    cuts: list[tuple[str, float]] = []
    now = 0.0
    for end, access in sorted(done, key=lambda pair: pair[0]):
        # Whatever comes before the first read, an earlier attempt has done already.
        is_repeated = not cuts and access.kind == "reading"
        is_useful = (finished or end <= kept) and not is_repeated
        cuts.append(("useful" if is_useful else "lost", max(now, access.start)))
        cuts.append((access.kind, now := min(end, length)))
    return [*cuts, ("useful" if finished else "lost", length)]


@dataclass(eq=False, repr=False)
class Job:
    """The result of `supervise`: every attempt at a program, and where the time went.

    Times are simulated seconds since the first attempt began. Only the times in `attempts`, like
    `sim.now()`, count from the start of their own attempt.

    Each moment of the job is of one of five kinds:

    - "useful": work that a checkpoint or the job's success has kept.
    - "writing": from when the last rank begins to write a checkpoint until it exists. Of one that
      is written in the background, only the time for which it holds the ranks up.
    - "reading": from when the last rank begins to read one until all have it.
    - "lost": what came after a failed attempt's last checkpoint, a write that was cut short
      included, and starting up again before the read.
    - "restarting": the `restart_delay`.

    Attributes:
        attempts: A `Run` for each attempt. One that was restarted keeps its tables and its error,
            but no results or traceback.
        results: Those of the last attempt, by rank.
        time: From the first start to the last end.
        breakdown: The seconds of each kind. They add up to `time` exactly.
        phases: A table of `attempt`, `kind`, `start` and `end`, with no gaps.
        faults: As `run.faults`, but for the whole job.
        warnings: Those of all attempts, each once.
        error: What ended the job, or None if it succeeded.

    Example:
        >>> crash = faults.Crash(0, at="2 s")
        >>> job = recovery.supervise(lambda rank: sim.compute("3 s"), 1, faults=[crash])
        >>> job
        <Job: 1 rank, 5 s, 1 restart>
        >>> job.breakdown["useful"], job.breakdown["lost"]
        (3.0, 2.0)
    """

    attempts: list[Run]
    results: list[Any]
    time: float
    breakdown: dict[str, float]
    phases: Table
    faults: Table
    warnings: list[str]
    error: BaseException | None

    @property
    def restarts(self) -> int:
        """The number of restarts, which is one less than that of the attempts."""
        return len(self.attempts) - 1

    def summary(self) -> str:
        """Return text that says where the time went, and what the faults did."""
        shares = [
            [kind, show_seconds(seconds), f"{seconds / (self.time or 1):.1%}"]
            for kind, seconds in self.breakdown.items()
        ]
        lines = [f"{self._headline()}\n", phrases.table(shares)]
        if self.faults:
            sentences = [told_from_columns(row) for row in self.faults]
            lines.append(f"\nFaults:{phrases.bullets(sentences)}")
        if self.error is not None:
            lines.append(f"\nFailed with {type(self.error).__name__}: {self.error}")
        return Text("\n".join(lines))

    def __repr__(self) -> str:
        ending = "" if self.error is None else f", failed with {type(self.error).__name__}"
        return f"<Job: {self._headline()}{ending}>"

    def _headline(self) -> str:
        ranks = phrases.counted(self.attempts[0].world_size, "rank")
        return f"{ranks}, {show_seconds(self.time)}, {phrases.counted(self.restarts, 'restart')}"


def time_breakdown(phases: Sequence[JobPhase]) -> tuple[dict[str, float], Table]:
    """Return the seconds of each kind, and a row for each phase that took any."""
    breakdown, rows, start = dict.fromkeys(KINDS, 0.0), [], 0.0
    # Whole multiples of the total's last bit add up with no rounding, in any order.
    grain = math.ulp(phases[-1].end)
    for attempt, kind, end in phases:
        if (end := round(end / grain) * grain) > start:
            rows.append({"attempt": attempt, "kind": kind, "start": start, "end": end})
            breakdown[kind] += end - start
            start = end
    return breakdown, rows
