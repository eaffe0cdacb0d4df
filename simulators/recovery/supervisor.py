"""Run a program and, each time that a fault ends it, run it again."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from simulators import launch, phrases, units
from simulators.dist import storage
from simulators.errors import DistributedError, NotSupported, SimulatorWarning
from simulators.faults import Fault
from simulators.recovery import checkpoints
from simulators.recovery.fault_schedule import FaultSchedule
from simulators.recovery.job import Job, JobPhase, phases_of, time_breakdown
from simulators.trace.faults import told
from simulators.trace.record import FaultRow
from simulators.trace.run import Run
from simulators.warnings import UnfinishedFault
from simulators.warnings.log import WarningText, emit


@dataclass(eq=False)
class OutOfRestarts(DistributedError):
    """A supervised job failed once more after it had used up `max_restarts`.

    Attributes:
        restarts: How often the job was restarted.
        job: The `Job`, with all its attempts.
    """

    restarts: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.job: Job | None = None


def supervise(
    program: Callable[..., Any],
    world_size: int,
    *,
    faults: Sequence[Fault] = (),
    restart_delay: units.Duration = 0,
    max_restarts: int = 100,
    storage_bandwidth: units.Quantity | None = None,
    check: bool = True,
    **options: Any,
) -> Job:
    """Run a program as `sim.run` does, and start it again each time that a fault ends it.

    The program starts from the top, and picks up its work with `load_checkpoint` or
    `parallel.load_sharded`. An attempt lasts until a rank notices the failure, so a freeze costs
    the whole `timeout`.

    The job is restarted after an error that one of the attempt's faults can cause, such as
    `ChannelClosed` after a crash, and after the loss of a rank that the others never noticed. It is
    not restarted if survivors caught the error and returned. Your own exceptions are raised, and so
    is any error that no fault explains, such as a `Timeout` from a slowdown. A flipped bit without
    `checksums=True` is never noticed, and goes into the next checkpoint.

    A restart repairs what has broken. Of the other faults:

    - One whose time is still to come keeps its time in the job.
    - One that waits for a call or a message counts them from 0 again, unless it has fired.
    - `RandomCrashes` go on at their rate. None falls in `restart_delay`.
    - One that only slows things down, such as `Straggler`, `Jitter` or `SlowLink`, goes on for what
      is left of its `duration`.

    Args:
        faults: Their times count from the start of the job, through all its restarts.
        restart_delay: The simulated time from the end of one attempt to the start of the next.
        max_restarts: One more failure than this ends the job with `OutOfRestarts`.
        storage_bandwidth: For a topology with no storage, the speed of each rank's
            `save_checkpoint` and `load_checkpoint`. The default is 1 GB/s. Ranks do not compete
            for it.
        check: Whether to raise the error that ends the job. Otherwise it is left in `job.error`.
        options: Those of `sim.run`. Every attempt has the same `seed`, and its own `wall_timeout`.

    Raises:
        NotSupported: If `backend` is not "simulated".

    Example:
        >>> def program(rank):
        ...     for step in range(recovery.load_checkpoint() or 0, 5):
        ...         sim.compute("1 s")
        ...         recovery.save_checkpoint(step + 1)
        >>> recovery.supervise(program, 4, faults=[faults.Crash(2, at="3.5 s")], restart_delay=10)
        <Job: 4 ranks, 16 s, 1 restart>
    """
    delay, bandwidth = _checked(restart_delay, max_restarts, storage_bandwidth)
    if storage_bandwidth is not None and getattr(options.get("topology"), "storage", None):
        raise ValueError("The topology has storage of its own, so leave storage_bandwidth= out.")
    if options.get("backend", "simulated") != "simulated":
        raise NotSupported(
            "A supervised job keeps its checkpoints in this process, so its ranks must be here. "
            "Leave backend= out. For checkpoints in files, see simulators.parallel."
        )
    schedule, store = FaultSchedule(faults), checkpoints.CheckpointStore(bandwidth)
    attempts: list[Run] = []
    phases: list[JobPhase] = []
    start = 0.0
    while True:
        log = storage.AccessLog()
        run = _attempt(program, world_size, store, log, faults=schedule.coming, **options)
        schedule.record(run, start)
        cause = schedule.culprit(run)
        cuts = phases_of(log.accesses.values(), run.time, not cause and run.error is None)
        phases += [JobPhase(len(attempts), kind, start + end) for kind, end in cuts]
        attempts.append(run)
        if not cause or len(attempts) > max_restarts:
            break
        _release_memory(run)
        schedule.restart(run, delay)
        start += run.time + delay
        phases.append(JobPhase(len(attempts), "restarting", start))
        options["topology"] = run.topology  # or each attempt would keep a default one of its own

    job = _job(attempts, phases, schedule.rows())
    if cause:
        job.error = _out_of_restarts(job, cause, start)
    elif job.error is not None and job.restarts:
        job.error.add_note(
            f"That was after {phrases.counted(job.restarts, 'restart')}, in the attempt that began "
            f"at {units.show_seconds(start)}. No fault explains it, so the job was not restarted."
        )
    emit(job.warnings, stacklevel=2)
    if check and job.error is not None:
        raise job.error
    return job


def _attempt(
    program: Callable[..., Any],
    size: int,
    store: checkpoints.CheckpointStore,
    log: storage.AccessLog,
    **rest: Any,
) -> Run:
    store.draft = {}  # what the last attempt left unfinished
    token, logs_token = checkpoints.current.set(store), storage.access_log.set(log)
    try:
        with warnings.catch_warnings():  # the job gives each of the run's warnings, once
            warnings.filterwarnings("ignore", category=SimulatorWarning, module=__name__)
            run = launch.run(program, size, check=False, **rest)
    finally:
        checkpoints.current.reset(token)
        storage.access_log.reset(logs_token)
    run.warnings = [warning for warning in run.warnings if "never fired" not in warning]
    return run


def _release_memory(run: Run) -> None:
    """Drop a run's results and tracebacks, which would keep a model alive for each restart."""
    run.results = [None] * run.world_size
    chain = [run.error]
    for error in chain:
        if error is not None:
            error.__traceback__ = None
            chain += [link for link in (error.__cause__, error.__context__) if link not in chain]


def _job(attempts: list[Run], phases: list[JobPhase], faults: list[FaultRow]) -> Job:
    last, (breakdown, rows) = attempts[-1], time_breakdown(phases)
    # That a rank was left frozen is news only if no restart followed.
    said = [
        text for run in attempts for text in run.warnings if run is last or "frozen" not in text
    ]
    idle = [told(row) for row in faults if row.start is None]
    if idle and last.error is None:
        text = idle[0] if len(idle) == 1 else f"Faults never fired:{phrases.bullets(idle)}"
        said.append(WarningText(text, UnfinishedFault))
    return Job(
        attempts=attempts,
        results=last.results,
        time=phases[-1].end,
        breakdown=breakdown,
        phases=rows,
        faults=[row.columns() for row in faults],
        warnings=list(dict.fromkeys(said)),
        error=last.error,
    )


def _out_of_restarts(job: Job, cause: FaultRow, start: float) -> OutOfRestarts:
    advice = (
        "Raise max_restarts, or save checkpoints more often."
        if job.breakdown["useful"]
        else "No attempt kept any work: call save_checkpoint more often than faults come."
    )
    error = OutOfRestarts(
        job.restarts,
        message=f"The job has used up max_restarts={job.restarts}, and failed again: at "
        f"{units.show_seconds(start + (cause.start or 0))}, {cause.effect}. {advice} "
        "error.job has the attempts.",
    )
    error.job, error.run, error.__cause__ = job, job.attempts[-1], job.attempts[-1].error
    return error


def _checked(delay: Any, max_restarts: Any, bandwidth: Any) -> tuple[float, float]:
    if math.isinf(seconds := units.seconds(delay, "restart_delay")):
        raise ValueError("restart_delay must be finite. For no restart, pass max_restarts=0.")
    if units.whole(max_restarts, "max_restarts") < 0:
        raise ValueError(f"max_restarts must be 0 or more, not {max_restarts}.")
    bandwidth = "1 GB/s" if bandwidth is None else bandwidth
    if not (rate := units.bandwidth(bandwidth, "storage_bandwidth")):
        raise ValueError("storage_bandwidth must be positive, such as '1 GB/s' or 'unlimited'.")
    return seconds, rate
