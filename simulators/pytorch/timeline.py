"""The clocks of a rank: one for its Python thread, and one for each CUDA stream.

Python only queues work for a GPU, and goes on. So the thread's clock stands still while a stream's
moves on, until the program synchronizes. The default stream's clock is the rank's own.

An op has its values at once, however, so one that follows a collective must have that collective's
result. The default stream waits for it there and then. Another stream must not, or the engine would
move on past the time of the default stream's next call. It puts its work in a backlog instead,
which is done when something waits for that stream.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from simulators.errors import SimulatorError
from simulators.op_costs.work import Work
from simulators.processes.clocks import HostClock
from simulators.pytorch import failures
from simulators.runtime.rank import Rank

Step = Callable[[float], None]
"""Work in a backlog. It is told from when the rank is idle if it has to wait, as in `Wait`."""


@dataclass(eq=False)
class Queue:
    """A CUDA stream: when the work that it has done ends, and what it has yet to do."""

    time: float = 0.0
    backlog: deque[Step] = field(default_factory=deque)


@dataclass(eq=False)
class Mark:
    """A CUDA event: a place in a stream. Its time is known once the work before it is done."""

    stream: Queue
    time: float | None = None


class StreamTimes(HostClock):
    """The clocks of one rank. As a `HostClock`, it is that of the Python thread."""

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self.default = self.current = Queue()
        self._others: dict[Queue, None] = {}  # the streams that have been given work
        self._launches = rank.launches
        self._runs_ahead = False  # until then each op blocks Python, as on a CPU
        self.pending: Callable[[], None] | None = None  # charges a fused kernel that may yet grow

    def flush(self) -> None:
        """Charge the pending kernel, since something else is about to use the clocks."""
        if charge := self.pending:
            self.pending = None
            charge()

    # The Python thread.

    @property
    def now(self) -> float:
        return self._launches.now if self._runs_ahead else self.rank.now

    def run_ahead(self) -> None:
        """Let Python go on from now without waiting for each op."""
        self._launches.block_until(self.now)
        self._runs_ahead = True

    def block_until(self, time: float) -> None:
        """Move Python's clock on. The GPU is idle if it runs out of work meanwhile."""
        self.flush()
        self._launches.block_until(time)
        self.rank.move_to(max(self.rank.now, time))

    def wait_until(self, time: float) -> None:
        self.block_until(time)
        with self.at(self.now):
            self.rank.pause()

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """Make a blocking call from the Python thread, while the GPU goes on."""
        self.flush()
        rank, before = self.rank, self.rank.now
        rank.move_to(max(self.now, rank.woken_at))
        try:
            yield
        finally:
            end = rank.now
            rank.move_to(before)
            self.block_until(end)

    @contextmanager
    def at(self, time: float) -> Iterator[None]:
        """Set the rank's clock to another time for a while."""
        rank, before = self.rank, self.rank.now
        rank.move_to(time)
        try:
            yield
        finally:
            rank.move_to(before)

    # Streams.

    def time_of(self, stream: Queue) -> float:
        """Return when work that is given to a stream now could begin, but for its backlog."""
        self.flush()
        return self.rank.now if stream is self.default else max(stream.time, self.now)

    def advance(self, stream: Queue, time: float) -> None:
        """Keep a stream idle until `time`."""
        if stream is self.default:
            self.rank.move_to(max(self.rank.now, time))
        else:
            stream.time = max(stream.time, time)
            self._others[stream] = None

    def launch(self, stream: Queue) -> float:
        """Spend Python's time on queueing an op, and return the op's earliest start."""
        self.flush()
        launched = self._launches.launch()
        if stream is not self.default:  # the default stream's own ops count the wait as theirs
            self.block_until(launched)
        return launched

    def charge(
        self, stream: Queue, work: Work, nbytes: float, itemsize: int, launched: float | None = None
    ) -> None:
        """Spend the time of an op on a stream. One from its backlog has been `launched` before."""
        rank, launched = self.rank, self.launch(stream) if launched is None else launched
        device = rank.host.settings.device
        self._run(stream, launched, rank.work, work, nbytes, itemsize, device, launched)

    def spend(self, stream: Queue, seconds: float, name: str) -> None:
        """Do the same for work that has a span of its own."""
        self.block_until(launched := self.launch(stream))
        self._run(stream, launched, self.rank.charge, seconds, name)

    def _run(
        self, stream: Queue, launched: float, kernel: Callable[..., None], *arguments: object
    ) -> None:
        try:
            if stream is self.default:
                kernel(*arguments)
                self._launches.ends_at(self.rank.now)
            else:
                with self.at(max(stream.time, launched)):
                    kernel(*arguments)
                    self.advance(stream, self.rank.now)
        except SimulatorError as error:  # an injected fault has broken the kernel
            raise failures.also("AcceleratorError", error) from None

    def enqueue(self, stream: Queue, step: Step) -> None:
        """Have a stream do something that may have to wait for the engine."""
        self.flush()
        if stream is self.default:
            step(self.rank.now)
        else:
            stream.backlog.append(step)
            self._others[stream] = None

    def catch_up(self, stream: Queue, idle_from: float = math.inf) -> None:
        """Work a stream's backlog off."""
        self.time_at(self.record(stream), idle_from)

    # Events.

    def record(self, stream: Queue) -> Mark:
        """Mark the end of the work that a stream has been given so far."""
        mark, earliest = Mark(stream), self.now

        def reach(_: float) -> None:
            mark.time = max(stream.time, earliest)

        if stream.backlog:
            stream.backlog.append(reach)
        else:
            mark.time = self.time_of(stream)
        return mark

    def time_at(self, mark: Mark, idle_from: float = math.inf) -> float:
        """Return when a stream reaches a mark, for which it may have to wait for the engine."""
        while mark.time is None:
            mark.stream.backlog.popleft()(idle_from)
        return mark.time

    def wait_for(self, stream: Queue, mark: Mark) -> None:
        """Let a stream's further work begin only after a mark."""
        self.flush()
        if mark.time is not None and not stream.backlog:
            self.advance(stream, mark.time)
        else:
            self.enqueue(stream, lambda idle: self.advance(stream, self.time_at(mark, idle)))

    def synchronize(self, stream: Queue) -> None:
        """Block Python until a stream has done all its work."""
        self.block_until(self.time_at(self.record(stream), self.rank.now))

    def synchronize_all(self) -> None:
        """Block Python until all streams have done their work."""
        others, self._others = self._others, {}
        for stream in (*others, self.default):
            self.synchronize(stream)
