"""Quick estimates, by which a search picks the few layouts that it has time to simulate.

A search has thousands of candidates, but they share few kinds of layer. So one micro-batch is
simulated through each kind, and its costs are multiplied up. No estimate reaches the user.
"""

import math
from dataclasses import replace
from functools import cache, partial
from itertools import cycle, islice
from typing import NamedTuple

from simulators import context, dist
from simulators.hardware import GPU
from simulators.models.llama import layers_by_stage
from simulators.network.topology import Topology
from simulators.op_costs.figures import job_figures, with_overhead
from simulators.planning.layers import LayerCosts, Layers
from simulators.planning.layout import DTYPES, SHARDINGS, Layout
from simulators.planning.prediction import run_on_shapes
from simulators.planning.program import Groups, always_reduces, message_size, recomputations
from simulators.planning.transformer import Transformer
from simulators.planning.weights import Weights, lasting_bytes
from simulators.tensors.ops.creation import empty

PROBE = 2**23  # the elements of the message that is timed


class RoughCosts(NamedTuple):
    """A step's time and its peak memory, both a little on the low side."""

    seconds: float
    memory: float


class LayerPass(NamedTuple):
    """What one micro-batch costs in one layer, forward and backward together."""

    seconds: float
    kept: int  # the bytes saved for backward
    scratch: int  # those needed on top of that while it runs
    weights: int
    expert_weights: int


class Screening:
    """Estimates layouts of one model on one cluster."""

    def __init__(self, model: Transformer, topology: Topology) -> None:
        self._model, self._topology = model, topology
        self._passes, self._exchanges = cache(self._time_passes), cache(self._time_exchanges)
        self._message = cache(self._time_message)

    def estimate(self, layout: Layout) -> RoughCosts:
        """Add what travels between replicas and between stages to the layers' own costs."""
        stages, pp = self._stages(layout), layout.pp
        busiest = max(sum(layer.seconds for layer in stage) for stage in stages)
        waits = self._for_replicas(layout, busiest) + self._for_stages(layout)
        memory = max(self._memory(layout, i, stages[i]) for i in {0, min(1, pp - 1), pp - 1})
        return RoughCosts(self.compute_seconds(layout) + waits, with_overhead(memory))

    def compute_seconds(self, layout: Layout) -> float:
        """Return the time in which all micro-batches pass the busiest stage, with the bubble."""
        times = [sum(layer.seconds for layer in stage) for stage in self._stages(layout)]
        bubble = (sum(times) - max(times)) / layout.virtual_stages
        return layout.micro_batches(self._topology.world_size) * max(times) + bubble

    def _stages(self, layout: Layout) -> list[list[LayerPass]]:
        (embedding, head, *blocks), pp = self._layers(layout), layout.pp
        dealt = layers_by_stage(self._model.layers, pp * layout.virtual_stages)
        counts = (sum(map(len, dealt[stage::pp])) for stage in range(pp))
        stages = [list(islice(cycle(blocks), count)) for count in counts]
        stages[0].insert(0, embedding)
        stages[-1].append(head._replace(weights=0) if self._model.tied and pp == 1 else head)
        return stages

    def _layers(self, layout: Layout) -> list[LayerPass]:
        alone = replace(layout, pp=1, virtual_stages=1, sharding="none", global_batch=None)
        return self._passes(alone)

    def _memory(self, layout: Layout, stage: int, layers: list[LayerPass]) -> float:
        gpus, pp, chunks = self._topology.world_size, layout.pp, layout.virtual_stages
        zero, dtype = SHARDINGS.index(layout.sharding), DTYPES[layout.dtype]
        dense, expert = (
            lasting_bytes(zero, gpus // pp // split, dtype, not always_reduces(layout))
            for split in (layout.tp, layout.ep)
        )
        state = sum(layer.weights * dense + layer.expert_weights * expert for layer in layers)
        ahead = pp - stage if chunks == 1 else ((chunks + 1) * pp - 2 * stage - 1) / chunks
        in_flight = min(ahead, layout.micro_batches(gpus))
        kept = sum(layer.kept for layer in layers)
        return state + in_flight * kept + layers[-1].scratch if layers else 0

    def _for_replicas(self, layout: Layout, busiest: float) -> float:
        """What is exchanged for each micro-batch hides behind that, and the rest behind one."""
        sharding = "none" if layout.sharding == "none" else "zero1"
        mesh = Layout(tp=layout.tp, pp=layout.pp, ep=layout.ep, dtype=layout.dtype)
        of_a_block = self._exchanges(
            replace(mesh, sharding=sharding), *self._layers(layout)[-1][-2:]
        )
        gather, reduce = (self._model.layers / layout.pp * each for each in of_a_block)
        for_each = 2 * gather * (layout.sharding == "zero3") + reduce * always_reduces(layout)
        once = gather * (layout.sharding != "zero3") + reduce * (not always_reduces(layout))

        def lost(seconds: float) -> float:
            return max(seconds - busiest, 0) + job_figures().contention * min(seconds, busiest)

        return layout.micro_batches(self._topology.world_size) * lost(for_each) + lost(once)

    def _for_stages(self, layout: Layout) -> float:
        """About one message of each chunk is waited for, and all those that fill the pipeline."""
        if layout.pp == 1:
            return 0
        model, gpus = self._model, self._topology.world_size
        messages = layout.micro_batches(gpus) * layout.virtual_stages + 2 * (layout.pp - 1)
        elements = messages * message_size(model, layout)
        if model.tied:  # the two ends add up their gradients, which are in float32
            holders = layout.tp if layout.sharding == "none" else gpus // layout.pp
            elements += 2 * model.vocabulary * model.width // holders
        return elements / PROBE * self._message(layout.pp, layout.dtype)

    def _time_message(self, pp: int, dtype: str) -> float:
        run = run_on_shapes(_message, (Layout(pp=pp, dtype=dtype),), self._topology, pp)
        return run.time

    def _time_passes(self, layout: Layout) -> list[LayerPass]:
        """Simulate the embedding, the head and each kind of block, on as few GPUs as they need."""
        gpus = math.lcm(layout.tp * layout.cp, layout.ep)
        args = self._model, layout, self._topology.gpu
        run = run_on_shapes(_passes, args, self._topology, 1, gpus)
        passes: list[LayerPass] = run.results[0]
        return passes

    def _time_exchanges(self, layout: Layout, *sizes: int) -> tuple[float, float]:
        run = run_on_shapes(_exchanges, (layout, *sizes), self._topology, layout.pp)
        gather, reduce = run.results[0]
        return gather, reduce


def _passes(rank: int, model: Transformer, layout: Layout, gpu: GPU) -> list[LayerPass]:
    layers = Layers(model, layout, Groups.of(layout).split(layout), gpu)
    kinds = [layers.embedding(), layers.head(), *map(layers.block, recomputations(layout))]
    return list(map(_timed, kinds))


def _timed(costs: LayerCosts) -> LayerPass:
    forward, backward, *weights = costs
    clock = context.current("search")
    start = clock.now
    forward.replay()
    backward.replay()
    scratch = max(forward.peak - forward.kept, backward.peak)
    return LayerPass(clock.now - start, forward.kept, scratch, *weights)


def _exchanges(rank: int, layout: Layout, dense: int, expert: int) -> tuple[float, float]:
    groups, clock = Groups.of(layout), context.current("search")
    stage, dtype = SHARDINGS.index(layout.sharding), DTYPES[layout.dtype]
    sizes: list[tuple[int, dist.ProcessGroup]]
    sizes = [(dense, groups.replicas), (expert, groups.expert_replicas)]
    weights = [Weights(size, group, stage, dtype) for size, group in sizes if size]
    start = clock.now
    for each in weights:
        each.gather()
    gathered = clock.now
    for each in weights:
        each.reduce()
        each.finish_reducing()
    return gathered - start, clock.now - gathered


def _message(rank: int, layout: Layout) -> None:
    pp, piece = Groups.of(layout).pp, partial(empty, PROBE, dtype=DTYPES[layout.dtype])
    sending = dist.isend(piece(), group=pp, group_dst=(pp.rank() + 1) % pp.size())
    dist.recv(piece(), group=pp, group_src=(pp.rank() - 1) % pp.size())
    sending.wait()
