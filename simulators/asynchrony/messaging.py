"""The messages between a server, on rank 0, and its workers.

`dist` cannot wait for whichever of several receives ends first, and one receive from any rank
would make everybody queue behind a slow link. So each worker has a receive of its own for its
pushes, and sends a tiny notice once one has arrived. The server waits for anybody's notice.

Both ends hear of a message that fails on its way. The worker tries again at once, and waits there
until the server next polls its receives and does so too. So a cut link makes neither end spin.

A worker that gives a step up sends only a notice, which no poll could make up for. So it repeats
that until it is answered, and the notice says which pull it is about.
"""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from simulators import context, dist
from simulators.errors import ChannelClosed, NoConnection, SizeMismatch, Timeout, TransportError

SERVER = 0
PULL, PUSH, NOTIFY, CANCEL = range(4)  # tags
INSTANT = 1e-9  # a wait that only polls, since a timeout of 0 means none
TRANSIENT_ERRORS = (
    NoConnection,
    SizeMismatch,
    TransportError,
)  # after which a message can be sent again

Receive = tuple[dist.Work, Any]
Send = tuple[dist.Work, Any, int]  # with its message and tag


class StepCancelled(Exception):
    """The server has no more use for the step that this worker is on."""


class ServerChannel:
    """The server's end of its connections to the workers.

    No method waits for good, whatever has become of a worker. `like` is a vector of the shape and
    dtype of the weights.
    """

    def __init__(self, workers: Iterable[int], like: Any) -> None:
        self._like = np.zeros_like(like)
        self._pushes = {worker: _receive(like, worker, PUSH) for worker in workers}
        self._notices = deque(_receive(_notice(), None, NOTIFY) for _ in self._pushes)
        self._sent: dict[int, list[Send]] = {worker: [] for worker in self._pushes}
        self._pulls = dict.fromkeys(self._pushes, 0)

    def send(self, worker: int, weights: Any, go_on: bool = True) -> None:
        """Answer a worker's pull. An extra last element tells it whether to go on."""
        self._pulls[worker] += 1
        message = np.empty(len(weights) + 1, weights.dtype)
        message[:-1], message[-1] = weights, go_on
        self._sent[worker].append(_send(message, worker, PULL))

    def cancel(self, worker: int) -> None:
        """Tell a worker to give up the step that it began after its latest pull."""
        self._sent[worker].append(_send(np.array([self._pulls[worker]]), worker, CANCEL))

    def collect(self, deadline: float) -> list[tuple[int, Any]]:
        """Wait for a push or the deadline, and return the pushes that have come.

        Each is a worker and its update, which is None for a step that was given up.
        """
        if context.now() >= deadline:
            return self._poll_all()
        notice, says = self._notices[0]
        try:
            notice.wait(deadline - context.now())
        except Timeout:
            return self._poll_all()
        except ChannelClosed as error:  # the notice's sender has crashed
            self._next_notice()
            if len(error.ranks) == len(self._pushes):  # and no notice can ever come again
                context.compute(max(deadline - context.now(), INSTANT))
            return []
        except TRANSIENT_ERRORS:  # the next poll finds the push
            self._next_notice()
            return []
        self._next_notice()
        worker = notice.source_rank()
        gave_up = says[0] == _notice(given_up=self._pulls[worker])[0]
        # A push comes first, since the notice itself may have had a bit flipped.
        return self._take(worker) or ([(worker, None)] if gave_up else [])

    def close(self, deadline: float) -> None:
        """Tell all workers to stop, and give busy ones until the deadline to hear it."""
        for worker in self._sent:
            self.send(worker, self._like, go_on=False)
        for sent in self._sent.values():
            for work, _, _ in sent:
                _wait_until(deadline if work is sent[-1][0] else 0, work)
        for work, _ in [*self._pushes.values(), *self._notices]:
            _wait_until(0, work)

    def _poll_all(self) -> list[tuple[int, Any]]:
        """Poll each worker's receive, since its notice may be lost or held up.

        Receives of notices that a later one has overtaken are given up.
        """
        arrived = (place for place, (notice, _) in enumerate(self._notices) if _has_ended(notice))
        for _ in range(next(arrived, 0)):
            _wait_until(0, self._next_notice())
        return [push for worker in self._pushes for push in self._take(worker)]

    def _next_notice(self) -> dist.Work:
        self._notices.append(_receive(_notice(), None, NOTIFY))
        return self._notices.popleft()[0]

    def _take(self, worker: int) -> list[tuple[int, Any]]:
        work, push = self._pushes[worker]
        if has_ended := _has_ended(work):
            self._pushes[worker] = _receive(self._like, worker, PUSH)
        self._resend_failed(worker)
        return [(worker, push)] if has_ended and not _has_failed(work) else []

    def _resend_failed(self, worker: int) -> None:
        """Forget the messages that have reached a worker, and send those again that failed."""
        sent, self._sent[worker] = self._sent[worker], []
        for work, message, tag in sent:
            if not _has_ended(work):
                self._sent[worker].append((work, message, tag))
            elif _has_failed(work):
                self._sent[worker].append(_send(message, worker, tag))


class WorkerChannel:
    """A worker's end of its connection to the server."""

    def __init__(self, like: Any, repeat_after: float) -> None:
        self._repeat_after, self._has_given_up = repeat_after, False
        self._message, self._pulls = np.empty(len(like) + 1, like.dtype), 0
        self._cancel: Receive | None = None

    def pull(self) -> Any:
        """Wait for the server's weights and return them, or None when training is over."""
        _retry(self._recv_and_remind if self._has_given_up else dist.recv, self._message, PULL)
        self._pulls += 1
        return self._message[:-1] if self._message[-1] else None

    def push(self, update: Any) -> None:
        """Send an update and then its notice. For a step that was given up, pass None."""
        self._has_given_up = update is None
        if update is not None:
            _retry(dist.send, update, PUSH)
        self._notify()

    def check_for_cancel(self) -> None:
        """Raise `StepCancelled` if the server has cancelled the present step."""
        work, pull = self._cancel = self._cancel or _receive(np.zeros(1, int), SERVER, CANCEL)
        if _has_ended(work):
            self._cancel = None
            # One for an earlier pull has crossed with the push, and is out of date.
            if not _has_failed(work) and pull[0] == self._pulls:
                raise StepCancelled

    def close(self) -> None:
        """Give up the receive that still waits for a cancellation."""
        if self._cancel:
            _wait_until(0, self._cancel[0])

    def _notify(self) -> None:
        with suppress(*TRANSIENT_ERRORS):
            dist.send(_notice(self._pulls if self._has_given_up else None), SERVER, tag=NOTIFY)

    def _recv_and_remind(self, buffer: Any, source: int, tag: int) -> None:
        answer = dist.irecv(buffer, source, tag=tag)
        while True:
            with suppress(Timeout):
                answer.wait(self._repeat_after)
                return
            self._notify()


def _notice(given_up: int | None = None) -> Any:
    """Return one byte, which is 0 after a push, and otherwise counts the pulls round and round."""
    return np.array([0 if given_up is None else 1 + given_up % 255], np.uint8)


def _receive(like: Any, source: int | None, tag: int) -> Receive:
    buffer = np.zeros(len(like), like.dtype)
    return dist.irecv(buffer, source, tag=tag), buffer


def _send(message: Any, worker: int, tag: int) -> Send:
    return dist.isend(message, worker, tag=tag), message, tag


def _retry(call: Callable[..., Any], buffer: Any, tag: int) -> None:
    while True:
        with suppress(*TRANSIENT_ERRORS):
            call(buffer, SERVER, tag=tag)
            return


def _wait_until(deadline: float, work: dist.Work) -> None:
    with suppress(Timeout, ChannelClosed, *TRANSIENT_ERRORS):
        work.wait(max(deadline - context.now(), INSTANT))


def _has_ended(work: dist.Work) -> bool:
    """Return whether a message has arrived, or has failed in a way that allows a retry."""
    try:
        return work.is_completed()
    except ChannelClosed:
        return False
    except TRANSIENT_ERRORS:
        return True


def _has_failed(work: dist.Work) -> bool:
    """Return whether a message that has ended must be sent again."""
    try:
        work.wait()
    except TRANSIENT_ERRORS:
        return True
    return False
