"""Several hosts in other processes, as the engine sees them: as one."""

import math
import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from simulators import phrases
from simulators.backends.driver import drive
from simulators.backends.launch_request import Launch
from simulators.backends.progress import Progress
from simulators.backends.remote.commands import (
    Answer,
    Commit,
    Delivery,
    Finish,
    Quit,
    Start,
    TakeTurn,
)
from simulators.backends.remote.packing import Program, pack, unpack
from simulators.backends.remote.transport import Lost, Transport
from simulators.calls import Call
from simulators.collectives.plan import Plan
from simulators.collectives.timing import CollectiveSchedule
from simulators.engine.core import Engine
from simulators.engine.message_triggers import FaultSite
from simulators.engine.protocol import Exit, Request, Wakeup
from simulators.errors import SimulatorError, TransportError
from simulators.faults.ranks import RankFault
from simulators.runtime.corruption import CorruptedResults
from simulators.runtime.report import HostReport, Overflows
from simulators.runtime.source_lines import notebook_cells
from simulators.trace.record import MESSAGE, Record, Sample
from simulators.trace.run import Run


def lead(transport: Transport, launch: Launch) -> Run:
    """Make a run on the hosts that `transport` reaches."""
    record = Record()
    return drive(Coordinator(transport, launch, record), launch, record)


class _Stopped(Exception):
    """The wall timeout has stopped a host. The argument is its `Exit`."""


class Coordinator:
    """The `Backend` whose ranks live in other processes, a block of them on each host.

    It passes the engine's wake-ups to the hosts, and their requests back. Deliveries are held back
    until the next `resume`, so that a whole turn takes one round trip. The values do not come
    through here: the hosts send them straight to each other.
    """

    def __init__(self, transport: Transport, launch: Launch, record: Record) -> None:
        self._transport, self._record = transport, record
        self._settings = settings = launch.settings
        self._program = Program(launch.program, launch.args)
        count = min(len(transport.hosts), settings.world_size)
        self._edges = [host * settings.world_size // count for host in range(count + 1)]
        self._turns: dict[int, TakeTurn] = defaultdict(
            TakeTurn
        )  # what each host has yet to be told
        self._plans: dict[Plan, tuple[int, set[int]]] = {MESSAGE: (0, set(range(count)))}
        self._deliveries: list[tuple[Sequence[Call], Sample | None]] = []
        self._outcomes: dict[int, CorruptedResults] = {}
        self._untriggered = [
            each
            for each in settings.injections
            if isinstance(each.fault, RankFault) and each.start == math.inf
        ]
        self._printed: dict[int, list[str]] = defaultdict(list)
        self.overflows = Overflows()

    @property
    def output(self) -> dict[int, str]:
        return {rank: "".join(parts) for rank, parts in self._printed.items()}

    def resume(self, wakeups: Sequence[Wakeup]) -> list[Request]:
        """Deliveries wait for this, so that a whole turn takes one round trip."""
        for wakeup in wakeups:
            self._turns[self._host_of(wakeup.rank)].wakeups.append(wakeup)
        answers = self._take_turns()
        if stopped := [answer for answer in answers if answer.stopped]:
            raise _Stopped(max(stopped, key=lambda answer: answer.in_a_rank).stopped)
        return [request for answer in answers for request in answer.requests]

    def deliver(
        self, calls: Sequence[Call], schedule: CollectiveSchedule, keep: bool
    ) -> Sample | None:
        call, sample = calls[0], None
        if call.storage == "meta" or not schedule.payload.numel:
            return None
        if keep:  # its numbers come with the answer
            copies = len(calls) if schedule.plan.kind.reduces else 1
            sample = Sample(
                np.zeros(copies * schedule.payload.numel, call.dtype), call.reduction or "SUM"
            )
        self._order(calls, schedule, sample, ())
        return sample

    def deliver_corrupted(
        self, calls: Sequence[Call], schedule: CollectiveSchedule, sites: Sequence[FaultSite]
    ) -> SimulatorError | None:
        number = self._order(calls, schedule, None, sites)
        self._take_turns()
        return self._outcomes.pop(number).record_and_check(calls, sites)

    def commit(self, rank: int) -> SimulatorError | None:
        return self._ask({self._host_of(rank): Commit(rank)})[0].refusal

    def execute(self, engine: Engine, progress: Progress) -> tuple[Exit | None, HostReport]:
        try:
            self._start()
            try:
                failure = engine.run(progress.report_if_due)
            except _Stopped as stopped:
                failure = stopped.args[0]
            return failure, self._finish(engine, failure)
        except Lost as lost:
            error = self._loss(lost)
            return Exit(self._edges[lost.who], engine.clock.now, error), HostReport(error=error)
        finally:
            engine.close()

    def _start(self) -> None:
        program = self._program.packed()
        hosts, cells = range(len(self._edges) - 1), notebook_cells()
        for host in hosts:
            self._transport.send(host, pack(Start(host, self._edges, self._settings, cells)))
            self._transport.send(host, program)
        self._collect(list(hosts))

    def _finish(self, engine: Engine, failure: Exit | None) -> HostReport:
        self._take_turns()
        order = Finish(
            engine.clock.now,
            engine.ranks.halted,
            engine.end_time(failure),
            failure and failure.rank,
        )
        report = HostReport()
        for answer in self._ask(dict.fromkeys(range(len(self._edges) - 1), order)):
            report |= answer.report
            for number, (struck, seen) in answer.injections.items():
                injection = self._settings.injections[number]
                injection.seen = max(injection.seen, seen)
                if struck is not None:
                    injection.took_effect(struck)
        return report

    def _host_of(self, rank: int) -> int:
        return bisect_right(self._edges, rank) - 1

    def _order(
        self,
        calls: Sequence[Call],
        schedule: CollectiveSchedule,
        sample: Sample | None,
        sites: Sequence[FaultSite],
    ) -> int:
        number, members = len(self._deliveries), [call.rank for call in calls]
        self._deliveries.append((calls, sample))
        plan, known = self._plans.setdefault(schedule.plan, (len(self._plans), set()))
        for host, own in phrases.grouped(
            (self._host_of(r), i) for i, r in enumerate(members)
        ).items():
            turn, indices = self._turns[host], {calls[i].rank: calls[i].index for i in own}
            if host not in known:
                turn.plans[plan] = schedule.plan
                known.add(host)
            facts = (plan, schedule.payload, schedule.built_in, sample is not None, sites)
            turn.deliveries.append(Delivery(number, members, indices, *facts))
        return number

    def _take_turns(self) -> list[Answer]:
        turns, self._turns = self._turns, defaultdict(TakeTurn)
        starts = {each.number: each.start for each in self._untriggered if each.start < math.inf}
        for turn in turns.values():
            turn.starts = starts
        answers = self._ask(turns)
        for number in sorted({number for answer in answers for number in answer.overflows}):
            self.overflows.add(self._deliveries[number][0])
        for answer in answers:
            self._outcomes |= answer.outcomes
            for number, inputs in answer.samples.items():
                if sample := self._deliveries[number][1]:
                    sample.inputs[:] = inputs
        self._deliveries = []
        return answers

    def _ask(self, orders: Mapping[int, Any]) -> list[Answer]:
        for host, order in orders.items():
            self._transport.send(host, pack(order))
        return self._collect(sorted(orders))

    def _collect(self, hosts: list[int]) -> list[Answer]:
        answers: dict[int, Answer] = {}
        while missing := [host for host in hosts if host not in answers]:
            host, frames = self._transport.receive(missing)
            answers[host] = answer = unpack(frames, self._program.code)
            if isinstance(answer.broken, Lost | SimulatorError):
                raise answer.broken
            if answer.broken:
                how = f"failed with {type(answer.broken).__name__}: {answer.broken}"
                raise Lost(host, how) from answer.broken
        for host in hosts:
            self._merge(answers[host])
        return [answers[host] for host in hosts]

    def _merge(self, answer: Answer) -> None:
        self._record.spans += answer.record.spans
        self._record.metrics += answer.record.metrics
        self._record.sources |= answer.record.sources
        self._record.notes |= answer.record.notes
        for rank, text in answer.printed.items():
            self._printed[rank].append(text)
        for stream, text in zip((sys.stdout, sys.stderr), answer.echoes, strict=True):
            if text:
                stream.write(text)

    def _loss(self, lost: Lost) -> TransportError:
        ranks = range(*self._edges[lost.who : lost.who + 2])
        cure = "fewer ranks" if self._settings.process_per_rank else "more hosts"
        error = TransportError(
            f"{self._transport.hosts[lost.who]}, which held {phrases.ranks(ranks)}, {lost.how}. "
            "This is a real failure, so the run is over and no rank is started again. If it ran "
            f"out of memory, use {cure} or device='meta'."
        )
        error.__cause__ = lost.__cause__
        return error


def dismiss(transport: Transport) -> None:
    """Let every host go. This is for a transport that cannot just hang up."""
    for host in range(len(transport.hosts)):
        with suppress(Lost):
            transport.send(host, pack(Quit()))
