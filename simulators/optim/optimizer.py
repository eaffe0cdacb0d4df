"""What every optimizer has: groups of parameters, and a state for each parameter."""

import copy
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, wraps
from typing import Any

from simulators import phrases
from simulators.context import in_phase
from simulators.optim.step_check import StepCheck
from simulators.tensors.memory import Role, allocating, role_of_new
from simulators.tensors.tensor import Tensor

Group = dict[str, Any]
Closure = Callable[[], Any] | None


class Optimizer:
    """The base class of optimizers, which update parameters from their gradients.

    To write one, pass `params` and the default options to `super().__init__`, and define `step`.
    Whatever `step` allocates, and whatever is kept in `state`, counts as optimizer memory. A deep
    copy or a pickle of `(model, optimizer)` gives an optimizer that trains the copied model.

    Unlike in PyTorch, a parameter that is listed twice is an error, options are numbers and never
    tensors, and there are no step hooks.

    Args:
        params: Tensors or, for groups with options of their own, dicts such as `{"params": biases,
            "lr": 0.1}`.
        defaults: The options of a group that does not give its own.

    Attributes:
        param_groups: A dict of options for each group, which may be changed between steps.
        state: A dict for each parameter, with what the optimizer keeps for it.

    Example:
        >>> class SignSGD(optim.Optimizer):
        ...     @sim.no_grad()
        ...     def step(self):
        ...         for group in self.param_groups:
        ...             for param in group["params"]:
        ...                 param -= group["lr"] * param.grad.sign()
        >>> x = sim.tensor([3.0, -1.0], requires_grad=True)
        >>> x.square().sum().backward()
        >>> SignSGD([x], {"lr": 0.5}).step()
        >>> x.tolist()
        [2.5, -0.5]
    """

    def __init__(self, params: Iterable[Any], defaults: Group) -> None:
        if isinstance(params, Tensor):
            raise TypeError("An optimizer takes a list of tensors, not one tensor. Write [tensor].")
        self.defaults = defaults
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[Group] = []
        given = _listed(params)
        for group in given if given and isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)
        if not given:
            raise ValueError(
                "The optimizer got no parameters. model.parameters() can be read only once, so "
                "call it afresh; and a model finds its layers in nn.ModuleList, not in a list."
            )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "step" in vars(cls) or not hasattr(cls.step, "counts_memory"):
            cls.step = _counting_memory(cls.step)  # type: ignore[method-assign]

    def step(self, closure: Closure = None) -> Any:
        """Update each parameter that has a gradient.

        It warns if the model has replaced the parameters, or if no step of a run finds a gradient.

        Args:
            closure: A function that is called first to compute the gradients, and returns the loss.

        Returns:
            What the closure returned, or None without one.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step().")

    def add_param_group(self, param_group: Group) -> None:
        """Train more parameters, given as a dict such as `{"params": tensors, "lr": 0.1}`.

        The options that the group leaves out are the optimizer's defaults.
        """
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TypeError("A parameter group is a dict such as {'params': tensors, 'lr': 0.1}.")
        params = _listed(param_group["params"])
        if params and all(isinstance(item, tuple) and len(item) == 2 for item in params):
            param_group["param_names"], params = map(list, zip(*params, strict=True))
        _check_new(params, known=set(self._parameters()))
        self._check_options(self.defaults | param_group)
        param_group.update(self.defaults | param_group | {"params": params})
        self.param_groups.append(param_group)
        self._step_check.add(params)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Free the gradients or, with `set_to_none=False`, keep their memory and zero it.

        Call this in every step, since `backward()` adds to the gradients that are there.
        """
        for param in self._parameters():
            param._zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Return the state and the options in PyTorch's layout, with parameters as numbers.

        No tensor is copied.
        """
        number = {param: index for index, param in enumerate(self._parameters())}
        return {
            "state": {number.get(key, key): copy.copy(kept) for key, kept in self.state.items()},
            "param_groups": [
                group | {"params": [number[param] for param in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the options and the state from a `state_dict`.

        Unlike in PyTorch, the state is always copied. Each tensor goes to its parameter's device,
        and floats take its dtype.

        Raises:
            ValueError: If the saved groups have other numbers of parameters than this optimizer's.
        """
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
            raise ValueError(
                "This is not what an optimizer's state_dict() gives, which has the keys 'state' "
                "and 'param_groups'. If it is a whole checkpoint, pass its optimizer's part."
            )
        saved = copy.deepcopy(state_dict["param_groups"])
        ours, theirs = ([len(g["params"]) for g in gs] for gs in (self.param_groups, saved))
        if ours != theirs:
            raise ValueError(
                f"The saved optimizer had groups of {theirs} parameters, and this one has {ours}. "
                "Build it on the same model, with the same groups."
            )
        groups = [
            mine | group | {"params": mine["params"]}
            for mine, group in zip(self.param_groups, saved, strict=True)
        ]
        for group in groups:
            self._check_options(group)
        indices = [index for group in saved for index in group["params"]]
        params = dict(zip(indices, self._parameters(), strict=True))
        state: defaultdict[Any, Any] = defaultdict(dict)
        with allocating(Role.OPTIMIZER):
            for key, kept in state_dict["state"].items():
                state[params.get(key, key)] = _copied(kept, params.get(key))
        self.__setstate__({"state": state, "param_groups": groups})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        def described(group: Group) -> str:
            options = [f"{k}={v!r}" for k, v in group.items() if k not in ("params", "param_names")]
            return f"\n  {phrases.counted(len(group['params']), 'tensor')}: {', '.join(options)}"

        return f"{type(self).__name__}({''.join(map(described, self.param_groups))}\n)"

    @cached_property
    def _step_check(self) -> StepCheck:
        return StepCheck()

    def _parameters(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def _check_options(self, group: Group) -> None:
        """Refuse a group whose options make no sense for this optimizer."""


def check_number(name: str, value: Any, below: float = math.inf) -> None:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}.")
    if not 0 <= float(value) < below:
        limit = "finite" if below == math.inf else f"under {below}"
        raise ValueError(f"{name} must be at least 0 and {limit}, not {value}.")


def _listed(params: Any) -> list[Any]:
    if isinstance(params, Tensor):
        return [params]
    if isinstance(params, set | frozenset):
        raise TypeError("A set's order differs from run to run. Give the parameters in a list.")
    if hasattr(params, "parameters") or not isinstance(params, Iterable):
        raise TypeError(
            f"An optimizer takes tensors, not a {type(params).__name__}. Pass model.parameters()."
        )
    return list(params)


def _check_new(params: list[Any], known: set[Tensor]) -> None:
    for index, param in enumerate(params):
        if not isinstance(param, Tensor):
            raise TypeError(
                f"An optimizer takes tensors, and item {index} is a {type(param).__name__}. Pass "
                "model.parameters()."
            )
        what = f"Parameter {index}, of shape {param.shape},"
        if not param.is_leaf:
            raise ValueError(
                f"{what} is the result of an op, so backward() gives it no .grad. Pass the tensor "
                "that it came from, or make it a leaf with x.detach().requires_grad_()."
            )
        if param in known:
            raise ValueError(
                f"{what} is given twice, so each step would update it twice. List tied weights "
                "once, as model.parameters() does."
            )
        known.add(param)


def _counting_memory(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a subclass's `step`, so that its memory and time count as the optimizer's."""

    @wraps(step)
    def counted(self: Optimizer, *arguments: Any, **options: Any) -> Any:
        if arguments and callable(arguments[0]):
            arguments = (_outside_the_step(arguments[0]), *arguments[1:])
        elif callable(options.get("closure")):
            options["closure"] = _outside_the_step(options["closure"])
        if not any(map(callable, (*arguments, *options.values()))):  # a closure's are yet to come
            self._step_check.before_step(getattr(self, "param_groups", ()))
        try:
            with allocating(Role.OPTIMIZER), in_phase("optimizer"):
                return step(self, *arguments, **options)
        finally:
            _label([getattr(self, "state", None)])  # for what was made before the first step

    counted.counts_memory = True  # type: ignore[attr-defined]
    return counted


def _outside_the_step(closure: Callable[[], Any]) -> Callable[[], Any]:
    """Wrap a closure, whose forward and backward are not the optimizer's memory and time."""
    return allocating(role_of_new.get())(in_phase(None)(closure))


def _label(kept: Iterable[Any]) -> None:
    """Count every tensor in an optimizer's state as optimizer memory."""
    for item in kept:
        if isinstance(item, Tensor):
            item._storage.label(Role.OPTIMIZER)
        elif isinstance(item, dict):
            _label(item.values())
        elif isinstance(item, (list, tuple)):
            _label(item)


def _copied(kept: Any, param: Tensor | None, name: object = None) -> Any:
    """Return a deep copy of saved state, with its tensors converted to suit `param`."""
    if isinstance(kept, dict):
        return {key: _copied(item, param, key) for key, item in kept.items()}
    if type(kept) in (list, tuple):
        return type(kept)(_copied(item, param) for item in kept)
    if not isinstance(kept, Tensor) or param is None:
        return copy.deepcopy(kept)
    follows = kept.is_floating_point() and name != "step"  # half precision cannot count far
    return kept.detach().to(param.device, param.dtype if follows else None, copy=True)
