"""Sparse tensors against PyTorch's, against SciPy's, and against the same op on dense tensors."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import oracle
import pytest
import scipy.sparse
from oracle import normal

import simulators as sim
from simulators import errors

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")  # PyTorch's


def inputs(T):
    """`coo` and `rows` are out of order and repeat an index. All have an empty row."""
    coo = T.sparse_coo_tensor([[2, 0, 2, 0, 2], [1, 3, 1, 0, 2]], T.tensor(normal(5)), (3, 4))
    return {
        "T": T,
        "coo": coo,
        "csr": T.sparse_csr_tensor([0, 2, 2, 3], [1, 3, 0], T.tensor(normal(3)), (3, 4)),
        "csc": T.sparse_csc_tensor([0, 1, 1, 3, 4], [2, 0, 2, 0], T.tensor(normal(4)), (3, 4)),
        "rows": T.sparse_coo_tensor([[2, 0, 2]], T.tensor(normal(3, 4)), (3, 4)),
        "cube": T.sparse_coo_tensor(
            [[1, 0, 1], [0, 2, 0]], T.tensor(normal(3, 4, 2)), (2, 3, 4, 2)
        ),
        "none": T.sparse_coo_tensor(size=(3, 4), dtype=T.float64),
        "dense": T.tensor(normal(3, 4) * (normal(3, 4, seed=1) > 0) * [[1], [0], [1]]),
    }


def look(x):
    """All that a user can see of a tensor."""
    layout = str(x.layout).partition(".")[2]
    if layout == "sparse_coo":
        x = x.coalesce()
    stored = {
        "strided": lambda: [x],
        "sparse_coo": lambda: [x.indices(), x.values()],
        "sparse_csr": lambda: [x.crow_indices(), x.col_indices(), x.values()],
        "sparse_csc": lambda: [x.ccol_indices(), x.row_indices(), x.values()],
    }[layout]()
    facts = layout, tuple(x.shape), x.is_sparse, x.sparse_dim(), x.dense_dim()
    return facts, [*stored, x.to_dense()]


CASES = """
coo, csr, csc, rows, cube, none
T.sparse_coo_tensor([[0, 4]], [[1, 2], [3, 4]]), T.sparse_csr_tensor([0, 1, 1], [4], [1.5])
T.sparse_csc_tensor([0, 1, 1], [4], [2]), T.sparse_coo_tensor([[1, 1]], [True, True], (2,))
T.sparse_coo_tensor([[0, 1, 1], [5, 0, 2]], [1, 2, 3], (2, 6), is_coalesced=True, dtype=T.half)
coo._indices(), coo._values(), rows._values(), T.tensor([coo._nnz(), csc._nnz(), none._nnz()])
T.tensor([x.is_coalesced() for x in (coo, coo.coalesce(), csr.to_sparse(), dense.to_sparse())])
dense.to_sparse(), dense.to_sparse(1), dense.T.to_sparse(), dense[0].to_sparse(), dense.to_dense()
*[x.to_sparse_csr() for x in (coo, csr, csc, none, dense, dense[:0])]
*[x.to_sparse_csc() for x in (coo, csr, csc, none, dense, dense.long())]
csr.to_sparse(), csc.to_sparse(), coo.to_sparse(), rows.to_sparse(1)
csr.to_sparse_coo(), coo.to_sparse_coo(), dense.to_sparse_coo()
coo.t(), coo.T, csr.t(), csc.mT, csr.transpose(1, 1), none.t(), cube.transpose(0, 1)
cube.permute(1, 0, 3, 2)
coo.sum(), csr.sum(), rows.sum(), none.sum(), coo.sum(0), coo.sum(1, True), csr.sum(0, True)
*[T.sparse.sum(x, dim) for x in (coo, rows) for dim in (0, -1, (0, 1))], T.sparse.sum(coo)
*[T.sparse.sum(cube, dim) for dim in (1, 2, (0, 1), (0, 3), (2, 3), (0, 1, 2))]
coo.int().sum(), coo.int().sum(0), T.sparse.sum(coo, dtype=T.float32)
coo * 2, 0.5 * rows, csr * 3, coo / 4, -coo, -csc, coo * T.tensor(2.0), T.mul(cube, -1)
coo.clone().mul_(2), rows.clone().div_(2), csr.clone().mul_(2), coo.clone().neg_(), coo, csr
coo + coo, coo - dense.to_sparse(), coo.add(none), rows.add(rows, alpha=3)
csr + coo.to_sparse_csr()
dense + coo, dense - rows, dense + csr, dense.add(coo, alpha=2), dense.float() + coo
dense.clone().add_(coo, alpha=-2), dense.clone().sub_(rows), coo.clone().add_(csr.to_sparse())
none.float().copy_(coo), rows.clone().copy_(rows * 2), coo.half()
coo.clone().zero_(), csr.clone().zero_(), T.zeros_like(rows), coo.float(), csr.to(T.float32)
coo @ dense.T, csr @ dense.T, csc.mm(dense.T), T.sparse.mm(coo, dense.T), none @ dense.T
dense.T @ coo, dense.T @ csr, T.matmul(dense.T, csc), coo.mv(dense[0]), csr @ dense[0]
(coo * 9).long() @ dense.T.long(), T.nn.functional.linear(csr, dense, dense[:, 0])
""".strip().splitlines()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[:50])
def test_it_does_as_pytorch(case, device):
    torch = pytest.importorskip("torch")
    with sim.device(device):
        ours = eval(f"[{case}]", inputs(sim))
    for i, (x, y) in enumerate(zip(ours, eval(f"[{case}]", inputs(torch)), strict=True)):
        (facts, stored), (their_facts, their_stored) = look(x), look(y)
        assert facts == their_facts, i
        for part, their_part in zip(stored, their_stored, strict=True):
            oracle.assert_same(part, their_part, what=f"result {i}")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[:50])
def test_shapes_alone_never_count_fewer_entries(case):
    with sim.device("meta"):
        bounds = eval(f"[{case}]", inputs(sim))
    for bound, x in zip(bounds, eval(f"[{case}]", inputs(sim)), strict=True):
        assert (bound.shape, bound.dtype, bound.layout) == (x.shape, x.dtype, x.layout)
        assert bound.is_meta
        assert bound.nbytes >= x.nbytes


@pytest.mark.parametrize("shape", [(1, 1), (7, 5), (3, 40)])
def test_conversions_are_scipys(shape, device):
    random = np.random.default_rng(0)
    where, values = np.stack([random.integers(n, size=30) for n in shape]), normal(30)
    ours = sim.sparse_coo_tensor(where, values, shape, device=device)
    theirs = scipy.sparse.coo_array((values, where), shape)
    for x, y in (ours.to_sparse_csr(), theirs.tocsr()), (ours.to_sparse_csc(), theirs.tocsc()):
        for part, wanted in zip(
            look(x)[1], [y.indptr, y.indices, y.data, y.toarray()], strict=True
        ):
            np.testing.assert_allclose(part.numpy(), wanted)


def test_a_shape_may_have_more_elements_than_int64_counts():
    x = sim.sparse_coo_tensor([[2**40, 5, 2**40]] * 2, [1, 2, 3], (2**41, 2**41)).coalesce()
    assert (x.indices().tolist(), x.values().tolist()) == ([[5, 2**40]] * 2, [2, 4])


@pytest.mark.parametrize("name", ["coo", "csr", "csc", "none"])
@pytest.mark.parametrize(
    ("use", "shape"),
    [
        *[(lambda matrix, x: matrix @ x, shape) for shape in [(4,), (4, 2), (2, 4, 5), (4, 0)]],
        *[(lambda matrix, x: x @ matrix, shape) for shape in [(3,), (2, 3), (2, 5, 3)]],
        (lambda matrix, x: (x * x).sub_(matrix, alpha=2) * (matrix - x), (3, 4)),
        (lambda matrix, x: sim.nn.functional.linear(matrix, x, x[:, 0]), (2, 4)),
    ],
)
def test_the_dense_operand_gets_the_gradient_of_the_dense_op(name, use, shape, device):
    with sim.device(device):
        matrix, found = inputs(sim)[name], []
        for operand in matrix, matrix.to_dense():
            y = use(operand, x := sim.tensor(normal(*shape), requires_grad=True))
            assert y.is_contiguous()
            y.backward(sim.tensor(normal(*y.shape, seed=1)))
            found.append((y, x.grad))
    for ours, wanted in zip(*found, strict=True):
        oracle.assert_same(ours, wanted)


def test_a_product_follows_autocast(device):
    with sim.device(device), sim.autocast("cuda", sim.bfloat16):
        matrix = inputs(sim)["csr"].float()
        oracle.assert_same(matrix @ sim.ones(4, 2), matrix.to_dense() @ sim.ones(4, 2))


def test_backward_notices_that_the_matrix_has_changed():
    matrix = inputs(sim)["coo"].add_(inputs(sim)["coo"])
    y = matrix @ sim.ones(4, dtype=sim.float64, requires_grad=True)
    matrix.mul_(2)
    with pytest.raises(errors.InvalidOperation, match="changed in place"):
        y.sum().backward()


def test_copies_and_conversions_have_values_of_their_own():
    x = inputs(sim)["coo"].coalesce()
    before = x.to_dense()
    for other in copy.deepcopy(x), pickle.loads(pickle.dumps(x)), x.to_sparse_csr(), x.t().t():
        assert sim.equal(other.mul_(2).to_dense(), 2 * before)
    assert sim.equal(x.to_dense(), before)


@pytest.mark.parametrize("storage", ["cpu", "meta"])
def test_memory_and_flops_are_counted_by_entries(storage):
    def program(rank):
        matrix = sim.sparse_coo_tensor([range(10)] * 2, sim.ones(10), (10**4, 10**3))
        held, dense, start = sim.cuda.memory_allocated(), sim.empty(10**3, 7), sim.now()
        matrix @ dense
        seconds = sim.now() - start
        del matrix, dense
        return held, seconds, sim.cuda.memory_allocated()

    topology = sim.Topology.switch(1, gpu=sim.GPU(flops=1, memory_bandwidth="unlimited"))
    run = sim.run(program, 1, topology=topology, device=storage)
    assert run.results == [(10 * (8 + 8 + 4), 2 * 10 * 7, 0)]


MISTAKES = [
    ("T.sparse_coo_tensor([[0, 3]], [1, 2], (3,))", "IndexOutOfBounds", "Index 3"),
    ("T.sparse_coo_tensor([[0], [-1]], [1], (3, 3))", "IndexOutOfBounds", "-1 .* dim 1"),
    ("T.sparse_coo_tensor([[-2]], [1])", "IndexOutOfBounds", "Index -2"),
    ("T.sparse_csr_tensor([0, 1], [2], [1], (1, 2))", "IndexOutOfBounds", "dim 1"),
    ("T.sparse_csc_tensor([0, 1], [2], [1], (2, 1))", "IndexOutOfBounds", "dim 0"),
    ("T.sparse_coo_tensor([[0.5]], [1], (3,))", "DTypeMismatch", "integers"),
    ("T.sparse_coo_tensor([0, 1], [1, 2], (3,))", "ShapeMismatch", "a row for each"),
    ("T.sparse_coo_tensor([[0, 1]], [1], (3,))", "ShapeMismatch", r"shape \(2,\)"),
    ("T.sparse_coo_tensor([[0]], [[1, 2]], (3, 3))", "ShapeMismatch", r"shape \(1, 3\)"),
    ("T.sparse_coo_tensor([[0], [0]], [1], (3,))", "ShapeMismatch", "for 2 axes"),
    ("T.sparse_coo_tensor([[0], [0, 1]], [1])", "DataError", "ragged"),
    ("T.sparse_coo_tensor([[0]], [1], (-1,))", "InvalidShape", "negative"),
    ("T.sparse_coo_tensor([[1, 1]], [1, 2], is_coalesced=True)", "InvalidOperation", "distinct"),
    ("T.sparse_csr_tensor([0, 1], [0], [1], (2, 2))", "ShapeMismatch", "needs 3 elements"),
    ("T.sparse_csr_tensor([0, 2], [0], [1])", "InvalidOperation", "number of entries"),
    ("T.sparse_csr_tensor([0, 2, 1], [0], [1])", "InvalidOperation", "never fall"),
    ("T.sparse_csc_tensor([0, 2], [1, 1], [1, 2])", "InvalidOperation", "each column"),
    ("rows.to_sparse_csr()", "InvalidShape", "single numbers"),
    ("dense.to_sparse(3)", "InvalidShape", "for 3"),
    ("rows.to_sparse(2)", "InvalidShape", "cannot become"),
    ("coo.values()", "InvalidOperation", "coalesce"),
    ("csr.indices()", "InvalidOperation", r"to_sparse\(\)"),
    ("dense.coalesce()", "InvalidOperation", "sim.strided"),
    ("coo.sum(2)", "DimOutOfBounds", "no dim 2"),
    ("coo @ dense", "ShapeMismatch", "4 columns meet 3 rows"),
    ("coo @ dense.T.float()", "DTypeMismatch", "one dtype"),
    ("dense[0] + coo", "ShapeMismatch", "do not broadcast"),
    ("dense.long().add_(coo)", "DTypeMismatch", "in place"),
    ("coo + csr", "InvalidOperation", "stored alike"),
    ("coo.copy_(dense)", "NotSupported", "layout"),
    ("coo.copy_(cube)", "ShapeMismatch", "copied into"),
    ("coo.add_(dense)", "NotSupported", "no room"),
    *[
        (code, "NotSupported", "to_dense")
        for code in [
            "coo+1",
            "coo*dense",
            "1/coo",
            "coo@coo.t()",
            "rows@dense.T",
            "rows.t()",
            "coo.exp()",
        ]
    ],
    ("coo[0]", "NotSupported", "indexing"),
    ("coo.numpy()", "NotSupported", "to_dense"),
    ("dense.requires_grad_().to_sparse()", "NotSupported", "No gradient"),
    ("coo.requires_grad_() @ dense.T", "NotSupported", "No gradient"),
    ("coo * dense.requires_grad_().sum()", "NotSupported", "No gradient"),
    ("T.sparse_coo_tensor([[0]], T.ones(1, requires_grad=True))", "NotSupported", "No gradient"),
    ("dense.requires_grad_().add_(coo)", "InvalidOperation", "no_grad"),
    ("T.sparse.softmax", "NotSupported", "only mm, sum"),
]


@pytest.mark.parametrize(("code", "variant", "words"), MISTAKES, ids=[m[0] for m in MISTAKES])
def test_a_mistake_gets_its_variant(code, variant, words):
    for storage in "cpu", "meta":
        with sim.device(storage), pytest.raises(getattr(errors, variant), match=words):
            eval(code, inputs(sim))


def test_indices_in_a_tensor_are_checked_and_copied(device):
    where = sim.tensor([[0, 3]], device=device)
    with pytest.raises(errors.IndexOutOfBounds) as caught:
        sim.sparse_coo_tensor(where, [1, 2], (3,), device=device, check_invariants=False)
    assert caught.value.facts() == {"index": 3, "size": 3}
    x = sim.sparse_coo_tensor(where, [1, 2], device=device)
    where += 100
    assert x.to_dense().tolist() == [1, 0, 0, 2]
    with pytest.raises(errors.DataError, match="Pass size="):
        sim.sparse_coo_tensor(where.to("meta"), [1, 2], device="meta")


def test_a_file_refuses_a_sparse_tensor_by_name(tmp_path):
    with pytest.raises(errors.NotSupported, match=r"obj\['x'\], of type SparseTensor"):
        sim.save({"x": sim.eye(2).to_sparse()}, tmp_path / "file")


@pytest.mark.slow
def test_scipy_is_imported_only_for_a_product():
    code = "import sys, simulators as sim; sim.eye(2).to_sparse_csr().to_dense(); "
    subprocess.run([sys.executable, "-c", code + "assert 'scipy' not in sys.modules"], check=True)
