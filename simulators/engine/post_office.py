"""Taking each send and receive to the queue in which it finds its partner."""

from collections import defaultdict
from collections.abc import Callable

from simulators.engine.clock import Clock, Priority
from simulators.engine.inbox import Inbox
from simulators.engine.mailbox import Mailbox
from simulators.engine.rendezvous import PostedCall


class PostOffice:
    """All the queues of a run: a `Mailbox` for the calls of `dist`, and an `Inbox` for MPI's.

    `on_match` is called with each send and the receive or probe that it has met.
    """

    def __init__(self, clock: Clock, on_match: Callable[[PostedCall, PostedCall], None]) -> None:
        self._clock, self._on_match = clock, on_match
        self._mailboxes: dict[tuple[int, int | None, object], Mailbox] = defaultdict(Mailbox)
        self._inboxes: dict[tuple[int, int | None], Inbox] = defaultdict(Inbox)

    def post(self, posted: PostedCall, again: bool = False) -> None:
        """Post a call. A receive whose message was lost is posted `again`, first in line."""
        call = posted.call
        is_send = call.kind == "send"
        destination = call.peer if is_send else call.rank
        if call.like_mpi:
            inbox = self._inboxes[call.group, destination]
            for pair in inbox.send(posted) if is_send else inbox.receive(posted, again):
                self._on_match(*pair)
            return
        mailbox = self._mailboxes[call.group, destination, call.channel]
        if is_send:
            match = mailbox.send(posted)
        else:
            match = mailbox.receive_again(posted) if again else mailbox.receive(posted)
        if match:
            self._on_match(*match)
        if mailbox.undecided:
            self._clock.at(self._clock.now, Priority.MATCH, self._decide_receives, mailbox)

    def _decide_receives(self, mailbox: Mailbox) -> None:
        for match in mailbox.decide():
            self._on_match(*match)
