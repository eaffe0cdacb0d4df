"""`Module`: a function with parameters, which can be moved, saved and hooked."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Self

from simulators.autograd.hooks import Handle, Hooks
from simulators.context import in_phase, running
from simulators.errors import NotSupported, UnsupportedDType
from simulators.nn import loading
from simulators.nn.backward_hooks import BackwardHooks
from simulators.nn.tree import Tree
from simulators.tensors import dtypes
from simulators.tensors.devices import DeviceLike
from simulators.tensors.graph import grad_enabled
from simulators.tensors.memory import Role, role_of_new
from simulators.tensors.ops.copying import placement
from simulators.tensors.ops.creation import empty_like
from simulators.tensors.tensor import Tensor

Hook = Callable[..., Any]


class Module(Tree):
    """The base class of layers and models: a function that has parameters.

    In a subclass, call `super().__init__()` first, then make the layers, and write `forward`. An
    attribute that is a `Parameter` or a `Module` is registered, so that `parameters()` finds it.
    Call the module itself and not its `forward`, so that hooks run.

    `a.weight = b.weight` ties two layers. The parameter is then listed once, is in the `state_dict`
    under both names, and stays tied through moves and copies. A model has no reference cycles, so
    `del model` frees its memory at once, unless a hook or an attribute refers back to it.

    Attributes:
        training: Whether the module is in training mode, which `train` and `eval` set.

    Example:
        >>> class Classifier(nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.hidden, self.scores = nn.Linear(64, 32), nn.Linear(32, 10)
        ...
        ...     def forward(self, x):
        ...         return self.scores(F.relu(self.hidden(x)))
        >>> Classifier()(sim.randn(8, 64)).shape
        (8, 10)
    """

    def __init__(self) -> None:
        super().__init__()
        self.training = True
        self._forward_pre_hooks, self._forward_hooks = Hooks(), Hooks()
        self._backward_pre_hooks, self._backward_hooks = Hooks(), Hooks()

    def _no_forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the module's output. A subclass that can be called defines this method."""
        raise NotSupported(f"{type(self).__name__} cannot be called: it has no forward method.")

    forward: Callable[..., Any] = _no_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        token = role_of_new.set(Role.ACTIVATIONS)
        try:
            with _forward_phase():
                for hook in list(self._forward_pre_hooks.values()):
                    args, kwargs = hook(self, args, kwargs)
                backward = None
                if (self._backward_pre_hooks or self._backward_hooks) and grad_enabled.get():
                    backward = BackwardHooks(self, self._backward_pre_hooks, self._backward_hooks)
                    args = backward.watch_inputs(args)
                output = self.forward(*args, **kwargs)
                for hook in list(self._forward_hooks.values()):
                    output = hook(self, args, kwargs, output)
                return backward.watch_outputs(output) if backward else output
        finally:
            role_of_new.reset(token)

    def register_forward_pre_hook(self, hook: Hook, *, with_kwargs: bool = False) -> Handle:
        """Call `hook(module, args)` before each forward, and return a handle with `remove()`.

        The hook may return other arguments. With `with_kwargs`, it is called as `hook(module, args,
        kwargs)`, and may return a pair of both.
        """
        return self._forward_pre_hooks.add(partial(_before, partial(hook), with_kwargs))

    def register_forward_hook(self, hook: Hook, *, with_kwargs: bool = False) -> Handle:
        """Call `hook(module, args, output)` after each forward, and return a removable handle.

        The hook may return another output. With `with_kwargs`, it is called as `hook(module, args,
        kwargs, output)`.

        Example:
            >>> layer = nn.Linear(4, 2)
            >>> handle = layer.register_forward_hook(lambda module, args, y: print(y.shape))
            >>> y = layer(sim.randn(5, 4))
            (5, 2)
            >>> handle.remove()
        """
        return self._forward_hooks.add(partial(_after, partial(hook), with_kwargs))

    def register_full_backward_pre_hook(self, hook: Hook) -> Handle:
        """Call `hook(module, grad_output)` before the module's backward, and return a handle.

        `grad_output` is a tuple with the gradient of each output, and the hook may return another.
        The module's output must be a tensor or a tuple.
        """
        return self._backward_pre_hooks.add(hook)

    def register_full_backward_hook(self, hook: Hook) -> Handle:
        """Call `hook(module, grad_input, grad_output)` after its backward, and return a handle.

        The hook runs once the gradients of the module's positional arguments are ready, and may
        return another tuple in place of `grad_input`. If no input needs a gradient, as in a first
        layer, it runs before the module's own parameters have theirs. To act on those, use a
        parameter's `register_post_accumulate_grad_hook`.
        """
        return self._backward_hooks.add(hook)

    def train(self, mode: bool = True) -> Self:
        """Put this module and all below it in training mode, or take them out, and return it.

        This trains nothing. It only tells layers such as dropout and batch norm how to behave.
        """
        if not isinstance(mode, bool):
            raise TypeError(f"train() takes True or False, not {type(mode).__name__}.")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Put this module and all below it in evaluation mode, and return it.

        Gradients are still tracked, unless you also use `sim.no_grad()`.

        Example:
            >>> nn.Dropout().eval()(sim.ones(3))
            tensor([1., 1., 1.])
        """
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Unfreeze every parameter or, with False, freeze it, and return this module."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Free the parameters' gradients or, with `set_to_none=False`, fill them with zeros."""
        for parameter in self.parameters():
            parameter._zero_grad(set_to_none)

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Tensor]:
        """Return the parameters and the persistent buffers by name, with PyTorch's keys.

        The tensors share the module's memory, so clone them if you want a snapshot.

        Args:
            prefix: Text to put before every name.
            keep_vars: Whether to return the parameters themselves, and not detached tensors.

        Example:
            >>> list(nn.Sequential(nn.Linear(4, 2)).state_dict())
            ['0.weight', '0.bias']
        """
        buffers = {name: x for name, x in self._buffers.items() if name not in self._not_saved}
        state = {
            prefix + name: x if keep_vars else _detached(x)
            for name, x in (self._parameters | buffers).items()
            if x is not None
        }
        for name, child in self._modules.items():
            if child is not None:
                state |= child.state_dict(prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> loading.Keys:
        """Copy tensors or NumPy arrays into the module's parameters and buffers, by name.

        All are checked before any is copied, so a call that fails has changed nothing. PyTorch's
        `assign=True` is not offered.

        Returns:
            A named tuple of `missing_keys` and `unexpected_keys`.

        Raises:
            ShapeMismatch: If a value has the wrong shape. The message names its key.
            InvalidOperation: If keys are missing or unexpected, unless `strict` is false.

        Example:
            >>> nn.Linear(4, 2).load_state_dict(nn.Linear(4, 2).state_dict())
            <All keys matched successfully>
        """
        return loading.load(self.state_dict(keep_vars=True), state_dict, strict)

    def to(
        self, *targets: Any, device: Any = None, dtype: Any = None, non_blocking: bool = False
    ) -> Self:
        """Move the module to a device, or convert its floats to a dtype, and return it.

        It takes the arguments of `Tensor.to`, but changes the module itself, with its gradients and
        buffers. Each `Parameter` stays the same object.

        Example:
            >>> nn.Linear(4, 2).to(sim.bfloat16).weight.dtype
            dtype(bfloat16)
        """
        device, dtype = placement(*targets, device=device, dtype=dtype)
        if dtype is not None and dtype not in dtypes.FLOATS:
            message = f"A module converts to a float dtype only, and {dtype} is none."
            raise UnsupportedDType(dtype.name, message=message)
        return self._convert(lambda x: x.to(device, dtype if x.is_floating_point() else None))

    def to_empty(self, *, device: DeviceLike) -> Self:
        """Move the module to a device without its values, and return it.

        This is how a model that was built on "meta" gets memory. Initialise or load it afterwards.
        """
        return self._convert(lambda x: empty_like(x, device=device))

    def _convert(self, convert: Callable[[Tensor], Tensor]) -> Self:
        for parameter in self.parameters():
            parameter.data = convert(parameter.data)
            if parameter.grad is not None:
                parameter.grad = convert(parameter.grad)
        converted = {id(buffer): convert(buffer.detach()) for buffer in self.buffers()}
        places = [(m, name, id(x)) for m in self.modules() for name, x in m._buffers.items()]
        for module, name, old in places:
            setattr(module, name, converted.get(old))
        return self

    def cpu(self) -> Self:
        """Move the module to "cpu", and return it."""
        return self.to("cpu")

    def cuda(self, device: object = None) -> Self:
        """Move the module to "cuda", and return it. `device` is ignored."""
        return self.to("cuda")

    def half(self) -> Self:
        """Convert the module's floats to float16, and return it."""
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        """Convert the module's floats to bfloat16, and return it."""
        return self.to(dtypes.bfloat16)

    def float(self) -> Self:
        """Convert the module's floats to float32, and return it."""
        return self.to(dtypes.float32)

    def double(self) -> Self:
        """Convert the module's floats to float64, and return it."""
        return self.to(dtypes.float64)


def _detached(x: Tensor) -> Tensor:
    """Detach a tensor, but keep the marks that say which part of a divided model it is."""
    twin = x.detach()
    twin._parts = x._parts
    return twin


def _forward_phase() -> AbstractContextManager[None]:
    """Return a block whose time counts as forward. Only the outermost module has to begin that."""
    rank = running.get()
    return in_phase("forward") if rank and rank.phase != "forward" else nullcontext()


def _before(hook: Hook, with_kwargs: bool, module: Module, args: Any, kwargs: Any) -> Any:
    """Call a forward pre-hook, and return the arguments to go on with."""
    changed = hook(module, args, kwargs) if with_kwargs else hook(module, args)
    if changed is None:
        return args, kwargs
    if with_kwargs:
        return changed
    return changed if isinstance(changed, tuple) else (changed,), kwargs


def _after(
    hook: Hook, with_kwargs: bool, module: Module, args: Any, kwargs: Any, output: Any
) -> Any:
    """Call a forward hook, and return the output to go on with."""
    changed = hook(module, args, kwargs, output) if with_kwargs else hook(module, args, output)
    return output if changed is None else changed
