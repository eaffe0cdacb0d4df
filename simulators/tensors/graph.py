"""The graph that ops leave behind for `backward()`.

A tensor points to the node that made it, and a node to the nodes of its inputs. Nothing points
back, so there are no cycles, and memory is freed at the same moments on every run.
"""

import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from simulators.errors import InvalidOperation, NotSupported
from simulators.tensors.dtypes import FLOATS, DType
from simulators.tensors.layout import TensorLayout
from simulators.tensors.memory import Role
from simulators.tensors.shapes import Shape
from simulators.tensors.tensor import Tensor

grad_enabled: ContextVar[bool] = ContextVar("grad_enabled", default=True)

pack_hook: ContextVar[Callable[["Saved"], Callable[[], Tensor]] | None] = ContextVar(
    "pack_hook", default=None
)
"""If set, it takes what would be saved for backward, and gives a function that gets it back."""

_numbers = itertools.count()

ACTIVATIONS = Role.ACTIVATIONS  # an enum's members are slow to look up

Gradients = Sequence[Any]  # each a Tensor or None


@dataclass(slots=True)
class Edge:
    """A link to the node or leaf that gets an input's gradient, with its shape and dtype."""

    target: "Node | Tensor"  # a tensor is a leaf
    output: int
    shape: Shape
    dtype: DType


class Saved:
    """A tensor that backward will need. Calling this returns it, unless it has been overwritten."""

    __slots__ = ("op", "tensor", "writes")

    def __init__(self, tensor: Tensor, op: str) -> None:
        # A result would point back to its node. A leaf is kept itself, as `.data` may be swapped.
        self.tensor = tensor if tensor._node is None and tensor._base is None else tensor.detach()
        self.op, self.writes = op, tensor._writes[0]

    def __call__(self) -> Tensor:
        if self.tensor._writes[0] != self.writes:
            raise InvalidOperation(
                f"The backward of {self.op} needs a tensor of shape {self.tensor.shape} that has "
                "been changed in place since. Write x = x + y for x += y, clone() the tensor "
                "before you change it, or step the optimizer only after backward()."
            )
        return self.tensor


class Node:
    """One op in the autograd graph, with an edge for each of its inputs.

    `rule(gradients, wanted, *saved)` turns the gradients of the outputs into those of the inputs.
    `wanted` has a bool for each input, so that the rule can skip what nobody needs.
    """

    __slots__ = ("edges", "hooks", "name", "number", "outputs", "rule", "saved")
    reusable = False  # whether it survives a backward pass
    trusted = True  # its rule keeps none of the gradients that it returns

    def __init__(self, name: str, edges: Sequence[Edge | None], rule: Callable[..., Any]) -> None:
        self.name, self.edges = name, edges
        self.rule: Callable[..., Gradients] | None = rule
        self.number = next(_numbers)
        self.outputs = 0
        self.saved: Sequence[Any] = ()
        self.hooks: dict[int, Any] | None = None

    def made(self, *outputs: Tensor) -> None:
        """Mark the tensors as this node's outputs."""
        for tensor in outputs:
            tensor._node, tensor._output = self, self.outputs
            self.outputs += 1

    def save(self, values: Sequence[Any]) -> None:
        """Keep the tensors, numbers and Nones that the rule will need."""
        self.saved = [self._kept(x) if isinstance(x, Tensor) else x for x in values]

    def _kept(self, tensor: Tensor) -> Callable[[], Tensor]:
        if tensor._layout.numel == tensor._storage.size:  # not just a batch from a data set
            tensor._storage.label(ACTIVATIONS)
        saved, keep = Saved(tensor, self.name), pack_hook.get()
        return keep(saved) if keep and not tensor._requires_grad else saved

    def apply(self, gradients: Gradients, wanted: Sequence[bool]) -> Gradients:
        """Run the rule, and return the gradients of the inputs."""
        if self.rule is None:
            raise InvalidOperation(
                f"backward() has already been through this {self.name}, and freed what it had "
                "saved. Run the forward pass again, detach() what you carry from step to step, or "
                "give the first backward() retain_graph=True."
            )
        if not self.saved:
            return self.rule(gradients, wanted)
        return self.rule(gradients, wanted, *[x() if callable(x) else x for x in self.saved])

    def release(self) -> None:
        """Free what was saved, once backward has passed through this node."""
        if not self.reusable:
            self.rule, self.saved = None, ()

    def __repr__(self) -> str:
        return f"<{self.name[0].upper()}{self.name[1:]}Backward>"


class ViewNode(Node):
    """The node of a view. It saves nothing, so a view made once can be used in every step."""

    __slots__ = ()
    reusable = True


def next_number() -> int:
    """Return a number above that of every node so far, and below that of every later one."""
    return next(_numbers)


def is_tracked(*values: Any) -> bool:
    """Return whether an op on these values must be recorded for backward."""
    if grad_enabled.get():
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return False


def edge_to(value: Any) -> Edge | None:
    """Return the edge for the gradient of `value`, or None if it tracks no gradient."""
    if not isinstance(value, Tensor):
        return None
    if (base := value._base) is not None and base._node not in (None, value._base_node):
        _follow_base(value, base)
    if (node := value._node) is None and not value._requires_grad:
        return None
    return Edge(node or value, value._output, value._layout.shape, value._storage.dtype)


def track(name: str, result: Tensor, *rules: tuple[Any, ...]) -> Tensor:
    """Record an op with a rule for each input: `(input, gradient_function, *tensors_it_needs)`.

    `gradient_function(g, *tensors_it_needs)` may leave broadcast axes in, and must capture no
    tensor. The rule of an input that tracks no gradient is dropped with all that it would keep.
    """
    if not grad_enabled.get() or result._storage.dtype not in FLOATS:
        return result
    edges, functions = [], []
    saved: tuple[Any, ...] = ()
    for rule in rules:
        if edge := edge_to(rule[0]):
            start, saved = len(saved), saved + rule[2:]
            edges.append(edge)
            functions.append((rule[1], start, len(saved)))
    if edges:
        _record(Node(name, edges, partial(_each_rule, functions)), result, saved)
    return result


def _each_rule(functions: Any, gradients: Gradients, wanted: Sequence[bool], *saved: Any) -> Any:
    results = []
    for i, (function, start, stop) in enumerate(functions):
        results.append(function(gradients[0], *saved[start:stop]) if wanted[i] else None)
    return results


def _record(node: Node, result: Tensor, saved: Sequence[Any]) -> None:
    result._node, result._output, node.outputs = node, 0, 1
    result._storage.label(ACTIVATIONS)
    if saved:
        node.save(saved)


def track_together(
    name: str,
    result: Tensor,
    inputs: Sequence[Any],
    rule: Callable[..., Gradients],
    saved: Sequence[Any] = (),
) -> Tensor:
    """Record an op whose gradients share work, with one rule for all of its inputs.

    `rule(g, wanted, *saved)` returns a gradient for each input, or None where it is not `wanted`.
    """
    if is_tracked(*inputs) and result.dtype in FLOATS:
        node = Node(name, [edge_to(x) for x in inputs], lambda gs, *rest: rule(gs[0], *rest))
        _record(node, result, saved)
    return result


def view(name: str, x: Tensor, layout: TensorLayout, rule: Callable[[Tensor], Tensor]) -> Tensor:
    """Return a view of `x` with another layout. It costs no time and no memory."""
    return views(name, x, [layout], lambda gradients, _: [rule(gradients[0])])[0]


def views(name: str, x: Tensor, layouts: Sequence[TensorLayout], rule: Any) -> list[Tensor]:
    """Return several views of `x`, which share one node with `rule(gradients, wanted)`."""
    results = []
    base: Tensor | None = x if x._base is None else x._base
    if not grad_enabled.get() and x.requires_grad:
        base = None  # under no_grad they are cut off from the graph, as by detach()
    for layout in layouts:
        results.append(result := Tensor(x._storage, layout, x._writes))
        if base is not None:
            result._base, result._base_node = base, base._node
    if base is not None and (edge := edge_to(x)):
        ViewNode(name, [edge], rule).made(*results)
    return results


def mark_as_view(result: Tensor, x: Tensor) -> Tensor:
    """Note that `result` shares a special tensor's memory, so that a tracked write is seen."""
    if grad_enabled.get() or not x.requires_grad:
        base = x if x._base is None else x._base
        result._base, result._base_node = base, base._node
    return result


def check_writable(x: Tensor) -> None:
    """Refuse a tracked write to a leaf or its view, or to a view of a special tensor."""
    if x._requires_grad or (x._base is not None and x._base._requires_grad):
        raise InvalidOperation(
            "A leaf that requires a gradient, such as a parameter, cannot be changed in place "
            "while gradients are tracked. Put the change under `with sim.no_grad():`."
        )
    if x._base is not None and (kind := x._base._storage.kind):
        raise NotSupported(
            f"A view of a {kind._noun} cannot be changed in place while gradients are tracked. "
            "Write x = x + y for x += y, or clone() it first."
        )


def overwritten(x: Tensor, value: Any) -> None:
    """Record that `x` now holds `value`. If it is a view, its base has changed in that part."""
    base = x._base
    if base is None or base._storage is not x._storage:
        x._base = None
        if not _is_result_in_place(value, x):
            value = track("copy", x.detach(), (x, no_gradient), (value, lambda g: g))
        x._node, x._output = value._node, value._output
        return
    whole, part = base._layout, x._layout

    def rule(gradients: Gradients, wanted: Sequence[bool]) -> Gradients:
        of_base, of_part = _scratch(gradients[0], whole, part)
        of_base.copy_(gradients[0])
        of_value = of_part.clone() if wanted[1] else None
        of_part.zero_()
        return of_base, of_value

    Node("copySlices", [edge_to(base), edge_to(value)], rule).made(base)
    _follow_base(x, base)


def _is_result_in_place(value: Any, x: Tensor) -> bool:
    """Return whether `value` is the result that an in-place op has left in the memory of `x`."""
    is_result = isinstance(value, Tensor) and value._node is not None and value._base is None
    return is_result and value._storage is x._storage and value._layout == x._layout


def no_gradient(g: Tensor) -> Tensor:
    """Return zeros. This is the rule for an input on which the result does not depend."""
    return g.new_zeros(g.shape)


def _follow_base(x: Tensor, base: Tensor) -> None:
    """Point a view's gradient at the new node of its base, which has been changed in place."""
    if kind := base._storage.kind:
        raise NotSupported(
            f"This is a view of a {kind._noun} that has since been changed in place, so its "
            "gradient is lost. Take the view again, or write x = x + y for x += y."
        )
    whole, part = base._layout, x._layout

    def rule(gradients: Gradients, _: Sequence[bool]) -> Gradients:
        of_base, of_part = _scratch(gradients[0], whole, part)
        once = tuple(slice(None if stride else 1) for stride in part.strides)  # undoes expand()
        of_part[once].copy_(gradients[0].sum_to_size(of_part[once].shape))
        return [of_base]

    ViewNode("asStrided", [edge_to(base)], rule).made(x)
    x._base_node = base._node


def _scratch(like: Tensor, whole: TensorLayout, part: TensorLayout) -> tuple[Tensor, Tensor]:
    """Return two tensors of zeros with these layouts, which overlap as a base and its view do."""
    storage = like.new_zeros(len(whole.span))._storage
    start = whole.offset
    return Tensor(storage, whole.shifted(-start)), Tensor(storage, part.shifted(-start))
