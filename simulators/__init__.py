"""Run one ordinary function on many simulated ranks, with real numbers and simulated time.

Import it as `sim`. `sim.run` starts the ranks, `sim.dist` lets them communicate, and the `Run` that
comes back has their results, times, traffic and memory. Tensors, `nn` and `optim` have PyTorch's
names.
"""

from typing import TYPE_CHECKING

from simulators import (
    amp,
    asynchrony,
    autograd,
    calibration,
    collectives,
    cuda,
    dist,
    errors,
    faults,
    futures,
    linalg,
    models,
    nn,
    optim,
    parallel,
    planning,
    pytorch,
    recovery,
    rpc,
    sparse,
    utils,
    warnings,
)
from simulators import einops_backend as _einops_backend
from simulators.autograd.modes import enable_grad, is_grad_enabled, no_grad, set_grad_enabled
from simulators.backends.transports import list_backends
from simulators.bugs import find_bugs
from simulators.collectives.estimates import estimate
from simulators.context import compute, now, record, span
from simulators.hardware import GPU
from simulators.launch import run
from simulators.network.topology import Topology
from simulators.tensors.autocast import autocast
from simulators.tensors.devices import Device, device
from simulators.tensors.dtypes import (
    bfloat16,
    finfo,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
)
from simulators.tensors.dtypes import boolean as bool
from simulators.tensors.dtypes import float16 as half
from simulators.tensors.dtypes import float32 as float
from simulators.tensors.dtypes import float64 as double
from simulators.tensors.dtypes import int32 as int
from simulators.tensors.dtypes import int64 as long
from simulators.tensors.files import load, save
from simulators.tensors.ops import missing as _missing
from simulators.tensors.ops.arithmetic import (
    add,
    addcdiv,
    addcmul,
    div,
    floor_divide,
    lerp,
    logaddexp,
    mul,
    pow,
    remainder,
    sub,
)
from simulators.tensors.ops.choices import clamp, maximum, minimum, nan_to_num, where
from simulators.tensors.ops.comparisons import (
    allclose,
    eq,
    equal,
    ge,
    gt,
    isclose,
    isfinite,
    isinf,
    isnan,
    le,
    logical_and,
    logical_not,
    logical_or,
    lt,
    ne,
)
from simulators.tensors.ops.copying import clone
from simulators.tensors.ops.creation import (
    arange,
    as_tensor,
    empty,
    empty_like,
    eye,
    from_dlpack,
    from_numpy,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    tensor,
    zeros,
    zeros_like,
)
from simulators.tensors.ops.einsum import einsum
from simulators.tensors.ops.functions import (
    abs,
    ceil,
    cos,
    erf,
    exp,
    expm1,
    floor,
    log,
    log1p,
    log2,
    log10,
    neg,
    reciprocal,
    relu,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sqrt,
    square,
    tan,
    tanh,
    trunc,
)
from simulators.tensors.ops.indexing import nonzero
from simulators.tensors.ops.joining import (
    cat,
    concat,
    diag,
    flip,
    repeat_interleave,
    stack,
    tril,
    triu,
)
from simulators.tensors.ops.products import (
    bmm,
    dot,
    matmul,
    mm,
    mv,
    outer,
    set_float32_matmul_precision,
)
from simulators.tensors.ops.quantize import dequantize_int8, quantize_int8
from simulators.tensors.ops.random import (
    Generator,
    get_rng_state,
    manual_seed,
    multinomial,
    rand,
    rand_like,
    randint,
    randn,
    randn_like,
    randperm,
    set_rng_state,
)
from simulators.tensors.ops.reductions import (
    all,
    amax,
    amin,
    any,
    bincount,
    count_nonzero,
    cumsum,
    logsumexp,
    mean,
    norm,
    prod,
    std,
    sum,
    var,
)
from simulators.tensors.ops.selection import (
    argmax,
    argmin,
    argsort,
    gather,
    index_select,
    max,
    min,
    scatter,
    sort,
    topk,
)
from simulators.tensors.ops.softmax import log_softmax, softmax
from simulators.tensors.ops.views import (
    chunk,
    flatten,
    movedim,
    narrow,
    permute,
    reshape,
    split,
    squeeze,
    tensor_split,
    transpose,
    unbind,
    unsqueeze,
)
from simulators.tensors.shared import SharedTensor
from simulators.tensors.sparse.creation import (
    sparse_coo_tensor,
    sparse_csc_tensor,
    sparse_csr_tensor,
)
from simulators.tensors.sparse.tensor import COO as sparse_coo
from simulators.tensors.sparse.tensor import CSC as sparse_csc
from simulators.tensors.sparse.tensor import CSR as sparse_csr
from simulators.tensors.sparse.tensor import STRIDED as strided
from simulators.tensors.tensor import Tensor, is_tensor
from simulators.trace.run import Run, load_run
from simulators.utils.capture import capture
from simulators.utils.fusion import fuse

__all__ = [
    "run", "Run", "load_run", "list_backends", "find_bugs",
    "now", "compute", "record", "span",
    "Topology", "GPU", "estimate",
    "amp", "asynchrony", "autograd", "calibration", "collectives", "cuda", "dist", "errors",
    "faults", "futures", "linalg", "models", "nn", "optim", "parallel", "planning", "pytorch",
    "recovery", "rpc", "sparse", "utils", "warnings",
    # Tensors
    "Tensor", "is_tensor", "SharedTensor", "Device", "device",
    "save", "load",
    "float16", "bfloat16", "float32", "float64", "uint8", "int8", "int16", "int32", "int64", "bool",
    "half", "float", "double", "int", "long", "finfo",
    "no_grad", "enable_grad", "set_grad_enabled", "is_grad_enabled",
    "autocast", "fuse", "capture", "set_float32_matmul_precision",
    "tensor", "as_tensor", "from_numpy", "from_dlpack", "arange", "linspace", "eye", "clone",
    "empty", "zeros", "ones", "full", "empty_like", "zeros_like", "ones_like", "full_like",
    "Generator", "manual_seed", "get_rng_state", "set_rng_state",
    "rand", "randn", "randint", "randperm", "rand_like", "randn_like", "multinomial",
    "add", "sub", "mul", "div", "floor_divide", "remainder", "pow", "addcmul", "addcdiv", "lerp",
    "maximum", "minimum", "clamp", "where", "nan_to_num",
    "neg", "abs", "sign", "floor", "ceil", "round", "trunc", "square", "sqrt", "rsqrt",
    "reciprocal", "exp", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh",
    "sigmoid", "relu", "erf", "softmax", "log_softmax", "logaddexp",
    "eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_not",
    "isnan", "isinf", "isfinite", "isclose", "allclose", "equal",
    "sum", "mean", "prod", "var", "std", "norm", "logsumexp", "cumsum", "any", "all",
    "max", "min", "amax", "amin", "argmax", "argmin", "sort", "argsort", "topk", "bincount",
    "matmul", "mm", "mv", "bmm", "dot", "outer", "einsum",
    "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "movedim", "narrow",
    "split", "chunk", "tensor_split", "unbind", "cat", "concat", "stack",
    "flip", "tril", "triu", "diag",
    "gather", "scatter", "index_select", "nonzero", "count_nonzero", "repeat_interleave",
    "sparse_coo_tensor", "sparse_csr_tensor", "sparse_csc_tensor",
    "strided", "sparse_coo", "sparse_csr", "sparse_csc",
    "quantize_int8", "dequantize_int8",
]  # fmt: skip

_einops_backend.register()

if not TYPE_CHECKING:  # or mypy would let every misspelt name pass
    __getattr__ = _missing.refuse
