"""Making DTensors, moving them between placements, training them, and misusing them."""

import copy
import itertools
import math
import pickle

import numpy as np
import pytest

import simulators as sim
from simulators import dist, errors, faults, nn, optim, parallel
from simulators.nn import functional as F
from simulators.parallel import DTensor, Partial, Replicate, Shard, distribute_tensor
from simulators.parallel.dtensor.plans import plan

from .dtensor_cases import block, options, values

R, S0, S1, P = Replicate(), Shard(0), Shard(1), Partial()
slow = pytest.mark.slow


def on_mesh(shape, program, **settings):
    def rank_program(rank):
        return program(parallel.init_device_mesh("cpu", shape))

    return sim.run(rank_program, math.prod(shape), **settings)


def spread(whole, mesh, placements):
    local = sim.tensor(block(whole, mesh, placements))
    return DTensor.from_local(local, mesh, placements, shape=whole.shape)


def calls(run):
    return [row["op"] for row in run.calls if row["rank"] == 0 and row["op"] != "new_group"]


@pytest.mark.parametrize(
    "mesh_shape",
    [(1,), (2,), (3,), (5,), (8,)]
    + [pytest.param(shape, marks=slow) for shape in [(2, 2), (3, 2), (1, 3), (2, 1), (2, 2, 2)]],
)
def test_every_redistribution_gives_the_right_block(mesh_shape):
    whole = values((5, 3), 0)
    sources = list(itertools.product(options(parallel, 2)[:4], repeat=len(mesh_shape)))

    pairs = [pair for pair in itertools.product(sources, sources) if P not in pair[1]]

    def program(mesh):
        for source, target in pairs[:: 7 if mesh.ndim > 2 else 1]:
            x = spread(whole, mesh, source).redistribute(mesh, target)
            got, wanted = x.to_local().numpy(), block(whole, mesh, target)
            assert (x.placements, got.shape) == (target, wanted.shape)
            assert np.allclose(got, wanted), (source, target)

    assert not on_mesh(mesh_shape, program).warnings


@pytest.mark.parametrize(
    ("source", "target", "wanted"),
    [
        ([R], [S0], []),
        ([S0], [Shard(-2)], []),
        ([S0], [R], ["all_gather"]),
        ([S0], [S1], ["all_to_all"]),
        ([P], [R], ["all_reduce"]),
        ([P], [S1], ["reduce_scatter"]),
        ([S0, P], [R, S1], ["reduce_scatter", "all_gather"]),
        ([S0, P], [R, R], ["all_reduce", "all_gather"]),
        ([P, P], [R, S0], ["reduce_scatter", "all_reduce"]),
        ([S0, S0], [S0, R], ["all_gather"]),
        ([R, S0], [S0, S0], ["all_gather"]),
    ],
)
def test_a_redistribution_makes_the_cheapest_collectives(source, target, wanted):
    def program(mesh):
        DTensor.from_local(sim.empty(8, 8), mesh, source).redistribute(mesh, target)

    assert calls(on_mesh((2,) * len(source), program, device="meta")) == wanted


def test_a_rank_slices_before_it_reduces():
    def program(mesh):
        DTensor.from_local(sim.empty(8, 8), mesh, [P, R]).redistribute(mesh, [R, S0])

    assert {row["bytes"] for row in on_mesh((2, 4), program).calls if row["bytes"]} == {2 * 8 * 4}


@pytest.mark.parametrize(
    ("a", "b", "shapes", "gives", "wanted"),
    [
        (S0, R, (64, 64, 64), S0, []),
        (R, S1, (64, 64, 64), S1, []),
        (S1, S0, (64, 64, 64), P, []),
        (R, S0, (64, 64, 64), P, []),
        (P, R, (64, 64, 64), P, []),
        (S0, S1, (4096, 1024, 64), S0, ["all_gather"]),
        (S0, S1, (64, 1024, 4096), S1, ["all_gather"]),
        (S0, S0, (4096, 4096, 4096), P, ["all_to_all"]),
        (P, S0, (4096, 4096, 4096), P, ["reduce_scatter"]),
    ],
)
def test_a_product_moves_as_little_as_it_can_and_on_the_users_line(a, b, shapes, gives, wanted):
    def program(mesh):
        left = distribute_tensor(sim.empty(shapes[:2]), mesh, [a], src_data_rank=None)
        right = distribute_tensor(sim.empty(shapes[1:]), mesh, [b], src_data_rank=None)
        return (left @ right).placements

    run = on_mesh((4,), program, device="meta")
    assert (run.results[0], calls(run)) == ((gives,), wanted)
    assert all("test_dtensor.py" in row["line"] for row in run.calls)


@pytest.mark.parametrize("source", [0, 1, None])
@pytest.mark.parametrize("placements", [(R, S0), (S1, R), (S0, S0), (P, S1), (R, Partial("max"))])
def test_distributing_takes_the_values_of_one_rank(placements, source):
    whole = values((5, 3), 0)

    def program(mesh):
        is_source = source is None or mesh.get_coordinate() == [source] * 2
        given = sim.tensor(whole + (0 if is_source else 1), requires_grad=True)
        x = distribute_tensor(given, mesh, placements, src_data_rank=source)
        assert x.is_leaf
        assert x.requires_grad
        given.detach().zero_()
        return x.full_tensor().numpy()

    for result in on_mesh((2, 3), program).results:
        np.testing.assert_array_equal(result, whole)


@pytest.mark.parametrize(
    ("reduce_op", "wanted"), [("sum", 6), ("avg", 2), ("product", 6), ("max", 3), ("min", 1)]
)
def test_partial_tensors_combine_by_their_reduction(reduce_op, wanted):
    def program(mesh):
        x = DTensor.from_local(sim.full((4,), dist.get_rank() + 1.0), mesh, [Partial(reduce_op)])
        scattered = x.redistribute(mesh, [S0]).full_tensor()
        return scattered.tolist(), x.sum().item(), (-2 * x).full_tensor()[0].item()

    assert on_mesh((3,), program).results[2] == ([wanted] * 4, 4 * wanted, -2 * wanted)


def test_gradients_flow_in_and_out_of_plain_tensors():
    def program(mesh):
        rank = dist.get_rank()
        own, shared = sim.ones(2, requires_grad=True), sim.tensor(3.0, requires_grad=True)
        x = DTensor.from_local(own, mesh, [S0]) * shared
        (x.full_tensor(grad_placements=[P]) * (rank + 1)).sum().backward()
        return own.grad.tolist(), shared.grad.item()

    assert on_mesh((3,), program).results == [([18, 18], 36)] * 3


def test_a_line_of_a_mesh_is_a_mesh_of_its_own():
    def program(rank):
        mesh = parallel.init_device_mesh("cpu", (2, 3), mesh_dim_names=("dp", "tp"))
        a, b = (DTensor.from_local(sim.tensor([rank]), mesh["tp"], [S0]) for _ in "ab")
        with pytest.raises(errors.InvalidOperation, match="within one mesh"):
            a + DTensor.from_local(sim.ones(3), mesh["dp"])
        return (a + b).full_tensor().tolist()

    assert sim.run(program, 6).results == [[0, 2, 4]] * 3 + [[6, 8, 10]] * 3


def make_model():
    sim.manual_seed(0)
    return nn.Sequential(
        nn.Linear(5, 7), nn.GELU(), nn.Linear(7, 3), nn.ReLU(inplace=True)
    ).double()


def train(model, make_optimizer, x, y):
    optimizer, norms = make_optimizer(model.parameters()), []
    for step in range(3):
        optimizer.zero_grad(set_to_none=step != 1)
        for scale in (1, 2):
            hidden = sim.utils.checkpoint.checkpoint(model[0], x * scale, use_reentrant=False)
            F.mse_loss(model[1:](hidden), y).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5, [2, math.inf, 1][step]))
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    return norms


def tensor_parallel(model, mesh):
    for layer, weight, bias in (model[0], S0, S0), (model[2], S1, R):
        layer.weight = nn.Parameter(distribute_tensor(layer.weight, mesh, [R, weight]))
        layer.bias = nn.Parameter(distribute_tensor(layer.bias, mesh, [R, bias]))
    return model


def trained_on(mesh, make_optimizer=optim.AdamW):
    model = tensor_parallel(make_model(), mesh)
    x, y = (distribute_tensor(sim.tensor(values((5, n), n)), mesh, [S0, R]) for n in (5, 3))
    return model, train(model, make_optimizer, x, y)


@pytest.mark.parametrize("make_optimizer", [optim.AdamW, lambda p: optim.SGD(p, 0.1, momentum=0.9)])
def test_training_agrees_with_one_device(make_optimizer):
    def program(mesh):
        model, norms = trained_on(mesh, make_optimizer)
        twin = copy.deepcopy(model).float()
        twin.load_state_dict(model.state_dict())
        assert all(isinstance(p, nn.Parameter) for p in twin.parameters())
        return [x.full_tensor() for x in (*twin.parameters(), *norms)]

    model = make_model()
    norms = train(model, make_optimizer, *(sim.tensor(values((5, n), n)) for n in (5, 3)))
    run = on_mesh((2, 3), program)
    assert not run.warnings
    for got, wanted in zip(run.results[5], [*model.parameters(), *norms], strict=True):
        np.testing.assert_allclose(got.numpy(), wanted.numpy(), 1e-5)


def test_clipping_takes_dtensors_and_plain_tensors_together():
    def program(mesh):
        spread, plain = distribute_tensor(sim.ones(9), mesh, [S0]), sim.ones(16)
        spread.grad, plain.grad = spread.clone(), plain.clone()
        norm = nn.utils.clip_grad_norm_([spread, plain], 1)
        return norm.item(), spread.grad.sum().item(), plain.grad.sum().item()

    assert on_mesh((2,), program).results[1] == pytest.approx((5, 9 / 5, 16 / 5))


def test_shapes_alone_give_the_same_time_traffic_and_memory():
    runs = [on_mesh((2, 2), lambda m: len(trained_on(m)), device=d) for d in ("cpu", "meta")]
    real, meta = ((run.time, run.pairs, run.peak_memory) for run in runs)
    assert real == meta


def test_a_rank_holds_only_its_block_and_what_backward_needs():
    def program(mesh):
        x = distribute_tensor(sim.empty(4096, 256), mesh, [S0], src_data_rank=None)
        held = [sim.cuda.memory_allocated()]
        y = (x.requires_grad_() + 1 + 1).exp().sum()
        held.append(sim.cuda.memory_allocated())
        y.backward()
        return [round(nbytes / 2**20) for nbytes in (*held, sim.cuda.memory_allocated())]

    assert on_mesh((4,), program, device="meta").results[0] == [1, 2, 2]


def test_autocast_converts_the_operands_of_a_product():
    def program(mesh):
        w = distribute_tensor(sim.ones(4, 6, requires_grad=True), mesh, [S1])
        with sim.autocast("cuda", sim.bfloat16):
            y = F.linear(w, w) + w @ w.T
        y.sum().backward()
        return y.dtype, w.grad.dtype, w.grad.full_tensor()[0, 0].item()

    assert on_mesh((2,), program).results[0] == (sim.bfloat16, sim.float32, 16)


def product_of_ones(rank):
    mesh = parallel.init_device_mesh("cpu", (3,))
    x = distribute_tensor(sim.ones(4, 5), mesh, [S1])
    return nn.Parameter((x @ x.T).redistribute(mesh, [S0]))


@pytest.mark.parametrize(
    "backend", ["simulated", pytest.param("tcp", marks=slow), pytest.param("dask", marks=slow)]
)
def test_a_rank_can_return_a_dtensor(backend):
    results = pickle.loads(pickle.dumps(sim.run(product_of_ones, 3, backend=backend).results))
    assert [x.to_local().tolist() for x in results] == [[[5] * 4] * 2] * 2 + [[]]
    assert "shape=(4, 4)" in repr(results[0])
    with pytest.raises(errors.InProcessError):
        results[0].full_tensor()


def test_faults_strike_the_collectives_of_an_op():
    def program(mesh):
        x = DTensor.from_local(sim.ones(1000), mesh, [P])
        sim.compute("1 ms")
        return x.relu().to_local().sum().item()

    with pytest.raises(errors.ChannelClosed, match="all_reduce at test_dtensor.py"):
        on_mesh((3,), program, faults=[faults.Crash(1, at="0.5 ms")])
    healthy = on_mesh((3,), program)
    slowed = on_mesh((3,), program, faults=[faults.Straggler(1, 2)])
    assert (slowed.results, slowed.time > healthy.time) == ([3000] * 3, True)


def test_ranks_that_redistribute_differently_are_told():
    def program(mesh):
        DTensor.from_local(sim.ones(2, 2), mesh, [P]).redistribute(mesh, [Shard(dist.get_rank())])

    with pytest.raises(errors.CollectiveMismatch, match=r"to Shard\(1\)"):
        on_mesh((2,), program)


def test_run_check_compares_the_ranks():
    def program(mesh):
        own = sim.ones(dist.get_rank() + 1)
        with pytest.raises(errors.ShapeMismatch, match="whole shape="):
            DTensor.from_local(own, mesh, [S0], run_check=True)
        return DTensor.from_local(own.sum(), mesh, run_check=True).item()

    assert on_mesh((2,), program).results == [1, 1]


@pytest.mark.parametrize("backend", ["simulated", pytest.param("tcp", marks=slow)])
@pytest.mark.parametrize("make", [DTensor.from_local, distribute_tensor])
def test_ranks_that_mean_different_tensors_are_warned(make, backend):
    def program(mesh):
        make(sim.ones(5 if dist.get_rank() == 2 else 4), mesh, [S0]).mean()

    with pytest.warns(sim.warnings.UnequalBlocks, match="on rank 2: .* whole shape="):
        on_mesh((3,), program, backend=backend)


def test_other_meshes_and_private_tensors_may_differ():
    def program(rank):
        mesh = parallel.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "tp"))["tp"]
        for size in [7] * rank + [rank // 2 + 1]:
            DTensor.from_local(sim.ones(size), mesh, [S0])
        DTensor.from_local(sim.ones(rank // 2 + 1), mesh, [S0])

    assert sim.run(program, 4).warnings == []


def test_a_cut_axis_of_size_one_can_be_squeezed_away():
    def program(mesh):
        x = distribute_tensor(sim.ones(5, requires_grad=True), mesh, [R])
        w = distribute_tensor(sim.arange(5.0).view(1, 5), mesh, [S0])
        F.linear(x, w).sum().backward()
        return w.squeeze().full_tensor().tolist(), x.grad.full_tensor().tolist()

    assert on_mesh((3,), program).results == [([0, 1, 2, 3, 4],) * 2] * 3


def test_a_gathered_tensor_can_be_changed_in_place():
    def program(mesh):
        x = distribute_tensor(sim.ones(2, requires_grad=True), mesh, [S0])
        x.full_tensor().mul_(3).sum().backward()
        return x.to_local().item(), x.grad.to_local().item()

    assert on_mesh((2,), program).results == [(1, 3)] * 2


def test_all_ranks_skip_a_step_whose_gradient_overflowed_in_one_block():
    def program(mesh):
        w = nn.Parameter(distribute_tensor(sim.zeros(2), mesh, [S0]))
        optimizer, scaler = optim.SGD([w], lr=1), sim.amp.GradScaler()
        for x in [1.0, 1e38], [2.0, 3.0]:
            optimizer.zero_grad()
            scaler.scale((w * distribute_tensor(sim.tensor(x), mesh, [S0])).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return w.full_tensor().tolist(), scaler.get_scale()

    assert on_mesh((3,), program).results == [([-2, -3], 2**15)] * 3


def test_an_op_on_four_mesh_axes_plans_only_its_likely_choices():
    def program(mesh):
        cuts = [Shard(dim) for dim in range(4)]
        x, y = (DTensor.from_local(sim.ones(3, 3, 3, 3), mesh, p) for p in (cuts, cuts[::-1]))
        before = plan.cache_info().misses
        x + y
        return plan.cache_info().misses - before

    assert on_mesh((2, 2, 2, 2), program, device="meta").results[0] < 200  # of 1,250


def changes_the_base_of_a_view(x, mesh):
    y = x.requires_grad_() * 2
    view = y.T
    y.mul_(3)
    view.sum()


def changes_the_base_of_a_block(x, mesh):
    y = x.requires_grad_() * 2
    local = y.to_local()
    y.mul_(3)
    local.sum()


def adds_another_ranks_block(x, mesh):
    everybodys = [None, None]
    dist.all_gather_object(everybodys, x)
    x + everybodys[1 - dist.get_rank()]


def holding(x):
    module = nn.Module()
    module.weight = nn.Parameter(x)
    return module


def changes_what_backward_needs(x, mesh):
    y = x.requires_grad_().exp()
    y.detach().zero_()
    y.sum().backward()


NOT_SUPPORTED, INVALID = errors.NotSupported, errors.InvalidOperation


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x, m: x.cumsum(0), NOT_SUPPORTED, "no rule for cumsum. Use full_tensor"),
        (lambda x, m: x[0], NOT_SUPPORTED, "no rule for indexing"),
        (lambda x, m: sim.cat([x, x]), NOT_SUPPORTED, "no rule for cat"),
        (lambda x, m: F.layer_norm(x, (4,)), NOT_SUPPORTED, "no rule for layer_norm"),
        (lambda x, m: F.dropout(x), NOT_SUPPORTED, "dropout in training"),
        (lambda x, m: np.asarray(x), NOT_SUPPORTED, "no rule for numpy"),
        (lambda x, m: dist.all_reduce(x), NOT_SUPPORTED, "plain tensor, not a DTensor"),
        (lambda x, m: x + sim.ones(4), INVALID, "both a DTensor and a plain"),
        (lambda x, m: np.ones(4) * x, INVALID, "both a DTensor and a plain"),
        (lambda x, m: sim.ones(4, 4) @ x, INVALID, "both a DTensor and a plain"),
        (lambda x, m: sim.ones(4, 4).add_(x), INVALID, "both a DTensor and a plain"),
        (lambda x, m: nn.Linear(4, 4)(x), INVALID, "both a DTensor and a plain"),
        (lambda x, m: x.sum().add_(1), INVALID, "cannot work in place"),
        (lambda x, m: x.T.view(16), INVALID, "no such view"),
        (lambda x, m: x.redistribute(m, [P]), INVALID, "only ops leave"),
        (lambda x, m: x.redistribute(m, [S0, S1]), INVALID, "needs 1 placement"),
        (lambda x, m: x.redistribute(m, [Shard(2)]), errors.DimOutOfBounds, "ndim 2"),
        (lambda x, m: x.redistribute(m, [Replicate]), TypeError, "placements is a list"),
        (lambda x, m: x.redistribute([R]), TypeError, "is no mesh"),
        (lambda x, m: x @ x.sum(0).unsqueeze(0), errors.ShapeMismatch, r"\(4, 4\) and \(1, 4\)"),
        (lambda x, m: x.item(), errors.DataError, "not a single number"),
        (lambda x, m: distribute_tensor(x, m), INVALID, "redistribute"),
        (lambda x, m: distribute_tensor(sim.ones(1), m, src_data_rank=2), errors.InvalidRank, "2"),
        (lambda x, m: DTensor.from_local(sim.ones(3), m, [S0], shape=(4,)), ValueError, "chunk"),
        (lambda x, m: (x.requires_grad_() * 2).backward(sim.ones(4, 4)), INVALID, "DTensor too"),
        (lambda x, m: x.requires_grad_().mul_(2), INVALID, "A leaf"),
        (lambda x, m: (x.requires_grad_() * 2).T.mul_(2), NOT_SUPPORTED, "A view"),
        (lambda x, m: x.requires_grad_().redistribute(m, [S0]).mul_(2), INVALID, "A leaf"),
        (changes_the_base_of_a_view, NOT_SUPPORTED, "Take the view again"),
        (changes_the_base_of_a_block, NOT_SUPPORTED, "Take the view again"),
        (lambda x, m: (x.requires_grad_() * 2).to_local().mul_(2), NOT_SUPPORTED, "A view"),
        (lambda x, m: x.requires_grad_().to_local().T.mul_(2), INVALID, "A leaf"),
        (
            lambda x, m: (x.requires_grad_() * 2).redistribute().full_tensor().neg_(),
            NOT_SUPPORTED,
            "A view",
        ),
        (adds_another_ranks_block, INVALID, "only its sender's block"),
        (
            lambda x, m: pickle.loads(pickle.dumps(x)).full_tensor(),
            errors.InProcessError,
            "message",
        ),
        (lambda x, m: DTensor.from_local(sim.ones(2) > 0, m, [P]), errors.UnsupportedDType, "max"),
        (
            lambda x, m: parallel.DistributedDataParallel(holding(x), init_sync=False),
            NOT_SUPPORTED,
            "weight is a DTensor",
        ),
        (
            lambda x, m: parallel.FullyShardedDataParallel(holding(x)),
            NOT_SUPPORTED,
            "weight is a DTensor",
        ),
        (changes_what_backward_needs, INVALID, "changed in place"),
        (lambda x, m: setattr(sim.ones(4, 4), "data", x), INVALID, "Tensor into a DTensor"),
    ],
)
def test_a_misuse_is_explained(misuse, error, message):
    with pytest.raises(error, match=message):
        on_mesh((2,), lambda mesh: misuse(distribute_tensor(sim.ones(4, 4), mesh, [S0]), mesh))


def test_every_function_of_nn_lets_a_special_tensor_take_over():
    def program(mesh):
        x = distribute_tensor(sim.ones(4, 4), mesh, [S0])
        for name in set(F.__all__) - set(DTensor._rules):
            with pytest.raises(errors.NotSupported, match=f"no rule for {name}"):
                getattr(F, name)(x)

    on_mesh((1,), program)
