"""The errors of the calls on a group that has been aborted."""

from collections.abc import Sequence

from simulators.calls import Call
from simulators.engine.agreement import listed
from simulators.errors import LockPoisoned, SimulatorError
from simulators.units import show_seconds

GO_ON = "Go on in a group from dist.new_group or dist.shrink_group."


def on_purpose(abort: Call, members: Sequence[int]) -> LockPoisoned:
    """Return the error that says who has called `abort`, where and when."""
    return LockPoisoned(
        f"Rank {abort.rank} aborted the group {listed(members)} at {abort.line}, after "
        f"{show_seconds(abort.time)}."
    )


def of_pending_call(call: Call, cause: LockPoisoned) -> LockPoisoned:
    """Return the error for a call that such an abort cuts short, and for its partners."""
    return LockPoisoned(f"{call.op} at {call.line} cannot finish. {cause} {GO_ON}")


def of_later_call(call: Call, cause: SimulatorError) -> LockPoisoned:
    """Return the error for a call that is made after its group was aborted, in whatever way."""
    start = f"{call.op} on rank {call.rank} at {call.line} uses a group"
    if isinstance(cause, LockPoisoned):
        error = LockPoisoned(f"{start} that is closed. {cause} {GO_ON}")
    else:
        error = LockPoisoned(
            f"{start} on which an operation was aborted, so its ranks may be out of step. Mend "
            f"that first, or go on in a new_group(). It was a {type(cause).__name__}: {cause}"
        )
    error.__cause__ = cause
    return error
