"""`torch.compile`: which ops belong to a compiled region, in forward and in backward.

Nothing is compiled. The region runs eagerly, and `chains.py` charges its ops as fused kernels.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch

from simulators.pytorch import internals
from simulators.pytorch.ops.chains import ChainCharger
from simulators.pytorch.ops.kinds import tensors_in
from simulators.pytorch.patching import around
from simulators.pytorch.state import TorchRank, remark, running

UNFUSED = (
    "torch.compile runs eagerly here. A compiled model would fuse ops, and so be faster and need "
    "less memory than this run shows."
)
FUSED = (
    "torch.compile runs eagerly here, but each chain of elementwise ops and reductions is charged "
    "as one kernel. Memory is that of the uncompiled model, and graph breaks, CUDA graphs and the "
    "time to compile are left out."
)
OTHER_BACKEND = "torch.compile runs eagerly here, and only the backend inductor is taken to fuse."


class CompiledRegions:
    """The calls of compiled functions on one rank.

    Autograd numbers its nodes as forward makes them. So a call is a range of numbers, by which its
    nodes are known again in backward.
    """

    def __init__(self, me: TorchRank) -> None:
        self._times = me.times
        self.chains = ChainCharger(me)
        self._bounds: list[int] = []  # where each range starts and stops, in rising order
        self._is_inside = False

    def current(self) -> int | None:
        """Return a number for the region of the present op, or None if it is in none."""
        if self._is_inside:
            return len(self._bounds)
        if (number := internals.running_node_number()) is None:
            return None
        place = bisect_right(self._bounds, number)
        return place if place % 2 else None

    @contextmanager
    def _entered(self) -> Iterator[None]:
        """Count the ops of a `with` block, and their backward, as one region."""
        self._bounds.append(start := internals.next_node_number())
        self._is_inside = True
        try:
            yield
        finally:
            self._is_inside = False
            self._bounds.append(internals.next_node_number())
            if self._bounds[-1] == start:  # it has no backward
                del self._bounds[-2:]

    def call(self, function: Callable[[], Any]) -> Any:
        """Run a compiled function. Inside another one, it is a part of that."""
        if self._is_inside:
            return function()
        self._times.flush()
        with self._entered():
            result = function()
        self.chains.write(tensors_in([result]))
        self._times.flush()
        return result


def _fuses(me: TorchRank) -> bool:
    return me.rank.host.settings.op_costs == "measured"


@around("torch:compile")
def _compile(real: Any, *args: Any, **kwargs: Any) -> Any:
    torch.compiler.set_stance("force_eager")
    if (me := running.get()) and not _fuses(me):
        remark(UNFUSED)
    return real(*args, **kwargs)


@around(internals.WRAP_FOR_COMPILER)
def _wrap(real: Any, compiler: Any, target: Any) -> Any:
    """For a module or a class, PyTorch calls this again with the method that it compiles."""
    function = real(compiler, target)
    if isinstance(function, torch.nn.Module | type):
        return function

    @wraps(function)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if (me := running.get()) is None or not _fuses(me):
            return function(*args, **kwargs)
        if not internals.is_inductor(compiler):
            remark(OTHER_BACKEND)
            return function(*args, **kwargs)
        remark(FUSED)
        me.compiled = me.compiled or CompiledRegions(me)
        return me.compiled.call(lambda: function(*args, **kwargs))

    return compiled
