"""The job that is searched, and one run of it with some faults."""

import math
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from simulators import context
from simulators.bugs import ctrl_c
from simulators.errors import SimulatorWarning
from simulators.faults import Fault
from simulators.recovery.job import Job
from simulators.runtime import journal
from simulators.trace.probe import Probe
from simulators.trace.run import Run, Table


@dataclass
class Trial:
    """One run with some faults. A supervised job has an attempt for each of its restarts too.

    Attributes:
        attempts: Each `Run`, after the time of the job at which it began.
        fired: The rows of `run.faults` that have a start, which counts from that of the job.
    """

    faults: Sequence[Fault]
    attempts: list[tuple[float, Run]]
    fired: Table
    has_changed_files: bool = False

    @property
    def run(self) -> Run:
        """The last attempt, which has the job's results, error and warnings."""
        return self.attempts[-1][1]


def probe_of(run: Run) -> Probe:
    """Return what a run of a trial has written down for the search."""
    assert run.record.probe
    return run.record.probe


@dataclass(frozen=True)
class Subject:
    """A job, as the call `start(program, world_size, **options)` that runs it.

    `start` is `sim.run`, or another function that takes its `faults`, `check` and `echo`.
    """

    start: Callable[..., Run | Job]
    program: Callable[..., Any]
    world_size: int
    options: Mapping[str, Any]

    @contextmanager
    def trial(self, faults: Sequence[Fault], wall_limit: float = math.inf) -> Iterator[Trial]:
        """Run the job quietly. Its files are there inside the block, and are put back after it."""
        options = {"wall_timeout": None, **self.options, "check": False, "echo": False}
        options["wall_timeout"] = options["wall_timeout"] or wall_limit
        with (
            ctrl_c.postponed(),
            warnings.catch_warnings(action="ignore", category=SimulatorWarning),
        ):
            folder = tempfile.mkdtemp(prefix="find-bugs-")  # it stays until all has been put back
            token, trial = context.probing.set(context.Probing(folder)), None
            try:
                with ctrl_c.postponed(False):
                    ended = self.start(self.program, self.world_size, faults=faults, **options)
                yield (trial := _trial_of(faults, ended))
            finally:
                context.probing.reset(token)
                has_changed_files = journal.roll_back(folder)
                if trial:
                    trial.has_changed_files = has_changed_files


def _trial_of(faults: Sequence[Fault], ended: Run | Job) -> Trial:
    fired = [row for row in ended.faults if row["start"] is not None]
    if isinstance(ended, Run):
        return Trial(faults, [(0.0, ended)], fired)
    restarts = {row["attempt"]: row["end"] for row in ended.phases if row["kind"] == "restarting"}
    attempts, start = [], 0.0
    for number, run in enumerate(ended.attempts):
        attempts.append((start := restarts.get(number, start), run))
        start += run.time
    last = ended.attempts[-1]
    last.error, last.warnings = ended.error, ended.warnings
    return Trial(faults, attempts, fired)
