"""Averaging gradients in buckets, while backward is still computing the rest."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from simulators import context, dist
from simulators.autograd.engine import current_backward
from simulators.autograd.hooks import Handle, register_post_accumulate_grad_hook
from simulators.errors import InvalidOperation, NoGradient
from simulators.futures import Future
from simulators.parallel.comm_hooks import Finish, GradBucket, allreduce_hook
from simulators.parallel.graph_check import GraphCheck
from simulators.parallel.replicas import Group, flattened, global_rank, in_buckets, unflattened
from simulators.parallel.sync_state import BackwardRecord, ForwardRecord, SyncState, is_scheduled
from simulators.tensors.sparse.creation import sparse_coo_tensor
from simulators.tensors.sparse.tensor import STRIDED
from simulators.tensors.tensor import Tensor
from simulators.utils.pytree import tensors_in
from simulators.warnings import RefusedByPyTorch

MOST_NAMES = 12


class Reducer:
    """The working part of `DistributedDataParallel`, which averages gradients during backward.

    It puts a hook on each parameter, which fires when that gradient is ready. Once all gradients of
    a bucket are ready, it starts the bucket's all-reduce, and backward goes on meanwhile. When
    backward ends, it waits for the all-reduces and stores the means in `.grad`.

    Backward reaches the last layers first, so `parameters` and the buckets are in reverse order. A
    parameter is known by its index in that list.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        group: Group,
        cap: float,
        *,
        sparse: Sequence[Tensor],
        find_unused: bool,
        static_graph: bool,
        shows_views: bool,
    ) -> None:
        self.names, self.parameters = [*parameters][::-1], [*parameters.values()][::-1]
        known = set(map(id, sparse))
        self._sparse = {i for i, parameter in enumerate(self.parameters) if id(parameter) in known}
        self.buckets = in_buckets(self.parameters, cap, alone=self._sparse)
        self.group, self.allow_unused = group, find_unused or static_graph
        self.hook: Callable[[GradBucket], Finish | Future] = partial(allreduce_hook, group)
        self.sync = SyncState()
        self._check = GraphCheck(self.names, self.parameters, find_unused, static_graph)
        self._shows_views = shows_views  # `gradient_as_bucket_view`
        self._used = np.zeros(len(self.names), "uint8")  # since gradients were last averaged
        self._ready: set[int] = set()  # in the backward that is being averaged
        self._in_flight: list[Finish] = []
        self._handles: dict[int, Handle] = {}
        self._hook_parameters()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handles": {}}  # copies of parameters have no hooks

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._hook_parameters()

    def _hook_parameters(self) -> None:
        """Make the reducer's hook the last one on each parameter.

        As in PyTorch, the user's hooks then see this rank's own gradient.
        """
        for index, parameter in enumerate(self.parameters):
            handle = self._handles.get(index)
            if parameter.requires_grad and not (handle and handle.is_last):
                if handle:
                    handle.remove()
                hook = partial(_on_gradient, weakref.ref(self), index)
                self._handles[index] = register_post_accumulate_grad_hook(parameter, hook)

    def after_forward(self, output: Any) -> None:
        """Note a forward, and hook its outputs to learn which backward comes through them."""
        self._hook_parameters()
        tracked = [x for x in tensors_in(output) if x.grad_fn]
        forward = ForwardRecord(self.sync.required, not tracked, self._check.search(tracked))
        self.sync.after_forward(forward)
        for x in tracked:  # this also keeps the reducer alive, should the wrapper go first
            x.register_hook(lambda _: self._record().forwards.append(forward))

    def _record(self) -> BackwardRecord:
        """Return the record of the current backward. A nested backward shares the outer one's."""
        backward = current_backward()
        assert backward
        while backward.outer:
            backward = backward.outer
        if self not in backward.notes:
            backward.notes[self] = BackwardRecord()
            backward.callbacks.append(self._after_backward)
        record: BackwardRecord = backward.notes[self]
        return record

    def gradient_is_ready(self, index: int) -> None:
        """Note that a parameter has its gradient, and start the buckets that are now full."""
        self._used[index] = True
        (record := self._record()).indices.add(index)
        if not self.sync.averages(record):
            return
        if index in self._ready:
            raise InvalidOperation(
                f"{self.names[index]} got a second gradient while its first was being averaged. "
                "Either backward() was called inside backward(), or the last one failed midway "
                "and the model needs a new DistributedDataParallel."
            )
        self._ready.add(index)
        self._launch_full_buckets()

    def _launch_full_buckets(self) -> None:
        """Start the full buckets, strictly in order, so that all ranks' calls match."""
        while (bucket := len(self._in_flight)) < len(self.buckets):
            if not self._ready.issuperset(self.buckets[bucket]):
                return
            members = [self.parameters[index] for index in self.buckets[bucket]]
            flat = _in_one([self._own_gradient(index) for index in self.buckets[bucket]])
            for parameter, view in zip(members, _apart(flat, members), strict=True):
                if parameter.grad is not None and not self._is_users_view(parameter.grad):
                    self._set_gradient(parameter, view)  # frees the original
            self._in_flight.append(_checked(self.hook(GradBucket(bucket, flat, members)), flat))

    def _own_gradient(self, index: int) -> Tensor:
        """Return what this rank brings to a parameter's mean, which is zeros if it has nothing."""
        name, parameter = self.names[index], self.parameters[index]
        is_sparse, gradient = index in self._sparse, parameter.grad
        if gradient is None and is_sparse:
            context.warn(
                RefusedByPyTorch,
                f"{name} has no gradient, and PyTorch's DistributedDataParallel raises for a "
                "sparse embedding that is unused. Look up an empty batch of indices in it.",
            )
            return sparse_coo_tensor(
                [[]], parameter.new_zeros(0, parameter.size(1)), parameter.shape
            )
        if gradient is None:
            return parameter.new_zeros(parameter.shape)
        if is_sparse and not gradient.is_sparse:
            raise InvalidOperation(
                f"{name} belongs to an Embedding with sparse=True, but has a dense gradient. Is it "
                "tied to another layer, or in the loss? Then leave sparse=True out."
            )
        if gradient.is_sparse and not is_sparse:
            raise InvalidOperation(
                f"{name} has a sparse gradient, which DistributedDataParallel expects only of an "
                "nn.Embedding that had sparse=True when it was wrapped. Use such a layer."
            )
        return gradient

    def _is_users_view(self, gradient: Tensor) -> bool:
        return gradient._base is not None and not self._shows_views

    def _set_gradient(self, parameter: Tensor, values: Tensor) -> None:
        """Make `values`, which lie in a bucket, the parameter's gradient.

        So a gradient is held only once. By default PyTorch copies into `.grad` instead, and whoever
        holds that tensor, or the one that it views, must see the mean here too.
        """
        values, gradient = values.to(parameter.dtype), parameter.grad
        if self._shows_views:
            gradient = values
        elif gradient is None:
            gradient = values.detach()
        elif self._is_users_view(gradient):
            gradient.copy_(values)
        else:
            gradient.data = values
        parameter.grad = gradient

    def _after_backward(self) -> None:
        record, backward = self._record(), current_backward()
        if not (backward and record.indices):
            return
        if averages := self.sync.averages(record):
            self._ready |= record.indices
            self._finish()
        if not is_scheduled.get():
            self._check.after_backward(backward, record, self.sync)
        # Another wrapper answers for the parameters that it has too, if the pass came through it.
        others = [
            key
            for key, note in backward.notes.items()
            if isinstance(key, Reducer) and key is not self and note.forwards
        ]
        record.is_for_another = bool(others)
        theirs = {id(parameter) for other in others for parameter in other.parameters}
        touched = (self.parameters[index] for index in record.indices)
        self.sync.after_backward(record, averages, (p for p in touched if id(p) not in theirs))

    def _finish(self) -> None:
        """Start the remaining buckets, wait for all, and store the means."""
        unused = sorted(set(range(len(self.names))) - self._ready, reverse=True)
        if unused and not self.allow_unused:
            raise NoGradient(message=self._unused_message([self.names[index] for index in unused]))
        self._ready.update(unused)
        self._launch_full_buckets()
        if self.allow_unused:
            dist.all_reduce(self._used, dist.ReduceOp.MAX, self.group, name="used parameters")
        for indices in self.buckets:
            members = [self.parameters[index] for index in indices]
            means = _apart(self._in_flight.pop(0)(), members)
            for index, parameter, mean in zip(indices, members, means, strict=True):
                # One that no rank used keeps None, so that the optimizer leaves it alone.
                if self._used[index] or parameter.grad is not None:
                    self._set_gradient(parameter, mean)
        self._ready.clear()
        self._used[:] = False

    def _unused_message(self, unused: list[str]) -> str:
        more = f" and {len(unused) - MOST_NAMES:,} more" if len(unused) > MOST_NAMES else ""
        return (
            f"On rank {global_rank(self.group)}, backward() gave no gradient to "
            f"{', '.join(unused[:MOST_NAMES])}{more}. DistributedDataParallel waits for every "
            "parameter's, so on a cluster this step would never finish. If a batch may skip "
            "layers, pass find_unused_parameters=True. If they never train, freeze them before "
            "you wrap the model."
        )


def _in_one(gradients: Sequence[Tensor]) -> Tensor:
    """Return a bucket's buffer. A sparse gradient is alone in its bucket, and is its own."""
    return gradients[0].detach() if gradients[0].is_sparse else flattened(gradients)


def _apart(buffer: Tensor, members: Sequence[Tensor]) -> Iterable[Tensor]:
    """Return each parameter's part of a bucket's buffer, which undoes `_in_one`."""
    return [buffer] if buffer.is_sparse else unflattened(buffer, members)


def _on_gradient(reference: Callable[[], Reducer | None], index: int, _: Tensor) -> None:
    """Tell the reducer that a gradient is ready.

    The reference is weak, or parameters and reducer would keep each other's memory for ever.
    """
    if reducer := reference():
        reducer.gradient_is_ready(index)


def _checked(finish: Any, buffer: Tensor) -> Finish:
    """Wrap what a hook has returned in checks, since a user may have written it."""
    finish = finish.wait if isinstance(finish, Future) else finish
    shape, layout = buffer.shape, buffer.layout

    def checked() -> Tensor:
        mean = finish()
        if not isinstance(mean, Tensor) or (mean.shape, mean.layout) != (shape, layout):
            got = f"shape {mean.shape}" if isinstance(mean, Tensor) else type(mean).__name__
            raise InvalidOperation(
                "What a communication hook returns must give the averaged bucket, a "
                f"{'dense' if layout is STRIDED else 'sparse'} tensor of shape {shape}, not {got}."
            )
        return mean

    if not callable(finish):
        raise TypeError(
            "A communication hook must return a function or a Future that gives the averaged "
            f"bucket, such as `lambda: bucket.buffer()`, not {type(finish).__name__}."
        )
    return checked
