"""Putting one rank's state in place while it runs, and everything back when the run is over."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import call, is_not
from types import FrameType
from typing import Any, Protocol, TextIO

from simulators import context
from simulators.code_origin import is_users_file
from simulators.errors import SimulatorWarning
from simulators.runtime.isolation import hooks, indirect
from simulators.runtime.isolation.generators import Generators, Streams
from simulators.runtime.isolation.imports import Imports
from simulators.runtime.isolation.namespaces import Namespace, Watcher
from simulators.runtime.isolation.output import RankedStream
from simulators.runtime.isolation.overlay import Overlay
from simulators.runtime.isolation.reachable import ReachableState
from simulators.runtime.isolation.read_only import IGNORE_READ_ONLY, Backup
from simulators.runtime.isolation.settings import Own, ProcessSettings
from simulators.runtime.isolation.snapshot import ObjectSnapshot
from simulators.runtime.isolation.threads import Threads, is_alone
from simulators.runtime.isolation.variables import Item, Variable, getter_of
from simulators.warnings import SharedState, SharedThreadState, ThreadAcrossSwitch

TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
OWN_PROCESSES = (
    'give each rank a process of its own: sim.run(..., backend="tcp", hosts=world_size).'
)

# Writing here and calling `putenv` takes a fraction of the time of `os.environ[name] = value`.
_ENVIRONMENT = vars(os.environ)["_data"]
_RANK, _LOCAL_RANK = map(os.environ.encodekey, TORCHRUN[:2])


class Reporter(Protocol):
    """How the isolation names the user's lines, and says where it could not do its job."""

    def line_of(self, frame: FrameType) -> str:
        """Return the user's line in a stack."""

    def warn(
        self, rank: int, category: type[SimulatorWarning], text: str, line: str | None
    ) -> None:
        """Leave a warning for the end of the run."""


@dataclass(slots=True)
class RankState:
    """All that makes the process one rank's."""

    values: list[Any]  # one for each of `Isolation`'s variables
    streams: Streams
    rank: Any  # these two are encoded as `os.environ` keeps them
    local_rank: Any
    overlay: Overlay = field(default_factory=Overlay)
    settings: Own = field(default_factory=list)


class Isolation:
    """Makes the process look, to each rank of `block`, like a process of its own.

    A rank's turn lies between `enter` and `leave`, and turns lie between `open` and `close`. If the
    process exists only for this block (`owns_process`) and that has one rank, the rank's state
    stays in place between its turns. Its threads then see what they would on a cluster.
    """

    def __init__(
        self,
        program: Callable[..., Any],
        args: Sequence[Any],
        block: Sequence[int],
        world_size: int,
        gpus_per_node: int,
        seed: int,
        echo_to: Sequence[TextIO] | None,
        reporter: Reporter,
        owns_process: bool,
    ) -> None:
        self._seed, self._world_size, self._per_node = seed, world_size, gpus_per_node
        self._block, self._reporter = block, reporter
        self._stays = owns_process and len(block) == 1
        reachable = ReachableState(program, args)
        scan, self.copies, self.run = reachable.scan, reachable.copies, reachable.run
        self.backup = Backup(self.copies.originals if scan.names & IGNORE_READ_ONLY else [])
        self._threads = Threads(reporter.line_of)

        # Every rank has a value of its own for these variables.
        process = [
            Item("stdout", vars(sys)),
            Item("stderr", vars(sys)),
            Item("__main__", sys.modules),
        ]
        self._variables: list[Variable] = [*process, *reachable.variables]
        self._getters = list(map(getter_of, self._variables))
        self._original = self._in_place = list(map(call, self._getters))
        self._streams = [
            RankedStream(real, echo, self._threads.rank)
            for real, echo in zip(self._original[:2], echo_to or (None, None), strict=True)
        ]
        self._initial = [*self._streams, *self._original[2:]]

        # Any other variable becomes a rank's own when that rank assigns it.
        alone = is_alone()
        users = indirect.users_namespaces(scan, alone)
        namespaces = [*map(Namespace, users), *indirect.library_namespaces(scan)]
        self._watcher = Watcher(namespaces, self._variables)
        self._imports, self._settings = Imports(), ProcessSettings(scan.names)

        # What is changed in place in spite of all that is found at the end. A listener of the
        # user's changes the user's objects too, and has every right to.
        is_heard = (listener := context.progress.get()) is not None and _is_the_users(listener)
        self._snapshot = None
        if alone and not is_heard:
            self._snapshot = ObjectSnapshot(users, self.copies.uncopied, scan.is_users)

        self._states: dict[int, RankState] = {}
        self._running: RankState | None = None
        self._module_count = 0  # as the running rank began its turn
        self._is_open = self._is_stale = False

    def open(self) -> None:
        """Take the process over for the ranks, until `close`. That may happen many times."""
        if self._is_open:
            return
        self._original[:2] = sys.stdout, sys.stderr
        self._environment = {name: os.environ.get(name) for name in TORCHRUN}
        self._generators = Generators()
        self._hooks = hooks.Patches(
            [*hooks.before_writes(self._overlay_in_use), *self._threads.hooks()]
        )
        os.environ["WORLD_SIZE"] = str(self._world_size)
        os.environ["LOCAL_WORLD_SIZE"] = str(min(self._per_node, self._world_size))
        self._hooks.install()
        self._is_open = self._is_stale = True

    def enter(self, rank: int) -> None:
        """Begin a rank's turn. With `leave`, this is the simulator's hottest path."""
        if self._running:
            return
        if self._is_stale:
            self._accept()
        state = self._running = self._states.get(rank) or self._start(rank)
        for index in compress(count(), map(is_not, state.values, self._in_place)):
            self._variables[index].set(state.values[index])
        self._generators.enter(state.streams)
        _ENVIRONMENT[_RANK], _ENVIRONMENT[_LOCAL_RANK] = state.rank, state.local_rank
        os.putenv(_RANK, state.rank)
        os.putenv(_LOCAL_RANK, state.local_rank)
        if state.settings:
            self._settings.apply(state.settings)
        if state.overlay:
            state.overlay.apply()
        self._module_count = len(sys.modules)
        self._watcher.mark()

    def leave(self, rank: int, for_good: bool) -> None:
        """End a rank's turn. The engine then runs with none of the rank's changes in force."""
        if for_good or not self._stays:
            if rank in self._threads.tasks and len(self._block) > 1:
                self._report_threads(rank)
            state = self._states[rank]
            self._lift(state)
            if for_good:
                del self._states[rank]
            elif state.settings and len(self._block) > 1:
                for caveat in self._settings.caveats(state.settings):
                    text = f"{caveat} Or {OWN_PROCESSES}"
                    self._reporter.warn(rank, SharedThreadState, text, None)

    def put_back(self) -> None:
        """Set the variables to their values from before the run, until a rank next enters."""
        if state := self._running:  # Ctrl-C has come in the middle of a switch, or the rank stays
            self._lift(state) if self._stays else self._abandon_turn(state)
        for variable, value in zip(self._variables, self._original, strict=True):
            if variable.get() is not value:
                variable.set(value)
        self._in_place, self._is_stale = self._original, True

    def close(self) -> None:
        """Put the process back as it was before `open`."""
        if self._stays and self._running:
            return
        try:
            self.put_back()
        finally:
            self._is_open = False
            self._hooks.remove()
            self._generators.restore()
            for name, text in self._environment.items():
                os.environ.pop(name, None)
                os.environ.update({} if text is None else {name: text})

    def finish(self) -> None:
        """Undo and report what the ranks have changed in common, once the last has ended."""
        self.put_back()
        self._threads.forget()
        self.backup.restore()
        changed = self._snapshot.undo() if self._snapshot and is_alone() else {}
        if changed and len(self._block) > 1:
            self._report_shared(changed)
        for stream in self._streams:
            stream.finish()

    def _start(self, rank: int) -> RankState:
        encode, streams = os.environ.encodevalue, Streams.of(self._seed, rank)
        state = RankState(
            self._initial, streams, encode(f"{rank}"), encode(f"{rank % self._per_node}")
        )
        self._states[rank] = state
        return state

    def _accept(self) -> None:
        """Others have had the process. What they have changed is where the ranks now start from."""
        self._watcher.accept()
        self._imports.accept()
        self._settings.accept()
        self._is_stale = False

    def _lift(self, state: RankState) -> None:
        self._watcher.collect(state.overlay)
        if len(sys.modules) != self._module_count:
            self._imports.collect(state.overlay)
            self._settings.notice_imports(by_a_rank=True)
            self._generators.notice_imports()
        if state.overlay:
            state.overlay.lift()
        state.settings = self._settings.lift()
        state.values = self._in_place = list(map(call, self._getters))
        self._generators.leave(state.streams)
        self._running = None

    def _abandon_turn(self, state: RankState) -> None:
        """Like `_lift`, but it keeps nothing, since the rank's state may be only half in place."""
        self._watcher.collect(state.overlay)
        self._imports.collect(state.overlay)
        state.overlay.restore()
        self._settings.lift()
        self._running = None

    def _overlay_in_use(self) -> Overlay | None:
        state = self._running
        return state.overlay if state and self._threads.rank() is not None else None

    def _report_threads(self, rank: int) -> None:
        text = (
            "A thread that was started here was still at work when its rank's turn ended, as "
            "it does at a dist call. Simulated ranks share one process, so the thread went on with "
            "another rank's globals and random generators. Join it, or wait for its result, before "
            f"the next dist call. Or {OWN_PROCESSES}"
        )
        for line in self._threads.still_at_work(rank):
            self._reporter.warn(rank, ThreadAcrossSwitch, text, line)

    def _report_shared(self, changed: dict[str, bool]) -> None:
        kept = ", ".join(name for name, is_undone in changed.items() if not is_undone)
        outcome = f"The change to {kept} could not be undone" if kept else "That has been undone"
        text = (
            f"This program changed {', '.join(changed)}. {outcome}. All ranks share an object that "
            "cannot be copied, or that the program's code does not name, so the results may not be "
            f"those of real processes. Make the object inside the program, or {OWN_PROCESSES}"
        )
        for rank in self._block:
            self._reporter.warn(rank, SharedState, text, None)


def _is_the_users(listener: object) -> bool:
    if code := getattr(listener, "__code__", None):
        return is_users_file(code.co_filename)
    module = sys.modules.get(str(getattr(listener, "__module__", "")))
    return is_users_file(getattr(module, "__file__", "<a cell>"))
