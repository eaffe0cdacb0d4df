"""One program for the lab and for PyTorch. Under torchrun, it runs on gloo."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np


def program(rank, T, dist, DDP):
    random, seen = np.random.default_rng(rank), {}

    def note(name, x):
        x = x.coalesce()
        seen[name] = [x.indices().tolist(), x.values().tolist()]

    for name, shape, axes in ("rows", (9, 2), 1), ("elements", (4, 3), 2):
        where = np.stack([random.integers(n, size=3 * rank) for n in shape[:axes]])
        x = T.sparse_coo_tensor(where, random.normal(size=(3 * rank, *shape[axes:])), shape)
        work = dist.all_reduce(x, async_op=name == "rows")
        if work:
            work.wait()
        assert x.is_coalesced()
        note(name, x)

    layers = T.nn.Sequential(T.nn.Embedding(30, 3, 0, sparse=True), T.nn.Linear(3, 1)).double()
    for parameter in layers.parameters():
        parameter.data.copy_(T.tensor(random.normal(size=tuple(parameter.shape))))
    model = DDP(layers)
    optimizer = T.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    for step in range(3):
        optimizer.zero_grad(set_to_none=step != 1)
        for block in model.no_sync(), nullcontext():
            with block:
                model(T.tensor(random.integers(30, size=rank + 1))).square().sum().backward()
        note(f"gradient {step}", layers[0].weight.grad)
        optimizer.step()
    return seen | {"weights": [parameter.tolist() for parameter in layers.parameters()]}


if __name__ == "__main__":
    import torch

    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    seen = program(rank, torch, torch.distributed, torch.nn.parallel.DistributedDataParallel)
    (Path(sys.argv[1]) / f"{rank}.json").write_text(json.dumps(seen))
    torch.distributed.destroy_process_group()
