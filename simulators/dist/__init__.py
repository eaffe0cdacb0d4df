"""Communication between ranks, with the names and the meaning of `torch.distributed`.

These functions work inside a program that `sim.run` has started. Every member of a group must make
the same collectives in the same order. Calls that disagree or never meet raise an error that names
the ranks and their lines, where a cluster would hang.

A buffer is a contiguous tensor, NumPy array or CuPy array of any shape. Its dtype is bool, an
integer or a float, and a NumPy array may also be complex. Dtypes are never cast, and the buffers of
one call must be on one kind of device. Gradients do not flow through a call.

`src` and `dst` are global ranks, even in a group, and `group_src` and `group_dst` count within the
group. `all_reduce` explains the arguments that all collectives share.
"""

from simulators.dist.arguments import ReduceOp
from simulators.dist.caller import ProcessGroup
from simulators.dist.collective import (
    all_gather,
    all_gather_into_tensor,
    all_gather_single,
    all_reduce,
    all_to_all,
    all_to_all_single,
    barrier,
    broadcast,
    gather,
    reduce,
    reduce_scatter,
    reduce_scatter_single,
    reduce_scatter_tensor,
    scatter,
)
from simulators.dist.groups import (
    destroy_process_group,
    get_backend,
    get_global_rank,
    get_group_rank,
    get_process_group_ranks,
    get_rank,
    get_world_size,
    group,
    init_process_group,
    is_available,
    is_initialized,
    new_group,
    shrink_group,
)
from simulators.dist.messages import P2POp, batch_isend_irecv, irecv, isend, recv, send
from simulators.dist.monitoring import monitored_barrier
from simulators.dist.object_messages import recv_object_list, send_object_list
from simulators.dist.objects import (
    all_gather_object,
    broadcast_object_list,
    gather_object,
    scatter_object_list,
)
from simulators.dist.subgroups import new_subgroups, new_subgroups_by_enumeration
from simulators.dist.work import Work

__all__ = [
    "init_process_group", "destroy_process_group", "is_available", "is_initialized", "get_backend",
    "get_rank", "get_world_size", "new_group", "shrink_group", "group", "ProcessGroup",
    "new_subgroups", "new_subgroups_by_enumeration",
    "get_global_rank", "get_group_rank", "get_process_group_ranks",
    "send", "recv", "isend", "irecv", "batch_isend_irecv", "P2POp", "Work",
    "barrier", "broadcast", "reduce", "all_reduce", "gather", "scatter", "ReduceOp",
    "all_gather", "all_gather_into_tensor", "all_gather_single",
    "reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single",
    "all_to_all", "all_to_all_single", "broadcast_object_list", "all_gather_object",
    "gather_object", "scatter_object_list", "send_object_list", "recv_object_list",
    "monitored_barrier",
]  # fmt: skip
