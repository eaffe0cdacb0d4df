"""Functions whose reply waits for a future, as in `torch.distributed.rpc.functions`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from simulators.futures import Future

__all__ = ["async_execution"]

Function = TypeVar("Function", bound=Callable[..., Any])


def async_execution(function: Function) -> Function:
    """Mark a function that returns a `Future`, so that an RPC replies with that future's value.

    The function's worker thread is free in the meantime. So a server can hold back its replies
    until the gradients of all trainers have come, however many trainers there are.
    """
    vars(function)["replies_later"] = True
    return function


def invoke(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Future:
    """Call a function for an RPC, and return the future of its reply."""
    outcome = Future()
    outcome._complete_with(partial(function, *args, **kwargs))
    if outcome._error is not None or not getattr(function, "replies_later", False):
        return outcome
    if not isinstance(future := outcome.value(), Future):
        kind = type(future).__name__
        raise TypeError(
            f"{function.__name__} has @async_execution, but returned {kind}, not Future."
        )
    return future
