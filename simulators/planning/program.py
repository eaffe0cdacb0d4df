"""The program that the planner runs on each rank: one training step, in every way of splitting.

The layers are tapes, which `layers.py` has captured from real modules. This file decides when they
run, and what travels between them.
"""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from itertools import cycle, pairwise
from typing import NamedTuple

from simulators import dist, nn, optim, parallel
from simulators.context import in_phase, span
from simulators.hardware import GPU
from simulators.models.llama import layers_by_stage
from simulators.models.llama_config import Split
from simulators.parallel.schedule_check import destination, source
from simulators.parallel.schedules import Action, Schedule
from simulators.planning.layers import LayerCosts, Layers
from simulators.planning.layout import DTYPES, SHARDINGS, Layout
from simulators.planning.transformer import Transformer
from simulators.planning.weights import Weights
from simulators.tensors.dtypes import uint8
from simulators.tensors.memory import Role, allocating
from simulators.tensors.ops.creation import empty
from simulators.tensors.tensor import Tensor
from simulators.utils.capture import capture


class Groups(NamedTuple):
    """One rank's groups."""

    pp: dist.ProcessGroup
    tp: dist.ProcessGroup
    cp: dist.ProcessGroup
    ep: dist.ProcessGroup
    replicas: dist.ProcessGroup  # the ranks with the same weights, by data or context parallelism
    expert_replicas: dist.ProcessGroup

    @classmethod
    def of(cls, layout: Layout) -> "Groups":
        """Make them. A group of `size` ranks, `stride` apart, is one axis of the mesh."""
        me, stage = dist.get_rank(), dist.get_world_size() // layout.pp

        def axis(size: int, stride: int) -> dist.ProcessGroup:
            first = me - me // stride % size * stride
            members = range(first, first + size * stride, stride)
            return dist.new_group(members, use_local_synchronization=True)

        tp, ep = layout.tp, layout.ep
        return cls(
            axis(layout.pp, stage),
            axis(tp, 1),
            axis(layout.cp, tp),
            axis(ep, 1),
            axis(stage // tp, tp),
            axis(stage // ep, ep),
        )

    def split(self, layout: Layout) -> Split:
        """Return those that divide a layer."""
        tp, cp = (group if group.size() > 1 else None for group in (self.tp, self.cp))
        return Split(tp, cp, self.ep, layout.sequence_parallel and bool(tp))


class PlannedLayer(NamedTuple):
    """A layer's costs, and its weights. Those of its experts have other replicas than the rest."""

    costs: LayerCosts
    weights: list[Weights]


class Chunk:
    """Layers in a row on one rank. The next layer's weights are gathered while one computes."""

    def __init__(self, layers: Sequence[PlannedLayer], always_reduces: bool) -> None:
        self.layers, self._always_reduces = layers, always_reduces
        self._saved: dict[int, list[Tensor]] = {}  # for backward, by micro-batch

    def forward(self, microbatch: int) -> None:
        saved = self._saved[microbatch] = []
        for layer, following in pairwise([*self.layers, None]):
            assert layer
            _gather(layer, following)
            layer.costs.forward.replay()
            with allocating(Role.ACTIVATIONS):
                saved.append(empty(layer.costs.forward.kept, dtype=uint8))
            for weights in layer.weights:
                weights.release()

    def backward(self, microbatch: int, is_last: bool) -> None:
        saved, reducing = self._saved.pop(microbatch), list[Weights]()
        for layer, following in pairwise([*self.layers[::-1], None]):
            assert layer
            _gather(layer, following)
            for weights in layer.weights:
                weights.gradients()
            layer.costs.backward.replay()
            saved.pop()
            for weights in reducing:  # so that at most two layers' gradients are whole
                weights.finish_reducing()
            for weights in layer.weights:
                weights.release()
                if is_last or self._always_reduces:
                    weights.reduce()
            reducing = layer.weights if self._always_reduces else []
        for weights in reducing:
            weights.finish_reducing()


def _gather(layer: PlannedLayer, following: PlannedLayer | None) -> None:
    for weights in layer.weights:
        weights.gather()
    for weights in following.weights if following else ():
        weights.prefetch()


class Neighbours:
    """The messages of one stage of a pipeline. A receive is posted one action before its use.

    Each tensor-parallel rank sends a piece. Without sequence parallelism the receivers then gather
    the pieces, since that is quicker than sending the whole from each (Narayanan and others, 2021).
    """

    def __init__(self, schedule: Schedule, groups: Groups, model: Transformer, layout: Layout):
        self._schedule, self._groups, self._stage = schedule, groups, groups.pp.rank()
        self._size, self._dtype = message_size(model, layout), DTYPES[layout.dtype]
        self._gathers = layout.tp > 1 and not layout.sequence_parallel
        self._sending: deque[dist.Work] = deque()

    def post_receive(self, action: Action | None) -> dist.Work | None:
        if action and (sender := source(self._schedule, self._stage, action)):
            return dist.irecv(self._buffer(), None, self._groups.pp, self._tag(action), sender.rank)
        return None

    def receive(self, posted: dist.Work) -> None:
        posted.wait()
        if self._gathers:
            tp = self._groups.tp
            dist.all_gather_into_tensor(self._buffer(tp.size()), self._buffer(), tp)

    def send(self, action: Action) -> None:
        while self._sending and self._sending[0].is_completed():  # which frees its buffer
            self._sending.popleft()
        if receiver := destination(self._schedule, self._stage, action):
            pp, tag = self._groups.pp, self._tag(receiver.action)
            self._sending.append(dist.isend(self._buffer(), None, pp, tag, receiver.rank))

    def finish(self) -> None:
        for work in self._sending:
            work.wait()

    def _buffer(self, pieces: int = 1) -> Tensor:
        return empty(pieces * self._size, dtype=self._dtype)

    def _tag(self, action: Action) -> int:
        return 2 * action.chunk + (action.kind == "B")


def message_size(model: Transformer, layout: Layout) -> int:
    """Return the elements that one rank sends to the next stage for a micro-batch."""
    return layout.micro_batch * model.sequence * model.width // (layout.cp * layout.tp)


def train_step(rank: int, model: Transformer, layout: Layout, gpu: GPU) -> None:
    """Build this rank's part of the model, in no simulated time, and train it for one step."""
    groups = Groups.of(layout)
    schedule = schedule_of(layout, dist.get_world_size())
    chunks = _build(model, layout, groups, gpu)
    weights = [each for chunk in chunks for layer in chunk.layers for each in layer.weights]
    optimizer = optim.AdamW([each.master for each in weights])
    with capture():  # a steady step finds Adam's state already there
        optimizer.step()
    if layout.sharding != "zero3":  # the weights that the last step has updated
        for each in weights:
            each.prefetch()
    _run_schedule(schedule, groups.pp.rank(), chunks, Neighbours(schedule, groups, model, layout))
    for each in weights:
        each.finish_reducing()
    if model.tied and layout.pp > 1 and groups.pp.rank() in (0, layout.pp - 1):
        ranks = dist.get_process_group_ranks(groups.pp)
        ends = dist.new_group([ranks[0], ranks[-1]], use_local_synchronization=True)
        size = model.vocabulary // layout.tp * model.width
        size //= 1 if layout.sharding == "none" else groups.replicas.size()
        shared = weights[-1 if groups.pp.rank() else 0].reduced[:size]
        dist.all_reduce(shared, group=ends, name="tied gradients")
    _update(optimizer, [each.master for each in weights], groups)


@lru_cache(maxsize=1)
def schedule_of(layout: Layout, gpus: int) -> Schedule:
    """Return the order of the micro-batches, which all ranks share."""
    sizes = layout.pp, layout.micro_batches(gpus)
    if layout.virtual_stages == 1:
        return parallel.make_schedule("1f1b", *sizes)
    return parallel.make_schedule("interleaved", *sizes, layout.virtual_stages)


def _build(model: Transformer, layout: Layout, groups: Groups, gpu: GPU) -> list[Chunk]:
    layers = Layers(model, layout, groups.split(layout), gpu)
    blocks = [layers.block(how) for how in recomputations(layout)]
    stages = layers_by_stage(model.layers, layout.pp * layout.virtual_stages)
    own = stages[groups.pp.rank() :: layout.pp]
    turn = cycle(blocks)
    rows = [[next(turn) for _ in numbers] for numbers in own]
    if groups.pp.rank() == 0:
        rows[0].insert(0, layers.embedding())
    if groups.pp.rank() == layout.pp - 1:
        head = layers.head()
        rows[-1].append(head._replace(weights=0) if model.tied and layout.pp == 1 else head)
    stage, dtype = SHARDINGS.index(layout.sharding), DTYPES[layout.dtype]

    def planned(costs: LayerCosts) -> PlannedLayer:
        sizes = (costs.weights, groups.replicas), (costs.expert_weights, groups.expert_replicas)
        return PlannedLayer(costs, [Weights(n, group, stage, dtype) for n, group in sizes if n])

    with capture():
        return [Chunk(list(map(planned, row)), always_reduces(layout)) for row in rows]


def recomputations(layout: Layout) -> list[str]:
    """Return what each kind of block computes again. The kinds take turns."""
    alternates = (layout.recompute, layout.attention) == ("selective", "flash")
    return ["full", "none"] if alternates else [layout.recompute]


def always_reduces(layout: Layout) -> bool:
    """Like `parallel.Pipeline`, a pipeline averages the gradients only after its last backward."""
    return layout.pp == 1 and layout.sharding in ("zero2", "zero3")


def _run_schedule(
    schedule: Schedule, stage: int, chunks: list[Chunk], neighbours: Neighbours
) -> None:
    row = schedule.rows[stage]
    arriving = neighbours.post_receive(row[0])
    for action, following in pairwise([*row, None]):
        assert action
        if arriving:
            neighbours.receive(arriving)
        arriving = neighbours.post_receive(following)
        with span(str(action)):
            if action.kind == "F":
                chunks[action.chunk].forward(action.microbatch)
            else:
                is_last = action.microbatch == schedule.microbatches - 1
                chunks[action.chunk].backward(action.microbatch, is_last)
        neighbours.send(action)
    neighbours.finish()


def _update(optimizer: optim.Optimizer, masters: list[nn.Parameter], groups: Groups) -> None:
    """Clip by the norm of all ranks' gradients, which makes every stage wait for the last."""
    with in_phase("optimizer"):
        norm = nn.utils.get_total_norm([each.grad for each in masters if each.grad is not None])
        for group in (groups.tp, groups.replicas, groups.pp):
            if group.size() > 1:
                dist.all_reduce(norm, group=group, name="gradient norm")
        nn.utils.clip_grads_with_norm_(masters, 1.0, norm)
    optimizer.step()
