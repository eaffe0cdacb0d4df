"""The in-process backend: the engine and one host, which has every rank."""

from collections.abc import Sequence
from functools import partial

from simulators.backends.driver import drive
from simulators.backends.launch_request import Launch
from simulators.backends.progress import Progress
from simulators.calls import Call
from simulators.collectives.timing import CollectiveSchedule
from simulators.engine.core import Engine
from simulators.engine.message_triggers import FaultSite
from simulators.engine.protocol import Exit, Request, Wakeup
from simulators.errors import SimulatorError
from simulators.runtime import corruption, delivery
from simulators.runtime.interrupts import GRACE, Interrupter, OutOfTime
from simulators.runtime.local_ranks import LocalRanks
from simulators.runtime.report import HostReport, Overflows
from simulators.trace.record import Record, Sample
from simulators.trace.run import Run


def run(launch: Launch) -> Run:
    """Make a run in this process."""
    record = Record()
    return drive(SimulatedHost(launch, record), launch, record)


class SimulatedHost:
    """The `Backend` whose ranks all live in the engine's own process."""

    def __init__(self, launch: Launch, record: Record) -> None:
        self._settings = settings = launch.settings
        self._fold = fold = launch.fold
        ranks = fold.simulated if fold else range(launch.world_size)
        self._host = LocalRanks(launch.program, launch.args, settings, ranks, record)
        self.overflows = Overflows()
        self.output: dict[int, str] = {}

    def resume(self, wakeups: Sequence[Wakeup]) -> list[Request]:
        return self._host.resume(wakeups)

    def deliver(
        self, calls: Sequence[Call], schedule: CollectiveSchedule, keep: bool
    ) -> Sample | None:
        if calls[0].storage == "meta":
            return None
        members, sample = [self._host.buffers_of(call.rank, call.index) for call in calls], None
        if keep:
            inputs = delivery.sampled([member.source for member in members])
            sample = Sample(inputs, calls[0].reduction or "SUM")
        on_overflow = partial(self.overflows.add, calls)
        if self._fold and not calls[0].is_message:
            stand_ins = [self._fold.representatives[rank] for rank in schedule.members]
            delivery.deliver_folded(members, schedule, stand_ins, on_overflow)
        else:
            delivery.deliver(members, schedule, on_overflow)
        return sample

    def deliver_corrupted(
        self, calls: Sequence[Call], schedule: CollectiveSchedule, sites: Sequence[FaultSite]
    ) -> SimulatorError | None:
        members = [self._host.buffers_of(call.rank, call.index) for call in calls]
        inputs = [member.source for member in members]
        outcome = corruption.outputs(calls[0], schedule, inputs, sites, self._settings.checksums)
        for member, result in zip(members, outcome.results, strict=False):
            member.set_result(result)
        return outcome.record_and_check(calls, sites)

    def commit(self, rank: int) -> SimulatorError | None:
        return self._host.commit(rank)

    def execute(self, engine: Engine, progress: Progress) -> tuple[Exit | None, HostReport]:
        host = self._host
        with host.turn():
            failure = self._drive(engine, progress)
        self.output = host.printed()
        return failure, host.report(engine.end_time(failure), failure and failure.rank)

    def _drive(self, engine: Engine, progress: Progress) -> Exit | None:
        host = self._host
        # Progress would otherwise be drawn on the last rank's sys.stdout.
        between_turns = partial(progress.report_if_due, host.isolation.put_back)
        with Interrupter(self._settings.wall_timeout, keeps_ctrl_c=True) as interrupter:
            try:
                try:
                    interrupter.only_in_ranks = False
                    return engine.run(between_turns)
                finally:
                    interrupter.only_in_ranks = True
            except OutOfTime as stop:
                return host.interrupted(stop)
            except MemoryError as error:
                return host.out_of_memory(error)
            except KeyboardInterrupt as stop:
                interrupter.ring_after(GRACE)
                return host.interrupted(stop)
            finally:
                host.unwind(engine.clock.now, engine.ranks.halted)
                engine.close()
