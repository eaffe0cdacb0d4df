"""`sim.find_bugs`: check its arguments, search, and write the code for what was found."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from simulators import context, launch, pytorch, recovery, units
from simulators.bugs import ctrl_c
from simulators.bugs.aiming import check_can_be_aimed
from simulators.bugs.code import CodeWriter
from simulators.bugs.examiner import Examiner
from simulators.bugs.findings import Findings, findings_of
from simulators.bugs.search import BugSearch
from simulators.bugs.subject import Subject
from simulators.bugs.symptoms import Expectation
from simulators.errors import InProcessError, NotSupported
from simulators.faults import Fault

MOST_TRIES = 1_000_000
RUNNERS: dict[Any, str] = {
    launch.run: "sim.run",
    recovery.supervise: "sim.recovery.supervise",
    pytorch.run: "sim.pytorch.run",
}


def find_bugs(
    program: Callable[..., Any],
    world_size: int,
    *,
    faults: Sequence[type[Fault] | Fault] = (),
    expect: Expectation | None = None,
    tries: int = 200,
    seed: int = 0,
    run_with: Callable[..., Any] = launch.run,
    **options: Any,
) -> Findings:
    """Run a program many times with small delays, and return a list of the ways in which it fails.

    A bug is an error, a warning, or results unlike those of the undisturbed run. The search learns
    from that run where order can matter, and aims there first. Each finding is shrunk to the fewest
    and mildest faults, and has `faults`, `run` and `code`. Print the list to read them, or to read
    what was tried. An empty list is no proof.

    A `Timeout` that a delay has simply outlasted is no bug. The files that a run changes are put
    back before the next, but not those that compiled code, a thread or a subprocess writes. Ctrl-C
    ends the search, and returns what it has found.

    Args:
        faults: Classes of faults that the program should survive, such as `[faults.Crash]`. The
            search chooses their ranks and moments. A whole fault is tried as it is.
        expect: Replaces the test for a bug, for a program that is meant to depend on order. It is
            given each `Run`, failed ones too, while that run's files are there. It is a bug if it
            returns False or raises.
        tries: The most runs with faults, apart from those for shrinking.
        seed: That of the runs and of the search. The same seed gives the same findings.
        run_with: `sim.run`, `sim.pytorch.run`, or `recovery.supervise` for a job that is restarted
            after a failure. The last is chosen by itself if the program calls `load_checkpoint`.
        options: Those of `run_with`. With a dask `client` and no `backend`, its workers share the
            tries.

    Example:
        >>> def first_to_answer(rank):
        ...     if rank == 0:
        ...         return [dist.recv(np.zeros(1)) for _ in range(2)]
        ...     sim.compute(f"{rank} ms")
        ...     dist.send(np.ones(1), dst=0)
        >>> [finding] = sim.find_bugs(first_to_answer, 3, tries=20)
        >>> finding.faults
        [Freeze(1, at=OnCall(op='send'), duration=0.002)]
        >>> finding.run.results[0]
        [2, 1]
    """
    if run_with not in RUNNERS:
        raise ValueError(
            f"run_with must be one of {', '.join(RUNNERS.values())}, not {run_with!r}."
        )
    client = None if "backend" in options else options.pop("client", None)
    options = {name: value for name, value in options.items() if name not in ("check", "echo")}
    subject = Subject(run_with, program, world_size, {**options, "seed": seed})
    caller = sys._getframe(1)
    variables = {id(v): k for k, v in (caller.f_globals | caller.f_locals).items() if k[0] != "_"}
    done = search(subject, faults, expect, tries, client)
    return findings_of(done, partial(_code, done.examiner.subject, variables))


def search(
    subject: Subject,
    faults: Sequence[type[Fault] | Fault] = (),
    expect: Expectation | None = None,
    tries: int = 200,
    client: Any = None,
    compares_prints: bool = False,
) -> BugSearch:
    """Search any job. A script returns nothing, so there `compares_prints` takes that place."""
    faults = _checked(subject, faults, expect, tries)
    with ctrl_c.watching(), _importing_once(subject):
        with context.in_batch():
            (examiner := Examiner(subject, expect, compares_prints)).begin()
            if subject.start is launch.run and _needs_a_supervisor(examiner.undisturbed.run.error):
                examiner = Examiner(
                    replace(subject, start=recovery.supervise), expect, compares_prints
                )
                examiner.begin()
        bugs = BugSearch(examiner, faults)
        if not examiner.is_hopeless:
            bugs.run(tries, client)
    return bugs


@contextmanager
def _importing_once(subject: Subject) -> Iterator[None]:
    """Fork the processes of all tries from one server, as PyTorch takes seconds to import."""
    if subject.start in (launch.run, recovery.supervise):
        yield
        return
    from simulators.processes import servers  # which a search with no processes need not import

    with servers.kept():
        yield


def _checked(subject: Subject, faults: Any, expect: Any, tries: Any) -> list[Any]:
    if not isinstance(faults, Iterable) or isinstance(faults, str):
        raise TypeError("faults takes a list of classes, such as faults=[faults.Crash].")
    for kind in (chosen := list(faults)):
        check_can_be_aimed(kind)
    if expect is not None and not callable(expect):
        raise TypeError(
            "expect takes a function of the run, such as lambda run: run.error is None."
        )
    if not 1 <= units.whole(tries, "tries") <= MOST_TRIES:
        raise ValueError(f"tries must be from 1 to {MOST_TRIES:,}, not {tries}.")
    if subject.options.get("fold") is not None:
        raise NotSupported("A folded run keeps its ranks in step, which hides races. Drop fold=.")
    return chosen


def _needs_a_supervisor(error: BaseException | None) -> bool:
    return isinstance(error, InProcessError) and "recovery.supervise" in error.message


def _code(subject: Subject, variables: Mapping[int, str], faults: Sequence[Fault]) -> str:
    writer = CodeWriter(variables)
    arguments = [writer.program(subject.program), str(subject.world_size)]
    for name, value in subject.options.items():
        if (name, value) != ("seed", 0):
            text = writer.arguments(value) if name == "args" else writer.source(value, name)
            arguments.append(f"{name}={text}")
    found = f"found = {writer.faults(faults)}"
    lines = [*writer.imports, ""]
    if writer.missing:
        lines.append(f"# First set {', '.join(writer.missing)} to what you gave find_bugs.")
    call = f"{RUNNERS[subject.start]}({', '.join(arguments)}, faults=found, check=False)"
    return "\n".join([*lines, found, f"run = {call}"])
