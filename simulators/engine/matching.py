"""The life of a call: it meets its partners, crosses the network, and is written down."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from simulators.calls import WORLD, Call
from simulators.collectives.planner import CollectivePlanner
from simulators.collectives.timing import CollectiveSchedule
from simulators.engine import aborts, agreement
from simulators.engine.clock import Clock
from simulators.engine.crashes import Crashes
from simulators.engine.drift import drifts
from simulators.engine.faulty_network import FaultyFlow, FaultyNetwork
from simulators.engine.network import Network
from simulators.engine.post_office import PostOffice
from simulators.engine.protocol import Host
from simulators.engine.recording import Recorder
from simulators.engine.rendezvous import (
    CollectiveQueue,
    Communicator,
    PostedCall,
    Rendezvous,
    creators_of,
)
from simulators.engine.schedules import MessageSchedules, schedule_of_collective
from simulators.engine.storage import StorageSchedule
from simulators.engine.store import KeyValueStore
from simulators.errors import SimulatorError, UnsupportedOp
from simulators.network.topology import Topology
from simulators.trace.record import Record, Stuck


class Mismatch(NamedTuple):
    """Calls that met and disagreed, grouped by what they asked for."""

    time: float
    sides: list[Stuck]


class Matcher:
    """Sees each call through, from when it is posted until it has succeeded or failed.

    A call first waits for its partners: a collective in its group's `CollectiveQueue`, and a send
    or a receive in the `PostOffice`. Together they form a `Rendezvous`. If they agree, their
    transfer is launched on the `Network`. When it arrives, the host moves the values, and
    `on_finish` is told of each call.
    """

    def __init__(
        self,
        clock: Clock,
        host: Host,
        topology: Topology,
        world_size: int,
        record: Record,
        on_finish: Callable[[PostedCall], None],
    ) -> None:
        self._clock, self._host, self._topology = clock, host, topology
        self._record, self._recorder, self._on_finish = record, Recorder(record, clock), on_finish
        self.network = Network(clock)
        self.faulty_network: FaultyNetwork | None = None  # in a run with faults
        self.last_mismatch: Mismatch | None = None
        self.blamed_at: dict[int, float] = {}  # when an error last named each rank as its place
        self._groups: list[Communicator] = []
        self._crashes = Crashes(self._groups)
        self.crashed = self._crashes.times
        self._new_groups: dict[tuple[int, ...], CollectiveQueue] = {}  # by their creators
        self._post_office = PostOffice(clock, self._start_message)
        self._message_schedules = MessageSchedules(topology)
        self._store = KeyValueStore()
        self._class_size = record.class_sizes()
        self._writes: dict[int, PostedCall] = {}  # each rank's latest in the background
        self._commit_after: dict[PostedCall, PostedCall] = {}  # by the write that is under way
        self._add_group(range(world_size))

    def post(self, posted: PostedCall) -> None:
        """Take a call that a rank has just made."""
        call = posted.call
        group = self._groups[call.group]
        if self.crashed and self._crashes.prevent(posted):
            self.fail([posted], self._crashes.error(posted))
        elif call.request:
            for answered in self._store.serve(posted):
                self._finish(answered, succeeded=True)
        elif call.kind == "new_group":
            self._post_new_group(posted)
        elif call.kind in ("write", "read"):
            self._start_access(posted)
        elif group.aborted_by:
            self.fail([posted], aborts.of_later_call(call, group.aborted_by))
        elif call.is_message:
            self._post_message(posted)
        elif call.kind == "commit":
            self._post_commit(posted)
        elif group.collectives.join(posted).complete:
            self._start_next_collective(group)

    def cancel(self, posted: PostedCall) -> None:
        """Take back a message's call, unless it has found its partner."""
        if not (posted.finished or posted.rendezvous):
            self._finish(posted, succeeded=True)

    # What one member can do to its whole group.

    def timeout_of(self, call: Call) -> float:
        """Return how long a call may wait, as things are now."""
        changed = self._groups[call.group].timeout
        return call.timeout if changed is None or call.has_own_timeout else changed

    def set_timeout(self, posted: PostedCall) -> None:
        """Make this call's timeout that of its group."""
        self._groups[posted.call.group].timeout = posted.call.timeout
        self._finish(posted, succeeded=True)

    def abort_group(self, posted: PostedCall, unfinished: Iterable[PostedCall]) -> None:
        """Fail the calls that are pending on this call's group, and those that are yet to come."""
        call = posted.call
        group = self._groups[call.group]
        error = aborts.on_purpose(call, self._record.groups[call.group])
        group.aborted_by = group.aborted_by or error
        for each in unfinished:
            if each.call.group == call.group and each.call.is_on_group and not each.finished:
                self.abort(each, aborts.of_pending_call(each.call, error))
        self._finish(posted, succeeded=True)

    # Calls that fail.

    def fail(self, calls: Iterable[PostedCall], error: SimulatorError | None) -> None:
        """End calls that have moved nothing. With no error, the run or their rank ended first."""
        for posted in calls:
            posted.reply = None if posted.call.rank in self.crashed else error
            if posted.reply and posted.rendezvous and posted.call.is_listening:
                self._receive_again(posted)  # only its sender knows of a request that failed
            else:
                self._finish(posted)

    def abort(self, posted: PostedCall, error: SimulatorError, with_group: bool = True) -> None:
        """Fail a call and those that are tied to it. As in NCCL, its group is then unusable."""
        group = self._groups[posted.call.group]
        aborted = [posted.rendezvous] if posted.rendezvous else []
        if posted.call.kind == "new_group":
            del self._new_groups[creators_of(posted.call)]
        elif posted.call.is_on_group:
            if with_group and not posted.call.is_rpc and not group.aborted_by:
                group.aborted_by = error
            if posted.rendezvous in group.collectives.open:  # those queued behind it fail too
                aborted = list(group.collectives.open)
                group.collectives.open.clear()
            if with_group:  # a commit could never meet the members that come to it later
                aborted += [each for each in group.commits.open if each not in aborted]
                group.commits.open.clear()
        for rendezvous in aborted:
            if isinstance(rendezvous.flow, FaultyFlow):
                assert self.faulty_network
                self.faulty_network.abort(rendezvous.flow)
            elif rendezvous.flow:
                self.network.abort(rendezvous.flow)
        calls = [each for one in aborted for each in one.in_order() if not each.finished]
        self.fail(calls if posted.rendezvous else [posted, *calls], error)

    def abort_and_blame(self, posted: PostedCall, error: SimulatorError) -> None:
        """Abort with an error that names this call's rank, so that it is the one to end the run."""
        self.blamed_at[posted.call.rank] = self._clock.now
        self.abort(posted, error)

    def crash(self, rank: int, unfinished: Iterable[PostedCall]) -> None:
        """Fail the calls of a rank that has crashed, and those that need it. The rest go on."""
        self._crashes.add(rank, self._clock.now)
        for posted in unfinished:
            if not posted.finished and (posted.call.rank == rank or self._crashes.prevent(posted)):
                self.abort(posted, self._crashes.error(posted), with_group=False)

    def blame_crashes(self, stuck: Iterable[PostedCall]) -> bool:
        """Fail the stuck calls whose groups have lost a rank, and return whether there were any."""
        calls = [
            posted
            for posted in stuck
            if posted.call.kind != "new_group" and self._groups[posted.call.group].dead
        ]
        for posted in calls:
            if not posted.finished:
                self.abort(posted, self._crashes.error(posted, directly=False), with_group=False)
        return bool(calls)

    def abort_a_mismatch(self) -> bool:
        """Fail an incomplete collective whose calls so far disagree, and return whether one did.

        Calls are otherwise compared when the last arrives, which in a deadlock it never will.
        """
        for queue in self._new_groups.values():
            if queue.open and (error := agreement.check_new_group(queue.open[0])):
                self._reject(queue.open[0], error)
                return True
        for queue in (group.collectives for group in self._groups):
            if queue.open and (error := self._disagreement(queue.open[0], queue.last_agreed)):
                self._reject(queue.open[0], error)
                return True
        return False

    def _reject(self, rendezvous: Rendezvous, error: SimulatorError) -> None:
        """Abort calls that have met and disagree."""
        first, sides = rendezvous.in_order()[0], agreement.sides(rendezvous.calls())
        self.last_mismatch = Mismatch(self._clock.now, sides)
        if not first.call.is_message and (drift := drifts(self._record).get(first.call.group)):
            error.message += f"\n{drift.story}"
        self.abort(first, error)

    def _abort_transfer(self, rendezvous: Rendezvous, error: SimulatorError) -> None:
        """Both ends of a message hear that it failed, so their group is still in step."""
        first = rendezvous.in_order()[0]
        self.abort(first, self._blame(first, error), with_group=not first.call.is_message)

    def _blame(self, posted: PostedCall, error: SimulatorError) -> SimulatorError:
        call = posted.call
        error.message = f"{call.op} on rank {call.rank} at {call.line}: {error.message}"
        self.blamed_at[call.rank] = self._clock.now
        return error

    # Calls find their partners.

    def _queue(self, members: Sequence[int]) -> CollectiveQueue:
        return CollectiveQueue(members)

    def _post_message(self, posted: PostedCall) -> None:
        self._post_office.post(posted)

    def _add_group(self, members: Sequence[int]) -> int:
        planner = CollectivePlanner(self._topology, members)
        self._groups.append(Communicator(self._queue(members), self._queue(members), planner))
        self._record.groups.append(members)
        return len(self._groups) - 1

    def _post_new_group(self, posted: PostedCall) -> None:
        """Making a group is a collective too, but one that takes no time."""
        creators = creators_of(posted.call)
        if creators not in self._new_groups:
            self._new_groups[creators] = self._queue(creators or self._record.groups[WORLD])
        queue = self._new_groups[creators]
        if not (rendezvous := queue.join(posted)).complete:
            return
        if error := agreement.check_new_group(rendezvous):
            self._reject(rendezvous, error)
            return
        queue.open.popleft()
        number = self._add_group(posted.call.members)
        if posted.call.op == "shrink_group":
            self._groups[number].timeout = self._groups[posted.call.group].timeout
        for each in rendezvous.in_order():
            each.reply = number
            self._finish(each, succeeded=True)

    # The storage.

    def _start_access(self, posted: PostedCall) -> None:
        call = posted.call
        if not call.blocking:
            self._writes[call.rank] = posted
        posted.rendezvous = alone = Rendezvous((call.rank,), posted={call.rank: posted})
        storage, ranks = self._topology.storage, self._class_size(call.rank)
        self._launch(alone, partial(StorageSchedule, storage, call, ranks))

    def _end_access(self, posted: PostedCall) -> None:
        self._finish(posted, succeeded=True)
        if (commit := self._commit_after.pop(posted, None)) and not commit.finished:
            self.post(commit)

    def _post_commit(self, posted: PostedCall) -> None:
        """A commit meets those of the other members once its own rank's write has ended."""
        queue, write = self._groups[posted.call.group].commits, self._writes[posted.call.rank]
        if not write.finished:
            self._commit_after[write] = posted
        elif (rendezvous := queue.join(posted)).complete:
            queue.open.popleft()
            error = self._host.commit(rendezvous.members[0])
            for each in rendezvous.in_order():
                each.reply = error
                self._finish(each, succeeded=not error)

    # Transfers start and arrive.

    def _start_message(self, send: PostedCall, receive: PostedCall) -> None:
        ends = send.call.rank, receive.call.rank
        receive.peer, receive.reply = ends[0], send.call if send.call.has_any_size else ends[0]
        if receive.call.kind == "probe" or ends[0] == ends[1]:  # nothing crosses the network
            for each in (receive,) if receive.call.kind == "probe" else (send, receive):
                self._finish(each, succeeded=True)
            return
        self._meet(ends, send, receive, partial(self._message_schedules.of, ends, send.call))

    def _meet(
        self,
        ends: tuple[int, int],
        send: PostedCall,
        receive: PostedCall,
        plan: Callable[[], CollectiveSchedule],
    ) -> None:
        arrivals = [(ends[0], send), (ends[1], receive)]
        in_order = arrivals if send.call.time <= receive.call.time else arrivals[::-1]
        send.rendezvous = receive.rendezvous = rendezvous = Rendezvous(ends, posted=dict(in_order))
        if not send.call.has_any_size and (
            error := agreement.check_message(send.call, receive.call)
        ):
            self._reject(rendezvous, error)
        else:
            self._launch(rendezvous, plan)

    def _start_next_collective(self, group: Communicator) -> None:
        """A group runs its collectives one at a time, in order."""
        queue = group.collectives
        if not queue.open or not (rendezvous := queue.open[0]).complete or rendezvous.flow:
            return
        if error := self._disagreement(rendezvous, queue.last_agreed):
            self._reject(rendezvous, error)
        else:
            queue.last_agreed = rendezvous.posted[rendezvous.members[0]].call
            self._launch(rendezvous, partial(self._schedule_of_collective, rendezvous))

    def _disagreement(self, rendezvous: Rendezvous, last: Call | None) -> SimulatorError | None:
        return agreement.check_collective(rendezvous, last)

    def _schedule_of_collective(self, rendezvous: Rendezvous) -> CollectiveSchedule:
        group = rendezvous.posted[rendezvous.members[0]].call.group
        return schedule_of_collective(self._groups[group].planner, rendezvous)

    def _launch(self, rendezvous: Rendezvous, plan: Callable[[], CollectiveSchedule]) -> None:
        on_arrival = partial(self._on_arrival, rendezvous)
        try:
            if self.faulty_network:
                dtype, on_failure = (
                    rendezvous.calls()[0].dtype,
                    partial(self._abort_transfer, rendezvous),
                )
                rendezvous.flow = self.faulty_network.launch(plan(), dtype, on_arrival, on_failure)
            else:
                rendezvous.flow = self.network.launch(plan(), on_arrival)
        except UnsupportedOp as error:  # no such plan for these ranks, which all hear so together
            calls = rendezvous.in_order()
            self.fail(calls, self._blame(calls[0], error))
            self._end_collective(calls[0].call.group)
        except SimulatorError as error:  # there is no route
            self._abort_transfer(rendezvous, error)

    def _on_arrival(self, rendezvous: Rendezvous) -> None:
        flow, members = rendezvous.flow, rendezvous.in_order()
        assert flow
        calls, sample = [posted.call for posted in members], None
        if calls[0].is_storage:
            self._end_access(*members)
            return
        if isinstance(flow, FaultyFlow) and flow.is_lost:
            self._lose_message(*members)
            return
        if not (isinstance(flow, FaultyFlow) and flow.corruptions):
            keep = self._recorder.wants_a_sample(flow.schedule)
            sample = self._host.deliver(calls, flow.schedule, keep)
        elif error := self._host.deliver_corrupted(calls, flow.schedule, flow.corruptions):
            self._abort_transfer(rendezvous, error)
            return
        transfer = self._recorder.add_transfer(flow, sample)
        moved = None if calls[0].is_message else (flow.start, self._clock.now)
        for posted in members:
            posted.moved = moved
            self._finish(posted, succeeded=True, transfer=transfer)
        if not calls[0].is_message:
            self._end_collective(calls[0].group)

    def _lose_message(self, send: PostedCall, receive: PostedCall) -> None:
        """The sender thinks that its message has arrived, and the receiver goes on waiting."""
        self._finish(send, succeeded=True)
        self._receive_again(receive)

    def _receive_again(self, receive: PostedCall) -> None:
        receive.rendezvous, receive.peer, receive.reply = None, receive.call.peer, None
        self._post_office.post(receive, again=True)

    def _end_collective(self, group: int) -> None:
        self._groups[group].collectives.open.popleft()
        self._start_next_collective(self._groups[group])

    def _finish(
        self, posted: PostedCall, succeeded: bool = False, transfer: int | None = None
    ) -> None:
        self._recorder.add_call(posted, succeeded, transfer)
        posted.finished, posted.finished_at, posted.rendezvous = True, self._clock.now, None
        self._on_finish(posted)
