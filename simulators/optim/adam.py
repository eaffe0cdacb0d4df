"""Adam and AdamW. The arithmetic is in `tensors/kernels/adamw.py`, for NumPy and for CUDA."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from simulators import context
from simulators.errors import NotSupported
from simulators.optim.fused import FusedOptimizer
from simulators.optim.optimizer import Group, check_number
from simulators.tensors.dtypes import float16
from simulators.tensors.execute import update, widened
from simulators.tensors.kernels.adamw import adamw_step
from simulators.tensors.ops.creation import zeros_like
from simulators.tensors.tensor import Tensor, check_alike
from simulators.warnings import HalfPrecisionAdam

FLOPS = 12  # for each element: 3 for the mean, 4 for the mean square and 5 for the step
ZERO_IN_FLOAT16 = 2**-25  # a number up to this rounds to zero


class Adam(FusedOptimizer):
    """An optimizer that divides the gradient's running mean by its running root mean square.

    For each parameter it keeps `step`, `exp_avg` and `exp_avg_sq`. The last two are made at the
    first step in the parameter's dtype, and so take twice the memory of the parameters. A step is
    charged as one fused op for each parameter, which reads or writes 7 tensors of that size. On
    "cuda" it is one hand-written kernel.

    Half precision is computed in float32 and rounded once, so an update below a parameter's last
    digit is lost. For mixed precision, give the optimizer `amp.MasterWeights`. In float16,
    PyTorch's Adam gives inf or NaN with the usual `eps`. This one stays finite, and warns
    with `HalfPrecisionAdam` unless `eps` is large enough or `fused` is true.

    Unlike in PyTorch, `step` is a Python number, so that it has a value on "meta". Either library
    loads the other's state.

    Args:
        lr: The learning rate.
        betas: How much of its old value each of the two running means keeps in a step.
        eps: What is added to the divisor, so that it is never 0.
        weight_decay: The multiple of the parameter that is added to its gradient.
        amsgrad: Must be false, or it raises `NotSupported`.
        maximize: Whether to step up the gradient instead of down.
        foreach: Accepted as in PyTorch. Neither it nor `fused` changes the step.
        decoupled_weight_decay: Whether the decay works as in `AdamW`.

    Example:
        >>> w = sim.zeros(2, requires_grad=True)
        >>> w.grad = sim.tensor([100.0, -0.01])
        >>> optim.Adam([w], lr=0.5).step()
        >>> w.detach()
        tensor([-0.5,  0.5])
    """

    _fused = False  # PyTorch's fused step also computes in float32, so it needs no warning

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)
        if fused:
            self._fused = True

    def _check_options(self, group: Group) -> None:
        for name in ("lr", "eps", "weight_decay"):
            check_number(name, group[name])
        if not isinstance(betas := group["betas"], tuple | list) or len(betas) != 2:
            raise ValueError(f"betas must be two numbers, such as (0.9, 0.999), not {betas!r}.")
        for index, beta in enumerate(betas):
            check_number(f"betas[{index}]", beta, below=1)
        if group["amsgrad"]:
            raise NotSupported("amsgrad=True is not offered. Subclass Optimizer to write it.")

    def _update(self, param: Tensor, grad: Tensor, group: Group) -> None:
        if grad.is_sparse:
            raise NotSupported(
                f"{type(self).__name__} takes no sparse gradient, since it moves every row in each "
                "step. Step that parameter with SGD, or build the embedding without sparse=True."
            )
        state = self.state[param]
        if "exp_avg" not in state:
            self._check_precision(param, group["eps"])
            state.update(step=0, exp_avg=zeros_like(param), exp_avg_sq=zeros_like(param))
        means = [state["exp_avg"], state["exp_avg_sq"]]
        for mean in means:
            check_alike(param, mean, "Adam's state")
        step = int(state["step"]) + 1  # a plain number, which has a value on "meta" too
        decay = (1 if group["decoupled_weight_decay"] else 2) if group["weight_decay"] else 0
        flops = (FLOPS + decay) * param.numel()
        update(partial(_adapt, group, step), [param, *means], [grad], flops)
        state["step"] = step

    def _check_precision(self, param: Tensor, eps: float) -> None:
        vanishes = param.dtype == float16 and eps <= ZERO_IN_FLOAT16
        if vanishes and not self._fused and not param.is_meta:
            context.warn(
                HalfPrecisionAdam,
                f"{type(self).__name__} steps float16 parameters with eps={eps:g}, which is 0 in "
                "float16. PyTorch then divides by zero wherever a gradient is small, and gets inf "
                "or NaN, while the step here is computed in float32. Keep the parameters in "
                "float32 or bfloat16, or give eps=1e-4.",
            )


class AdamW(Adam):
    """Adam with a weight decay that shrinks the parameters directly, and not via the gradient.

    Each step first multiplies a parameter by `1 - lr * weight_decay`. The other arguments, the
    memory and the cost are those of `Adam`.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> optimizer = optim.AdamW(model.parameters(), lr=0.01)
        >>> model(sim.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
        >>> list(optimizer.state[model.weight])
        ['step', 'exp_avg', 'exp_avg_sq']
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options
        )


def _adapt(group: Group, step: int, xp: Any, param: Any, mean: Any, square: Any, grad: Any) -> None:
    """Update one parameter's arrays. This is the kernel of a step."""
    decay = float(group["weight_decay"])
    if group["maximize"]:
        grad = (-widened(grad)).astype(param.dtype, copy=False)
    if decay and not group["decoupled_weight_decay"]:
        grad, decay = (widened(grad) + decay * widened(param)).astype(param.dtype, copy=False), 0
    lr, betas, eps = group["lr"], group["betas"], group["eps"]
    adamw_step(
        xp, param, grad, mean, square, step=step, lr=lr, betas=betas, eps=eps, weight_decay=decay
    )
