"""Running a script, or the demo, on ranks from the command line."""

import os
import sys
import traceback
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import simulators as sim
from lab import fault_flags
from lab.cli import searching
from lab.cli.arguments import check_output, topology_file
from lab.examples import digits
from lab.progress import ProgressBar
from lab.widgets.views import Dashboard
from simulators import fileio, recovery
from simulators.errors import SimulatorError, SimulatorWarning
from simulators.launch import OP_COSTS
from simulators.network.presets import PRESETS
from simulators.network.recipes import check_ranks
from simulators.network.topology import preset_for
from simulators.processes.scripts import fail_on_status

SHAPES = {"switch": sim.Topology.switch, "ring": sim.Topology.ring, "full": sim.Topology.full}
_OURS = tuple(str(Path(file).parent) for file in (__file__, sim.__file__))


def add_options(command: ArgumentParser, op_costs: str) -> None:
    """Add the options that all commands share which run a job."""
    add, names = command.add_argument, ", ".join([*PRESETS, *SHAPES])
    add("--topology", default="dgx-a100", help=f"{names}, or a TOML file (%(default)s)")
    add("--storage", metavar="RATE", help="the bandwidth that checkpoints share, such as '2 GB/s'")
    add("--op-costs", choices=OP_COSTS, default=op_costs, help="how ops are timed (%(default)s)")
    add("--seed", type=int, default=0)
    add("--timeout", default="600 s", help="for one call, in simulated time (%(default)s)")
    add("--wall-timeout", help="for the whole run, in real time, such as '2 min'")
    fault_flags.add_fault(command, {})
    add_outputs(command)


def add_outputs(command: ArgumentParser) -> None:
    """Add the options that name the files for `write_files`."""
    add = command.add_argument
    add("--html", metavar="FILE", help="write the dashboard as one page that works offline")
    add("--save", metavar="FILE", help="write the run, for sim.load_run")
    add("--chrome-trace", metavar="FILE", help="write JSON for Perfetto")


def script(options: Namespace) -> int:
    """Run a script on every rank, as `collective-lab run`, and return the exit status."""
    try:
        code = compile(fileio.read(options.script), options.script, "exec", dont_inherit=True)
    except SyntaxError as error:
        print(*traceback.format_exception_only(error), sep="", end="", file=sys.stderr)
        return 1
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")  # for scripts that read them; nothing listens
    os.environ.setdefault("MASTER_PORT", "29500")
    sys.argv = [options.script, *options.passed_on]
    sys.path.insert(0, str(Path(options.script).resolve().parent))
    runner: Callable[..., Any] = recovery.supervise if options.restart else sim.run
    job = partial(runner, _as_main, options.ranks, args=(code,))
    return run_or_search(job, topology(options.topology, options.ranks), options)


def demo(options: Namespace) -> int:
    """Train on the digits data, as `collective-lab demo`, and return the exit status."""
    data = digits.load()
    if options.ranks > len(data.labels):
        raise ValueError(
            f"The demo has {len(data.labels):,} images, too few for each rank to get one."
        )
    job = partial(sim.run, digits.train, options.ranks, args=(data,))
    run = start(job, topology(options.topology, options.ranks), options)
    if run.error is None:
        print(f"Held-out accuracy on {len(data.test_labels)} digits: {run.results[0]:.1%}\n")
    return conclude(run, options)


def _as_main(rank: int, code: CodeType) -> None:
    module = sys.modules["__main__"] = ModuleType("__main__")  # each rank keeps its own
    module.__file__ = code.co_filename
    try:
        exec(code, vars(module))
    except SystemExit as leaving:
        fail_on_status(leaving)


def run_or_search(job: partial[Any], network: sim.Topology, options: Namespace) -> int:
    """Run a job once, or search it for bugs if the options say so, and return the exit status."""
    if not options.find_bugs:
        return conclude(start(job, network, options), options)
    found = searching.find_bugs(_prepared(job, network, options), options)
    if found:  # the page of --html has all the findings, and is written already
        write_files(found[0].run, Namespace(**vars(options) | {"html": None}))
    return 1 if found else 130 if found.was_stopped else 0  # half a search must not pass in CI


def start(job: Callable[..., Any], network: sim.Topology, options: Namespace) -> sim.Run:
    """Call `job` with the options of `sim.run` that the command line has given."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SimulatorWarning)  # the summary has them
        ended: sim.Run | recovery.Job
        ended = _prepared(job, network, options)(faults=options.fault, check=False)
    if isinstance(ended, sim.Run):
        return ended
    print(f"{summary(ended)}\n\nThe last attempt:")
    return fault_flags.last_attempt(ended)


def _prepared(job: Callable[..., Any], network: sim.Topology, options: Namespace) -> partial[Any]:
    check_outputs(options)
    if sys.stderr.isatty():
        ProgressBar().install()
    return partial(
        job,
        topology=network if options.storage is None else network.with_storage(options.storage),
        op_costs=options.op_costs,
        seed=options.seed,
        timeout=options.timeout,
        wall_timeout=options.wall_timeout,
    )


def check_outputs(options: Namespace) -> None:
    """Raise now if a file that is to be written at the end could not be."""
    inputs = {getattr(options, "script", None): "the script", options.topology: "the topology"}
    inputs[getattr(options, "model", None)] = "the model"
    for flag in ("html", "save", "chrome-trace"):
        if path := getattr(options, flag.replace("-", "_")):
            check_output(path, f"--{flag}", inputs)


def topology(name: str, ranks: int) -> sim.Topology:
    """Make the topology that --topology names, with room for so many ranks if it is a preset."""
    ranks = check_ranks(ranks, "A run")
    if name in PRESETS:
        return preset_for(name, ranks)
    if name in SHAPES:
        return SHAPES[name](ranks)
    return sim.Topology.load(topology_file(name, [*PRESETS, *SHAPES]))


def conclude(run: sim.Run, options: Namespace) -> int:
    """Print the summary and the error, write the files, and return the exit status."""
    print(summary(run), flush=True)
    if run.error is not None:
        print(f"\n{error_report(run.error)}", end="", file=sys.stderr)
    write_files(run, options)
    return int(run.error is not None)


def summary(run: sim.Run | recovery.Job) -> str:
    """Return a run's summary without its error."""
    return run.summary().partition("\n\nFailed with ")[0]


def write_files(run: sim.Run, options: Namespace, suffix: str = "") -> None:
    """Write the files that the options ask for, with `suffix` at the end of their stems."""
    writers: list[tuple[str, Callable[[str], None]]] = [
        (options.save, run.save),
        (options.chrome_trace, run.export_chrome_trace),
        (options.html, lambda path: Dashboard(run).save_html(path)),
    ]
    for path, write in writers:
        if path:
            stem, extension = os.path.splitext(path)
            write(stem + suffix + extension)
            print(f"Wrote {stem}{suffix}{extension}")


def error_report(error: BaseException) -> str:
    """Format a simulator's error as its message, and any other with the script's own frames."""
    if isinstance(error, SimulatorError):
        notes = "".join(f"{note}\n" for note in getattr(error, "__notes__", []))
        return f"{type(error).__name__}: {error}\n{notes}"
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link:
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(_OURS)]
        for frame in link.stack:  # one from another process has its line, but not its columns
            frame.colno = None
        link = link.__cause__ or link.__context__
    return "".join(report.format())
