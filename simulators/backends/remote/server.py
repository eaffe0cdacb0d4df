"""A host in a process of its own, which takes its commands from the coordinator."""

import io
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from simulators.backends.remote.commands import (
    Answer,
    Commit,
    Delivery,
    Finish,
    Quit,
    Start,
    TakeTurn,
)
from simulators.backends.remote.data_plane import DataPlane, is_best_centralized
from simulators.backends.remote.packing import Program, pack, unpack
from simulators.backends.remote.transport import COORDINATOR, Frames, Lost, Transport
from simulators.collectives.payload import Payload
from simulators.collectives.plan import Plan
from simulators.engine.protocol import Exit
from simulators.errors import InProcessError
from simulators.runtime import corruption, delivery
from simulators.runtime.interrupts import GRACE, Interrupter, OutOfTime
from simulators.runtime.local_ranks import LocalRanks
from simulators.runtime.report import HostReport
from simulators.tensors.encoding import Arrays
from simulators.trace.encoding import decode_error, encode_error
from simulators.trace.record import MESSAGE, Record


class _DeliveredPlan(NamedTuple):
    """The `PlanPayload` of a delivery, put together from its parts."""

    plan: Plan
    payload: Payload
    built_in: bool


class HostServer:
    """Answers the coordinator's commands for one run, on any thread."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._interrupter: Interrupter | None = None
        self._interrupted = False

    def interrupt(self) -> None:
        """From another thread, stop a rank that is running, since the coordinator has gone."""
        self._interrupted = True
        if self._interrupter:
            self._interrupter.ring_after(GRACE)

    def serve(self) -> None:
        """Answer one command after another, until the run is over or the coordinator is gone."""
        with suppress(Lost, OutOfTime), Interrupter() as self._interrupter:
            session = None
            try:
                while not isinstance(command := unpack(self._next()), Quit):
                    try:
                        if isinstance(command, Start):
                            session, answer = (
                                _Session(self._transport, command, self._next()),
                                Answer(),
                            )
                            self._interrupter.ring_after(command.settings.wall_timeout)
                        else:
                            assert session
                            answer = session.execute(command)
                        frames = pack(answer, session.program.places if answer.report else None)
                    except Exception as error:
                        frames = pack(Answer(broken=_portable(error)))
                    self._transport.send(COORDINATOR, frames)
            finally:
                if session:
                    session.abandon()

    def _next(self) -> Frames:
        frames = self._transport.receive([COORDINATOR])[1]
        if self._interrupted:
            raise Lost(COORDINATOR, "has hung up")
        return frames


class _Session:
    """A host's block of ranks, from the command `Start` until `Finish`."""

    def __init__(self, transport: Transport, start: Start, program_frames: Frames) -> None:
        self._transport, self._start, self._settings = transport, start, start.settings
        self._deadline = monotonic() + start.settings.wall_timeout
        self._record, self._echoes = Record(), (io.StringIO(), io.StringIO())
        self._plans = {0: MESSAGE}
        self._is_over = False
        self.program = program = Program.unpacked(program_frames)
        block = range(start.edges[start.host], start.edges[start.host + 1])
        self._whole_run = ExitStack()
        if start.settings.backend == "tcp":  # a rank's threads may import between its turns
            self._whole_run.enter_context(program.installed())
        with program.installed():
            self._host = LocalRanks(
                program.function,
                program.args,
                start.settings,
                block,
                self._record,
                start.cells,
                self._echoes,
            )

    def execute(self, command: TakeTurn | Commit | Finish) -> Answer:
        """Carry out a command, and return what has happened since the last."""
        answer = Answer()
        if isinstance(command, TakeTurn):
            self._take(command, answer)
        elif isinstance(command, Commit):
            answer.refusal = self._host.commit(command.rank)
        else:
            self._finish(command, answer)
        for name in ("spans", "metrics", "sources", "notes"):
            news = getattr(self._record, name)
            setattr(answer.record, name, news.copy())
            news.clear()
        answer.printed, answer.echoes = self._host.printed(), list(map(_drained, self._echoes))
        return answer

    def abandon(self) -> None:
        """Unwind the ranks of a run that was never finished."""
        if not self._is_over:
            self._unwind(0.0, {})

    def _take(self, turn: TakeTurn, answer: Answer) -> None:
        self._plans |= turn.plans
        for each in turn.deliveries:  # outside the turn: another job may need the process meanwhile
            self._deliver(each, answer)
        for number, time in turn.starts.items():
            self._settings.injections[number].start = time
        if not turn.wakeups:
            return
        with self._turn():
            try:
                requests = self._host.resume(turn.wakeups)
            except OutOfTime as stop:
                answer.stopped, answer.in_a_rank = self._host.interrupted(stop), True
                return
        if monotonic() > self._deadline:
            answer.stopped = self._host.interrupted(OutOfTime())
        # The engine needs to know only that a rank has failed. The report has the error.
        answer.requests = [
            each._replace(error=Exception()) if type(each) is Exit and each.error else each
            for each in requests
        ]

    def _deliver(self, command: Delivery, answer: Answer) -> None:
        collective = _DeliveredPlan(self._plans[command.plan], command.payload, command.built_in)
        buffers = {
            member: self._host.buffers_of(rank, command.calls[rank])
            for member, rank in enumerate(command.members)
            if rank in command.calls
        }
        on_overflow = partial(answer.overflows.add, command.number)

        def keep(inputs: Sequence[Any]) -> None:
            if command.keep:
                answer.samples[command.number] = delivery.sampled(inputs)

        def work(inputs: Sequence[Any]) -> Sequence[Any]:
            keep(inputs)
            if not command.sites:
                return delivery.outputs(
                    collective, inputs, data_plane.call.reduction or "SUM", on_overflow
                )
            checksums = self._settings.checksums
            outcome = corruption.outputs(
                data_plane.call, collective, inputs, command.sites, checksums
            )
            answer.outcomes[command.number] = outcome._replace(results=())
            return outcome.results

        if len(buffers) == len(command.members) and not command.sites:
            keep([own.source for own in buffers.values()])
            return delivery.deliver(list(buffers.values()), collective, on_overflow)
        hosts_of = [bisect_right(self._start.edges, rank) - 1 for rank in command.members]
        data_plane = DataPlane(self._transport, self._start.host, hosts_of, buffers)
        if command.sites or (collective.plan is not MESSAGE and is_best_centralized(collective)):
            return data_plane.centralized(work)
        if collective.plan is not MESSAGE:
            return data_plane.distributed(collective, on_overflow)
        return None if (sent := data_plane.message()) is None else keep([sent])

    def _finish(self, command: Finish, answer: Answer) -> None:
        self._unwind(command.now, command.halted)
        answer.report = report = self._host.report(command.until, command.culprit)
        if report.error is not None:
            report.error = _portable(report.error, self.program)
        _check_results(report, self.program)
        answer.injections = {
            each.number: (each.struck, each.seen)
            for each in self._settings.injections
            if each.struck is not None or each.seen
        }

    def _unwind(self, now: float, halted: Any) -> None:
        self._is_over = True
        with self._whole_run, self._turn():
            self._host.unwind(now, halted)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        is_installed = self._settings.backend == "tcp"
        with nullcontext() if is_installed else self.program.installed(), self._host.turn():
            yield


def _drained(stream: io.StringIO) -> str:
    text = stream.getvalue()
    stream.seek(0)
    stream.truncate()
    return text


def _portable(error: BaseException, program: Program | None = None) -> BaseException:
    """The error or, if it holds what cannot be pickled, a stand-in with its name and text."""
    try:
        unpack(pack(error, program.places if program else None), program.code if program else ())
    except Exception:
        arrays = Arrays()
        stand_in: BaseException = decode_error(encode_error(error, arrays), arrays)
        return stand_in.with_traceback(error.__traceback__)
    return error


def _check_results(report: HostReport, program: Program) -> None:
    for rank, result in report.results.items():
        try:
            if result is not None:
                pack(result, program.places)
        except Exception as error:
            report.results[rank] = None
            report.damage = report.damage or InProcessError(
                f"Rank {rank} returned a {type(result).__name__} that cannot be sent to another "
                f"process ({error}). Return plain data, arrays or tensors."
            )
