import numpy as np
import pytest

import lab
import simulators as sim
from simulators import dist, errors, faults

NAMES = [
    name for name in faults.__all__ if not name.endswith(("Fault", "OnCall", "OnMessage", "OnFile"))
]
SLOW = sim.Topology.switch(3, bandwidth=1000, latency=0)
counter = [0]


def staggered(rank, steps=2):
    """Rank r computes for r + 1 seconds, so the first broadcast starts at 3 s."""
    for _ in range(steps):
        sim.compute(rank + 1)
        dist.broadcast(x := np.full(125, 1.0), 0, algorithm="direct")
        sim.record(total=x.sum())


def turned(injector, **values):
    for name, value in values.items():
        injector.controls[name].value = value
    return injector


def click(injector, **what):
    injector._scene_widget._handle_custom_msg(what, [])
    return injector.controls["target"].value


def facts(run):
    return repr((run.time, run.error, run.crashed, run.calls, run.spans, run.metrics, run.faults))


def by_rank(injector):
    return {who: words for who, *words in injector._scene["spread"]["ranks"]}


@pytest.fixture(scope="module")
def injector():
    return lab.FaultInjector(args=[4])


def test_every_kind_of_fault_is_on_offer(injector):
    assert list(injector.controls["fault"].options) == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_each_fault_fires_as_offered_and_the_printed_python_repeats_it(injector, name):
    turned(injector, fault=name, checksums=name == "NaN")
    assert injector.faulty.faults[0]["start"] is not None
    assert injector.faulty.faults[0]["fault"].startswith(name)
    exec(injector.code, repeated := {})
    assert facts(repeated["faulty"]) == facts(injector.faulty) != facts(injector.healthy)
    assert facts(repeated["healthy"]) == facts(injector.healthy)
    assert isinstance(injector.faulty.error, errors.ChecksumMismatch) == (name == "NaN")


def test_the_python_calls_things_what_the_user_calls_them():
    def job(rank, data, steps):
        staggered(rank, steps + len(data))

    samples, machine = np.ones(1), sim.Topology.cluster(2, 2)
    made = lab.FaultInjector(job, 3, args=(samples, 1), topology=machine, fault="Straggler")
    turned(made, target=(2,), at="1 s", size=3, duration="2 s")
    assert "faults.Straggler(2, slowdown=3, at='1 s', duration='2 s')" in made.code
    exec(made.code, repeated := {"job": job, "samples": samples, "machine": machine})
    assert facts(repeated["faulty"]) == facts(made.faulty)
    nameless = lab.FaultInjector(job, 2, args=(np.ones(1), 1), topology=sim.Topology.cluster(2, 1))
    assert "# First set arg0, topology to" in nameless.code


@pytest.mark.parametrize(
    "make", ["switch(4, '3 Gb/s', 0)", "full(4)", "torus((2, 3))", "preset('pcie', 2)"]
)
def test_a_topology_without_a_name_is_written_out(make):
    made = lab.FaultInjector(staggered, topology=eval(f"sim.Topology.{make}"))
    exec(made.code, repeated := {"staggered": staggered})
    assert repeated["faulty"].topology == made.healthy.topology


def test_it_tells_what_a_rank_raised_from_what_it_would_have():
    made = turned(lab.FaultInjector(staggered, 3, topology=SLOW), target=(1,), at="400 ms")
    assert by_rank(made) == {
        "rank 1": ["at 400 ms: the fault struck it", "crashed at 400 ms"],
        "rank 0": ["at 1 s: its broadcast failed", "raised ChannelClosed at 1 s, ending the run"],
        "rank 2": ["not before the run ended", "would raise ChannelClosed at 3 s"],
    }
    turned(made, fault="KernelFailure")
    assert by_rank(made)["ranks 0, 2"][1] == "would be left waiting for rank 1 (Deadlock)"


def test_the_second_run_keeps_the_ranks_apart_too():
    def job(rank):
        counter[0] += 1
        sim.compute(counter[0] + rank)
        dist.barrier()

    made = turned(lab.FaultInjector(job, 3), target=(1,), at="0 s")
    assert by_rank(made)["rank 2"][1] == "would raise ChannelClosed at 3 s"
    assert counter == [0]


def test_a_straggler_reaches_the_others_when_they_should_have_gone_on():
    made = lab.FaultInjector(staggered, 3, topology=SLOW, fault="Straggler")
    turned(made, target=(2,), at="0 s", size=2)
    assert by_rank(made)["ranks 0-1"] == ["at 5 s: its broadcast was held up", "finished"]
    assert made._scene["spread"]["costs"][0] == ["time", "10 s", "16 s (+60.0%)"]
    turned(made, target=(0,))  # it has two seconds to spare
    assert by_rank(made)["ranks 1-2"] == ["no", "finished"]


def test_corruption_reaches_only_those_downstream():
    made = lab.FaultInjector(staggered, 3, topology=SLOW, fault="NaN")
    turned(made, target=(0, 2), nth=1)
    assert by_rank(made) == {
        "rank 2": ["at 10 s: it got corrupted numbers", "finished"],
        "ranks 0-1": ["no", "finished"],
    }
    assert made.controls["nth"].max == 2
    assert "never fired: rank 0 made 2 transfers to rank 2" in repr(turned(made, nth=2))


def test_survivors_that_catch_the_error_finish():
    def job(rank):
        try:
            staggered(rank)
        except errors.ChannelClosed as error:
            dist.shrink_group(error.ranks)

    made = turned(lab.FaultInjector(job, 2), at="0 s")
    assert by_rank(made)["rank 0"][1] == "caught ChannelClosed, and finished"


def test_clicks_aim_the_fault():
    made = lab.FaultInjector(staggered, 3, topology=sim.Topology.switch(4))
    assert click(made, rank=2) == (2,) == click(made, rank=3)  # which takes no part
    assert made.faulty.crashed == [2]
    turned(made, fault="CutLink")
    assert click(made, edge=2) == (2, "switch")
    assert (
        made._scene["targets"]["edges"]
        == [2]
        == [made._scene["network"]["damage"]["lines"][0]["edge"]]
    )
    turned(made, fault="Drop")
    assert [click(made, rank=0), click(made, rank=0), click(made, edge=2)] == [
        (0, 1),
        (0, 2),
        (0, 2),
    ]
    assert made._scene["targets"]["edges"] == [0, 2]
    turned(made, fault="Partition", target=((0,),))
    assert click(made, rank=2) == ((0, 2),)


def test_a_refused_fault_says_why_and_the_next_one_works():
    made = lab.FaultInjector(staggered, 3, fault="Partition")
    click(made, rank=2)
    assert made.faulty is None
    assert "leaves nobody on the other side" in repr(made)
    assert made.figure().axes
    click(made, rank=0)
    assert isinstance(made.faulty.error, errors.NoConnection)


def test_a_timeout_leaves_most_of_the_axis_to_the_run(injector):
    ax = turned(injector, fault="Freeze").figure().axes[0]
    assert injector.faulty.time > 600
    share = (ax.transData + ax.transAxes.inverted()).transform((injector.healthy.time, 0))[0]
    assert 0.8 < share < 0.95


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"world_size": 65}, ValueError, "2 to 64 ranks"),
        ({"fault": "crash"}, ValueError, "Did you mean 'Crash'"),
        ({"program": 3}, TypeError, "the function itself"),
        ({"args": 3}, TypeError, "args must be a tuple"),
        ({"topology": "ring"}, TypeError, "must be a sim.Topology"),
        ({"program": lambda rank: 1 / 0}, ZeroDivisionError, "works without faults"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        lab.FaultInjector(**arguments)


def test_a_program_that_does_nothing_takes_every_fault():
    made = lab.FaultInjector(lambda rank: None, 2)
    for name in NAMES:
        assert repr(turned(made, fault=name)).startswith(f"<FaultInjector: {name}(")
