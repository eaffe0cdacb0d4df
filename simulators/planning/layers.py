"""The costs of a model's embedding, block and head, captured from the lab's own Llama."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from simulators import nn, parallel
from simulators.context import RECOMPUTATION, in_phase
from simulators.hardware import GPU
from simulators.models.llama import Llama
from simulators.models.llama_block import LlamaBlock
from simulators.models.llama_config import Split
from simulators.models.rotary import Angles
from simulators.op_costs.figures import figures_for, job_figures
from simulators.planning.layout import DTYPES, Layout
from simulators.planning.transformer import Transformer, config_of
from simulators.tensors.dtypes import float32, int64
from simulators.tensors.ops.creation import empty, empty_like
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

    def __init__(self, model: Transformer, layout: Layout, split: Split, gpu: GPU) -> None:
        self._model, self._layout, self._split, self._gpu = model, layout, split, gpu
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
        costs = self._captured([block], block)
        if recompute == "full" and not (layout.fused or model.experts):
            # PyTorch's checkpoint stops once it has all that backward needs, which is before the
            # block's last product. Tuned libraries have their own, which runs to the end.
            share = model.width * model.ffn_width / layout.tp / costs.weights
            backward = costs.backward.scaled(products=1 - share, phase=RECOMPUTATION)
            return costs._replace(backward=backward)
        return costs

    def head(self) -> LayerCosts:
        """Return the costs of the last norm, the scores and the loss."""
        ends, targets = self._ends, empty(self._tokens, dtype=int64)

        def loss(x: Tensor) -> Tensor:
            return ends.loss(ends.head(ends.norm(x)).float(), targets)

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
        factors = slowdowns(layout, self._gpu)
        forward, backward = forward.scaled(**factors), backward.scaled(**factors)
        by_default = layout.fused and layout.sequence_parallel
        if layout.tp > 1 and (by_default if layout.overlap_tp is None else layout.overlap_tp):
            forward, backward = (
                tape.overlapped(*TENSOR_PARALLEL_COLLECTIVES) for tape in (forward, backward)
            )
        sizes = {name: parameter.numel() for name, parameter in layer.named_parameters()}
        experts = sum(size for name, size in sizes.items() if ".experts." in name)
        for parameter in layer.parameters():  # the step has its own, for all the layers
            parameter.data = empty(0, dtype=dtype)
        return LayerCosts(forward, backward, sum(sizes.values()) - experts, experts)


def slowdowns(layout: Layout, gpu: GPU) -> dict[str, Any]:
    """Return how much longer kernels take in a real job than here, as arguments of `Tape.scaled`.

    The op costs are those of benchmarks, and the lab's Llama is as lean as a model can be.
    """
    figures = job_figures()
    heat = 0 if layout.dtype == "fp32" else figures.heat * figures_for(gpu).products.throttling
    return {
        "products": 1 + heat,
        "attention": 1 if layout.fused else 1 + figures.untuned_attention,
        "others": 1 + figures.extra_traffic,
    }


def _accumulate(is_fused: bool, parameter: Tensor) -> None:
    """Add a micro-batch's gradient to the step's sum, unless its product has done that itself."""
    if not is_fused:
        empty_like(parameter, dtype=float32).add_(parameter.grad)
    parameter.grad = None
