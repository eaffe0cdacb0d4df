"""Each mistake gets its variant, with its fields and words, with values and without."""

import pickle
import traceback

import numpy as np
import pytest

import simulators as sim
from simulators import errors

ANYWHERE = [
    ("x @ x", "ShapeMismatch", "3 columns meet 2 rows", {"expected": (3, 3), "got": (2, 3)}),
    ("x @ x.sum()", "ShapeMismatch", "use *", {}),
    ("sim.dot(x, x)", "ShapeMismatch", "Use matmul", {}),
    ("sim.cat([x, x.T])", "ShapeMismatch", "equal sizes", {"expected": (2, 3), "got": (3, 2)}),
    ("sim.stack([x, x[0]])", "ShapeMismatch", "one shape", {"got": (3,)}),
    ("x[x[0] > 0]", "ShapeMismatch", "mask of shape (3,)", {"expected": (2,)}),
    ("x.gather(0, i)", "ShapeMismatch", "does not fit", {}),
    ("x.scatter(1, i[None], x[:, :1])", "ShapeMismatch", "smaller", {}),
    ("x.scatter(1, i[None], x[None])", "ShapeMismatch", "src has shape", {}),
    ("x.index_add_(0, i, x.T)", "ShapeMismatch", "source", {"expected": (2, 3)}),
    ("x.grad = x.T", "ShapeMismatch", "gradient", {}),
    ("x.sum(2)", "DimOutOfBounds", "from -2 to 1", {"dim": 2, "ndim": 2}),
    ("x.transpose(0, -3)", "DimOutOfBounds", "no dim -3", {"dim": -3}),
    ("x.softmax(4)", "DimOutOfBounds", "no dim 4", {}),
    ("x.size(2)", "DimOutOfBounds", "no dim 2", {}),
    ("x[0, 0, 0]", "DimOutOfBounds", "3 indices", {"ndim": 2}),
    ("x[2]", "IndexOutOfBounds", "size 2", {"index": 2, "size": 2}),
    ("x[:, [0, -4]]", "IndexOutOfBounds", "Index -4", {"index": -4, "size": 3}),
    ("x[np.array([5])] = 0", "IndexOutOfBounds", "Index 5", {}),
    ("x.narrow(1, 2, 2)", "IndexOutOfBounds", "do not fit", {}),
    ("x.topk(4)", "IndexOutOfBounds", "top 4", {}),
    ("x + x.T", "BroadcastError", "3 meets 2", {"a": (2, 3), "b": (3, 2)}),
    ("x[0].add_(x)", "BroadcastError", "cannot grow", {}),
    ("x[0] = x", "BroadcastError", "cannot grow", {}),
    ("x[i] = x.T", "BroadcastError", "do not broadcast", {}),
    ("x[i, [0, 1, 2]]", "BroadcastError", "do not broadcast", {}),
    ("x.expand(4, 3)", "BroadcastError", "4 meets 2", {}),
    ("sim.where(i > 0, x, x)", "BroadcastError", "do not broadcast", {}),
    ("sim.ones(2, 1, 1) @ sim.ones(3, 1, 1)", "BroadcastError", "2 meets 3", {}),
    ("x.view(4)", "InvalidShape", "6 elements", {}),
    ("x.reshape(-1, -1)", "InvalidShape", "one size may be -1", {}),
    ("x[:0].view(0, -1)", "InvalidShape", "0 elements", {}),
    ("sim.zeros(2, -1)", "InvalidShape", "negative", {}),
    ("sim.zeros([1] * 33)", "InvalidShape", "at most 32 axes", {}),
    ("sim.zeros([1] * 32)[None]", "InvalidShape", "at most 32 axes", {}),
    ("x.split([1, 2])", "InvalidShape", "do not make up", {}),
    ("sim.zeros(2**63)", "InvalidShape", "int64", {}),
    ("x.chunk(0)", "InvalidShape", "1 part or more", {}),
    ("sim.arange(0, 5, 0)", "InvalidShape", "steps of 0", {}),
    ("x @ x.T.double()", "DTypeMismatch", "one dtype", {"expected": "float32", "got": "float64"}),
    ("i += 0.5", "DTypeMismatch", "in place", {"actual": "float32"}),
    ("x[x[0]]", "DTypeMismatch", ".long()", {}),
    ("x[[0.5]]", "DTypeMismatch", ".long()", {}),
    ("x.masked_fill(x, 0)", "DTypeMismatch", "must be bool", {}),
    ("sim.tensor(['a'])", "UnsupportedDType", "cannot have dtype", {"dtype": "<U1"}),
    ("sim.tensor([None])", "UnsupportedDType", "object", {"dtype": "object"}),
    ("x.to(complex)", "UnsupportedDType", "complex128", {}),
    ("sim.zeros(1, dtype='flaot')", "UnsupportedDType", "flaot", {}),
    ("i.mean()", "UnsupportedDType", "x.float().mean()", {"dtype": "int64"}),
    ("sim.finfo(i.dtype)", "UnsupportedDType", "iinfo", {}),
    ("x + other", "DeviceMismatch", "x.to(y.device)", {}),
    ("sim.cat([x, other])", "DeviceMismatch", "'other'", {}),
    ("x.T @ other", "DeviceMismatch", "'other'", {}),
    ("x.to('gpu')", "BackendUnavailable", "cuda", {"backend": "gpu"}),
    ("x & x", "InvalidOperation", "brackets", {}),
    ("(x > 0) - (x > 0)", "InvalidOperation", "~a", {}),
    ("x.T.view(6)", "InvalidOperation", "reshape()", {}),
    ("x[0].expand(2, 3).add_(1)", "InvalidOperation", "clone()", {}),
    ("x.permute(0, 0)", "InvalidOperation", "once", {}),
    ("x.sum((0, -2))", "InvalidOperation", "more than once", {}),
    ("x[:0].max()", "InvalidOperation", "no elements", {}),
    ("sim.cat([])", "InvalidOperation", "at least one", {}),
    ("i.requires_grad_()", "InvalidOperation", "Only floats", {}),
    ("sim.tensor([[1], [2, 3]])", "DataError", "ragged", {}),
    ("x[[[0], [0, 1]]]", "DataError", "ragged", {}),
    ("x.item()", "DataError", "not a single number", {}),
    ("bool(x > 0)", "DataError", "any() or all()", {}),
    ("x.sum().backward()", "NoGradient", "requires_grad=True", {}),
    ("np.sum(x)", "NotSupported", "x.sum()", {}),
    ("np.linalg.inv(x)", "NotSupported", "numpy()", {}),
    ("np.arctan(x)", "NotSupported", "numpy()", {}),
    ("x[::-1]", "NotSupported", "flip()", {}),
    ("x.view(sim.int32)", "NotSupported", "x.to(dtype)", {}),
    ("sim.add(x, x, out=x)", "NotSupported", "out.copy_", {}),
    ("x.add_(x, beta=2)", "NotSupported", "no option beta=", {}),
    ("x.sum(dims=0)", "NotSupported", "Did you mean 'dim'?", {}),
    ("sim.zeros(2, layout=None)", "NotSupported", "no option layout=", {}),
    ("sim.zeros_like(x, memory_format=None)", "NotSupported", "memory_format", {}),
    ("x.norm('nuc')", "NotSupported", "'nuc'", {}),
    ("x.roll(1)", "NotSupported", "sim.cat", {}),
    ("sim.linalg.inv", "NotSupported", "only norm", {}),
    ("sim.linalg.norm(x, 2)", "NotSupported", "singular values", {}),
    ("sim.linalg.norm(x, 3)", "InvalidOperation", "but not 3", {}),
    ("sim.linalg.norm(x[0], 'fro')", "InvalidOperation", "is a number", {}),
    ("sim.linalg.norm(x[None], 1)", "InvalidOperation", "one axis or two", {}),
    ("sim.linalg.norm(x, 1, (0, 0))", "InvalidOperation", "more than once", {}),
    ("x[None].diag()", "InvalidShape", "vector or a matrix", {}),
    ("sim.mv(x, x)", "ShapeMismatch", "Use matmul", {}),
    ("i[None].bincount()", "InvalidShape", "flatten()", {}),
    ("x[0].bincount(minlength=3)", "DTypeMismatch", "integers", {}),
    ("i.bincount(x[0], 2)", "ShapeMismatch", "(3,)", {}),
    ("x.tensor_split([1])", "NotSupported", "split()", {}),
    ("x.round(decimals=1)", "NotSupported", "no options", {}),
    ("sim.einsum('ii', x)", "NotSupported", "diagonal", {}),
    ("sim.einsum('ij,jk', x, x)", "ShapeMismatch", "'j' has size 3 and also size 2", {}),
    ("sim.einsum('ijk...', x)", "ShapeMismatch", "does not fit", {}),
    ("sim.einsum('ij,jk', x)", "InvalidOperation", "each of its 1 operands", {}),
    ("sim.einsum('ij->ik', x)", "InvalidOperation", "be in an input", {}),
]
WITH_VALUES = [
    ("x[i + 1]", "IndexOutOfBounds", "Index 2", {"index": 2, "size": 2}),
    ("x[:, i - 4] = 1", "IndexOutOfBounds", "Index -4", {"index": -4, "size": 3}),
    ("x.gather(1, i[None] - 1)", "IndexOutOfBounds", "Index -1", {}),
    ("x.index_select(1, i + 2)", "IndexOutOfBounds", "Index 3", {}),
    ("(i - 1).bincount()", "IndexOutOfBounds", "Index -1", {}),
    ("i ** -1", "InvalidOperation", "negative powers", {}),
    ("i + 2**70", "InvalidOperation", "does not fit", {}),
    ("i.fill_(float('nan'))", "InvalidOperation", "does not fit", {}),
    ("sim.zeros(2**62, 4)", "AllocationError", "meta", {}),
]
WITHOUT_VALUES = [
    "x.numpy()",
    "x.sum().item()",
    "x.to('cpu')",
    "x[x > 0]",
    "x.tolist()",
    "i.bincount()",
]
NOT_TENSORS = [
    ("sim.exp(2.0)", "exp needs a Tensor, not float"),
    ("sim.reshape(np.zeros(2), 2)", "reshape needs a Tensor, not ndarray"),
    ("sim.zeros_like([1])", "zeros_like needs a Tensor"),
    ("x.scatter_add_(0, i[None], 'a')", "real number"),
    ("sim.add(1, 2)", "must be a tensor"),
    ("sim.cat(x, x)", "list of tensors"),
    ("sim.Tensor([1, 2])", "sim.tensor"),
    ("sim.zeros(2.0)", "whole number"),
    ("x.view(6.0)", "whole number"),
    ("x.sum(0.0)", "whole number"),
    ("x.topk(1.0)", "whole number"),
    ("x.tril(0.5)", "whole number"),
    ("x[0.5]", "whole number"),
    ("x[:1.5]", "whole number"),
    ("x.add('a')", "real number"),
    ("x.data = np.zeros(2)", "needs a Tensor"),
    ("len(x.sum())", "no axes"),
]


def run(code, device):
    other = sim.ones(2, 3, device=sim.Device("other", device))
    with sim.device(device):
        exec(code, {"sim": sim, "np": np, "x": sim.ones(2, 3), "i": sim.arange(2), "other": other})


def check(code, variant, words, fields, device):
    with pytest.raises(getattr(errors, variant)) as caught:
        run(code, device)
    error = pickle.loads(pickle.dumps(caught.value))
    assert words in str(error)
    assert {name: getattr(error, name) for name in fields} == fields


@pytest.mark.parametrize("mistake", ANYWHERE + WITH_VALUES, ids=lambda mistake: mistake[0])
def test_a_mistake_gets_its_variant(mistake, device):
    check(*mistake, device)
    if mistake in ANYWHERE:
        check(*mistake, "meta")


@pytest.mark.parametrize("code", WITHOUT_VALUES)
def test_meta_has_no_values(code):
    check(code, "DataError", "no values", {}, "meta")


@pytest.mark.parametrize(("code", "words"), NOT_TENSORS)
def test_a_wrong_type_is_named(code, words):
    with pytest.raises(TypeError, match=words):
        run(code, "cpu")


def test_what_is_not_offered_is_no_attribute():
    x = sim.ones(1)
    for owner, name in [(x, "roll"), (sim.Tensor, "roll"), (sim.linalg, "inv"), (sim, "nonsense")]:
        assert not hasattr(owner, name)
    assert "roll" not in dir(x)
    with pytest.raises(AttributeError, match=r"x\.repeat\(\)"):
        sim.repeat  # noqa: B018


def test_a_traceback_names_the_public_class_of_what_is_not_offered():
    with pytest.raises(AttributeError) as caught:
        sim.ones(1).roll(1)
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert isinstance(error, AttributeError)
        assert ".NotSupported: PyTorch's roll" in traceback.format_exception_only(error)[0]


def test_a_refused_write_changes_nothing(device):
    x = sim.ones(3, device=device)
    with pytest.raises(errors.IndexOutOfBounds):
        x[sim.tensor([0, 3], device=device)] = 0
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda device: sim.zeros(2**62, 4, device=device),
        lambda device: sim.empty(2**31, 2**31, 4, device=device),
        lambda device: sim.ones(2**62, 4, 0, device=device),
        lambda device: sim.ones(1, device=device).expand(2**62, 4) + 1,
    ],
)
def test_a_size_that_overflows_is_refused_before_any_kernel(make, device):
    with pytest.raises(errors.AllocationError, match="No computer's real memory"):
        make(device)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_sorting_nothing_is_no_error(shape, device):
    values, indices = sim.empty(shape, dtype=sim.bfloat16, device=device).sort()
    assert (values.shape, values.dtype) == (shape, sim.bfloat16)
    assert (indices.shape, indices.dtype) == (shape, sim.int64)


@pytest.mark.parametrize("equation", ["i,j->ij", "i,i->i", "i,i->"])
@pytest.mark.parametrize("dtypes", [("int64", "float32"), ("half", "float32"), ("bool", "bool")])
def test_einsum_mixes_dtypes_where_pytorchs_does(equation, dtypes):
    def outcome(library):
        operands = [library.arange(3).to(getattr(library, dtype)) for dtype in dtypes]
        try:
            result = library.einsum(equation, *operands)
        except (RuntimeError, errors.SimulatorError):
            return "refused"
        return str(result.dtype).removeprefix("torch."), result.tolist()

    assert outcome(sim) == outcome(pytest.importorskip("torch"))
