"""A ZeRO-3 step of a large GPT, and DTensor ops, on shapes: `python benchmarks/parallel.py`."""

import operator
import time
import timeit
from functools import partial

from report import report
from workloads import peak_memory

import simulators as sim
from lab.examples.models import GPT, GPT_7B
from simulators import optim, parallel

RANKS = 64


def step(rank):
    precision = parallel.MixedPrecision(sim.bfloat16)
    model = parallel.FullyShardedDataParallel(GPT(GPT_7B), mixed_precision=precision)
    optimizer = optim.AdamW(model.parameters())
    text = sim.randint(GPT_7B.vocabulary, (1, GPT_7B.context + 1))
    GPT.loss(model(text[:, :-1]), text[:, 1:]).backward()
    optimizer.step()


def dtensor_over_plain(rank, op, placements, tracked):
    """Return the time of an op on DTensors that needs no collective, over that on their blocks."""
    mesh = parallel.init_device_mesh("cpu", (2, 2))
    whole = sim.empty(1024, 1024, requires_grad=tracked)
    spread = [parallel.distribute_tensor(whole, mesh, p, src_data_rank=None) for p in placements]
    plain = [x.to_local().detach().requires_grad_(tracked) for x in spread]
    if rank:
        return None
    # The two take turns, so that a busy machine slows both.
    calls = partial(op, *spread), partial(op, *plain)
    times = [[timeit.timeit(call, number=200) for call in calls] for _ in range(30)]
    return min(ours for ours, _ in times) / min(theirs for _, theirs in times)


ROWS, COLUMNS = [parallel.Shard(0), parallel.Replicate()], [parallel.Replicate(), parallel.Shard(1)]
DTENSOR_OPS = {
    "a + b": (operator.add, [ROWS, ROWS]),
    "a * 2": (lambda a: a * 2, [ROWS]),
    "a.relu()": (sim.relu, [ROWS]),
    "a @ b": (operator.matmul, [ROWS, COLUMNS]),
    "F.linear(a, b)": (sim.nn.functional.linear, [ROWS, [parallel.Replicate(), parallel.Shard(0)]]),
    "a.sum(0)": (lambda a: a.sum(0), [ROWS]),
    "a.T": (lambda a: a.T, [ROWS]),
}

if __name__ == "__main__":
    start, busy = time.perf_counter(), time.process_time()
    run = sim.run(step, RANKS, device="meta")
    seconds, busy = time.perf_counter() - start, time.process_time() - busy
    work = f"build and one ZeRO-3 step of GPT_7B, {RANKS} ranks"
    report(f"{work}: time", seconds, "s", at_most=30)
    report(f"{work}: memory", peak_memory() / 1e9, "GB", at_most=1)
    print(f"  ({busy:.3g} s of CPU time; each GPU holds {max(run.peak_memory) / 1e9:.3g} GB)")
    for name, (op, placements) in DTENSOR_OPS.items():
        for tracked in False, True:
            run = sim.run(dtensor_over_plain, 4, args=(op, placements, tracked), device="meta")
            work = f"DTensor {name} on shapes{', with autograd' * tracked}, over the plain op"
            report(work, run.results[0], "times", at_most=3)
