"""Having another rank run a function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from simulators import units
from simulators.dist.caller import Caller
from simulators.futures import Future, in_background
from simulators.rpc.agent import UNSET, Agent, RpcRequest
from simulators.rpc.workers import Destination


def rpc_sync(
    to: Destination,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: units.Duration = UNSET,
) -> Any:
    """Have the worker `to` call `func(*args, **kwargs)`, and return a copy of the result.

    The function sees that rank's global variables, and spends that rank's time and memory. No
    gradient flows through the call. This rank serves other ranks' calls while it waits.

    Args:
        to: A worker's name, its rank, or its `WorkerInfo`. It may be this very rank.
        func: It travels by name, so define it at the top level of a module or a cell.
        timeout: The simulated time from now until the reply, or 0 for no limit. The default is
            the `rpc_timeout` of the options, which is 60 s.

    Raises:
        Exception: Whatever `func` raises, with its traceback.
        Timeout: If the reply is late. The function may run all the same. If the ranks' calls wait
            for each other in a cycle, it is a `Deadlock`.
        ChannelClosed: If the worker has crashed. After any of these errors, RPC still works.

    Example:
        >>> def program(rank):
        ...     rpc.init_rpc(f"worker{rank}")
        ...     total = rpc.rpc_sync(1 - rank, sim.add, args=(sim.ones(2), rank))
        ...     rpc.shutdown()
        ...     return total
        >>> sim.run(program, 2).results
        [tensor([1., 1.]), tensor([2., 2.])]
    """
    me = Caller("rpc.rpc_sync", None)
    return start(me, to, name_of(func), checked(me, func, args, kwargs), timeout=timeout)()


def rpc_async(
    to: Destination,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: units.Duration = UNSET,
) -> Future:
    """Start the call that `rpc_sync` makes, and return a `Future` of its result at once.

    The arguments are copied now. Both messages can travel while this rank computes. Calls start in
    the order of their arrival, so a small one may overtake a large one.

    Example:
        >>> def program(rank):
        ...     rpc.init_rpc(f"worker{rank}")
        ...     if rank == 0:
        ...         futures = [rpc.rpc_async(to, sim.compute, args=("1 s",)) for to in (1, 2, 3)]
        ...         sim.futures.wait_all(futures)
        ...     rpc.shutdown()
        >>> round(sim.run(program, 4).time, 3)
        1.0
    """
    me = Caller("rpc.rpc_async", None)
    return in_background(
        start(me, to, name_of(func), checked(me, func, args, kwargs), timeout=timeout)
    )


def start(
    me: Caller, to: Destination, name: str, request: RpcRequest, *, timeout: units.Duration
) -> Callable[[], Any]:
    """Send a request that the trace calls `name`, and return a function that gets its result."""
    agent = Agent.of(me)
    return agent.request(me, agent.workers.find(me, to), name, request, timeout)


def checked(me: Caller, func: Any, args: Any, kwargs: Any) -> RpcRequest:
    """Return the request for the arguments of `rpc_sync`."""
    if not callable(func):
        raise TypeError(
            f"{me} takes the function itself, but got {type(func).__name__}. Write "
            "(to, f, args=(x,)), not (to, f(x))."
        )
    if not isinstance(args, tuple | list | None):
        raise TypeError(f"{me}: args must be a tuple, not {type(args).__name__}. Write args=(x,).")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"{me}: kwargs must be a dict, not {type(kwargs).__name__}.")
    return RpcRequest(func, args or (), kwargs or {})


def name_of(func: object) -> str:
    """Return what the trace and the errors call a function."""
    return str(getattr(func, "__name__", type(func).__name__))
