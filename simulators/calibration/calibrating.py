"""`calibrate`: choose a machine, fit its figures, and say how far they can be trusted."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import geometric_mean

from simulators import phrases, units
from simulators.calibration import machine, nvlink_domains
from simulators.calibration.curves import (
    TimingCurve,
    check_gpus_per_node,
    curves_of,
    is_large,
    listed,
    placed,
    reach_bandwidth,
    usable,
)
from simulators.calibration.fit import Fit, fit
from simulators.calibration.measurement import Measurement
from simulators.calibration.parameters import MachineFacts, gpu_bandwidth, priors, topology_of
from simulators.calibration.report import evaluate
from simulators.errors import TopologyError
from simulators.hardware import GPU, Generation, find_gpu, is_well_known
from simulators.network.presets import GPUS_PER_NODE
from simulators.network.recipes import MAX_NICS
from simulators.network.topology import Topology

POOR_FIT = 0.15
TOO_FAST = 1.25  # times the bandwidth of the links that the user gave


def calibrate(
    measurements: Iterable[Measurement],
    topology: Topology | None = None,
    *,
    gpus_per_node: int | None = None,
    gpu: str | GPU | None = None,
) -> Topology:
    """Fit a topology's bandwidths, latencies and overheads to measurements of one cluster.

    The result is an ordinary `Topology` with the most nodes of any log. It keeps no measurement, so
    every prediction is a simulation. Its `notes`, which `print` shows, give the error of the fit,
    which figures the logs settled, and what to measure next. Keep a log back and `evaluate` it,
    since the fit's own error flatters.

    Args:
        measurements: A `Measurement`, a list of them, or a list of lists. Those of sendrecv, of
            hypercube and on one rank are left out, with a note.
        topology: A node's wiring and NICs, such as `Topology.load` reads from `nvidia-smi topo -m`.
            Its oversubscription is kept, and the links in a node keep their proportions. Without
            it, a node is GPUs on one switch with a NIC for each, or with fewer if the logs show
            that.
        gpus_per_node: For logs with no device list. The default is that of `topology`, or of the
            other logs, or 8. If NVLink joins several hosts, as in a GB200 rack, they count as one
            node, and this is the number of GPUs in it.
        gpu: What compute is timed as. The default is a `sim.GPU` of your own in `topology`, or else
            the nearest to the card that the logs name.

    Raises:
        TopologyError: If the logs are of different generations of GPU, had different numbers of
            ranks on the nodes of one run, or have more GPUs on a node than `topology`.
        UnsupportedOp: If no measurement can be used.

    Example:
        >>> sizes = ["1 KiB", "1 MiB", "16 MiB", "256 MiB", "4 GiB"]
        >>> times = [2e-5, 5e-5, 1.8e-4, 2.1e-3, 0.033]  # made up
        >>> log = calibration.Measurement("all_reduce", 8, sizes, times, nodes=1, gpu="A100")
        >>> mine = calibration.calibrate(log)
        >>> round(sim.estimate("all_reduce", "2 GiB", mine), 2)
        0.02
    """
    logs, notes = usable(listed(measurements))
    given = None if topology is None else machine.as_cluster(topology)
    logs = _placed(logs, given, gpus_per_node, notes)
    curves, card = curves_of(logs), _card(logs)
    # The logs know the card best. Failing them, the user's word tells what links to expect.
    told = find_gpu(gpu) if gpu else given.gpu if given else None
    generation = machine.generation_of(card or (told.name if told else ""), curves)
    # A topology's GPU may be a guess from a matrix, unless the user built it.
    if told is None or (not gpu and is_well_known(told) and machine.family_of(card or "")):
        told = machine.gpu_named(card or "") or generation.gpu
    starts = [replace(start, gpu=told) for start in _wirings(curves, given, generation)]
    reduces = machine.reduces_in_switch(starts[0], generation, card, curves)
    facts = MachineFacts(
        gpus_per_thread=geometric_mean(log.gpus_per_thread for log in logs),
        in_switch=generation.in_switch if reduces else 0,
        one_node=any(curve.nodes == 1 for curve in curves),
        nics=given is not None,
        nvswitch=machine.has_nvswitch(generation, card),
    )
    best, start = _best_fit(curves, starts, facts)
    result = topology_of(start, best.figures).resized(max(curve.nodes for curve in curves))

    notes = [*_on_the_fit(result, logs), *_on_the_figures(best), *_gaps(curves), *notes]
    notes += _on_the_wiring(result, given)
    if not (given or facts.one_node or machine.has_nvlink(card)) and result.gpus_per_node > 1:
        notes.append(
            f"The links in a node are assumed to be as fast as NVLink, which {card} may lack. If "
            "they are slower, the NICs got the blame. Add a log of one node."
        )
    guessed = not gpu and is_well_known(told) and (card or not given)
    if guessed and told.name not in (card or "").lower():
        notes.append(
            f"Compute is timed as on {told.name}, while the logs name {card or 'no GPU'}. "
            "Set it with gpu=."
        )
    return replace(result, name="calibrated", notes=tuple(notes))


def _best_fit(
    curves: Sequence[TimingCurve], starts: Sequence[Topology], facts: MachineFacts
) -> tuple[Fit, Topology]:
    """Fit each wiring in turn, and return the best fit with its wiring.

    The wirings have ever fewer NICs, so after one that fits far worse the rest are not tried.
    """
    fits: list[Fit] = []
    for start in starts:
        fits.append(fit(curves, start, priors(start, facts)))
        if fits[-1].cost > 2 * min(each.cost for each in fits):
            break
    return min(zip(fits, starts, strict=False), key=lambda pair: pair[0].cost)


def _placed(
    logs: Sequence[Measurement], given: Topology | None, gpus_per_node: int | None, notes: list[str]
) -> list[Measurement]:
    """Give every log its number of nodes, and note where that was assumed."""
    seen = max((log.gpus_per_node or 0 for log in logs), default=0)
    gpus = given.gpus_per_node if given else seen or GPUS_PER_NODE
    if gpus_per_node is not None:
        gpus = check_gpus_per_node(gpus_per_node)
    if joined := [log for log in logs if nvlink_domains.is_too_fast_for_nics(log)]:
        size = gpus if gpus > seen else nvlink_domains.likely_size(joined)
        if not (obstacle := _against_domains(logs, given, size)):
            notes.append(
                "The logs are faster between hosts than NICs can be, so NVLink is taken to join "
                f"{size} GPUs, which count as one node. Set another number with gpus_per_node=."
            )
            return [placed(nvlink_domains.regrouped(log, size), size) for log in logs]
        notes.append(
            "The logs are faster between hosts than NICs can be, but each host still counts as a "
            f"node, so the fit may be poor. That is because {obstacle}."
        )
        return [placed(log, gpus) for log in logs]
    are_all_listed = all(log.nodes is not None for log in logs)
    if gpus_per_node is None and not are_all_listed:
        notes.append(
            f"A log with no device list is assumed to have had up to {gpus} GPUs a node. Set it "
            "with gpus_per_node=."
        )
    elif gpus_per_node not in (None, seen) and are_all_listed:
        notes.append(
            f"gpus_per_node= has no effect, since every log lists its devices. They had up to "
            f"{seen} GPUs on a node, and not {gpus}."
        )
    return [placed(log, gpus) for log in logs]


def _against_domains(logs: Sequence[Measurement], given: Topology | None, size: int) -> str | None:
    """Return why the logs' nodes cannot be NVLink domains of `size` GPUs, if they cannot."""
    for log in logs:
        if not nvlink_domains.fills(log, size):
            cure = "Say how many are used in each with gpus_per_node="
            return f"{nvlink_domains.unfilled(log, size)}. {cure}"
        if given and min(log.world_size, size) > given.gpus_per_node:
            return f"a node of {given.name} has fewer than {size} GPUs. Leave topology= out"
    return None


def _card(logs: Sequence[Measurement]) -> str | None:
    """Return the name of the GPU in the logs, and refuse logs of different machines."""
    cards = sorted({log.gpu for log in logs if log.gpu})
    if len({machine.family_of(card) or card for card in cards}) > 1:
        raise TopologyError(
            f"The logs are of different machines ({', '.join(cards)}). Calibrate each by itself."
        )
    return cards[0] if cards else None


def _wirings(
    curves: Sequence[TimingCurve], given: Topology | None, generation: Generation
) -> list[Topology]:
    """Return the wirings to try: the user's, or typical nodes with ever fewer NICs.

    Fewer NICs are tried only if logs across nodes used different numbers of GPUs on a node, since
    nothing else shows whether GPUs share them.
    """
    gpus = max(curve.gpus_per_node for curve in curves)
    if given and gpus > given.gpus_per_node:
        raise TopologyError(f"A log has {gpus} GPUs on a node, but {given!r} has fewer.")
    if given:
        return [given]
    counts = [count for count in range(min(gpus, MAX_NICS), 0, -1) if gpus % count == 0]
    telling = len({curve.gpus_per_node for curve in curves if curve.nodes > 1}) > 1
    return [machine.typical(generation, gpus, nics) for nics in (counts if telling else counts[:1])]


def _on_the_wiring(result: Topology, given: Topology | None) -> Iterator[str]:
    gpus = phrases.counted(result.gpus_per_node, "GPU")
    nics = phrases.counted(machine.cluster_of(result).nics_per_node, "NIC")
    if not given:
        yield (
            f"A node is assumed to be {gpus} on one switch, with {nics}. For its real wiring, give "
            "topology=Topology.load(its nvidia-smi topo -m)."
        )
        return
    yield f"A node is wired as in {given.name}, with {gpus} and {nics}."
    fitted, nominal = (gpu_bandwidth(machine.cluster_of(each).node) for each in (result, given))
    if fitted > TOO_FAST * nominal:
        yield (
            f"The logs need its links to be {fitted / nominal:.1f} times as fast as they were "
            "given. Check that they are of the same machine."
        )


def _on_the_fit(result: Topology, logs: Sequence[Measurement]) -> Iterator[str]:
    report = evaluate(result, logs)
    sizes = "at 1 MiB and more" if is_large(max(row["size"] for row in report)) else "in all"
    yield (
        f"Fitted to {phrases.counted(len(report), 'row')} of "
        f"{phrases.counted(len(logs), 'measurement')}, with a mean error of {report.error:.1%} "
        f"{sizes}."
    )
    if report.error > POOR_FIT:
        yield (
            "That is a poor fit. The logs may be noisy, or of different machines or settings: "
            "evaluate(topology, measurements) shows which rows are off."
        )


def _on_the_figures(best: Fit) -> Iterator[str]:
    figures = best.figures
    rate, seconds = units.show_bandwidth, units.show_seconds
    overhead = figures["overhead"], figures["overhead"] * figures["overhead_growth"]
    phrase = {
        "bandwidth": f"{rate(figures['bandwidth'])} for each GPU in a node",
        "latency": f"{seconds(figures['latency'])} a hop in a node",
        "nic_bandwidth": f"{rate(figures['nic_bandwidth'])} for each NIC",
        "nic_latency": f"{seconds(figures['nic_latency'])} between nodes",
        "overhead": f"{seconds(overhead[0])} a call, and {seconds(overhead[1])} for large buffers",
    }
    for head, settled in ("Set by the logs", True), ("Mostly assumed, as typical", False):
        if some := [phrase[name] for name in phrase if (name in best.settled) == settled]:
            yield f"{head}: {'; '.join(some)}."
    if "in_switch_efficiency" in figures:
        yield "The switch in a node is taken to reduce (NVLS), as that of this GPU can."


def _gaps(curves: Sequence[TimingCurve]) -> Iterator[str]:
    """Yield a note for each thing that these logs cannot settle."""
    across = {(curve.collective, curve.nodes) for curve in curves if curve.nodes > 1}
    if not across:
        yield "No log crosses nodes, so a prediction for more nodes rests on assumed NICs."
    elif across == {("all_reduce", 2)}:
        yield (
            "On 2 nodes a tree sends about half of what a ring does, and a log does not say which "
            "ran, so the NICs' speed may be off by that much. Add an all_gather, or more nodes."
        )
    if not reach_bandwidth(curves):
        yield "No size reaches 64 MiB, so the bandwidths are uncertain. Measure up to 1 GiB."
