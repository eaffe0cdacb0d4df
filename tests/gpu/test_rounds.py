"""The round kernel gives the bits that playing a plan on NumPy arrays gives."""

import ml_dtypes
import numpy as np
import pytest

import simulators as sim
from simulators.collectives import Plan, Round, gpu_jobs, on_gpu, values
from simulators.collectives.algorithms import ALGORITHMS
from simulators.collectives.planner import CollectivePlanner
from simulators.collectives.timing import CollectiveSchedule, RoutedPlan
from simulators.errors import UnsupportedOp
from simulators.tensors import gpu
from simulators.tensors.kernels import rounds
from simulators.tensors.kernels.loading import C_TYPES

PAIRS = [(collective, name) for collective, names in ALGORITHMS.items() for name in names]
FLOATS = list(map(np.dtype, ["float16", ml_dtypes.bfloat16, "float32", "float64"]))
CASES = [
    (dtype, op)
    for dtype in C_TYPES
    for op in values.REDUCTIONS
    if (not op.startswith("B") if dtype in FLOATS else op != "AVG")
]


def scheduled(collective, algorithm, p, numel, edges=None):
    gpus = 2 if p % 2 == 0 else 1
    cluster = (
        sim.Topology.preset("dgx-h100") if algorithm == "in_switch" else sim.Topology.cluster(1)
    )
    planner = CollectivePlanner(cluster.resized(p // gpus, gpus), range(p))
    return planner.schedule(collective, algorithm, p // 2, numel, 4, edges)


def inputs_for(schedule, dtype="float32"):
    """Magnitudes vary, so that another order of adding would give other bits."""
    plan, edge, rng = schedule.plan, schedule.payload.edge, np.random.default_rng(0)
    starts = map(plan.starts, range(plan.world_size))
    sizes = [edge(chunks.stop) - edge(chunks.start) for chunks in starts]
    return [(rng.normal(size=n) * 4.0 ** rng.integers(-2, 3, n)).astype(dtype) for n in sizes]


def check(cupy, schedule, inputs, op="SUM", offsets=(0,)):
    """Returns whether an overflow was reported. Inputs begin `offsets` into their memory."""
    with np.errstate(all="ignore"):
        expected = values.play(schedule.plan, schedule.payload, inputs, op)
    given, overflows = [], []
    for rank, x in enumerate(inputs):
        offset = offsets[rank % len(offsets)]
        given.append(cupy.asarray(np.concatenate([np.zeros(offset, x.dtype), x]))[offset:])
    results = on_gpu.outputs(schedule, given, op, lambda: overflows.append(True))
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == wanted.dtype
        wide = np.float64 if wanted.dtype in FLOATS else wanted.dtype
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(result.get().astype(wide), wanted.astype(wide))
    assert [x.get().tobytes() for x in given] == [x.tobytes() for x in inputs]
    return bool(overflows)


@pytest.mark.parametrize(("collective", "algorithm"), PAIRS)
def test_every_algorithm(cupy, collective, algorithm):
    checked = 0
    for p in (1, 2, 3, 5, 8):
        for block in (1, 7, 41):
            numel = block * {"all_to_all": p * p, "all_reduce": 1, "reduce": 1}.get(collective, p)
            try:
                schedule = scheduled(collective, algorithm, p, numel)
            except UnsupportedOp:
                continue
            op = "AVG" if block == 7 and schedule.plan.kind.reduces else "SUM"
            check(cupy, schedule, inputs_for(schedule), op)
            checked += 1
    assert checked >= 6


@pytest.mark.parametrize(("dtype", "op"), CASES, ids=str)
@pytest.mark.slow
def test_every_dtype_and_reduction_on_any_bits(cupy, dtype, op):
    rng, numel = np.random.default_rng(1), 3001
    bits = rng.integers(0, 2 if dtype == "bool" else 256, (3, numel * dtype.itemsize), np.uint8)
    inputs = bits.view(dtype)
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        odd = [0, 1, -1, np.nan, np.inf, -np.inf, info.max, info.tiny, info.smallest_subnormal]
        odd = np.array([*odd, 3 * float(info.smallest_subnormal)], float).astype(dtype)
        inputs[:, :1000] = np.reshape(np.meshgrid(odd, odd, odd), (3, -1))
        inputs[:, 1000:2000] = rng.normal(size=(3, 1000))
    check(cupy, scheduled("all_reduce", "ring", 3, numel), list(inputs), op)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
@pytest.mark.parametrize("offsets", [(1,), (0, 1), (3, 0, 2)])
def test_inputs_need_not_be_aligned(cupy, dtype, offsets):
    schedule = scheduled("all_reduce", "ring", 3, 1003)
    check(cupy, schedule, inputs_for(schedule, dtype), offsets=offsets)


@pytest.mark.parametrize("most_blocks", [rounds.MOST_BLOCKS, 6])
def test_a_job_for_many_blocks(cupy, monkeypatch, most_blocks):
    monkeypatch.setattr(rounds, "MOST_BLOCKS", most_blocks)
    schedule = scheduled("all_reduce", "ring", 2, 100_003)
    check(cupy, schedule, inputs_for(schedule))


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32"])
def test_uneven_all_to_all(cupy, dtype):
    edges = np.cumsum([0, 3, 0, 70, 0, 0, 0, 1, 0, 9])  # rank 1 sends and receives nothing
    schedule = scheduled("all_to_all", "pairwise", 3, edges[-1], edges)
    check(cupy, schedule, inputs_for(schedule, dtype))


def random_plan(rng, p=4, chunks=3, extra=2):
    """Any transfers at all: exchanges, copies among reductions, and many to one chunk."""
    held, steps = {(rank, chunk) for rank in range(p) for chunk in range(chunks)}, []
    for _ in range(4):
        src, chunk = np.array(sorted(held))[rng.integers(len(held), size=14)].T
        dst = (src + rng.integers(1, p + extra, 14)) % (p + extra)
        steps.append(Round(src, dst, chunk, rng.random(14) < 0.7))
        held |= set(zip(dst.tolist(), chunk.tolist(), strict=True))
    # Each rank's chunks are written at least once, as in any plan that is right.
    steps.append(Round(np.roll(range(p), 1), range(p), 0, True, count=chunks))
    return Plan("all_reduce", p, chunks, steps, extra=range(extra))


@pytest.mark.parametrize("seed", range(20))
def test_any_rounds_mean_what_they_do_in_the_walk_and_have_no_race(cupy, seed):
    plan = random_plan(np.random.default_rng(seed))
    schedule = CollectiveSchedule(
        RoutedPlan(plan, sim.Topology.switch(4), range(4), built_in=False), 2 + seed, 4
    )
    check(cupy, schedule, inputs_for(schedule))
    for jobs in gpu_jobs.reducing(plan, schedule.payload):
        places = list(map(tuple, jobs.places.tolist()))
        targets = np.cumsum(jobs.sources + 1) - (jobs.sources + 1)
        assert [places.count(places[target]) for target in targets] == [1] * len(targets)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", ["SUM", "AVG", "PRODUCT", "MAX"])
def test_only_a_new_infinity_is_an_overflow(cupy, dtype, op):
    schedule = scheduled("all_reduce", "ring", 2, 50)
    inputs = [np.ones(50, dtype), np.ones(50, dtype)]
    inputs[0][:3] = np.inf, -np.inf, np.nan
    assert not check(cupy, schedule, inputs, op)
    inputs[0][37] = inputs[1][37] = ml_dtypes.finfo(dtype).max
    assert check(cupy, schedule, inputs, op) == (op != "MAX")


def test_a_round_is_one_launch_and_its_tables_are_made_once(cupy, monkeypatch):
    grids, made, kernel, reducing = [], [], rounds.kernel, gpu_jobs.reducing

    def counting(*name):
        return lambda grid, *rest: (grids.append(grid), kernel(*name)(grid, *rest))

    monkeypatch.setattr(rounds, "kernel", counting)
    monkeypatch.setattr(gpu_jobs, "reducing", lambda *args: made.append(args) or reducing(*args))
    schedule = scheduled("all_reduce", "ring", 8, 800)
    for _ in range(2):
        check(cupy, schedule, inputs_for(schedule))
    assert (len(grids), len(made)) == (2 * schedule.plan.round_count, 1)


@pytest.mark.parametrize("collective", ["all_to_all", "gather", "scatter", "all_gather"])
def test_copying_needs_one_buffer_however_many_ranks(cupy, collective):
    schedule = scheduled(collective, "direct", 16, 1024)
    inputs = list(map(cupy.asarray, inputs_for(schedule)))
    results = on_gpu.outputs(schedule, inputs, "SUM", pytest.fail)
    assert list({id(x.base): x.base.size for x in results if x.size}.values()) == [1024]


@pytest.mark.parametrize("collective", ["all_reduce", "all_to_all"])
def test_inputs_on_two_gpus(cupy, two_gpus, collective):
    schedule, given = scheduled(collective, "direct", 4, 64), []
    inputs = inputs_for(schedule)
    with gpu.keeping_current():
        for rank, x in enumerate(inputs):
            gpu.use(rank)
            given.append(cupy.asarray(x))
        results = on_gpu.outputs(schedule, given, "SUM", pytest.fail)
        assert cupy.cuda.runtime.getDevice() == 3 % gpu.count()
    expected = values.play(schedule.plan, schedule.payload, inputs, "SUM")
    np.testing.assert_array_equal([x.get() for x in results], expected)
