"""The groups for which a program asks for NCCL, and the calls that NCCL would refuse on them."""

import sys
from traceback import walk_stack
from typing import Any

import numpy as np

from simulators.calls import MONITORED, WORLD, Call, NcclMessage
from simulators.context import RunningRank
from simulators.warnings import NotOnNccl

DTYPES_IT_LACKS = frozenset(map(np.dtype, ["int16", "uint16", "longdouble", "clongdouble"]))


def choose_backend(rank: RunningRank, group: int, backend: str | None, device_id: Any) -> None:
    """Note whether a group asks for NCCL. One that names no backend has that of the world."""
    groups = rank.dist.nccl_groups
    if "nccl" in str(backend).lower() or (backend is None and WORLD in groups):
        groups[group] = device_id is not None or groups.get(WORLD, False)


def check(rank: RunningRank, call: Call, is_batched: bool) -> None:
    """Warn if NCCL would refuse a call, and note a message for the checks at the end of the run."""
    if not _is_the_programs_own():
        return
    if call.is_message:
        message = NcclMessage(is_batched, is_eager=rank.dist.nccl_groups[call.group])
        rank.dist.nccl_messages[call.index] = message
    if call.kind == "recv" and call.peer is None:
        rank.warn(NotOnNccl, "NCCL cannot receive from any rank. Give src=, or use a gloo group.")
    elif call.name == MONITORED:
        rank.warn(NotOnNccl, "NCCL has no monitored_barrier. Make it on a gloo group.")
    elif call.reduction in ("BAND", "BOR", "BXOR"):
        text = f"NCCL has no {call.reduction}. For flags, use MIN or MAX, or a gloo group."
        rank.warn(NotOnNccl, text)
    elif call.dtype in DTYPES_IT_LACKS:
        rank.warn(NotOnNccl, f"NCCL has no {call.dtype}. Convert the buffer to 32 or 64 bits.")


def _is_the_programs_own() -> bool:
    """A pipeline of ours sends as it likes, since on a cluster it would be PyTorch's."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in walk_stack(sys._getframe()))
    adapters = ("simulators.dist.", "simulators.pytorch.")
    outside = (module for module in modules if not module.startswith(adapters))
    return not next(outside).startswith("simulators.")
