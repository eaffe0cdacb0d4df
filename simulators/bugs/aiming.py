"""Making a fault for a site, and the round numbers that faults are given."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, fields
from typing import Any

from simulators.bugs.sites import Reason, Site
from simulators.faults import Delay, Fault, Freeze, MessageFault, RankFault, SlowLink, Straggler

DURATIONS = [float(f"{digit}e{power}") for power in range(-6, 9) for digit in (1, 2, 5)]
SLOWDOWNS = [1.1, 1.2, 1.5, 2.0, 3.0, 5.0, 10.0, 100.0]
AIMS = {"rank", "src", "dst", "nth", "a", "b", "ranks", "at"}  # the arguments that a site gives


def rounded_up(seconds: float) -> float:
    """Return the next of 1, 2, 5, 10 and so on."""
    return next((each for each in DURATIONS if each >= seconds), DURATIONS[-1])


def rounded_down(seconds: float) -> float:
    """Return the previous of 1, 2, 5, 10 and so on."""
    return next((each for each in reversed(DURATIONS) if each <= seconds), DURATIONS[0])


def round_between(least: float, most: float) -> float:
    """Return the number with the fewest digits that is well inside a range."""
    middle = (least + most) / 2
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 18))
    return next(each for each in rounded if abs(each - middle) <= (most - least) / 3)


def delays_at(site: Site, long: float) -> Iterator[Fault]:
    """Yield faults that only make something late. After `long`, all else has had time to happen."""
    if site.polls:
        yield Straggler(site.rank, 10)
    elif site.dst is not None:
        yield Delay(site.rank, site.dst, site.nth, by=long)
    elif site.limit:
        yield Freeze(site.rank, site.at, rounded_up(1.5 * site.limit))
    else:
        yield Freeze(site.rank, site.at, long)
        if site.reason is Reason.POLL:  # the loop around it may give up after a while
            yield Freeze(site.rank, site.at, rounded_up(10 * long))
        yield from (Freeze(site.rank, site.at, round_between(*each)) for each in site.windows)


def faults_at(kind: type[Fault], site: Site, long: float) -> Iterator[Fault]:
    """Yield faults of a class that the user has chosen, if it can act at this site."""
    names = {field.name for field in fields(kind)}
    is_own_moment = site.reason not in (Reason.ANY_SOURCE, Reason.POLL, Reason.TIMEOUT)
    if not is_own_moment or (site.dst is None and names & {"src", "a"}):
        return
    known: dict[str, Any] = {
        "rank": site.rank, "ranks": [site.rank], "at": site.at, "nth": site.nth,
        "src": site.rank, "dst": site.dst, "a": site.rank, "b": site.dst,
    }  # fmt: skip
    arguments = {name: value for name, value in known.items() if name in names}
    if not isinstance(site.at, float) and "rank" not in names and "at" in names:
        arguments["at"] = site.time  # a trigger would count the calls of rank 0
    yield kind(**arguments)
    if "duration" in names:
        yield kind(**arguments, duration=long)


def check_can_be_aimed(kind: Any) -> None:
    """Raise unless this is a fault, or a class of faults for which a site gives all arguments."""
    if isinstance(kind, Fault):
        return
    if not (isinstance(kind, type) and issubclass(kind, Fault)):
        raise TypeError(f"faults takes classes of faults, such as [faults.Crash], not {kind!r}.")
    needed = {f.name for f in fields(kind) if f.default is f.default_factory is MISSING} - AIMS
    if needed:
        raise TypeError(
            f"The search cannot choose the {min(needed)} of a {kind.__name__}. Give that a "
            f"default, or pass a whole fault, {kind.__name__}(...), which is then tried as it is."
        )


def only_delays(fault: Fault) -> bool:
    """Return whether a fault makes things late, and breaks nothing."""
    return delay_of(fault, 1) > 0 and not fault.hangs


def total_delay(faults: Sequence[Fault], length: float) -> float:
    """Return by how much some faults can hold up a run that would take `length`, at most."""
    return sum(delay_of(fault, length) for fault in faults)


def delay_of(fault: Fault, length: float) -> float:
    """Return that for one fault. A message that is lost is not late."""
    if isinstance(fault, MessageFault):
        return 0 if fault.hangs else fault.holds_for()
    if isinstance(fault, RankFault) and fault.freezes:
        return fault.lasts
    if isinstance(fault, Straggler | SlowLink):
        return (fault.slowdown - 1) * length
    return math.inf if isinstance(fault, RankFault) and not fault.causes else 0
