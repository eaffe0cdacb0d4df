"""A folded run against the same program on every rank."""

import pickle
import random
from dataclasses import replace

import numpy as np
import pytest

import simulators as sim
from simulators import dist, faults, parallel
from simulators.errors import Deadlock, InvalidWorldSize, NotSupported
from simulators.models import Llama, LlamaBlock, LlamaConfig

AXES = "pp", "dp", "cp", "tp"
CONFIG = LlamaConfig(vocabulary=4096, layers=4, width=1024, heads=8, kv_heads=8, ffn_width=2048)


def oversubscribed(nodes):
    return sim.Topology.cluster(nodes, 8, nics_per_node=2, oversubscription=4, nodes_per_rack=2)


CLUSTERS = {
    **{
        name: lambda nodes, name=name: sim.Topology.preset(name, nodes)
        for name in ("dgx-a100", "dgx-h100", "ethernet", "pcie")
    },
    "oversubscribed": oversubscribed,
}


def both(program, shape, *args, topology=None, **options):
    ranks = int(np.prod(shape))
    options |= {"args": args, "topology": topology, "device": "meta"}
    return sim.run(program, ranks, fold=shape, **options), sim.run(program, ranks, **options)


def train(rank, shape, stage):
    """A Llama under the lab's own wrappers, which know nothing of folding."""
    mesh = parallel.init_device_mesh("meta", shape, mesh_dim_names=AXES)
    pp, dp, cp, tp = map(mesh.get_group, AXES)
    with parallel.deferred():
        model = Llama(CONFIG, tp=tp, sequence_parallel=True, cp=cp)
    stages = model.stages(pp.size())
    own = stages[pp.rank()]
    if stage:
        own = parallel.FullyShardedDataParallel(own, dp, stage=stage, units=[LlamaBlock])
    else:
        own = parallel.DistributedDataParallel(parallel.materialize(own), process_group=dp)
    stages = [own if place == pp.rank() else None for place in range(pp.size())]
    schedule = parallel.make_schedule("1f1b", pp.size(), 2)
    pipeline = parallel.Pipeline(stages, schedule, model.loss, pp)
    tokens = sim.zeros(2, 2048 // cp.size(), dtype=sim.int64)
    dist.barrier()
    start = sim.now()
    pipeline.step(tokens, tokens)
    dist.barrier()
    return sim.now() - start


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_the_labs_own_parallelism_takes_the_same_time(seed):
    draw = random.Random(seed).choice
    shape = draw([(2, 2, 1, 4), (1, 4, 2, 2), (2, 4, 1, 2), (1, 16, 1, 1), (2, 2, 2, 2)])
    topology = CLUSTERS[[*CLUSTERS][seed % len(CLUSTERS)]](2)
    folded, whole = both(train, shape, shape, draw([0, 1, 3]), topology=topology)
    assert folded.results[0] == pytest.approx(whole.results[0], rel=0.005)
    assert folded.traffic().sum() == pytest.approx(whole.traffic().sum(), rel=1e-6)
    assert max(folded.peak_memory) == pytest.approx(max(whole.peak_memory), rel=0.005)


def overlapping(rank, shape):
    mesh = parallel.init_device_mesh("meta", shape)
    x, y = sim.empty(2**24), sim.empty(2**22)
    work = dist.all_reduce(x, group=mesh.get_group(1), async_op=True)
    for _ in range(3):
        dist.all_reduce(y, group=mesh.get_group(2))
    work.wait()


@pytest.mark.parametrize("shape", [(1, 4, 8), (2, 8, 2), (1, 2, 16)])
@pytest.mark.parametrize("cluster", CLUSTERS)
def test_the_groups_that_are_not_simulated_still_load_the_links(cluster, shape):
    folded, whole = both(overlapping, shape, shape, topology=CLUSTERS[cluster](4))
    assert folded.time == pytest.approx(whole.time, rel=0.005)
    assert (folded.traffic() == whole.traffic()).all()
    assert folded.links == whole.links


def test_eight_groups_that_share_a_nic_take_eight_times_as_long():
    def program(rank, groups):
        group = dist.new_group([rank % 8, rank % 8 + 8], use_local_synchronization=True)
        if rank % 8 < groups:
            dist.all_reduce(sim.empty(2**26), group=group)

    options = {"topology": sim.Topology.preset("ethernet", 2), "device": "meta"}
    folded = sim.run(program, 16, args=(8,), fold=(1, 2, 8), **options)
    assert folded.time == pytest.approx(8 * sim.run(program, 16, args=(1,), **options).time, 0.01)


@pytest.mark.parametrize("imbalance", [1, 2.5])
def test_experts_with_a_busy_rank(imbalance):
    def program(rank):
        config = replace(CONFIG, layers=1, experts=16, imbalance=imbalance)
        model = Llama(config, ep=dist.group.WORLD)
        model(sim.zeros(1, 1024, dtype=sim.int64)).sum().backward()

    folded, whole = both(program, (1, 16))
    assert folded.time == pytest.approx(whole.time, rel=0.005)
    assert folded.traffic().sum() == pytest.approx(whole.traffic().sum(), rel=0.01)


def test_only_one_rank_of_each_stage_runs_and_the_run_is_the_whole_worlds(tmp_path):
    def program(rank):
        x = sim.empty(1000 * (1 + rank // 8192))
        dist.all_reduce(sim.empty(2**20))
        return rank, len(x)

    run = sim.run(program, 16384, device="meta", fold=(2, 8192))
    assert run.world_size == len(run.results) == len(run.peak_memory) == 16384
    assert run.results[8191:8193] == [(0, 1000), (8192, 2000)]
    assert {row["rank"] for row in run.calls} == {0, 8192}
    assert sum(row["bytes"] for row in run.pairs) == pytest.approx(2 * 16383 * 2**22, rel=1e-3)
    assert "16,384" in run.summary().split("all_reduce")[1]
    assert "only ranks 0, 8192 were simulated" in run.summary()
    run.save(tmp_path / "run")
    for again in (sim.load_run(tmp_path / "run"), pickle.loads(pickle.dumps(run))):
        assert again.summary() == run.summary()


def test_absent_ranks_bring_their_representatives_values():
    def program(rank):
        x, names, first = np.array([1.0 + rank // 3]), [None] * 6, [f"from {rank}"]
        dist.all_reduce(x)
        dist.all_gather_object(names, rank // 3)
        dist.broadcast_object_list(first, src=3)
        return x[0], names, first

    folded, whole = both(program, (2, 3))
    assert folded.results == whole.results == [(9, [0, 0, 0, 1, 1, 1], ["from 3"])] * 6


@pytest.mark.parametrize("struck", [0, 5, 14])
@pytest.mark.slow
def test_a_straggler_is_a_class_of_its_own_and_holds_up_the_rest(struck):
    shape = 2, 4, 1, 2
    slow = [faults.Straggler(struck, 3)]
    folded, whole = both(train, shape, shape, 0, faults=slow)
    assert folded.time == pytest.approx(whole.time, rel=0.005)
    assert folded.step.compute == pytest.approx(whole.step.compute, rel=0.005)
    assert struck in {row["rank"] for row in folded.calls}
    assert len({row["rank"] for row in folded.calls}) == 8


def ring(rank):
    ops = [dist.P2POp(dist.isend, sim.empty(2**20), (rank + 1) % 16)]
    ops += [dist.P2POp(dist.irecv, sim.empty(2**20), (rank - 1) % 16)]
    works = dist.batch_isend_irecv(ops)
    for work in works:
        work.wait()
    return works[1].source_rank()


def test_a_ring_goes_at_the_pace_of_its_slowest_hop():
    folded, whole = both(ring, (1, 16))
    assert folded.time == pytest.approx(whole.time)
    assert folded.results[0] == 15
    assert (folded.traffic() == whole.traffic()).all()


@pytest.mark.parametrize(
    ("program", "options", "error", "words"),
    [
        (ring, {"fold": 16}, TypeError, r"such as \(1, 16\)"),
        (ring, {"fold": (2, 4)}, InvalidWorldSize, "does not fit 16 ranks"),
        (ring, {"device": "cpu"}, ValueError, "needs device='meta'"),
        (ring, {"faults": [faults.CutLink(0, 1)]}, NotSupported, "only the faults of ranks"),
        (ring, {"faults": [faults.Straggler(3, 2)]}, NotSupported, "do not pair off"),
        (lambda rank: dist.recv(sim.empty(1)), {}, NotSupported, "from any rank"),
        (lambda rank: dist.broadcast(sim.empty(1), 3), {}, NotSupported, "root, rank 3"),
        (lambda rank: dist.barrier(dist.new_group([0, 1, 5])), {}, NotSupported, "along the axes"),
        (lambda rank: dist.send(sim.empty(1), 1), {}, Deadlock, "The run is folded"),
    ],
)
def test_what_cannot_be_folded_says_why(program, options, error, words):
    with pytest.raises(error, match=words):
        sim.run(program, 16, **{"device": "meta", "fold": (1, 16)} | options)


@pytest.mark.parametrize(("preset", "is_noted"), [("dgx-1", True), ("pcie", False)])
def test_folding_on_unequal_links_leaves_a_note(preset, is_noted):
    options = {"topology": sim.Topology.preset(preset), "device": "meta", "fold": (1, 8)}
    run = sim.run(lambda rank: dist.barrier(), 8, **options)
    assert any("not quite equal" in note for note in run.notes) == is_noted
