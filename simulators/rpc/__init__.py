"""Remote procedure calls, with the names and the meaning of `torch.distributed.rpc`.

Every rank calls `init_rpc` first and `shutdown` last. In between, any rank can have any other run
a function. Arguments and results cost their bytes on the network, and the function costs the time
of the rank that runs it. A rank serves whenever it waits: for a reply, for a future, in a `dist`
call, or in `shutdown`.
"""

from simulators.rpc import functions
from simulators.rpc.calling import rpc_async, rpc_sync
from simulators.rpc.references import RRef, remote
from simulators.rpc.setup import TensorPipeRpcBackendOptions, get_worker_info, init_rpc, shutdown
from simulators.rpc.workers import WorkerInfo

__all__ = [
    "init_rpc", "shutdown", "TensorPipeRpcBackendOptions", "get_worker_info", "WorkerInfo",
    "rpc_sync", "rpc_async", "remote", "RRef", "functions",
]  # fmt: skip
