"""Running a block of ranks in this process, each as a greenlet."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from time import monotonic
from types import FrameType
from typing import Any, TextIO

from threadpoolctl import ThreadpoolController

from simulators import units
from simulators.code_origin import is_users_file
from simulators.engine.protocol import Exit, Request, Wakeup
from simulators.errors import SimulatorError, SimulatorWarning, Timeout
from simulators.runtime import error_hints, journal
from simulators.runtime.call_buffers import CallBuffers
from simulators.runtime.file_log import FileLog
from simulators.runtime.gpu_memory import CycleCollector
from simulators.runtime.host_state import HostState
from simulators.runtime.interrupts import unwind
from simulators.runtime.isolation.absent import NoIsolation
from simulators.runtime.isolation.state import Isolation
from simulators.runtime.rank import Rank
from simulators.runtime.rank_faults import RankFaults
from simulators.runtime.real_memory import MemoryGuard
from simulators.runtime.report import HostReport
from simulators.runtime.settings import RunSettings
from simulators.runtime.source_lines import Cells, SourceLines, traceback_to, without_our_frames
from simulators.tensors import gpu
from simulators.trace.record import Record

# Ranks take over sys.stdout and the global generators, so the hosts in a process take turns.
_ONE_AT_A_TIME = threading.Lock()

ON_LOCKS = (
    " A rank's RPC handlers take turns on one thread, so none may wait for a threading.Lock or "
    "Event of another's. Wait for a Future instead."
)


class LocalRanks:
    """The ranks of `block`, which live in this process and take turns in it.

    The in-process backend has one of these with all ranks, and the others have one in each process.
    It switches to each rank that the engine wakes, with that rank's variables put in place by the
    `Isolation`, and collects what the ranks ask for.
    """

    def __init__(
        self,
        program: Callable[..., Any],
        args: Sequence[Any],
        settings: RunSettings,
        block: Sequence[int],
        record: Record,
        cells: Cells | None = None,
        echo_to: Sequence[TextIO] | None = None,
    ) -> None:
        """`cells` and `echo_to` stand in for the notebook and the screen of another process."""
        self._program = program
        self._lines = SourceLines(record.sources, cells, settings.process_per_rank)
        echo_to = (echo_to or (sys.stdout, sys.stderr)) if settings.echo else None
        isolation: Isolation | NoIsolation = NoIsolation(program, args)
        if not settings.process_per_rank:
            with _ONE_AT_A_TIME:
                isolation = Isolation(
                    program, args, block, settings.world_size, settings.gpus_per_node,
                    settings.seed, echo_to, reporter=self, owns_process=settings.backend == "tcp",
                )  # fmt: skip
        self.isolation = isolation
        self._collector = collector = CycleCollector(settings.world_size, settings.process_per_rank)
        self._guard = MemoryGuard(len(block))
        self._on_gpus = settings.device.kind == "cuda"
        self._state = state = HostState(
            settings,
            record,
            self._lines,
            FileLog(self._lines),
            collector,
            isolation.copies.is_shared,
            echo_to,
        )
        faults = RankFaults.by_rank(settings.injections)
        self.ranks = {rank: Rank(rank, state, isolation.run, faults.get(rank)) for rank in block}
        self._latest = self.ranks[block[0]]  # the one that is running, or ran last

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Take the process over. BLAS gets one thread, since two would give other bits.

        The garbage collector also waits for more new objects with more ranks. Otherwise it would
        walk through all their objects several times a step, and time would grow faster than ranks.
        """
        with _ONE_AT_A_TIME:
            young, *older = gc.get_threshold()
            gc.set_threshold(young and max(young, 64 * len(self.ranks)), *older)
            self.isolation.open()
            try:
                with (
                    _thread_pools(len(sys.modules)).limit(limits=1),
                    gpu.keeping_current() if self._on_gpus else nullcontext(),
                    gpu.translating(),
                ):
                    yield
            finally:
                self._guard.release()
                self.isolation.close()
                gc.set_threshold(young, *older)

    def resume(self, wakeups: Sequence[Wakeup]) -> list[Request]:
        """Run each of these ranks until it parks or ends, and return what they asked for."""
        isolation, files, guard = self.isolation, self._state.files, self._guard
        self._state.outbox = []
        for number, time, reply, moved in wakeups:
            rank = self._latest = self.ranks[number]
            rank.now, rank.moved = time, moved
            self._collector.tick()
            if monotonic() >= guard.due and (error := guard.look()):
                rank.error, rank.line_at_fault = error, self._lines.to_blame(rank.greenlet.gr_frame)
                self._state.outbox.append(Exit(number, time, error))
                continue
            guard.turns += 1
            if self._on_gpus:
                gpu.use(number)
            files.resumed = number, time, rank.dist.calls_made, rank.dist.has_initialized
            isolation.enter(number)
            try:
                rank.greenlet.switch(reply)
            finally:
                files.end_turn()
                isolation.leave(number, for_good=rank.greenlet.dead)
            if rank.error is not None:  # now, while the other ranks still hold their memory
                rank.error = guard.explain(rank.error) or rank.error
        return self._state.outbox

    def out_of_memory(self, error: MemoryError) -> Exit:
        """Blame the rank that ran last for an allocation that failed as values were delivered."""
        rank = self._latest
        rank.error = self._guard.explain(error) or error
        rank.line_at_fault = self._lines.to_blame(rank.greenlet.gr_frame)
        return Exit(rank.rank, rank.now, rank.error)

    def buffers_of(self, rank: int, call: int) -> CallBuffers:
        """Return the buffers of a rank's call for its delivery. A buffered send's are let go."""
        own = self.ranks[rank]
        return own.open_calls.get(call) or own.buffered.pop(call)

    def commit(self, rank: int) -> SimulatorError | None:
        """Commit what a rank's group has written in the background, or return why that failed."""
        write = self.ranks[rank].dist.background
        assert write
        probing = self._state.settings.probing
        try:
            with journal.keeping(probing and probing.journal):
                write.commit()
        except SimulatorError as error:
            return error
        return None

    def line_of(self, frame: FrameType) -> str:
        """Return the user's line in a stack."""
        return self._lines.to_blame(frame)

    def warn(
        self, rank: int, category: type[SimulatorWarning], text: str, line: str | None
    ) -> None:
        """Leave a warning, by default for the line where the rank is parked or was defined."""
        if line is None:
            frame = self.ranks[rank].greenlet.gr_frame
            code = getattr(self._program, "__code__", None)
            if frame is None and code and is_users_file(code.co_filename):
                line = self._lines.name(code.co_filename, code.co_firstlineno)
            else:
                line = self._lines.to_blame(frame)
        self._state.warnings.add(category, line, rank, text)

    def interrupted(self, stop: BaseException) -> Exit:
        """Blame the rank that was running when Ctrl-C or the wall timeout came."""
        rank, limit = self._latest, self._state.settings.wall_timeout
        frame = rank.program.gr_frame
        rank.line_at_fault = line = self._lines.to_blame(frame or stop.__traceback__)
        if isinstance(stop, KeyboardInterrupt):
            stop.add_note(f"Rank {rank.rank} was at {line}.")
            # It was raised in the engine, whose frames would tell the user nothing.
            stack = traceback_to(frame) if frame else stop.__traceback__
            rank.error = stop.with_traceback(without_our_frames(stack, keep_innermost=False))
        else:
            rank.error = Timeout(
                limit,
                (rank.rank,),
                message=f"The run has used up its wall_timeout of {units.show_seconds(limit)}, "
                f"with rank {rank.rank} running at {line}. Does that loop ever end? Simulated "
                "time passes only in tensor ops, sim.compute and dist calls."
                + (ON_LOCKS if rank.dist.rpc_agent else ""),
            )
        return Exit(rank.rank, rank.now, rank.error)

    def unwind(self, time: float, halted: Mapping[int, float]) -> None:
        """End the ranks that are still parked, so that their `finally` blocks run."""
        self._guard.release()
        self.isolation.put_back()  # Ctrl-C may have come in the middle of a switch
        try:
            for memory in self._state.memories.values():
                memory.stop()
            for number, rank in self.ranks.items():
                if rank.greenlet:  # it has started and not ended
                    rank.halted, rank.now = (
                        number in halted,
                        halted.get(number, max(rank.now, time)),
                    )
                    self.isolation.enter(number)
                    unwind(rank.greenlet)
                    self.isolation.leave(number, for_good=True)
                if rank.dist.background:
                    rank.dist.background.close()
        finally:
            self._collector.hand_back()
            self.isolation.finish()

    def printed(self) -> dict[int, str]:
        """Return what each rank has printed since this was last asked."""
        news = {
            number: "".join(rank.printed) for number, rank in self.ranks.items() if rank.printed
        }
        for number in news:
            self.ranks[number].printed.clear()
        return news

    def report(self, until: float, culprit: int | None) -> HostReport:
        """Gather the results of a run that ended at `until`, with the error of `culprit`."""
        memories, damaged = sorted(self._state.memories.items()), self.isolation.backup.damaged
        # The handlers of RPCs keep their state in globals, and know that those are their rank's.
        has_served = any(rank.dist.has_joined_rpc for rank in self.ranks.values())
        report = HostReport(
            results={number: rank.result for number, rank in self.ranks.items()},
            memory={rank: curve for rank, memory in memories if (curve := memory.curve(until))},
            refusals=[
                row for _, memory in memories for row in memory.refusals if row.time <= until
            ],
            changed={} if has_served else self.isolation.copies.changed,
            warnings=self._state.warnings,
            files=self._state.files.finish(),
            nccl_messages={
                (number, call): message
                for number, rank in self.ranks.items()
                for call, message in rank.dist.nccl_messages.items()
            },
            damage=None if damaged is None else error_hints.wrote_to_shared_array(damaged),
        )
        if culprit is not None and culprit in self.ranks:
            report.error, report.line = self._explained(self.ranks[culprit])
        return report

    def _explained(self, rank: Rank) -> tuple[BaseException, str]:
        assert rank.error is not None
        line = rank.line_at_fault or self._lines.to_blame(rank.error.__traceback__)
        error = error_hints.explained(
            rank.error, rank.rank, line, bool(self.isolation.copies.originals)
        )
        is_ours = isinstance(error, SimulatorError)
        error.__traceback__ = without_our_frames(error.__traceback__, keep_innermost=not is_ours)
        return error, line


@lru_cache(maxsize=1)
def _thread_pools(modules: int) -> Any:
    """Looking for thread pools takes milliseconds, and only an import can bring a new one."""
    return ThreadpoolController()
