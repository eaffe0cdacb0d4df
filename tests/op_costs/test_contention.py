"""Compute that overlaps a collective, against the closed form."""

import pytest

import simulators as sim
from simulators import dist
from simulators.op_costs.figures import job_figures

H100 = sim.Topology.preset("dgx-h100")


def program(rank, products, elements):
    a, x = sim.empty(8192, 8192, dtype=sim.bfloat16), sim.empty(elements)
    a @ a
    dist.barrier()
    start, work = sim.now(), dist.all_reduce(x, async_op=True)
    for _ in range(products):
        a @ a
    work.wait()
    a @ a
    return sim.now() - start


def seconds(products, elements, op_costs="measured"):
    options = {"topology": H100, "device": "meta", "op_costs": op_costs}
    return sim.run(program, 8, args=(products, elements), **options).results[0]


def test_hidden_communication_costs_a_share_of_its_time():
    alone = sim.estimate("all_reduce", 2**30, H100)
    lost = seconds(10, 2**28) - seconds(10, 1)
    assert lost == pytest.approx(job_figures().contention * alone, rel=0.05)
    assert lost > 0


def test_kernels_that_end_long_before_the_collective_lose_nothing():
    assert seconds(1, 2**30) == pytest.approx(seconds(0, 2**30))


def test_the_roofline_has_no_contention():
    assert seconds(10, 2**28, "roofline") == pytest.approx(seconds(10, 1, "roofline"))
