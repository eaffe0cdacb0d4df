"""One job, to run with and without a fault, and the Python that does the same."""

import ast
import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import simulators as sim
from simulators import Run, Topology, context
from simulators.errors import SimulatorWarning
from simulators.faults import Fault
from simulators.network.presets import PRESETS
from simulators.network.recipes import to_recipe
from simulators.runtime.call_buffers import CallBuffers
from simulators.tensors.storage import moved
from simulators.units import show_bandwidth, show_seconds


class Ending(NamedTuple):
    """When a rank ended, and with which error if it raised one."""

    time: float
    error: Exception | None


class CallDigest(NamedTuple):
    """A summary of what one call left in a rank's buffers."""

    dtype: np.dtype[Any]
    of_values: bytes  # a hash, so that two runs can be compared without keeping them


class ObservedRun(NamedTuple):
    """A run, with a digest of each call that succeeded, by the rank and the call's number."""

    run: Run
    digests: dict[tuple[int, int], CallDigest]


@dataclass(frozen=True)
class Experiment:
    """The arguments of `sim.run` for one job. The injector runs it with and without a fault."""

    program: Callable[..., Any]
    world_size: int
    args: Sequence[Any]
    topology: Topology | None
    faults: Sequence[Fault] = ()
    checksums: bool = False
    wall_timeout: float | None = None

    def run(self) -> Run:
        """Run the job quietly. An error is left in the run, and is not raised."""
        with warnings.catch_warnings(action="ignore", category=SimulatorWarning):
            return sim.run(**vars(self), check=False, echo=False)

    def observe(self) -> ObservedRun:
        """Run the job, and keep a digest of each call's result."""
        digests: dict[tuple[int, int], CallDigest] = {}

        def keep(buffers: CallBuffers) -> None:
            """Note what a call has just delivered."""
            digests[buffers.call.rank, buffers.call.index] = _call_digest(buffers)

        watched = copy_context()
        watched.run(context.on_result.set, keep)
        return ObservedRun(watched.run(self.run), digests)

    def endings(self) -> list[Ending | None]:
        """Return how each rank would end if an error stopped only the rank that raised it."""
        return replace(self, program=partial(_to_its_end, self.program)).run().results

    def code(self, call: str, variables: Mapping[int, str]) -> str:
        """Return Python that makes the healthy and the faulty run.

        `call` is the expression that makes the fault. `variables` has the user's names for the
        program and its arguments, by their id.
        """
        missing = []

        def source(value: Any, role: str) -> str:
            """Return an expression for a value, or else a name for the user to set."""
            if found := _literal(value) or variables.get(id(value)) or topology_code(value):
                return found
            missing.append(role)
            return role

        lines = ["import simulators as sim", "from simulators import faults"]
        module, name = (getattr(self.program, key, "") for key in ("__module__", "__name__"))
        if module.startswith("lab.examples."):
            lines.insert(1, f"from {module} import {name}")
        else:
            name = source(self.program, name if name.isidentifier() else "program")
        job = [name, str(self.world_size)]
        if self.args:
            job.append(f"args=[{', '.join(source(v, f'arg{i}') for i, v in enumerate(self.args))}]")
        lines.append("")
        if self.topology is not None:
            if not (network := source(self.topology, "topology")).isidentifier():
                lines.append(f"network = {network}")
            job.append(f"topology={network if network.isidentifier() else 'network'}")
        if missing:
            lines.append(f"# First set {', '.join(missing)} to what you gave the injector.")
        faulty = [*job, "faults=[fault]", *["checksums=True"] * self.checksums, "check=False"]
        lines += [f"fault = {call}", f"healthy = sim.run({', '.join(job)})"]
        return "\n".join([*lines, f"faulty = sim.run({', '.join(faulty)})"])


def _call_digest(buffers: CallBuffers) -> CallDigest:
    size, values = sum(target.size for target in buffers.targets), b""
    if size and buffers.result is not None:
        values = moved(buffers.result[:size], "cpu").tobytes()
    return CallDigest(buffers.call.dtype, hashlib.sha256(values).digest())


def _to_its_end(program: Callable[..., Any], rank: int, *args: Any) -> Ending:
    try:
        program(rank, *args)
    except Exception as error:
        return Ending(sim.now(), error.with_traceback(None))
    return Ending(sim.now(), None)


def _literal(value: Any) -> str | None:
    if isinstance(value, int | float | str | tuple | list | dict | None):
        with suppress(ValueError, SyntaxError):
            if len(text := repr(value)) <= 60 and ast.literal_eval(text) == value:
                return text
    return None


def topology_code(value: Any) -> str | None:
    """Return the call that makes a topology, if it is a simple one."""
    if not isinstance(value, Topology):
        return None
    fields = to_recipe(value.fabric)
    if value.name in PRESETS:
        maker, arguments = "preset", [value.name, value.nodes]
    elif value.name in ("switch", "ring", "full", "torus"):
        maker, size = value.name, fields["shape"] if value.name == "torus" else value.world_size
        arguments = [size, show_bandwidth(fields["bandwidth"]), show_seconds(fields["latency"])]
    else:
        return None
    is_same = getattr(Topology, maker)(*arguments) == value
    return f"sim.Topology.{maker}({', '.join(map(repr, arguments))})" if is_same else None
