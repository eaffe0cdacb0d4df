"""10,000 small remote procedure calls: `python benchmarks/rpc.py`."""

import statistics
import time

from report import report

import simulators as sim
from simulators import rpc

CALLS, REPEATS = 10_000, 3


def one_by_one(count):
    return [rpc.rpc_sync(0, abs, args=(-n,)) for n in range(count)]


def all_at_once(count):
    return sim.futures.wait_all([rpc.rpc_async(0, abs, args=(-n,)) for n in range(count)])


def with_tensors(count):
    return [int(rpc.rpc_sync(0, sim.neg, args=(sim.tensor([-n]),))) for n in range(count)]


def program(rank, calls, count):
    rpc.init_rpc(f"worker{rank}")
    if rank:
        assert calls(count) == list(range(count))
    rpc.shutdown()


def seconds(calls, callers):
    start = time.perf_counter()
    sim.run(program, callers + 1, args=(calls, CALLS // callers))
    return time.perf_counter() - start


if __name__ == "__main__":
    for name, calls, callers in [
        ("rpc_sync", one_by_one, 1),
        ("rpc_sync on tensors", with_tensors, 1),
        ("rpc_sync from 50 ranks", one_by_one, 50),
        ("rpc_async, all at once", all_at_once, 1),
    ]:
        median = statistics.median(seconds(calls, callers) for _ in range(REPEATS))
        report(f"{CALLS:,} small RPCs: {name}", median, "s", at_most=5)
