"""The clock of the Python thread, which queues kernels for a GPU and does not wait for them.

While Python is ahead, its own time is hidden behind the GPU's. When the kernels are shorter than
their launches, or Python has just waited for a value, the GPU runs out of work and is idle.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import repeat

DEPTH = 1024  # the kernels that Python can be ahead before a launch blocks


class LaunchQueue:
    """The kernels that a rank's Python thread has queued.

    Attributes:
        now: The thread's own time.
        overhead: The seconds of one launch.
    """

    def __init__(self, overhead: float) -> None:
        self.now, self.overhead = 0.0, overhead
        self._ends: deque[float] = deque(maxlen=DEPTH)

    def launch(self) -> float:
        """Queue a kernel, and return the earliest time at which the GPU can start it."""
        if len(self._ends) == DEPTH:
            self.block_until(self._ends[0])
        self.now += self.overhead
        return self.now

    @contextmanager
    def together(self) -> Iterator[None]:
        """Pay for one launch, and let all the kernels of a `with` block share it."""
        overhead, self.overhead = self.overhead, 0
        self.now += overhead
        try:
            yield
        finally:
            self.overhead = overhead

    def ends_at(self, time: float) -> None:
        """Note when the kernel that was launched last leaves the queue."""
        self._ends.append(time)

    def launch_many(self, kernels: int, seconds: float, end: float) -> None:
        """Spend `seconds` on queueing kernels, which all count as queued until `end`."""
        self.now += seconds
        if (excess := min(len(self._ends), len(self._ends) + kernels - DEPTH)) > 0:
            self.block_until(self._ends[excess - 1])
        self._ends.extend(repeat(end, kernels))

    def block_until(self, time: float) -> None:
        """Let the thread wait."""
        self.now = max(self.now, time)
