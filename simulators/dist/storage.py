"""The time that checkpoints take on the topology's storage, and writing one in the background.

Only numbers of bytes come here. The files themselves are real, and are their callers' business.
"""

from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from math import inf

from simulators import context, units
from simulators.calls import Call
from simulators.dist.caller import Caller, ProcessGroup
from simulators.errors import InProcessError, SimulatorError, Timeout


def has_storage() -> bool:
    """Return whether this code runs on a rank whose topology has storage."""
    rank = context.running.get()
    return rank is not None and rank.dist.run.has_storage


def now() -> float:
    """Return the running rank's time, or 0 outside a run."""
    return rank.now if (rank := context.running.get()) else 0.0


def finish_background_write() -> None:
    """Wait for this rank's checkpoint that is under way, or raise an error not yet heard of."""
    if (rank := context.running.get()) and rank.dist.background:
        rank.dist.background.wait()


def transfer(kind: str, nbytes: int, name: str) -> None:
    """Block for as long as the function `name` needs to "write" or "read" so many bytes."""
    if has_storage():
        context.current(name).call(_describe(kind, nbytes, name, async_op=False), (), ())


def _describe(kind: str, nbytes: int, name: str, async_op: bool) -> Call:
    me = Caller(f"storage.{kind}", None)
    me.timeout = inf  # it waits for no other rank, and so is never stuck
    call = me.describe(kind, async_op)
    call.numel, call.name = nbytes, name
    return call


@dataclass
class StorageAccess:
    """One write or read of a checkpoint by all ranks. It starts when the last rank begins."""

    kind: str
    start: float = 0.0
    end: float | None = None  # unless it was cut short
    made_a_checkpoint: bool = False


class AccessLog:
    """When checkpoints held up one attempt of a supervised job."""

    def __init__(self) -> None:
        self.accesses: dict[tuple[str, int], StorageAccess] = {}
        self._made: Counter[tuple[str, int]] = Counter()

    def join(self, kind: str, rank: int) -> StorageAccess:
        """Return the access that a rank is beginning. All ranks' nth writes are one access."""
        self._made[kind, rank] += 1
        access = self.accesses.setdefault((kind, self._made[kind, rank]), StorageAccess(kind))
        access.start = max(access.start, now())
        return access


access_log: ContextVar[AccessLog | None] = ContextVar("access_log", default=None)


def begin_access(kind: str) -> StorageAccess:
    """Begin "writing" or "reading". Outside a supervised job, nobody looks at the result."""
    log, rank = access_log.get(), context.running.get()
    return log.join(kind, rank.rank) if log and rank else StorageAccess(kind)


class CheckpointFuture:
    """A checkpoint that is being written while its ranks go on, like a `concurrent.futures.Future`.

    It stands for two async calls. One is this rank's write. The other meets those of the other
    members as their writes end, and the engine then has the first rank's host commit. So that
    happens at the right simulated time, whatever the ranks are doing.
    """

    def __init__(self) -> None:
        """Make one that is done already."""
        self._me: Caller | None = None
        self._calls: list[context.AsyncCall] = []
        self._error: SimulatorError | None = None

    def start(
        self,
        op: str,
        group: ProcessGroup | None,
        nbytes: int,
        commit: Callable[[], None],
        close: Callable[[], None],
    ) -> None:
        """Start this rank's write. `calls.BackgroundWrite` explains `commit` and `close`."""
        me = self._me = Caller(op, group)
        self.commit, self.close, me.rank.dist.background = commit, close, self
        self._calls.append(me.rank.start(_describe("write", nbytes, op, async_op=True), (), ()))
        self._calls.append(me.rank.start(me.describe("commit", async_op=True), (), ()))

    def done(self) -> bool:
        """Return whether the save has been committed, or has failed, by this rank's time."""
        return self._follow(lambda call: call.poll())

    def exception(self, timeout: units.Duration | None = None) -> SimulatorError | None:
        """Wait as `result` does, but return the save's error, or None."""
        limit = inf if timeout is None else units.seconds(timeout, "timeout")
        if self._calls:
            self._wait(limit)
        if self._me and self._me.rank.dist.background is self:
            self._me.rank.dist.background = None
            self.close()
        return self._error

    def result(self, timeout: units.Duration | None = None) -> None:
        """Block until the checkpoint is the current one, or raise the error that the save met.

        Raises:
            Timeout: After `timeout` of simulated time. The save goes on.
        """
        if error := self.exception(timeout):
            raise error.fresh()

    wait = result

    def _wait(self, limit: float) -> None:
        assert self._me
        rank, began = self._me.rank, self._me.rank.now
        is_over = self._follow(
            lambda call: call.wait(None if limit == inf else max(began + limit - rank.now, 0))
        )
        if (log := access_log.get()) and self._me.position == 0 and rank.now > began:
            log.accesses["waiting", len(log.accesses)] = StorageAccess("writing", began, rank.now)
        if not is_over:
            raise Timeout(
                limit,
                message=f"The {self._me} has not finished after a wait of "
                f"{units.show_seconds(limit)}. It goes on, so you can wait again.",
            )

    def _follow(self, has_finished: Callable[[context.AsyncCall], bool]) -> bool:
        """Take the calls in turn, as far as they have finished, and return whether both have."""
        while self._calls:
            try:
                if not has_finished(self._calls[0]):
                    return False
            except InProcessError:  # the future has left its rank
                raise
            except SimulatorError as error:
                self._error = error
            del self._calls[0]
        return True
