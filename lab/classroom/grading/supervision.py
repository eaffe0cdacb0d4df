"""Running a job in a process of its own, and stopping that when it passes a limit."""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import psutil

from lab.classroom.grading.jobs import GradingJob, NextStep, Result
from lab.classroom.grading.marks import AnswerMark
from lab.classroom.lesson import write_files
from simulators import units
from simulators.processes import servers

POLL_INTERVAL = 0.1  # real seconds
START_UP = 120  # real seconds for a process to load the lesson's checkers
MOST_STOPPED = 3  # statements of one hand-in, after which another one costs its exercise


class ProcessLimits(NamedTuple):
    """The real seconds for a statement or a check, and the bytes for all of a job's processes."""

    seconds: float
    memory: float


class ProcessStopped(Exception):
    """The process has ended, or had to be ended. Its text goes on from a subject such as "It"."""


def supervise(job: GradingJob, limits: ProcessLimits) -> dict[str, Any]:
    """Return the result of each task, however the job behaves.

    If a statement is stopped, a new process goes on without it. If a check is, its task gets an
    `AnswerMark` that says so, and a new process does the other tasks.
    """
    results: dict[str, Any] = {}
    while left := {task: extra for task, extra in job.tasks.items() if task not in results}:
        job, step = replace(job, tasks=left), NextStep(next(iter(left)))
        try:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                write_files(Path(folder), job.files)
                with closing(_messages(job, folder, limits)) as messages:
                    for message in messages:
                        if isinstance(message, Result):
                            results[message.task] = message.outcome
                        else:
                            step = message
        except ProcessStopped as why:
            reason = f"The {f'code at {step.place}' if step.place else 'check'} {why}."
            if step.statement is not None and len(job.stopped) < MOST_STOPPED:
                job = replace(job, stopped={**job.stopped, step.statement: reason})
            else:
                results.setdefault(step.task, AnswerMark.failed(reason))
    return results


def kill(processes: list[psutil.Process]) -> None:
    """End these processes, with all that they have started."""
    for process in processes:
        with suppress(psutil.Error):
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.Error):
                    each.kill()


def _messages(job: GradingJob, folder: str, limits: ProcessLimits) -> Any:
    """Start the job's process, and yield what it tells until it has finished."""
    context: Any = multiprocessing.get_context("fork" if servers.CAN_FORK else "spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_do, args=(job, folder, theirs))
    child.start()
    theirs.close()
    family = [psutil.Process(child.pid)]
    try:
        yield from _watch(ours, child, family, job, limits)
    finally:
        kill(family)
        child.join()
        ours.close()


def _watch(
    pipe: Any, child: Any, family: list[psutil.Process], job: GradingJob, limits: ProcessLimits
) -> Iterator[NextStep | Result]:
    deadline, next_look = monotonic() + START_UP, monotonic() + POLL_INTERVAL
    while True:
        if pipe.poll(POLL_INTERVAL):
            try:
                if (message := pipe.recv()) is None:
                    return
            except (EOFError, OSError):
                child.join(1)
                raise ProcessStopped(f"ended Python, with status {child.exitcode}") from None
            if isinstance(message, NextStep):
                deadline = monotonic() + limits.seconds + job.tasks[message.task]
            yield message
        elif monotonic() > deadline:
            raise ProcessStopped(
                f"was stopped at the time limit of {units.show_seconds(limits.seconds)}"
            )
        if monotonic() >= next_look:
            next_look = monotonic() + POLL_INTERVAL
            with suppress(psutil.Error):
                family[1:] = family[0].children(recursive=True)
            if _holds_more_than(family, limits.memory):
                raise ProcessStopped(
                    f"was stopped at the memory limit of {units.show_size(limits.memory)}"
                )


def _holds_more_than(family: list[psutil.Process], limit: float) -> bool:
    """Forked processes share most of their pages, but it is slow to find out which."""
    with suppress(psutil.Error):  # one has just ended, so the next look will tell
        return sum(each.memory_info().rss for each in family) > limit and (
            sum(each.memory_full_info().uss for each in family) > limit
        )
    return False


def _do(job: GradingJob, folder: str, pipe: Any) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nothing, stream)
    with suppress(OSError):  # if memory runs out between two looks, Linux is to kill this process
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.chdir(folder)
    sys.path.insert(0, folder)
    servers.keep(preloaded=["lab"])  # so that PyTorch is imported once for all the exercises
    job.run(pipe.send)
    pipe.send(None)
    pipe.recv()  # it waits to be killed, so that what it has started can still be found
