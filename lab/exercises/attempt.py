"""What a checker is handed: the answer, a way to run it, and requirements to hold it to."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import simulators as sim
from lab.exercises import budgets
from lab.exercises.differences import Name, brief, difference
from simulators import dist, mpi, phrases, units
from simulators.errors import SimulatorError, SimulatorWarning
from simulators.trace.steps import Step

WALL_TIMEOUT = 10  # seconds
PROCESS_WALL_TIMEOUT = 90  # the first run also has to import PyTorch or mpi4py
ROUNDING = 1 + 1e-9  # so that an answer that meets a budget exactly is within it
MOST_DIFFERENCES = 4


class Unmet(Exception):
    """A requirement that the answer does not meet. The first one ends the check.

    Attributes:
        mistake: What to count it under, among a whole class's answers.
    """

    def __init__(self, message: str, mistake: str = "") -> None:
        super().__init__(message)
        self.mistake = mistake or message.partition("\n")[0]


class Unanswered(Exception):
    """A checker found that the answer, which is no function, is still the lesson's stub."""


def with_other_advice(error: SimulatorError, advice: str) -> Unmet:
    """Turn an error into a failed requirement, with `advice` in place of its last line.

    That line is general advice, which the exercise may rule out.
    """
    facts = str(error).rpartition("\n")[0]
    return Unmet(f"{type(error).__name__}: {facts}\n{advice}")


@dataclass
class Scorecard:
    """What the verdict is made from, however the checker ends."""

    out_of: float = 1
    with_hidden: bool = False
    has_hidden: bool = False  # whether the checker has asked
    run: sim.Run | None = None
    time: float | None = None  # that was last held to a budget
    budgets_met: list[str] = field(default_factory=list)
    stages: list[tuple[str, float]] = field(default_factory=list)  # with their points

    @property
    def points(self) -> float:
        """The points of the stages that have been passed."""
        return round(sum(points for _, points in self.stages), 9)


class Attempt:
    """One answer that is being checked, with the means to run it and to state requirements.

    Requirements are about the latest run. The first one that is not met ends the check, so put the
    most basic first. A checker may run the answer as often as it likes. Arrays that are made
    outside a program are read-only on ranks, so hand the answer a copy of any that it may change.

    Attributes:
        answer: What the reader passed: a function, a number, a plan or anything else.
    """

    def __init__(self, answer: Any, card: Scorecard) -> None:
        self.answer = answer
        self._card = card

    @property
    def hidden(self) -> bool:
        """Whether the hidden checks are to be made, as they are by `collective-lab grade`.

        Put them under `if attempt.hidden:`, which `collective-lab assign` empties.
        """
        self._card.has_hidden = True
        return self._card.with_hidden

    def run(self, program: Callable[..., Any], world_size: int, **options: Any) -> sim.Run:
        """Run a program as `sim.run` does, and return the `Run`.

        The defaults are `echo=False` and a `wall_timeout` of 10 s. A run that fails ends the check,
        with its diagnosis as the verdict.
        """
        return self._keep(_quietly(sim.run, program, world_size, **options))

    def run_pytorch(self, program: Callable[..., Any], world_size: int, **options: Any) -> sim.Run:
        """Do as `run`, for a program that uses real PyTorch, as `sim.pytorch.run` takes it.

        The default `wall_timeout` is 90 s. Where PyTorch is missing, the check ends with a verdict
        that says how to install it.
        """
        options = {"wall_timeout": PROCESS_WALL_TIMEOUT, **options}
        return self._keep(_quietly(sim.pytorch.run, program, world_size, **options))

    def run_mpi(self, program: Callable[..., Any], world_size: int, **options: Any) -> sim.Run:
        """Do as `run`, for a program that uses mpi4py, as `collective-lab mpiexec` would run it.

        The program and the answer must import mpi4py inside their functions. It need not be
        installed. The default `wall_timeout` is 90 s.
        """
        options = {"wall_timeout": PROCESS_WALL_TIMEOUT, **options}
        return self._keep(_quietly(mpi.run, program, world_size, **options))

    def find_bugs(self, program: Callable[..., Any], world_size: int, **options: Any) -> None:
        """Search a program as `sim.find_bugs` does, and require that it finds no bug.

        The first finding is the verdict, and its run is the latest. The default is 60 `tries`.
        Call `run` first, to check the results with no fault.
        """
        found = sim.find_bugs(program, world_size, **{"tries": 60, **options})
        if found.was_stopped:
            raise KeyboardInterrupt  # half a search must not pass an answer
        for finding in found[:1]:
            self._card.run = finding.run
            text = f"{finding.summary}\n{finding.symptom}\n{finding.parting or ''}"
            raise Unmet(text.rstrip(), finding.symptom.partition("\n")[0])
        tried = f"{found.tries} tries on {phrases.counted(world_size, 'rank')}"
        self._card.budgets_met.append(f"The search found no bug in {tried}.")

    def call(self, *args: Any) -> Any:
        """Call an answer that is an ordinary function, and return its value.

        It runs on a rank of its own for at most 10 s, so that a loop that never ends is reported.
        It therefore cannot call `sim.run` itself.
        """
        self.require(
            callable(self.answer), f"The answer must be a function, not {brief(self.answer)}."
        )
        run = _quietly(sim.run, _call, 1, args=(self.answer, args))
        if run.error is not None:
            raise run.error
        return run.results[0]

    def require(self, condition: object, message: str) -> None:
        """End the check as wrong, with `message` as the reason, unless `condition` is true."""
        if not condition:
            raise Unmet(message)

    def expect(
        self,
        results: Sequence[Any],
        *,
        rtol: float = 1e-5,
        atol: float = 1e-8,
        name: Name = "result",
        mistakes: Mapping[str, Sequence[Any]] | None = None,
    ) -> None:
        """Require that each rank `r` returned `results[r]`.

        Results may be numbers, arrays, tensors, text, or lists and dicts of them. Expected
        integers must match exactly, and floats as in `numpy.isclose`. Dtypes are not compared, and
        a tensor or an array of one element counts as a number.

        Args:
            name: What the verdict calls a result, such as "the accuracy". If each rank returns
                a tuple, this can be a tuple of names.
            mistakes: For each piece of advice, the results of the mistake that it cures. The
                verdict adds the advice if the answer's results are those. A sum in place of a
                mean is noticed without this.
        """
        run = self._latest()

        def differences(wanted: Sequence[Any], ranks: int = 1) -> list[tuple[str, int]]:
            if len(wanted) != run.world_size:
                raise ValueError(f"expect takes {run.world_size} results, one for each rank.")
            return [
                (fault, rank)
                for rank, got in enumerate(run.results)
                if (fault := difference(got, wanted[rank], rtol, atol, name, ranks))
            ]

        advice = [text for text, wrong in (mistakes or {}).items() if not differences(wrong)]
        faults = differences(results, ranks=1 if advice else run.world_size)
        lines = [f"{phrases.ranks(who)}: {what}" for what, who in phrases.grouped(faults).items()]
        listed = f"Wrong results {self._where()}:{phrases.bullets(lines, MOST_DIFFERENCES)}"
        if faults:
            raise Unmet(
                "\n".join([listed, *advice[:1]]), [*advice, f"Wrong results: {faults[0][0]}"][0]
            )

    def award(self, points: float, stage: str) -> None:
        """Give `points` of the exercise's points for a stage, such as "right values".

        Call it after the stage's requirements. The answer keeps these points whatever fails later,
        and gets all that are left if nothing does.
        """
        self._card.stages.append((stage, checked_points(points)))
        if self._card.points > self._card.out_of:
            awarded, self._card.stages = self._card.points, self._card.stages[:-1]
            raise ValueError(
                f"The checker awards {awarded:g} points, but the exercise has "
                f"{self._card.out_of:g}. Give @exercise a larger points=."
            )

    def limit_time(
        self, budget: units.Duration, *, advice: str = "", per_step: bool = False
    ) -> None:
        """Require that the run took at most `budget` of simulated time, such as "45 us".

        If it took longer, the verdict lists by line where the last rank's time went, and adds
        `advice`. With `per_step`, the budget is for one training step, as in `Run.step`.
        """
        used = self._card.time = self._step().time if per_step else self._latest().time
        if per_step:
            self._limit(budgets.TIME.per_step(), "A step took {}", used, budget, advice)
        else:
            self._limit(budgets.TIME, "It took {}", used, budget, advice)

    def limit_exposed(
        self, budget: units.Duration, *, advice: str = "", per_step: bool = False
    ) -> None:
        """Require that no rank had more than `budget` of communication that compute did not hide.

        That is the time in which one of its transfers is under way, and it computes nothing.
        Waiting for a late rank does not count. With `per_step`, the budget is for the mean rank in
        one training step, as in `Run.step`.
        """
        used = self._step().exposed if per_step else budgets.most_exposed(self._latest())
        fact = f"{'A step' if per_step else 'It'} left {{}} of communication exposed"
        kind = budgets.EXPOSED.per_step() if per_step else budgets.EXPOSED
        self._limit(kind, fact, used, budget, advice)

    def limit_bytes(self, budget: units.Quantity, *, advice: str = "") -> None:
        """Require that all ranks together sent at most `budget`, such as "2 MB".

        If they sent more, the verdict lists the bytes by line, and adds `advice`.
        """
        sent = sum(pair["bytes"] for pair in self._latest().pairs)
        self._limit(budgets.BYTES, "It sent {}", sent, budget, advice)

    def limit_memory(self, budget: units.Quantity, *, advice: str = "") -> None:
        """Require that no rank's tensors ever held more than `budget`, such as "2 GB".

        If they did, the verdict lists what they were at the peak, and adds `advice`. NumPy's arrays
        do not count, so see to it that the answer works with tensors.
        """
        peak = max(self._latest().peak_memory)
        self._limit(budgets.MEMORY, "A GPU's memory peaked at {}", peak, budget, advice)

    def forbid(self, *calls: str) -> None:
        """Require that no rank made any of these `dist` calls, such as "all_reduce"."""
        banned = _known(calls)
        for row in self._latest().calls:
            self.require(row["op"] not in banned, f"{_made(row)} Do without it here.")

    def allow_only(self, *calls: str) -> None:
        """Require that the ranks communicated through no `dist` calls but these."""
        allowed = _known(calls)
        for row in self._latest().calls:
            self.require(row["op"] in allowed, f"{_made(row)} Use only {', '.join(calls)} here.")

    def __reduce__(self) -> tuple[Any, ...]:
        # A program that mentions `attempt.answer` takes a copy to each rank, without earlier runs.
        return Attempt, (self.answer, Scorecard(with_hidden=self._card.with_hidden))

    def _keep(self, run: sim.Run) -> sim.Run:
        self._card.run = run
        if run.error is not None:
            raise run.error
        return run

    def _limit(
        self, kind: budgets.Resource, fact: str, used: float, budget: object, advice: str
    ) -> None:
        limit = kind.read(budget, "the budget")
        fact = f"{fact.format(kind.show(used))} {self._where()}"
        if used > limit * ROUNDING:
            text = f"{fact}, over the budget of {kind.show(limit)}.{kind.explain(self._latest())}"
            raise Unmet(f"{text}\n{advice}".rstrip(), kind.mistake)
        self._card.budgets_met.append(f"{fact}, within the budget of {kind.show(limit)}.")

    def _step(self) -> Step:
        if (step := self._latest().step) is None:
            raise Unmet("The run made no training step, since it had no backward pass.")
        return step

    def _where(self) -> str:
        return f"on {phrases.counted(self._latest().world_size, 'rank')}"

    def _latest(self) -> sim.Run:
        if self._card.run is None:
            raise RuntimeError("The checker must call attempt.run before it judges a run.")
        return self._card.run


def checked_points(points: float) -> float:
    """Return a number of points, and refuse anything else."""
    if isinstance(points, bool) or not isinstance(points, Real) or not 0 <= points < math.inf:
        raise ValueError(f"Points are a number from 0 up, not {brief(points)}.")
    return float(points)


def _quietly(start: Callable[..., sim.Run], *args: Any, **options: Any) -> sim.Run:
    options = {"wall_timeout": WALL_TIMEOUT, "echo": False, **options, "check": False}
    with warnings.catch_warnings(action="ignore", category=SimulatorWarning):  # see run.warnings
        return start(*args, **options)


def _call(rank: int, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    return function(*args)


def _known(calls: Sequence[str]) -> Sequence[str]:
    """Check that the names are calls of `dist`, since a misspelt one would forbid nothing."""
    for name in calls:
        if name not in dist.__all__:
            raise ValueError(f"dist has no call {name!r}. {phrases.choices(name, dist.__all__)}")
    return [*calls, "isend", "irecv"] if "batch_isend_irecv" in calls else calls


def _made(row: dict[str, Any]) -> str:
    return f"Rank {row['rank']} calls dist.{row['op']} at {row['line']}."
