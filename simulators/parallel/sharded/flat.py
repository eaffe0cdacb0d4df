"""Parameters laid end to end and cut into one equal shard for each rank."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from simulators import context, dist, nn
from simulators.autograd.engine import current_backward
from simulators.errors import InvalidOperation
from simulators.parallel.pieces import Piece, piece_of
from simulators.parallel.replicas import Group
from simulators.tensors.devices import Device
from simulators.tensors.dtypes import DType, float32
from simulators.tensors.layout import TensorLayout, dense
from simulators.tensors.memory import Role, allocating
from simulators.tensors.ops.joining import cat
from simulators.tensors.parts import SHARD, mark_part
from simulators.tensors.shapes import Shape
from simulators.tensors.storage import Storage
from simulators.tensors.tensor import Tensor
from simulators.warnings import RefusedByPyTorch, UngatheredParameter, UnreducedGradient


@dataclass(frozen=True)
class Sharding:
    """How a model is spread. `replicas` holds the same shards as this rank, if anybody does."""

    stage: int
    shards: Group
    replicas: tuple[Group, ...]  # none or one
    param_dtype: DType | None
    reduce_dtype: DType | None


class FlatParameter:
    """One unit's parameters, laid end to end so that they travel in one collective.

    Each parameter exists twice. Its shard is the original object, cut down to this rank's piece,
    and is what an optimizer updates. Its whole is what the model computes with: a view of memory
    that is there only between `gather` and `release`.

    Gradients go the other way. `collect` adds each whole's gradient into a flat buffer, `reduce`
    starts the reduce-scatter of that, and `store_gradients` puts the result into the shards'
    `.grad`.
    """

    def __init__(self, name: str, parameters: Sequence[nn.Parameter], sharding: Sharding) -> None:
        self.name, self.shards, self._sharding = name, list(parameters), sharding
        self._ranks = dist.get_world_size(sharding.shards)
        *self._starts, total = accumulate((p.numel() for p in parameters), initial=0)
        self._size = -(-total // self._ranks)  # of a shard, so the last may end in padding
        first = parameters[0]
        lowered = sharding.param_dtype if first.is_floating_point() else None
        self._dtype = lowered or first.dtype
        storage = _GatherOnUseStorage(
            self._size * self._ranks, self._dtype, first.device, self._memory
        )
        self.wholes = [
            nn.Parameter(Tensor(storage, dense(p.shape).shifted(start)), p.requires_grad)
            for p, start in zip(parameters, self._starts, strict=True)
        ]
        self._values: Tensor | None = None  # of all wholes
        self._current = False  # they are the shards' values, or will be when `_gathering` ends
        self._gathering: dist.Work | None = None
        self._gradients: Tensor | None = None  # of all wholes, on this rank's data
        self._scattering: tuple[Any, Tensor] | None = None
        self._averaging: list[tuple[Any, Tensor]] = []
        self.unsent = False  # whether `_gradients` holds anything
        self.used = [False] * len(parameters)  # which have got a gradient since the last reduction
        self.in_scope = False  # a forward is under way for which PyTorch would gather these
        self._cut(float32 if lowered and first.element_size() < 4 else first.dtype)

    def _cut(self, dtype: DType) -> None:
        """Scatter the first rank's values, and cut each parameter down to this rank's piece."""
        group, me = self._sharding.shards, dist.get_rank(self._sharding.shards)
        with allocating(Role.PARAMETERS):
            mine = self.shards[0].new_empty(self._size)
            parts = None
            if me == 0:
                parts = list(self._joined(self.shards, self._size * self._ranks).view(self._rows))
            dist.scatter(mine, parts, group=group, group_src=0, name=self.name)
            for replicas in self._sharding.replicas:
                dist.broadcast(mine, group=replicas, group_src=0, name=self.name)
        for parameter, first in zip(self.shards, self._starts, strict=True):
            ends = (me * self._size - first, (me + 1) * self._size - first)
            start, stop = (min(max(end, 0), parameter.numel()) for end in ends)
            vars(parameter)["_piece"] = Piece(parameter.shape, start, stop)
            mark_part(parameter, SHARD, me, self._ranks)
            parameter.grad = None
        for parameter, part in zip(self.shards, self._pieces(mine), strict=True):
            parameter.data = part.to(dtype, copy=True)

    @property
    def _rows(self) -> Shape:
        return self._ranks, self._size

    def _joined(self, parts: Sequence[Tensor], size: int) -> Tensor:
        padding = parts[0].new_zeros(size - sum(part.numel() for part in parts))
        return cat([*(part.detach().reshape(-1) for part in parts if part.numel()), padding])

    def _pieces(self, shard: Tensor) -> list[Tensor]:
        """Split a flat shard into a view for each parameter.

        Each keeps its parameter's number of axes, so `p.ndim >= 2` still picks the matrices.
        """
        pieces = [piece_of(parameter) for parameter in self.shards]
        sizes = [piece.stop - piece.start for piece in pieces]
        parts = shard[: sum(sizes)].split(sizes)
        return [
            part.view(len(part), *[1] * (len(piece.shape) - 1))
            for part, piece in zip(parts, pieces, strict=True)
        ]

    # Parameters

    def prefetch(self) -> None:
        """Start the all-gather, unless the wholes are there or on their way."""
        if self._current:
            return
        with allocating(Role.PARAMETERS):
            mine = self._joined(self.shards, self._size).to(self._dtype)
            if self._values is None:
                self._values = mine.new_empty(self._size * self._ranks)
        self._gathering = dist.all_gather_into_tensor(
            self._values, mine, self._sharding.shards, async_op=True, name=self.name
        )
        self._current = True

    def gather(self) -> None:
        """Wait until the wholes have their values, starting the all-gather if need be."""
        self.prefetch()
        self._finish_gathering()

    def release(self) -> None:
        """Free the wholes in stage 3. The other stages keep them."""
        self._finish_gathering()
        if self._sharding.stage == 3:
            self._values, self._current = None, False

    def invalidate(self) -> None:
        """Mark the wholes as out of date, because the shards may have changed."""
        self.release()
        self._current = False

    def _finish_gathering(self) -> None:
        if work := self._gathering:
            self._gathering = None
            work.wait()

    def _memory(self) -> Storage:
        if not self.in_scope and current_backward() is None:
            context.warn(
                UngatheredParameter,
                f"This uses a parameter of {self.name!r} outside the forward that gathers it, "
                "where PyTorch's FSDP has only a flat shard, and fails. Call the wrapper itself, "
                "not model.module or a method, and use a unit's weights only inside that unit.",
            )
        self.gather()
        assert self._values is not None
        return self._values._storage

    def assembled(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """All-gather whole tensors from `parts`, which are cut as the shards are."""
        mine = self._joined(parts, self._size)
        everybody = mine.new_empty(self._size * self._ranks)
        dist.all_gather_into_tensor(everybody, mine, self._sharding.shards, name=self.name)
        return [self._slot(everybody, index) for index in range(len(parts))]

    def _slot(self, flat: Tensor, index: int) -> Tensor:
        whole = self.wholes[index]
        return flat.narrow(0, self._starts[index], whole.numel()).view(whole.shape)

    # Gradients

    def collect(self, index: int) -> None:
        """Move a whole's gradient into the flat buffer that will be sent."""
        self.finish_scattering()
        whole = self.wholes[index]
        if whole.grad is not None and whole.grad.is_sparse:
            context.warn(
                RefusedByPyTorch,
                f"A parameter of {self.name!r} has a sparse gradient, on which PyTorch's FSDP "
                "raises. Here it is made dense, so every row is sent and stepped. Leave out "
                "sparse=True, or use DistributedDataParallel, which sends only the touched rows.",
            )
        self._slot(self._buffer(), index).add_(whole.grad)
        whole.grad, self.unsent = None, True
        self.used[index] = True

    def watch_unsent(self) -> None:
        """Watch the shards' `.grad` after a backward under `no_sync`.

        Reading one then warns, and clearing it also clears the gradient that is not yet sent.
        """
        for index, shard in enumerate(self.shards):
            if self.used[index]:
                shard._watcher = _UnsentGradientWatcher(weakref.ref(self), index)

    def clear(self, index: int) -> None:
        """Drop the unsent gradient of one parameter."""
        if self.unsent:
            self._slot(self._buffer(), index).zero_()
        self.used[index] = False

    def reduce(self) -> None:
        """Start the reduce-scatter, which leaves each rank its shard of the mean gradient."""
        self.finish_scattering()
        gradients, self.unsent = self._buffer(), False
        with allocating(Role.GRADIENTS):
            mine = gradients.new_empty(self._size)
        work = dist.reduce_scatter_tensor(
            mine, gradients, dist.ReduceOp.AVG, self._sharding.shards, async_op=True, name=self.name
        )
        self._scattering = work, mine

    def finish_scattering(self) -> None:
        """Wait for the reduce-scatter, and start averaging over the replicas, if any.

        Stage 1 keeps the flat buffer of gradients. The other stages free it.
        """
        if not self._scattering:
            return
        (work, mine), self._scattering = self._scattering, None
        work.wait()
        if self._sharding.stage == 1:
            self._buffer().zero_()
        else:
            self._gradients = None
        for replicas in self._sharding.replicas:
            work = dist.all_reduce(mine, dist.ReduceOp.AVG, replicas, async_op=True, name=self.name)
        self._averaging.append((work, mine))

    def store_gradients(self, used: Sequence[Any]) -> None:
        """Add what has been reduced to the shards' `.grad`. It stays None where no rank used it."""
        self.finish_scattering()
        self.used = [False] * len(self.shards)
        for shard in self.shards:
            shard._watcher = None
        while self._averaging:
            work, mine = self._averaging.pop()
            work.wait()
            for shard, part, wanted in zip(self.shards, self._pieces(mine), used, strict=True):
                if wanted:
                    earlier = shard.grad
                    shard.grad = part.to(shard.dtype) if earlier is None else earlier.add_(part)

    def drop_gradients(self) -> None:
        """Discard the gradients of a backward that failed."""
        self.store_gradients([False] * len(self.shards))
        self._gradients, self.unsent = None, False
        for whole in self.wholes:
            whole.grad = None

    def _buffer(self) -> Tensor:
        if self._gradients is None:
            dtype = self._sharding.reduce_dtype or self._dtype
            with allocating(Role.GRADIENTS):
                self._gradients = self.shards[0].new_zeros(self._size * self._ranks, dtype=dtype)
        return self._gradients


@dataclass
class _UnsentGradientWatcher:
    """Watches the `.grad` of a shard whose whole gradient waits in the flat buffer."""

    flat: Callable[[], FlatParameter | None]
    index: int

    def on_read(self) -> None:
        """Warn that `.grad` lacks what is not yet sent."""
        context.warn(
            UnreducedGradient,
            "The last backward was under no_sync(), so its gradients are not in the shards' .grad "
            "yet. In PyTorch they would have the wrong shape for a step. Take the last backward "
            "before a step outside no_sync().",
        )

    def on_clear(self) -> None:
        """Clear the unsent gradient along with `.grad`."""
        if flat := self.flat():
            flat.clear(self.index)


class _GatherOnUseStorage(Storage):
    """The storage of whole parameters, which owns no memory and asks for it at each use.

    So the views of a weight that autograd has saved keep nothing alive, and a weight that is used
    outside its unit's forward is gathered there and then.
    """

    __slots__ = ("_memory",)

    def __init__(self, size: int, dtype: DType, device: Device, memory: Callable[[], Storage]):
        self.size, self.dtype, self.device = size, dtype, device
        self.array = self.block = self.on_first_write = None
        self.poisoned, self.watches, self._role = (), (), Role.PARAMETERS
        self._memory = weakref.WeakMethod(memory)

    def view(self, layout: TensorLayout) -> Any:
        """Gather the parameters if need be, and return the values in this layout."""
        if (memory := self._memory()) is None:
            raise InvalidOperation(
                "This tensor is a view of a parameter of a sharded model that no longer exists. "
                "clone() it while the model does."
            )
        return memory().read(layout)
