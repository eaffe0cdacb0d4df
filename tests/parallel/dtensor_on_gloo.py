"""Runs the cases with PyTorch's DTensor on gloo: `python dtensor_on_gloo.py FOLDER RANK RANKS`.

`outcomes` does the same with either library, so that the test can compare the two.
"""

import itertools
import pickle
import random
import sys
from pathlib import Path

if __package__:
    from .dtensor_cases import CASES, block, options, values
else:
    from dtensor_cases import CASES, block, options, values

MESHES = (4,), (2, 2)
SAME_PLACEMENTS = {
    "mm", "bmm", "dot", "add", "mul", "div", "where", "in place", "plus one", "scaled", "tanh",
    "reciprocal", "gelu", "sum", "sum of rows", "sum kept", "softmax", "T", "permute", "unsqueeze",
}  # fmt: skip
"""The cases whose results have PyTorch's placements, from any that cut evenly on one mesh axis."""


def outcomes(library, kinds, make_mesh, F):
    """Return the blocks of every redistribution, and the results and gradients of the cases."""
    found = {}

    def spread(whole, mesh, placements):
        local = library.tensor(block(whole, mesh, placements))
        sizes = {"shape": whole.shape, "stride": library.tensor(whole).stride()}
        return kinds.DTensor.from_local(local, mesh, placements, **sizes)

    def described(x):
        return repr(x.placements), x.full_tensor().detach().numpy()

    for mesh in [make_mesh("cpu", shape) for shape in MESHES]:
        whole = values((5, 3), 0)
        every = list(itertools.product(options(kinds, 2)[:4], repeat=mesh.ndim))
        for target in [p for p in every if not any(q.is_partial() for q in p)]:
            x = kinds.distribute_tensor(library.tensor(whole), mesh, target)
            found["distribute", repr(target)] = x.to_local().numpy()
            for source in every:
                x = spread(whole, mesh, source).redistribute(mesh, target)
                found["redistribute", repr((source, target))] = x.to_local().numpy()

        for (name, (function, *shapes)), even in itertools.product(CASES.items(), [False, True]):
            if name == "mse" or (even and (name not in SAME_PLACEMENTS or mesh.ndim > 1)):
                continue  # PyTorch's mse_loss is the mean of the blocks' means, even if they differ
            shapes = [[4 * n if even and n > 1 else n for n in shape] for shape in shapes]
            each = [options(kinds, len(shape))[:-1] for shape in shapes]
            trials = [*itertools.product(*[itertools.product(x, repeat=mesh.ndim) for x in each])]
            for trial in trials if even else random.Random(0).sample(trials, 3):
                pairs = enumerate(zip(shapes, trial, strict=True))
                given = [spread(values(s, i), mesh, p).requires_grad_() for i, (s, p) in pairs]
                try:
                    y = function(F, *given)
                    result = described(y)
                    y.square().sum().full_tensor().backward()
                    found[name, repr(trial), even] = [result, *[described(x.grad) for x in given]]
                except RuntimeError:  # PyTorch refuses some uneven views
                    assert library.__name__ == "torch"
    return found


if __name__ == "__main__":
    import torch
    from torch.distributed import device_mesh, tensor

    folder, rank, ranks = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    store = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    found = outcomes(torch, tensor, device_mesh.init_device_mesh, torch.nn.functional)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(found))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
