"""One rank's end of RPC: it sends requests, and its worker threads serve those of others."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from simulators import units
from simulators.calls import Call
from simulators.dist.caller import Caller, ProcessGroup
from simulators.errors import InvalidOperation, SimulatorError
from simulators.futures import Future
from simulators.rpc.channel import RpcChannel
from simulators.rpc.functions import invoke
from simulators.rpc.ownership import Ownership, Release
from simulators.rpc.packing import Packet, pack
from simulators.rpc.workers import WorkerDirectory, WorkerInfo
from simulators.runtime.call_buffers import CallBuffers
from simulators.runtime.source_lines import without_our_frames

REQUESTS = 0  # the tag of all requests. Each reply has a tag of its own.
UNSET = -1.0  # as a timeout, that of the options


class RpcRequest(NamedTuple):
    """A call for another rank to make."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class RpcMessage(NamedTuple):
    """A request or a reply. The packet of a reply holds a value and an error, or None for one."""

    reply_tag: int
    releases: list[Release]
    packet: Packet


class Agent:
    """The state of RPC on one rank, from `init_rpc` until `shutdown`.

    Each worker thread is a task of the rank that receives a request, runs it, and sends the reply.
    While all of them wait inside handlers, further requests stay with their senders.

    Attributes:
        started: How many requests this rank has sent.
    """

    def __init__(
        self, me: Caller, group: ProcessGroup, workers: WorkerDirectory, timeout: float
    ) -> None:
        self.group, self.workers, self._timeout = group, workers, timeout
        self.info, self.ownership = workers.find(me, me.rank.rank), Ownership(me.rank.rank)
        self.numbers = itertools.count(REQUESTS + 1)  # for tags and for references
        self.started = self._ended = 0
        self._rank, self._line, self._channel = me.rank, me.line, RpcChannel(group._id, me.rank)
        self._all_ended, self._closed = Future(), Future()
        self._rank.tasks.start(
            self._closed.wait,
            f"returned without rpc.shutdown(), after the init_rpc at {me.line}. Every rank must "
            "call it last, since others may still need this one to serve them.",
        )

    @classmethod
    def of(cls, me: Caller) -> "Agent":
        """Return the calling rank's agent."""
        if not isinstance(agent := me.rank.dist.rpc_agent, cls):
            raise InvalidOperation(
                f"{me} needs RPC to be running. Call rpc.init_rpc(name) first, on every rank, and "
                "rpc.shutdown() last."
            )
        return agent

    # Calling.

    def request(
        self, me: Caller, to: WorkerInfo, name: str, request: RpcRequest, timeout: units.Duration
    ) -> Callable[[], Any]:
        """Send a request, and return a function that waits for its result."""
        limit = self._timeout if timeout in (UNSET, None) else limit_of(timeout)
        packet, tag = pack(tuple(request), f"The arguments of {me}"), next(self.numbers)
        reply = self._channel.describe("recv_reply", name, to.id, tag, me.line)
        reply.timeout = limit
        receive = self._channel.receive(reply)
        call = self._channel.describe("send_request", name, to.id, REQUESTS, me.line)
        call.reply_call = reply.index
        self._send(call, tag, packet)
        self.started += 1
        return partial(self._result, to, receive)

    def wait_for_all_replies(self) -> None:
        """Block until none of this rank's requests is under way."""
        while self._ended < self.started:
            self._all_ended = Future()
            self._all_ended.wait()

    def _result(self, to: WorkerInfo, receive: CallBuffers) -> Any:
        call = receive.call
        try:
            reply = self._wait(receive)
        finally:
            self._ended += 1
            if self._ended == self.started and not self._all_ended._is_done:
                self._all_ended.set_result(None)
        if reply is None:
            raise InvalidOperation(
                f"The {call.title} at {call.line} had no reply yet when its rank called "
                "rpc.shutdown(graceful=False). Wait for it first."
            )
        value, error = reply[1].packet.unpack()
        if error is None:
            return value
        error.add_note(
            f"It came from {to}, in the {call.title} of rank {call.rank} at {call.line}."
        )
        raise error

    # Serving.

    def add_thread(self) -> None:
        """Start a worker thread. Its receive is posted now, so a request can arrive at any time."""
        self._rank.tasks.start(partial(self._serve, self._listen()), None)

    def close(self) -> None:
        """Stop serving, and give up the requests that are under way."""
        self._closed.set_result(None)
        self._channel.close()
        self._rank.tasks.catch_up()

    def _listen(self) -> CallBuffers:
        call = self._channel.describe("recv_request", None, None, REQUESTS, self._line)
        return self._channel.receive(call)

    def _serve(self, receive: CallBuffers) -> None:
        while True:
            try:
                request = self._wait(receive)
            except SimulatorError:  # it is for the program, which waits for a future in vain
                self.add_thread()
                raise
            if request and not self._closed._is_done:
                self._handle(*request)
            if self._closed._is_done:
                return
            receive = self._listen()

    def _handle(self, send: Call, message: RpcMessage) -> None:
        with self._rank.span(f"serve {send.name}"):
            try:
                outcome = invoke(*message.packet.unpack())
            except Exception as error:
                (outcome := Future()).set_exception(error)
        outcome.add_done_callback(partial(self._reply, send, message.reply_tag))

    def _reply(self, request: Call, tag: int, outcome: Future) -> None:
        packet = _packed_reply(outcome._value, outcome._error, f"The result of {request.name}")
        call = self._channel.describe("send_reply", request.name, request.rank, tag, self._line)
        self._send(call, tag, packet)

    # Both.

    def _send(self, call: Call, tag: int, packet: Packet) -> None:
        assert call.peer is not None
        message = RpcMessage(tag, self.ownership.take_reports(call.peer), packet)
        self._channel.send(call, message, packet.nbytes)

    def _wait(self, receive: CallBuffers) -> tuple[Call, RpcMessage] | None:
        if arrived := self._channel.wait(receive):
            for release in arrived[1].releases:
                self.ownership.release(self.info.id, release)
        return arrived


def limit_of(timeout: units.Duration) -> float:
    """Return a timeout in seconds. As in PyTorch, 0 means none."""
    return units.seconds(timeout, "timeout") or float("inf")


def _packed_reply(value: Any, error: BaseException | None, what: str) -> Packet:
    if error is not None:
        error.__traceback__ = without_our_frames(error.__traceback__, keep_innermost=True)
    try:
        return pack((value, error), what)
    except Exception as failure:
        if error is None:
            return pack((None, failure), what)
        # Its text and its traceback can travel, although it cannot.
        stand_in = RuntimeError(f"{type(error).__name__}: {error}")
        return pack((None, stand_in.with_traceback(error.__traceback__)), what)
