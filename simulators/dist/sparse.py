"""The all-reduce of sparse tensors, in which the ranks gather each other's entries and add them up.

Entries with different indices cannot be added on the way. So, as on gloo, it is three all-gathers:
of the numbers of entries, of the indices and of the values. The last two are padded to the most
entries that any rank has.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from simulators import phrases
from simulators.buffers import Buffer
from simulators.calls import SIZES
from simulators.dist.arguments import ReduceOp, buffer
from simulators.dist.caller import Caller
from simulators.dist.work import Work
from simulators.errors import InvalidBuffer, ShapeMismatch, UnsupportedOp
from simulators.tensors.ops.joining import cat
from simulators.tensors.sparse.tensor import coo, parts, replace
from simulators.tensors.tensor import Tensor

MOST_AXES = 6  # so that a tensor's description is 8 numbers on every rank

Gather = Callable[..., Work | None]
"""`collective.start` for an all-gather, with the caller and the algorithm filled in."""


def all_reduce(
    me: Caller, x: Tensor, op: ReduceOp, async_op: bool, name: str | None, gather: Gather
) -> Work | None:
    """Sum a COO tensor across the group, in place."""
    if not x.is_sparse or x.ndim > MOST_AXES:
        raise InvalidBuffer(
            f"{me} takes a sparse tensor only in the COO layout and with up to {MOST_AXES} axes, "
            f"not in {x.layout} with shape {x.shape}. to_sparse() gives COO."
        )
    if op is not ReduceOp.SUM:
        raise UnsupportedOp(f"{me} has op={op}, but sparse tensors can only be summed.")
    me.op = "sparse_all_reduce"  # for the trace, and for the error if a rank's tensor is dense
    values, indices = parts(x.detach().coalesce())
    counts = _exchange_counts(me, x, len(values), gather)
    longest, gathered, works = max(counts), [], []
    for what, own in ("indices", indices.T), ("values", values):
        everybodys = own.new_zeros((me.size * longest, *own.shape[1:]))
        slot = everybodys.narrow(0, me.position * longest, longest)
        slot[: len(own)] = own
        source, target = buffer(me, slot, written=False), buffer(me, everybodys, written=True)
        gathered.append(everybodys)
        works.append(
            gather(
                inputs=[source],
                outputs=[target],
                own=source,
                async_op=async_op,
                name=what if name is None else f"{name}: {what}",
                checksummed=what == "indices",  # a damaged index would point outside the tensor
            )
        )
    # The padding adds 0, so these entries are the old tensor now, and the sum once they arrive.
    # A read or a write in flight is then noticed just as that of a dense buffer is.
    replace(x, coo(x.shape, gathered[1], gathered[0].T))
    started = SparseSum(x, counts, [work._started for work in works if work])
    if async_op:
        return Work(started)
    started.tidy_up()
    return None


def _exchange_counts(me: Caller, x: Tensor, count: int, gather: Gather) -> list[int]:
    """Return each member's number of entries, and check that all have the same shape."""
    own = np.array([count, x.sparse_dim(), *x.shape, *[-1] * (MOST_AXES - x.ndim)], "int64")
    rows = np.empty((me.size, len(own)), "int64")
    source, target = Buffer(own, own.size), Buffer(rows, rows.size)
    gather(
        inputs=[source], outputs=[target], own=source, async_op=False, name=SIZES, checksummed=True
    )
    if (rows[:, 1:] != own[1:]).any():
        forms = [(tuple(n for n in row[2:] if n >= 0), row[1]) for row in rows.tolist()]
        sides = phrases.grouped(zip(forms, me.members, strict=True))
        usual, *_, odd = order = sorted(sides, key=lambda form: -len(sides[form]))
        lines = [
            f"{phrases.ranks(sides[form], 'has', 'have')} shape {form[0]} with sparse_dim {form[1]}"
            for form in reversed(order)
        ]
        message = f"{me} has sparse tensors that do not fit together:{phrases.bullets(lines)}"
        raise ShapeMismatch(usual[0], odd[0], message=message)
    counts: list[int] = rows[:, 0].tolist()
    return counts


class SparseSum:
    """The two all-gathers of a sparse all-reduce, as the one `context.AsyncCall` of its `Work`."""

    source = None

    def __init__(self, x: Tensor, counts: list[int], gathers: list[Any]) -> None:
        self.outputs, self._counts, self._gathers = [x], counts, gathers
        self.call: Any = gathers[-1].call if gathers else None  # a blocking call has no handles
        self._padded: Tensor | None = parts(x)[0]

    def wait(self, limit: float | None) -> bool:
        """Block until both have finished, or for `limit` seconds each. Return whether they have."""
        return all(gather.wait(limit) for gather in self._gathers) and self.tidy_up()

    def poll(self) -> bool:
        """Return whether both have finished."""
        return all(gather.poll() for gather in self._gathers) and self.tidy_up()

    def tidy_up(self) -> bool:
        """Drop the padding and add equal indices up, unless the tensor has new entries by now."""
        [x] = self.outputs
        values, indices = parts(x)
        if values is self._padded:
            longest = max(self._counts)
            if min(self._counts) < longest:
                spans = [slice(i * longest, i * longest + n) for i, n in enumerate(self._counts)]
                values = cat([values[span] for span in spans])
                indices = cat([indices[:, span] for span in spans], 1)
            replace(x, coo(x.shape, values, indices).coalesce())
        self._padded = None
        return True
