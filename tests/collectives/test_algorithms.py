"""Every entry of the table of algorithms, against NumPy and against its own plain reading."""

from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simulators import Topology, errors
from simulators.collectives import fast_reduce, make_plan, values, verify
from simulators.collectives.algorithms import ALGORITHMS
from simulators.collectives.kinds import KINDS
from simulators.collectives.planner import CollectivePlanner

TOPOLOGIES = [
    Topology.switch(13),
    Topology.ring(7),
    Topology.full(6),
    Topology.torus((3, 3)),
    Topology.cluster(4, 3, nics_per_node=2),
    Topology.cluster(3, 2, nics_per_node=4),
    Topology.preset("dgx-1", 2),
    Topology.preset("dgx-h100", 3),
]
DTYPES = [*map(np.dtype, "?bBhHiIqQefdFD"), np.dtype(ml_dtypes.bfloat16)]
NUMPY = {
    "SUM": np.add,
    "AVG": np.add,
    "PRODUCT": np.multiply,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}


def expected(collective, rows, root=0, op="SUM"):
    p = len(rows)
    total = NUMPY[op].reduce(rows, dtype=rows.dtype)
    total = (total / p).astype(rows.dtype) if op == "AVG" else total
    gathered = rows[:, : rows.shape[1] // p].ravel()
    match collective:
        case "all_reduce":
            return [total] * p
        case "reduce":
            return [total if i == root else rows[i] for i in range(p)]
        case "reduce_scatter":
            return np.split(total, p)
        case "broadcast":
            return [rows[root]] * p
        case "scatter":
            return np.split(rows[root], p)
        case "all_gather":
            return [gathered] * p
        case "gather":
            return [gathered if i == root else rows[i] for i in range(p)]
        case "all_to_all":
            return [part.ravel() for part in np.split(rows, p, axis=1)]


def buffers(collective, p, length):
    """A different value in every slot. `length` is per rank where the buffer is in blocks."""
    length *= p if KINDS[collective].in_blocks else 1
    return np.random.default_rng(0).permutation(p * length).reshape(p, length)


def assert_same(results, wanted):
    for result, want in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(result, want, strict=True)


def is_refused(collective, algorithm, topology, members):
    """Blocks that travel together must belong to consecutive ranks on equally full nodes."""
    nodes = [rank // topology.gpus_per_node for rank in members]
    if algorithm == "in_switch":
        return topology.name != "dgx-h100" or len(set(Counter(nodes).values())) > 1
    regular = len(set(Counter(nodes).values())) == 1 and nodes == sorted(nodes, key=nodes.index)
    return algorithm == "hierarchical" and KINDS[collective].in_blocks and not regular


@st.composite
def groups(draw):
    """A topology, some of its ranks in any order, and a root among them."""
    topology = draw(st.sampled_from(TOPOLOGIES))
    ranks = draw(st.permutations(range(topology.world_size)))
    members = ranks[draw(st.integers(0, len(ranks) - 1)) :]
    members = sorted(members) if draw(st.booleans()) else members
    return topology, members, draw(st.integers(0, len(members) - 1))


@pytest.mark.parametrize("p", [1, 2, 3, 5, 8, 12, 17])
def test_plans_verify_and_match_numpy(run_collective, collective, algorithm, p, fit_for):
    topology = fit_for(algorithm, Topology.cluster(3, 4) if p == 12 else Topology.switch(p))
    for root, length in (0, 0), (p // 2, 1), (p - 1, 37):
        verify(make_plan(collective, algorithm, topology, root))
        rows = buffers(collective, p, length)
        run = run_collective(collective, algorithm, rows, topology, root=root)
        assert_same(run.results, expected(collective, rows, root))


@settings(derandomize=True, deadline=None, max_examples=12)
@given(group=groups(), length=st.integers(0, 40))
@pytest.mark.slow
def test_any_group_matches_numpy(run_collective, collective, algorithm, group, length):
    topology, members, root = group
    rows = buffers(collective, len(members), length)
    if is_refused(collective, algorithm, topology, members):
        with pytest.raises(
            errors.UnsupportedOp, match=r"equally many ranks on every|that can reduce"
        ):
            run_collective(collective, algorithm, rows, topology, members, root)
        algorithm = "auto"
    run = run_collective(collective, algorithm, rows, topology, members, root)
    assert_same([run.results[rank] for rank in members], expected(collective, rows, root))
    verify(run.record.transfers[0].spec.plan)


def reductions_for(dtype):
    if dtype.kind in "biu":
        return [op for op in NUMPY if op != "AVG"]
    return ["SUM", "AVG", "PRODUCT"] + ([] if dtype.kind == "c" else ["MIN", "MAX"])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("collective", ALGORITHMS)
@pytest.mark.slow
def test_every_dtype_and_reduction(run_collective, collective, dtype, fit_for):
    # Small whole numbers are exact in every dtype, so the order of the reduction cannot matter.
    real, imaginary = np.random.default_rng(1).integers(-1, 4, (2, 4, 28))
    rows = (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)
    for op in reductions_for(dtype) if KINDS[collective].reduces else ["SUM"]:
        for algorithm in ALGORITHMS[collective]:
            topology = fit_for(algorithm, TOPOLOGIES[5])
            run = run_collective(collective, algorithm, rows, topology, root=1, op=op)
            assert_same(run.results, expected(collective, rows, 1, op))


def test_every_hop_rounds_in_the_wire_dtype(run_collective):
    rows = np.array([[2048], [1], [1], [1]], "float16")  # which counts in twos from 2048 on
    assert run_collective("all_reduce", "direct", rows).results[0] == 2048
    assert run_collective("all_reduce", "tree", rows).results[0] == 2050


def assert_the_shortcut_gives_the_same_bits(collective, algorithm, group, length, dtype, op):
    topology, members, root = group
    p = len(members)
    numel = length * (
        p * p if collective == "all_to_all" else p if KINDS[collective].in_blocks else 1
    )
    root = root if KINDS[collective].rooted else 0
    op = op if KINDS[collective].reduces else "SUM"
    schedule = CollectivePlanner(topology, members).schedule(collective, algorithm, root, numel, 4)
    plan, payload, random = schedule.plan, schedule.payload, np.random.default_rng(2)
    sizes = [
        payload.edge(part.stop) - payload.edge(part.start) for part in map(plan.starts, range(p))
    ]
    inputs = [random.uniform(0.5, 1.5, size).astype(dtype) for size in sizes]
    plain = values.play(plan, payload, inputs, op)
    quick = values.outputs(schedule, [array.copy() for array in inputs], op)
    assert [array.tobytes() for array in quick] == [array.tobytes() for array in plain]


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    group=groups(),
    length=st.integers(0, 300),
    dtype=st.sampled_from(["float16", "float32", ml_dtypes.bfloat16]),
    op=st.sampled_from(["SUM", "AVG", "PRODUCT"]),
)
def test_the_shortcut_rounds_as_the_plan_does(collective, algorithm, group, length, dtype, op):
    if not is_refused(collective, algorithm, *group[:2]):
        assert_the_shortcut_gives_the_same_bits(collective, algorithm, group, length, dtype, op)


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("topology", [Topology.preset("dgx-1"), TOPOLOGIES[5]], ids=repr)
@pytest.mark.parametrize("algorithm", ["ring", "hierarchical"])
@pytest.mark.parametrize("collective", ["all_reduce", "reduce_scatter", "reduce"])
def test_the_shortcut_on_several_channels(collective, algorithm, topology, large):
    p, chunks = topology.world_size, make_plan(collective, algorithm, topology).chunks
    numel = chunks * (fast_reduce.LARGE_CHUNK if large else 5) + 11
    length = numel // p if KINDS[collective].in_blocks else numel
    group = (topology, range(p), 1)
    assert_the_shortcut_gives_the_same_bits(collective, algorithm, group, length, "float32", "SUM")


@pytest.mark.parametrize("members", [range(8), range(3), range(24), [9, 0, 17, 3, 12, 20]], ids=str)
@pytest.mark.parametrize("algorithm", ["double_tree", "in_switch"])
def test_the_shortcut_through_trees_and_switches(algorithm, members):
    group = (TOPOLOGIES[-1], members, 0)
    for length in 3, 1001:
        assert_the_shortcut_gives_the_same_bits("all_reduce", algorithm, group, length, "f2", "SUM")


@pytest.mark.parametrize("topology", [TOPOLOGIES[1], TOPOLOGIES[4]], ids=repr)
def test_traffic_counts_true_bytes(run_collective, collective, algorithm, topology, fit_for):
    topology = fit_for(algorithm, TOPOLOGIES[5]) if algorithm == "in_switch" else topology
    p = topology.world_size
    rows = buffers(collective, p, 31)
    run = run_collective(collective, algorithm, rows, topology, root=2)
    plan = make_plan(collective, algorithm, topology, root=2)
    numel = rows.size if collective == "all_to_all" else rows.shape[1]
    sizes = np.diff(np.arange(plan.chunks + 1) * numel // plan.chunks) * rows.itemsize
    naive = np.zeros((p + len(plan.extra),) * 2, int)
    for step in plan.unrolled():
        for src, dst, chunk, count in zip(step.src, step.dst, step.chunk, step.count, strict=True):
            naive[src, dst] += sum(
                sizes[(chunk + i * step.stride) % plan.chunks] for i in range(count)
            )
    np.testing.assert_array_equal(run.traffic(), naive[:p, :p])
