"""The file `checkpoint.json`, which says which shards make up a checkpoint."""

import json
import math
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from simulators import fileio
from simulators.envelope import checksum, verify_checksum
from simulators.errors import InvalidFormat

NAME, FORMAT, VERSION = "checkpoint.json", "collective-lab sharded checkpoint", 3
LARGEST = 2**28  # bytes

FOLDER_NAME = re.compile(r"shards-[0-9a-f]{16}")


@dataclass(frozen=True)
class Manifest:
    """The index of a checkpoint: which rank's file holds which elements of each parameter."""

    folder: str  # each save has a new one, so it never writes over a file that is still needed
    world_size: int
    parameters: dict[str, Any]  # each has a "shape", and "pieces" as [start, stop, rank]
    has_values: bool = True  # or else it was saved on "meta"

    def file(self, path: Path, rank: int) -> Path:
        """Return the path of one rank's shard, in the checkpoint at `path`."""
        return path / self.folder / f"rank-{rank}.safetensors"

    def commit(self, path: Path) -> None:
        """Write the manifest, which is the one atomic step from the old checkpoint to the new."""
        fields = {"format": FORMAT, "version": VERSION} | asdict(self)
        if self.has_values and not any(map(has_blocks, self.parameters.values())):
            fields["version"] = 2  # which older releases can read too
            del fields["has_values"]
        fields["crc32"] = checksum(_checksummed(fields))
        fileio.write(path / NAME, json.dumps(fields).encode())

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        """Read and check the manifest of the checkpoint at `path`."""
        file = path / NAME
        text = fileio.read(file, LARGEST)
        try:
            fields = json.loads(text)
            if not isinstance(fields, dict) or fields.get("format") != FORMAT:
                raise InvalidFormat(f"{file} is not the manifest of a sharded checkpoint.")
            fileio.check_version(file, fields["version"], VERSION)
            has_values = bool(fields.get("has_values", True))
            manifest = cls(fields["folder"], fields["world_size"], fields["parameters"], has_values)
            manifest._check(file)
            if fields["version"] > 1 or "crc32" in fields:
                stored = fields.pop("crc32")
                verify_checksum(file, stored, _checksummed(fields))
        except InvalidFormat:
            raise
        except KeyError as error:
            raise InvalidFormat(f"{file} is damaged: it lacks the field {error}.") from error
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InvalidFormat(f"{file} is cut short or damaged: {error}") from error
        return manifest

    def _check(self, file: Path) -> None:
        if not FOLDER_NAME.fullmatch(self.folder):
            raise InvalidFormat(f"{file} is damaged: its 'folder' is no folder of shards.")
        if type(self.world_size) is not int or self.world_size < 1:
            raise InvalidFormat(f"{file} is damaged: its 'world_size' is no number of ranks.")
        for name, entry in self.parameters.items():
            # No rank holds two pieces of one parameter.
            holders = {rank for *_, rank in entry["pieces"] if 0 <= rank < self.world_size}
            if not covers(entry) or len(holders) != len(entry["pieces"]):
                raise InvalidFormat(f"{file} is damaged: the 'pieces' of {name} do not fit.")


def has_blocks(entry: dict[str, Any]) -> bool:
    """Return whether a parameter's pieces are blocks, whose start and stop are opposite corners.

    Otherwise they count its elements as if it were flat.
    """
    return any(isinstance(start, list | tuple) for start, *_ in entry["pieces"])


def size_of(start: Any, stop: Any) -> int:
    """Return the number of elements in a piece of either kind."""
    if isinstance(start, int):
        return int(stop - start)
    return int(math.prod(end - begin for begin, end in zip(start, stop, strict=True)))


def covers(entry: dict[str, Any]) -> bool:
    """Return whether a parameter's pieces hold each of its elements once, in order."""
    if has_blocks(entry):
        return _is_a_grid(entry["shape"], entry["pieces"])
    reached = 0
    for start, stop, rank in entry["pieces"]:
        if {type(start), type(stop), type(rank)} != {int} or not reached == start <= stop:
            return False
        reached = stop
    return bool(entry["pieces"]) and reached == math.prod(entry["shape"])


def _is_a_grid(shape: list[int], blocks: list[Any]) -> bool:
    if any(type(start) is int or len(start) != len(shape) for start, *_ in blocks):
        return False
    sides = {tuple(zip(start, stop, strict=True)) for start, stop, _ in blocks}
    cuts = [sorted({block[axis] for block in sides}) for axis in range(len(shape))]
    for length, along in zip(shape, cuts, strict=True):
        if not covers({"shape": [length], "pieces": [[*cut, 0] for cut in along]}):
            return False
    return len(blocks) == len(sides) == math.prod(map(len, cuts))


def _checksummed(fields: dict[str, Any]) -> list[bytes]:
    return [json.dumps(fields, sort_keys=True).encode()]
