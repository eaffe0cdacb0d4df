"""One RPC program for both libraries. As a script, it prints what real PyTorch makes of it."""

import json
import sys

library = rpc = futures = None
TOTAL = {"value": 0}


def add(x, y=0):
    return x + y


def bump(amount):
    TOTAL["value"] += amount
    return rpc.get_worker_info().name


def countdown(n, trail):
    info = rpc.get_worker_info()
    trail = [*trail, info.id]
    return trail if n == 0 else rpc.rpc_sync((info.id + 1) % 3, countdown, args=(n - 1, trail))


def fail(text):
    raise ValueError(text)


def fetch(rref):
    return rref.is_owner(), rref.to_here().tolist()


def scribble(x):
    return x.add_(1).tolist(), x.requires_grad, str(x.dtype).removeprefix("torch.")


def make_reference():
    return rpc.RRef({"made by": rpc.get_worker_info().id})


class Counter:
    def __init__(self, start):
        self.count = start

    def step(self, by=1):
        self.count += by
        return self.count


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__


def tour(rank, using, remote_calls, options=None):
    global library, rpc, futures
    library, rpc, futures = using, remote_calls, using.futures
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=3, rpc_backend_options=options)
    after, before, seen = (rank + 1) % 3, (rank - 1) % 3, {}
    x = library.arange(6).reshape(2, 3) * (rank + 1)
    seen["by name"] = rpc.rpc_sync(f"w{after}", add, (x,), {"y": 2}).tolist()
    seen["by info"] = rpc.rpc_sync(rpc.get_worker_info(f"w{before}"), add, args=(1, 2))
    seen["to itself"] = rpc.rpc_sync(rank, scribble, args=(x.T,)), x.tolist()
    seen["nested"] = rpc.rpc_sync(after, countdown, args=(7, []))
    seen["many"] = futures.wait_all([rpc.rpc_async(i % 3, bump, args=(rank,)) for i in range(9)])
    seen["then"] = rpc.rpc_async(after, add, (4, rank)).then(lambda f: f.value() * 2).wait()
    seen["error"] = outcome(rpc.rpc_sync, after, fail, ("no such row",))
    made = rpc.remote(after, add, args=(x, x))
    seen["owner"] = made.owner().id, made.owner_name(), made.is_owner()
    seen["passed on"] = [rpc.rpc_sync(to, fetch, args=(made,)) for to in range(3)]
    seen["failed remote"] = outcome(rpc.remote(before, fail, args=("x",)).to_here)
    seen["returned"] = rpc.rpc_sync(before, make_reference).to_here()
    counter = rpc.remote(before, Counter, args=(10,))
    seen["proxies"] = [
        counter.rpc_sync().step(),
        counter.rpc_async().step(by=5).wait(),
        counter.remote().step(rank).to_here(),
        outcome(lambda: counter.rpc_sync().missing()),
    ]
    own = rpc.RRef([rank])
    seen["local"] = own.is_owner(), own.local_value()
    rpc.shutdown()
    return json.loads(json.dumps({**seen, "total": TOTAL["value"]}))


def on_pytorch(rank, folder):
    import torch
    from torch.distributed import rpc

    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{folder}/store", _transports=["shm"], _channels=["basic"]
    )
    with open(f"{folder}/{rank}.json", "w") as file:
        json.dump(tour(rank, torch, rpc, options), file)


if __name__ == "__main__":
    import torch.multiprocessing

    torch.multiprocessing.start_processes(on_pytorch, (sys.argv[1],), 3, start_method="fork")
