"""The life of a call in a folded run, where it stands for those of a whole class of ranks."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from simulators.arrays import Array
from simulators.calls import Call
from simulators.collectives.planner import CollectivePlanner, key_of
from simulators.collectives.siblings import Siblings
from simulators.collectives.timing import CollectiveSchedule, RoutedPlan
from simulators.engine import agreement
from simulators.engine.fold import Fold
from simulators.engine.mailbox import Mailbox
from simulators.engine.matching import Matcher
from simulators.engine.rendezvous import CollectiveQueue, PostedCall, Rendezvous
from simulators.errors import NotSupported, SimulatorError
from simulators.network.cluster import Cluster
from simulators.network.fabrics import Links
from simulators.network.topology import Topology
from simulators.trace.record import MESSAGE

UNEQUAL_LINKS = (
    "Some GPUs of a node have faster links than others, so the ranks that are folded together are "
    "not quite equal. Each call takes as long as it does in the slowest group, which can add a few "
    "per cent."
)


class FoldedMatcher(Matcher):
    """A `Matcher` that hears only from representatives.

    A collective starts once the representatives in its group have joined it, and is timed for the
    whole group. Its transfer carries the load of all the sibling groups, which are not simulated.
    """

    def __init__(self, fold: Fold, *arguments: Any) -> None:
        self._fold = fold
        self._mailboxes: dict[Hashable, Mailbox] = defaultdict(Mailbox)
        self._schedules: dict[Hashable, CollectiveSchedule] = {}
        self._siblings: dict[RoutedPlan, Siblings] = {}
        self._planner_of = cache(self._planner_and_siblings)
        self._route_of = cache(self._route_message)
        super().__init__(*arguments)
        if _has_unequal_links(self._topology):
            self._record.notes[UNEQUAL_LINKS] = None

    def _queue(self, members: Sequence[int]) -> CollectiveQueue:
        return CollectiveQueue(self._fold.simulated_among(members))

    # Messages.

    def _post_message(self, posted: PostedCall) -> None:
        """Match a send with the receive that is as many places further on, in the peer's class.

        In a ring of equal ranks, that is the sender's own receive from the other side.
        """
        call, representatives = posted.call, self._fold.representatives
        try:
            if call.peer is None:
                raise NotSupported("A folded run cannot receive from any rank. Give src=.")
            src, dst = (call.rank, call.peer) if call.kind == "send" else (call.peer, call.rank)
            distance = self._route_of(call.group, src, dst)[2]
        except SimulatorError as error:
            self.fail([posted], self._blame(posted, error))
            return
        mailbox = self._mailboxes[call.group, representatives[dst], call.tag, distance]
        posted.peer = representatives[call.peer]
        match = mailbox.send(posted) if call.kind == "send" else mailbox.receive(posted)
        if match:
            self._start_message(*match)

    def _start_message(self, send: PostedCall, receive: PostedCall) -> None:
        send.peer, receive.peer = send.call.peer, receive.call.peer
        receive.reply = receive.peer
        assert send.peer is not None
        ends = send.call.rank, send.peer
        self._meet(ends, send, receive, partial(self._schedule_of_message, send.call))

    def _route_message(self, group: int, src: int, dst: int) -> tuple[RoutedPlan, Array, int]:
        members = self._record.groups[group]
        pairs = self._fold.sibling_messages(members, src, dst)
        routed = RoutedPlan(MESSAGE, self._topology, self._widest(pairs))
        return routed, pairs, (members.index(dst) - members.index(src)) % len(members)

    def _schedule_of_message(self, send: Call) -> CollectiveSchedule:
        key = send.group, send.rank, send.peer, send.numel, send.dtype.itemsize
        if key not in self._schedules:
            routed, pairs, _ = self._route_of(*key[:3])
            alone = CollectiveSchedule(routed, *key[3:])
            self._schedules[key] = self._together(alone, pairs, key[1:3])
        return self._schedules[key]

    # Collectives.

    def _disagreement(self, rendezvous: Rendezvous, last: Call | None) -> SimulatorError | None:
        """One call agrees with itself, and uneven splits cannot be checked without the others'."""
        if len(rendezvous.members) == 1 or any(call.splits for call in rendezvous.calls()):
            return None
        return agreement.check_collective(rendezvous, last)

    def _schedule_of_collective(self, rendezvous: Rendezvous) -> CollectiveSchedule:
        calls = rendezvous.calls()
        call, members = calls[0], self._record.groups[calls[0].group]
        splits = tuple(np.concatenate(each.splits).tobytes() for each in calls if each.splits)
        key = call.group, call.kind, key_of(call.algorithm), call.peer, call.numel, call.dtype
        if splits and call.storage != "meta":
            raise NotSupported("A folded all-to-all of uneven sizes takes tensors on 'meta' only.")
        if (key, splits) in self._schedules:
            return self._schedules[key, splits]
        if call.peer is not None and self._fold.representatives[call.peer] != call.peer:
            raise NotSupported(
                f"Its root, rank {call.peer}, is folded into a rank that is not the root. Use the "
                "group's first rank as the root, or run without fold=."
            )
        (planner, groups), numel, edges = self._planner_of(call.group), call.numel, None
        if call.kind == "all_to_all":
            sent = self._sent_splits(calls, members)
            numel, edges = int(sent.sum()), np.append(0, np.cumsum(sent)) if splits else None
        kind = "all_reduce" if call.kind == "barrier" else call.kind
        root = 0 if call.peer is None else members.index(call.peer)
        alone = planner.schedule(kind, call.algorithm, root, numel, call.dtype.itemsize, edges)
        schedule = self._schedules[key, splits] = self._together(alone, groups, members)
        return schedule

    def _sent_splits(self, calls: Sequence[Call], members: Sequence[int]) -> Array:
        """Return what each member sends to each in an all-to-all.

        A rank deals its elements out in the same proportions as its representative does. How many
        it has follows from what the representative receives from it.
        """
        size, by_rank, rows = len(members), {call.rank: call for call in calls}, []
        for place, member in enumerate(members):
            call = by_rank[self._fold.representatives[member]]
            sends, receives = call.splits or [np.full(size, call.numel // size)] * 2
            from_itself = receives[members.index(call.rank)]
            rows.append(sends * receives[place] // from_itself if from_itself else sends)
        return np.array(rows)

    def _planner_and_siblings(self, group: int) -> tuple[CollectivePlanner, Array]:
        groups = self._fold.siblings(self._record.groups[group])
        return CollectivePlanner(self._topology, self._widest(groups)), groups

    # Both.

    def _widest(self, groups: Array) -> tuple[int, ...]:
        """Return the first sibling on the most nodes, which is the slowest and sets the pace."""
        nodes = np.sort(groups // self._topology.gpus_per_node)
        return tuple(groups[np.count_nonzero(np.diff(nodes), axis=1).argmax()].tolist())

    def _together(
        self, alone: CollectiveSchedule, groups: Array, members: Any
    ) -> CollectiveSchedule:
        if alone.routed not in self._siblings:
            self._siblings[alone.routed] = Siblings(alone.routed, groups)
        schedule = self._siblings[alone.routed].together(alone)
        schedule.members = members
        return schedule


def _has_unequal_links(topology: Topology) -> bool:
    node = topology.fabric.node if isinstance(topology.fabric, Cluster) else topology.fabric
    cables = node.links if isinstance(node, Links) else ()
    return len({speed for a, b, speed, _ in cables if type(a) is type(b) is int}) > 1
