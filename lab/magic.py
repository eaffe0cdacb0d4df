"""`%%ranks 8`: run a notebook cell on every rank."""

import argparse
import ast
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.display import display

import simulators as sim
from lab import fault_flags
from simulators import dist, phrases, recovery, units
from simulators.bugs.findings import Findings
from simulators.bugs.subject import Subject
from simulators.errors import SimulatorError
from simulators.launch import OP_COSTS
from simulators.network.presets import PRESETS
from simulators.network.recipes import check_ranks
from simulators.network.topology import preset_for
from simulators.runtime.source_lines import without_our_frames

USAGE = (
    "%%ranks N [--topology PRESET_OR_VARIABLE] [--keep VARIABLE] [--torch] [--device meta] "
    "[--op-costs measured] [--fault FAULT] [--restart] [--find-bugs] [--tries N] [--faults CLASSES]"
)
MOST_GROUPS, MOST_LINES = 16, 40
GIVEN = ("rank", "world_size", "sim", "dist")


def register(shell: Any) -> None:
    """Add the `%%ranks` cell magic to an IPython shell."""
    blank_lines = 0

    def count_blank_lines(info: Any) -> None:
        """Count the blank lines above a magic, which IPython drops but the editor numbers."""
        nonlocal blank_lines
        cell = info.raw_cell or ""
        blank_lines = cell.removesuffix(cell.lstrip()).count("\n")

    def ranks(line: str, cell: str) -> None:
        """Run this cell on N simulated ranks, and group what they print.

        Usage::

            %%ranks N [--topology PRESET_OR_VARIABLE] [--keep VARIABLE] [--torch] [--device meta]
                      [--op-costs measured] [--fault FAULT] [--restart] [--wall-timeout 30s]
                      [--find-bugs] [--tries N] [--faults CLASSES]

        N
            The number of ranks. Write $n to take it from the variable n.
        --topology NAME
            A variable that holds a `sim.Topology`, or a preset such as dgx-h100, which gets as
            many nodes as the ranks need. The default is dgx-a100.
        --keep NAME
            Store the `Run` in this variable, even if it fails. Its `results` are each rank's
            value of the cell's last expression.
        --torch
            Run real PyTorch, as `sim.pytorch.run` does. `torch` is then defined too, `dist` is
            `torch.distributed`, and a default process group is ready unless the cell makes its own.
        --device meta
            Run on shapes alone.
        --op-costs NAME
            "roofline" or "measured", as in `sim.run`. With --torch, the default is "measured".
        --fault FAULT
            Inject a fault, such as "Crash(1, at='2 ms')", or those in a variable. It can be
            repeated.
        --restart
            Start the cell again after a failure, as `recovery.supervise` does.
        --wall-timeout TIME
            Stop a run that takes longer than this in real time.
        --find-bugs
            Search the cell as `sim.find_bugs` does, and show the findings, which --keep stores.
            Runs are compared by the last expression's value and by what they print.
        --tries N, --faults CLASSES
            The search's most runs (200, or 40 with --torch), and the classes of faults that it
            tries beside delays, such as Crash,Drop.

        `rank`, `world_size`, `sim` and `dist` are defined in the cell. Each rank has its own copy
        of the notebook's variables, except that an array over 1 MiB is shared and read-only. What
        a rank assigns is gone when the cell ends.

        Printed text and the last expression's value appear when the run ends, grouped by rank. A
        final semicolon hides the value. At most 16 groups of 40 lines are shown, and `run.output`
        has the rest. A run that fails, or that you stop, shows its output and then raises its
        error.

        The cell is plain Python, without other magics or ! commands. For a seed or a timeout, use
        `sim.run`.

        Example::

            %%ranks 4 --keep run
            total = sim.tensor([rank])
            dist.all_reduce(total)
            print(total.item())

        This prints "ranks 0-3: 6", and then the simulated time.
        """
        __tracebackhide__ = True
        options = _options(line, shell.user_ns)
        keep = options.keep
        source = "\n" * blank_lines + f"# %%ranks {line}\n{cell}"  # numbered as in the editor
        filename = shell.compile.cache(source, _cell_number(shell))
        try:
            tree = ast.parse(source, filename)
            code = _compiled(tree, filename)
        except SyntaxError as error:  # its traceback would be all IPython's and this module's
            raise UsageError(f"Line {error.lineno} is not valid Python: {error.msg}") from None
        variables = {name: shell.user_ns[name] for name in _inputs(tree) if name in shell.user_ns}
        shell.user_ns.pop(keep, None)  # the previous run must never pass for this one
        subject = _subject(options, code, variables)
        if options.find_bugs:
            found = _search(subject, options)
            if keep:
                shell.user_ns[keep] = found
            display(found)  # type: ignore[no-untyped-call]
            return
        run = _run_until_stopped(subject, options.fault)
        if keep:
            shell.user_ns[keep] = run
        print(*_report(run, values=not cell.rstrip().endswith(";")), sep="\n")
        if run.error is not None:
            raise run.error

    shell.events.register("pre_run_cell", count_blank_lines)
    shell.register_magic_function(ranks, "cell")


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises IPython's `UsageError`, and does not exit."""

    def error(self, message: str) -> NoReturn:
        """Raise the message, followed by the magic's usage."""
        raise UsageError(f"{message.rstrip('.')}.\nWrite {USAGE}")


def _options(line: str, variables: Mapping[str, Any]) -> argparse.Namespace:
    parser = _Parser(add_help=False)
    parser.add_argument("ranks", nargs="?", default="")
    parser.add_argument("--topology")
    parser.add_argument("--keep", default="")
    parser.add_argument("--torch", action="store_true")
    parser.add_argument("--device", choices=["cpu", "cuda", "meta"], default="cpu")
    parser.add_argument("--op-costs", choices=OP_COSTS)
    parser.add_argument("--restart", action="store_true")
    parser.add_argument("--wall-timeout")
    parser.add_argument("--find-bugs", action="store_true")
    # IPython keeps old outputs under names such as _3, which may hold outdated classes.
    named = {name: value for name, value in variables.items() if not name.startswith("_")}
    fault_flags.add_fault(parser, named)
    fault_flags.add_search(parser, named, fault_flags.TRIES)
    try:
        words = shlex.split(line, comments=True)
        options = parser.parse_args(words, argparse.Namespace(typed=words))
        fault_flags.check_flags(options)
    except ValueError as error:
        parser.error(str(error))
    if options.restart and options.torch:
        parser.error("--restart is for the lab's own tensors, so it cannot go with --torch")
    if not options.ranks.isdecimal():
        dollar = f" For a variable, write ${options.ranks}." if options.ranks in variables else ""
        parser.error(f"Give the number of ranks, as in %%ranks 8.{dollar}")
    if options.keep and not options.keep.isidentifier():
        parser.error(f"--keep takes a variable's name, not {options.keep!r}")
    try:
        options.ranks = ranks = check_ranks(int(options.ranks), "A run")
        options.topology = options.topology and _topology(options.topology, ranks, variables)
    except (SimulatorError, UsageError) as error:
        parser.error(str(error))
    return options


def _topology(name: str, world_size: int, variables: Mapping[str, Any]) -> sim.Topology:
    topologies = {key: value for key, value in variables.items() if type(value) is sim.Topology}
    if name in topologies:
        if world_size > topologies[name].world_size:
            raise UsageError(f"{world_size:,} ranks do not fit on {topologies[name]!r}")
        return topologies[name]
    if name in PRESETS:
        return preset_for(name, world_size)
    known = [*PRESETS, *(key for key in topologies if not key.startswith("_"))]
    raise UsageError(
        f"{name!r} is neither a preset nor a sim.Topology. {phrases.choices(name, known)}"
    )


def _cell_number(shell: Any) -> int:
    """Read the cell's number from its frame, since IPython's versions count at different times."""
    frame: Any = sys._getframe()
    while frame:
        if label := shell.compile.format_code_name(frame.f_code.co_filename):
            return int(re.sub(r"\D", "", label[1]))
        frame = frame.f_back
    return int(shell.execution_count)


def _inputs(tree: ast.Module) -> list[str]:
    """List the names that the cell may read before it assigns them. Only those are copied."""
    assigned, read = set(GIVEN), set()
    for statement in tree.body:
        names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        if isinstance(statement, ast.Assign):
            targets = {target.id for target in statement.targets if isinstance(target, ast.Name)}
            used = {node.id for node in ast.walk(statement.value) if isinstance(node, ast.Name)}
            assigned |= targets - used
        read |= names - assigned
    return sorted(read)


def _compiled(tree: ast.Module, filename: str) -> tuple[CodeType, CodeType]:
    """Compile the cell's statements and its last expression separately."""
    last: ast.expr = ast.Constant(None, lineno=1, col_offset=0)
    if tree.body and isinstance(final := tree.body[-1], ast.Expr):
        tree, last = ast.Module(tree.body[:-1], []), final.value
    statements = compile(tree, filename, "exec")
    return statements, compile(ast.Expression(last), filename, "eval")


def _subject(options: argparse.Namespace, *args: Any) -> Subject:
    """Describe the job that runs the cell."""
    start: Any = recovery.supervise if options.restart else sim.run
    start, program = (sim.pytorch.run, _on_torch_rank) if options.torch else (start, _on_rank)
    settings = {
        "args": args, "topology": options.topology, "device": options.device, "seed": 0,
        "op_costs": options.op_costs or ("measured" if options.torch else "roofline"),
        "wall_timeout": options.wall_timeout,
    }  # fmt: skip
    return Subject(start, program, options.ranks, settings)


def _search(subject: Subject, options: argparse.Namespace) -> Findings:
    def first_line(flags: list[str]) -> str:
        words = fault_flags.joined([*fault_flags.without_search(options.typed), *flags])
        return f"%%ranks {words}\n# The rest of the cell stays as it is."

    tries = fault_flags.TRIES_WITH_PROCESSES if options.torch else fault_flags.TRIES
    return fault_flags.search(subject, options, tries, first_line)


def _run_until_stopped(job: Subject, faults: list[sim.faults.Fault]) -> sim.Run:
    """Run the cell. After Stop, return the run so far, with `KeyboardInterrupt` as its error."""
    try:
        ended = job.start(
            job.program, job.world_size, **job.options, faults=faults, check=False, echo=False
        )
        if isinstance(ended, sim.Run):
            return ended
        print(f"{ended!r}, whose last attempt follows.")
        return fault_flags.last_attempt(ended)
    except KeyboardInterrupt as stop:
        if not isinstance(run := getattr(stop, "run", None), sim.Run):  # no rank had started
            raise
        below_here = stop.__traceback__ and stop.__traceback__.tb_next
        stop.__traceback__ = without_our_frames(below_here, keep_innermost=False)
        return run


def _on_torch_rank(rank: int, code: tuple[CodeType, CodeType], variables: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    import torch

    from simulators.pytorch.distributed.groups import make_provisional_world

    make_provisional_world()
    return _on_rank(rank, code, variables, torch=torch, dist=torch.distributed)


def _on_rank(
    rank: int, code: tuple[CodeType, CodeType], variables: dict[str, Any], **more: Any
) -> Any:
    __tracebackhide__ = True
    given = dict(zip(GIVEN, (rank, dist.get_world_size(), sim, dist), strict=True)) | more
    namespace = {"__name__": "__main__", **variables, **given}
    statements, last = code
    exec(statements, namespace)
    return eval(last, namespace)


def _report(run: sim.Run, values: bool) -> Iterator[str]:
    texts = [
        (*printed.splitlines(), *(repr(value).splitlines() if values and value is not None else ()))
        for printed, value in zip(run.output, run.results, strict=True)
    ]
    groups = [*phrases.grouped((text, rank) for rank, text in enumerate(texts) if text).items()]
    for lines, ranks in groups[:MOST_GROUPS]:
        if len(lines) > MOST_LINES:
            left_out = f"... {len(lines) - MOST_LINES:,} more lines ..."
            lines = (*lines[: MOST_LINES // 2], left_out, *lines[-MOST_LINES // 2 :])
        yield (" " if len(lines) == 1 else "\n  ").join([f"{phrases.ranks(ranks)}:", *lines])
    if hidden := sum(len(ranks) for _, ranks in groups[MOST_GROUPS:]):
        yield f"... and {hidden:,} more. With --keep run, see run.output and run.results."
    yield from (f"Note: {note}" for note in run.notes)
    job = f"{phrases.counted(run.world_size, 'rank')} on {run.topology.name}"
    yield f"[{job}, {units.show_seconds(run.time)} of simulated time]"
