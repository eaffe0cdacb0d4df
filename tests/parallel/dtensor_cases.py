"""Ops on sharded tensors, written so that they run both on the lab's tensors and on PyTorch's."""

import numpy as np

# A name, and then the function with its operands' shapes. `F` is the library's nn.functional.
CASES = {
    "mm": (lambda F, a, b: a @ b, (5, 7), (7, 3)),
    "mm even": (lambda F, a, b: a.mm(b), (6, 12), (12, 24)),
    "bmm": (lambda F, a, b: a.bmm(b), (3, 2, 5), (3, 5, 4)),
    "batch times matrix": (lambda F, a, b: a @ b, (3, 2, 5), (5, 4)),
    "matrix times batch": (lambda F, a, b: a @ b, (2, 5), (3, 5, 4)),
    "stretched batch": (lambda F, a, b: a @ b, (1, 2, 5), (3, 5, 4)),
    "matrix times vector": (lambda F, a, b: a @ b, (3, 5), (5,)),
    "dot": (lambda F, a, b: a.dot(b), (5,), (5,)),
    "linear": (lambda F, x, w, b: F.linear(x, w, b), (4, 5), (3, 5), (3,)),
    "linear of a vector": (lambda F, x, w: F.linear(x, w), (5,), (3, 5)),
    "linear of batches": (lambda F, x, w, b: F.linear(x, w, b), (2, 3, 5), (3, 5), (3,)),
    "normalize": (lambda F, a: F.normalize(a), (5, 3)),
    "add": (lambda F, a, b: a + b, (5, 3), (5, 3)),
    "sub a row": (lambda F, a, b: a.sub(b, alpha=2), (5, 3), (3,)),
    "mul": (lambda F, a, b: a * b, (5, 3), (5, 3)),
    "mul a column": (lambda F, a, b: a * b, (5, 1), (1, 3)),
    "div": (lambda F, a, b: a / b, (5, 3), (5, 3)),
    "div by keyword": (lambda F, a, b: a.div(other=b), (5, 3), (3,)),
    "where": (lambda F, a, b: a.where(a > b, b), (5, 3), (5, 3)),
    "in place": (lambda F, a, b: a.exp().clone().mul_(b).add_(b).relu_(), (5, 3), (5, 3)),
    "plus one": (lambda F, a: a + 1, (5, 3)),
    "one minus": (lambda F, a: 1 - a, (5, 3)),
    "scaled": (lambda F, a: -a * 3 / 2, (5, 3)),
    "reciprocal": (lambda F, a: 2 / a, (5, 3)),
    "used twice": (lambda F, a: a * a + a, (5, 3)),
    "tanh": (lambda F, a: a.tanh(), (5, 3)),
    "gelu": (lambda F, a: F.gelu(a), (5, 3)),
    "silu in place": (lambda F, a: F.silu(a.tanh() * 1, inplace=True), (5, 3)),
    "mse": (lambda F, a, b: F.mse_loss(a, b), (5, 3), (5, 3)),
    "sum": (lambda F, a: a.sum(), (5, 3)),
    "sum of rows": (lambda F, a: a.sum(0), (5, 3)),
    "sum kept": (lambda F, a: a.sum(-1, keepdim=True), (5, 3)),
    "mean": (lambda F, a: a.mean(), (5, 3)),
    "mean even": (lambda F, a: a.mean(0), (12, 6)),
    "scaled mean": (lambda F, a, b: a.mean(0) * b + b, (12, 6), (6,)),
    "amax": (lambda F, a: a.amax(0), (12, 5)),
    "norm": (lambda F, a: a.norm(), (5, 3)),
    "softmax": (lambda F, a: a.softmax(1), (5, 3)),
    "T": (lambda F, a: a.T, (5, 3)),
    "permute": (lambda F, a: a.permute(2, 0, 1), (2, 5, 3)),
    "flatten": (lambda F, a: a.flatten(0, 1), (12, 2, 3)),
    "reshape": (lambda F, a: a.reshape(len(a) // 2, 1, 2, -1), (6, 5)),
    "unsqueeze": (lambda F, a: a.unsqueeze(1), (5, 3)),
    "float": (lambda F, a: a.float().double(), (5, 3)),
}


def values(shape, seed):
    """Return different numbers in every slot, none of them near zero."""
    random = np.random.default_rng(seed)
    return random.uniform(0.5, 2, shape) * random.choice([-1, 1], shape)


def options(kinds, ndim):
    """Return every placement of a tensor on one mesh axis. `kinds` has the library's classes."""
    return [
        kinds.Replicate(),
        *map(kinds.Shard, range(ndim)),
        kinds.Partial(),
        kinds.Partial("avg"),
    ]


def block(whole, mesh, placements):
    """Return this rank's block of an array. The terms of a partial one differ on every rank."""
    for axis, placement in enumerate(placements):
        ranks, at = mesh.size(axis), mesh.get_local_rank(axis)
        if placement.is_shard():
            size = -(-whole.shape[placement.dim] // ranks)
            whole = whole[(*[slice(None)] * placement.dim, slice(at * size, (at + 1) * size))]
        elif placement.is_partial():
            share = whole / ranks if placement.reduce_op == "sum" else whole
            whole = share + (at - (ranks - 1) / 2) * (1 + share) / 8
    return np.array(whole)
