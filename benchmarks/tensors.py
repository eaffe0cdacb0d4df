"""Training beside PyTorch on one thread: `python benchmarks/tensors.py [mlp gpt tiny shapes]`."""

import importlib.util
import sys

import numpy as np
from report import report, skip
from speed import REPEATS, median_of, once


def beside_torch(model, what, optimizers, target):
    if not importlib.util.find_spec("torch"):
        return skip("PyTorch", "pip install torch==2.13.0")
    for optimizer in optimizers:
        # Each ratio is of two runs in a row, since a shared machine's speed drifts.
        pairs = [
            [
                once("tensor_workloads.py", "step", library, model, optimizer)[0]
                for library in ("simulators", "torch")
            ]
            for _ in range(REPEATS)
        ]
        ours, peer = 1e3 * np.median(pairs, axis=0)
        work = f"{what}, {optimizer}: {ours:.3g} ms, PyTorch {peer:.3g} ms"
        report(work, np.median([a / b for a, b in pairs]), "times", at_most=target)
    return None


def mlp():
    beside_torch("mlp", "784-512-512-10 MLP, batch 128", ["SGD", "Adam", "AdamW"], 1.3)


def gpt():
    beside_torch("gpt", "small GPT, 16 × 64 tokens", ["SGD", "AdamW"], 2)


def tiny():
    if not importlib.util.find_spec("torch"):
        return skip("PyTorch", "pip install torch==2.13.0")
    sides = [("simulators", "cpu"), ("torch", "cpu"), ("simulators", "meta")]
    runs = [
        [once("tensor_workloads.py", "tiny", *side)[0] for side in sides] for _ in range(REPEATS)
    ]
    values, peer, meta = 1e3 * np.transpose(runs)
    for what, ours, target in [("AdamW", values, 1.5), ("on shapes alone", meta, 0.42)]:
        work = f"tiny MLP, {what}: {np.median(ours):.3g} ms, PyTorch {np.median(peer):.3g} ms"
        report(work, np.median(ours / peer), "times", at_most=target)
    return None


def shapes():
    seconds, peak = median_of("tensor_workloads.py", "shapes")
    work = "7B GPT on shapes alone, built and run forward and backward"
    report(f"{work}: time", seconds, "s", at_most=0.3)
    report(f"{work}: memory", peak / 1e6, "MB", at_most=200)


if __name__ == "__main__":
    parts = {"mlp": mlp, "gpt": gpt, "tiny": tiny, "shapes": shapes}
    for name in sys.argv[1:] or parts:
        parts[name]()
