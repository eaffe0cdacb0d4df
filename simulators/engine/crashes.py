"""Which ranks have crashed, and which calls cannot finish without them."""

from collections.abc import Sequence

from simulators import phrases
from simulators.calls import LOCAL_KINDS, WORLD
from simulators.engine.rendezvous import Communicator, PostedCall, creators_of
from simulators.errors import ChannelClosed
from simulators.units import show_seconds


class Crashes:
    """The ranks that have crashed, with the groups that have lost them."""

    def __init__(self, groups: Sequence[Communicator]) -> None:
        self._groups = groups
        self.times: dict[int, float] = {}  # by rank

    def add(self, rank: int, time: float) -> None:
        """Note that a rank has crashed."""
        self.times[rank] = time
        for group in self._groups:
            if rank in group.collectives.members:
                group.dead.append(rank)

    def prevent(self, posted: PostedCall) -> bool:
        """Return whether the call needs a rank that has crashed."""
        call = posted.call
        if call.is_message:
            group = self._groups[call.group]
            is_last_alive = len(group.dead) == len(group.collectives.members) - 1
            is_alone = posted.peer is None and is_last_alive and not call.is_listening
            return posted.peer in self.times or is_alone
        if call.request or call.kind in LOCAL_KINDS:
            return False
        if creators := creators_of(call):
            return not self.times.keys().isdisjoint(creators)
        return bool(self._groups[WORLD if call.kind == "new_group" else call.group].dead)

    def error(self, posted: PostedCall, directly: bool = True) -> ChannelClosed:
        """Return the error for a call that needs a crashed rank, `directly` or through others."""
        call = posted.call
        ranks = self._groups[WORLD if call.op.startswith("new_") else call.group].dead
        if directly and call.is_message and (ends := {call.rank, posted.peer} & self.times.keys()):
            ranks = [rank for rank in ranks if rank in ends]
        when = show_seconds(max(self.times[rank] for rank in ranks))
        how = "needs" if directly else "can never finish, as its group has lost"
        cure = "on a new communicator" if call.like_mpi else "after dist.shrink_group(error.ranks)"
        cure = "calling each other" if call.is_rpc else cure
        return ChannelClosed(
            f"{call.title} at {call.line} {how} {phrases.ranks(ranks)}, which crashed at {when}. "
            f"The survivors can catch this error and go on {cure}. Or restart the job from a "
            "checkpoint.",
            tuple(sorted(ranks)),
        )
