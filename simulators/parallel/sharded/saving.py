"""Saving a checkpoint to which every rank writes only what it holds."""

import zlib
from contextlib import ExitStack, closing
from typing import Any

from simulators import context, fileio, optim
from simulators.dist import storage
from simulators.errors import DataError, InvalidOperation, NotSupported
from simulators.parallel.replicas import Group
from simulators.parallel.sharded import shard_files
from simulators.parallel.sharded.blocks import held_part, local_part
from simulators.parallel.sharded.folders import clear_old_folders, new_folder
from simulators.parallel.sharded.manifest import Manifest, covers, size_of
from simulators.parallel.sharded.state import CheckpointGroup, Model, TrainingState, nbytes_in
from simulators.tensors.generator_states import capture_generators


def save_sharded(
    path: fileio.PathLike,
    model: Model,
    optimizer: optim.Optimizer | None = None,
    *,
    extra: Any = None,
    process_group: Group = None,
) -> None:
    """Save a checkpoint into the folder `path`, with each rank writing only what it holds.

    Every member of the group calls it. The global generators of tensors, NumPy and `random` are
    saved too. A save that fails or is killed leaves the previous checkpoint whole, and all ranks
    raise the error. One folder holds one checkpoint: of two jobs that save at once, the one that
    commits last is left, if the file system has locks.

    If the topology has storage, each rank's tensors and arrays take their time on it. A model on
    "meta" can then be saved too, as shapes alone.

    Args:
        model: It may be sharded, in `DistributedDataParallel` or plain, and a plain one also works
            outside a run. Its tensors may be DTensors. A dict of tensors will do in its place.
        extra: Anything else of this rank's that `sim.save` takes, such as the step or a scheduler's
            `state_dict()`.
        process_group: The ranks that save. With tensor or pipeline parallelism, give each
            data-parallel group its own folder.

    Raises:
        FileError: If a file cannot be written, or the folder's `checkpoint.json` is not the lab's.
        InvalidOperation: If ranks hold different values under one name.
        DataError: If the model is on "meta", and the topology has no storage or the folder holds a
            checkpoint with values.
        NotSupported: If the run is folded.

    Example:
        >>> def save(rank):
        ...     model = parallel.FullyShardedDataParallel(nn.Linear(6, 9))
        ...     parallel.save_sharded("checkpoint", model, extra={"step": 7})
        >>> _ = sim.run(save, 3)
        >>> parallel.load_sharded("checkpoint", nn.Linear(6, 9))
        {'step': 7}
    """
    access = storage.begin_access("writing")
    with closing(ShardedSave(path, model, optimizer, process_group)) as save:
        save.plan()

        def write() -> None:
            storage.transfer("write", save.write_shard(extra), "save_sharded")

        def commit() -> None:
            if save.members.rank == 0:
                save.commit()
                access.end, access.made_a_checkpoint = storage.now(), True

        save.members.run_on_all("shards written", write)
        # Only a collective proves that the others have written, and that this rank is still alive.
        save.members.run_on_all("committed", commit)


class ShardedSave:
    """One rank's part in one save. Its methods are the steps, in order."""

    def __init__(
        self, path: fileio.PathLike, model: Model, optimizer: optim.Optimizer | None, group: Group
    ) -> None:
        self._state, self.members = TrainingState(model, optimizer), CheckpointGroup(group)
        self._folder, self._claim = fileio.locate(path), ExitStack()

    def plan(self) -> None:
        """Agree with the other members on a new folder, and on who writes which piece."""
        refuse_folding()
        has_values = self._state.has_values
        if not (has_values or storage.has_storage()):
            raise DataError(
                "A model on 'meta' has no values to save. To time its checkpoints, give the run "
                "topology.with_storage('2 GB/s')."
            )
        self._state.take_pending_sums()
        offers = self.members.run_on_all("offers", self._offer)
        entries = _assign([pieces for _, pieces in offers])
        self._manifest = Manifest(offers[0][0], self.members.size, entries, has_values)
        self._folder = self._folder.absolute()  # the commit may come after a change of folder

    def write_shard(self, extra: Any) -> int:
        """Write the real file, of which no manifest knows yet. Return the bytes that take time."""
        rank, manifest = self.members.rank, self._manifest
        mine = [
            name
            for name, entry in manifest.parameters.items()
            if any(holder == rank for *_, holder in entry["pieces"])
        ]
        contents = self._state.contents(mine) | {"save": (manifest.folder, rank), "extra": extra}
        file = manifest.file(self._folder, rank)
        shard_files.write(
            contents | {"generators": capture_generators()}, file, manifest.has_values
        )
        del self._state  # a save in the background must not keep the model's memory in use
        return nbytes_in(contents)

    def commit(self) -> None:
        """On the first rank, make the new shards the checkpoint, and delete the old ones."""
        self._manifest.commit(self._folder)
        self.close()
        clear_old_folders(self._folder)

    def close(self) -> None:
        """Let later saves clear this one's folder away, unless it has become the checkpoint."""
        self._claim.close()

    def _offer(self) -> Any:
        """Return the save's new folder, on the first rank, and the pieces that this rank holds."""
        storage.finish_background_write()
        pieces = {}
        for name, x in self._state.parameters.items():
            values = b"" if x.is_meta else local_part(x).numpy().tobytes()
            pieces[name] = (*held_part(x), f"{zlib.crc32(values):08x}")
        if self.members.rank:
            return None, pieces
        return self._claim.enter_context(new_folder(self._folder, self._state.has_values)), pieces


def refuse_folding() -> None:
    """Raise in a folded run, where a rank cannot learn which pieces the others hold."""
    if (rank := context.running.get()) and rank.dist.run.is_folded:
        raise NotSupported(
            "A sharded checkpoint cannot be folded, since each rank has pieces of its own. Run "
            "without fold=, or time the checkpoint with recovery.save_checkpoint."
        )


def _assign(offers: list[dict[str, Any]]) -> dict[str, Any]:
    """Decide who writes each piece: the first of the ranks that hold it."""
    entries: dict[str, Any] = {}
    firsts: dict[Any, tuple[int, Any]] = {}
    for rank, offer in enumerate(offers):
        for name, (shape, start, stop, checksum) in offer.items():
            entry = entries.setdefault(name, {"shape": list(shape), "pieces": []})
            first, values = firsts.setdefault(
                (name, str(start), str(stop)), (rank, (shape, checksum))
            )
            if values != (shape, checksum):
                raise InvalidOperation(
                    f"Members {first} and {rank} of the group hold different values as {name}. If "
                    "they are replicas, they have drifted apart. If they are parts of a split "
                    "model, save each data-parallel group to its own folder, with process_group=."
                )
            if first == rank and (size_of(start, stop) or 0 in shape):
                entry["pieces"].append([start, stop, rank])
    for name, entry in entries.items():
        entry["pieces"].sort(key=lambda piece: (type(piece[0]) is int, piece))
        if not covers(entry):
            raise InvalidOperation(
                f"The group's shards of {name} do not make up the whole. Save on a group with all "
                "the ranks that the model is sharded across."
            )
    return entries
