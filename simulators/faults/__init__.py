"""What can go wrong on a cluster, as data for `sim.run(..., faults=[...])`."""

from simulators.faults.base import Fault, OnCall, OnFile, OnMessage
from simulators.faults.links import CutLink, LinkFault, Partition, SlowLink
from simulators.faults.messages import (
    BitFlip,
    Delay,
    Drop,
    MessageFault,
    NaN,
    SocketFailure,
    Truncate,
)
from simulators.faults.ranks import (
    Crash,
    CudaFailure,
    DeviceFailure,
    Freeze,
    Jitter,
    KernelFailure,
    OutOfMemory,
    RandomCrashes,
    RankFault,
    Straggler,
)

__all__ = [
    "Fault", "RankFault", "LinkFault", "MessageFault", "OnCall", "OnMessage", "OnFile",
    "Crash", "RandomCrashes", "Freeze", "Straggler", "Jitter",
    "OutOfMemory", "DeviceFailure", "KernelFailure", "CudaFailure",
    "SlowLink", "CutLink", "Partition",
    "Drop", "Delay", "Truncate", "BitFlip", "NaN", "SocketFailure",
]  # fmt: skip
