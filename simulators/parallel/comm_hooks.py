"""Ways to average a bucket of gradients, for `DistributedDataParallel.register_comm_hook`.

`hook(state, bucket)` starts the communication and returns a function. That is called when backward
has ended: it waits, and gives the flat mean. Below, n gradients are averaged over p ranks.
The hooks for int8 and top-k leave a sparse bucket to `allreduce_hook`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from simulators import dist
from simulators.errors import InvalidOperation
from simulators.parallel.replicas import Group
from simulators.tensors.dtypes import int32, int64
from simulators.tensors.ops.joining import cat
from simulators.tensors.ops.quantize import dequantize_int8, quantize_int8
from simulators.tensors.tensor import Tensor

__all__ = [
    "GradBucket", "TopKState",
    "allreduce_hook", "fp16_compress_hook", "int8_compress_hook", "topk_compress_hook",
]  # fmt: skip

Finish = Callable[[], Tensor]

BLOCK = 256  # int8 codes that share a scale


@dataclass(frozen=True, eq=False)
class GradBucket:
    """Some parameters' gradients in one flat tensor, as a communication hook is given them."""

    _index: int
    _buffer: Tensor
    _parameters: Sequence[Tensor]

    def index(self) -> int:
        """Return the bucket's number, which is 0 for the one that is sent first.

        A number means the same parameters in every step.
        """
        return self._index

    def buffer(self) -> Tensor:
        """Return this rank's own gradients, end to end. A hook may overwrite them.

        A sparse gradient has a bucket to itself, whose buffer is that sparse tensor.
        """
        return self._buffer

    def parameters(self) -> list[Tensor]:
        """Return the parameters whose gradients these are, in the buffer's order."""
        return list(self._parameters)


def allreduce_hook(process_group: Group, bucket: GradBucket) -> Finish:
    """Average a bucket with one all-reduce, as the wrapper does by default.

    Its state is the process group, or None for all ranks.
    """
    return _summing(bucket.buffer().div_(dist.get_world_size(process_group)), process_group, bucket)


def fp16_compress_hook(process_group: Group, bucket: GradBucket) -> Finish:
    """Average a bucket in float16, which sends half of float32's bytes.

    It divides by the number of ranks first, so that the sum does not overflow. Its state is the
    process group, or None for all ranks.
    """
    share = bucket.buffer().div_(dist.get_world_size(process_group)).half()
    return _summing(share, process_group, bucket)


def _summing(share: Tensor, group: Group, bucket: GradBucket) -> Finish:
    work = dist.all_reduce(share, group=group, async_op=True, name=f"bucket {bucket.index()}")

    def finish() -> Tensor:
        _wait(work)
        return share

    return finish


def int8_compress_hook(process_group: Group, bucket: GradBucket) -> Finish:
    """Average a bucket as int8 codes, which sends about a quarter of float32's bytes.

    Each 256 codes share a scale. Codes with different scales cannot be added, so this is an
    all-reduce by hand: in an all-to-all each rank collects one part, which it averages, and then
    all gather the parts. That all-gather starts only when backward has ended. Its state is the
    process group, or None for all ranks.
    """
    if bucket.buffer().is_sparse:
        return allreduce_hook(process_group, bucket)
    size, flat = dist.get_world_size(process_group), bucket.buffer()
    name = f"bucket {bucket.index()}"
    own = quantize_int8(cat([flat, flat.new_zeros(-len(flat) % (size * BLOCK))]), BLOCK)
    codes, scales = parts = [x.new_empty(x.shape) for x in own]
    works = [
        dist.all_to_all_single(part, x, group=process_group, async_op=True, name=name)
        for part, x in zip(parts, own, strict=True)
    ]

    def finish() -> Tensor:
        """Average this rank's part of the bucket, and gather the other ranks' parts."""
        _wait(*works)
        mean = dequantize_int8(codes, scales, BLOCK).view(size, len(codes) // size).mean(0)
        gathered = _gathering(quantize_int8(mean, BLOCK), process_group, name)()
        return dequantize_int8(gathered[0], gathered[1], BLOCK)[: len(flat)]

    return finish


@dataclass(eq=False)
class TopKState:
    """The settings and the memory of `topk_compress_hook`. Give each model its own.

    Attributes:
        process_group: The ranks that average. The default is all.
        fraction: The share of each bucket that a rank sends, above 0 and at most 1.
        error_feedback: Whether what a rank holds back is added to its next gradient, so that
            nothing is lost for good.
        residuals: What was held back, by bucket. It takes as much memory as the gradients, and is
            in no `state_dict`.
    """

    process_group: Group = None
    fraction: float = 0.01
    error_feedback: bool = True
    residuals: dict[int, Tensor] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if not 0 < self.fraction <= 1:
            raise InvalidOperation(
                f"fraction must be above 0 and at most 1, not {self.fraction}. 0.01 sends 1%."
            )


def topk_compress_hook(state: TopKState, bucket: GradBucket) -> Finish:
    """Average a bucket from only each rank's largest gradients.

    Ranks choose different elements, so the values and their indices are gathered and not reduced.
    On p ranks that sends p × `fraction` times the bytes of a ring all-reduce, so it saves nothing
    once p reaches 1 / `fraction`.

    Example:
        >>> from simulators.parallel.comm_hooks import TopKState, topk_compress_hook
        >>> def step(rank):
        ...     model = parallel.DistributedDataParallel(nn.Linear(4, 1, bias=False))
        ...     model.register_comm_hook(TopKState(fraction=0.25), topk_compress_hook)
        ...     model(sim.tensor([1.0, 8.0, 2.0, 3.0])).sum().backward()
        ...     return model.module.weight.grad.tolist()
        >>> sim.run(step, 2).results[0]
        [[0.0, 8.0, 0.0, 0.0]]
    """
    if not isinstance(state, TopKState):
        raise TypeError("topk_compress_hook needs a state, such as TopKState(fraction=0.01).")
    flat = bucket.buffer()
    if flat.is_sparse:
        return allreduce_hook(state.process_group, bucket)
    if bucket.index() in state.residuals:
        flat.add_(state.residuals.pop(bucket.index()))
    places = flat.abs().topk(math.ceil(state.fraction * len(flat)))[1]
    chosen = [flat[places], places.to(int32 if len(flat) < 2**31 else int64)]
    gathered = _gathering(chosen, state.process_group, f"bucket {bucket.index()}")
    if state.error_feedback:
        state.residuals[bucket.index()] = residual = flat.clone()
        residual[places] = 0

    def finish() -> Tensor:
        """Add all ranks' chosen values into a bucket of zeros."""
        values, places = gathered()
        values /= dist.get_world_size(state.process_group)
        return flat.zero_().index_add_(0, places, values)

    return finish


def _gathering(own: Sequence[Tensor], group: Group, name: str) -> Callable[[], list[Tensor]]:
    """Start an all-gather of each tensor, and return a function that waits for the results."""
    everybodys = [x.new_empty(dist.get_world_size(group) * len(x)) for x in own]
    works = [
        dist.all_gather_into_tensor(whole, x, group, async_op=True, name=name)
        for whole, x in zip(everybodys, own, strict=True)
    ]

    def finish() -> list[Tensor]:
        _wait(*works)
        return everybodys

    return finish


def _wait(*works: Any) -> None:
    for work in works:
        work.wait()
