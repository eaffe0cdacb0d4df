"""The views of a finished run."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lab.plots import charts
from lab.plots import diagnosis as diagnosis_plot
from lab.plots import memory as memory_plot
from lab.plots import network as network_plot
from lab.plots.style import NotebookFigure, new_figure, shortened
from lab.scenes import faults
from lab.scenes.appearance import NO_METRICS
from lab.scenes.diagnosis import diagnosis
from lab.scenes.layouts import WIDTH
from lab.scenes.memory import memory, name_of, time_of_peak
from lab.scenes.metrics import metrics
from lab.scenes.network import Drawing
from lab.scenes.playback import playback
from lab.scenes.rank_classes import class_stretches
from lab.scenes.rows import checked_ranks
from lab.scenes.schema import Scene
from lab.scenes.schema.runs import TimelineScene
from lab.scenes.schema.traffic import LinkLoads, PlaybackTransfer
from lab.scenes.timeline import timeline
from lab.scenes.totals import totals
from lab.widgets.base import View
from simulators import Run, Topology, phrases, units

Window = tuple[units.Duration, units.Duration] | None
AVERAGE_LOAD = "busy, over the run"


class TopologyView(View):
    """A drawing of a topology's devices, switches and links.

    A link's width shows its bandwidth. Given a run, a link's colour shows its load: the share of
    the present round for which it is busy, in its busier direction. A small message spends its
    round on latency, so its links are in use but nearly idle. In `figure()` the load is a share of
    the whole run. Below the drawing are the topology's first 24 `notes`.

    Hover over a link for its bandwidth, latency and load, and click a rank to select it. Tab and
    Enter do so too, on up to 40 shapes.

    A rank or a link that a fault hit has a word beside it, which is filled while the fault lasts.
    A slow link is dashed, and a cut one is dotted. Past 8 nodes, each node is one square. Past 128
    nodes, or 64 ranks without nodes, neighbours share a square.

    Args:
        thing: A `Topology`, or a `Run`.
        window: The part of a run to replay, as `(start, end)` in simulated time.

    Example:
        >>> lab.TopologyView(sim.Topology.ring(4, bandwidth="50 GB/s"))
        <TopologyView of ring...; links: 4 of 50 GB/s>
    """

    def __init__(self, thing: Topology | Run, *, window: Window = None) -> None:
        if isinstance(thing, Topology):
            self._scene = {"title": repr(thing)[1:-1], "network": Drawing(thing).scene()}
        else:
            self._scene = _scene(thing, window) | _traffic(thing, window, None)
        self._scene["panels"] = ["network"]

    def figure(self) -> NotebookFigure:
        """Return the drawing as a Matplotlib figure, with a run's mean load and all its faults."""
        network = self._scene["network"]
        load = self._scene["totals"]["load"] if "totals" in self._scene else None
        with new_figure(network["width"] / 105, 4.9 if load else 4.3) as figure:
            network_plot.network(figure.add_subplot(), network, load, AVERAGE_LOAD)
        return figure

    def __repr__(self) -> str:
        network = self._scene["network"]
        kinds = Counter(edge["bandwidth"] for edge in network["edges"]).most_common(4)
        lines = ", ".join(f"{count:,} of {bandwidth}" for bandwidth, count in kinds)
        return f"<TopologyView of {network['title']}; links: {lines or 'none'}>"


class TrafficView(View):
    """A replay of a run's messages, round by round, with the totals of its traffic.

    Chunks travel along the links of a `TopologyView`. A round chunk is reduced into the
    receiver's, and a square one is copied. The rounds of a pipelined kernel overlap, so there the
    links' load is that of the whole call.

    The grid shows who holds what. A cell has a stripe for each rank whose data the chunk contains,
    or a count where stripes would be too thin. It also has the numbers, for a run's first 256
    transfers of up to 256 elements on up to 16 ranks. They read best with one element a chunk, and
    for `AVG` they are the sums. It shows 16 ranks and 16 chunks, or 64 chunks on up to 8 ranks.

    The matrix has the bytes that went from rank to rank, in 32 blocks a side past 64 ranks. A note
    gives the bytes that went to or from a switch. The busiest links are listed beside it.

    In a folded run, the chunks, the loads and the totals are those of all ranks. The grid shows the
    one group that was simulated.

    Play, step by a round, drag the slider, or go to a transfer. On the slider, the arrow keys step
    and Space plays. Playing gives every round and every gap the same time on screen, while the
    slider is true to simulated time. Hover over a cell for its values.

    Args:
        transfer: The transfer to open at, from the column `transfer` of `run.calls`.
        window: The part to replay, as `(start, end)` in simulated time. At most 6,000 transfers
            and about 1,000 distinct rounds are replayed.

    Raises:
        IndexError: If the run has no such transfer.

    Example:
        >>> def program(rank):
        ...     dist.all_reduce(np.arange(4) + 10 * rank, algorithm="ring")
        >>> lab.TrafficView(sim.run(program, 4, topology=sim.Topology.switch(4)))
        <TrafficView of 4 ranks ...>
        transfer 0: all_reduce (ring) on ranks 0-3, 32 B, 6 rounds
        busiest link: ...
    """

    def __init__(self, run: Run, transfer: int = 0, *, window: Window = None) -> None:
        self._scene = _scene(run, window)
        count = len(run.record.transfers)
        if not 0 <= units.whole(transfer, "transfer") < max(count, 1):
            raise IndexError(f"{run!r} has transfers 0 to {count - 1}, but no {transfer}.")
        self._scene |= _traffic(run, window, transfer)
        self._scene["panels"] = ["network", "grid", "matrix", "links"]

    def figure(self, after_round: int | None = None) -> NotebookFigure:
        """Return a Matplotlib figure of the collective after one of its rounds.

        If the view opens at a send, the figure shows all the run's sends instead.

        Args:
            after_round: How many rounds are over. The default is the middle round.
        """
        scene = self._scene
        specs, transfer = scene["playback"]["specs"], _focused(scene)
        load: LinkLoads | None
        if transfer is None or specs[transfer["spec"]]["message"]:
            grid, after, load, legend = None, 0, scene["totals"]["load"], AVERAGE_LOAD
            messages = (spec["rounds"][0] for spec in specs if spec["message"])
            moves = [move for step in messages for move in step.get("moves", [])]
        else:
            spec = specs[transfer["spec"]]
            rounds = [step for step in spec["rounds"] for _ in range(step["repeat"])]
            animated = [number for number, step in enumerate(rounds, 1) if "moves" in step] or [0]
            after = animated[(len(animated) - 1) // 2] if after_round is None else after_round
            if not 0 <= after <= len(rounds):
                raise IndexError(f"after_round must be 0 to {len(rounds)}, not {after}.")
            load, moves, legend = None, [], f"busy in round {after}"
            if after:
                load, moves = rounds[after - 1].get("load"), rounds[after - 1].get("moves", [])
            if after and spec["load"]:
                load, legend = spec["load"], "busy, over the call"
            grid = None if spec["grid"] is None else scene["playback"]["grids"][spec["grid"]]
        below = ["grid", "matrix"] if grid else ["matrix"]
        wide = _is_wide(scene)
        mosaic: Any = [["network"] * len(below), below] if wide else [["network", *below]]
        with new_figure(11, 8 if wide else 3.8) as figure:
            axes = figure.subplot_mosaic(mosaic)
            network_plot.network(axes["network"], scene["network"], load, legend)
            network_plot.moves(axes["network"], scene["network"], moves)
            network_plot.matrix(axes["matrix"], scene["totals"])
            if grid and transfer:
                network_plot.grid(axes["grid"], grid, transfer.get("numbers"), after)
        return figure

    def __repr__(self) -> str:
        lines = [f"<TrafficView of {self._scene['title']}>"]
        if transfer := _focused(self._scene):
            spec = self._scene["playback"]["specs"][transfer["spec"]]
            rounds = phrases.counted(sum(step["repeat"] for step in spec["rounds"]), "round")
            lines.append(f"transfer {transfer['id']}: {transfer['op']} {spec['what']}, {rounds}")
        for link in self._scene["totals"]["links"][:1]:
            lines.append(f"busiest link: {link['name']}, {units.show_size(link['bytes'])}")
        return "\n".join(lines)


class TimelineView(View):
    """A row for each rank, which shows when it computed, communicated and waited.

    Each row's totals for the window are on the right. Thin bars above a row are spans, and those
    below are async transfers. A "transfer" bar is a copy to or from a `sim.Device`. Bars that are
    too thin to see share a column, in which each kind has a height for its share of the time.

    In a run with modules or autograd, compute is coloured by phase: forward, backward,
    recomputation and optimizer. Communication is exposed while the rank computes nothing, and
    hidden where compute covers it. These add up to the figures of `run.step`. Spans with names
    such as "F3", "B3" and "W3" are drawn as a pipeline's micro-batches, and the idle time around
    them as its bubble.

    A fault is a line where it struck, and a band for as long as it lasted. A cross is a failed
    call, and a diamond is where corrupted numbers reached a rank. In a run with a fault, a wait
    over 8 times as long as all the rest is drawn short, with a gap in it.

    Click a bar for its call, bytes, algorithm and line, and for whom it waited. Drag, or hold Ctrl
    and turn the wheel, to zoom. The arrow keys move between bars, + and - zoom, and 0 shows all.

    A folded run has a row for each simulated rank, and the column "ranks" says for how many ranks
    it stands. Any other rank is shown by the row that stands for it.

    Args:
        ranks: The ranks to show, up to 256. The default is about 64, evenly spaced, and those
            that held others up. The rank that was most waited for has a coloured label.
        window: The part to show, as `(start, end)` in simulated time, such as `(0, "300 us")`.
            Past 16,000 bars the window is drawn as columns, and zooming in shows only the first
            16,000 bars, or the last of a failed run.

    Example:
        >>> def program(rank):
        ...     sim.compute("3 ms" if rank == 1 else "1 ms")
        ...     dist.barrier()
        >>> lab.TimelineView(sim.run(program, 4), window=(0, "2 ms"))
        <TimelineView of ranks 0-3, from 0 s to 2 ms>
    """

    def __init__(self, run: Run, ranks: Iterable[int] | None = None, window: Window = None) -> None:
        self._scene = _scene(run, window) | {"panels": ["timeline"]}
        self._scene["timeline"] = timeline(run, ranks, _limits(run, window))

    def figure(self) -> NotebookFigure:
        """Return the whole window, with each rank's totals, as a Matplotlib figure."""
        scene = self._scene["timeline"]
        with new_figure(10, min(5.6, 1.6 + 0.25 * len(scene["ranks"]))) as figure:
            charts.timeline(figure.add_subplot(), scene, self._scene["folds"])
        return figure

    def __repr__(self) -> str:
        scene = self._scene["timeline"]
        start, end = map(units.show_seconds, (scene["start"], scene["end"]))
        return f"<TimelineView of {phrases.ranks(_ranks_in(scene))}, from {start} to {end}>"


class MetricsView(View):
    """A chart for each name that the ranks passed to `sim.record`.

    The line is the mean over the ranks, and the band is their range. Hover for the values, and use
    the menus to change the axes. At most 12 names are shown, with 400 points each. Neighbouring
    steps are merged so that the band keeps every spike. `run.metrics` has them all.

    Args:
        runs: A `Run`, a list of runs, or a dict of runs by label.
        x: What the horizontal axis shows, "time" or "step".

    Example:
        >>> def program(rank, rate):
        ...     for step in range(5):
        ...         sim.record(loss=rate**step)
        >>> runs = {rate: sim.run(program, 2, args=(rate,)) for rate in (0.5, 0.9)}
        >>> lab.MetricsView(runs, x="step")
        <MetricsView of loss against step, for 0.5, 0.9>
    """

    def __init__(self, runs: Run | Mapping[Any, Run] | Sequence[Run], x: str = "time") -> None:
        if x not in ("time", "step"):
            raise ValueError(f"x must be 'time' or 'step', not {x!r}.")
        if not isinstance(runs, Mapping):
            listed: Any = runs if isinstance(runs, list | tuple) else [runs]
            runs = {f"run {number}": run for number, run in enumerate(listed, start=1)}
        named = {str(label): _checked(run) for label, run in runs.items()}
        self._scene = {"title": "Metrics", "panels": ["metrics"], "metrics": metrics(named, x)}

    def figure(self) -> NotebookFigure:
        """Return the charts, three to a row, as a Matplotlib figure."""
        scene = self._scene["metrics"]
        columns = min(3, max(1, len(scene["charts"])))
        rows = max(1, -(-len(scene["charts"]) // columns))
        with new_figure(6 if columns == 1 else 11, 3.3 * rows) as figure:
            for place, chart in enumerate(scene["charts"], start=1):
                ax = figure.add_subplot(rows, columns, place)
                charts.metric(ax, chart, scene["x"], scene["several"])
            if not scene["charts"]:
                figure.suptitle(NO_METRICS)
        return figure

    def __repr__(self) -> str:
        scene = self._scene["metrics"]
        names = ", ".join(chart["name"] for chart in scene["charts"]) or "nothing"
        labels = dict.fromkeys(s["label"] for chart in scene["charts"] for s in chart["series"])
        runs = f", for {', '.join(labels)}" if scene["several"] else ""
        return f"<MetricsView of {names} against {scene['x']}{runs}>"


class MemoryView(View):
    """What one rank's tensors hold over time, by category, and every rank's peak.

    All ranks share one scale. The legend gives the bytes at the cursor, and a diamond marks the
    peak within the window. The GPU's capacity is a dashed line once a rank has used half of it. A
    solid line marks an `AllocationError`, with the refused request as a bar on top of what was in
    use. A spike with no width is memory that was allocated and freed at one moment.

    Click the chart to go to that time, or a bar to select its rank. Past 64 ranks, a bar is the
    fullest of its neighbours, and only the ranks of the bars have curves. All curves but the first
    are thinned to about 16,000 points together, and keep their peaks. In a folded run, only the
    simulated ranks have curves and bars, and "× 8" means that one stands for 8 ranks.

    Args:
        rank: The rank at whose peak the view opens. The default is one that ran out of memory,
            or else the fullest.
        window: The part to show, as `(start, end)` in simulated time.

    Example:
        >>> def program(rank):
        ...     held = sim.zeros(250_000 * (rank + 1))
        >>> lab.MemoryView(sim.run(program, 2))
        <MemoryView: rank 1 peaks at 2 MB>
        ...
    """

    def __init__(self, run: Run, rank: int | None = None, window: Window = None) -> None:
        self._scene = _scene(run, window) | {"panels": ["memory"]}
        first = None if rank is None else checked_ranks(run, [units.whole(rank, "rank")])[0]
        self._scene["memory"] = memory(run, _limits(run, window), first)
        self._scene["opensAt"] = time_of_peak(self._scene["memory"])

    def figure(self) -> NotebookFigure:
        """Return the opening rank's memory, and every rank's peak, as a Matplotlib figure."""
        scene = self._scene["memory"]
        ratios = [3.2, 1.2] if scene["ranks"] > 1 else [3.2]
        with new_figure(10, sum(ratios)) as figure:
            above, *below = figure.subplots(len(ratios), height_ratios=ratios, squeeze=False).flat
            memory_plot.over_time(above, scene, self._scene["window"], self._scene["folds"])
            if below:
                memory_plot.peaks(below[0], scene)
        return figure

    def __repr__(self) -> str:
        scene = self._scene["memory"]
        held = memory_plot.at_peak(scene, scene["first"])
        parts = zip(scene["categories"], held, strict=True)
        lines = [f"{name}: {units.show_size(n)}" for name, n in parts if n]
        lines += [last["text"] for last in scene["requests"].get(str(scene["first"]), [])[-1:]]
        rank, peak = name_of(scene, scene["first"]), units.show_size(sum(held))
        return f"<MemoryView: {rank} peaks at {peak}>{phrases.bullets(lines)}"


class DiagnosisView(View):
    """Who waited for whom, or whose calls disagreed, when a run failed.

    Each box is a group of ranks at one line of the program, and an arrow means "waits for". A
    cycle of arrows is a deadlock. A dashed box holds ranks that wait for nobody, such as those
    that had returned, crashed or frozen. Hover over a box for its code. In a `Dashboard`, a click
    on it selects its first rank.

    Args:
        run: A failed run, which `sim.run` returns if you pass `check=False`.

    Example:
        >>> def program(rank):
        ...     dist.recv(np.empty(1), src=1 - rank)
        >>> lab.DiagnosisView(sim.run(program, 2, check=False))
        <DiagnosisView: Deadlock>
          rank 0: in recv..., waiting for rank 1
          rank 1: in recv..., waiting for rank 0
    """

    def __init__(self, run: Run) -> None:
        self._scene = {"title": _title(run), "panels": ["diagnosis"], "diagnosis": diagnosis(run)}
        self._scene["faults"] = faults.story(run)

    def figure(self) -> NotebookFigure:
        """Return the boxes and arrows as a Matplotlib figure."""
        scene = self._scene["diagnosis"]
        with new_figure(8, 0.5 + scene["height"] / 95) as figure:
            diagnosis_plot.diagnosis(figure.add_subplot(), scene)
        return figure

    def __repr__(self) -> str:
        scene = self._scene["diagnosis"]
        lines = [
            f"{box['who']}: {box['doing']}"
            + (f" at {box['line']}" if box["line"] else "")
            + (f", waiting for {box['waitsFor']}" if box["waits"] else "")
            for box in scene["boxes"]
        ]
        return f"<DiagnosisView: {scene['title']}>{phrases.bullets(lines)}"


class Dashboard(View):
    """All the views that apply to a run, with one time slider and one selected rank.

    It has the panels of `TrafficView` and `TimelineView`, and those of `MemoryView`, `MetricsView`
    and `DiagnosisView` if the run had tensors, metrics or an error. Those classes say how to read
    each panel. A click on a rank or a moment in one panel selects it in all. The run's first 8
    faults are listed at the top, each with a button that goes to its moment.

    After `import lab`, this is what a `Run` at the end of a cell shows. The kernel sends the data
    once, so playing it never waits for Python.

    Args:
        ranks: The timeline's rows, up to 256. The default is about 64.
        window: The part to show, as `(start, end)` in simulated time, such as `(0, "300 us")`.

    Example:
        >>> def program(rank):
        ...     dist.all_reduce(sim.ones(1000))
        >>> lab.Dashboard(sim.run(program, 4))
        <Dashboard of 4 ranks ...>
    """

    def __init__(self, run: Run, ranks: Iterable[int] | None = None, window: Window = None) -> None:
        scene = self._scene = _scene(run, window) | _traffic(run, window, None)
        scene["timeline"] = timeline(run, ranks, _limits(run, window))
        scene["panels"] = ["network", "grid", "timeline", "matrix", "links"]
        if _is_wide(scene):  # then the grid has room for a neighbour
            scene["panels"] = ["network", "grid", "matrix", "timeline", "links"]
        if not run.record.transfers or run.world_size == 1:
            scene["panels"] = ["timeline", "network"]
        if run.record.memory or run.record.refusals:
            scene["memory"] = memory(run, scene["window"], others=_ranks_in(scene["timeline"]))
            scene["panels"].insert(scene["panels"].index("timeline") + 1, "memory")
            if scene["memory"]["failure"]:
                scene["opensAt"] = time_of_peak(scene["memory"])
        if run.record.metrics:
            scene["metrics"] = metrics({"run": run}, "time")
            scene["panels"].append("metrics")
        if run.error is not None:
            scene["diagnosis"] = diagnosis(run)
            scene["panels"].insert(0, "diagnosis")

    def figure(self) -> NotebookFigure:
        """Return the main panels as a Matplotlib figure, with only the first of the metrics."""
        scene = self._scene
        shown = set(scene["panels"]) - (set() if "matrix" in scene["panels"] else {"network"})
        heights = {"diagnosis": 2.6, "timeline": 2.6, "memory": 2.8} | (
            {"network": 4.2} if _is_wide(scene) else {}
        )
        above = [name for name in heights if name in shown]
        below = [name for name in ("network", "matrix", "metrics") if name in shown - {*above}]
        # The last row is a mosaic of its own, so that the timeline's totals do not narrow it.
        mosaic: Any = [*([name] for name in above), *[[[below]]] * bool(below)]
        ratios = [heights[name] for name in above] + [3.4] * bool(below)
        with new_figure(11, 0.4 + sum(ratios)) as figure:
            axes = figure.subplot_mosaic(mosaic, height_ratios=ratios)
            told = [shortened(line["text"], 120) for line in scene["faults"]["lines"]]
            figure.suptitle(scene["title"] + phrases.bullets(told, 2))
            charts.timeline(axes["timeline"], scene["timeline"], scene["folds"])
            if "memory" in axes:
                memory_plot.over_time(
                    axes["memory"], scene["memory"], scene["window"], scene["folds"]
                )
            if "network" in axes:
                network_plot.network(axes["network"], scene["network"])
            if "matrix" in axes:
                network_plot.matrix(axes["matrix"], scene["totals"])
            if "metrics" in axes:
                charts.metric(axes["metrics"], scene["metrics"]["charts"][0], "time", False)
            if "diagnosis" in axes:
                diagnosis_plot.diagnosis(axes["diagnosis"], scene["diagnosis"])
        return figure

    def __repr__(self) -> str:
        return f"<Dashboard of {self._scene['title']}>"


def _checked(run: Any) -> Run:
    if not isinstance(run, Run):
        raise TypeError(f"A view takes the Run that sim.run returns, not {type(run).__name__}.")
    return run


def _title(run: Run) -> str:
    return repr(_checked(run))[len("<Run: ") : -1]


def _limits(run: Run, window: Window) -> tuple[float, float]:
    if window is None:
        return 0.0, run.time
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window must be (start, end), such as (0, '300 us'), not {window!r}.")
    start, end = (units.seconds(time, "The window's edge") for time in window)
    if start >= end or start > run.time:
        raise ValueError(f"window must run forward and begin by {units.show_seconds(run.time)}.")
    return start, min(end, run.time)


def _scene(run: Run, window: Window) -> Scene:
    """Build the parts of a scene that every view of a run has."""
    title, limits = _title(run), _limits(run, window)
    return {
        "title": title,
        "window": limits,
        "folds": faults.folds([run], limits),
        "classes": class_stretches(run),
        "faults": faults.story(run),
    }


def _traffic(run: Run, window: Window, focus: int | None) -> Scene:
    """Build the parts of a scene that show the topology and replay the traffic on it."""
    drawing = Drawing(run.topology)
    return {
        "network": faults.damaged(run, drawing, faults.corrupted(run)),
        "playback": playback(run.record, drawing, _limits(run, window), focus),
        "totals": totals(run, drawing),
        "focus": focus,
    }


def _focused(scene: Scene) -> PlaybackTransfer | None:
    """Return the transfer that the scene opens at, or else its first, if it has any."""
    transfers = scene["playback"]["transfers"]
    first = next(iter(transfers), None)
    return next((transfer for transfer in transfers if transfer["id"] == scene["focus"]), first)


def _ranks_in(timeline: TimelineScene) -> list[int]:
    return [rank for rank in timeline["ranks"] if rank is not None]


def _is_wide(scene: Scene) -> bool:
    return scene["network"]["width"] > WIDTH
