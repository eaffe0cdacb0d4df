"""Loading a sharded checkpoint, whose pieces may be cut otherwise than this model's."""

from pathlib import Path
from typing import Any

import numpy as np

from simulators import fileio, optim
from simulators.autograd.modes import no_grad
from simulators.dist import storage
from simulators.errors import (
    DataError,
    FileError,
    InvalidFormat,
    InvalidOperation,
    NotSupported,
    ShapeMismatch,
)
from simulators.parallel.replicas import Group
from simulators.parallel.sharded import shard_files
from simulators.parallel.sharded.blocks import (
    distributed_like,
    held_part,
    local_part,
    overlap,
    recut,
)
from simulators.parallel.sharded.manifest import Manifest, size_of
from simulators.parallel.sharded.saving import refuse_folding
from simulators.parallel.sharded.state import CheckpointGroup, Model, TrainingState, nbytes_in
from simulators.tensors.devices import Device, device
from simulators.tensors.generator_states import restore_generators
from simulators.tensors.tensor import Tensor
from simulators.utils.pytree import mapped, tensors_in

_FIELDS = {"save", "parameters", "optimizer", "param_groups", "buffers", "generators", "extra"}


@no_grad()
def load_sharded(
    path: fileio.PathLike,
    model: Model,
    optimizer: optim.Optimizer | None = None,
    *,
    process_group: Group = None,
) -> Any:
    """Restore a model and its optimizer from what `save_sharded` wrote, and return its `extra`.

    Every member of the group calls it, and nothing changes unless all can read their parts. The
    world size, the stage and the units may differ from those of the save, and the model may be a
    plain one, even outside a run. A `DTensor` may have another mesh and other placements, or be a
    plain tensor now. In the same layout, training resumes with the same bits. A dict's tensors are
    filled in place.

    If the topology has storage, each rank takes the time to read what it keeps. A save that the
    rank has under way is waited for first.

    The global generators are restored whenever an optimizer is. A rank that the saving job did not
    have gets the first rank's buffers and `extra`, and keeps its generators.

    Raises:
        FileError: If a file is missing, or another job saved during the load. Then try again.
        InvalidFormat: If a file is damaged, newer, or from another save.
        DataError: If the checkpoint was saved on "meta", and the model has values.
        ShapeMismatch: If a parameter has another shape than the saved one.
        InvalidOperation: If the model's names or the optimizer's groups are not those saved.
        NotSupported: If the pieces must be cut anew, and the optimizer keeps a tensor with axes
            that does not have one value for each element. Also if a `DTensor` is `Partial`.
    """
    state, members = TrainingState(model, optimizer), CheckpointGroup(process_group)
    if storage.has_storage():
        refuse_folding()
    access = storage.begin_access("reading")
    reader = _ShardReader(fileio.locate(path), state, members.rank)
    if len(set(members.run_on_all("shards read", reader.read))) > 1:
        raise FileError(
            f"The ranks found different checkpoints in {path}: another job saved there while they "
            "were reading, or their paths differ. Load it again, from one path."
        )
    access.end = max(access.end or 0, storage.now())
    if optimizer:
        optimizer.load_state_dict(reader.optimizer)
    for name, target in (state.parameters | state.buffers).items():
        local_part(target).copy_(reader.values[name])
    for wrapper in state.wrappers:
        wrapper._runtime.invalidate()
    if optimizer and reader.was_saved:  # so training goes on; and new ranks keep their own streams
        restore_generators(reader.own["generators"])
    return mapped(lambda x: x.to(device()), reader.own["extra"])


def _read_manifest(path: Path) -> Manifest:
    try:
        return Manifest.read(path)
    except FileError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise
        raise FileError(
            f"{error} No save into that folder has finished. One that fails leaves the folder "
            "behind, so to see whether there is a checkpoint, look for that file."
        ) from error.__cause__


class _ShardReader:
    """Assembles one rank's state in the host's memory, from the files that hold some of it."""

    def __init__(self, path: Path, state: TrainingState, rank: int) -> None:
        self._path, self._state, self._rank = path, state, rank
        self._host = Device("checkpoint")
        self._files: dict[int, dict[str, Any]] = {}
        self.values: dict[str, Tensor] = {}
        self.optimizer: dict[str, Any] = {}

    def read(self) -> str:
        """Read this rank's part, and return the name of the save that it came from."""
        storage.finish_background_write()
        # This also brings the engine up to this rank's time, with any commit that is due by then.
        storage.transfer("read", 0, "load_sharded: manifest")
        self._manifest = _read_manifest(self._path)
        if self._state.has_values and not self._manifest.has_values:
            raise DataError(f"{self._path} was saved on 'meta', and so has no values to load.")
        self.was_saved = self._rank < self._manifest.world_size
        self.own = self._file(self._rank if self.was_saved else 0)
        self._check_model()
        state: dict[str, Any] = {}
        for name, target in (self._state.parameters | self._state.buffers).items():
            if name in self._manifest.parameters:
                self.values[name], state[name] = self._parameter(name, target)
            else:
                self.values[name], state[name] = self._buffer(name, target), {}
        nbytes = nbytes_in([self.values, mapped(local_part, state), self.own["extra"]])
        storage.transfer("read", nbytes, "load_sharded")
        if self._state.optimizer:
            groups = self._groups()
            kept = {name: state[name] for g in groups for name in g["params"] if state[name]}
            self.optimizer = {"state": kept, "param_groups": groups}
        return self._manifest.folder

    def _file(self, rank: int) -> dict[str, Any]:
        if rank not in self._files:
            file = self._manifest.file(self._path, rank)
            contents = shard_files.read(file, self._host, self._manifest.has_values)
            is_shard = isinstance(contents, dict) and set(contents) >= _FIELDS
            if not is_shard or contents["save"] != (self._manifest.folder, rank):
                raise InvalidFormat(f"{file} is not what rank {rank} wrote for this checkpoint.")
            self._files[rank] = contents
        return self._files[rank]

    def _check_model(self) -> None:
        saved = {name: tuple(entry["shape"]) for name, entry in self._manifest.parameters.items()}
        saved |= {name: x.shape for name, x in self.own["buffers"].items()}
        own = self._state.parameters | self._state.buffers
        for name in (*own, *saved):
            if name not in own or name not in saved:
                raise InvalidOperation(
                    f"{name} is in the {'model' if name in own else 'checkpoint'} only. Build the "
                    f"model that {self._path} was saved from."
                )
            if (shape := held_part(own[name])[0]) != saved[name]:
                message = f"{name} has shape {shape} here, but {saved[name]} in {self._path}."
                raise ShapeMismatch(shape, saved[name], message=message)

    def _groups(self) -> list[dict[str, Any]]:
        saved: list[dict[str, Any]] = self.own["param_groups"]
        if not saved:
            raise InvalidOperation(f"{self._path} was saved without an optimizer. Leave it out.")
        if [g["params"] for g in saved] != [g["params"] for g in self._state.groups]:
            raise InvalidOperation(
                f"The optimizer in {self._path} had other groups of parameters. Build it with the "
                "same ones, in the same order."
            )
        return saved

    def _buffer(self, name: str, target: Tensor) -> Tensor:
        """This rank's piece of what was saved as its own buffer."""
        whole: Tensor = self.own["buffers"][name]
        is_cut = local_part(target).shape != whole.shape
        return recut([whole], [(0, whole.numel())], target) if is_cut else whole

    def _parameter(self, name: str, target: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """This rank's piece of a parameter, and of the optimizer's state for it."""
        pieces = self._manifest.parameters[name]["pieces"]
        shape, start, stop = held_part(target)
        # An empty piece still needs the names in the state, and its count of steps.
        sources = [p for p in pieces if overlap(shape, p[:2], (start, stop))] or pieces[:1]
        values, states = zip(*(self._piece(name, *source) for source in sources), strict=True)
        places = [source[:2] for source in sources]
        is_cut_anew = size_of(start, stop) and not np.array_equal(places[0], [start, stop])
        state = dict(states[0]) if self._state.optimizer else {}
        for key, kept in state.items():
            if isinstance(kept, Tensor) and kept.shape == values[0].shape and key != "step":
                own = recut([other[key] for other in states], places, target)
                state[key] = distributed_like(own, target)
            elif is_cut_anew and any(x.ndim for x in tensors_in(kept)):
                raise NotSupported(
                    f"The optimizer's {key!r} of {name} is not one value for each element, so it "
                    "cannot be cut anew. Load it on as many ranks as saved it, with the same units."
                )
        return recut(values, places, target), state

    def _piece(self, name: str, start: Any, stop: Any, rank: int) -> tuple[Tensor, Any]:
        contents = self._file(rank)
        value = contents["parameters"].get(name)
        if value is None or value.numel() != size_of(start, stop):
            file = self._manifest.file(self._path, rank)
            raise InvalidFormat(f"{file} lacks the piece of {name} that the manifest gives it.")
        return value, contents["optimizer"][name]
