"""The folders of shards in a checkpoint: a new one for each save, and clearing away the old.

Two jobs may save to one checkpoint at once. So a save holds a file lock on its folder until it has
committed or given up, and the system releases that lock if the process is killed. A folder that is
not locked, and that the manifest does not name, can therefore never be needed again.
"""

import errno
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import locket

from simulators import fileio
from simulators.errors import DataError, FileError, SimulatorError
from simulators.parallel.sharded.manifest import FOLDER_NAME, NAME, Manifest

_IN_FOLDER = re.compile(r"rank-\d+\.safetensors|\.[0-9a-f]{32}\.draft")
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def new_folder(path: Path, has_values: bool) -> Iterator[str]:
    """Make a folder for a save's shards, and yield its name. No other save clears it meanwhile."""
    if os.path.exists(path / NAME):
        try:
            old = Manifest.read(path)
        except SimulatorError as error:
            raise FileError(f"{error} Move it away, or save to another folder.") from error
        if old.has_values and not has_values:
            raise DataError(
                f"{path} holds a checkpoint with values, which a model on 'meta' would replace "
                "with shapes alone. Save to another folder."
            )
    fileio.make_folder(path)
    folder = path.absolute() / f"shards-{secrets.token_hex(8)}"
    with _locked(folder):
        fileio.make_folder(folder)
        yield folder.name


def clear_old_folders(path: Path) -> None:
    """Delete the shards of earlier saves, and of saves that were killed. Other files stay."""
    for folder in path.glob("shards-*"):
        if FOLDER_NAME.fullmatch(folder.name) and not folder.is_symlink():
            # The checkpoint is whole even if this fails, and the next save tries again.
            with suppress(locket.LockError, OSError, SimulatorError), _locked(folder):
                # Read only now, since the folder's own save may have committed a moment ago.
                if Manifest.read(path).folder != folder.name:
                    _delete(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. If another save has it, this raises `LockError` at once."""
    file = folder.with_name(f".{folder.name}.lock")
    lock = locket.lock_file(file, timeout=0)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise FileError(f"Cannot write in {folder.parent}: {error.strerror}.") from error
        lock = None  # on such a file system, only one job can save at a time
    try:
        yield
    finally:
        if lock:
            lock.release()
        with suppress(OSError):
            file.unlink()


def _delete(folder: Path) -> None:
    for file in folder.iterdir():
        if _IN_FOLDER.fullmatch(file.name):
            file.unlink()
    folder.rmdir()
