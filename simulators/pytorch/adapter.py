"""The `Adapter` of PyTorch: what is changed in it once, and what is set up for each rank."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from simulators import context
from simulators.errors import NotSupported
from simulators.processes import clocks
from simulators.processes.rank_process import seed_of
from simulators.pytorch import environment, failures, internals, patching
from simulators.pytorch.cuda import autocast, generators, properties, streams, tensors  # noqa: F401
from simulators.pytorch.distributed import background, groups, store, work  # noqa: F401
from simulators.pytorch.ops import attention, compiling, dispatch, gpu_only, spans  # noqa: F401
from simulators.pytorch.state import TorchRank, node, running
from simulators.pytorch.timeline import StreamTimes
from simulators.runtime.rank import Rank

SPAWNING = "torch.multiprocessing.spawn:start_processes", "torch.multiprocessing:start_processes"


def install() -> None:
    """Prepare the process from which ranks are forked."""
    internals.import_what_optimizers_need()
    change_pytorch()


@cache
def change_pytorch() -> None:
    """Make the replacements that the modules above have listed."""
    groups.add_nccls_names()
    patching.apply()
    gpu_only.register()
    autocast.register()
    torch.backends.mha.set_fastpath_enabled(False)  # which would hide a whole layer in one op
    internals.turn_torchscript_off()
    torch.serialization.register_package(0, lambda storage: None, tensors.load_onto)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_leave_rank)


@contextmanager
def on_rank(rank: Rank) -> Iterator[None]:
    """Start a rank as torchrun would, and let PyTorch act for it."""
    settings = rank.host.settings
    per_node = settings.gpus_per_node
    os.environ.update(environment.torchrun_variables(rank.rank, rank.world_size, per_node))
    node.gpu, node.device_count = settings.gpu, min(per_node, rank.world_size)
    os.environ.update(environment.WITHOUT_KERNELS | os.environ)
    node.shapes_only = rank.shapes_only
    torch.manual_seed(seed_of(settings.seed, rank.rank))
    with dispatch.ChargingMode(), acting_for(rank):
        yield


@contextmanager
def acting_for(rank: Rank) -> Iterator[None]:
    """Charge this thread's ops to a rank, and let its clocks and its calls be that rank's."""
    me = TorchRank(rank, StreamTimes(rank))
    if node.uses_cuda:
        me.times.run_ahead()
    if rank.shapes_only:
        rank.remark(
            "This run was on shapes alone. Its times, traffic and memory hold, but the losses and "
            "other values that it printed mean nothing."
        )
    running.set(me)
    clocks.in_use.set(me.times)
    try:
        yield
        me.times.synchronize_all()
        work.finish_all(me)
    except Exception as error:
        failures.add_hint(error)
        raise
    finally:
        rank.move_to(max(rank.now, rank.woken_at))
        streams.set_stream(streams.default_stream())
        running.set(None)
        clocks.in_use.set(None)


@patching.around(*SPAWNING)
def _spawn(real: Any, *args: Any, **kwargs: Any) -> Any:
    if running.get():
        raise NotSupported(
            "This program starts its own ranks with torch.multiprocessing.spawn, but is already "
            "running on one. Run it with `collective-lab python script.py`."
        )
    return real(*args, **kwargs)


@patching.around("torch:save")
def _save(real: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(f, str | os.PathLike):  # which C++ opens, with no audit event
        sys.audit("open", os.fspath(f), "w", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    return real(obj, f, *args, **kwargs)


def _leave_rank() -> None:
    """A process that a rank forks, such as a worker of its `DataLoader`, is no rank."""
    for variable in (running, clocks.in_use, context.running):
        variable.set(None)
    gc.enable()  # which the rank's ledger had put on a schedule of its own
