"""Each layer beside PyTorch's of the same name, built from the same words."""

import numpy as np
import oracle
import pytest
from oracle import normal

import simulators as sim
from simulators import nn
from simulators.nn import functional as F

X, IMAGES, CLASSES = normal(6, 4), normal(3, 4, 6, 5), np.array([0, 3, 1, 1, 2, 3])
CHANCES = 1 / (1 + np.exp(normal(2, 6, 4)))

LAYERS = {
    "nn.Linear(4, 3)": [X],
    "nn.Linear(4, 3, bias=False)": [X],
    "nn.Embedding(5, 3, padding_idx=1)": [CLASSES],
    "nn.Conv2d(4, 6, (3, 2), 2, 1, 2, 2)": [IMAGES],
    "nn.Conv2d(4, 2, 3, padding='same', bias=False)": [IMAGES],
    "nn.MaxPool2d(3, 2, 1, (1, 2))": [IMAGES],
    "nn.AvgPool2d(2, padding=1)": [IMAGES],
    "nn.AdaptiveAvgPool2d((2, 3))": [IMAGES],
    "nn.LayerNorm(4, 0.1)": [X],
    "nn.LayerNorm((6, 5), bias=False)": [IMAGES],
    "nn.LayerNorm(4, elementwise_affine=False)": [X],
    "nn.RMSNorm(4, 0.1)": [X],
    "nn.BatchNorm1d(4)": [X],
    "nn.BatchNorm1d(6, momentum=None, affine=False)": [IMAGES[0]],
    "nn.BatchNorm2d(4, 0.1, 0.3)": [IMAGES],
    "nn.BatchNorm2d(4, track_running_stats=False)": [IMAGES],
    "nn.Sequential(nn.Flatten(), nn.Identity(3), nn.Linear(120, 2), nn.ReLU(True))": [IMAGES],
    "nn.Sequential(nn.GELU('tanh'), nn.LeakyReLU(0.2), nn.SiLU(), nn.Softmax(0))": [X],
    "nn.Sequential(nn.GELU(), nn.Tanh(), nn.Sigmoid(), nn.LogSoftmax(1), nn.Dropout(0))": [X],
    "nn.Sequential(nn.ELU(0.5), nn.SELU(), nn.Mish(True), nn.Hardtanh(-0.3, 0.8))": [X],
    "nn.Sequential(nn.Hardswish(), nn.Softplus(2, 1), nn.Softsign(), nn.LogSigmoid())": [X],
    "nn.Hardsigmoid()": [(3 * X).astype("float32")],
    "nn.MSELoss()": [X, CHANCES[0]],
    "nn.L1Loss(reduction='sum')": [X, CHANCES[0]],
    "nn.CrossEntropyLoss(T.arange(4.0), ignore_index=1, label_smoothing=0.1)": [X, CLASSES],
    "nn.NLLLoss(reduction='none', ignore_index=0)": [X, CLASSES],
    "nn.BCELoss(T.arange(4.0))": list(CHANCES),
    "nn.BCEWithLogitsLoss(pos_weight=T.arange(4.0))": [X, CHANCES[0]],
}


def built(words, T):
    return eval(words, {"T": T, "nn": T.nn})


@pytest.mark.parametrize("words", LAYERS)
def test_it_does_as_pytorchs_in_training_and_after(words, device):
    torch = pytest.importorskip("torch")
    theirs, ours = built(words, torch).double(), built(words, sim).to(device, sim.float64)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.normal_()
    ours.load_state_dict({key: x.numpy() for key, x in theirs.state_dict().items()})

    for step, training in enumerate([True, True, False]):
        first, *others = LAYERS[words]
        inputs = [first / (step + 1) if first.dtype == float else first, *others]
        layers = {sim: ours.train(training), torch: theirs.train(training)}
        oracle.hold(lambda T, *x, layers=layers: layers[T](*x), inputs, device, "torch")
    for key, expected in theirs.state_dict(keep_vars=True).items():
        found = ours.state_dict(keep_vars=True)[key]
        oracle.assert_same(found, expected, what=key)
        if expected.requires_grad:
            oracle.assert_same(found.grad, expected.grad, what=key)


def assert_alike(ours, theirs):
    """Two samples of one distribution have about the same quantiles."""
    levels = [0.001, 0.05, 0.3, 0.5, 0.7, 0.95, 0.999]
    found, expected = (np.quantile(oracle.values(x), levels) for x in (ours, theirs))
    np.testing.assert_allclose(found, expected, atol=0.06 * np.abs(expected).max())


@pytest.mark.parametrize(
    "words",
    [
        "nn.Linear(30, 9000)",
        "nn.Conv2d(4, 9000, (2, 3), groups=2)",
        "nn.Embedding(300, 300)",
        "nn.Embedding(1, 4, padding_idx=0)",
        "nn.LayerNorm(3)",
        "nn.RMSNorm(3)",
        "nn.BatchNorm2d(3)",
    ],
)
def test_first_values_have_pytorchs_distribution(words):
    torch = pytest.importorskip("torch")
    sim.manual_seed(0), torch.manual_seed(0)
    ours, theirs, spoilt = built(words, sim), built(words, torch), built(words, sim)
    for x in spoilt.state_dict().values():
        x.fill_(7)
    spoilt.reset_parameters()
    for key, expected in theirs.state_dict().items():
        assert_alike(ours.state_dict()[key], expected)
        assert_alike(spoilt.state_dict()[key], expected)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("constant_", [2.5]),
        ("zeros_", []),
        ("ones_", []),
        ("uniform_", [-1, 3]),
        ("normal_", [1, 0.5]),
        ("trunc_normal_", [0.5, 2, -1, 3]),
        ("orthogonal_", [2]),
        ("xavier_uniform_", [3]),
        ("xavier_normal_", []),
        ("kaiming_uniform_", [5**0.5]),
        ("kaiming_normal_", [0, "fan_out", "tanh"]),
    ],
)
def test_initialisers_have_pytorchs_distribution(name, arguments, device):
    torch = pytest.importorskip("torch")
    sim.manual_seed(0), torch.manual_seed(0)
    ours, theirs = nn.Parameter(sim.empty(60, 150, 3, 3, device=device)), torch.empty(60, 150, 3, 3)
    assert getattr(nn.init, name)(ours, *arguments) is ours
    assert_alike(ours, getattr(torch.nn.init, name)(theirs, *arguments))
    assert ours.is_leaf
    assert getattr(nn.init, name)(sim.empty(4, 3, device="meta"), *arguments).is_meta


@pytest.mark.parametrize("shape", [(3, 7), (7, 3)])
@pytest.mark.parametrize("fill", [nn.init.orthogonal_, nn.init.eye_])
def test_orthonormal_initialisers(fill, shape, device):
    matrix = fill(sim.empty(shape, device=device)).numpy()
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 1, 1e-5)


def test_dropout_acts_only_in_training():
    layer, x = nn.Dropout(0.5), sim.ones(100)
    assert set(layer(x).tolist()) == {0, 2}
    assert layer.eval()(x) is x


def test_attention_never_sees_the_future(device):
    layer, x = nn.CausalSelfAttention(8, 2, device=device), sim.randn(2, 5, 8, device=device)
    layer(x.requires_grad_())[0, 2].sum().backward()
    assert x.grad.abs().sum(-1).bool().tolist() == [[True] * 3 + [False] * 2, [False] * 5]


def test_attention_splits_into_layers_of_fewer_heads():
    whole, x = nn.CausalSelfAttention(8, 4, bias=False), sim.randn(2, 5, 8)
    parts = []
    for rows, columns in zip(whole.qkv.weight.chunk(2), whole.out.weight.chunk(2, 1), strict=True):
        part = nn.CausalSelfAttention(8, 4, bias=False)
        part.qkv.weight, part.out.weight = nn.Parameter(rows), nn.Parameter(columns)
        parts.append(part(x))
    assert sim.allclose(sum(parts), whole(x), atol=1e-6)


def test_batch_norm_sends_gradients_through_statistics_that_a_subclass_changes():
    class Shifted(nn.BatchNorm1d):
        def _measure(self, input):
            mean, variance, count = super()._measure(input)
            return 2 * mean, variance + mean**2, sim.tensor(count)

    oracle.hold(lambda T, x: Shifted(4).double()(x), [X], "cpu", "differences")


@pytest.mark.parametrize("norm_type", [1, 2, float("inf")])
@pytest.mark.parametrize("limit", [0.5, 1000])
def test_clipping(limit, norm_type, device):
    def clipped(T, a, b, unused):
        (a**2).sum().backward(), (3 * b).sum().backward()
        total = T.nn.utils.clip_grad_norm_(iter([a, b, unused]), limit, norm_type)
        by_norm = a.grad.clone()
        T.nn.utils.clip_grad_value_(a, limit / 10)
        return total, by_norm, a.grad, b.grad

    for place, reference in [(device, "torch"), ("cpu", "differences")]:
        oracle.hold(clipped, [X, normal(3), X], place, reference, smooth=False)


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_parameters_to_a_vector_and_back(place):
    source, target = nn.Linear(3, 2, device=place), nn.Linear(3, 2, device=place)
    vector = nn.utils.parameters_to_vector(source.parameters())
    nn.utils.vector_to_parameters(vector, target.parameters())
    assert (vector.shape, target.weight.shape, target.weight.is_leaf) == ((8,), (2, 3), True)
    if place == "cpu":
        x = sim.randn(4, 3)
        assert sim.equal(target(x), F.linear(x, vector[:6].view(2, 3), vector[6:]))
        assert sim.equal(target(x), source(x))
