"""`collective-lab torchrun` and `collective-lab python`: PyTorch programs on simulated ranks."""

import os
import sys
import traceback
from argparse import REMAINDER, SUPPRESS, ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import closing, redirect_stdout, suppress
from functools import partial
from time import monotonic

import psutil

import simulators as sim
from lab import fault_flags
from lab.cli import jobs, searching
from simulators import fileio, phrases, pytorch
from simulators.errors import SimulatorError
from simulators.network.presets import GPUS_PER_NODE
from simulators.processes import scripts
from simulators.processes.waiting_room import WaitingRoom
from simulators.pytorch import installation
from simulators.pytorch.plain_python import SharedSettings

PATIENCE, GRACE = 20, 2  # real seconds: before a late rank is reported, and a process is killed
MOST_SUMMARIES = 3  # with more jobs, each gets one line

# These tell real processes how to find each other, and where their logs go.
IGNORED = (
    "rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf", "local-addr", "node-rank", "role",
    "monitor-interval", "start-method", "log-dir", "redirects", "tee", "local-ranks-filter",
    "max-restarts",
)  # fmt: skip


def add_torchrun(command: ArgumentParser) -> None:
    """Give `collective-lab torchrun` its options."""
    command.set_defaults(action=torchrun)
    command.epilog = "torchrun's options for rendezvous, logs and restarts are taken and ignored."
    add = command.add_argument
    per_node = "the ranks on each node, or 'gpu' for one on each GPU (%(default)s)"
    add(*_spellings("nproc-per-node"), "-n", metavar="N", default="1", help=per_node)
    add("--nnodes", metavar="N", help="all are simulated here (as many as the ranks need)")
    add("--standalone", action="store_true", help=SUPPRESS)
    add(*_spellings("master-addr"), default="127.0.0.1", help=SUPPRESS)
    add(*_spellings("master-port"), default="29500", help=SUPPRESS)
    for name in IGNORED:
        add(*_spellings(name), help=SUPPRESS)
    _add_job_options(command)
    searching.add_to_launcher(command)
    add("-m", "--module", action="store_true", help="the script is a module, as in python -m")
    add("words", metavar="script.py ARGS", nargs=REMAINDER)


def add_python(command: ArgumentParser) -> None:
    """Give `collective-lab python` its options."""
    command.set_defaults(action=python)
    command.epilog = "If there are several jobs, the files of the second get -2, and so on."
    add, count = command.add_argument, "what torch.cuda.device_count() says (those of one node)"
    add("-n", "--gpus", metavar="N", help=count)
    _add_job_options(command)
    add("--find-bugs", action="store_true", help=SUPPRESS)  # only to say where it works
    add("--tries", "--faults", dest="find_bugs", help=SUPPRESS)
    add("-u", action="store_true", help=SUPPRESS)
    for flag, what in (("-m", "MODULE ARGS"), ("-c", "CODE ARGS")):
        add(flag, metavar=what, nargs=REMAINDER, help="as for python")
    add("words", metavar="script.py ARGS", nargs=REMAINDER)


def _add_job_options(command: ArgumentParser) -> None:
    jobs.add_options(command, op_costs="measured")
    shapes = "run on shapes alone, which needs little memory and gives meaningless losses"
    command.add_argument("--device", choices=["cpu", "meta"], default="cpu", help=f"meta: {shapes}")


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]))


def torchrun(options: Namespace) -> int:
    """Run a script on every rank, and return the exit status."""
    fault_flags.check_flags(options)
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        raise ValueError("Name a script, as in: collective-lab torchrun -n 8 train.py --lr 3e-4")
    if not options.module:
        options.script = words[0]
        try:
            compile(fileio.read(words[0]), words[0], "exec", dont_inherit=True)
        except SyntaxError as error:
            print(*traceback.format_exception_only(error), sep="", end="", file=sys.stderr)
            return 1
    ranks, topology = _placement(options)
    os.environ.update(MASTER_ADDR=options.master_addr, MASTER_PORT=options.master_port)
    args = (["-m", *words] if options.module else words,)
    job = partial(pytorch.run, scripts.run_on_rank, ranks, args=args, device=options.device)
    return jobs.run_or_search(job, topology, options)


def python(options: Namespace) -> int:
    """Run Python, simulate the jobs that it starts, and return its exit status."""
    if options.find_bugs:
        raise ValueError(
            "A search has to start the ranks itself, once for each try, but here the program "
            "starts them. Let the script read its rank from the environment, and use "
            "`collective-lab torchrun --find-bugs`, or call sim.find_bugs with the function that "
            "it spawns and run_with=sim.pytorch.run."
        )
    installation.check()
    jobs.check_outputs(options)
    count = _count(options.gpus, "--gpus") if options.gpus else None
    node = jobs.topology(options.topology, count or GPUS_PER_NODE)
    flags = [word for flag in "mc" if (rest := vars(options)[flag]) for word in (f"-{flag}", *rest)]
    command = [sys.executable, *["-u"] * options.u, *flags, *options.words]
    with closing(WaitingRoom()) as room:
        is_on_shapes = options.device == "meta"
        settings = SharedSettings(
            room.door, node.gpu, count or node.gpus_per_node, is_on_shapes, options.seed
        )
        child = psutil.Popen(command, env=settings.environment())
        try:
            runs = list(_runs_of(child, room, options))
        finally:
            _end_with_descendants(child)
    _report(runs, options)
    return int(child.returncode if child.returncode >= 0 else 128 - child.returncode)


def _runs_of(child: psutil.Popen, room: WaitingRoom, options: Namespace) -> Iterator[sim.Run]:
    """Simulate one job after another until Python has ended."""
    told: set[float] = set()
    while child.poll() is None:
        if job := room.next_job(timeout=0.05):
            failure: str | None = "The simulator has been stopped."
            try:
                topology = jobs.topology(options.topology, job.world_size)
                run = jobs.start(partial(job.run, device=options.device), topology, options)
                failure = None
                if run.error is not None:
                    failure = f"The job has failed.\n{jobs.error_report(run.error)}"
                yield run
            except SimulatorError as error:
                failure = str(error)
            finally:
                job.dismiss(failure)
        for job in room.gatherings.values():
            if job.since not in told and monotonic() > job.since + PATIENCE:
                told.add(job.since)
                present, missing = phrases.ranks(job.connections), phrases.ranks(job.missing)
                text = f"The job of {present} still waits for {missing} to call init_process_group."
                print(f"collective-lab: {text}", file=sys.stderr)


def _end_with_descendants(child: psutil.Popen) -> None:
    """After Ctrl-C, which has reached them too, give them a moment to end by themselves."""
    with suppress(psutil.NoSuchProcess):
        family = [child, *child.children(recursive=True)]
        for process in psutil.wait_procs(family, timeout=GRACE)[1]:
            process.kill()


def _report(runs: list[sim.Run], options: Namespace) -> None:
    """Print on stderr, so that stdout has only what Python has printed."""
    with redirect_stdout(sys.stderr):
        if not runs:
            print(
                "collective-lab: No job was simulated, since nothing called init_process_group or "
                "torch.multiprocessing.spawn. To time a script for one GPU, use collective-lab "
                "torchrun."
            )
        for number, run in enumerate(runs, 1):
            summary = jobs.summary(run)
            if len(runs) > MOST_SUMMARIES:
                head, *rest = summary.splitlines()
                summary = "\n".join([head, *(line for line in rest if line.startswith("Warn"))])
            failed = f" (it failed with {type(run.error).__name__})" if run.error else ""
            print(f"\nJob {number}{failed}: {summary}")
            if isinstance(run.error, SimulatorError) and len(runs) <= MOST_SUMMARIES:
                print(f"\n{jobs.error_report(run.error)}", end="")
            jobs.write_files(run, options, f"-{number}" if number > 1 else "")


def _placement(options: Namespace) -> tuple[int, sim.Topology]:
    """Return the world size, and the topology with as many GPUs in use on a node as asked for."""
    per_node = options.nproc_per_node
    if per_node in ("gpu", "auto"):
        per_node = str(jobs.topology(options.topology, GPUS_PER_NODE).gpus_per_node)
    per_node = _count(per_node, "--nproc-per-node")
    nodes = _count((options.nnodes or "1").rpartition(":")[2], "--nnodes")  # MIN:MAX gets MAX
    topology = jobs.topology(options.topology, nodes * per_node)
    if nodes > 1 and (per_node != topology.gpus_per_node or nodes * per_node > topology.world_size):
        topology = topology.resized(nodes, per_node)
    return nodes * per_node, topology


def _count(text: str, flag: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ValueError(f"{flag} takes a whole number from 1 up, not {text!r}.")
    return int(text)
