"""Layers with nothing to learn, that keep their input's shape."""

from simulators.nn import functional as F
from simulators.nn.module import Module
from simulators.nn.ops.checks import check_fraction
from simulators.tensors.tensor import Tensor


class _MaybeInPlace(Module):
    """A layer that overwrites its input if `inplace` is set."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def extra_repr(self) -> str:
        return (super().extra_repr() + ", inplace=True" * self.inplace).removeprefix(", ")


class ReLU(_MaybeInPlace):
    """A layer that replaces negative numbers by 0. With `inplace`, it overwrites its input.

    Example:
        >>> nn.ReLU()(sim.tensor([-1.0, 2.0]))
        tensor([0., 2.])
    """

    def forward(self, input: Tensor) -> Tensor:
        """Return `F.relu` of the input."""
        return F.relu(input, self.inplace)


class LeakyReLU(_MaybeInPlace):
    """A layer that multiplies negative numbers by `negative_slope`, and keeps the others."""

    _settings = ("negative_slope",)

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = negative_slope

    def forward(self, input: Tensor) -> Tensor:
        """Return `F.leaky_relu` of the input."""
        return F.leaky_relu(input, self.negative_slope, self.inplace)


class SiLU(_MaybeInPlace):
    """A layer that computes `x * sigmoid(x)` for each element."""

    def forward(self, input: Tensor) -> Tensor:
        """Return `F.silu` of the input."""
        return F.silu(input, self.inplace)


class ELU(_MaybeInPlace):
    """A layer that keeps positive numbers, and replaces the others by `alpha * (exp(x) - 1)`."""

    _settings = ("alpha",)

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha

    def forward(self, input: Tensor) -> Tensor:
        """Return `F.elu` of the input."""
        return F.elu(input, self.alpha, self.inplace)


class SELU(_MaybeInPlace):
    """A layer that applies an ELU which is scaled to keep a mean of 0 and a variance of 1."""

    def forward(self, input: Tensor) -> Tensor:
        """Return `F.selu` of the input."""
        return F.selu(input, self.inplace)


class Mish(_MaybeInPlace):
    """A layer that computes `x * tanh(softplus(x))` for each element."""

    def forward(self, input: Tensor) -> Tensor:
        """Return `F.mish` of the input."""
        return F.mish(input, self.inplace)


class Hardtanh(_MaybeInPlace):
    """A layer that limits each element to the range from `min_val` to `max_val`."""

    _settings = ("min_val", "max_val")

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.min_val, self.max_val = min_val, max_val

    def forward(self, input: Tensor) -> Tensor:
        """Return `F.hardtanh` of the input."""
        return F.hardtanh(input, self.min_val, self.max_val, self.inplace)


class Hardsigmoid(_MaybeInPlace):
    """A layer that computes `x / 6 + 1 / 2`, limited to the range from 0 to 1."""

    def forward(self, input: Tensor) -> Tensor:
        """Return `F.hardsigmoid` of the input."""
        return F.hardsigmoid(input, self.inplace)


class Hardswish(_MaybeInPlace):
    """A layer that computes `x * hardsigmoid(x)` for each element."""

    def forward(self, input: Tensor) -> Tensor:
        """Return `F.hardswish` of the input."""
        return F.hardswish(input, self.inplace)


class Softplus(Module):
    """A layer that computes `log(1 + exp(beta * x)) / beta`, a smooth ReLU."""

    _settings = ("beta", "threshold")

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Tensor) -> Tensor:
        """Return `F.softplus` of the input."""
        return F.softplus(input, self.beta, self.threshold)


class Softsign(Module):
    """A layer that computes `x / (1 + abs(x))` for each element."""

    def forward(self, input: Tensor) -> Tensor:
        """Return `F.softsign` of the input."""
        return F.softsign(input)


class LogSigmoid(Module):
    """A layer that computes `log(sigmoid(x))` for each element."""

    def forward(self, input: Tensor) -> Tensor:
        """Return `F.logsigmoid` of the input."""
        return F.logsigmoid(input)


class Dropout(_MaybeInPlace):
    """A layer that zeroes each element with probability `p`, but only in training mode.

    It divides the others by `1 - p`, so that the mean stays the same.
    """

    _settings = ("p",)

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(inplace)
        check_fraction("The probability of dropout", p)
        self.p = p

    def forward(self, input: Tensor) -> Tensor:
        """Return `F.dropout` of the input, or in evaluation mode the input itself."""
        return F.dropout(input, self.p, self.training, self.inplace)


class GELU(Module):
    """A layer that applies `F.gelu`, a smooth ReLU. `approximate` is "none" or "tanh"."""

    _settings = ("approximate",)

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, input: Tensor) -> Tensor:
        """Return `F.gelu` of the input."""
        return F.gelu(input, self.approximate)


class Sigmoid(Module):
    """A layer that computes `1 / (1 + exp(-x))` for each element."""

    def forward(self, input: Tensor) -> Tensor:
        """Return the sigmoid of each element."""
        return F.sigmoid(input)


class Tanh(Module):
    """A layer that computes the hyperbolic tangent of each element."""

    def forward(self, input: Tensor) -> Tensor:
        """Return the hyperbolic tangent of each element."""
        return F.tanh(input)


class _AlongAxis(Module):
    """A layer that works along the axis `dim`, which must be given."""

    _settings = ("dim",)

    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        if dim is None:
            raise TypeError(f"{type(self).__name__} needs an axis, such as dim=-1 for the last.")
        self.dim = dim


class Softmax(_AlongAxis):
    """A layer that turns scores into probabilities. Unlike PyTorch's, it must be given `dim`."""

    def forward(self, input: Tensor) -> Tensor:
        """Return probabilities that sum to 1 along `dim`."""
        return F.softmax(input, self.dim)


class LogSoftmax(_AlongAxis):
    """A layer that turns scores into log-probabilities. Unlike PyTorch's, it needs `dim`."""

    def forward(self, input: Tensor) -> Tensor:
        """Return the logarithms of probabilities that sum to 1 along `dim`."""
        return F.log_softmax(input, self.dim)
