import re

import numpy as np
import pytest

import simulators as sim
from simulators import dist, errors, faults

BACKENDS = ["simulated", *(pytest.param(b, marks=pytest.mark.slow) for b in ("tcp", "dask"))]
SLOW = sim.Topology.switch(5, "1 kB/s", latency=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_abort_ends_pending_and_later_calls_and_leaves_other_groups(backend):
    def program(rank):
        group, heard = dist.new_group([0, 1, 2, 3]), None
        try:
            if rank == 0:
                sim.compute("2 s")
                group.abort()
            elif rank == 1:
                dist.barrier(group)
            elif rank == 2:
                dist.irecv(np.zeros(1), group=group).wait()
            elif rank == 3:
                sim.compute("5 s")
                dist.send(np.zeros(1), dst=0, group=group)
        except errors.LockPoisoned as error:
            story = r"Rank 0 aborted the group \[0, 1, 2, 3\] at test_abort.*, after 2 s"
            heard = re.search(story, str(error)) and sim.now()
        dist.all_reduce(total := np.ones(1))
        return heard, total[0]

    run = sim.run(program, 5, backend=backend)
    assert run.results == [(None, 5), (2, 5), (2, 5), (5, 5), (None, 5)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_abort_stops_a_transfer_and_spoils_only_its_buffers(backend):
    def program(rank):
        under_way, never_sent = sim.ones(10_000), sim.ones(1)
        work = dist.all_reduce(under_way, async_op=True)
        if rank == 1:
            sim.compute("1 s")
            dist.group.WORLD.abort()
        with pytest.raises(errors.LockPoisoned):
            work.wait()
        with pytest.raises(errors.Poisoned):
            under_way.sum()
        with pytest.raises(errors.LockPoisoned):
            dist.all_reduce(never_sent)
        dist.all_reduce(never_sent, group=dist.new_group())
        return never_sent.item()

    run = sim.run(program, 3, topology=SLOW, backend=backend)
    assert run.results == [3, 3, 3]
    assert run.time == pytest.approx(1, abs=0.1)


def test_who_aborts_need_not_wait_for_its_own_calls():
    def program(rank):
        if rank == 0:
            dist.isend(np.ones(1), dst=1)
            dist.group.WORLD.abort()

    assert [row["status"] for row in sim.run(program, 2).calls] == ["failed", "done"]


def test_survivors_abort_and_shrink_past_a_frozen_rank():
    def program(rank):
        sim.compute("1 s")
        work = dist.barrier(async_op=True)
        if rank == 0:
            sim.compute("3 s")
            dist.group.WORLD.abort()
        with pytest.raises(errors.LockPoisoned):
            work.wait()
        dist.shrink_group([2])
        dist.all_reduce(total := np.ones(1))
        return total[0], round(sim.now())

    with pytest.warns(match="still frozen"):
        run = sim.run(program, 4, faults=[faults.Freeze(2)])
    assert run.results == [(3, 4), (3, 4), None, (3, 4)]


def test_a_group_with_a_dead_member_can_be_aborted():
    def program(rank):
        sim.compute("1 s")
        if rank == 0:
            dist.group.WORLD.abort()
            return
        with pytest.raises(errors.LockPoisoned, match="Rank 0 aborted"):
            dist.recv(np.ones(1), src=0)

    assert sim.run(program, 3, faults=[faults.Crash(2)]).crashed == [2]


def late(rank, changes, **options):
    """Rank 0 waits from 1 s, and rank 1 changes the timeout at 5 s and comes at 100 s."""
    sim.compute(5 if rank else 1)
    if rank:
        dist.group.WORLD.set_timeout(changes)
        sim.compute(95)
    dist.barrier(**options)


@pytest.mark.parametrize("backend", BACKENDS[:2])
@pytest.mark.parametrize(("timeout", "fails_at"), [(2, 5), (7, 8), (50, 51), (200, None)])
def test_a_new_timeout_reaches_a_wait_that_is_under_way(backend, timeout, fails_at):
    run = sim.run(late, 2, args=(timeout,), timeout=10, backend=backend, check=False)
    if fails_at is None:
        assert run.error is None
    else:
        assert (run.error.raised_at, run.error.seconds) == (fails_at, timeout)


def test_a_calls_own_timeout_and_other_groups_keep_theirs():
    assert sim.run(lambda rank: late(rank, 2, timeout=30), 2, check=False).time == 31
    other = sim.run(lambda rank: late(rank, 2, group=dist.new_group()), 2, timeout=10, check=False)
    assert other.time == 11


def test_a_new_timeout_holds_for_later_calls_and_survives_shrinking():
    def program(rank):
        if rank == 0:
            dist.group.WORLD.set_timeout("1 h")
        if rank < 2:
            dist.shrink_group([2])
            sim.compute(0 if rank else "30 min")
            dist.barrier()

    assert round(sim.run(program, 3).time) == 1800


def test_only_members_may_and_the_timeout_must_be_positive():
    with pytest.raises(errors.RankError, match="abort on rank 1"):
        sim.run(lambda rank: dist.new_group([0]).abort(), 2)
    with pytest.raises(ValueError, match="positive timeout"):
        sim.run(lambda rank: dist.group.WORLD.set_timeout(0), 2)
