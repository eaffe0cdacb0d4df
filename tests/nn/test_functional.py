"""Every function's values and gradients, against PyTorch and against finite differences."""

import numpy as np
import oracle
import pytest
from oracle import Constant, normal

import simulators as sim
from simulators.nn import functional as F


def call(name, *inputs, **options):
    """A case. Arrays among the options are inputs too."""
    keys = [key for key, value in options.items() if isinstance(value, np.ndarray | Constant)]

    def function(T, *values):
        given = options | dict(zip(keys, values[len(inputs) :], strict=True))
        return getattr(T.nn.functional, name)(*values[: len(inputs)], **given)

    shown = [f"{key}={options[key]}" if key not in keys else key for key in options]
    label = "-".join([name, str(inputs[0].shape), *shown]).replace(" ", "")
    return pytest.param(function, [*inputs, *[options[key] for key in keys]], id=label)


def chances(*shape, seed=0):
    return 1 / (1 + np.exp(normal(*shape, seed=seed)))


def attention(q, k, v, **options):
    inputs = normal(*q), normal(*k, seed=1), normal(*v, seed=2)
    return call("scaled_dot_product_attention", *inputs, **options)


def split_heads(T, x):
    q, k, v = (part.transpose(1, 2) for part in x.split(3, -1))
    return T.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def batch_norm(shape, affine, **options):
    running = Constant(normal(shape[1])), Constant(chances(shape[1]))
    learnt = [normal(shape[1], seed=seed) for seed in (1, 2) if affine]
    return call("batch_norm", normal(*shape), *running, *learnt, **options)


X, IMAGES, SCORES = normal(3, 5), normal(2, 4, 7, 6), normal(6, 4)
CLASSES, WEIGHTS = np.array([0, 3, 1, 1, 2, 3]), Constant(chances(4))
SEEN = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 0, 1]], bool)
GRID = np.arange(30).reshape(2, 3, 5) % 4
CURVES = [
    "elu",
    "selu",
    "mish",
    "softplus",
    "softsign",
    "hardtanh",
    "hardsigmoid",
    "hardswish",
    "logsigmoid",
]
KINKS = np.array([-1e30, -1e4, -3, -1, 0, 1, 3, 20, 21, 1e4, 1e30])

CASES = [
    call("linear", X, normal(4, 5), normal(4)),
    call("linear", normal(2, 3, 5), normal(4, 5)),
    call("linear", normal(5), normal(4, 5), normal(4)),
    call("linear", normal(0, 5), normal(4, 5), normal(4)),
    call("embedding", GRID, normal(6, 3)),
    call("embedding", CLASSES.astype("int32"), normal(4, 3)),
    call("embedding", np.array(2), normal(4, 3)),
    call("embedding", CLASSES[:0], normal(4, 3)),
    call("conv2d", IMAGES, normal(3, 4, 3, 3), normal(3)),
    call("conv2d", IMAGES, normal(3, 4, 3, 2), stride=(2, 3), padding=(1, 2)),
    call("conv2d", IMAGES, normal(6, 2, 2, 3), normal(6), dilation=2, groups=2, padding=1),
    call("conv2d", IMAGES, normal(4, 1, 3, 3), groups=4, padding="valid"),
    call("conv2d", IMAGES, normal(2, 4, 4, 3), padding="same", dilation=(1, 2)),
    call("conv2d", IMAGES[0], normal(2, 4, 1, 1), normal(2)),
    call("conv2d", IMAGES[:0], normal(2, 4, 3, 3), normal(2)),
    call("max_pool2d", IMAGES, kernel_size=2),
    call("max_pool2d", IMAGES, kernel_size=3, stride=(1, 2), padding=1),
    call("max_pool2d", IMAGES[0], kernel_size=(2, 3), dilation=2, stride=1),
    call("avg_pool2d", IMAGES, kernel_size=2),
    call("avg_pool2d", IMAGES[0], kernel_size=(3, 2), stride=1, padding=1),
    *[call("adaptive_avg_pool2d", IMAGES, output_size=n) for n in (1, (3, 4), (None, 9))],
    call("layer_norm", X, (5,), normal(5), normal(5, seed=1)),
    call("layer_norm", IMAGES, (7, 6), normal(7, 6), eps=0.1),
    call("layer_norm", normal(5), (5,)),
    call("layer_norm", X[:0], (5,), normal(5), normal(5)),
    call("rms_norm", X, (5,), normal(5), eps=1e-3),
    call("rms_norm", IMAGES, (7, 6)),
    batch_norm((6, 3), True, training=True),
    batch_norm((2, 3, 4), False, training=True, momentum=0.7, eps=0.1),
    batch_norm((2, 3, 4, 2), True, training=True),
    batch_norm((1, 3), True),
    call("batch_norm", X, None, None, training=True),
    attention((2, 3, 5, 4), (2, 3, 5, 4), (2, 3, 5, 4), is_causal=True),
    attention((3, 4), (5, 4), (5, 2), is_causal=True),
    attention((2, 5, 4), (2, 3, 4), (2, 3, 6), is_causal=True, scale=0.9),
    attention((2, 3, 3, 4), (2, 1, 5, 4), (2, 1, 5, 2)),
    attention((1, 3, 4), (1, 5, 4), (2, 5, 2)),
    attention((2, 3, 4), (2, 5, 4), (2, 5, 2), attn_mask=SEEN),
    attention((2, 3, 4), (2, 5, 4), (2, 5, 2), attn_mask=normal(3, 5)),
    attention((2, 3, 4), (2, 5, 4), (2, 5, 2), attn_mask=Constant(normal(2, 1, 5))),
    pytest.param(split_heads, [normal(2, 5, 4, 9)], id="attention-on-split-heads"),
    *[call(name, X) for name in ("relu", "leaky_relu", "gelu", "silu", "sigmoid", "tanh")],
    call("leaky_relu", normal(), negative_slope=0.3),
    call("gelu", 3 * X, approximate="tanh"),
    call("gelu", normal(3, 12_000), approximate="tanh"),
    call("silu", X[:0]),
    *[call(name, 3 * X) for name in CURVES if name != "hardsigmoid"],  # it is among the EDGES
    call("elu", X, alpha=0.3),
    call("softplus", 3 * X, beta=2, threshold=1.5),
    call("hardtanh", X, min_val=-0.2, max_val=0.7),
    call("normalize", X),
    call("normalize", IMAGES, p=1, dim=(0, -1)),
    call("normalize", X, dim=0, eps=1.5),
    call("softmax", X, dim=0),
    call("log_softmax", X, dim=-1),
    call("dropout", X, training=False),
    call("dropout", X, p=1.0),
    *[
        case
        for how in ("mean", "sum", "none")
        for case in [
            call("mse_loss", X, normal(3, 5, seed=1), reduction=how),
            call("l1_loss", X, normal(3, 5, seed=1), reduction=how),
            call(
                "binary_cross_entropy", chances(3, 4), chances(3, 4, seed=1), WEIGHTS, reduction=how
            ),
            call("nll_loss", SCORES, CLASSES, WEIGHTS, ignore_index=3, reduction=how),
            call("cross_entropy", SCORES, CLASSES, reduction=how),
            call(
                "cross_entropy", SCORES, chances(6, 4), WEIGHTS, reduction=how, label_smoothing=0.2
            ),
            call(
                "cross_entropy",
                normal(2, 4, 3, 5),
                GRID,
                WEIGHTS,
                ignore_index=1,
                reduction=how,
                label_smoothing=0.2,
            ),
        ]
    ],
    call("cross_entropy", SCORES, np.array([0, -100, 1, 1, -100, 3])),
    call("cross_entropy", SCORES, CLASSES.astype("uint8"), label_smoothing=0.1),
    call("cross_entropy", normal(4), np.array(2)),
    call("cross_entropy", normal(4), chances(4), WEIGHTS),
    call("nll_loss", normal(2, 4, 3, 5), GRID),
    call("binary_cross_entropy_with_logits", 200 * X, chances(3, 5)),
    call(
        "binary_cross_entropy_with_logits",
        SCORES,
        chances(6, 4),
        WEIGHTS,
        pos_weight=WEIGHTS,
        reduction="none",
    ),
    call("one_hot", GRID, num_classes=5),
    call("pad", IMAGES, pad=(1, 2, 0, 3, 1, 0), value=1.5),
    call("pad", X, pad=(-1, 2, 1, -2)),
    *[call("pad", IMAGES, pad=(5, 1, 0, 3), mode=m) for m in ("reflect", "replicate", "circular")],
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("reference", oracle.REFERENCES)
@pytest.mark.parametrize(("function", "inputs"), CASES)
def test_values_and_gradients(function, inputs, device, reference):
    oracle.hold(function, inputs, device, reference)


NARROW = [
    call("linear", X, normal(4, 5), normal(4)),
    call("embedding", GRID, normal(6, 3)),
    call("conv2d", IMAGES, normal(3, 4, 3, 3) / 4, normal(3)),
    call("max_pool2d", IMAGES, kernel_size=2),
    call("layer_norm", X, (5,), normal(5), normal(5, seed=1)),
    batch_norm((6, 3), True, training=True),
    pytest.param(split_heads, [normal(2, 5, 4, 9)], id="attention"),
    call("gelu", X),
    *[call(name, X**5) for name in CURVES],
    call("normalize", X),
    call("gelu", 30 * X, approximate="tanh"),
    call("cross_entropy", SCORES, CLASSES),
    call("binary_cross_entropy_with_logits", X, chances(3, 5)),
]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("function", "inputs"), NARROW)
def test_narrower_floats(function, inputs, device, dtype):
    def narrowed(x):
        if isinstance(x, Constant):
            return Constant(narrowed(x.array))
        return x.astype(dtype) if isinstance(x, np.ndarray) and x.dtype == float else x

    oracle.hold(function, list(map(narrowed, inputs)), device, "torch")


EDGES = [
    call("embedding", CLASSES, normal(4, 3), padding_idx=-1),
    call("embedding", CLASSES, normal(4, 3), padding_idx=0),
    call("cross_entropy", np.array([[1e4, -1e4, -np.inf], [0, 1, -np.inf]]), np.array([1, 0])),
    call("cross_entropy", SCORES, np.full(6, -100)),
    call("cross_entropy", SCORES[:0], CLASSES[:0], reduction="sum"),
    call("binary_cross_entropy", np.array([0.0, 1, 0, 1]), Constant(np.array([0.0, 0, 1, 1]))),
    call("max_pool2d", np.zeros((1, 4, 4)), kernel_size=2),
    call("layer_norm", 1e4 + X, (5,)),
    call("one_hot", GRID),
    *[call(name, KINKS) for name in CURVES],
    call("normalize", np.zeros((2, 3))),
]


@pytest.mark.parametrize(("function", "inputs"), EDGES)
def test_edges(function, inputs, device):
    oracle.hold(function, inputs, device, "torch", tolerance=1e-7)


@pytest.mark.parametrize(
    "name", ["relu", "leaky_relu", "silu", "elu", "selu", "mish", "hardtanh", "hardswish"]
)
def test_in_place(name, device):
    def function(T, x):
        y = 2 * x
        assert getattr(T.nn.functional, name)(y, inplace=True) is y
        return y

    oracle.hold(function, [X], device, "torch")


def test_dropout_zeroes_its_share_and_keeps_the_mean(device):
    sim.manual_seed(0)
    x = sim.ones(200, 100, device=device, requires_grad=True)
    y = F.dropout(x, 0.2)
    y.sum().backward()
    assert set(np.unique(y.numpy())) == {0, 1.25}
    assert y.mean().item() == pytest.approx(1, abs=0.02)
    assert sim.equal(x.grad, y.detach())
    assert not sim.equal(F.dropout(x, 0.2), y)


def test_attention_drops_weights_after_the_softmax(device):
    sim.manual_seed(0)
    q, k, identity = sim.randn(50, 4, device=device), sim.randn(40, 4, device=device), sim.eye(40)
    weights = F.scaled_dot_product_attention(q, k, identity.to(device), dropout_p=0.25).numpy()
    kept, whole = weights > 0, F.softmax(q @ k.T / 2, -1).numpy()
    np.testing.assert_allclose(weights[kept], whole[kept] / 0.75, 1e-5)
    assert kept.mean() == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize(
    "dropping",
    [
        lambda x, *_: F.dropout(x, 0.4),
        lambda x, *_: F.dropout(2 * x, 0.4, inplace=True),
        lambda *qkv: F.scaled_dot_product_attention(*qkv, dropout_p=0.4, is_causal=True),
    ],
)
def test_backward_drops_what_forward_dropped(dropping, device):
    def function(T, *inputs):
        T.manual_seed(0)
        return dropping(*inputs)

    oracle.hold(function, [normal(2, 5, 3, seed=i) for i in range(3)], device, "differences")
