"""A tape's replay against the code that it was captured from."""

import pytest

import simulators as sim
from simulators import dist, parallel
from simulators.errors import NotSupported
from simulators.models import Llama, LlamaConfig

H100 = sim.Topology.preset("dgx-h100")


def passes(rank, shape, config, is_taped):
    cp, tp = map(parallel.init_device_mesh("meta", shape).get_group, (0, 1))
    model = Llama(config, tp=tp, cp=cp, sequence_parallel=True).to(sim.bfloat16)
    tokens = sim.zeros(1, 4096 // cp.size(), dtype=sim.int64)

    def one():
        model.loss(model(tokens), tokens).backward()
        model.zero_grad()

    one()
    if is_taped:
        with sim.capture() as tape:
            one()
        one = tape.replay
    dist.barrier()
    start = sim.now()
    for _ in range(3):
        one()
    return sim.now() - start


@pytest.mark.parametrize("op_costs", ["roofline", "measured"])
@pytest.mark.parametrize(("shape", "width"), [((1, 1), 4096), ((2, 2), 4096), ((1, 2), 256)])
def test_a_replay_costs_what_the_code_costs(shape, width, op_costs):
    """The narrow model waits for its launches, and ring attention has async calls."""
    config = LlamaConfig(vocabulary=8192, layers=1, width=width, heads=8, ffn_width=3 * width)
    options = {"topology": H100, "device": "meta", "op_costs": op_costs}
    taped, real = (
        sim.run(passes, shape[0] * shape[1], args=(shape, config, how), **options)
        for how in (True, False)
    )
    assert taped.results == pytest.approx(real.results, rel=0.01)
    assert taped.peak_memory == pytest.approx(real.peak_memory, rel=0.01)
    assert (taped.traffic() == real.traffic()).all()


def test_overlap_hides_a_collective_behind_the_longer_neighbour():
    def program(rank):
        x = sim.empty(2**26)
        with sim.capture() as tape:
            sim.compute("1 ms")
            dist.all_reduce(x)
            sim.compute("9 ms")
        times = [sim.now()]
        for each in (tape, tape.overlapped("all_reduce")):
            each.replay()
            times.append(sim.now())
        return times[1] - times[0], times[2] - times[1]

    plain, overlapped = sim.run(program, 8, topology=H100, device="meta").results[0]
    assert plain == pytest.approx(0.010 + sim.estimate("all_reduce", 2**28, H100))
    assert overlapped == pytest.approx(0.010)


def test_a_run_with_values_cannot_capture():
    def program(rank):
        with sim.capture():
            pass

    with pytest.raises(NotSupported, match="device='meta'"):
        sim.run(program, 1)
