"""Who takes part in a checkpoint, and what each of them has."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from simulators import dist, nn, optim
from simulators.errors import InvalidOperation, NotSupported, SimulatorError
from simulators.parallel.data import DistributedDataParallel
from simulators.parallel.dtensor import DTensor
from simulators.parallel.replicas import Group
from simulators.parallel.sharded.blocks import local_part, part_like, reduced
from simulators.parallel.sharded.wrapper import FullyShardedDataParallel
from simulators.tensors.sparse.tensor import SparseTensor
from simulators.tensors.tensor import Tensor
from simulators.utils.pytree import mapped

Model = nn.Module | Mapping[str, Any]
"""A module, or a dict of tensors, which may have further dicts in it."""


class CheckpointGroup:
    """The ranks that save or load together. Outside a run, it is only the caller."""

    def __init__(self, group: Group) -> None:
        self._group, self._in_run = group, dist.is_initialized()
        self.rank = dist.get_rank(group) if self._in_run else 0
        self.size = dist.get_world_size(group) if self._in_run else 1

    def run_on_all(self, name: str, work: Callable[[], Any]) -> list[Any]:
        """Call `work` on every member, and return all their results.

        If it fails on one, all raise that error, so that nobody is left waiting.
        """
        if not self._in_run:
            return [work()]
        results: list[Any] = [None] * max(self.size, 0)
        try:
            own = work()
        except SimulatorError as error:
            dist.all_gather_object(results, error, self._group, name=f"checkpoint: {name}")
            raise
        dist.all_gather_object(results, own, self._group, name=f"checkpoint: {name}")
        for result in results:
            if isinstance(result, SimulatorError):
                raise result.fresh()
        return results


class TrainingState:
    """What a rank has of a model and its optimizer, under the unwrapped model's names.

    The `parameters` are what the ranks hold between them, and the `buffers` are each rank's own.
    """

    def __init__(self, model: Model, optimizer: optim.Optimizer | None) -> None:
        if not isinstance(model, nn.Module | Mapping) or not isinstance(
            optimizer, optim.Optimizer | None
        ):
            raise TypeError(
                "A checkpoint takes the path, the model or a dict of tensors, and then the "
                "optimizer itself, not its state_dict. Anything else goes in extra=."
            )
        model = model.module if isinstance(model, DistributedDataParallel) else model
        self.optimizer = optimizer
        self.wrappers: list[FullyShardedDataParallel] = []
        self.parameters: dict[str, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}
        if isinstance(model, nn.Module):
            self._take_module(model)
        else:
            self._take_dict(model, prefix="")
        for name, x in (self.parameters | self.buffers).items():
            if isinstance(x, SparseTensor):
                raise NotSupported(
                    f"A checkpoint holds only dense tensors, but {name} is sparse. Keep its "
                    "indices and values in extra=, or register a buffer with persistent=False."
                )
        names = {parameter: name for name, parameter in self.parameters.items()}
        groups = optimizer.param_groups if optimizer else []
        if any(p not in names for group in groups for p in group["params"]):
            raise InvalidOperation(
                "The optimizer has a tensor that is no parameter of this model, so a checkpoint "
                "has no name for it. Make the optimizer from model.parameters()."
            )
        self.groups = [g | {"params": [names[p] for p in g["params"]]} for g in groups]

    @property
    def has_values(self) -> bool:
        """Whether it is more than shapes."""
        return not any(x.is_meta for x in (self.parameters | self.buffers).values())

    def take_pending_sums(self) -> None:
        """Put its value in the place of each `Partial` tensor that no optimizer knows."""
        trained = {name for group in self.groups for name in group["params"]}
        for name, x in self.parameters.items():
            self.parameters[name] = x if name in trained else reduced(x)

    def contents(self, mine: list[str]) -> dict[str, Any]:
        """Return what goes into this rank's file, with the parameters named in `mine`."""
        state = self.optimizer.state if self.optimizer else {}
        own = {name: self.parameters[name] for name in mine}
        return {
            "parameters": {name: local_part(x).detach() for name, x in own.items()},
            "optimizer": {
                name: mapped(partial(part_like, x), state.get(x, {})) for name, x in own.items()
            },
            "param_groups": self.groups,
            "buffers": self.buffers,
        }

    def _take_module(self, model: nn.Module) -> None:
        self.wrappers = [m for m in model.modules() if isinstance(m, FullyShardedDataParallel)]
        self.parameters |= model.named_parameters()
        for name, x in model.state_dict(keep_vars=True).items():
            if not isinstance(x, nn.Parameter):
                (self.parameters if isinstance(x, DTensor) else self.buffers)[name] = x

    def _take_dict(self, tensors: Mapping[str, Any], prefix: str) -> None:
        for key, value in tensors.items():
            if isinstance(value, Mapping):
                self._take_dict(value, f"{prefix}{key}.")
            elif not isinstance(value, Tensor):
                raise TypeError(
                    f"A checkpoint's dict holds only tensors, but {prefix}{key} is of type "
                    f"{type(value).__name__}. Anything else goes in extra=."
                )
            elif self.parameters.setdefault(f"{prefix}{key}", value) is not value:
                raise InvalidOperation(f"The dict has two tensors named {prefix}{key}. Rename one.")


def nbytes_in(value: Any) -> int:
    """Return the bytes of the tensors and arrays in `value`. Numbers and text are free."""
    if isinstance(value, Tensor | np.ndarray):
        return int(value.nbytes)
    items = value.values() if isinstance(value, dict) else value
    return sum(map(nbytes_in, items)) if isinstance(value, dict | list | tuple) else 0
