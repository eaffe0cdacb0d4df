"""Data parallelism: every rank has the whole model and a part of the batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any

from simulators import context, nn
from simulators.autograd.modes import is_grad_enabled
from simulators.errors import InvalidOperation, NoGradient
from simulators.futures import Future
from simulators.parallel.comm_hooks import Finish, GradBucket
from simulators.parallel.reducer import Reducer
from simulators.parallel.replicas import (
    Group,
    broadcast_together,
    check_not_distributed,
    check_same_structure,
)
from simulators.tensors.tensor import Tensor
from simulators.warnings import ChangedAfterWrapping, RefusedByPyTorch

BROADCAST_CAP = 25 * 2**20


class DistributedDataParallel(nn.Module):
    """A wrapper that averages a model's gradients over the ranks during backward.

    It checks that all ranks have the same model, and gives them the first rank's weights. During
    backward, gradients fill buckets, last layer first, and a full bucket's all-reduce starts while
    backward goes on. When `backward()` returns, each `.grad` is the mean over the ranks, so equal
    optimizers keep the replicas equal. Gradients lie in their buckets, and so are held once.

    - Train by calling the wrapper. To evaluate on one rank, call `model.module`, since the wrapper
      may broadcast buffers.
    - Freeze parameters before you wrap. After unfreezing, wrap `model.module` again.
    - The mean is over ranks, and not over examples. With uneven batches, weight each rank's loss by
      its share of the examples times the world size.
    - An `nn.Embedding(sparse=True)` has a bucket to itself, and only its touched rows are sent.

    Unlike PyTorch's, it has no `join()`.

    Args:
        module: The model, which is then the attribute `module`.
        device_ids: Ignored, since a rank has one GPU.
        output_device: Ignored.
        process_group: The ranks that average. The default is all.
        bucket_cap_mb: A bucket ends on reaching this many MiB, and holds one dtype. With 0, each
            parameter has its own.
        find_unused_parameters: Allow a backward to skip parameters. That rank then counts as zeros,
            and a `.grad` that no rank has stays None.
        broadcast_buffers: The older name of `forward_sync_buffers`, which counts only if that is
            not given. False also leaves the buffers out of `init_sync`.
        forward_sync_buffers: Broadcast the first rank's buffers before the first forward, and
            before each that follows one with averaging. The default is True.
        init_sync: Compare the models, and broadcast the weights and buffers at the start.
        gradient_as_bucket_view: Let each `.grad` be a view. It shares its bucket's memory either
            way.
        static_graph: Allow a backward to skip parameters, if every step skips the same ones.

    Raises:
        CollectiveMismatch: If the ranks have different models.
        NoGradient: If no parameter trains, or later if a backward skips one without permission.

    Example:
        >>> def step(rank):
        ...     model = parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
        ...     model(sim.tensor([float(rank)])).sum().backward()
        ...     return model.module.weight.grad.item()
        >>> sim.run(step, 4).results
        [1.5, 1.5, 1.5, 1.5]
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Any = None,
        output_device: Any = None,
        *,
        process_group: Group = None,
        bucket_cap_mb: float | None = 25,
        find_unused_parameters: bool = False,
        broadcast_buffers: bool | None = None,
        forward_sync_buffers: bool | None = None,
        init_sync: bool = True,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        super().__init__()
        cap = _bytes(25 if bucket_cap_mb is None else bucket_cap_mb)
        trained = _trained(module, device_ids)
        self.module, self.process_group = module, process_group
        if forward_sync_buffers is not None or broadcast_buffers is None:
            broadcast_buffers = True
        if forward_sync_buffers is None:
            forward_sync_buffers = broadcast_buffers
        self.forward_sync_buffers, self._buffers_are_due = forward_sync_buffers, True
        if init_sync:
            state: dict[str, Tensor] = dict(module.named_parameters())
            state |= dict(module.named_buffers()) if broadcast_buffers else {}
            check_same_structure(state, process_group)
            broadcast_together([*state.values()], process_group, BROADCAST_CAP, "initial weights")
        self._reducer = Reducer(
            trained,
            process_group,
            cap,
            sparse=_sparse_weights(module),
            find_unused=find_unused_parameters,
            static_graph=static_graph,
            shows_views=gradient_as_bucket_view,
        )
        self._kinds = [_kind(parameter) for parameter in self._reducer.parameters]
        self._had_buffers, self._has_comm_hook = bool(list(module.buffers())), False

    @property
    def require_backward_grad_sync(self) -> bool:
        """Whether the next forward's backward is averaged, which `no_sync` switches off."""
        return self._reducer.sync.required

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, required: bool) -> None:
        self._reducer.sync.required = bool(required)

    @property
    def broadcast_buffers(self) -> bool:
        """The older name of `forward_sync_buffers`."""
        return self.forward_sync_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, wanted: bool) -> None:
        self.forward_sync_buffers = wanted

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model, and prepare to average the gradients of the next backward."""
        if self.forward_sync_buffers and self._buffers_are_due:
            self._sync_buffers()
        self._buffers_are_due = is_grad_enabled() and self.require_backward_grad_sync
        if self._buffers_are_due:
            self._check_unchanged()
        output = self.module(*args, **kwargs)
        if is_grad_enabled():
            self._reducer.after_forward(output)
        return output

    def _sync_buffers(self) -> None:
        buffers = list(self.module.buffers())
        if buffers and not self._had_buffers:
            context.warn(
                ChangedAfterWrapping,
                "The model had no buffers when it was wrapped, so PyTorch would never broadcast "
                "those that it has now. Register them before you wrap it.",
            )
        broadcast_together(buffers, self.process_group, BROADCAST_CAP, "buffers")

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients without sending them, inside a `with` block.

        The next backward outside the block averages the whole sum. Put the forward inside too,
        since PyTorch decides there.

        Example:
            >>> def step(rank):
            ...     model = parallel.DistributedDataParallel(nn.Linear(1, 1), init_sync=False)
            ...     with model.no_sync():
            ...         model(sim.ones(1)).sum().backward()
            ...     model(sim.ones(1)).sum().backward()
            >>> [row["op"] for row in sim.run(step, 2).calls if row["rank"] == 0]
            ['all_reduce']
        """
        sync = self._reducer.sync
        before = sync.required, sync.in_no_sync
        sync.required, sync.in_no_sync = False, True
        try:
            yield
        finally:
            sync.required, sync.in_no_sync = before

    def register_comm_hook(
        self, state: Any, hook: Callable[[Any, GradBucket], Finish | Future]
    ) -> None:
        """Change how each bucket of gradients is averaged.

        Args:
            state: The hook's first argument, such as a process group or None.
            hook: One of `parallel.comm_hooks`, or your own `hook(state, bucket)`. It starts its
                communication and returns a `Future` of the flat mean, as in PyTorch. Or it returns
                a function, which is called when backward has ended, and must wait and return that.

        Example:
            >>> def step(rank):
            ...     layer = nn.Linear(100, 10, bias=False)
            ...     model = parallel.DistributedDataParallel(layer, init_sync=False)
            ...     model.register_comm_hook(None, parallel.comm_hooks.fp16_compress_hook)
            ...     model(sim.ones(100)).sum().backward()
            >>> sim.run(step, 2).calls[0]["bytes"]
            2000
        """
        if not callable(hook):
            raise TypeError(
                "register_comm_hook takes the state and then the function, as in "
                "register_comm_hook(None, comm_hooks.fp16_compress_hook)."
            )
        if self._has_comm_hook:
            context.warn(
                RefusedByPyTorch,
                "PyTorch lets a model have one communication hook, and raises at the second. "
                "Register only one, or wrap model.module again.",
            )
        self._reducer.hook, self._has_comm_hook = partial(hook, state), True

    def __getattr__(self, name: str) -> Any:
        try:
            return self._get_member(name)
        except AttributeError as error:
            if hasattr(vars(self).get("_modules", {}).get("module"), name):
                error.add_note(f"The wrapped model has it: write .module.{name}.")
            raise

    def _check_unchanged(self) -> None:
        known = dict(zip(map(id, self._reducer.parameters), self._kinds, strict=True))
        for name, parameter in self.module.named_parameters():
            if not parameter.requires_grad:
                continue
            if id(parameter) not in known:
                raise InvalidOperation(
                    f"{name} was added or unfrozen after the model was wrapped, so its gradient "
                    "would not be averaged. Write model = DistributedDataParallel(model.module)."
                )
            if known[id(parameter)] != _kind(parameter):
                context.warn(
                    ChangedAfterWrapping,
                    f"{name} got another dtype or device after the model was wrapped. PyTorch "
                    "loses its hook then, and silently averages nothing. Convert before you wrap.",
                )


def _kind(parameter: Tensor) -> tuple[Any, str]:
    return parameter.dtype, parameter.device.kind


def _sparse_weights(module: nn.Module) -> list[Tensor]:
    """Return the weights that will get sparse gradients. The ranks must know them in advance."""
    return [
        each.weight for each in module.modules() if isinstance(each, nn.Embedding) and each.sparse
    ]


def _trained(module: Any, device_ids: Any) -> dict[str, Any]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"DistributedDataParallel wraps an nn.Module, not {type(module).__name__}.")
    if not isinstance(device_ids, list | tuple | None):
        raise TypeError("device_ids is a list or None. Pass a group by name: process_group=group.")
    if device_ids and len(device_ids) > 1:
        context.warn(
            RefusedByPyTorch,
            "PyTorch refuses several device_ids, since a rank has one GPU. Pass [local_rank].",
        )
    if trained := {name: p for name, p in module.named_parameters() if p.requires_grad}:
        check_not_distributed(trained)
        return trained
    raise NoGradient(
        message=f"No parameter of this {type(module).__name__} requires a gradient, so there is "
        "nothing to average. Use it without DistributedDataParallel."
    )


def _bytes(mebibytes: Any) -> float:
    if not isinstance(mebibytes, Real) or not float(mebibytes) >= 0:
        raise InvalidOperation(f"bucket_cap_mb is a number of MiB, 0 or more, not {mebibytes!r}.")
    return float(mebibytes) * 2**20
