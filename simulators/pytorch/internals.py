"""All that touches PyTorch's private names, so that a new version has one place to be checked.

A constant is the place of something that another module replaces, written as "module:attribute".
`patching.apply` fails at start-up if one of them is not there.
"""

import atexit
import importlib
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed.distributed_c10d as c10d
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

__all__ = ["tree_map_only"]

_C10D = "torch.distributed.distributed_c10d"

# Devices.
INITIALIZE_CUDA = "torch.cuda:_lazy_init"
PARSE_TO = "torch._C._nn:_parse_to"
MAKE_WRAPPER = "torch:Tensor._make_wrapper_subclass"
GROUP_BY_DEVICE = "torch._C:_group_tensors_by_device_and_dtype"
ACCELERATOR = "torch._C:_get_accelerator", "torch._C:_accelerator_getAccelerator"
EXCHANGE_DEVICE = (
    "torch.cuda:_exchange_device",
    "torch.cuda:_maybe_exchange_device",
    "torch._C:_accelerator_exchangeDevice",
    "torch._C:_accelerator_maybeExchangeDevice",
)
MEMORY_HISTORY = "torch.cuda.memory:_record_memory_history", "torch.cuda.memory:_dump_snapshot"
SLEEP_ON_GPU = "torch.cuda:_sleep"
DTENSOR_HAS_RNG = "torch.distributed.tensor._random:is_rng_supported_mesh"

# The compiler.
WRAP_FOR_COMPILER = "torch._dynamo.eval_frame:OptimizeContext.__call__"

# Communication.
NEW_GROUP = f"{_C10D}:_new_process_group_helper"
SET_TIMEOUT = f"{_C10D}:_set_pg_timeout"
RENDEZVOUS_STORE = "torch.distributed.rendezvous:_create_c10d_store"
WAIT_FOR_FUTURE = "torch._C:Future.wait"
FUTURE_IS_DONE = "torch._C:Future.done"
COUNT_JOINED = "torch.distributed:Reducer._set_forward_pass_work_handle"
SAVE_IN_THREAD = "torch.distributed.checkpoint._async_thread_executor:ThreadPoolExecutor"

# Processes. The first two are private to Python.
PROCESS_MAIN = "multiprocessing.process:BaseProcess._bootstrap"
CHILD_PREPARATION = "multiprocessing.spawn:get_preparation_data"
NEEDED_BY_OPTIMIZERS = "torch._dynamo"

_PLAIN = torch.Tensor, torch.nn.Parameter
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_dispatch_mode = torch._C._get_dispatch_mode
_Key = torch._C.DispatchKey

_device_of = torch._C.TensorBase.device.__get__
is_done = torch._C.Future.done
new_generator = torch._C.Generator
work_of_future = torch._C._distributed_c10d._create_work_from_future


# Tensors.


def factories() -> list[str]:
    """Return the names in `torch` of the functions that make a tensor on the default device."""
    names = (function.__name__ for function in _device_constructors())
    return [name for name in names if hasattr(torch, name)]


def default_device() -> Any:
    """Return the device of `torch.set_default_device` or `with torch.device(...)`, or None."""
    for place in reversed(range(torch._C._len_torch_function_stack())):
        if isinstance(mode := torch._C._get_function_stack_at(place), DeviceContext):
            return mode.device
    return None


def real_device(tensor: torch.Tensor) -> Any:
    """Return the device that C++ knows a tensor to be on."""
    if type(tensor) in _PLAIN:
        return _device_of(tensor)
    with torch._C.DisableTorchFunction():
        return _device_of(local(tensor))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that holds the values of a wrapper such as `DTensor`, or else itself."""
    if type(tensor) in _PLAIN:
        return tensor
    if hasattr(tensor, "__tensor_flatten__"):
        return local(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
    shards = getattr(tensor, "_local_shards", None)  # of FSDP 1's `ShardedTensor`
    return shards[0].tensor if shards else tensor


def storage_of(tensor: torch.Tensor) -> Any:
    """Return the storage of a tensor's values, or None if it has none."""
    try:
        if type(tensor) in _PLAIN:
            return tensor.untyped_storage()
        with torch._C.DisableTorchFunction():
            return local(tensor).untyped_storage()
    except RuntimeError:
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # as under `vmap`
            return storage_of(torch._C._functorch.get_unwrapped(tensor))
        with unobserved():
            if tensor.layout == torch.strided or tensor.is_mkldnn:
                return None
            return (tensor._values() if tensor.is_sparse else tensor.values()).untyped_storage()


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's elements fill a stretch of memory, in any order."""
    return bool(torch.ops.aten.is_non_overlapping_and_dense(tensor))


def own_parameters(module: torch.nn.Module) -> list[torch.Tensor]:
    """Return a module's parameters without its children's, at less cost than `parameters`."""
    return [each for each in module._parameters.values() if each is not None]


# Ops.


class DispatchMode(TorchDispatchMode):
    """A mode that is spared the guard against `torch.compile`, which never traces anything here."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextmanager
def unobserved() -> Iterator[None]:
    """Run ops as bare kernels, which autograd, autocast and the modes do not see."""
    with (
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
    ):
        yield


without_autocast = torch._C._DisableAutocast


def has_cpu_autocast(op: Any) -> bool:
    """Return whether the CPU's autocast has a rule for an op."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _Key.AutocastCPU))


def is_faking() -> bool:
    """Return whether ops are run on fake tensors, as `DTensor` does to learn their shapes."""
    return _dispatch_mode(_FAKE) is not None


def schema_of(op: Any) -> Any:
    """Return an op's `FunctionSchema`, which says which arguments it writes to."""
    return op._schema


def own_kernel(op: Any) -> Callable[..., Any] | None:
    """Return a function that runs an op past the modes, if it is made of other ops.

    Such an op is one of a library's own, or one that autograd would have taken apart had it not
    been for `inference_mode`.
    """
    name, has_kernel = op.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    if not torch._C._dispatch_has_kernel(name):
        return None
    is_composite = has_kernel(name, _Key.CompositeImplicitAutograd)
    if op.namespace == "aten" and (has_kernel(name, _Key.CPU) or not is_composite):
        return None
    keys = torch._C.DispatchKeySet(_Key.CPU)
    return lambda *args, **kwargs: op.redispatch(keys, *args, **kwargs)


def modified(scores: torch.Tensor, score_mod: Callable[..., Any]) -> torch.Tensor:
    """Apply a `score_mod` of FlexAttention to each score, with its four indices."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch.nn.attention.flex_attention import _vmap_for_bhqkv

    indices = [torch.arange(size, device=scores.device) for size in scores.shape]
    with TransformGetItemToIndex():
        return _vmap_for_bhqkv(score_mod, prefix=(0,))(scores, *indices)


def softmax_of_masked(scores: torch.Tensor) -> torch.Tensor:
    """Return the softmax over the last axis, which is zero for a row that is all masked out."""
    return torch._safe_softmax(scores, -1)


def is_inductor(compiler: Any) -> bool:
    """Return whether an `OptimizeContext` has the default backend, which is the one that fuses."""
    backend = torch._dynamo.eval_frame.innermost_backend(compiler.callback)
    return getattr(backend, "compiler_name", None) == "inductor"


def turn_torchscript_off() -> None:
    """Make `torch.jit.script` return its function, as `PYTORCH_JIT=0` does."""
    torch.jit._state.disable()


# Processes.


def import_what_optimizers_need() -> None:
    """Import now, for all ranks, what each would otherwise take seconds over in its first step."""
    compiler = importlib.import_module(NEEDED_BY_OPTIMIZERS)
    atexit.unregister(compiler.utils.dump_compile_times)  # which is slow, and has nothing to tell


def fork_instead_of_spawning(preload: list[str]) -> None:
    """Let `multiprocessing` start its new processes from a server that has these modules."""
    contexts: Any = multiprocessing.context
    contexts.SpawnProcess._Popen = staticmethod(contexts.ForkServerProcess._Popen)
    multiprocessing.set_forkserver_preload(preload)


# Autograd.


def is_in_backward() -> bool:
    """Return whether this code was called by a backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)


def is_in_a_node() -> bool:
    """Return whether a node of the graph is running, as it is not at the end of a pass."""
    return torch._C._current_autograd_node() is not None


def next_node_number() -> int:
    """Return the sequence number that this thread's next node of the graph will get."""
    return int(torch._C._autograd._get_sequence_nr())


def running_node_number() -> int | None:
    """Return the sequence number of the node that backward is running, if there is one."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def at_end_of_backward(callback: Callable[[], object]) -> bool:
    """Have a function called when this backward pass is over. Return False if it is too late."""
    if not is_in_a_node():
        return False
    torch.autograd.Variable._execution_engine.queue_callback(callback)
    return True


# Process groups.


def register_group(group: Any, backend: str, store: Any, name: str, tag: str | None) -> None:
    """Enter a new group in the tables of `torch.distributed`."""
    config = str(c10d.BackendConfig(backend))
    tag = f"user:{tag}" if tag else None
    c10d._register_pg_in_world(
        group, backend, store, name, config, pg_tag=tag, add_to_default_tag=not tag
    )


def tagged_group(tag: str | None, ranks: list[int]) -> tuple[Any, Any] | None:
    """Return the group, with its store, that a functional collective has made under this tag."""
    group = tag and c10d._find_pg_by_ranks_and_tag(tag, ranks)
    return (group, c10d._world.pg_map[group][1]) if group else None


class PrivateGroupMethods:
    """The private methods of a `ProcessGroup` that PyTorch's wrappers call."""

    devices: list[Any]
    name: Any
    all_gather_single: Any
    reduce_scatter_single: Any
    supports_splitting = supports_coalescing = supports_time_estimate = False

    @property
    def _device_types(self) -> list[Any]:
        return self.devices

    def _get_backend(self, device: Any) -> Any:
        return self

    def _get_backend_name(self) -> str:
        return str(self.name())

    def _allgather_base(self, *arguments: Any) -> Any:
        return self.all_gather_single(*arguments)

    def _reduce_scatter_base(self, *arguments: Any) -> Any:
        return self.reduce_scatter_single(*arguments)

    def _start_coalescing(self, device: Any) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: Any) -> Any:
        return self.end_coalescing()

    start_coalescing: Any
    end_coalescing: Any


class PrivateWorkMethods:
    """The private methods of a `Work` that PyTorch calls."""

    source_rank: Any

    def _source_rank(self) -> int:
        return int(self.source_rank())
