"""Writing finished calls and transfers into the run's record."""

from simulators.calls import Call
from simulators.collectives.timing import CollectiveSchedule
from simulators.engine.clock import Clock
from simulators.engine.faulty_network import FaultyFlow
from simulators.engine.flow import Flow
from simulators.engine.rendezvous import PostedCall
from simulators.trace.record import MESSAGE, CallRow, Record, Sample, Transfer, TransferSpec

# The numbers of the first few small transfers are kept, for views to show.
SAMPLED_TRANSFERS, SAMPLED_RANKS, SAMPLED_ELEMENTS = 256, 16, 256


class Recorder:
    """Adds rows to `record`, at the present time of `clock`."""

    def __init__(self, record: Record, clock: Clock) -> None:
        self._record, self._clock = record, clock
        self._specs: dict[CollectiveSchedule, TransferSpec] = {}  # like transfers share one

    def wants_a_sample(self, schedule: CollectiveSchedule) -> bool:
        """Return whether the next transfer's numbers are to be kept."""
        return (
            len(self._record.transfers) < SAMPLED_TRANSFERS
            and schedule.siblings is None
            and len(schedule.members) <= SAMPLED_RANKS
            and 0 < schedule.payload.numel <= SAMPLED_ELEMENTS
        )

    def add_transfer(self, flow: Flow | FaultyFlow, sample: Sample | None) -> int:
        """Record a transfer that has just arrived, and return its number."""
        if flow.schedule not in self._specs:
            self._specs[flow.schedule] = TransferSpec.of(flow.schedule)
        spec, transfers = self._specs[flow.schedule], self._record.transfers
        transfers.append(Transfer(spec, flow.start, self._clock.now, flow.marks or (), sample))
        return len(transfers) - 1

    def add_call(self, posted: PostedCall, succeeded: bool, transfer: int | None) -> None:
        """Record a call that has just ended."""
        call, rendezvous = posted.call, posted.rendezvous
        if call.is_listening and not rendezvous and posted.reply is None:
            return  # the thread was idle to the end
        flow = rendezvous.flow if rendezvous else None
        plan = flow.schedule.plan if flow else None
        error = None if succeeded or posted.reply is None else type(posted.reply).__name__
        sent = posted.reply if type(posted.reply) is Call else call  # which some receives learn
        self._record.calls.append(
            CallRow(
                call.rank,
                call.index,
                call.op,
                sent.name,
                call.group,
                posted.peer,
                sent.tag,
                call.blocking,
                call.time,
                flow.start if flow else None,
                self._clock.now,
                rendezvous.awaited_by(call) if rendezvous else posted.peer,
                plan.name if plan and plan is not MESSAGE else None,
                plan.round_count if plan else 0,
                sent.numel * sent.dtype.itemsize,
                call.line,
                "done" if succeeded else "failed" if error else "unfinished",
                transfer,
                error,
            )
        )
