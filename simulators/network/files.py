"""Files and the tables that describe topologies. A file's content says what kind it is."""

import re
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from simulators import fileio, terminal_text
from simulators.errors import InvalidFormat, TopologyError
from simulators.hardware import GPU, find_gpu
from simulators.network import nvidia_smi, trailer, wiring

FORMAT, VERSION = "collective-lab topology", 4
MAX_FILE_BYTES = 16 * 2**20

_EDITED = "Its file was edited after it was saved."

# A matrix may be quoted in a TOML file's comments, so the one field that TOML must have decides.
_TOML = re.compile(r"""^[ \t]*["']?kind["']?[ \t]*=""", re.MULTILINE)
_MATRIX = re.compile(r"GPU\[?\d|(?i:nvidia-smi|rocm|amd-smi)")
_AROUND_TOML = re.compile(r"^(```\w* *|[^\s=$]*\$ cat [^=\n]*)$", re.MULTILINE)


def write_table(path: fileio.PathLike, table: dict[str, Any]) -> None:
    """Write the table as TOML, between the format's version and a checksum."""
    version = VERSION if "storage" in table else 3  # which older releases can read too
    text = tomli_w.dumps({"format": FORMAT, "version": version} | table)
    try:
        data = text.encode()
    except UnicodeEncodeError as error:
        raise TopologyError(
            f"Cannot save {path}: TOML is UTF-8, which has no {text[error.start]!a}. Take that "
            "character out of the topology's names and notes."
        ) from error
    fileio.write(path, trailer.append(data))


def read_table(
    path: fileio.PathLike, *, gpu: str | GPU | None = None, **options: Any
) -> dict[str, Any]:
    """Read the table of a topology from TOML or from the output of `nvidia-smi topo -m`.

    `options` are the figures that the latter lacks. Each is None unless the user gave it.
    """
    data = terminal_text.read_bytes(path, MAX_FILE_BYTES, "a topology file")
    is_edited, lines = trailer.is_edited(path, data), terminal_text.lines_of(data)
    text = "\n".join(lines)
    if not text.strip():
        raise InvalidFormat(
            f"{path} is empty. It should hold TOML, or the output of `nvidia-smi topo -m`."
        )
    if not _TOML.search(text) and _MATRIX.search(text):
        machine = wiring.machine(nvidia_smi.read_matrix(path, lines), gpu=gpu, **options)
        return {"name": Path(path).stem, **machine}
    table = _read_toml(path, text)
    if given := [name for name, value in options.items() if value is not None]:
        raise TopologyError(
            f"{given[0]}= is for the output of `nvidia-smi topo -m`, but {path} is TOML and has "
            "its own figures. Change them in the file."
        )
    if is_edited and isinstance(notes := table.setdefault("notes", []), list):
        table["notes"] = [*(note for note in notes if note != _EDITED), _EDITED]
    if gpu is not None:
        table["gpu"] = find_gpu(gpu)
        if isinstance(notes := table.get("notes"), list) and notes:
            notes.append(f"The GPU was later changed to {table['gpu'].name}, but no speed with it.")
    return table


def _read_toml(path: fileio.PathLike, text: str) -> dict[str, Any]:
    try:
        table = tomllib.loads(_AROUND_TOML.sub("", text) + "\n")
    except (ValueError, RecursionError) as error:
        neither = "neither the output of `nvidia-smi topo -m` nor"
        what = "not" if _TOML.search(text) else neither
        raise InvalidFormat(f"{path} is {what} valid TOML: {error}.") from error
    for name, value in table.items():
        # Bytes that are not UTF-8 were read as U+FFFD, which could make two switches' names one.
        if name != "notes" and "\ufffd" in str(value):
            raise InvalidFormat(f"{path}: the field {name!r} is not UTF-8. Save the file as UTF-8.")
    if table.pop("format", FORMAT) != FORMAT:
        raise InvalidFormat(f"{path}: the field 'format' must be {FORMAT!r}.")
    fileio.check_version(path, version := table.pop("version", 1), VERSION)
    trailer.remove(path, table, required=version >= 3)
    return table
