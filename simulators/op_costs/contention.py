"""Compute that slows while a collective overlaps it.

A collective is a kernel too. It takes some of the multiprocessors and of the memory's bandwidth, so
communication that hides behind compute is not free.
"""


class Contention:
    """The time that one rank's kernels lose to its async collectives.

    A rank runs ahead of the engine, and learns when a transfer ran only once it waits for it. So
    the kernels first run at their full speed, and the next one after the wait pays for them.

    Attributes:
        busy: For how long the rank's kernels have run.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self.busy = self._until = self._owed = 0.0

    def run(self, start: float, seconds: float) -> float:
        """Note a kernel, and return its time with what the earlier ones still owe."""
        seconds, self._owed = seconds + self._owed, 0.0
        self.busy, self._until = self.busy + seconds, start + seconds
        return seconds

    def note_transfer(self, start: float, end: float, busy_before: float) -> None:
        """Take in a transfer that was called for when `busy` was `busy_before`."""
        began = self._until - (self.busy - busy_before)
        overlap = min(end, self._until) - max(start, began)
        waited = max(end - self._until, 0)  # in which the kernels would have caught up
        self._owed += max(self._share * overlap - waited, 0)
