"""How long a training step takes, whether it fits, and which layout is best.

The answers come from simulating the step on shapes alone, with measured op costs and folded ranks.
"""

from simulators import code_origin as _code_origin
from simulators.planning.layout import Layout
from simulators.planning.prediction import Prediction, simulate_step
from simulators.planning.searching import Ranking, search
from simulators.planning.transformer import Transformer

__all__ = ["Layout", "Prediction", "Ranking", "Transformer", "search", "simulate_step"]

_code_origin.mark_as_programs(__path__)
