"""Starting the processes of a run's ranks, and seeing to it that none outlives the run."""

import json
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic, sleep

import psutil

from simulators.backends.transports import tcp
from simulators.backends.transports.sockets import Sockets
from simulators.processes import fork_server

CAN_FORK = sys.platform == "linux"  # the system's libraries on macOS do not survive it

_kept: dict[str, "ForkServer"] = {}  # by adapter
_preloaded: list[str] | None = None  # the modules that they import, or None if none is to be kept


class ForkServer:
    """The coordinator's end of a `fork_server`."""

    def __init__(self, adapter: str) -> None:
        script = f"import {fork_server.__name__} as server; server.main({adapter!r}, {_preloaded})"
        self._variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}  # torchrun's
        self._read_at_start = _read_at_start()
        self._process = tcp.start_python(script, self._variables)

    @property
    def is_of_use(self) -> bool:
        """Whether it is still there, and was started as a new one would be."""
        return self._process.poll() is None and self._read_at_start == _read_at_start()

    @contextmanager
    def serving(self, transport: Sockets, invitations: Sequence[tcp.Invitation]) -> Iterator[None]:
        """Have it start these ranks, and end them when the `with` block ends."""
        environment, path = tcp.environment(self._variables), [*map(str, sys.path)]
        order = fork_server.Order([*invitations], environment, os.getcwd(), path)
        is_over = threading.Event()

        def watch() -> None:  # one that dies before it has connected closes no socket to tell of it
            while not is_over.wait(0.1):
                if status := self._process.poll():
                    transport.inboxes.lose(invitations[0].host, f"has died with status {status}")

        transport.in_background(watch)
        try:
            assert self._process.stdin
            with suppress(BrokenPipeError):
                self._process.stdin.write(f"{json.dumps(order)}\n".encode())
                self._process.stdin.flush()
            yield
        finally:
            is_over.set()
            self._end_ranks()

    def close(self) -> None:
        """End the server."""
        self._process.kill()
        self._process.wait()
        with suppress(BrokenPipeError):
            assert self._process.stdin
            self._process.stdin.close()
        self._kill_ranks()  # which it may have forked at the last moment

    def _end_ranks(self) -> None:
        deadline = monotonic() + tcp.GRACE
        try:
            while self._ranks() and monotonic() < deadline:
                sleep(0.005)
        finally:  # even after a second Ctrl-C
            self._kill_ranks()

    def _kill_ranks(self) -> None:
        while ranks := self._ranks():
            for process in ranks:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def _ranks(self) -> list[psutil.Process]:
        """Return the living ranks with what they have started, such as a `DataLoader`'s workers."""
        found, own = [], self._process.pid
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if _group_of(pid) == own and not (CAN_FORK and pid == own):
                    process = psutil.Process(pid)
                    found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
        return found


def _group_of(pid: int) -> int:
    if sys.platform == "win32":  # which has no groups of processes
        return pid
    return os.getpgid(pid)


def _read_at_start() -> dict[str, str]:
    """Return the variables that Python and the libraries read only as they start."""
    prefixes = "PYTHON", "OMP_", "TORCH_"
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


@contextmanager
def started(
    adapter: str, transport: Sockets, invitations: Sequence[tcp.Invitation]
) -> Iterator[None]:
    """Be the `tcp.Starter` of a run: one server forks all its ranks, or else each has its own."""
    transport.hosts = ["A process"] * len(invitations)
    with ExitStack() as stack:
        for batch in [invitations] if CAN_FORK else [[each] for each in invitations]:
            server = stack.enter_context(_server(adapter))
            stack.enter_context(server.serving(transport, batch))
        yield


@contextmanager
def _server(adapter: str) -> Iterator[ForkServer]:
    """A server is kept only after a run that has ended by itself."""
    server = _kept.pop(adapter, None)
    if server and not server.is_of_use:
        server.close()
        server = None
    server = server or ForkServer(adapter)
    try:
        yield server
        if _preloaded is not None and CAN_FORK:
            _kept.setdefault(adapter, server)
    finally:
        if _kept.get(adapter) is not server:
            server.close()


def keep(preloaded: list[str] | None) -> None:
    """Let servers wait for the next run, which then starts at once, or with None end them.

    A notebook keeps them. They import the modules in `preloaded` too, and end with this process.
    """
    global _preloaded
    _preloaded = preloaded
    while _kept:
        _kept.popitem()[1].close()


@contextmanager
def kept() -> Iterator[None]:
    """Keep the servers for the runs of a block, unless they are kept anyway."""
    if _preloaded is not None:
        yield
        return
    keep([])
    try:
        yield
    finally:
        keep(None)
