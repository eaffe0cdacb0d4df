"""The `collective-lab` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

from lab import fault_flags
from lab.cli import bench, classes, fitting, jobs, launchers, lessons, mpiexec, plan
from lab.cli.arguments import add_machine, count, in_flags
from simulators.calibration.nccl_rows import ITEM_SIZES
from simulators.collectives.kinds import KINDS
from simulators.errors import SimulatorError


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return 0 for success, 1 for a failure or a bug, or 2 for misuse."""
    words = list(sys.argv[1:] if argv is None else argv)
    is_launcher = words[:1] in (["torchrun"], ["python"], ["mpiexec"])  # whose script gets the rest
    split = words.index("--") if "--" in words and not is_launcher else len(words)
    parser = _parser()
    options, unknown = parser.parse_known_args(words[:split])
    options.typed, options.passed_on = words, words[split + 1 :]
    whose = {jobs.script: "the script", lessons.open_lab: "JupyterLab"}.get(options.action)
    if unknown := unknown if whose else unknown + options.passed_on:
        hint = f" Arguments for {whose} go after --." if whose else ""
        parser.error(f"unknown arguments: {' '.join(unknown)}.{hint}")
    try:
        return int(options.action(options))
    except BrokenPipeError:  # as under `| head`, which has read all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (SimulatorError, ValueError, OSError) as error:
        has_flags = options.action in (fitting.calibrate_logs, bench.bench)
        message = in_flags(error, options) if has_flags else error
        print(f"collective-lab: {message}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as stop:
        print("Interrupted.", *getattr(stop, "__notes__", []), file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="collective-lab",
        description="With no command, opens JupyterLab on your own copy of the lessons. "
        "Arguments after -- go to JupyterLab.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("collective-lab"))
    parser.add_argument(
        "--dir", default="collective-lab-lessons", help="where the copy is kept (%(default)s)"
    )
    parser.add_argument("--port", type=int, help="the port to listen on, on loopback")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    parser.set_defaults(action=lessons.open_lab)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    scripts = {
        "run": "run a script that uses the lab's own tensors on every rank",
        "find-bugs": "run such a script many times with small delays, and list how it fails",
    }
    run, find_bugs = (
        commands.add_parser(
            name, help=summary, epilog="Arguments after -- go to the script.", allow_abbrev=False
        )
        for name, summary in scripts.items()
    )
    for command in (run, find_bugs):
        command.add_argument("script")
        summary = "start the job again after a failure, as recovery.supervise does"
        command.add_argument("--restart", action="store_true", help=summary)
        command.set_defaults(action=jobs.script, find_bugs=command is find_bugs)
    fault_flags.add_search(find_bugs, {}, fault_flags.TRIES)
    demo = commands.add_parser("demo", help="train on the digits data, with no browser")
    demo.set_defaults(action=jobs.demo)

    for command in (run, find_bugs, demo):
        add = command.add_argument
        add(
            "-n",
            "--ranks",
            "--nproc-per-node",
            "--nproc_per_node",
            metavar="N",
            type=int,
            default=8,
            help="the world size (%(default)s)",
        )
        jobs.add_options(command, op_costs="roofline")

    summary = "run a PyTorch script on simulated GPUs, with torchrun's syntax"
    launchers.add_torchrun(commands.add_parser("torchrun", help=summary, allow_abbrev=False))
    summary = "run Python, and simulate each PyTorch job that it starts"
    launchers.add_python(commands.add_parser("python", help=summary, allow_abbrev=False))
    summary = "run an mpi4py program on simulated ranks, with no MPI"
    mpiexec.add_arguments(commands.add_parser("mpiexec", help=summary, allow_abbrev=False))
    summary = "find the fastest layouts in which a model fits on a cluster"
    plan.add_arguments(commands.add_parser("plan", help=summary, allow_abbrev=False))
    summary = "make the students' copy of a lesson, without solutions and hidden checks"
    classes.add_assign(commands.add_parser("assign", help=summary, allow_abbrev=False))
    summary = "grade a folder or a zip of hand-ins with a lesson's checkers"
    classes.add_grade(commands.add_parser("grade", help=summary, allow_abbrev=False))
    summary = "fit a topology to logs of nccl-tests"
    _add_calibrate(commands.add_parser("calibrate", help=summary, allow_abbrev=False))
    summary = "print the table that nccl-tests would, from the simulator"
    _add_bench(commands.add_parser("bench", help=summary, allow_abbrev=False))
    return parser


def _add_calibrate(command: argparse.ArgumentParser) -> None:
    command.set_defaults(action=fitting.calibrate_logs)
    add = command.add_argument
    add("logs", metavar="LOG", nargs="+", help="what nccl-tests printed on one cluster")
    add("-o", "--output", metavar="FILE", default="calibrated.toml", help="(%(default)s)")
    add("--plot", metavar="FILE", help="a .png, .svg or .pdf (the output's name with .png)")
    each: dict[str, Any] = {"action": "append", "default": []}
    how = "for logs that do not show theirs: once for all, or once for each log"
    add("--collective", metavar="NAME", help=how, **each)
    add("--world-size", metavar="N", type=count, help=how, **each)
    add("--gpus-per-node", metavar="N", type=count, help="for logs with no device list")
    add_machine(command, None, "one switch, and a NIC for each GPU")


def _add_bench(command: argparse.ArgumentParser) -> None:
    command.set_defaults(action=bench.bench)
    add = command.add_argument
    add("collective", help=f"{', '.join(KINDS)}, or the name of its test")
    add_machine(command, "dgx-a100", "%(default)s")
    add("--nodes", metavar="N", type=count, help="(as in the topology)")
    add("--gpus-per-node", metavar="N", type=count, help="(as in the topology)")
    size: dict[str, Any] = {"metavar": "SIZE", "type": bench.size}
    add("-b", "--minbytes", default="8", help="K, M and G are powers of 1,024 (8)", **size)
    add("-e", "--maxbytes", default="8G", help="(%(default)s)", **size)
    factor = partial(count, least=2)
    add("-f", "--stepfactor", metavar="N", type=factor, default=2, help="between sizes (2)")
    add("-d", "--datatype", metavar="TYPE", choices=ITEM_SIZES, default="float", help="(float)")
    add("--algorithm", metavar="NAME", default="auto", help="(%(default)s)")
