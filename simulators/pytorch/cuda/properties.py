"""What `torch.cuda` says of the GPUs and their memory, and what it cannot do here."""

from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from simulators import units
from simulators.errors import NotSupported
from simulators.hardware import GPUS, generation_like
from simulators.pytorch import failures, internals
from simulators.pytorch.cuda.devices import Device, index_of
from simulators.pytorch.patching import around, change, instead_of
from simulators.pytorch.state import node, remark, running
from simulators.tensors.memory import Ledger

BUS_WIDTH = 5120  # bits, each of which carries two in a cycle


def _both(name: str, in_accelerator: str | None = None) -> tuple[str, str]:
    return f"torch.cuda:{name}", f"torch.accelerator:{in_accelerator or name}"


def _always(value: Any, *places: str) -> None:
    instead_of(*places)(lambda *_, **__: value)


_always(True, "torch.cuda:is_available", "torch.cuda:can_device_access_peer")
_always(True, "torch.backends.cuda:is_built")
_always(False, "torch.cuda:is_current_stream_capturing", "torch.backends.cudnn:is_acceptable")
_always(None, internals.INITIALIZE_CUDA, "torch.cuda:ipc_collect", *_both("empty_cache"))
_always(None, "torch.cuda:set_sync_debug_mode", *_both("reset_accumulated_memory_stats"))
_always(None, "torch.cuda.profiler:start", "torch.cuda.profiler:stop")
_always(SimpleNamespace(cudaProfilerStart=int, cudaProfilerStop=int), "torch.cuda:cudart")
_always(Device("cuda"), *internals.ACCELERATOR)
_always((2, 27, 5), "torch.cuda.nccl:version")
_always([], "torch.cuda:get_arch_list")
change("torch.version:cuda", lambda real: real or "12.8")


# Which GPUs there are.


@dataclass(frozen=True)
class DeviceProperties:
    """What `torch.cuda.get_device_properties` returns."""

    name: str
    total_memory: int
    major: int
    minor: int
    multi_processor_count: int
    memory_clock_rate: int  # in kHz, and with the next gives the memory's bandwidth
    memory_bus_width: int = BUS_WIDTH
    warp_size: int = 32
    max_threads_per_multi_processor: int = 2048
    is_integrated: bool = False


@instead_of("torch.cuda:get_device_properties")
def _properties(device: Any = None) -> DeviceProperties:
    generation = generation_like(node.gpu)
    name = f"NVIDIA {node.gpu.name.upper()}" if node.gpu.name in GPUS else node.gpu.name
    capacity = int(min(node.gpu.memory, 2**62))
    clock = round(min(node.gpu.memory_bandwidth, 2**62) / (2 * BUS_WIDTH / 8) / 1000)
    major, minor = generation.capability
    return DeviceProperties(name, capacity, major, minor, generation.multiprocessors, clock)


@instead_of("torch.cuda:is_bf16_supported")
def _has_bfloat16(including_emulation: bool = True) -> bool:
    return including_emulation or _properties().major >= 8


@instead_of("torch.cuda:is_initialized")
def _is_initialized() -> bool:
    return node.uses_cuda


@instead_of("torch.cuda:device_count")
def _device_count() -> int:
    return node.device_count


@instead_of(*_both("current_device", "current_device_index"))
def _current_device() -> int:
    return node.device_index


@instead_of(*_both("set_device", "set_device_index"))
def _set_device(device: Any) -> None:
    if (index := index_of(device)) is None or index < 0:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    node.device_index = index


@instead_of(*internals.EXCHANGE_DEVICE)
def _exchange_device(index: int) -> int:
    before = node.device_index
    if index >= 0:
        node.device_index = index
    return before


# Memory. There is no cache of freed blocks, so what is reserved is what is allocated.


def _ledger() -> Ledger:
    me = running.get()
    return me.rank.memory if me else Ledger("", node.gpu.memory)


@instead_of(*_both("memory_stats"))
def _memory_stats(device: Any = None) -> dict[str, int]:
    ledger, stats = _ledger(), defaultdict[str, int](int, num_alloc_retries=0, num_ooms=0)
    for kind in ("allocated", "reserved", "active", "requested"):
        stats[f"{kind}_bytes.all.current"] = ledger.used
        stats[f"{kind}_bytes.all.peak"] = ledger.peak
    return stats


@instead_of(*_both("reset_peak_memory_stats"))
def _reset_peak(device: Any = None) -> None:
    ledger = _ledger()
    ledger.peak = ledger.used


@instead_of(*_both("mem_get_info", "get_memory_info"))
def _free_and_total(device: Any = None) -> tuple[int, int]:
    total = _properties().total_memory
    return total - _ledger().used, total


@instead_of("torch.cuda:memory_summary")
def _memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    held = _ledger().by_category() | {"peak": _ledger().peak}
    return "\n".join(f"{name}: {units.show_size(size)}" for name, size in held.items())


@instead_of("torch.cuda:set_per_process_memory_fraction")
def _limit_memory(fraction: float, device: Any = None) -> None:
    _ledger().capacity = fraction * _properties().total_memory


@instead_of(*internals.MEMORY_HISTORY)
def _record_memory_history(*_: Any, **__: Any) -> None:
    remark("PyTorch's memory history is not recorded. The run's memory view shows the same.")


# What needs a real GPU.


@instead_of(
    "torch.cuda:CUDAGraph.__new__",
    "torch.cuda:make_graphed_callables",
    "torch.cuda:MemPool.__new__",
)
def _no_graphs(*_: Any, **__: Any) -> None:
    raise NotSupported(
        "CUDA graphs and memory pools are not simulated. Run the same ops without them."
    )


@instead_of(*(f"torch.cuda:{name}" for name in ("utilization", "temperature", "power_draw")))
def _no_sensors(device: Any = None) -> None:
    raise NotSupported("A simulated GPU has no sensors. The run's summary says how busy it was.")


@instead_of("torch.nn.parallel.comm:scatter", "torch.nn.parallel.comm:broadcast_coalesced")
def _no_data_parallel(*_: Any, **__: Any) -> None:
    raise NotSupported(
        "A process has one simulated GPU, so nn.DataParallel cannot spread a batch over several. "
        "Use DistributedDataParallel under `collective-lab torchrun`."
    )


@instead_of("triton.runtime.jit:JITFunction.run", "triton.runtime.autotuner:Autotuner.run")
def _no_triton(*_: Any, **__: Any) -> None:
    raise NotSupported(f"This launches a Triton kernel. {failures.NO_KERNELS}")


@around("torch.utils.cpp_extension:load", "torch.utils.cpp_extension:load_inline")
def _no_cuda_extensions(real: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    if real.__name__ == "load":
        has_cuda = ".cu'" in repr(args[0] if args else kwargs.get("sources"))
    else:
        has_cuda = bool(args[1] if len(args) > 1 else kwargs.get("cuda_sources"))
    if has_cuda:
        raise NotSupported(f"The extension {name!r} has CUDA code. {failures.NO_KERNELS}")
    return real(name, *args, **kwargs)
