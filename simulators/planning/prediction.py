"""One simulated training step, and what it says."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from simulators import launch, phrases
from simulators.context import RECOMPUTATION
from simulators.hardware import peak_flops, plain_float32_flops
from simulators.network.topology import Topology
from simulators.op_costs.figures import job_figures, with_overhead
from simulators.planning.caveats import caveats_for
from simulators.planning.layout import Layout, checked
from simulators.planning.program import train_step
from simulators.planning.transformer import Transformer
from simulators.tensors.memory import CATEGORIES
from simulators.trace.activity import stretches
from simulators.trace.record import CallRow
from simulators.trace.run import Run
from simulators.trace.summary import Text
from simulators.units import show_seconds, show_size

TIME_PARTS = (
    "compute",
    "recomputation",
    "optimizer",
    "tensor parallelism",
    "context parallelism",
    "expert parallelism",
    "data parallelism",
    "pipeline",
)
MEMORY_PARTS = (*CATEGORIES, "overhead")


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """What one steady training step costs.

    Attributes:
        model: The model that was simulated.
        layout: Its layout, with the batch filled in.
        run: The `Run` of that one step, for `lab.show` and for its tables.
    """

    model: Transformer
    layout: Layout
    run: Run

    @property
    def seconds(self) -> float:
        """The time of the step."""
        return self.run.time

    @property
    def tokens_per_second(self) -> float:
        """The throughput of all GPUs together."""
        assert self.layout.global_batch
        return self.layout.global_batch * self.model.sequence / self.seconds

    @property
    def mfu(self) -> float:
        """Model FLOPs utilisation: `model.flops_per_token` at this throughput, over the peak."""
        gpu = self.run.topology.gpu
        peak = plain_float32_flops(gpu) if self.layout.dtype == "fp32" else peak_flops(gpu, 2)
        return self.tokens_per_second * self.model.flops_per_token / (peak * self.run.world_size)

    @property
    def peak_memory(self) -> int:
        """The bytes in use on the fullest GPU at its fullest moment, as `nvidia-smi` would show."""
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        """Whether that is within the GPU's memory."""
        return self.peak_memory <= self.run.topology.gpu.memory

    @cached_property
    def memory(self) -> dict[str, int]:
        """The parts of `peak_memory`. The overhead is the context's and the allocator's."""
        curve = max(self.run.record.memory.values(), key=lambda each: each.peak)
        held = curve.held[curve.held.sum(axis=1).argmax()].tolist()
        overhead = with_overhead(sum(held)) - sum(held)
        return dict(zip(MEMORY_PARTS, [*held, overhead], strict=True))

    @cached_property
    def time(self) -> dict[str, float]:
        """The parts of `seconds`, on the average GPU.

        A kind of parallelism counts for as long as the GPU waits for it. "pipeline" is the bubble,
        and the messages between stages.
        """
        record, ranks = self.run.record, self.run.world_size
        parts, class_size = defaultdict[str, float](float), record.class_sizes()
        for span in record.spans:
            if span.kind == "compute":
                part = span.name if span.name == RECOMPUTATION else "compute"
                part = "optimizer" if span.phase == "optimizer" else part
                parts[part] += (span.end - span.start) * class_size(span.rank) / ranks
        for stretch in stretches(record):
            if stretch.call and (part := self._cause(stretch.call)) != "pipeline":
                parts[part] += (stretch.end - stretch.start) * class_size(stretch.rank) / ranks
        if self.layout.pp > 1:
            parts["pipeline"] = self.seconds - sum(parts.values())
        return {part: parts[part] for part in TIME_PARTS}

    @property
    def bottleneck(self) -> str:
        """What limits the layout.

        That is "memory" if it does not fit. Otherwise it is the largest part of `time` after
        compute, or "compute" if none of those takes a twentieth of the step.
        """
        if not self.fits:
            return "memory"
        losses = {part: seconds for part, seconds in self.time.items() if part != "compute"}
        largest = max(losses, key=losses.__getitem__)
        return largest if losses[largest] >= self.seconds / 20 else "compute"

    @property
    def expected_error(self) -> float:
        """The mean error of `seconds`, as a share, on published steps that no fit had seen."""
        return job_figures().time_error

    def caveats(self) -> list[str]:
        """Return sentences on the error to expect, and on what could make it larger here."""
        return caveats_for(self.model, self.layout, self.run)

    def summary(self) -> str:
        """Return the time and the memory with their parts, and the error to expect."""
        gpus, gpu = self.run.world_size, self.run.topology.gpu
        replicas = phrases.counted(self.layout.replicas(gpus), "replica")
        passes = self.layout.micro_batches(gpus)
        least = self.seconds / 2000  # what would be shown as 0.0%
        times = (f"{part} {s / self.seconds:.1%}" for part, s in self.time.items() if s >= least)
        sizes = (f"{part} {show_size(size)}" for part, size in self.memory.items() if size)
        room = (
            f"fits in {show_size(gpu.memory)}"
            if self.fits
            else (f"does not fit in {show_size(gpu.memory)}")
        )
        lines = [
            f"{self.model} on {gpus:,} × {gpu.name}",
            f"Layout({self.layout})",
            f"  {replicas}, with {passes:,} micro-batch{'es' * (passes > 1)} each",
            f"Step time: {show_seconds(self.seconds)} ± {self.expected_error:.0%}, "
            f"{self.tokens_per_second:,.0f} tokens a second, MFU {self.mfu:.1%}",
            f"  {', '.join(times)}",
            f"Peak memory: {show_size(self.peak_memory)}, which {room}",
            f"  {', '.join(sizes)}",
            f"Limited by: {self.bottleneck}",
            *self.caveats(),
        ]
        return Text("\n".join(lines))

    def __repr__(self) -> str:
        return str(self.summary())

    def _cause(self, call: CallRow) -> str:
        stage = self.run.world_size // self.layout.pp
        members = self.run.record.groups[call.group]
        if members[0] // stage != members[-1] // stage:
            return "pipeline"
        if call.name in ("weights", "gradients", "gradient norm"):
            return "data parallelism"
        if call.op.startswith("all_to_all"):
            return "expert parallelism"
        return "tensor parallelism" if call.peer is None else "context parallelism"


def simulate_step(
    model: Transformer, layout: Layout, topology: Topology, *, fold: bool = True
) -> Prediction:
    """Simulate one steady training step with AdamW, on all the GPUs of a cluster.

    The step runs on shapes alone, with measured op costs. A layout that does not fit is still
    timed, as if the GPUs had the memory.

    Args:
        model: The model to train.
        layout: How the step is divided between the GPUs.
        topology: The cluster.
        fold: Whether one rank of each stage stands for the others. False simulates every rank,
            which is far slower and, unless a caveat says otherwise, gives the same time.

    Raises:
        InvalidShape: If the layout is impossible. The message names the sizes at fault.

    Example:
        >>> model = sim.planning.Transformer.preset("llama3-8b")
        >>> cluster = sim.Topology.preset("dgx-h100", nodes=8)
        >>> step = sim.planning.simulate_step(model, sim.planning.Layout(), cluster)
        >>> step.fits, step.layout.global_batch
        (False, 64)
    """
    check_types(model=model, layout=layout, topology=topology)
    layout = checked(model, layout, topology.world_size)
    args = model, layout, topology.gpu
    run = run_on_shapes(train_step, args, topology, layout.pp if fold else None)
    return Prediction(model, layout, run)


def run_on_shapes(
    program: Callable[..., object],
    args: tuple[object, ...],
    topology: Topology,
    stages: int | None,
    gpus: int | None = None,
) -> Run:
    """Run a program with no limit on memory, folded into one rank for each of `stages`."""
    gpus = gpus or topology.world_size
    run = launch.run(
        program,
        gpus,
        args=args,
        topology=replace(topology, gpu=replace(topology.gpu, memory=math.inf)),
        device="meta",
        op_costs="measured",
        fold=(stages, gpus // stages) if stages else None,
        timeout=None,
    )
    run.topology = replace(run.topology, gpu=topology.gpu)
    return run


def check_types(**arguments: object) -> None:
    """Raise if a model, a layout or a topology is something else, such as only its name."""
    kinds = {
        "model": (Transformer, "Transformer.preset('llama3-8b')"),
        "layout": (Layout, "Layout(tp=8)"),
        "topology": (Topology, "sim.Topology.preset('dgx-h100', nodes=8)"),
    }
    for name, given in arguments.items():
        kind, example = kinds[name]
        if not isinstance(given, kind):
            raise TypeError(
                f"{name} must be a {kind.__name__} such as {example}, not {given!r:.60}."
            )
