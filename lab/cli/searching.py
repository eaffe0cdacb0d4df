"""`collective-lab find-bugs` and `--find-bugs`: search a script, and say how to repeat each bug."""

import sys
from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from lab import fault_flags
from lab.widgets.findings import FindingsView
from simulators import recovery
from simulators.bugs.findings import Findings
from simulators.bugs.subject import Subject
from simulators.launch import run


def add_to_launcher(command: ArgumentParser) -> None:
    """Give `torchrun` or `mpiexec` the options of a search."""
    summary = "run it many times with small delays, and list the ways in which it fails"
    command.add_argument("--find-bugs", action="store_true", help=summary)
    fault_flags.add_search(command, {}, fault_flags.TRIES_WITH_PROCESSES)


def find_bugs(job: partial[Any], options: Namespace) -> Findings:
    """Search the job that `job()` would run, and print what is found."""
    subject = Subject(job.func, job.args[0], job.args[1], job.keywords)
    repeat = partial(_command, options)
    if job.func in (run, recovery.supervise):
        found = fault_flags.search(subject, options, fault_flags.TRIES, repeat)
    else:
        tries = options.tries or fault_flags.TRIES_WITH_PROCESSES
        print(
            f"collective-lab: Each of up to {tries:,} tries runs the whole script in new "
            "processes, so keep it short. Ctrl-C stops with what has been found.",
            file=sys.stderr,
        )
        found = fault_flags.search(subject, options, tries, repeat)
    print(found, flush=True)
    if options.html:
        FindingsView(found).save_html(options.html)
        print(f"Wrote {options.html}")
    return found


def _command(options: Namespace, flags: list[str]) -> str:
    """Return the command as it was typed, with `flags` in place of those for the search."""
    name, *words = options.typed
    theirs = getattr(options, "words", options.passed_on)
    end = len(words) - len(theirs[1:] if theirs[:1] == ["--"] else theirs)
    own = fault_flags.without_search(words[:end])
    name = "run" if name == "find-bugs" else name
    return fault_flags.joined(["collective-lab", name, *flags, *own, *words[end:]])
