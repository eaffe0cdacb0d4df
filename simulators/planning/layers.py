"""The costs of a model's embedding, block and head, captured from the lab's own Llama."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from simulators import nn, parallel
from simulators.context import in_phase
from simulators.models.llama import Llama
from simulators.models.llama_block import LlamaBlock
from simulators.models.llama_config import Split
from simulators.models.rotary import Angles
from simulators.planning.layout import DTYPES, Layout
from simulators.planning.transformer import Transformer, config_of
from simulators.tensors.dtypes import float32, int64
from simulators.tensors.ops.creation import empty, empty_like
from simulators.tensors.parts import EXPERT, parts_of
from simulators.tensors.tensor import Tensor
from simulators.utils.capture import Tape, capture

TENSOR_PARALLEL_COLLECTIVES = "all_gather", "reduce_scatter", "all_reduce"


class LayerCosts(NamedTuple):
    """What one micro-batch costs in one layer on one rank, and how many weights that has there."""

    forward: Tape
    backward: Tape
    weights: int
    expert_weights: int


class Layers:
    """Builds each kind of layer once, on this rank's groups, and captures a pass through it."""

    def __init__(self, model: Transformer, layout: Layout, split: Split) -> None:
        self._model, self._layout, self._split = model, layout, split
        self._options: dict[str, Any] = {"attention": layout.attention, "fused": layout.fused}
        self._tokens = layout.micro_batch, model.sequence // layout.cp
        pieces = layout.tp if split.sequence_parallel else 1
        self.shape = layout.micro_batch, self._tokens[1] // pieces, model.width  # between layers
        with parallel.deferred():
            config = config_of(model, layers=1, experts=0, tied=False, **self._options)
            self._ends = Llama(config, tp=split.tp, sequence_parallel=split.sequence_parallel)

    def embedding(self) -> LayerCosts:
        """Return the costs of turning tokens into activations."""
        embedding, tokens = self._ends.embedding, empty(self._tokens, dtype=int64)
        return self._captured([embedding], lambda _: embedding(tokens))

    def block(self, recompute: str) -> LayerCosts:
        """Return the costs of a block."""
        model, layout = self._model, self._layout
        imbalance = min(model.imbalance, layout.ep, max(model.experts / model.top_k, 1))
        config = config_of(model, recompute=recompute, imbalance=imbalance, **self._options)
        angles = Angles(config.rope_theta, self._split.cp) if config.rope_theta else None
        with parallel.deferred():
            block = LlamaBlock(config, self._split, angles)
        return self._captured([block], block)

    def head(self) -> LayerCosts:
        """Return the costs of the last norm, the scores and the loss."""
        ends, targets = self._ends, empty(self._tokens, dtype=int64)

        def loss(x: Tensor) -> Tensor:
            scores = ends.head(ends.norm(x))
            return ends.loss(scores if self._layout.fused else scores.float(), targets)

        return self._captured([ends.norm, ends.head], loss)

    def _captured(
        self, modules: Iterable[nn.Module], run: Callable[[Tensor], Tensor]
    ) -> LayerCosts:
        layout, dtype, layer = self._layout, DTYPES[self._layout.dtype], nn.ModuleList(modules)
        with capture():  # what happens only once is not a cost of the layer
            parallel.materialize(layer.to(dtype))
            for parameter in layer.parameters():
                parameter.register_post_accumulate_grad_hook(partial(_accumulate, layout.fused))
            run(empty(self.shape, dtype=dtype))
        x = empty(self.shape, dtype=dtype, requires_grad=True)
        with capture() as forward, in_phase("forward"):
            y = run(x)
        with capture() as backward:
            y.backward(empty_like(y))
        by_default = layout.fused and layout.sequence_parallel
        if layout.tp > 1 and (by_default if layout.overlap_tp is None else layout.overlap_tp):
            forward, backward = (
                tape.overlapped(*TENSOR_PARALLEL_COLLECTIVES) for tape in (forward, backward)
            )
        sizes = [(p.numel(), EXPERT in parts_of(p)) for p in layer.parameters()]
        experts = sum(size for size, is_expert in sizes if is_expert)
        for parameter in layer.parameters():  # the step has its own, for all the layers
            parameter.data = empty(0, dtype=dtype)
        return LayerCosts(forward, backward, sum(size for size, _ in sizes) - experts, experts)


def _accumulate(is_fused: bool, parameter: Tensor) -> None:
    """Add a micro-batch's gradient to the step's sum, unless its product has done that itself."""
    if not is_fused:
        empty_like(parameter, dtype=float32).add_(parameter.grad)
    parameter.grad = None
