"""The life of a call in a folded run, where it stands for those of a whole class of ranks."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from simulators.arrays import Array
from simulators.calls import Call
from simulators.collectives.planner import CollectivePlanner, key_of
from simulators.collectives.siblings import Siblings, slowest_of
from simulators.collectives.timing import CollectiveSchedule, RoutedPlan
from simulators.engine import agreement
from simulators.engine.fold import Fold
from simulators.engine.mailbox import Mailbox
from simulators.engine.matching import Matcher
from simulators.engine.rendezvous import CollectiveQueue, PostedCall, Rendezvous
from simulators.errors import NotSupported, SimulatorError
from simulators.network.cluster import Cluster
from simulators.network.fabrics import Links, Torus
from simulators.network.topology import Topology
from simulators.trace.record import MESSAGE

UNEQUAL_LINKS = (
    "The groups that are folded together are not quite equal, since some have other links than the "
    "rest. Each call takes as long as in the slowest group, so times are less exact than unfolded."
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
        self._planners_of = cache(self._planners_and_siblings)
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
        mailbox = self._mailboxes[call.group, representatives[dst], call.channel, distance]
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
            self._schedules[key] = self._together([(alone, pairs)], key[1:3])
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
        numel, edges = call.numel, None
        if call.kind == "all_to_all":
            sent = self._sent_splits(calls, members)
            numel, edges = int(sent.sum()), np.append(0, np.cumsum(sent)) if splits else None
        kind = "all_reduce" if call.kind == "barrier" else call.kind
        root = 0 if call.peer is None else members.index(call.peer)
        request = kind, call.algorithm, root, numel, call.dtype.itemsize, edges
        kinds = [
            (planner.schedule(*request), own) for planner, own in self._planners_of(call.group)
        ]
        schedule = self._schedules[key, splits] = self._together(kinds, members)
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

    def _planners_and_siblings(self, group: int) -> list[tuple[CollectivePlanner, Array]]:
        """Sort a group's siblings by where they cross from one node to the next.

        Groups of 3 on nodes of 8 are of three kinds, and each kind needs a plan of its own.
        """
        groups = self._fold.siblings(self._record.groups[group])
        crossings = np.diff(groups // self._topology.gpus_per_node) != 0
        kind_of = np.unique(np.packbits(crossings, axis=1), axis=0, return_inverse=True)[1].ravel()
        kinds = [groups[kind_of == kind] for kind in range(kind_of.max() + 1)]
        if len(kinds) > 1:
            self._record.notes[UNEQUAL_LINKS] = None
        return [(CollectivePlanner(self._topology, tuple(own[0].tolist())), own) for own in kinds]

    # Both.

    def _widest(self, groups: Array) -> tuple[int, ...]:
        """Return the first sibling on the most nodes, which is the slowest and sets the pace."""
        nodes = np.sort(groups // self._topology.gpus_per_node)
        return tuple(groups[np.count_nonzero(np.diff(nodes), axis=1).argmax()].tolist())

    def _together(
        self, kinds: Sequence[tuple[CollectiveSchedule, Array]], members: Any
    ) -> CollectiveSchedule:
        """Return the schedule of all siblings, from that of one group of each kind."""
        for alone, groups in kinds:
            if alone.routed not in self._siblings:
                self._siblings[alone.routed] = Siblings(alone.routed, groups)
        schedule = slowest_of([(self._siblings[alone.routed], alone) for alone, _ in kinds])
        schedule.members = members
        return schedule


def _has_unequal_links(topology: Topology) -> bool:
    node = topology.fabric.node if isinstance(topology.fabric, Cluster) else topology.fabric
    if isinstance(node, Torus):
        return len(node.shape) > 1
    cables = node.links if isinstance(node, Links) else ()
    return len({speed for a, b, speed, _ in cables if type(a) is type(b) is int}) > 1
