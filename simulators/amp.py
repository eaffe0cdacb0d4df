"""Training in half precision: `autocast`, the scaling of the loss, and master weights."""

from collections.abc import Iterable, Iterator
from typing import Any

from simulators import context
from simulators.autograd.modes import no_grad
from simulators.errors import InvalidOperation, UnsupportedDType
from simulators.nn import Parameter
from simulators.optim import Optimizer
from simulators.tensors.autocast import autocast
from simulators.tensors.dtypes import float16, float32
from simulators.tensors.execute import compute, one_launch
from simulators.tensors.memory import Role, allocating
from simulators.tensors.ops.joining import stack
from simulators.tensors.tensor import Tensor, check_tensor

__all__ = ["GradScaler", "MasterWeights", "autocast"]


class GradScaler:
    """Multiplies the loss by a large number, so that small gradients survive in float16.

    The gradients are divided by it again before the step. If any has overflowed, the step is
    skipped and the scale is lowered. After many good steps, it is raised. bfloat16 has the range of
    float32, and needs none of this. On shapes alone no gradient overflows.

    If ranks hold different parts of a model, use `parallel.ShardedGradScaler`.

    Args:
        device: Accepted as in PyTorch, and ignored.
        init_scale: The first scale.
        growth_factor: What multiplies the scale after `growth_interval` good steps in a row.
        backoff_factor: What multiplies it after an overflow.
        enabled: If false, it scales nothing and skips no step.

    Example:
        >>> model, scaler = nn.Linear(4, 1), sim.amp.GradScaler()
        >>> optimizer = optim.SGD(model.parameters(), lr=0.1)
        >>> with sim.autocast("cuda"):
        ...     loss = model(sim.ones(2, 4)).sum()
        >>> scaler.scale(loss).backward()  # 65,536 is too large for float16
        >>> scaler.step(optimizer)
        >>> scaler.update()
        >>> scaler.get_scale()
        32768.0
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not isinstance(device, str):
            raise TypeError("GradScaler begins with a device. Write GradScaler(init_scale=...).")
        if not (init_scale > 0 and 0 < backoff_factor < 1 < growth_factor):
            raise ValueError(
                "init_scale must be positive, backoff_factor between 0 and 1, and growth_factor "
                "above 1."
            )
        self._scale, self._is_enabled = float(init_scale), bool(enabled)
        self._growth, self._backoff = growth_factor, backoff_factor
        self._interval, self._good_steps = growth_interval, 0
        self._overflowed: dict[Optimizer, Tensor] = {}  # since the last update
        self._stepped: set[Optimizer] = set()

    def scale(self, outputs: Tensor) -> Tensor:
        """Return the loss times the scale. Call `backward()` on that."""
        check_tensor(outputs, "GradScaler.scale")
        return outputs.float() * self._scale if self._is_enabled else outputs

    @no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale. Call it only if you clip or read them."""
        if not self._is_enabled:
            return
        if optimizer in self._overflowed:
            raise InvalidOperation(
                "This optimizer's gradients have been unscaled already. Call unscale_() at most "
                "once, then step(), and then update()."
            )
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        gradients = [p.grad for p in parameters if p.grad is not None]
        if any(gradient.dtype == float16 for gradient in gradients):
            message = (
                "Gradients in float16 would underflow when they are unscaled. Keep the parameters "
                "in float32 under sim.autocast, or step an amp.MasterWeights."
            )
            raise UnsupportedDType("float16", message=message)
        with one_launch():
            found = [_has_overflowed(gradient.mul_(1 / self._scale)) for gradient in gradients]
        flags = stack(found or [parameters[0].new_zeros((), dtype=float32)])
        self._overflowed[optimizer] = self._on_any_rank(flags.amax())

    def _on_any_rank(self, overflowed: Tensor) -> Tensor:
        """Under data parallelism all ranks have the same gradients, and so agree already."""
        return overflowed

    def step(self, optimizer: Optimizer) -> Any:
        """Unscale the gradients, and step the optimizer unless one of them is inf or NaN."""
        if not self._is_enabled:
            return optimizer.step()
        if optimizer in self._stepped:
            raise InvalidOperation("This optimizer has stepped already. Call update() now.")
        if optimizer not in self._overflowed:
            self.unscale_(optimizer)
        self._stepped.add(optimizer)
        return None if _is_set(self._overflowed[optimizer]) else optimizer.step()

    def update(self, new_scale: float | None = None) -> None:
        """End a training step, and lower or raise the scale for the next."""
        if not self._is_enabled:
            return
        if new_scale is not None:
            self._scale = float(new_scale)
        elif not self._overflowed:
            raise InvalidOperation("update() comes after scaler.step(optimizer), and none has run.")
        elif any(map(_is_set, self._overflowed.values())):
            self._scale, self._good_steps = self._scale * self._backoff, 0
        elif self._good_steps + 1 >= self._interval:
            self._scale, self._good_steps = self._scale * self._growth, 0
        else:
            self._good_steps += 1
        self._overflowed, self._stepped = {}, set()

    def get_scale(self) -> float:
        """Return the present scale, which is 1 if the scaler is not enabled."""
        return self._scale if self._is_enabled else 1.0

    def state_dict(self) -> dict[str, Any]:
        """Return its settings and its progress, under PyTorch's keys."""
        values = self._scale, self._growth, self._backoff, self._interval, self._good_steps
        return dict(zip(_STATE, values, strict=True)) if self._is_enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from what `state_dict` has returned."""
        if self._is_enabled:
            if missing := [key for key in _STATE if key not in state_dict]:
                raise InvalidOperation(f"This is no enabled scaler's state: it lacks {missing[0]}.")
            values = [state_dict[key] for key in _STATE]
            self._scale, self._growth, self._backoff, self._interval, self._good_steps = values


_STATE = "scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker"


def _has_overflowed(gradient: Tensor) -> Tensor:
    """A GPU looks while it unscales, so this is charged for no traffic of its own."""
    if hasattr(gradient, "full_tensor"):  # a DTensor, all of whose ranks must skip the same steps
        overflowed: Any = (gradient * 0).sum().isnan().float()
        flag: Tensor = overflowed.full_tensor()
        return flag
    stored = gradient._values() if gradient.is_sparse else gradient
    return compute(lambda xp, x: ~xp.isfinite(x).all(), [stored], (), float32, nbytes=0)


def _is_set(flag: Tensor) -> bool:
    """Read a flag, for which Python has to wait for the GPU even if there is no value."""
    if rank := context.running.get():
        rank.wait_for_gpu()
    return not flag.is_meta and bool(flag)


class MasterWeights:
    """Copies in float32 of parameters in half precision, for the optimizer to step.

    An update that is smaller than a half-precision weight's last digit would be lost, and the
    copies add such updates up. With their gradients they take 8 more bytes for each parameter.
    `FullyShardedDataParallel` with `MixedPrecision` has such copies already.

    Example:
        >>> model = nn.Linear(4, 2).to(sim.bfloat16)
        >>> masters = sim.amp.MasterWeights(model.parameters())
        >>> optimizer = optim.AdamW(masters.parameters())
        >>> model(sim.ones(3, 4, dtype=sim.bfloat16)).sum().backward()
        >>> masters.take_gradients()
        >>> optimizer.step()
        >>> masters.update_model()
        >>> optimizer.zero_grad()
    """

    def __init__(self, params: Iterable[Tensor]) -> None:
        self._pairs = []
        for parameter in params:
            check_tensor(parameter, "MasterWeights")
            if parameter.requires_grad:
                master = Parameter(parameter.detach().to(float32, copy=True))
                master._parts = parameter._parts  # so that a norm of one shard is still noticed
                self._pairs.append((parameter, master))

    def parameters(self) -> Iterator[Tensor]:
        """Yield the copies, in the order of the parameters that are not frozen."""
        return (master for _, master in self._pairs)

    @no_grad()
    def take_gradients(self) -> None:
        """Add the model's gradients to those of the copies, and clear the model's."""
        with one_launch(), allocating(Role.GRADIENTS):
            for parameter, master in self._pairs:
                if (gradient := parameter.grad) is None:
                    continue
                if master.grad is None:
                    master.grad = gradient.to(float32, copy=True)
                else:
                    master.grad += gradient
                parameter.grad = None

    @no_grad()
    def update_model(self) -> None:
        """Round the copies into the model's parameters."""
        with one_launch():
            for parameter, master in self._pairs:
                parameter.copy_(master)
