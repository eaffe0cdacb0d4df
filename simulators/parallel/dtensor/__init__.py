"""A tensor that is spread over a mesh of ranks, and works out its own communication.

Read `placements.py` first, for which rank holds which block. `plans.py` finds the collectives that
lead from one placement to another, and `moves.py` makes them. `tensor.py` has the class. For an op,
`strategies.py` chooses the placements, `propagation.py` runs it on the blocks, and `rules.py` says
what each op allows.
"""

from simulators.parallel.dtensor import rules as _rules  # noqa: F401 (it registers them)
from simulators.parallel.dtensor.placements import Partial, Placement, Replicate, Shard
from simulators.parallel.dtensor.tensor import DTensor, distribute_tensor

__all__ = ["DTensor", "Partial", "Placement", "Replicate", "Shard", "distribute_tensor"]
