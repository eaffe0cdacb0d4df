"""Saving a sharded checkpoint while training goes on."""

from typing import Any

from simulators import context, fileio, optim
from simulators.dist import storage
from simulators.parallel.replicas import Group
from simulators.parallel.sharded.saving import ShardedSave, save_sharded
from simulators.parallel.sharded.state import Model
from simulators.tensors.devices import PCIE


def async_save_sharded(
    path: fileio.PathLike,
    model: Model,
    optimizer: optim.Optimizer | None = None,
    *,
    extra: Any = None,
    process_group: Group = None,
) -> storage.CheckpointFuture:
    """Copy the state to the host's memory, and write it from there while training goes on.

    It takes the arguments of `save_sharded`, and returns once every member has made its copy, at
    32 GB/s. Later changes do not reach the checkpoint. That becomes the current one at the moment
    when the last shard has been written, whatever the ranks are doing then. If a member crashes or
    the group is aborted before that, the previous one stays.

    A rank has one save under way at a time. Its next save or load waits for that one, and so does
    its return. They raise the save's error, unless the future has reported it.

    Returns:
        A future with `result(timeout=None)`, `exception(timeout=None)` and `done()`, as from
        `torch.distributed.checkpoint.async_save`. Outside a run, it is done at once.

    Example:
        >>> def train(rank):
        ...     model = parallel.FullyShardedDataParallel(nn.Linear(500, 1000, bias=False))
        ...     saved = parallel.async_save_sharded("checkpoint", model)
        ...     sim.compute("1.5 s")
        ...     was_done = saved.done()
        ...     saved.result()
        ...     return was_done, round(sim.now(), 2)
        >>> sim.run(train, 2, topology=sim.Topology.switch(2).with_storage("1 MB/s")).results
        [(False, 2.0), (False, 2.0)]
    """
    future = storage.CheckpointFuture()
    if (rank := context.running.get()) is None:
        save_sharded(path, model, optimizer, extra=extra, process_group=process_group)
        return future
    access = storage.begin_access("writing")
    save, nbytes = ShardedSave(path, model, optimizer, process_group), 0

    def copy() -> None:
        """The real file serves as the copy, since nobody can see it before the commit."""
        nonlocal nbytes
        nbytes = save.write_shard(extra)
        rank.charge(nbytes / PCIE, "transfer")

    def commit() -> None:
        save.commit()
        access.made_a_checkpoint = True

    try:
        save.plan()
        save.members.run_on_all("shards copied", copy)
        access.end = max(access.end or 0, rank.now)
        future.start("async_save_sharded", process_group, nbytes, commit, save.close)
    except BaseException:
        save.close()
        raise
    return future
