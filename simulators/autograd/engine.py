"""`backward` and `grad`: checking their arguments, and starting a pass through the graph."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from simulators.autograd.traversal import Pass, accumulate_grad, run_post_accumulate_hooks
from simulators.context import in_phase
from simulators.errors import InvalidOperation, NoGradient, NotSupported
from simulators.tensors.graph import Edge, edge_to, grad_enabled
from simulators.tensors.ops.creation import ones_like
from simulators.tensors.tensor import Tensor, check_alike, check_tensor, method, named

Tensors = Tensor | Sequence[Tensor]


class Backward:
    """A call of `backward()` or `grad()`, as the hooks that it runs see it."""

    def __init__(self, roots: Sequence[Edge], is_partial: bool) -> None:
        self.roots = roots
        self.is_partial = is_partial  # it goes only to chosen inputs
        self.outer = current_backward()  # the one that it was called inside, if any
        self.callbacks: list[Callable[[], None]] = []
        self.notes: dict[Any, Any] = {}  # what hooks keep until it ends, each under its own key


_current: ContextVar[Backward] = ContextVar("backward")


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the current backward pass has ended. Use this inside a hook."""
    _current.get().callbacks.append(callback)


def current_backward() -> Backward | None:
    """Return the backward pass that is under way, or None outside one."""
    return _current.get(None)


def _listed(tensors: Any) -> list[Any]:
    is_several = isinstance(tensors, Iterable) and not isinstance(tensors, Tensor)
    return list(tensors) if is_several else [tensors]


def _edge(x: Tensor) -> Edge:
    check_tensor(x, "backward")
    if edge := edge_to(x):
        return edge
    raise NoGradient(
        message="This tensor tracks no gradient. Nothing that it was computed from has "
        "requires_grad=True, or it came through sim.no_grad(), detach(), .data or an integer op."
    )


def _seed(output: Tensor, gradient: Tensor | None) -> Tensor:
    """Return the gradient that backward starts from, which for a loss is 1."""
    if gradient is None:
        if output.numel() != 1:
            raise InvalidOperation(
                f"backward() starts from one number, and this has shape {output.shape}. Take its "
                "sum() or mean(), or pass a gradient of that shape."
            )
        return ones_like(output)
    check_tensor(gradient, "backward")
    seed = gradient.detach().to(output.dtype)
    check_alike(output, seed, "A gradient")
    return seed


def _differentiate(
    outputs: Tensors,
    gradients: Any,
    inputs: list[Tensor] | None,
    retain: Any,
    create_graph: bool,
    accumulate: bool,
) -> list[Tensor | None]:
    """Run a backward pass for `backward` or `grad`, and return the gradients of `inputs`."""
    if create_graph:
        raise NotSupported("There are no gradients of gradients here: leave create_graph out.")
    ends = _listed(outputs)
    given = [None] * len(ends) if gradients is None else _listed(gradients)
    if len(given) != len(ends):
        raise InvalidOperation(f"There are {len(given)} gradients for {len(ends)} tensors.")
    roots, wanted = list(map(_edge, ends)), None if inputs is None else list(map(_edge, inputs))
    walk = Pass(roots, wanted, bool(retain))
    call = Backward(roots, is_partial=inputs is not None)
    tracking, current = grad_enabled.set(False), _current.set(call)
    try:
        with in_phase("backward"):
            walk.run(roots, list(map(_seed, ends, given)))
            found = [walk.found.get((edge.target, edge.output)) for edge in wanted or ()]
            for x, gradient in zip(inputs or (), found, strict=True):
                if accumulate and gradient is not None and not x._retains:  # or its hook has
                    accumulate_grad(x, gradient, owned=False)
                    run_post_accumulate_hooks(x)
            for callback in call.callbacks:
                callback()
    finally:
        call.roots, call.notes = (), {}  # whoever still has `call` must not keep the graph alive
        _current.reset(current)
        grad_enabled.reset(tracking)
    return found


def backward(
    tensors: Tensors,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Run one backward pass from several tensors, and add the gradients to `.grad`.

    `grad_tensors` has the gradient of each of `tensors`, or None for one that is a single number.
    The other arguments are those of `Tensor.backward`.
    """
    chosen = None if inputs is None else list({id(x): x for x in _listed(inputs)}.values())
    _differentiate(tensors, grad_tensors, chosen, retain_graph, create_graph, accumulate=True)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool = False,
) -> tuple[Any, ...]:
    """Return the gradient of `outputs` for each of `inputs`, and change no `.grad`.

    Args:
        grad_outputs: The gradient of each output. A single number needs none.
        retain_graph: Whether to keep the graph for another backward pass.
        create_graph: Must be false. Unlike PyTorch, the lab has no gradients of gradients.
        allow_unused: Whether an input that the outputs do not depend on gets None, or raises.

    Example:
        >>> x = sim.tensor(3.0, requires_grad=True)
        >>> sim.autograd.grad(x * x, x)
        (tensor(6.),)
    """
    found = _differentiate(
        outputs, grad_outputs, _listed(inputs), retain_graph, create_graph, accumulate=False
    )
    for i, gradient in enumerate(found):
        if gradient is None and not allow_unused:
            raise InvalidOperation(
                f"The outputs do not depend on input {i}. With allow_unused=True it gets None."
            )
    return tuple(found)


def _backward(
    x: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Compute this tensor's gradient for each leaf, and add it to that leaf's `.grad`.

    Backward retraces forward, so the last layer's hooks run before the first layer's gradient is
    computed. It frees the graph as it goes, and a graph may be of any depth.

    Args:
        gradient: The gradient of this tensor. A single number, such as a loss, needs none.
        retain_graph: Whether to keep the graph. Without it, a second backward through any op but a
            view raises, even where PyTorch's would not because the op saved nothing.
        create_graph: Must be false. Unlike PyTorch, the lab has no gradients of gradients.
        inputs: The only tensors whose `.grad` is wanted.

    Raises:
        NoGradient: If this tensor tracks no gradient.
        InvalidOperation: If a tensor that backward needs has been changed in place.

    Example:
        >>> x = sim.tensor([1.0, 2.0], requires_grad=True)
        >>> x.square().sum().backward()
        >>> x.grad
        tensor([2., 4.])
    """
    backward([x], [gradient], retain_graph, create_graph, inputs)


method(named("backward", _backward))
