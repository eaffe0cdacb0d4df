"""Processes that have imported the lab, and fork one more for each job.

A fork takes milliseconds, where a new Python takes seconds. The caller cannot do the forking: it
has threads, and a dask worker may have no children of `multiprocessing`'s.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

import psutil

import simulators as sim
from lab.classroom.grading.jobs import GradingJob
from lab.classroom.grading.supervision import ProcessLimits, kill, supervise
from lab.widgets.views import TimelineView
from simulators.backends.transports import tcp
from simulators.errors import TransportError

# Each job has one core, draws into no window, and leaves no files behind.
VARIABLES = {
    "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MPLBACKEND": "agg", "TQDM_DISABLE": "1",
}  # fmt: skip

_lock = threading.Lock()
_all: dict[str, list["Supervisor"]] = {}  # by the name of the batch that they work for
_closed: set[str] = set()


class Supervisor:
    """The caller's end of one such process."""

    def __init__(self) -> None:
        self.is_busy = False
        self._scratch = tempfile.TemporaryDirectory(prefix="grade-", ignore_cleanup_errors=True)
        script = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as pool; pool.serve()"
        # The present folder may be the teacher's, from which a hand-in must import nothing.
        path = [each for each in map(os.path.abspath, sys.path) if each != os.getcwd()]
        path.append(str(Path(sim.__file__).parents[1]))
        self._process = psutil.Popen(
            [sys.executable, "-c", script, *path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=tcp.environment({**VARIABLES, "TMPDIR": self._scratch.name}),
            start_new_session=True,  # which Ctrl-C does not reach
        )

    def run(self, job: GradingJob, limits: ProcessLimits) -> dict[str, Any]:
        """Return the result of each of the job's tasks."""
        try:
            _send(self._process.stdin, (job, limits))
            return cast(dict[str, Any], pickle.load(self._process.stdout))
        except (EOFError, OSError, ValueError):
            raise TransportError(
                "The process that supervises the hand-ins has died, perhaps for lack of memory. "
                "Run the command again to go on."
            ) from None

    def close(self) -> None:
        """End the process, and any job that it has."""
        kill([self._process])
        with suppress(OSError), self._process:  # which closes the pipes, and waits
            pass
        self._scratch.cleanup()


@contextmanager
def new_batch() -> Iterator[str]:
    """Give a block the name of a batch, whose supervisors end with it."""
    batch = uuid.uuid4().hex
    try:
        yield batch
    finally:
        close(batch)


def run(batch: str, job: GradingJob, limits: ProcessLimits) -> dict[str, Any]:
    """Do a job under an idle supervisor of this batch, or under a new one. Any thread may call."""
    with _lock:
        if batch in _closed:
            raise TransportError("Grading has been stopped.")
        known = _all.setdefault(batch, [])
        if not (idle := [each for each in known if not each.is_busy]):
            known += (idle := [Supervisor()])
        idle[0].is_busy = True
    results = idle[0].run(job, limits)
    idle[0].is_busy = False  # one that has died stays busy
    return results


def close(batch: str) -> None:
    """End the supervisors of a batch, and start no more."""
    with _lock:
        _closed.add(batch)
        supervisors = _all.pop(batch, [])
    for supervisor in supervisors:
        supervisor.close()


def serve() -> None:
    """Be a supervisor: take jobs from stdin and answer on stdout, until stdin is closed."""
    jobs, answers = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(2, 1)
    # Each job would otherwise load anew what a first run and a first figure do.
    TimelineView(sim.run(lambda rank: sim.dist.barrier(), 2)).figure()._repr_png_()
    with suppress(EOFError, BrokenPipeError):
        while True:
            _send(answers, supervise(*pickle.load(jobs)))


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()
