"""What a checker is handed: the answer, a way to run it, and requirements to hold it to."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import simulators as sim
from lab.exercises.budgets import where_the_bytes_went, where_the_time_went
from lab.exercises.differences import Name, brief, difference
from simulators import dist, phrases, units
from simulators.errors import SimulatorError, SimulatorWarning

WALL_TIMEOUT = 10  # seconds
PYTORCH_WALL_TIMEOUT = 90  # the first run also has to import it
ROUNDING = 1 + 1e-9  # so that an answer that meets a budget exactly is within it
MOST_DIFFERENCES = 4


class Unmet(Exception):
    """A requirement that the answer does not meet. The first one ends the check."""


class Unanswered(Exception):
    """A checker found that the answer, which is no function, is still the lesson's stub."""


def with_other_advice(error: SimulatorError, advice: str) -> Unmet:
    """Turn an error into a failed requirement, with `advice` in place of its last line.

    That line is general advice, which the exercise may rule out.
    """
    facts = str(error).rpartition("\n")[0]
    return Unmet(f"{type(error).__name__}: {facts}\n{advice}")


@dataclass
class Findings:
    """What the verdict is made from, however the checker ends."""

    run: sim.Run | None = None
    budgets_met: list[str] = field(default_factory=list)


class Attempt:
    """One answer that is being checked, with the means to run it and to state requirements.

    Requirements are about the latest run. The first one that is not met ends the check, so put the
    most basic first. A checker may run the answer as often as it likes. Arrays that are made
    outside a program are read-only on ranks, so hand the answer a copy of any that it may change.

    Attributes:
        answer: What the reader passed: a function, a number, a plan or anything else.
    """

    def __init__(self, answer: Any, findings: Findings) -> None:
        self.answer = answer
        self._findings = findings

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
        options = {"wall_timeout": PYTORCH_WALL_TIMEOUT, **options}
        return self._keep(_quietly(sim.pytorch.run, program, world_size, **options))

    def find_bugs(self, program: Callable[..., Any], world_size: int, **options: Any) -> None:
        """Search a program as `sim.find_bugs` does, and require that it finds no bug.

        The first finding is the verdict, and its run is the latest. The default is 60 `tries`.
        Call `run` first, to check the results with no fault.
        """
        found = sim.find_bugs(program, world_size, **{"tries": 60, **options})
        if found.was_stopped:
            raise KeyboardInterrupt  # half a search must not pass an answer
        for finding in found[:1]:
            self._findings.run = finding.run
            raise Unmet(f"{finding.summary}\n{finding.symptom}\n{finding.parting or ''}".rstrip())
        tried = f"{found.tries} tries on {phrases.counted(world_size, 'rank')}"
        self._findings.budgets_met.append(f"The search found no bug in {tried}.")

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
        self.require(not faults, "\n".join([listed, *advice[:1]]))

    def limit_time(self, budget: units.Duration, *, advice: str = "") -> None:
        """Require that the run took at most `budget` of simulated time, such as "45 us".

        If it took longer, the verdict lists by line where the last rank's time went, and adds
        `advice`.
        """

        def explain(run: sim.Run) -> str:
            return f"{where_the_time_went(run)}\n{advice}".rstrip()

        limit = units.seconds(budget, "the budget")
        self._limit("took", self._latest().time, limit, units.show_seconds, explain)

    def limit_bytes(self, budget: units.Quantity) -> None:
        """Require that all ranks together sent at most `budget`, such as "2 MB".

        If they sent more, the verdict lists the bytes by line.
        """
        sent = sum(pair["bytes"] for pair in self._latest().pairs)
        limit = units.size(budget, "the budget")
        self._limit("sent", sent, limit, units.show_size, where_the_bytes_went)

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
        return Attempt, (self.answer, Findings())

    def _keep(self, run: sim.Run) -> sim.Run:
        self._findings.run = run
        if run.error is not None:
            raise run.error
        return run

    def _limit(
        self,
        verb: str,
        used: float,
        limit: float,
        show: Callable[[float], str],
        explain: Callable[[sim.Run], str],
    ) -> None:
        fact = f"It {verb} {show(used)} {self._where()}"
        if used > limit * ROUNDING:
            raise Unmet(f"{fact}, over the budget of {show(limit)}.{explain(self._latest())}")
        self._findings.budgets_met.append(f"{fact}, within the budget of {show(limit)}.")

    def _where(self) -> str:
        return f"on {phrases.counted(self._latest().world_size, 'rank')}"

    def _latest(self) -> sim.Run:
        if self._findings.run is None:
            raise RuntimeError("The checker must call attempt.run before it judges a run.")
        return self._findings.run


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
