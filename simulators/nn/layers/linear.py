"""Layers that are a matrix, and those that only pass their input on."""

import math
from typing import Any

from simulators.nn.module import Module
from simulators.nn.ops.linear import embedding, linear, padding_row
from simulators.nn.parameter import Parameter
from simulators.tensors.devices import DeviceLike
from simulators.tensors.ops.creation import empty
from simulators.tensors.shapes import Shape
from simulators.tensors.tensor import Tensor


class Affine(Module):
    """A layer with a weight and perhaps a bias, each of whose outputs sums over many inputs."""

    bias: Parameter  # or None. As in PyTorch, the type spares users a check at each use.

    def __init__(self, shape: Shape, bias: bool, device: DeviceLike, dtype: Any) -> None:
        super().__init__()
        self.weight = Parameter(empty(shape, device=device, dtype=dtype))
        own = Parameter(empty(shape[0], device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", own)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw new weights and biases, uniform within ±1/√n for n inputs to each output."""
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]) or math.inf)
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                parameter.detach().uniform_(-bound, bound)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bias={self.bias is not None}"


class Linear(Affine):
    """A fully connected layer, which computes `x @ weight.T + bias` along the last axis.

    The input must have the dtype of the parameters. Their first values have PyTorch's distribution,
    but are other numbers. `F.linear` gives the cost.

    Attributes:
        weight: A parameter of shape (out_features, in_features).
        bias: A parameter of shape (out_features,), or None with `bias=False`.

    Example:
        >>> nn.Linear(4, 2)(sim.randn(8, 4)).shape
        (8, 2)
    """

    _settings = ("in_features", "out_features")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: Any = None,
    ) -> None:
        super().__init__((out_features, in_features), bias, device, dtype)
        self.in_features, self.out_features = in_features, out_features

    def forward(self, input: Tensor) -> Tensor:
        """Map an input of shape (..., in_features) to (..., out_features)."""
        return linear(input, self.weight, self.bias)


class Embedding(Module):
    """A table with a learnt vector for each index, such as each token of a vocabulary.

    The row `padding_idx`, if there is one, starts as zeros and gets no gradient. An index that is
    negative or outside the table raises `IndexOutOfBounds`.

    With `sparse=True`, the gradient of `weight` is a sparse tensor of the rows that were looked up.
    `SGD` then steps only those, and `DistributedDataParallel` sends only those.

    Example:
        >>> nn.Embedding(100, 16)(sim.tensor([[5, 7, 5]])).shape
        (1, 3, 16)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        device: DeviceLike = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = Parameter(empty(num_embeddings, embedding_dim, device=device, dtype=dtype))
        self.padding_idx, self.sparse = padding_row(padding_idx, num_embeddings), sparse
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw a new table from the standard normal distribution, with zeros at `padding_idx`."""
        table = self.weight.detach().normal_()
        if self.padding_idx is not None:
            table[self.padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        """Return the row of the table for each integer in the input, along a new last axis."""
        return embedding(input, self.weight, self.padding_idx, sparse=self.sparse)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        sparse = ", sparse=True" if self.sparse else ""
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}{sparse}"


class Identity(Module):
    """A layer that returns its input. It takes any arguments, so it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        """Return the input itself."""
        return input


class Flatten(Module):
    """A layer that merges the axes from `start_dim` to `end_dim`: by default all but the batch."""

    _settings = ("start_dim", "end_dim")

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        """Return the input with those axes merged."""
        return input.flatten(self.start_dim, self.end_dim)
