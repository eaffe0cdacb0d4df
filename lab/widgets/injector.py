"""Pick a fault, aim it, and see the faulty run beside the healthy one."""

import sys
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import replace
from time import monotonic
from typing import Any

import ipywidgets

from lab.examples import small_job
from lab.plots.side_by_side import of_search, with_fault
from lab.plots.style import NotebookFigure
from lab.scenes.experiment import Experiment
from lab.scenes.fault_forms import TIMING, Aim, FaultForm, form_of, is_fault_class, kinds_on_offer
from lab.scenes.fault_options import FaultOptions, Target, label
from lab.scenes.network import Drawing
from lab.scenes.schema import Scene
from lab.scenes.schema.traffic import TargetClick
from lab.scenes.side_by_side import search_scene, side_by_side
from lab.widgets.comparison import TaskBar
from lab.widgets.controls import ControlledView, Slider
from simulators import Run, Topology, context, phrases, units
from simulators.bugs.aiming import check_can_be_aimed
from simulators.bugs.findings import Findings
from simulators.errors import InvalidRank, TopologyError
from simulators.faults import Fault

MOST_RANKS, FOR_GOOD = 64, "for good"
TRIES, LONGEST_SEARCH = 100, 60  # the second is in real seconds, for which the kernel is busy


class FaultInjector(ControlledView):
    """A view in which you pick a fault, aim it, and compare the run with the healthy one.

    It offers the built-in faults, and every subclass of `faults.Fault` that is a variable where it
    is called. A class is aimed by its first arguments: `rank`; `a` and `b`; `src` and `dst`; or
    `ranks`. Its `at`, `nth`, `duration` and its first other number get sliders.

    *Find bugs* searches as `sim.find_bugs` does, with delays and the chosen class of fault, and
    shows the findings until a control is changed. It stops after 100 tries, after a minute, or when
    you interrupt the kernel.

    Args:
        program: Run as by `sim.run`. It must work without faults. The default trains on a ring.
        world_size: From 2 to 64.
        fault: The class of fault to begin with, or its name.

    Attributes:
        controls: The ipywidgets "fault", "target", "at", "nth", "size", "duration" and "checksums".
        healthy: The run without the fault.
        faulty: The run with it, or None while the fault is refused.
        code: Python that makes both runs.
        findings: What the latest search has found, or None before the first.

    Example:
        >>> injector = lab.FaultInjector(lambda rank: dist.barrier(), 2, fault="SocketFailure")
        >>> type(injector.faulty.error).__name__
        'TransportError'
    """

    healthy: Run
    faulty: Run | None  # None while the fault is refused
    code: str
    findings: Findings | None = None
    _injected: Sequence[Fault]

    def __init__(
        self,
        program: Callable[..., Any] | None = None,
        world_size: int = 4,
        *,
        args: Sequence[Any] = (),
        topology: Topology | None = None,
        fault: str | type[Fault] = "Crash",
    ) -> None:
        if not 2 <= units.whole(world_size, "world_size") <= MOST_RANKS:
            raise ValueError(f"The injector takes 2 to {MOST_RANKS} ranks, not {world_size:,}.")
        caller = sys._getframe(1)
        variables = {**caller.f_globals, **caller.f_locals}
        # IPython keeps old outputs under names such as _3, which may hold outdated classes.
        variables = {name: value for name, value in variables.items() if name[0] != "_"}
        self._kinds = kinds_on_offer(variables)
        if not isinstance(fault, str) and is_fault_class(fault):
            self._kinds[fault.__name__], fault = fault, fault.__name__
        if not isinstance(fault, str) or fault not in self._kinds:
            raise ValueError(
                f"fault names a kind, not {fault!r}. {phrases.choices(fault, self._kinds)}"
            )
        if program is None:
            program = small_job.train
            topology = topology or Topology.ring(world_size, "100 MB/s", "10 us")
        job, began = Experiment(program, world_size, args, topology), monotonic()
        self._healthy = job.observe()
        self.healthy = self._healthy.run
        if self.healthy.error is not None:
            self.healthy.error.add_note("The injector needs a program that works without faults.")
            raise self.healthy.error
        self._variables = {  # by what names the printed code can refer to them
            id(value): name
            for name, value in variables.items()
            if any(value is given for given in (program, topology, *args, *self._kinds.values()))
        }
        # A program that retries may go on for ever once something is broken.
        self._job = replace(job, wall_timeout=5 + 20 * (monotonic() - began))
        self._drawing = Drawing(self.healthy.topology)
        self._choices = choices = FaultOptions(self._job, self._healthy, self._drawing)

        self.controls = {
            "fault": ipywidgets.Dropdown(options=list(self._kinds), value=fault),
            "target": ipywidgets.Dropdown(),
            "at": Slider(choices.moments[2 * len(choices.moments) // 5], choices.moments),
            "nth": ipywidgets.IntSlider(),
            "size": Slider(choices.lengths[0], choices.lengths),
            "duration": Slider(FOR_GOOD, [*choices.lengths, FOR_GOOD]),
            "checksums": ipywidgets.Checkbox(False),
        }
        self._offered: FaultForm | None = None  # what the controls are set up for
        self._button, self._bar = ipywidgets.Button(description="Find bugs"), TaskBar()
        self._button.on_click(lambda _: self.search())
        self._start(ipywidgets.Box([self._button, self._bar], layout={"flex_flow": "row wrap"}))
        self._scene_widget.on_msg(self._clicked)

    def search(self, tries: int = TRIES) -> None:
        """Search with delays and the chosen class of fault, as the button does."""
        deadline = monotonic() + LONGEST_SEARCH

        def report(task: str, done: int, total: int) -> None:
            self._bar(task, done, total)
            if total and monotonic() > deadline:
                raise KeyboardInterrupt  # the search ends with what it has found

        reporting = copy_context()
        reporting.run(context.batch_progress.set, report)
        job = replace(self._job, checksums=self.controls["checksums"].value)
        self._button.disabled = True
        try:
            self.findings = reporting.run(job.search, self._to_try(), tries, self._variables)
            self._scene = search_scene(self.findings)
        finally:
            self._button.disabled = False
        self._scene_widget.draw(self._scene)
        self._say("Change a control to go back to your own fault.")

    def _to_try(self) -> list[type[Fault] | Fault]:
        """Return the chosen class, or the fault as it is set if a search cannot make its like."""
        kind = self._kinds[self.controls["fault"].value]
        try:
            check_can_be_aimed(kind)
        except TypeError:
            return [*self._injected]
        return [kind]

    def figure(self) -> NotebookFigure:
        """Draw the view as it is now, as a Matplotlib figure."""
        if "findings" in self._scene:
            return of_search(self._scene)
        return with_fault(self._scene, self._told()[:2])

    def __repr__(self) -> str:
        if "findings" in self._scene:
            return repr(self.findings)
        found = self._scene.get("spread")
        fates, returned = (found["ranks"], found["results"]) if found else ([], [])
        ranks = [f"{who}: {fate} (reached: {reached})" for who, reached, fate in fates]
        results = [
            f"result of {who}: healthy {healthy}, faulty {faulty} ({difference})"
            for who, healthy, faulty, difference in returned
        ]
        lines = phrases.bullets(self._told() + ranks, 16) + phrases.bullets(results)
        return f"<FaultInjector: {self._scene['title']}>{lines}"

    def _told(self) -> list[str]:
        if "refusal" in self._scene:
            return [self._scene["refusal"]]
        return [line["text"] for line in self._scene["faults"]["lines"]]

    def _clicked(self, _: object, click: TargetClick, __: object) -> None:
        assert self._offered
        target, aim = self.controls["target"], self._offered.aim
        with self._changing():
            self._offer_targets(aim, self._choices.clicked(aim, target.value, click))

    def _offer(self) -> FaultForm:
        """Suit the controls to the chosen class of fault, and return its form."""
        controls, choices = self.controls, self._choices
        form = form_of(self._kinds[controls["fault"].value], self._job.world_size)
        aim, size, before = form.aim, form.size, self._offered
        is_new_kind = before is None or before.kind is not form.kind
        is_new_aim = before is None or before.aim != aim
        if is_new_aim:
            targets = choices.targets(aim)
            self._offer_targets(aim, targets[min(1, len(targets) - 1)])
        if aim == "message":
            controls["nth"].max = choices.transfers.get(controls["target"].value, 0)
            if is_new_aim:
                controls["nth"].value = 2 * controls["nth"].max // 5
        if size:
            sizes, usual = choices.sizes(form, controls["target"].value, controls["nth"].value)
            options = tuple((str(each), each) for each in sizes)
            if is_new_kind or options != controls["size"].options:
                controls["size"].options, controls["size"].value = options, usual
                controls["size"].description = size
        if is_new_kind and "duration" in form.arguments:
            self._offer_durations(can_last=form.arguments["duration"] is None)
        shown = form.arguments.keys() & TIMING | {"fault", "checksums", "size" if size else ""}
        for name, control in controls.items():
            is_shown = name in shown or (name == "target" and aim != "nothing")
            control.layout.display = None if is_shown else "none"
        self._offered = form
        return form

    def _offer_durations(self, can_last: bool) -> None:
        """Offer "for good" only for a class in which that is what no `duration` means."""
        control, lengths = self.controls["duration"], self._choices.lengths
        if can_last != (control.options[-1][1] == FOR_GOOD):
            control.options = [(each, each) for each in lengths + [FOR_GOOD] * can_last]
            control.value = FOR_GOOD if can_last else lengths[len(lengths) // 3]

    def _offer_targets(self, aim: Aim, chosen: Target) -> None:
        targets = dict.fromkeys([*self._choices.targets(aim), chosen])
        self.controls["target"].options = [(label(aim, target), target) for target in targets]
        self.controls["target"].value = chosen

    def _simulate(self) -> Scene:
        form = self._offer()
        values = {name: control.value for name, control in self.controls.items()}
        kind, aim, target = form.kind, form.aim, values["target"]
        given = [list(part) if isinstance(part, tuple) else part for part in target]
        named = {form.size: values["size"]} | {name: values[name] for name in TIMING}
        named = {k: v for k, v in named.items() if k in form.arguments and v != FOR_GOOD}
        parts = [*map(repr, given), *(f"{name}={value!r}" for name, value in named.items())]
        arguments = f"({', '.join(parts)})"
        call = kind.__name__ + arguments
        is_built_in = kind is kinds_on_offer({}).get(kind.__name__)
        name = (
            f"faults.{kind.__name__}"
            if is_built_in
            else self._variables.get(id(kind), kind.__name__)
        )
        job = replace(self._job, checksums=values["checksums"])
        self.code = job.code(name + arguments, self._variables)
        scene: Scene = {
            "title": call,
            "code": self.code,
            "targets": self._choices.scene(aim, target),
        }
        try:
            job = replace(job, faults=[kind(*given, **named)])
            observed = job.observe()
        except (TypeError, ValueError, InvalidRank, TopologyError) as error:
            self.faulty, self._injected = None, ()
            return scene | {
                "panels": ["network", "spread", "code"],
                "network": self._drawing.scene(job.world_size),
                "refusal": f"{type(error).__name__}: {error}",
            }
        self.faulty, self._injected = observed.run, job.faults
        endings = job.endings() if observed.run.error else []
        return scene | side_by_side(self._healthy, observed, self._drawing, endings)
