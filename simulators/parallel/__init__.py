"""Training one model on many ranks, written on public `dist` calls and hooks."""

from simulators.parallel import comm_hooks, differentiable
from simulators.parallel.batch_norm import SyncBatchNorm
from simulators.parallel.checking import check_gradients
from simulators.parallel.context_parallel import ring_attention, split_sequence
from simulators.parallel.data import DistributedDataParallel
from simulators.parallel.deferred_init import deferred, materialize
from simulators.parallel.dtensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)
from simulators.parallel.experts import MixtureOfExperts
from simulators.parallel.grad_scaler import ShardedGradScaler
from simulators.parallel.layer_plans import gather_gradients, gather_state_dict, split_layers
from simulators.parallel.mesh import DeviceMesh, init_device_mesh
from simulators.parallel.pipeline import Pipeline
from simulators.parallel.replicas import check_replicas
from simulators.parallel.sampler import DistributedSampler
from simulators.parallel.schedule_check import check_schedule
from simulators.parallel.schedules import Schedule, make_schedule
from simulators.parallel.sharded.async_saving import async_save_sharded
from simulators.parallel.sharded.loading import load_sharded
from simulators.parallel.sharded.saving import save_sharded
from simulators.parallel.sharded.wrapper import FullyShardedDataParallel, MixedPrecision
from simulators.parallel.tensor_parallel import (
    ColumnParallelLinear,
    ParallelSelfAttention,
    RowParallelLinear,
)
from simulators.parallel.vocabulary import VocabParallelEmbedding, vocab_parallel_cross_entropy

__all__ = [
    "load_sharded",
    "save_sharded",
    "async_save_sharded",
    "FullyShardedDataParallel",
    "MixedPrecision",
    "DistributedDataParallel",
    "DistributedSampler",
    "SyncBatchNorm",
    "check_gradients",
    "check_replicas",
    "comm_hooks",
    "DeviceMesh",
    "init_device_mesh",
    "DTensor",
    "distribute_tensor",
    "Placement",
    "Replicate",
    "Shard",
    "Partial",
    "differentiable",
    "ColumnParallelLinear",
    "RowParallelLinear",
    "ParallelSelfAttention",
    "VocabParallelEmbedding",
    "vocab_parallel_cross_entropy",
    "ring_attention",
    "split_sequence",
    "MixtureOfExperts",
    "ShardedGradScaler",
    "deferred",
    "materialize",
    "split_layers",
    "gather_state_dict",
    "gather_gradients",
    "Pipeline",
    "Schedule",
    "make_schedule",
    "check_schedule",
]
