"""The handle of an async call."""

from simulators import context, units
from simulators.errors import Timeout
from simulators.futures import Future, in_background


class Work:
    """The handle that an async call returns.

    The result appears in the buffer only at `wait()`, at a true `is_completed()`, or at
    `sim.cuda.synchronize()`. Reading it earlier gives the old values and a `ReadInFlight` warning.
    Changing a buffer earlier raises `WorkError`, and so does returning without having waited.

    Example:
        >>> def program(rank):
        ...     work = dist.all_reduce(np.ones(2**20, "float32"), async_op=True)
        ...     sim.compute("1 ms")  # which hides the all-reduce
        ...     work.wait()
        ...     return sim.now()
        >>> sim.run(program, 2).results
        [0.001, 0.001]
    """

    def __init__(self, started: context.AsyncCall) -> None:
        self._started = started

    def wait(self, timeout: units.Duration | None = None) -> bool:
        """Block until the call has finished, and return True.

        Raises:
            Timeout: After `timeout` of simulated time. A message then stays posted and can be
                waited for again, but a collective is aborted.
        """
        # In PyTorch, a timeout of zero means that none was given.
        limit = None if timeout is None else units.seconds(timeout, "timeout") or None
        if not self._started.wait(limit):
            assert limit is not None
            call = self._started.call
            raise Timeout(
                limit,
                () if call.peer is None else (call.peer,),
                message=f"The {call.op} that rank {call.rank} started at {call.line} has not "
                f"finished after a wait of {units.show_seconds(limit)} at "
                f"{context.current_line()}. It is still posted, so you can wait again.",
            )
        return True

    def is_completed(self) -> bool:
        """Return whether the call has finished by this rank's present time.

        A loop that only polls still lets simulated time pass, and gets `Deadlock` if the call can
        never finish.
        """
        return self._started.poll()

    def get_future(self) -> Future:
        """Return a future of the list of the call's outputs, such as `[tensor]`.

        Waiting for the future, or for one that follows from it, takes the place of `wait()`.

        Example:
            >>> def program(rank):
            ...     work = dist.all_reduce(sim.tensor([rank + 1.0]), async_op=True)
            ...     mean = work.get_future().then(lambda summed: summed.value()[0] / 2)
            ...     return mean.wait().item()
            >>> sim.run(program, 2).results
            [1.5, 1.5]
        """
        call, outputs = self._started.call, self._started.outputs
        return in_background(
            lambda: self.wait() and outputs,
            f"returned without waiting for the future of the {call.op} that it started at "
            f"{call.line}. Keep the future, and call its wait().",
        )

    def source_rank(self) -> int:
        """Return the rank that sent the message of a receive that has finished."""
        if (source := self._started.source) is None:
            raise ValueError("Only an irecv has a source_rank(), and only once it has finished.")
        return source

    def __repr__(self) -> str:
        return f"<Work: {self._started.call.op} at {self._started.call.line}>"
