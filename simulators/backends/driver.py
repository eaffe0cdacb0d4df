"""One run from start to end, on any backend, and the `Run` that comes of it."""

from typing import Protocol

from simulators import phrases, units
from simulators.backends.launch_request import Launch
from simulators.backends.progress import Progress
from simulators.engine.core import Engine
from simulators.engine.protocol import Exit, Host
from simulators.errors import Deadlock, SimulatorError
from simulators.hazards.files import warn_of_races
from simulators.hazards.nccl import warn_of_messages
from simulators.runtime.report import HostReport, Overflows
from simulators.trace.faults import rows_of, told
from simulators.trace.overlaps import flattened
from simulators.trace.probe import Probe
from simulators.trace.record import Record, Stuck
from simulators.trace.run import Run
from simulators.warnings import ChangedCopy, UnfinishedFault
from simulators.warnings.log import WarningText


class Backend(Host, Protocol):
    """A host for the engine that can also start and end its ranks."""

    overflows: Overflows

    @property
    def output(self) -> dict[int, str]:
        """What each rank has printed."""

    def execute(self, engine: Engine, progress: Progress) -> tuple[Exit | None, HostReport]:
        """Run the engine to its end and unwind the ranks. Return the failure, if any."""


def drive(backend: Backend, launch: Launch, record: Record) -> Run:
    """Make a run on a backend, and put together the `Run`."""
    settings, topology, ranks = launch.settings, launch.topology, range(launch.world_size)
    fold = launch.fold
    if fold:
        record.representatives, record.notes[str(fold)] = fold.representatives, None
    record.probe = Probe() if settings.probing else None
    engine = Engine(backend, topology, len(ranks), record, settings.injections, fold)
    progress = Progress(engine, record, len(fold.simulated if fold else ranks))
    try:
        failure, report = backend.execute(engine, progress)
    finally:
        progress.report(done=True)
    time, output = engine.end_time(failure), backend.output
    if failure is None and report.damage is not None:
        failure, report.error = Exit(0, time, report.damage), report.damage
    if settings.process_per_rank:
        record.spans = flattened(record.spans)
    record.close(time)
    record.faults = rows_of(settings.injections, time, topology)
    record.memory = curves = report.memory
    record.refusals, record.op_costs = report.refusals, settings.op_costs
    warn_of_races(report.files, record, engine.crashed, report.warnings)
    warn_of_messages(report.nccl_messages, record, report.warnings)
    simulated = record.representatives or ranks
    return Run(
        world_size=len(ranks),
        topology=topology,
        seed=settings.seed,
        time=time,
        results=[
            report.results.get(rank) if rank in engine.ranks.returned else None
            for rank in simulated
        ],
        output=[output.get(rank, "") for rank in ranks],
        peak_memory=[curves[rank].peak if rank in curves else 0 for rank in simulated],
        crashed=sorted(engine.crashed),
        warnings=[
            *backend.overflows.values(),
            *report.warnings.texts(),
            *map(_changed_a_copy, sorted(report.changed)),
            *([] if failure else _loose_ends(record, engine)),
        ],
        error=_root_cause(failure.rank, time, report, record) if failure else None,
        record=record,
    )


def _root_cause(rank: int, time: float, report: HostReport, record: Record) -> BaseException:
    """Return the error that ended the run, with notes on where it came and whom it left waiting."""
    error = report.error
    assert error is not None
    error.add_note(f"Raised on rank {rank} at {units.show_seconds(time)} of simulated time.")
    if isinstance(error, SimulatorError):  # which tells itself whom it left waiting
        vars(error).update(raised_on=rank, raised_at=time)
    else:
        for row in [row for row in record.stuck if rank in row.waiting_for][:3]:
            error.add_note(
                f"That left {phrases.ranks(row.ranks)} waiting in {row.doing} at {row.line}."
            )
    if record.representatives and isinstance(error, Deadlock):
        error.add_note("The run is folded, so check that the ranks of a class make the same calls.")
    if fired := [told(row) for row in record.faults if row.start is not None]:
        error.add_note(f"Injected faults:{phrases.bullets(fired, 4)}")
    if not any(rank in row.ranks for row in record.stuck):
        record.stuck.insert(0, Stuck((rank,), f"raised {type(error).__name__}", report.line, ()))
    return error


def _loose_ends(record: Record, engine: Engine) -> list[str]:
    """Return warnings of what the faults of a run that succeeded have left undone."""
    idle = [told(row) for row in record.faults if row.start is None]
    idle = idle if len(idle) <= 8 else [f"Faults never fired:{phrases.bullets(idle)}"]
    if frozen := engine.ranks.halted.keys() - engine.crashed.keys():
        idle.append(f"The run ended while {phrases.ranks(frozen, 'was', 'were')} still frozen.")
    return [WarningText(text, UnfinishedFault) for text in idle]


def _changed_a_copy(name: str) -> str:
    return WarningText(
        f"Ranks changed {name}, which was made outside the program. Like a process, each has "
        "its own copy, so the original is as it was. Make it inside the program, and return it "
        "or use sim.record.",
        ChangedCopy,
    )
