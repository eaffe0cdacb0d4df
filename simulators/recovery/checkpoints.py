"""What a rank calls to save and load, and the storage that outlives it."""

from contextvars import ContextVar
from typing import Any

from simulators import context, dist
from simulators.dist import storage
from simulators.errors import InProcessError
from simulators.recovery.snapshot import SavedState


class CheckpointStore:
    """A job's latest whole checkpoint, and the one that is being written.

    `bandwidth` is that of each rank, for a topology that has no storage.
    """

    def __init__(self, bandwidth: float) -> None:
        self.bandwidth = bandwidth
        self.latest: dict[int, SavedState] = {}
        self.draft: dict[int, SavedState] = {}

    def spend_time(self, me: context.RunningRank, kind: str, nbytes: int, name: str) -> None:
        """Keep a rank for as long as the function `name` needs to "write" or "read" its part."""
        if storage.has_storage():
            storage.transfer(kind, nbytes, name)
        else:
            me.charge(nbytes / self.bandwidth, kind)


current: ContextVar[CheckpointStore | None] = ContextVar("checkpoints", default=None)


def save_checkpoint(state: Any) -> None:
    """Save this rank's `state` as its part of the supervised job's next checkpoint.

    Every rank must make the call, and one with nothing to keep passes `{}`. The call ends in a
    `barrier`, which shows in the trace and counts for `faults.OnCall`. The checkpoint exists from
    then on: a failure before that leaves the previous one on every rank. A restart has every rank,
    so it does not use what survivors saved after `dist.shrink_group`.

    The bytes of the state's tensors and arrays go to the topology's storage, which the ranks share.
    Without one, they take their time at `storage_bandwidth`. That is charged as compute, so a
    straggler writes slowly too. Python's numbers and text are free.

    To resume bit for bit, save whatever a step changes: the `state_dict()` of the model, optimizer
    and scheduler, the step, the order of the batches, and the state of any generator of your own.
    The global generators of `sim`, `numpy.random` and `random` are saved for you.

    Args:
        state: What `sim.save` takes, or tensors on "meta". It is copied.

    Raises:
        InProcessError: If the program was not started by `supervise`.
        NotSupported: If the state holds something else, such as a model.

    Example:
        >>> def program(rank):
        ...     recovery.save_checkpoint({"weights": sim.zeros(500_000)})
        >>> job = recovery.supervise(program, 2, storage_bandwidth="1 MB/s")
        >>> round(job.breakdown["writing"])
        2
    """
    me, store = _rank_and_store("save_checkpoint")
    with context.span("save_checkpoint"):
        part, write = SavedState(state), storage.begin_access("writing")
        store.spend_time(me, "write", part.nbytes, "save_checkpoint")
        store.draft[me.rank] = part
        # A rank's clock may be ahead of a failure that it has yet to hear of. But it comes out of
        # a barrier only if every rank really lived to the end of its write.
        dist.barrier(name="save_checkpoint")
    if write.end is None:  # this is the first rank out
        write.end = me.now
        # A restart brings back every rank, so what a shrunken world wrote is of no use to it.
        write.made_a_checkpoint = dist.get_world_size() == me.world_size
        if write.made_a_checkpoint:
            store.latest = store.draft
        store.draft = {}


def load_checkpoint() -> Any:
    """Return a copy of what this rank saved in the latest checkpoint, or None if there is none.

    It also puts the global random generators back as they were then, so build the model first and
    load afterwards. Reading takes as long as writing. Loaded tensors count against the GPU's
    memory, so delete the state once `load_state_dict` has copied it. Checkpoints belong to one call
    of `supervise`, and end with it.

    Raises:
        InProcessError: If the program was not started by `supervise`.

    Example:
        >>> def program(rank):
        ...     found = recovery.load_checkpoint()
        ...     recovery.save_checkpoint("halfway")
        ...     sim.compute("2 s")
        ...     return found
        >>> recovery.supervise(program, 2, faults=[faults.Crash(0, at="1 s")]).results
        ['halfway', 'halfway']
    """
    me, store = _rank_and_store("load_checkpoint")
    if not store.latest:
        return None
    with context.span("load_checkpoint"):
        part, read = store.latest[me.rank], storage.begin_access("reading")
        try:
            store.spend_time(me, "read", part.nbytes, "load_checkpoint")
            return part.restore()
        finally:
            read.end = max(read.end or 0, me.now)


def _rank_and_store(caller: str) -> tuple[context.RunningRank, CheckpointStore]:
    me, store = context.running.get(), current.get()
    if me is None or store is None:
        raise InProcessError(
            f"{caller}() works only on a rank of a supervised job, to which its checkpoints "
            "belong. Start the program with recovery.supervise(program, 4), not with sim.run. For "
            "a file that outlives the job, use sim.save and sim.load."
        )
    return me, store
