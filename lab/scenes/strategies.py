"""What a training step costs under one strategy, found by running it on shapes alone."""

import inspect
import math
from dataclasses import replace
from functools import lru_cache
from string import Template
from typing import Any, NamedTuple

import simulators as sim
from lab.examples.models import GPT_7B, GPTConfig
from lab.examples.strategies import STRATEGIES, data_parallel
from lab.scenes import strategy_notes
from lab.scenes.appearance import STEP_PARTS
from lab.scenes.comparison import MFU, TableDesign, comparison, show_mfu
from lab.scenes.schema import Scene
from lab.scenes.schema.tools import FigureColumn, StrategyRow
from lab.scenes.timeline import timeline
from simulators import Run, Topology, phrases
from simulators.errors import InvalidShape
from simulators.tensors.memory import CATEGORIES
from simulators.trace.activity import Interval
from simulators.trace.steps import steps_by_rank
from simulators.trace.traffic import Traffic
from simulators.units import show_seconds, show_size

MODELS = {  # 124M and 355M have the shapes of GPT-2's small and medium models
    "30M": GPTConfig(vocabulary=8192, layers=8, heads=8, width=512),
    "124M": GPTConfig(vocabulary=50_257, layers=12, heads=12, width=768),
    "355M": GPTConfig(vocabulary=50_257, layers=24, heads=16, width=1024),
    "1.3B": GPTConfig(vocabulary=50_257, layers=24, heads=16, width=2048),
    "7B": GPT_7B,
}
TIMELINE_ROWS = 8

DESIGN = TableDesign(
    noun="Strategy",
    step_name="the second step",
    time_parts=dict(STEP_PARTS.values()),
    memory_parts=CATEGORIES,
    columns=[MFU, FigureColumn("Sent", "{} sent")],
    note="In float32, with Adam. Times are the mean of the ranks, sent is by all of them in a "
    "step, and memory is the fullest rank's. MFU is model FLOPs utilisation.",
)

CODE = Template("""\
import simulators as sim
from lab.examples.model_parallel import split_stages, split_tensors
from lab.examples.models import GPT, Block, GPTConfig
from lab.examples.strategies import share, train
from simulators import dist, nn, parallel

$source
config = GPTConfig($config)
cluster = sim.Topology.preset($cluster, nodes=$nodes)$advice
run = sim.run($program, $ranks, args=$arguments, topology=cluster, device="meta")
run.summary()""")


class Workload(NamedTuple):
    """A model, a batch and a cluster, as the comparison's controls choose them."""

    model: str
    batch: int
    length: int
    cluster: str
    nodes: int

    @property
    def config(self) -> GPTConfig:
        """The model's sizes, with a context as long as the sequences."""
        return replace(MODELS[self.model], context=self.length)

    @property
    def topology(self) -> Topology:
        """The cluster."""
        return Topology.preset(self.cluster, self.nodes)

    def __str__(self) -> str:
        tokens = f"{phrases.counted(self.batch, 'sequence')} of {self.length:,} tokens"
        nodes = phrases.counted(self.nodes, f"{self.cluster} node")
        return f"GPT {self.model}, {tokens} a step, on {nodes} of 8 GPUs"


def strategies(workload: Workload, rows: list[StrategyRow], selected: int) -> Scene:
    """Build the whole scene from each strategy's row."""
    remarks = [*(row.get("remark", "") for row in rows), strategy_notes.low_mfu(rows)]
    return comparison(str(workload), DESIGN, rows, workload.topology.gpu.memory, remarks, selected)


def fold_of(strategy: str, workload: Workload) -> tuple[int, ...] | None:
    """Return the `fold=` that leaves a strategy's figures as they are, if there is one."""
    ranks = workload.topology.world_size
    if strategy == "pipeline":  # each rank is a stage of its own
        return None
    if strategy == "mixed":  # in the DGX-1's mesh, some pairs have twice the bandwidth of others
        return None if workload.cluster == "dgx-1" else (2, ranks // 4, 2)
    if strategy == "tensor parallel":  # where the heads do not divide, the first ranks get more
        alike = math.gcd(workload.config.heads, ranks)
        return ranks // alike, alike
    return 1, ranks


@lru_cache(maxsize=16 * len(STRATEGIES))
def outcome(strategy: str, workload: Workload) -> StrategyRow:
    """Train under one strategy on shapes alone, and measure its second step.

    The run has no limit on memory, so a strategy that does not fit can still say what it needs.
    """
    program, more = STRATEGIES[strategy]
    gpu = workload.topology.gpu
    topology = Topology.preset(workload.cluster, workload.nodes, gpu=_with_unlimited_memory(gpu))
    args, ranks = (workload.config, workload.batch, *more), topology.world_size
    scene: StrategyRow = {"name": strategy, "code": _code(strategy, workload), "refusal": None}
    try:
        run = sim.run(
            program,
            ranks,
            args=args,
            topology=topology,
            device="meta",
            fold=fold_of(strategy, workload),
            timeout=math.inf,
        )
    except InvalidShape as error:
        return scene | {"refusal": error.message}
    assert run.step is not None
    last_steps = {rank: steps[-1] for rank, steps in steps_by_rank(run.record).items()}
    window = max(start for start, _ in last_steps.values()), run.time
    held = _fullest(run, last_steps)
    # Each rank builds the whole model before it keeps its part, which may take more than a step.
    shortage = "out of memory" if sum(held) > gpu.memory else "out of memory at the start"
    mfu, sent = _model_time(workload) / ranks / run.step.time, _sent(run, last_steps)
    if strategy in ("ZeRO-1", "ZeRO-2"):
        scene["remark"] = strategy_notes.extra_shard(held)
    elif stages := {"pipeline": ranks, "mixed": 2}.get(strategy):
        layers = workload.config.layers
        scene["remark"] = strategy_notes.uneven_stages(strategy, run, last_steps, layers, stages)
    return scene | {
        "step": run.step._replace(mfu=mfu)._asdict(),
        "sent": sent,
        "duration": show_seconds(run.step.time),
        "times": [getattr(run.step, field) for field in STEP_PARTS],
        "hidden": run.step.hidden,
        "figures": [show_mfu(mfu), show_size(sent)],
        "held": held,
        "verdict": shortage if run.step.peak_memory > gpu.memory else None,
        "window": window,
        "timeline": timeline(run, _some_ranks(ranks), window),
    }


@lru_cache(maxsize=1)
def _model_time(workload: Workload) -> float:
    """Return the time of a batch's arithmetic at one GPU's peak, from a run on one rank.

    A parallel run's own count of FLOPs would include twice what two ranks both compute, as they do
    with the head under tensor parallelism.
    """
    alone = Topology.switch(1, gpu=_with_unlimited_memory(workload.topology.gpu))
    run = sim.run(data_parallel, 1, args=(workload.config, 1), topology=alone, device="meta")
    assert run.step is not None
    return workload.batch * run.step.mfu * run.step.time


def _with_unlimited_memory(gpu: sim.GPU) -> sim.GPU:
    figures: dict[str, Any] = vars(gpu) | {"memory": math.inf}
    return sim.GPU(**figures)


def _sent(run: Run, steps: dict[int, Interval]) -> int:
    numbers = {
        call.transfer
        for call in run.record.calls
        if call.transfer is not None and steps[call.rank][0] <= call.start < steps[call.rank][1]
    }
    return int(Traffic((run.record.transfers[n] for n in sorted(numbers)), run.topology).total())


def _fullest(run: Run, steps: dict[int, Interval]) -> list[int]:
    """Return the bytes by category, on the rank and at the moment that has most within the step."""
    during = (curve.held[curve.times >= steps[r][0]] for r, curve in run.record.memory.items())
    return list(max((held[held.sum(axis=1).argmax()].tolist() for held in during), key=sum))


def _some_ranks(ranks: int) -> list[int]:
    """Sample the ranks with both ends, since a pipeline's first and last stages are special."""
    return [row * (ranks - 1) // (TIMELINE_ROWS - 1) for row in range(TIMELINE_ROWS)]


def _code(strategy: str, workload: Workload) -> str:
    program, more = STRATEGIES[strategy]
    sizes = ("vocabulary", "context", "layers", "heads", "width")
    fold = fold_of(strategy, workload)
    return CODE.substitute(
        advice=f"\n# Add fold={fold} to simulate equal ranks only once." if fold else "",
        source=inspect.getsource(program),
        config=", ".join(f"{name}={getattr(workload.config, name)}" for name in sizes),
        cluster=f'"{workload.cluster}"',
        nodes=workload.nodes,
        program=program.__name__,
        ranks=workload.topology.world_size,
        arguments=f"(config, {', '.join(map(str, (workload.batch, *more)))})",
    )
