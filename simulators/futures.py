"""Values that are not there yet, with the names and the meaning of `torch.futures`.

`rpc.rpc_async` and `Work.get_future` return futures. A rank has one stream of work, so callbacks
run only while it waits for something, or asks a future whether it is `done()`.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from simulators import context
from simulators.errors import InvalidOperation

__all__ = ["Future", "collect_all", "wait_all"]


class Future:
    """A value or an error that will be there later. `devices` is ignored.

    Example:
        >>> future = sim.futures.Future()
        >>> doubled = future.then(lambda done: 2 * done.value())
        >>> future.set_result(21)
        >>> doubled.wait()
        42
    """

    def __init__(self, *, devices: object = None) -> None:
        self._is_done = False
        self._value: Any = None
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[Future], object]] = []

    def __class_getitem__(cls, _: object) -> type["Future"]:
        return cls  # for annotations such as Future[Tensor]

    def wait(self) -> Any:
        """Block until the future is complete, and return its value or raise its error.

        Raises:
            Deadlock: If nothing is left that could complete it.
        """
        while not self._is_done:
            tasks = context.current("Future.wait").tasks
            # It goes first, since a callback may block until the one who waits here has gone on.
            self._callbacks.insert(0, tasks.waker())
            tasks.suspend()
        return self.value()

    def done(self) -> bool:
        """Return whether the future is complete by this rank's present time."""
        if not self._is_done and (rank := context.running.get()):
            rank.tasks.catch_up()
        return self._is_done

    def value(self) -> Any:
        """Return the value of a future that is complete, or raise its error."""
        if not self._is_done:
            raise InvalidOperation("This future has no value yet. Call wait() instead of value().")
        if self._error is not None:
            raise self._error
        return self._value

    def then(self, callback: Callable[["Future"], Any]) -> "Future":
        """Call `callback(self)` once this future is complete, and return a future of its result."""
        following = Future()
        self.add_done_callback(lambda _: following._complete_with(partial(callback, self)))
        return following

    def add_done_callback(self, callback: Callable[["Future"], object]) -> None:
        """Call `callback(self)` once this future is complete, or at once if it is.

        PyTorch only logs an error of the callback. Here it is raised, after the other callbacks,
        in whatever completed the future or is waiting. To catch it, use `then`.
        """
        if self._is_done:
            callback(self)
        else:
            self._callbacks.append(callback)

    def set_result(self, result: Any) -> None:
        """Complete the future with a value, and run its callbacks."""
        self._complete(result, None)

    def set_exception(self, result: BaseException) -> None:
        """Complete the future with an error, which `wait` and `value` raise."""
        if not isinstance(result, BaseException):
            raise TypeError(f"set_exception takes an exception, not {type(result).__name__}.")
        self._complete(None, result)

    def _complete_with(self, function: Callable[[], Any]) -> None:
        """Complete the future with what a function returns or raises."""
        try:
            value = function()
        except Exception as error:
            self._complete(None, error)
        else:
            self._complete(value, None)

    def _complete(self, value: Any, error: BaseException | None) -> None:
        if self._is_done:
            raise InvalidOperation(
                "This future is complete already. Make a new one for each value."
            )
        self._is_done, self._value, self._error = True, value, error
        callbacks, self._callbacks = self._callbacks, []
        failure = None
        for callback in callbacks:
            try:
                callback(self)
            except Exception as raised:  # others wait for the later callbacks, so those must run
                failure = failure or raised
        if failure is not None:
            raise failure

    def __repr__(self) -> str:
        state = "pending" if not self._is_done else "done" if self._error is None else "failed"
        return f"<Future: {state}>"


def collect_all(futures: Iterable[Future]) -> Future:
    """Return a future of the list of these futures, which is complete when they all are.

    It fails as soon as one of them does.
    """
    futures, combined = list(futures), Future()
    pending = len(futures)

    def count(future: Future) -> None:
        nonlocal pending
        pending -= 1
        if not combined._is_done and (future._error is not None or not pending):
            combined._complete(futures, future._error)

    for future in futures:
        future.add_done_callback(count)
    if not futures:
        combined.set_result([])
    return combined


def wait_all(futures: Iterable[Future]) -> list[Any]:
    """Wait for all these futures and return their values, or raise the first error among them.

    Example:
        >>> def program(rank):
        ...     works = [dist.all_reduce(sim.tensor([n]), async_op=True) for n in (1, 10)]
        ...     return sim.futures.wait_all([work.get_future() for work in works])
        >>> sim.run(program, 2).results[0]
        [[tensor([2])], [tensor([20])]]
    """
    return [future.value() for future in collect_all(futures).wait()]


def in_background(function: Callable[[], Any], if_forgotten: str | None = None) -> Future:
    """Return a future of `function()`, which runs whenever this rank waits, and may itself block.

    If the rank returns before it has ended, `if_forgotten` is the text of the `WorkError`.
    """
    future = Future()
    context.current("A future").tasks.start(partial(future._complete_with, function), if_forgotten)
    return future
