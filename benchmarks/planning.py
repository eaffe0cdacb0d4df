"""How long the planner takes: `python benchmarks/planning.py [small large search]`."""

import resource
import sys
import time
from tempfile import TemporaryDirectory

from report import report

import lab
import simulators as sim
from simulators.planning import Layout, Transformer, search, simulate_step


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def h100s(gpus):
    return sim.Topology.preset("dgx-h100", gpus // 8)


def small():
    model, layout = Transformer.preset("llama3-8b"), Layout(sharding="zero3", global_batch=128)
    _, seconds = timed(lambda: simulate_step(model, layout, h100s(64)))
    report("Llama 3 8B on 64 GPUs", seconds, "s", at_most=3)


def large():
    model, tuned = Transformer.preset("llama3-405b"), {"sequence_parallel": True, "fused": True}
    layout = Layout(tp=8, pp=16, virtual_stages=8, global_batch=2048, sharding="zero2", **tuned)
    step, seconds = timed(lambda: simulate_step(model, layout, h100s(16_384)))
    report("Llama 3 405B on 16,384 GPUs", seconds, "s", at_most=60)
    with TemporaryDirectory() as folder:
        _, seconds = timed(lambda: lab.Dashboard(step.run).save_html(f"{folder}/step.html"))
    report("  its dashboard, as a page", seconds, "s", at_most=30)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    report("  the memory of both", peak / 1e9, "GB", at_most=2)


def searching():
    model = Transformer.preset("llama3-70b")
    for batch, fused in (512, True), (1024, False):
        ranking, seconds = timed(lambda: search(model, h100s(512), batch, fused=fused))  # noqa: B023
        work = f"Llama 3 70B on 512 GPUs, batch {batch}: a search of {ranking.candidates} layouts"
        report(work, seconds, "s", at_most=120)


if __name__ == "__main__":
    parts = {"small": small, "large": large, "search": searching}
    for name in sys.argv[1:] or parts:
        parts[name]()
