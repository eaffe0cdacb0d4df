"""The layers and losses as plain functions, with the names of `torch.nn.functional`."""

from simulators.nn.ops.activations import (
    dropout,
    elu,
    gelu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    logsigmoid,
    mish,
    relu,
    selu,
    silu,
    softplus,
    softsign,
)
from simulators.nn.ops.attention import attention_with_logsumexp, scaled_dot_product_attention
from simulators.nn.ops.classification import cross_entropy, nll_loss, one_hot
from simulators.nn.ops.convolution import conv2d
from simulators.nn.ops.linear import embedding, linear
from simulators.nn.ops.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    l1_loss,
    mse_loss,
)
from simulators.nn.ops.normalization import batch_norm, layer_norm, normalize, rms_norm
from simulators.nn.ops.padding import pad
from simulators.nn.ops.pooling import adaptive_avg_pool2d, avg_pool2d, max_pool2d
from simulators.tensors.ops.functions import sigmoid, tanh
from simulators.tensors.ops.softmax import log_softmax, softmax

__all__ = [
    "linear", "embedding", "conv2d", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d",
    "layer_norm", "rms_norm", "batch_norm", "dropout", "scaled_dot_product_attention",
    "attention_with_logsumexp", "normalize",
    "relu", "leaky_relu", "gelu", "silu", "sigmoid", "tanh", "softmax", "log_softmax",
    "elu", "selu", "mish", "softplus", "softsign", "logsigmoid",
    "hardtanh", "hardsigmoid", "hardswish",
    "mse_loss", "l1_loss", "cross_entropy", "nll_loss",
    "binary_cross_entropy", "binary_cross_entropy_with_logits",
    "one_hot", "pad",
]  # fmt: skip
