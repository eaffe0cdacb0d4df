"""What the commands do alike with their arguments: find a topology, check a path, name a flag."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from simulators import Topology, fileio, phrases
from simulators.errors import FileError, TopologyError
from simulators.hardware import GPUS
from simulators.network.presets import PRESETS

# The library's advice is for Python. These say the same to someone in a shell.
_REWORDED = {
    r"topology=Topology\.load\(its (.*?)\)": r"--topology a file with the output of `\1`",
    r"Topology\.preset\('([\w-]+)'\)": r"--topology \1",
    r"which Topology\.load reads": "which goes after --topology",
    r"evaluate\(topology, measurements\) shows": "the plot shows",
    r" Set it with (?:nvlink|pcie)_bandwidth=\.": "",  # the fit replaces both
    r"give your own sim\.GPU\(\.\.\.\)": "change [gpu] in the TOML file",
    r"Use Topology\.cluster\(.*": 'Give --topology a preset, or a file of kind "cluster".',
}
_KEYWORD = re.compile(
    r"\b(world_size|gpus_per_node|nics_per_node|nic_bandwidth|(?:collective|gpu|algorithm)(?==))\b"
    r"(?:=(?:'(\w+)')?)?"
)


def in_flags(message: object, options: Namespace) -> str:
    """Reword a message for the shell: `collective='reduce'` becomes "--collective reduce".

    The names of files stay as they are.
    """
    paths = [*getattr(options, "logs", []), options.topology]
    names = {name for path in paths if path for name in (path, Path(path).name) if name}
    files = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    pieces = re.split(rf"((?<![\w.])(?:{files})(?![\w=]))", str(message))
    pieces[::2] = map(_reworded, pieces[::2])
    return "".join(pieces)


def _reworded(text: str) -> str:
    for python, shell in _REWORDED.items():
        text = re.sub(python, shell, text)
    if "does not describe a topology" in text:  # what follows is about the fields of a file
        return text
    return _KEYWORD.sub(lambda word: f"--{word[1].replace('_', '-')} {word[2] or ''}".strip(), text)


def topology_file(name: str, known: Iterable[str]) -> str:
    """Return `name` if it looks like a file, or else raise with the `known` names as choices."""
    if fileio.locate(name).suffix or fileio.locate(name).exists():
        return name
    raise TopologyError(
        f"There is no topology {name!r}. {phrases.choices(name, known)} Or give --topology a TOML "
        "file, or one with the output of `nvidia-smi topo -m`."
    )


def add_machine(command: ArgumentParser, topology: str | None, default: str) -> None:
    """Add the options that `machine` reads."""
    add, matrix = command.add_argument, "the output of nvidia-smi topo -m"
    names = f"{', '.join(PRESETS)}, a TOML file, or a file with {matrix}"
    add("--topology", metavar="NAME_OR_FILE", default=topology, help=f"{names} ({default})")
    add("--gpu", metavar="NAME", help=", ".join(GPUS))
    add("--nics-per-node", metavar="N", type=count, help="how many are in use")
    add("--nic-bandwidth", metavar="RATE", help=f"such as '400 Gb/s', for {matrix}")


def count(text: str, least: int = 1) -> int:
    """Parse a whole number."""
    if not text.isdecimal() or int(text) < least:
        raise ArgumentTypeError(f"give a whole number from {least} up, not {text!r}")
    return int(text)


def machine(options: Namespace) -> Topology:
    """Make the topology that --topology names, with --gpu, --nic-bandwidth and --nics-per-node."""
    name, gpu, nics = options.topology, options.gpu, options.nics_per_node
    if name not in PRESETS:
        path = topology_file(name, PRESETS)
        load = partial(Topology.load, path, gpu=gpu, nic_bandwidth=options.nic_bandwidth)
        try:
            return load(nics_per_node=nics)
        except TopologyError:  # only a matrix takes the count as it is read
            return load().resized(nics_per_node=nics)
    if options.nic_bandwidth is not None:
        raise TopologyError(
            f"--nic-bandwidth is for the output of `nvidia-smi topo -m`, but {name} is a preset "
            "and has its own figures. Leave it out."
        )
    return Topology.preset(name, gpu=gpu).resized(nics_per_node=nics)


def check_output(path: str, flag: str, others: dict[str | None, str]) -> None:
    """Raise if `path` cannot be written, or would overwrite another file of the command.

    This is called before the work starts, so that a mistyped path wastes none. `others` maps the
    command's other paths to their roles, such as "the script".
    """
    target = fileio.locate(path)
    if target.exists() and not target.is_file():
        cause = "it is a folder" if target.is_dir() else "it is no ordinary file"
    elif not target.parent.is_dir():
        cause = f"there is no folder {target.parent}"
    else:
        roles = (role for other, role in others.items() if other and _is_same(target, other))
        cause = next((f"it is {role}" for role in roles), "")
    if cause:
        raise FileError(f"Cannot write {target}: {cause}. Give {flag} another path.")


def _is_same(target: Path, other: str) -> bool:
    path = fileio.locate(other)
    if target.exists() and path.exists():
        return target.samefile(path)  # also where the file system ignores case
    return target.resolve() == path.resolve()
