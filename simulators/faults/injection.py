"""A fault in one run: when it began, and what it did.

Faults are frozen, so that one can serve many runs. Each run breaks its faults down into basic ones,
which act on a rank, the network or a message, and keeps the state of each in an `Injection`.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Generic, TypeGuard, TypeVar

from simulators.errors import SimulatorError
from simulators.faults.base import Fault, OnCall, OnFile, RunInfo
from simulators.faults.links import LinkFault, NetworkFault
from simulators.faults.messages import MessageFault
from simulators.faults.ranks import RankFault

MAX_FAULTS = 2**18
BASIC = (RankFault, NetworkFault, MessageFault)

HOOKS: dict[type[Fault], tuple[str, ...]] = {
    RankFault: ("stretch", "capacity", "error", "kills", "freezes"),
    LinkFault: ("slows_by",),
    MessageFault: ("corrupt", "holds_for", "error"),
}
"""A subclass of one of these bases has an effect only if it overrides one of the base's hooks."""

F = TypeVar("F", bound=Fault)
F_co = TypeVar("F_co", bound=Fault, covariant=True)


class Injection(Generic[F_co]):
    """One basic fault of a run, with its progress. Its `number` names it on every host."""

    def __init__(self, number: int, fault: F_co, parents: tuple[Fault, ...], seed: int) -> None:
        self.number, self.fault, self.seed = number, fault, seed
        self.parents = parents  # the faults that it is a part of, from the outermost in
        trigger = fault.trigger
        # The start is infinite until the call or message that the fault waits for has come.
        self.start = trigger if isinstance(trigger, float) else math.inf
        self.seen = 0  # how many of those calls or messages have gone by
        self.struck: float | None = None  # when it first had an effect
        self.reached: tuple[int, ...] = ()  # the ranks whose numbers it changed
        self._lasts = fault.lasts

    @property
    def given(self) -> Fault:
        """The fault as the user wrote it."""
        return self.parents[0] if self.parents else self.fault

    @property
    def end(self) -> float:
        """When the fault is over."""
        return self.start + self._lasts

    @cached_property
    def random(self) -> Random:
        """The generator for the fault's hooks, which is the same on every host."""
        return Random(f"fault {self.seed} {self.number}")

    @property
    def caller(self) -> int | None:
        """The rank whose call or file starts the fault, if one does."""
        if not isinstance(trigger := self.fault.trigger, OnCall | OnFile):
            return None
        if trigger.rank is not None:
            return trigger.rank
        return self.fault.rank if isinstance(self.fault, RankFault) else 0

    @property
    def story(self) -> str:
        """What happened, after the story of the whole fault if this is a part of one."""
        whole = _story_for_parts(self.given)
        return f"{whole}: {self.fault.story()}" if whole else self.fault.story()

    @property
    def label(self) -> str:
        """The word that the views write where the fault acts."""
        return str(_label_for_parts(self.given) or self.fault.label or type(self.fault).__name__)

    def took_effect(self, time: float) -> None:
        """Note that the fault had an effect. Only the first time is kept."""
        if self.struck is None:
            self.struck = time


def is_of(injection: Injection[Fault], base: type[F]) -> TypeGuard[Injection[F]]:
    """Return whether the injection's fault is of this class, in a way that type checkers follow."""
    return isinstance(injection.fault, base)


@dataclass(frozen=True, repr=False, eq=False)
class RemainingParts(Fault):
    """What a restart has left of a fault with parts. In the trace it passes for the whole."""

    whole: Fault
    remaining: tuple[Fault, ...]

    def parts(self, world: RunInfo) -> Sequence[Fault]:
        """Return the parts that are left, with times that count from the restart."""
        return self.remaining

    def story(self) -> str:
        """Return the story that comes before those of the parts, if there is one."""
        return _story_for_parts(self.whole)

    @property
    def label(self) -> str:  # type: ignore[override]
        """The label that replaces those of the parts, if there is one."""
        return _label_for_parts(self.whole)

    def __repr__(self) -> str:
        return repr(self.whole)


class WatchedFaults(list[Fault]):
    """A list of faults that keeps the injections which a run makes of it.

    The supervisor passes one to `sim.run`, to learn afterwards what became of each part.
    """

    def __init__(self, faults: Iterable[Fault]) -> None:
        super().__init__(faults)
        self.injections: list[Injection[Fault]] = []


def inject(faults: Iterable[Fault], world: RunInfo) -> list[Injection[Fault]]:
    """Check a run's faults, and return an injection for each of their basic parts."""
    if not isinstance(faults, Iterable) or isinstance(faults, str):
        raise TypeError(f"faults takes a list, such as faults=[{faults!r}].")
    injections: list[Injection[Fault]] = []
    complete: set[type[Fault]] = set()
    for given in faults:
        if not isinstance(given, Fault) or type(given) is Fault:
            raise TypeError(
                f"Each fault comes from simulators.faults, such as Crash(1), not {given!r}."
            )
        for fault, parents in _basic_parts(given, (), world):
            if type(fault) not in complete:
                _check_complete(fault)
                complete.add(type(fault))
            injections.append(Injection(len(injections), fault, parents, world.seed))
            if len(injections) > MAX_FAULTS:
                raise ValueError(f"A run takes {MAX_FAULTS:,} faults, counting one for each rank.")
    if isinstance(faults, WatchedFaults):
        faults.injections = injections
    return injections


def _basic_parts(
    fault: Fault, parents: tuple[Fault, ...], world: RunInfo
) -> Iterator[tuple[Fault, tuple[Fault, ...]]]:
    """Yield each basic fault in the tree of parts, with the faults that it is a part of."""
    fault.check(world)
    parts = fault.parts(world)
    for part in parts if isinstance(parts, Iterable) else [None]:
        if not isinstance(part, Fault):
            raise TypeError(
                f"{type(fault).__name__}.parts() must return a list of faults, not {parts!r}."
            )
        # These are broken down already: one rank's copy of a Jitter, and what a restart has left.
        is_final = type(part) is type(fault) or isinstance(fault, RemainingParts)
        if part is fault:
            yield part, parents
        elif is_final and isinstance(part, BASIC):
            part.check(world)
            yield part, (*parents, fault)
        else:
            yield from _basic_parts(part, (*parents, fault), world)


def _check_complete(fault: Fault) -> None:
    """Raise a `TypeError` that says what to define, if a fault's class lacks something."""
    name = type(fault).__name__
    if not isinstance(fault, BASIC):
        raise TypeError(
            f"{name} does not say what it does. Define parts(self, world), which returns the other "
            "faults that it is made of. For a new effect, subclass faults.RankFault, "
            "faults.LinkFault or faults.MessageFault instead."
        )
    for base, hooks in HOOKS.items():
        if isinstance(fault, base) and not fault._overrides(base, *hooks):
            methods = [f"{hook}()" for hook in hooks if callable(getattr(base, hook))]
            raise TypeError(
                f"{name} has no effect. Define {' or '.join(methods)}, which "
                f"help(faults.{base.__name__}) describes."
            )
    if not isinstance(story := fault.story(), str) or not story:
        raise TypeError(
            f"{name} has no words for the trace. Define story(self), which returns what happened, "
            'such as "rank 2 overheated".'
        )
    if wrong := [each for each in fault.causes if not issubclass(each, SimulatorError)]:
        raise TypeError(
            f"{name} would cause a {wrong[0].__name__}. Its error() must return an error from "
            "simulators.errors, such as DeviceError."
        )


def _story_for_parts(whole: Fault) -> str:
    """The parts of a basic fault tell their own story, so only a compound one adds to it."""
    return "" if isinstance(whole, BASIC) else whole.story()


def _label_for_parts(whole: Fault) -> str:
    return "" if isinstance(whole, BASIC) else whole.label
