"""The running rank, and the calls that need nothing but it."""

import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from numbers import Real
from types import FrameType
from typing import Any, NamedTuple, Protocol, SupportsFloat

from simulators import units
from simulators.buffers import Buffer
from simulators.calls import Call, DistState
from simulators.errors import InProcessError, SimulatorWarning
from simulators.warnings.log import Judge

RECOMPUTATION = "recomputation"  # forward inside backward, which the trace counts as backward


class Probing(NamedTuple):
    """The value of `probing`, with the folder for `runtime/journal.py` if files are to be kept."""

    journal: str | None = None


class AsyncCall(Protocol):
    """A call that a rank has started, and has yet to wait for."""

    call: Call

    @property
    def source(self) -> int | None:
        """The rank that sent the message of a receive, once that has finished."""

    @property
    def outputs(self) -> list[Any]:
        """The tensors or arrays that it fills."""

    def wait(self, limit: float | None) -> bool:
        """Block until the call has finished, or for `limit` seconds. Return whether it has."""

    def poll(self) -> bool:
        """Return whether the call has finished by the rank's present time."""


class Tasks(Protocol):
    """What runs on a rank while its program waits. `runtime/tasks.py` implements it."""

    def start(self, function: Callable[[], None], if_forgotten: str | None) -> None:
        """Run `function` as a task, which may block, from when the program next waits.

        With `if_forgotten`, the program must not return before the task has ended.
        """

    def waker(self) -> Callable[[object], None]:
        """Return a callback that lets the running task, or the program, go on after `suspend`."""

    def suspend(self) -> None:
        """Let the other tasks run until this one is woken."""

    def catch_up(self) -> None:
        """Let the tasks run whose calls have finished by now."""


class RunningRank(Protocol):
    """All that the library needs of the rank on which it runs. `runtime/rank.py` implements it."""

    rank: int
    world_size: int
    backend: str
    now: float  # its own simulated time
    shapes_only: bool  # whether the run's device is "meta"
    phase: str | None  # see `in_phase`
    allows_tf32: bool  # see `sim.set_float32_matmul_precision`
    dist: DistState
    halted: bool
    """Whether a fault has stopped it. Its `finally` blocks still run, but must leave no trace."""

    @property
    def memory(self) -> Any:
        """The `tensors.memory.Ledger` of its simulated GPU."""

    @property
    def launches(self) -> Any:
        """The `op_costs.launches.LaunchQueue` of its Python thread."""

    @property
    def tasks(self) -> Tasks:
        """The scheduler of its background tasks."""

    def line(self, frame: FrameType | None = None) -> str:
        """Return the user's line that is running, searching outwards from `frame`."""

    # Time.

    def charge(self, seconds: float, name: str = "compute") -> None:
        """Spend simulated time, as a span of its own."""

    def work(self, work: Any, nbytes: float, itemsize: int, device: Any) -> None:
        """Spend the time that a tensor op takes on `device`. `work` is an `op_costs.work.Work`."""

    def wait_for_gpu(self) -> None:
        """Keep Python from launching more ops until those so far have ended."""

    # Communication.

    def call(self, call: Call, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Any:
        """Make a blocking call. Return the source of a message, or the number of a new group."""

    def start(self, call: Call, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> AsyncCall:
        """Make an async call."""

    def synchronize(self) -> None:
        """Wait for all of its async calls, and for its GPU."""

    def shares(self, array: Any) -> bool:
        """Return whether an array comes from outside the program, and all ranks read it."""

    # The trace and the warnings.

    def record(self, name: str, value: float, step: int | None) -> None:
        """Add a row to `run.metrics`."""

    def span(self, name: str) -> AbstractContextManager[None]:
        """Add a row to `run.spans` for the time inside a `with` block."""

    def warn(self, category: type[SimulatorWarning], text: str, line: str | None = None) -> None:
        """Leave a warning for the end of the run. See the function `warn`."""

    def note(self, kind: type[SimulatorWarning], judge: Judge, note: Any, line: str, /) -> None:
        """Leave a note from which a warning may follow. See the function `warn_if`."""

    def note_file_access(self, path: str, is_write: bool) -> None:
        """Log that it is about to read or change a file, so that races can be found."""


running: ContextVar[RunningRank | None] = ContextVar("running", default=None)
"""The rank whose code is running. Each rank's greenlet has a context of its own."""

progress: ContextVar[Callable[[float, int, int, int, bool], None] | None] = ContextVar(
    "progress", default=None
)
"""If set, a run calls `progress(simulated_seconds, calls_finished, ranks_returned, world_size,
done)` a few times a second, never on a rank, and once more with `done` true, however it ends."""

batch_progress: ContextVar[Callable[[str, int, int], None] | None] = ContextVar(
    "batch_progress", default=None
)
"""If set, work that consists of many runs calls `batch_progress(task, done, total)` before each of
them, and once more with a total of 0, however it ends."""

probing: ContextVar[Probing | None] = ContextVar("probing", default=None)
"""If set, a run also writes down a `trace.probe.Probe`, from which two runs can be compared."""


@contextmanager
def in_batch() -> Iterator[Callable[[str, int, int], None]]:
    """Give a block of many runs the function to tell its progress to. The runs tell of none."""
    report, token = batch_progress.get() or (lambda *_: None), progress.set(None)
    try:
        yield report
    finally:
        progress.reset(token)
        report("", 0, 0)


def current(caller: str) -> RunningRank:
    """Return the running rank. Outside a run, raise an error that names the function `caller`."""
    if (rank := running.get()) is None:
        raise InProcessError(
            f"{caller}() works only on a rank, and this code is not on one. Put it in a function, "
            "def program(rank): ..., and start that with sim.run(program, 4): pass the function "
            "itself, not program(0)."
        )
    return rank


@contextmanager
def in_phase(phase: str | None) -> Iterator[None]:
    """Count what the running rank computes in here as "forward", "backward" or "optimizer"."""
    if (rank := running.get()) is None:
        yield
        return
    outer = rank.phase
    is_again = phase == "forward" and outer in ("backward", RECOMPUTATION)
    rank.phase = RECOMPUTATION if is_again else phase
    try:
        yield
    finally:
        rank.phase = outer


def warn(category: type[SimulatorWarning], text: str, line: str | None = None) -> None:
    """Say that the program goes on, but is probably wrong. `text` gives the cause and the cure.

    A run gives the warning when it ends, once for each `line` of the program, whichever ranks came
    there and however often. The default `line` is the one that is running.
    """
    if (rank := running.get()) is not None:
        rank.warn(category, text, line)
        return
    frame, level, ours = sys._getframe(), 1, os.path.dirname(__file__) + os.sep
    while frame.f_code.co_filename.startswith(ours) and frame.f_back:
        frame, level = frame.f_back, level + 1
    warnings.warn(text, category, stacklevel=level)


def warn_if(
    category: type[SimulatorWarning], judge: Judge, note: Any, line: str | None = None
) -> None:
    """Leave a note for a warning that depends on other ranks, or on what the program does later.

    When the run ends, `judge` reads all ranks' notes from this `line`, as they are by then. Nothing
    is sent, so simulated time does not change. Both `judge` and `note` must be able to be pickled.
    Outside a run there is no end to wait for, and the note is dropped.
    """
    if (rank := running.get()) is not None:
        rank.note(category, judge, note, line or rank.line())


def current_line() -> str | None:
    """Return the line that is running, for a later warning. Outside a run it is None."""
    rank = running.get()
    return rank.line() if rank else None


def now() -> float:
    """Return this rank's simulated time, in seconds since the run began.

    Example:
        >>> def program(rank):
        ...     sim.compute("2 ms")
        ...     return sim.now()
        >>> sim.run(program, 1).results
        [0.002]
    """
    return current("sim.now").now


def compute(duration: units.Duration) -> None:
    """Keep this rank busy for `duration` of simulated time.

    A duration is a number of seconds, a `timedelta`, or text such as "2 ms". Tensor ops take
    simulated time by themselves, but NumPy work and `time.sleep` take none.

    Example:
        >>> sim.run(lambda rank: sim.compute(f"{rank + 1} ms"), 4).time
        0.004
    """
    seconds = units.seconds(duration)
    if math.isinf(seconds):
        raise ValueError("sim.compute needs a finite duration.")
    current("sim.compute").charge(seconds)


def record(*, step: int | None = None, **metrics: SupportsFloat) -> None:
    """Add numbers to `run.metrics`, each under its keyword.

    Without `step`, each name counts its own steps from 0. A tensor on "meta" has no value, and is
    kept as NaN.

    Example:
        >>> sim.run(lambda rank: sim.record(loss=0.25), 1).metrics
        [{'rank': 0, 'name': 'loss', 'step': 0, 'time': 0.0, 'value': 0.25}]
    """
    rank = current("sim.record")
    step = None if step is None else units.whole(step, "step")
    for name, value in metrics.items():
        number: Any = math.nan if getattr(value, "is_meta", False) else value
        if hasattr(number, "item") and math.prod(number.shape) == 1:
            number = number.item()
        if not isinstance(number, Real):
            raise TypeError(
                f"sim.record keeps single real numbers, but {name} is {type(value).__name__} "
                f"{str(value)[:60]!r}. Record a summary such as its mean, or return it."
            )
        rank.record(name, units.real(number, name), step)


@contextmanager
def span(name: str) -> Iterator[None]:
    """Give a name to the time inside a `with` block, for `run.spans` and the timeline.

    Example:
        >>> def program(rank):
        ...     with sim.span("load data"):
        ...         sim.compute("3 ms")
        >>> [(row["name"], row["end"]) for row in sim.run(program, 1).spans if row["depth"] == 0]
        [('load data', 0.003)]
    """
    with current("sim.span").span(str(name)):
        yield
