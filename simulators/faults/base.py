"""What all faults have in common, and the events that can start one."""

import inspect
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

from simulators import units
from simulators.errors import InvalidRank, SelfSend, SimulatorError
from simulators.faults.arguments import CheckedArguments, Trigger
from simulators.network.topology import Topology

ErrorClasses = tuple[type[SimulatorError], ...]


class RunInfo(NamedTuple):
    """What a fault may know of its run: the number of ranks, the topology and the seed."""

    size: int
    topology: Topology
    seed: int


@dataclass(frozen=True, repr=False)
class OnCall(Trigger):
    """The moment just before a rank makes a certain `dist` call, as a fault's `at=`.

    Attributes:
        op: The kind of call, or None for any. A kind takes in its variants: "send" counts `isend`,
            and "all_gather" counts `all_gather_into_tensor`.
        nth: Which of those calls it is, counted from 0.
        rank: Whose calls count. The default is the rank that the fault is on, or else rank 0.

    Example:
        >>> def program(rank):
        ...     for step in range(5):
        ...         sim.compute("1 s")
        ...         dist.barrier()
        >>> crash = faults.Crash(1, at=faults.OnCall("barrier", nth=2))
        >>> round(sim.run(program, 2, faults=[crash], check=False).faults[0]["start"])
        3
    """

    op: str | None = None
    nth: int = 0
    rank: int | None = None

    def check(self, world: RunInfo) -> None:
        """Raise `InvalidRank` if the run does not have the rank."""
        check_ranks(self, [self.rank], world)


@dataclass(frozen=True, repr=False)
class OnMessage(Trigger):
    """The moment at which the `nth` transfer from `src` to `dst` starts, as a fault's `at=`.

    Transfers are counted from 0, in the order in which their calls start to move data. Those
    inside collectives count too, even empty ones. So the count depends on the collective's
    algorithm: name it with `algorithm=`.

    Example:
        >>> crash = faults.Crash(2, at=faults.OnMessage(0, 1))
        >>> run = sim.run(lambda rank: dist.barrier(), 3, faults=[crash], check=False)
        >>> run.crashed
        [2]
    """

    src: int
    dst: int
    nth: int = 0

    def check(self, world: RunInfo) -> None:
        """Raise an error unless `src` and `dst` are two different ranks of the run."""
        check_ranks(self, [self.src, self.dst], world)
        if self.src == self.dst:
            message = f"{self} waits for a message from a rank to itself, and there are none."
            raise SelfSend(self.src, message=message)


@dataclass(frozen=True, repr=False)
class OnFile(Trigger):
    """The moment just before a rank opens, renames or removes a file, as a fault's `at=`.

    Files take no simulated time, so no `at` in seconds could fall between two of them.

    Attributes:
        name: The file's name without its folder. It may have wildcards, as `*.json` does.
        nth: Which use of such a file it is, counted from 0. Reading counts too.
        rank: Whose uses count. The default is the rank that the fault is on, or else rank 0.

    Example:
        >>> import os
        >>> def program(rank):
        ...     for name in ("model", "optimizer"):
        ...         sim.save({"step": 1}, name)
        >>> run = sim.run(program, 1, faults=[faults.Crash(0, at=faults.OnFile("optimizer"))])
        >>> os.path.exists("model"), os.path.exists("optimizer")
        (True, False)
    """

    name: str = "*"
    nth: int = 0
    rank: int | None = None

    def check(self, world: RunInfo) -> None:
        """Raise an error if the name has a folder, or the run does not have the rank."""
        if not isinstance(self.name, str) or os.path.basename(self.name) != self.name:
            raise ValueError(f"{self} needs a file's name as text, without its folder.")
        check_ranks(self, [self.rank], world)


Moment = units.Duration | OnCall | OnMessage | OnFile


@dataclass(frozen=True, repr=False)
class Fault(CheckedArguments):
    """The base of all faults, which are the values that `sim.run` takes as `faults=`.

    A fault starts at its argument `at`, which is a simulated time such as "3 ms", an `OnCall`, an
    `OnMessage` or an `OnFile`. It comes before anything else of that instant. It lasts for its
    `duration` or, without one, to the end of the run. The same faults and seed give the same run.

    A fault that names a rank or link which the run lacks is refused before any rank starts. If a
    run succeeds and one of its faults never fired, a warning gives the reason.

    A new fault is one class. Subclass a built-in fault to vary it. Subclass `Fault` and define
    `parts` to combine several. Subclass `RankFault`, `LinkFault` or `MessageFault` for a new
    effect. A class with fields of its own needs `@dataclass(frozen=True)`. Fields that are named
    like those of the built-in faults, such as `rank`, `at` and `duration`, are checked like them,
    and their times become seconds.

    Attributes:
        label: The word that the views write where the fault acts. The default is the class's name.

    Example:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class PowerLoss(faults.Fault):
        ...     node: int
        ...     at: float = 0.0
        ...
        ...     def parts(self, world):
        ...         return [faults.Crash(2 * self.node + gpu, self.at) for gpu in range(2)]
        >>> sim.run(lambda rank: sim.compute("1 s"), 4, faults=[PowerLoss(1, "5 ms")]).crashed
        [2, 3]
    """

    # With an annotation, even `ClassVar`, a subclass's field `label` would come before all others.
    label = ""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if (args or kwargs) and "__init__" not in vars(cls):
            _check_fields_are_declared(cls, args, kwargs)
        return super().__new__(cls)

    def parts(self, world: RunInfo) -> Sequence["Fault"]:
        """Return the faults that this one is made of. By default that is only itself.

        Parts may have parts of their own.

        Args:
            world: The run's `size`, `topology` and `seed`. Draw any random choice from that seed.
        """
        return [self]

    def story(self) -> str:
        """Say what happened, as a clause in the past tense, such as "rank 2 crashed".

        It is the `effect` in `run.faults`, and appears in summaries, errors and views. A fault that
        is made of `parts` needs no story. If it has one, that comes before the story of each part.
        """
        return ""

    @property
    def causes(self) -> ErrorClasses:
        """The exact classes of the errors that this fault can cause.

        `recovery.supervise` restarts a job that ends with one of them. They follow from the hooks
        that the class defines, so a subclass seldom needs to set them.
        """
        return ()

    @property
    def hangs(self) -> bool:
        """Whether the fault leaves ranks waiting for good, with no error to tell them so."""
        return False

    @property
    def trigger(self) -> float | OnCall | OnMessage | OnFile:
        """What starts the fault: its `at`, in seconds if that is a time, or 0 if it has none."""
        at = getattr(self, "at", 0.0)
        is_ready = isinstance(at, float | OnCall | OnMessage | OnFile)
        return at if is_ready else units.seconds(at, "at")

    @property
    def lasts(self) -> float:
        """The fault's `duration` in seconds, or infinity if it has none."""
        duration = getattr(self, "duration", None) or math.inf
        return duration if isinstance(duration, float) else units.seconds(duration, "duration")

    def check(self, world: RunInfo) -> None:
        """Raise an error if the fault names a rank or a link that the run does not have."""
        arguments = vars(self)
        named = [arguments.get(name) for name in ("rank", "src", "dst")]
        check_ranks(self, [*named, *(arguments.get("ranks") or ())], world)
        if not isinstance(trigger := self.trigger, float):
            trigger.check(world)

    def _overrides(self, base: type["Fault"], *hooks: str) -> bool:
        """Return whether this fault's class has its own version of any of these hooks of `base`."""
        return any(getattr(type(self), hook) is not getattr(base, hook) for hook in hooks)

    def _for_how_long(self) -> str:
        return "" if math.isinf(self.lasts) else f" for {units.show_seconds(self.lasts)}"


def check_ranks(owner: CheckedArguments, ranks: Iterable[int | None], world: RunInfo) -> None:
    """Raise `InvalidRank` if a fault or trigger names a rank that the run does not have."""
    for rank in ranks:
        if rank is not None and not 0 <= rank < world.size:
            message = f"{owner} names rank {rank}, but they go from 0 to {world.size - 1}."
            raise InvalidRank(rank, world.size, message=message)


def _check_fields_are_declared(cls: type[Fault], args: Any, kwargs: Any) -> None:
    """Explain a call that fails because the class has annotations, but is no dataclass."""
    inherited = {field.name for field in fields(cls)}
    if new := [name for name in inspect.get_annotations(cls) if name not in inherited]:
        try:
            inspect.signature(cls.__init__).bind(None, *args, **kwargs)
        except TypeError:
            raise TypeError(
                f"{cls.__name__} does not take these arguments. To make {new[0]} one of them, put "
                "@dataclass(frozen=True) above the class."
            ) from None
