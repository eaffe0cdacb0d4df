"""Points, stages, hidden checks, and the budgets that a class is graded on."""

import re

import numpy as np
import pytest

import simulators as sim
from lab.exercises import exercise
from simulators import dist, nn, optim

NETWORK = sim.Topology.switch(2, bandwidth="1 GB/s", latency=0)


@exercise("Count", hint="", points=10)
def staged(attempt):
    attempt.require(attempt.answer >= 1, "Below 1.\nMore words.")
    attempt.award(2.5, "one")
    if attempt.hidden:
        attempt.require(attempt.answer != 4, "Not 4.")
    attempt.award(3, "two")
    attempt.require(attempt.answer >= 3, "Below 3.")


@pytest.mark.parametrize(
    ("answer", "hidden", "points", "heading"),
    [
        (..., False, 0, "○ Unanswered: Count (0 of 10 points)"),
        (0, False, 0, "✗ Not yet: Count (0 of 10 points)"),
        (2, False, 5.5, "✗ Not yet: Count (5.5 of 10 points, for one, two)"),
        (4, False, 10, "✓ Passed: Count (10 of 10 points)"),
        (4, True, 2.5, "✗ Not yet: Count (2.5 of 10 points, for one)"),
    ],
)
def test_an_answer_keeps_the_points_of_the_stages_that_it_passed(answer, hidden, points, heading):
    verdict = staged.check(answer, hidden=hidden)
    assert (verdict.points, verdict.out_of, repr(verdict).splitlines()[0]) == (points, 10, heading)


def test_a_pass_says_whether_hidden_checks_are_still_to_come():
    assert "hidden checks" in staged.check(5).message
    assert staged.check(5, hidden=True).message == ""
    assert staged.check(0).mistake == "Below 1."


@pytest.mark.parametrize("points", [-1, float("nan"), "3", True, None])
def test_points_are_a_number(points):
    with pytest.raises(ValueError, match="Points are a number"):
        exercise("A", hint="", points=points)(print)


def test_a_checker_cannot_award_more_than_there_is():
    verdict = exercise("A", hint="")(lambda attempt: attempt.award(2, "all")).check(1)
    assert (verdict.points, "larger points=" in verdict.message) == (0, True)


def judged(program, limit, *args, **options):
    def checker(attempt):
        attempt.run(program, 2, topology=NETWORK)
        getattr(attempt, limit)(*args, **options)

    return exercise("A", hint="")(checker).check(1)


def overlapping(seconds):
    """A transfer of 1 ms, behind so much compute. Rank 1 is 5 ms late, which is not exposed."""

    def program(rank):
        sim.compute(5e-3 * rank)
        dist.barrier()
        work = (dist.irecv if rank else dist.isend)(np.zeros(10**6, "uint8"), 1 - rank)
        sim.compute(seconds)
        work.wait()

    return program


def test_exposed_communication_is_what_compute_does_not_hide():
    assert judged(overlapping(1e-3), "limit_exposed", 0)
    assert judged(overlapping(0.25e-3), "limit_exposed", "750 us")
    verdict = judged(overlapping(0.25e-3), "limit_exposed", "749 us", advice="Start sooner.")
    assert re.fullmatch(r"(?s)It left 750 µs .* budget of 749 µs.*Start sooner.", verdict.message)


def test_memory_is_that_of_the_fullest_rank_at_its_peak():
    def program(rank):
        model = nn.Linear(500, 500 * rank + 1, bias=False)
        return sim.zeros(100).shape, model.weight.shape

    assert judged(program, "limit_memory", "1.01 MB")
    verdict = judged(program, "limit_memory", "1 MB")
    assert re.search(r"rank 1 held:\s+1.002 MB of parameters", verdict.message)
    assert verdict.mistake == "Over the budget for memory."


def test_a_budget_for_a_step_leaves_out_the_start():
    def train(rank):
        model = nn.Linear(2, 2)
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        dist.broadcast(np.zeros(10**6), src=0)
        for _ in range(3):
            model(sim.ones(2)).sum().backward()
            dist.broadcast(np.zeros(10**6, "uint8"), src=0)
            optimizer.step()

    for limit in ("limit_time", "limit_exposed"):
        assert judged(train, limit, "1.2 ms", per_step=True)
        verdict = judged(train, limit, "0.9 ms", per_step=True)
        assert re.search(r"last step.*\s+1 ms communicating.* 1 call of broadcast", verdict.message)
        assert "8 MB" not in verdict.message
    assert "no training step" in judged(overlapping(0), "limit_time", 1, per_step=True).message


@pytest.mark.slow
def test_an_answer_can_use_mpi4py():
    def total(value):
        from mpi4py import MPI

        return MPI.COMM_WORLD.allreduce(value)

    @exercise("Total", hint="")
    def summing(attempt):
        attempt.run_mpi(lambda rank: attempt.answer(rank + 1), 3)
        attempt.expect([6] * 3)

    assert summing.check(total)
    assert summing.check(lambda value: value).status == "wrong"
