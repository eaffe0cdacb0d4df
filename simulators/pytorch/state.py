"""What the stand-ins in one process have in common."""

from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from simulators.errors import InProcessError
from simulators.hardware import GPU, GPUS
from simulators.pytorch.timeline import StreamTimes
from simulators.runtime.rank import Rank


@dataclass(eq=False)
class Machine:
    """The machine as `torch.cuda` shows it, to any thread and even before a job has begun."""

    gpu: GPU = GPUS["a100"]
    device_count: int = 1
    device_index: int = 0  # of `torch.cuda.set_device`
    shapes_only: bool = False
    uses_cuda: bool = False
    """Until a program uses "cuda", its CPU tensors stand for the GPU's and are charged as such."""


@dataclass(eq=False)
class TorchRank:
    """A running rank, with what PyTorch has set going on it."""

    rank: Rank
    times: StreamTimes
    counted: WeakSet[Any] = field(default_factory=WeakSet)  # CPU tensors that stand for the GPU's
    transfers: dict[Any, None] = field(default_factory=dict)  # the unfinished ones, oldest first
    promised: deque[Any] = field(default_factory=deque)  # works whose futures are not yet set
    fusion: Any = None  # the fused kernel that the present ops are parts of
    compiled: Any = None  # its `CompiledRegions`, once it has called a compiled function
    has_made_world: bool = False  # a second default group is another group to the engine
    has_provisional_world: bool = False


node = Machine()

running: ContextVar[TorchRank | None] = ContextVar("torch_rank", default=None)
"""It is None on every thread but the rank's own, and in the workers of a `DataLoader`."""


def this_rank(what: str) -> TorchRank:
    """Return the running rank, for a call that cannot do without one."""
    if (me := running.get()) is None:
        raise InProcessError(
            f"{what} was called outside a rank's main thread. Simulated time belongs to that "
            "thread, so other threads and a DataLoader's workers cannot communicate. Make the call "
            "on the main thread, with async_op=True if it is to overlap with other work."
        )
    return me


def remark(note: str) -> None:
    """Add to the notes of the run, if there is one."""
    if me := running.get():
        me.rank.remark(note)
