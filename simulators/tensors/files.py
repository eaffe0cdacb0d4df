"""Saving and loading tensors and checkpoints, as safetensors files."""

import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors

from simulators import fileio
from simulators.envelope import Entries, FileFormat, Header, open_safetensors
from simulators.errors import DataError, InvalidFormat, NotSupported
from simulators.tensors import devices
from simulators.tensors.devices import Device, DeviceLike
from simulators.tensors.encoding import Arrays, Place, Unkeepable, decode, encode
from simulators.tensors.ops import creation
from simulators.tensors.tensor import Tensor

FORMAT = "collective-lab checkpoint"
ARRAYS = "__arrays__"  # the entry that holds all of NumPy's arrays and scalars


def _checksummed(header: Header, entries: Entries) -> Iterator[Any]:
    yield header["structure"].encode()
    for name, array in sorted(entries.items()):
        yield f"{name} {array.dtype.name} {list(array.shape)}".encode()
        yield array.reshape(-1).view(np.uint8)


# Since version 2 the "format" is "pt". Hugging Face's loaders take that field for the name of a
# framework, and refuse one that they do not know.
CHECKPOINT = FileFormat(
    {1: {"format": FORMAT}, 2: {"format": "pt", "contents": FORMAT}}, _checksummed
)


def save(obj: Any, path: fileio.PathLike) -> None:
    """Write a tensor or a whole checkpoint to a safetensors file.

    The file is replaced in one step, so a save that fails or is killed leaves the old one whole.
    Files are real, on a rank too, and the disk takes no simulated time. Unlike `torch.save`, this
    pickles nothing. PyTorch reads a saved `state_dict` with `safetensors.torch.load_file`.

    Args:
        obj: A tensor, a `state_dict`, or dicts, lists, tuples and sets of those with numbers, text,
            bytes, None and NumPy arrays. Keep long lists of numbers in arrays, since all else must
            fit in a header of 100 MB.

    Raises:
        NotSupported: If `obj` holds a module, a function or another object. The message says where.
        DataError: If a tensor is on "meta", and so has no values.
        FileError: If the file cannot be written.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> sim.save({"model": model.state_dict(), "step": 7}, "job.safetensors")
        >>> sim.load("job.safetensors")["step"]
        7
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Write sim.save(obj, path). A {type(path).__name__} is not a path.")
    writer = _CheckpointWriter()
    try:
        structure = json.dumps(encode(obj, writer), separators=(",", ":"))
    except Unkeepable as error:
        advice = error.advice or "For a model, optimizer or scheduler, save its state_dict()."
        raise NotSupported(
            f"Cannot save {_where(error.place)}, of type {error}. A file holds dense tensors, "
            f"arrays, numbers, text, and dicts and lists of them, but never code. {advice}"
        ) from None
    except RecursionError:
        raise NotSupported("Cannot save a value that contains itself.") from None
    entries = writer.entries
    if writer or not entries:  # for no entries, older safetensors write a header that is not JSON
        entries[ARRAYS] = np.frombuffer(writer, np.uint8)
    try:
        CHECKPOINT.write(path, {"structure": structure}, entries)
    except safetensors.SafetensorError as error:
        raise NotSupported(
            f"Cannot save {path}: {error}. Keep long lists of numbers in tensors or arrays."
        ) from error


def load(
    path: fileio.PathLike, map_location: DeviceLike = None, *, weights_only: bool | None = None
) -> Any:
    """Read what `save` wrote or, from any other safetensors file, a dict of its tensors.

    Each saved tensor comes back with its own memory, even if it was a view or tied to another. A
    `Parameter` comes back as a tensor that requires a gradient. In a file from safetensors'
    `save_model`, the names of tied weights are restored.

    Args:
        map_location: The device for the tensors, if it is not the default device.
        weights_only: Accepted as in PyTorch, and ignored, since loading never runs code.

    Raises:
        FileError: If the file cannot be read.
        InvalidFormat: If it is cut short, damaged or of a newer version, has a dtype such as
            float8, or is another kind of file, such as one from `torch.save` or `run.save`.

    Example:
        >>> sim.save(sim.arange(3), "x.safetensors")
        >>> sim.load("x.safetensors")
        tensor([0, 1, 2])
    """
    device = devices.device(map_location)
    with open_safetensors(path, "a checkpoint") as file:
        header = file.header
        if header.get("format") == "collective-lab run":
            raise InvalidFormat(f"{path} is a saved run, not a checkpoint. Use sim.load_run.")
        # A header with a checksum is ours too, even if the damage is to its labels.
        if FORMAT not in header.values() and not {"structure", "crc32"} <= set(header):
            return _foreign_tensors(file.entries(), header, device)
        entries = CHECKPOINT.read(file)
        return decode(json.loads(header["structure"]), _CheckpointReader(entries, device))


class _CheckpointWriter(Arrays):
    """Gives each tensor an entry of its own, named by the keys that lead to it."""

    def __init__(self) -> None:
        self.entries: dict[str, Any] = {}

    def put_tensor(self, tensor: Tensor, place: Place) -> dict[str, Any]:
        if tensor.is_meta:
            raise DataError(
                f"Cannot save {_where(place)}: a tensor on 'meta' has no values. Run with "
                "device='cpu', or skip saving `if x.is_meta`."
            )
        name = ".".join(str(_shown(key)) for key in place) if place else "tensor"
        name = name.encode(errors="backslashreplace").decode()  # an entry's name must be UTF-8
        while name in self.entries or name in (ARRAYS, "__metadata__"):
            name += "_"
        self.entries[name] = np.asarray(tensor.numpy(), order="C")
        return {"tensor": [name, tensor.requires_grad]}


class _CheckpointReader(Arrays):
    """Makes each tensor of a checkpoint from the file's entry of that name."""

    def __init__(self, entries: dict[str, Any], device: Device) -> None:
        super().__init__(entries.get(ARRAYS, b""))
        self.entries, self.device = entries, device

    def take_tensor(self, content: list[Any]) -> Tensor:
        name, requires_grad = content
        # Always a copy, which costs the same simulated time on every kind of device.
        return creation.tensor(self.entries.pop(name), None, self.device, requires_grad)


def _foreign_tensors(entries: Entries, header: Header, device: Device) -> dict[str, Tensor]:
    """Return the tensors of a safetensors file that another library wrote."""
    tensors = {name: creation.tensor(entries.pop(name), device=device) for name in list(entries)}
    # safetensors' save_model keeps tied weights once, and notes each other name in the header.
    tied = {name: tensors[kept] for name, kept in sorted(header.items()) if kept in tensors}
    tied.pop("format", None)
    return tensors | {name: tensor for name, tensor in tied.items() if name not in tensors}


def _where(place: Place) -> str:
    return "obj" + "".join(f"[{_shown(key)!r}]" for key in place)


def _shown(key: Any) -> Any:
    """Return a key as it is, or in hexadecimal if it is too long for Python to write in decimal."""
    return hex(key) if type(key) is int and key.bit_length() > 2048 else key
