"""The backward pass: one loop over the graph, with no recursion.

A node runs once the gradients of all its outputs are complete. The newest ready node goes first, so
backward retraces forward, and a leaf gets its gradient as early as it can. That is what lets a hook
send the last layer's gradient while the first layer's is still to be computed.
"""

import heapq
from collections.abc import Sequence
from typing import Any

from simulators.tensors.graph import ACTIVATIONS, Edge, Node
from simulators.tensors.memory import Role, role_of_new
from simulators.tensors.tensor import Tensor, check_alike

Target = Node | Tensor  # where a gradient goes: to the op that made a tensor, or to a leaf


class GradientBuffer:
    """The gradients that are on their way to a node or a leaf, summed for each of its outputs."""

    __slots__ = ("missing", "owned", "sums")

    def __init__(self) -> None:
        self.missing = 1  # edges that have yet to deliver
        self.sums: dict[int, Tensor] = {}
        self.owned: set[int] = set()  # outputs whose sum is ours alone, and may be reused

    def add(self, output: int, gradient: Tensor, owned: bool) -> None:
        """Add a gradient to an output's sum. `owned` says that nothing else refers to it."""
        if (total := self.sums.get(output)) is None:
            self.sums[output] = gradient
        elif output in self.owned and _fills_its_storage(total):
            total.add_(gradient)
        else:
            self.sums[output], owned = total + gradient, True
            self.sums[output]._storage.label(ACTIVATIONS)
        if owned:
            self.owned.add(output)


class Pass:
    """One walk through the graph, from the roots to the leaves.

    With `inputs`, it does only the work that leads to those, and leaves their gradients in `found`.
    """

    def __init__(self, roots: Sequence[Edge], inputs: Sequence[Edge] | None, retain: bool) -> None:
        self._retain = retain
        self._inputs = None if inputs is None else {(e.target, e.output) for e in inputs}
        self._buffers = _buffers(roots, inputs)
        self._ready: list[tuple[int, Node]] = []
        self.found: dict[tuple[Target, int], Tensor] = {}

    def run(self, roots: Sequence[Edge], gradients: list[Any]) -> None:
        self._deliver(roots, gradients, [False] * len(roots))
        while self._ready:
            node = heapq.heappop(self._ready)[1]
            self._deliver(node.edges, *self._step(node))

    def _step(self, node: Node) -> tuple[list[Any], list[bool]]:
        """Run a node. Return its inputs' gradients, and for each whether it may be reused."""
        buffer = self._buffers.pop(node)
        if node.hooks or self._inputs:
            self._run_hooks(node, buffer, node.hooks or {})
        wanted = [edge is not None and edge.target in self._buffers for edge in node.edges]
        if not buffer.sums or True not in wanted:
            return [None] * len(wanted), []
        token = role_of_new.set(ACTIVATIONS)
        try:
            results = list(node.apply(list(map(buffer.sums.get, range(node.outputs))), wanted))
            _fit(results, node.edges, wanted)
        finally:
            role_of_new.reset(token)
        if not self._retain:
            node.release()
        return results, _unshared(results, buffer) if node.trusted else [False] * len(wanted)

    def _deliver(self, edges: Sequence[Edge | None], gradients: list[Any], owned: Any) -> None:
        """Send each gradient along its edge, and go on to the targets that are then complete."""
        leaves = []
        for i, edge in enumerate(edges):
            if edge is None or (buffer := self._buffers.get(edge.target)) is None:
                continue
            if gradients[i] is not None:
                buffer.add(edge.output, gradients[i], owned[i])
                gradients[i] = None
            buffer.missing -= 1
            if buffer.missing:
                continue
            if isinstance(edge.target, Node):
                heapq.heappush(self._ready, (-edge.target.number, edge.target))
            else:
                leaves.append(edge.target)
        for leaf in leaves:
            self._finish_leaf(leaf)

    def _finish_leaf(self, leaf: Tensor) -> None:
        """Add a leaf's complete gradient to its `.grad`, and run its hooks."""
        buffer = self._buffers.pop(leaf)
        if leaf._hooks or self._inputs:
            self._run_hooks(leaf, buffer, {0: leaf._hooks})
        # It may have been frozen since the forward pass.
        if buffer.sums and self._inputs is None and leaf.requires_grad:
            accumulate_grad(leaf, buffer.sums.pop(0), 0 in buffer.owned)
            run_post_accumulate_hooks(leaf)

    def _run_hooks(self, target: Target, buffer: GradientBuffer, hooks: dict[int, Any]) -> None:
        """Run the hooks on each complete gradient, and keep those that the caller asked for."""
        for output in sorted(buffer.sums):
            for hook in list((hooks.get(output) or {}).values()):
                buffer.owned.discard(output)
                if (replacement := hook(buffer.sums[output])) is not None:
                    check_alike(
                        buffer.sums[output], replacement, "The gradient that a hook returns"
                    )
                    buffer.sums[output] = replacement
            if self._inputs and (target, output) in self._inputs:
                buffer.owned.discard(output)
                self.found[target, output] = buffer.sums[output]


def _buffers(roots: Sequence[Edge], inputs: Sequence[Edge] | None) -> dict[Target, GradientBuffer]:
    """Make a buffer for each node and leaf that takes part in the pass."""
    buffers: dict[Target, GradientBuffer] = {}
    nodes, stack = [], list(roots)
    while stack:
        target = stack.pop().target
        if buffer := buffers.get(target):
            buffer.missing += 1
            continue
        buffers[target] = GradientBuffer()
        if isinstance(target, Node):
            nodes.append(target)
            stack += filter(None, target.edges)
    if inputs is None:
        return buffers
    needed = {edge.target for edge in inputs}
    for node in sorted(nodes, key=lambda node: node.number):
        if any(edge and edge.target in needed for edge in node.edges):
            needed.add(node)
    return {key: buffer for key, buffer in buffers.items() if key in needed}


def _fit(gradients: list[Any], edges: Sequence[Edge | None], wanted: Sequence[bool]) -> None:
    """Give each gradient its input's shape and dtype, which undoes broadcasting and promotion."""
    for i, edge in enumerate(edges):
        if edge is None or not wanted[i]:
            gradients[i] = None
        elif gradients[i] is not None:
            if gradients[i]._layout.shape != edge.shape:
                gradients[i] = gradients[i].sum_to_size(edge.shape)
            if gradients[i]._storage.dtype != edge.dtype:
                gradients[i] = gradients[i].to(edge.dtype)


def _unshared(results: list[Any], buffer: GradientBuffer) -> list[bool]:
    """Return for each of a rule's results whether nothing else refers to its memory.

    A rule may pass on the gradient that it was given, or a view of it, and to more than one input.
    """
    storages = [x._storage for x in results if x is not None]
    for output, gradient in buffer.sums.items():
        if output not in buffer.owned:
            storages.append(gradient._storage)
    return [x is not None and storages.count(x._storage) == 1 for x in results]


def _fills_its_storage(x: Tensor) -> bool:
    return x._layout.contiguous and x._layout.numel == x._storage.size


def accumulate_grad(leaf: Tensor, gradient: Tensor, owned: bool) -> None:
    """Add a gradient to `leaf.grad`. As in PyTorch, it keeps the dtype of the forward pass."""
    if leaf.grad is None:
        check_alike(leaf, gradient, "A gradient", any_dtype=True)
        grad = gradient.detach() if owned and _fills_its_storage(gradient) else gradient.clone()
        grad._storage.label(Role.GRADIENTS)
        leaf._grad = grad
    else:
        check_alike(leaf.grad, gradient, "A gradient that is added to .grad", any_dtype=True)
        if leaf.grad._storage.kind in (None, gradient._storage.kind):
            leaf.grad.add_(gradient)
        else:  # a sparse gradient has no room for a dense one
            leaf._grad = gradient + leaf.grad
            leaf._grad._storage.label(Role.GRADIENTS)


def run_post_accumulate_hooks(leaf: Tensor) -> None:
    """Run the hooks that wait for this leaf's `.grad` to be ready."""
    for hook in list(leaf._after_hooks.values()) if leaf._after_hooks else ():
        hook(leaf)
