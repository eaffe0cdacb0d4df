"""The arguments of `sim.run` that every host is told."""

from collections.abc import Sequence
from dataclasses import dataclass

from simulators.context import Probing
from simulators.faults.base import Fault
from simulators.faults.injection import Injection
from simulators.hardware import GPU
from simulators.tensors.devices import Device


@dataclass(frozen=True)
class RunSettings:
    """The checked arguments of `sim.run`, less the network, which only the engine needs."""

    world_size: int
    gpus_per_node: int
    backend: str
    timeout: float
    wall_timeout: float
    echo: bool
    seed: int
    gpu: GPU
    device: Device
    injections: Sequence[Injection[Fault]]
    checksums: bool
    op_costs: str
    process_per_rank: bool = False  # as for PyTorch and mpi4py, whose ranks need no isolation
    has_storage: bool = False
    is_folded: bool = False
    probing: Probing | None = None
