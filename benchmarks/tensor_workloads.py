"""One side of a benchmark of tensors, in a process of its own, so that it shares no heap.

`tensor_workloads.py step LIBRARY MODEL OPTIMIZER` prints the seconds of a training step,
`tensor_workloads.py tiny LIBRARY DEVICE` the CPU seconds of a step of the tiny MLP, and
`tensor_workloads.py shapes` the seconds and peak bytes of the 7B GPT on "meta".
"""

import importlib
import statistics
import sys
import time

import numpy as np
from threadpoolctl import threadpool_limits
from workloads import peak_memory

MODELS = {"simulators": "lab.examples.models", "torch": "peers.torch_models"}
STEPS = {"mlp": 200, "gpt": 20}


def training_step(library, name, optimizer):
    """A function that takes one step, on a new batch so that no gradient dwindles to nothing."""
    T, models = map(importlib.import_module, (library, MODELS[library]))
    stream = np.random.default_rng(0)
    if name == "mlp":
        model = models.MLP(784, 512, 512, 10)
        inputs = stream.standard_normal((256, 128, 784), "float32")
        targets = stream.integers(10, size=(256, 128))
    else:
        model = models.GPT()
        inputs, targets = stream.integers(256, size=(2, 256, 16, 64))
    batches = zip(map(T.from_numpy, inputs), map(T.from_numpy, targets), strict=True)
    optimizer = getattr(T.optim, optimizer)(model.parameters(), lr=1e-3)

    def step():
        x, y = next(batches)
        optimizer.zero_grad()
        T.nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten()).backward()
        optimizer.step()

    return step


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def step(library, name, optimizer):
    """The median, after five steps to warm up."""
    work = training_step(library, name, optimizer)
    if library == "torch":
        sys.modules["torch"].set_num_threads(1)
    with threadpool_limits(1):
        return [statistics.median([timed(work) for _ in range(5 + STEPS[name])][5:])]


def tiny(library, device):
    """A step that is nearly all overhead. The lab's runs on a rank, which counts time and memory.

    It is the median of ten rounds of 100 steps, after one round to warm up.
    """
    T, models = map(importlib.import_module, (library, MODELS[library]))

    def program(rank):
        model = models.MLP(16, 32, 32, 10)
        optimizer = T.optim.AdamW(model.parameters(), lr=1e-3)
        batches = [(T.randn(8, 16), T.randint(10, (8,))) for _ in range(100)]
        rounds = []
        for _ in range(11):
            start = time.process_time()
            for x, y in batches:
                optimizer.zero_grad()
                T.nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
            rounds.append((time.process_time() - start) / len(batches))
        return statistics.median(rounds[1:])

    with threadpool_limits(1):
        if library == "torch":
            T.set_num_threads(1)
            return [program(0)]
        return T.run(program, 1, device=device).results


def shapes():
    """The whole `sim.run`, with the building of the model, and the whole process's memory."""
    sim, models = map(importlib.import_module, ("simulators", MODELS["simulators"]))

    def program(rank):
        model = models.GPT(models.GPT_7B)
        tokens = sim.randint(model.config.vocabulary, (1, model.config.context))
        model.loss(model(tokens), tokens).backward()
        return sum(parameter.grad.numel() for parameter in model.parameters())

    roomy = sim.Topology.switch(1, gpu=sim.GPU(memory="1 TB"))
    start = time.perf_counter()
    run = sim.run(program, 1, topology=roomy, device="meta")
    seconds = time.perf_counter() - start
    assert round(run.results[0], -8) == 7e9
    return seconds, peak_memory()


if __name__ == "__main__":
    print(*{"step": step, "tiny": tiny, "shapes": shapes}[sys.argv[1]](*sys.argv[2:]))
