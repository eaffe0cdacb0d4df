"""A run in a few lines of text."""

from collections import Counter, defaultdict

from simulators import phrases
from simulators.hardware import GPU, is_well_known
from simulators.network.topology import Topology
from simulators.op_costs.figures import with_overhead
from simulators.tensors.memory import CATEGORIES
from simulators.trace.activity import ACTIVITIES, joined, most_waited_for, stretches, waits
from simulators.trace.faults import told
from simulators.trace.record import Record
from simulators.trace.steps import Step, typical_step
from simulators.trace.traffic import Traffic
from simulators.units import show_seconds, show_size

MOST_ROWS = 12


class Text(str):
    """A string that a notebook shows as it is, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def summarise(record: Record, topology: Topology, ranks: int, time: float) -> list[str]:
    """Return the lines of `Run.summary`, without the warnings and the error."""
    moved = show_size(Traffic(record.transfers, topology).total())
    head = f"{phrases.counted(ranks, 'rank')} on {topology.name}"
    return [
        f"{head}: {show_seconds(time)} of simulated time, {moved} sent",
        *_time_spent(record, ranks),
        *_storage(record, topology),
        *_training(typical_step(record)),
        *_op_costs(record),
        *_memory(record, topology.gpu),
        *_calls(record),
        *_metrics(record),
        *_faults(record),
    ]


def _time_spent(record: Record, ranks: int) -> list[str]:
    spent: dict[str, float] = dict.fromkeys(ACTIVITIES, 0.0)
    found, class_size = list(stretches(record)), record.class_sizes()
    for stretch in found:
        spent[stretch.activity] += (stretch.end - stretch.start) * class_size(stretch.rank)
    spent["waiting"] = _notable(spent["waiting"])
    if not spent["storage"]:
        del spent["storage"]
    parts = ", ".join(f"{name} {show_seconds(total / ranks)}" for name, total in spent.items())
    lines = [f"The average rank: {parts}"]
    if (worst := most_waited_for(waits(found), class_size)) and _notable(worst[1]):
        lines.append(f"Most waited for: rank {worst[0]}, for {show_seconds(worst[1])} in all")
    return lines


def _notable(seconds: float) -> float:
    """One rank's op on a single number keeps the others waiting for a part of a nanosecond."""
    return seconds if seconds >= 1e-9 else 0


def _storage(record: Record, topology: Topology) -> list[str]:
    if not (topology.storage and (rows := [row for row in record.calls if row.is_storage])):
        return []
    moved: Counter[str] = Counter()
    class_size = record.class_sizes()
    for row in rows:
        moved[row.op] += row.bytes * class_size(row.rank) * (row.status == "done")
    written, read = (show_size(moved[f"storage.{kind}"]) for kind in ("write", "read"))
    busy = sum(end - start for start, end in joined((row.start, row.end) for row in rows))
    return [
        f"Storage ({topology.storage}): {written} written, {read} read, "
        f"in use for {show_seconds(busy)}"
    ]


def _training(step: Step | None) -> list[str]:
    if step is None:
        return []
    which = {1: "the only step, with its start-up", 2: "the second of 2 steps"}.get(
        step.steps, f"the mean of steps 2 to {step.steps:,}"
    )
    time, compute, exposed, idle, hidden = map(
        show_seconds, (step.time, step.compute, step.exposed, _notable(step.idle), step.hidden)
    )
    lines = [
        f"Step time: {time} ({which})",
        f"  compute {compute}, exposed communication {exposed}, idle {idle}",
        f"  communication hidden behind compute: {hidden}",
    ]
    if step.mfu:  # sim.compute takes time, but has no FLOPs to count
        share = f"{step.mfu * 100:.3g}%"
        lines.append(f"  model FLOPs utilisation: {share} (forward and backward, over the peak)")
    return lines


def _op_costs(record: Record) -> list[str]:
    if not any(span.flops for span in record.spans):
        return []
    meaning = "as real kernels take" if record.op_costs == "measured" else "at the GPU's peak speed"
    return [f"Op costs: {record.op_costs} ({meaning})"]


def _memory(record: Record, gpu: GPU) -> list[str]:
    if not record.memory:
        return []
    rank, curve = max(record.memory.items(), key=lambda item: item[1].peak)
    at_peak = zip(CATEGORIES, curve.held[curve.held.sum(axis=1).argmax()], strict=True)
    parts = ", ".join(f"{name} {show_size(size)}" for name, size in at_peak if size)
    lines = [f"Peak memory: {show_size(curve.peak)} on rank {rank} ({parts or 'empty tensors'})"]
    if record.op_costs == "measured" and is_well_known(gpu):
        total = with_overhead(curve.peak)
        verdict = f", which would not fit in {show_size(gpu.memory)}" * (total > gpu.memory)
        lines.append(f"  about {show_size(total)} with CUDA's context and the allocator{verdict}")
    return lines


def _calls(record: Record) -> list[str]:
    calls: Counter[tuple[str, str]] = Counter()
    nbytes: Counter[tuple[str, str]] = Counter()
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    class_size = record.class_sizes()
    for row in record.calls:
        key, ranks = (row.op, row.algorithm or "-"), class_size(row.rank)
        calls[key] += ranks
        nbytes[key] += row.bytes * ranks
        seconds[key] += (row.end - row.start) * ranks
    rows = [
        (*key, f"{n:,}", show_size(nbytes[key] / n), show_seconds(seconds[key] / n))
        for key, n in calls.most_common(MOST_ROWS)
    ]
    header = ("call", "algorithm", "all ranks' calls", "mean size", "mean time")
    return ["", phrases.table([header, *rows])] if rows else []


def _metrics(record: Record) -> list[str]:
    last: dict[str, dict[int, float]] = defaultdict(dict)
    for row in record.metrics:
        last[row.name][row.rank] = row.value
    class_size, rows = record.class_sizes(), []
    for name, values in list(last.items())[:MOST_ROWS]:
        total = sum(value * class_size(rank) for rank, value in values.items())
        rows.append((name, f"{total / sum(map(class_size, values)):.3g}"))
    return ["", phrases.table([("metric", "last value, mean of ranks"), *rows])] if rows else []


def _faults(record: Record) -> list[str]:
    """List the faults that fired. The others are among the run's warnings."""
    fired = [told(row) for row in record.faults if row.start is not None]
    return [f"\nInjected faults:{phrases.bullets(fired, MOST_ROWS)}"] if fired else []
