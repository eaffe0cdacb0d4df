"""References to values that stay on the rank that owns them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from simulators import context, units
from simulators.dist.caller import Caller
from simulators.errors import InvalidOperation, RankError
from simulators.futures import Future, in_background
from simulators.rpc.agent import UNSET, Agent, RpcRequest
from simulators.rpc.calling import checked, name_of, start
from simulators.rpc.functions import async_execution, invoke
from simulators.rpc.ownership import Release, RRefId
from simulators.rpc.packing import is_packing
from simulators.rpc.workers import Destination, WorkerInfo


class RRef:
    """A remote reference: it stands for a value that stays on one rank, its owner.

    `rpc.remote` makes one whose value is on another rank, and `RRef(value)` one for a value of this
    rank's. Either can be an argument or a result of any RPC, at the cost of a few bytes. Once all
    references to a value are gone, its owner frees it on the next message from their ranks.

    Example:
        >>> def program(rank):
        ...     rpc.init_rpc(f"worker{rank}")
        ...     if rank == 0:
        ...         names = rpc.remote("worker1", list)
        ...         names.rpc_sync().append("first")
        ...         print(names.owner().name, names.to_here())
        ...     rpc.shutdown()
        >>> sim.run(program, 2, echo=False).output[0]
        "worker1 ['first']\\n"
    """

    _agent: Agent | None = None
    _future: Future | None = None  # of the value, on its owner
    _creation: Future | None = None  # of the `remote` call, on the rank that made that

    def __init__(self, value: Any, type_hint: object = None) -> None:
        agent = Agent.of(Caller("rpc.RRef", None))
        self._refer(agent, agent.info, (agent.info.id, next(agent.numbers)), 0)
        agent.ownership.future_of(self._id).set_result(value)

    def __class_getitem__(cls, _: object) -> type["RRef"]:
        return cls  # for annotations such as RRef[Tensor]

    def owner(self) -> WorkerInfo:
        """Return the worker that holds the value."""
        return self._owner

    def owner_name(self) -> str:
        """Return the name of the worker that holds the value."""
        return self._owner.name

    def is_owner(self) -> bool:
        """Return whether this rank holds the value."""
        return self._future is not None

    def confirmed_by_owner(self) -> bool:
        """Return whether the owner has answered the `remote` call that made this reference.

        It is always true on the owner, and for a reference that came in an RPC.
        """
        if self.is_owner() or self._creation is None:
            return True
        return self._creation.done() and self._creation._error is None

    def local_value(self) -> Any:
        """On the owner, return the value itself, once it has been made."""
        if self._future is None:
            raise RankError(
                f"{Caller('RRef.local_value', None)} is for the owner, {self._owner}. Get a copy "
                "with to_here(), or run a method there with rpc_sync()."
            )
        return self._future.wait()

    def to_here(self, timeout: units.Duration = UNSET) -> Any:
        """Return a copy of the value, or on the owner the value itself.

        If the function that was to make it has failed, its error is raised here. As in PyTorch,
        `timeout` is that of the fetch, so on the owner it has no effect.
        """
        self._check_creation()
        if self._future is not None:
            return self._future.wait()
        request = RpcRequest(_value_of, (self,), {})
        return start(
            Caller("RRef.to_here", None), self._owner, "to_here", request, timeout=timeout
        )()

    def rpc_sync(self, timeout: units.Duration = UNSET) -> Any:
        """Return a proxy whose methods run on the value: `rref.rpc_sync().forward(x)`."""
        return RRefProxy(self, lambda *call: start(*call, timeout=timeout)())

    def rpc_async(self, timeout: units.Duration = UNSET) -> Any:
        """Return a proxy like that of `rpc_sync`, whose methods return a `Future` at once."""
        return RRefProxy(self, lambda *call: in_background(start(*call, timeout=timeout)))

    def remote(self, timeout: units.Duration = UNSET) -> Any:
        """Return a proxy like that of `rpc_sync`, whose methods leave the result in an `RRef`."""
        return RRefProxy(self, lambda *call: _start_remote(*call, timeout=timeout))

    def _refer(self, agent: Agent, owner: WorkerInfo, id: RRefId, generation: int) -> "RRef":
        self._agent, self._owner, self._id = agent, owner, id
        self._generation, self._copies = generation, 0
        if owner == agent.info:
            self._future = agent.ownership.future_of(id)
        return self

    def _check_creation(self) -> None:
        """Raise the error of a `remote` call that is known never to have reached the owner."""
        if self._creation and self._creation._is_done:
            self._creation.value()

    def __del__(self) -> None:
        if self._agent:
            release = Release(self._id, self._generation, self._copies)
            self._agent.ownership.release(self._owner.id, release)

    def __deepcopy__(self, _: object = None) -> "RRef":
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        if not is_packing.get():
            raise InvalidOperation("An RRef can travel only as an argument or a result of an RPC.")
        if self._agent is not context.current("An RRef").dist.rpc_agent:
            # Ids start again with each `init_rpc`, so this one may now stand for another value.
            raise InvalidOperation(
                "This RRef is from before an rpc.shutdown(), which ends every reference. Fetch "
                "its value with to_here() before that, or have the owner make a new RRef."
            )
        self._copies += 1
        return _arrived, (self._owner, self._id, self._generation + 1)

    def __repr__(self) -> str:
        return f"<RRef to a value on {self._owner}>"


class RRefProxy:
    """Turns `proxy.method(x)` into a request to an `RRef`'s owner, and hands that to `send`."""

    def __init__(self, rref: RRef, send: Callable[..., Any]) -> None:
        self.__rref, self.__send = rref, send

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def method(*args: Any, **kwargs: Any) -> Any:
            self.__rref._check_creation()
            request = RpcRequest(_call_method, (self.__rref, name, args, kwargs), {})
            return self.__send(Caller(f"RRef.{name}", None), self.__rref.owner(), name, request)

        return method


def remote(
    to: Destination,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: units.Duration = UNSET,
) -> RRef:
    """Start the call that `rpc_sync` makes, but leave the result there, and return an `RRef` to it.

    It returns at once. An error of `func` is raised by the `RRef`'s `to_here` and its proxies.
    Once `timeout` has passed with no answer, they raise `Timeout`. One that began earlier waits
    for as long as its own timeout allows.
    """
    me = Caller("rpc.remote", None)
    return _start_remote(me, to, name_of(func), checked(me, func, args, kwargs), timeout=timeout)


def _start_remote(
    me: Caller, to: Destination, name: str, request: RpcRequest, *, timeout: units.Duration
) -> RRef:
    agent = Agent.of(me)
    owner, id = agent.workers.find(me, to), (agent.info.id, next(agent.numbers))
    rref = RRef.__new__(RRef)._refer(agent, owner, id, 0)
    creation = RpcRequest(_create, (rref, *request), {})
    rref._creation = in_background(start(me, owner, name, creation, timeout=timeout))
    return rref


def _arrived(owner: WorkerInfo, id: RRefId, generation: int) -> RRef:
    return RRef.__new__(RRef)._refer(Agent.of(Caller("rpc.RRef", None)), owner, id, generation)


# What runs on the owner.


@async_execution
def _create(rref: RRef, *request: Any) -> Future:
    owned = _value_of(rref)
    return invoke(*request).then(lambda made: owned._complete_with(made.value))


@async_execution
def _value_of(rref: RRef) -> Future:
    assert rref._future is not None
    return rref._future


@async_execution
def _call_method(rref: RRef, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Future:
    return invoke(getattr(rref.local_value(), name), args, kwargs)
