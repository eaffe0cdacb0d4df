"""The flags for faults and for searching, which the commands and `%%ranks` have in common."""

import ast
import re
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lab.scenes.fault_forms import kinds_on_offer
from simulators import Run, faults, phrases, recovery
from simulators.bugs import entry
from simulators.bugs.aiming import check_can_be_aimed
from simulators.bugs.findings import Findings, findings_of
from simulators.bugs.subject import Subject
from simulators.bugs.symptoms import has_spun
from simulators.errors import SimulatorError
from simulators.faults import Fault

EXAMPLE = "Freeze(2, at=OnCall('send'), duration='1 ms')"
TRIGGERS = {kind.__name__: kind for kind in (faults.OnCall, faults.OnMessage, faults.OnFile)}
TRIES, TRIES_WITH_PROCESSES = 200, 40
# A search's own flags, with the number of values that each takes. A repeat leaves them out.
SEARCH_FLAGS = {
    "--find-bugs": 0, "--tries": 1, "--faults": 1, "--fault": 1, "--html": 1, "--save": 1,
    "--chrome-trace": 1,
}  # fmt: skip


def add_fault(command: ArgumentParser, variables: Mapping[str, Any]) -> None:
    """Add --fault, which collects a list of faults."""
    command.add_argument(
        "--fault", type=partial(parse_faults, variables=variables), action="extend", default=[],
        help=f'inject one, such as "{EXAMPLE}"; it can be repeated',
    )  # fmt: skip


def add_search(command: ArgumentParser, variables: Mapping[str, Any], tries: int) -> None:
    """Add --tries and --faults. The number `tries` is the default that the help names."""
    add = command.add_argument
    add("--tries", metavar="N", type=_tries, help=f"the most runs of a search ({tries})")
    add(
        "--faults", metavar="CLASSES", type=partial(_classes, variables=variables), default=[],
        action="extend", help="what a search tries beside delays, such as Crash,Drop",
    )  # fmt: skip


def check_flags(options: Namespace) -> None:
    """Raise if a flag for a search is given with no search."""
    if not options.find_bugs and (options.tries or options.faults):
        raise ValueError(
            "--tries and --faults are for a search, so add --find-bugs. To inject one fault, "
            f'write --fault "{EXAMPLE}".'
        )


def parse_faults(text: str, variables: Mapping[str, Any]) -> list[Fault]:
    """Make a fault from its call in Python's syntax, or take faults from a variable of that name.

    The text is never run. It may hold only classes of faults, triggers and literals.

    Example:
        >>> lab.fault_flags.parse_faults("Crash(1, at=OnCall('barrier', nth=2))", {})
        [Crash(1, at=OnCall(op='barrier', nth=2))]
    """
    try:
        if text in variables:
            value = variables[text]
        else:
            tree = ast.parse(text.strip(), mode="eval")
            value = _value(tree.body, kinds_on_offer(variables) | TRIGGERS)
    except SyntaxError:
        value = None
    except (TypeError, ValueError, SimulatorError) as error:
        raise ArgumentTypeError(f"Cannot make {text}: {error}") from None
    found = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, Fault) for each in found):
        raise ArgumentTypeError(f'{text!r} is no fault. Write one in quotes, as in "{EXAMPLE}".')
    return found


def _value(node: ast.expr, classes: Mapping[str, type]) -> Any:
    if isinstance(node, ast.Call):
        name = re.sub(r"^(sim\.)?faults\.", "", ast.unparse(node.func))
        if name not in classes:
            raise ValueError(f"{name} is no fault or trigger. {phrases.choices(name, classes)}")
        named = {word.arg or "**": _value(word.value, classes) for word in node.keywords}
        return classes[name](*(_value(each, classes) for each in node.args), **named)
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(
            f"{ast.unparse(node)} is not a number, a quoted text or a list of those. A whole fault "
            f'looks like "{EXAMPLE}".'
        ) from None


def _classes(text: str, variables: Mapping[str, Any]) -> list[type[Fault]]:
    kinds, names = kinds_on_offer(variables), [name.strip() for name in text.split(",")]
    for name in names:
        if name not in kinds:
            hint = "A whole fault goes after --fault." if "(" in text else ""
            raise ArgumentTypeError(
                f"There is no class of faults {name!r}. {hint or phrases.choices(name, kinds)}"
            )
        try:
            check_can_be_aimed(kinds[name])
        except TypeError:
            raise ArgumentTypeError(
                f"The search cannot choose all the arguments of a {name}. Give a whole one, as "
                f'--fault "{name}(...)", which is then tried as it is.'
            ) from None
    return [kinds[name] for name in names]


def _tries(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= entry.MOST_TRIES:
        raise ArgumentTypeError(f"give a number from 1 to {entry.MOST_TRIES:,}, not {text!r}")
    return int(text)


def search(
    subject: Subject, options: Namespace, tries: int, repeat: Callable[[list[str]], str]
) -> Findings:
    """Search a script or a cell. `repeat` makes a finding's code from the flags that it needs."""
    chosen = [*options.faults, *options.fault]
    done = entry.search(subject, chosen, tries=options.tries or tries, compares_prints=True)
    found = findings_of(done, lambda _: "")
    needs_restart = done.examiner.subject.start is not subject.start
    for place, finding in enumerate(found):
        flags = [word for fault in finding.faults for word in ("--fault", repr(fault))]
        if has_spun(finding.run) and not options.wall_timeout:  # or the repeat would never end
            flags += ["--wall-timeout", "30s"]
        found[place] = replace(finding, code=repeat(flags + ["--restart"] * needs_restart))
    return found


def without_search(words: Sequence[str]) -> list[str]:
    """Leave the flags of a search out of some options, together with their values."""
    kept, rest = [], iter(words)
    for word in rest:
        name, has_value, _ = word.partition("=")
        flags = [flag for flag in SEARCH_FLAGS if flag.startswith(name)]  # it may be abbreviated
        if len(name) <= len("--") or not flags:
            kept.append(word)
        elif SEARCH_FLAGS[flags[0]] and not has_value:
            next(rest, None)
    return kept


def joined(words: Sequence[str]) -> str:
    """Quote words for a shell. A fault has single quotes in it, so double ones read better."""
    return " ".join(
        f'"{word}"' if "'" in word and not re.search(r'["$`\\!]', word) else shlex.quote(word)
        for word in words
    )


def last_attempt(job: recovery.Job) -> Run:
    """Return the last run of a supervised job, with the error that has ended the job."""
    run = job.attempts[-1]
    run.error = job.error
    return run
