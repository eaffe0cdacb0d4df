import inspect
import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import simulators as sim
from simulators import dist, errors, faults

SCRIPT = Path(__file__).with_name("rest_of_dist.py")
PROGRAM = runpy.run_path(str(SCRIPT))["program"]
NEW = [
    "gather_object",
    "scatter_object_list",
    "send_object_list",
    "recv_object_list",
    "monitored_barrier",
    "new_subgroups",
    "new_subgroups_by_enumeration",
]


def on_the_lab(rank):
    return PROGRAM(rank, dist)


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
def test_objects_of_unequal_sizes_arrive(size):
    run = sim.run(on_the_lab, size)
    assert not run.warnings
    assert run.results[-1]["gathered"] == [{"rank": r, "text": "x" * 50 * r} for r in range(size)]
    for rank, seen in enumerate(run.results):
        assert seen["scattered"] == [list(range(7 * rank)), "untouched"]
        assert rank == 0 or seen["received"] == [0, ["to", rank, None]]
        assert seen["enumerated"][0] == (sorted({0, size - 1}) if rank in (0, size - 1) else None)


@pytest.mark.slow
def test_results_and_signatures_are_those_of_gloo(tmp_path):
    theirs = pytest.importorskip("torch.distributed")
    for name in NEW:
        ours = inspect.signature(getattr(dist, name)).parameters.values()
        expected = list(inspect.signature(getattr(theirs, name)).parameters)
        assert [p.name for p in ours if p.kind != p.KEYWORD_ONLY] == expected
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=4"]
    subprocess.run([*launcher, SCRIPT, tmp_path], check=True, timeout=300)
    on_gloo = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    assert sim.run(on_the_lab, 4).results == on_gloo


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tcp", "dask"])
def test_other_backends_agree(backend):
    here, there = sim.run(on_the_lab, 4), sim.run(on_the_lab, 4, backend=backend)
    assert (there.results, there.time) == (here.results, here.time)


def test_objects_and_plain_messages_never_meet():
    def program(rank):
        if rank:
            sim.compute(rank)
            dist.send_object_list([f"from {rank}"], dst=0)
            return dist.send(np.array([rank, rank]), dst=0)  # which looks just like the sizes
        plain = np.zeros((2, 2), int)
        works, objects, heard = [dist.irecv(row) for row in plain], [None], []
        for _ in range(2):
            heard.append((dist.recv_object_list(objects), objects[0]))
        for work in works:
            work.wait()
        return heard, plain.tolist()

    assert sim.run(program, 3).results[0] == ([(1, "from 1"), (2, "from 2")], [[1, 1], [2, 2]])


def test_simultaneous_senders_are_taken_one_after_the_other():
    def program(rank):
        if rank:
            return dist.send_object_list(["x" * rank], dst=0)
        return [(dist.recv_object_list(got := [None]), got[0]) for _ in range(4)]

    assert sim.run(program, 5).results[0] == [(rank, "x" * rank) for rank in range(1, 5)]


def test_a_hang_names_the_users_call():
    def program(rank):
        dist.recv(np.zeros(2, int), src=1) if rank == 0 else dist.send_object_list([1], dst=0)

    with pytest.raises(errors.Deadlock, match="Only a recv_object_list") as caught:
        sim.run(program, 2)
    assert "send_object_list to rank 0 at" in str(caught.value)
    assert "(sizes)" not in str(caught.value)


def test_a_list_of_another_length_is_refused_and_the_next_is_not_spoilt():
    def program(rank):
        if rank == 0:
            return [dist.send_object_list(each, dst=1) for each in ([1, 2], [3])]
        with pytest.raises(errors.SizeMismatch, match="rank 0 sends 2"):
            dist.recv_object_list([None], src=0)
        dist.recv_object_list(got := [None], src=0)
        return got

    assert sim.run(program, 2).results[1] == [3]


@pytest.mark.parametrize("nth", [0, 1])
def test_a_damaged_pickle_is_never_opened(nth):
    def program(rank):
        dist.recv_object_list([None], src=0) if rank else dist.send_object_list(["abc"], dst=1)

    with pytest.raises(errors.ChecksumMismatch, match="_object_list"):
        sim.run(program, 2, faults=[faults.BitFlip(0, 1, nth=nth)])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: dist.gather_object(1, None), errors.InvalidBuffer, "object_gather_list must"),
        (lambda: dist.gather_object(1, [0, 0]), errors.InvalidBuffer, "only the root"),
        (lambda: dist.scatter_object_list([], [1, 2]), errors.SizeMismatch, "output_list has 0"),
        (lambda: dist.scatter_object_list([0], [1]), errors.SizeMismatch, "input_list has 1"),
        (lambda: dist.send_object_list([1], dist.get_rank()), errors.SelfSend, "itself"),
        (lambda: dist.new_subgroups(3), errors.InvalidWorldSize, "2 ranks into groups of 3"),
        (lambda: dist.new_subgroups(0), errors.InvalidWorldSize, "groups of 0"),
        (lambda: dist.new_subgroups_by_enumeration([]), errors.InvalidWorldSize, "no groups"),
        (lambda: dist.new_subgroups_by_enumeration([[0], [0, 1]]), errors.RankError, "0 in two"),
        (lambda: dist.new_subgroups_by_enumeration([0, 1]), TypeError, "list of ranks"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        sim.run(lambda rank: call(), 2)


def test_subgroups_are_nodes_by_default():
    def program(rank):
        return dist.get_process_group_ranks(dist.new_subgroups()[0])

    run = sim.run(program, 6, topology=sim.Topology.cluster(2, 3))
    assert run.results == [[0, 1, 2]] * 3 + [[3, 4, 5]] * 3


def test_a_rank_that_makes_no_subgroups_is_named():
    with pytest.raises(errors.RankError, match=r"new_subgroups #1 .* not called by rank 1"):
        sim.run(lambda rank: rank or dist.new_subgroups(1), 2)


@pytest.mark.parametrize(("wait_all_ranks", "named"), [(False, (2,)), (True, (2, 4))])
def test_a_monitored_barrier_names_the_late_from_the_first_ranks_arrival(wait_all_ranks, named):
    def program(rank):
        sim.compute([10, 0, 20, 14, 30][rank])
        try:
            dist.monitored_barrier(timeout=5, wait_all_ranks=wait_all_ranks)
        except errors.Timeout as error:
            return sim.now(), error.ranks, "failed to pass the monitored barrier" in str(error)
        except errors.LockPoisoned:
            return "late"

    heard = (15, named, True)
    assert sim.run(program, 5).results == [heard, heard, "late", heard, "late"]


def test_a_monitored_barrier_names_a_frozen_or_a_dead_rank():
    def program(rank):
        dist.monitored_barrier(timeout="3 s")

    frozen = sim.run(program, 3, faults=[faults.Freeze(1)], check=False)
    assert (type(frozen.error), frozen.error.ranks, frozen.time) == (errors.Timeout, (1,), 3)
    dead = sim.run(program, 3, faults=[faults.Crash(2)], check=False)
    assert (type(dead.error), dead.error.ranks) == (errors.ChannelClosed, (2,))


def test_a_monitored_barrier_does_not_meet_a_plain_one():
    with pytest.raises(errors.CollectiveMismatch, match=r"monitored_barrier\(\)"):
        sim.run(lambda rank: dist.barrier() if rank else dist.monitored_barrier(), 2)
