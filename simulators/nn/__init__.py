"""Layers, losses and the `Module` that holds them, with the names of `torch.nn`."""

from simulators.nn import functional, init, utils
from simulators.nn.containers import ModuleDict, ModuleList, ParameterList, Sequential
from simulators.nn.layers.activations import (
    ELU,
    GELU,
    SELU,
    Dropout,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSigmoid,
    LogSoftmax,
    Mish,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Softsign,
    Tanh,
)
from simulators.nn.layers.attention import CausalSelfAttention
from simulators.nn.layers.images import AdaptiveAvgPool2d, AvgPool2d, Conv2d, MaxPool2d
from simulators.nn.layers.linear import Embedding, Flatten, Identity, Linear
from simulators.nn.layers.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
)
from simulators.nn.layers.normalization import BatchNorm1d, BatchNorm2d, LayerNorm, RMSNorm
from simulators.nn.module import Module
from simulators.nn.parameter import Parameter

__all__ = [
    "functional", "init", "utils", "Module", "Parameter",
    "Sequential", "ModuleList", "ModuleDict", "ParameterList",
    "Identity", "Flatten", "Linear", "Embedding", "CausalSelfAttention",
    "Conv2d", "MaxPool2d", "AvgPool2d", "AdaptiveAvgPool2d",
    "LayerNorm", "RMSNorm", "BatchNorm1d", "BatchNorm2d", "Dropout",
    "ReLU", "LeakyReLU", "GELU", "SiLU", "Sigmoid", "Tanh", "Softmax", "LogSoftmax",
    "ELU", "SELU", "Mish", "Softplus", "Softsign", "LogSigmoid",
    "Hardtanh", "Hardsigmoid", "Hardswish",
    "MSELoss", "L1Loss", "CrossEntropyLoss", "NLLLoss", "BCELoss", "BCEWithLogitsLoss",
]  # fmt: skip
