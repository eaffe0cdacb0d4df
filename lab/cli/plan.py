"""`collective-lab plan`: the layouts in which a model fits on a cluster, fastest first."""

import sys
import warnings
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import fields

from lab.cli import jobs
from lab.cli.arguments import add_machine, count, machine
from lab.progress import ProgressBar
from simulators import Topology, fileio, phrases, planning
from simulators.errors import SimulatorWarning, TopologyError
from simulators.planning.layout import CHOICES
from simulators.planning.presets import PRESETS

SIZES = "tp", "pp", "cp", "ep", "virtual_stages", "micro_batch"
SWITCHES = {
    "fused": "the code is tuned as Megatron's or a compiler's is (no)",
    "sequence_parallel": "(wherever tp is over 1)",
    "overlap_tp": "tensor parallelism's collectives overlap with compute (if fused)",
}


def add_arguments(command: ArgumentParser) -> None:
    """Add the command's arguments. Each field of a `Layout` has one."""
    command.set_defaults(action=plan)
    add = command.add_argument
    add("model", help=f"a Hugging Face config.json, or {', '.join(PRESETS)}")
    add("--global-batch", metavar="N", type=count, required=True, help="the sequences in a step")
    add("--sequence", metavar="N", type=count, help="the tokens in each (as in the model)")
    add_machine(command, "dgx-h100", "%(default)s")
    size = command.add_mutually_exclusive_group().add_argument
    size("--nodes", metavar="N", type=count, help="(as in the topology)")
    size("--gpus", metavar="N", type=count, help="instead of --nodes")
    add("--top", metavar="N", type=count, default=8, help="the most layouts to list (%(default)s)")
    jobs.add_outputs(command)

    about = "Give one value, or several with commas, as in --tp 4,8. The rest is searched."
    fix = command.add_argument_group("the layout", about).add_argument
    for name in SIZES:
        fix(_flag(name), metavar="N", type=_counts)
    for name, values in CHOICES.items():
        fix(_flag(name), metavar="NAME", type=_words, help=", ".join(values))
    for name, meaning in SWITCHES.items():
        fix(_flag(name), action=BooleanOptionalAction, help=meaning)


def plan(options: Namespace) -> int:
    """Print the ranking and the best layout's summary. The status is 1 if none fits."""
    jobs.check_outputs(options)
    model, cluster = _model(options), _cluster(options)
    given = {each.name: getattr(options, each.name) for each in fields(planning.Layout)}
    choices = {name: value for name, value in given.items() if value is not None}
    if sys.stderr.isatty():
        ProgressBar().install()
    ranking = planning.search(model, cluster, top=options.top, **choices)
    if len(ranking) > 1:
        print(f"{ranking.table()}\n\nThe fastest is this one.")
    print(ranking[0] if ranking else ranking, flush=True)
    if shown := ranking[0] if ranking else ranking.nearest:
        jobs.write_files(shown.run, options)
    return 0 if ranking else 1


def _model(options: Namespace) -> planning.Transformer:
    name, changes = options.model, {"sequence": options.sequence} if options.sequence else {}
    if not (name.lower().endswith(".json") or fileio.locate(name).exists()):
        return planning.Transformer.preset(name, **changes)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SimulatorWarning)
        model = planning.Transformer.from_config(name, **changes)
    for warning in caught:
        print(f"collective-lab: {warning.message}", file=sys.stderr)
    return model


def _cluster(options: Namespace) -> Topology:
    topology = machine(options)
    if options.gpus is None:
        return topology.resized(options.nodes)
    nodes, over = divmod(options.gpus, topology.gpus_per_node)
    if nodes and over:
        each = phrases.counted(topology.gpus_per_node, "GPU")
        raise TopologyError(f"--gpus {options.gpus} does not fill whole nodes, which have {each}.")
    return topology.resized(nodes or 1, over or None)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _counts(text: str) -> list[int]:
    return list(map(count, _words(text)))
