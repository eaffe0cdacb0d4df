"""`collective-lab mpiexec`: an mpi4py program on simulated ranks."""

import os
import re
import sys
import traceback
from argparse import REMAINDER, SUPPRESS, ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

from lab import fault_flags
from lab.cli import jobs, searching
from simulators import fileio, mpi, phrases
from simulators.network.topology import Topology
from simulators.processes import scripts
from simulators.trace.run import Run

# These say where real processes go, and how their output is labelled.
IGNORED_FLAGS = (
    "-l", "-prepend-rank", "--tag-output", "--oversubscribe", "-oversubscribe",
    "--allow-run-as-root", "--use-hwthread-cpus", "--report-bindings",
)  # fmt: skip
IGNORED_OPTIONS = (
    "--bind-to", "-bind-to", "--map-by", "-map-by", "-ppn", "--npernode", "-npernode", "-H",
    "--host", "-host", "-hosts", "--hostfile", "-hostfile", "-f", "--machinefile", "-machinefile",
)  # fmt: skip
TAKE_TWO = ("-env", "-genv", "--mca", "-mca")
PYTHON = re.compile(r"python[\d.]*t?(\.exe)?")
TEST_RUNNERS = (["-m", "pytest"], ["-m", "unittest"])


def add_arguments(command: ArgumentParser) -> None:
    """Give the command its options."""
    command.set_defaults(action=mpiexec)
    command.epilog = "mpiexec's options for placing processes are accepted, and ignored."
    add = command.add_argument
    add("-n", "-np", "--np", "--n", "-c", dest="ranks", metavar="N", type=int, required=True)
    variable: dict[str, Any] = {"dest": "variables", "action": "append", "default": []}
    add("-x", nargs=1, metavar="NAME=VALUE", help="set a variable of the environment", **variable)
    add("-env", "-genv", nargs=2, help=SUPPRESS, **variable)
    add(*IGNORED_FLAGS, dest="ignored", action="store_true", help=SUPPRESS)
    add(*IGNORED_OPTIONS, dest="ignored", help=SUPPRESS)
    add("--mca", "-mca", dest="ignored", nargs=2, help=SUPPRESS)
    jobs.add_options(command, op_costs="measured")
    searching.add_to_launcher(command)
    add("words", metavar="python ARGS", nargs=REMAINDER, help="or pytest ARGS")
    # argparse would take the program's `-m` for an abbreviation of `-mca` or `-map-by`.
    parse = command.parse_known_args
    vars(command)["parse_known_args"] = lambda words, known: parse(_fenced(words), known)


def mpiexec(options: Namespace) -> int:
    """Run the program on every rank, and return the exit status."""
    fault_flags.check_flags(options)
    flags, words = scripts.split_flags(_arguments_of_python(options.words))
    words = _without_mpi4py(words)
    if words[0] != "-m" and not _compiles(words, options):
        return 1
    for variable in options.variables:
        name, is_set, value = "=".join(variable).partition("=")
        if is_set:
            os.environ[name] = value
    os.environ.update(scripts.environment_for(flags))
    topology = jobs.topology(options.topology, options.ranks)
    if words[:2] == ["-m", "pytest"]:
        words[2:2] = "-p", f"{mpi.__name__}.testing"
    if words[:2] in TEST_RUNNERS and not options.find_bugs:
        return _run_tests(words, topology, options)
    job = partial(mpi.run, scripts.run_on_rank, options.ranks, args=(words,))
    return jobs.run_or_search(job, topology, options)


def _fenced(words: list[str]) -> list[str]:
    """Put `--` between mpiexec's own options and the program."""
    at = 0
    while at < len(words) and (word := words[at]).startswith("-") and word != "--":
        stands_alone = word in IGNORED_FLAGS or re.fullmatch(r"-n\d+|--.*=.*|--find-bugs", word)
        at += 1 if stands_alone else 3 if word in TAKE_TWO else 2
    return [*words[:at], *["--"] * (words[at : at + 1] not in ([], ["--"])), *words[at:]]


def _run_tests(words: list[str], topology: Topology, options: Namespace) -> int:
    """Let every rank finish its report, even if another has failed, and print them one by one."""
    job = partial(mpi.run, scripts.exit_status_of, options.ranks, args=(words,), echo=False)
    try:
        run = jobs.start(job, topology, options)
    except KeyboardInterrupt as stop:
        if isinstance(unfinished := getattr(stop, "run", None), Run):
            _print_reports(unfinished)
        raise
    _print_reports(run)
    status = jobs.conclude(run, options)
    if failed := [rank for rank, result in enumerate(run.results) if result]:
        print(f"\n{words[1]} failed on {phrases.ranks(failed)}.", file=sys.stderr)
    return status or int(bool(failed))


def _print_reports(run: Run) -> None:
    for rank, report in enumerate(run.output):
        print(*(f"[rank {rank}] {line}\n" for line in report.splitlines()), sep="")


def _arguments_of_python(words: Sequence[str]) -> list[str]:
    """Return what follows `python` in the command, or what would if the command were so spelt."""
    words = words[words[:1] == ["--"] :]
    program = os.path.basename(words[0]) if words else ""
    if ":" in words and {"-n", "-np"}.intersection(words[words.index(":") :][1:2]):
        raise ValueError("mpiexec runs one program on all ranks, and not several joined by ':'.")
    if PYTHON.fullmatch(program):
        return list(words[1:])
    if program in ("pytest", "py.test"):
        return ["-m", "pytest", *words[1:]]
    if program.endswith(".py"):
        return list(words)
    what = f"{words[0]} is not Python" if words else "The program is missing"
    raise ValueError(
        f"{what}. The lab stands in for mpi4py, so it runs only Python programs, as in "
        "`collective-lab mpiexec -n 4 python script.py`."
    )


def _without_mpi4py(words: list[str]) -> list[str]:
    """`python -m mpi4py script.py` makes an exception end all ranks, which here it always does."""
    if words[:2] not in (["-m", "mpi4py"], ["-m", "mpi4py.run"]):
        return words
    words = words[2:]
    while words[:1] in (["-rc"], ["--rc"]):
        words = words[2:]
    return scripts.split_flags(words)[1]


def _compiles(words: Sequence[str], options: Namespace) -> bool:
    """Report a mistake in the script once, and before any process is started."""
    if words[0] == "-c":
        source, name = words[1].encode(), "<string>"
    else:
        source, name = fileio.read(words[0]), words[0]
        options.script = name  # so that no output overwrites it
    try:
        compile(source, name, "exec", dont_inherit=True)
    except SyntaxError as error:
        print(*traceback.format_exception_only(error), sep="", end="", file=sys.stderr)
        return False
    return True
