"""One job, to run with and without a fault, and the Python that does the same."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import simulators as sim
from simulators import Run, Topology, context
from simulators.bugs import entry
from simulators.bugs.code import CodeWriter
from simulators.bugs.findings import Findings, findings_of
from simulators.bugs.subject import Subject
from simulators.calls import Call
from simulators.errors import SimulatorWarning
from simulators.faults import Fault
from simulators.trace.probe import ResultDigest


class Ending(NamedTuple):
    """When a rank ended, and with which error if it raised one."""

    time: float
    error: Exception | None


class CallDigest(NamedTuple):
    """A summary of what one call left in a rank's buffers."""

    dtype: np.dtype[Any]
    of_values: int  # a checksum, so that two runs can be compared without keeping them


class ObservedRun(NamedTuple):
    """A run, with a digest of each call that succeeded, by the rank and the call's number."""

    run: Run
    digests: dict[tuple[int, int], CallDigest]

    @classmethod
    def of(cls, run: Run) -> "ObservedRun":
        """Read the digests from the probe of a run."""
        probe = run.record.probe
        assert probe
        calls = {(call.rank, call.index): call for call in probe.of(Call)}
        digests = {}
        for rank, index, checksum in probe.of(ResultDigest):
            call = calls[rank, index]  # the checksum of a send is of what the other rank gets
            digests[rank, index] = CallDigest(call.dtype, 0 if call.kind == "send" else checksum)
        return cls(run, digests)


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
        probed = copy_context()
        probed.run(context.probing.set, context.Probing())
        return ObservedRun.of(probed.run(self.run))

    def search(
        self, chosen: Sequence[type[Fault] | Fault], tries: int, variables: Mapping[int, str]
    ) -> Findings:
        """Search the job as `sim.find_bugs` does. `variables` is as for `code`."""
        options = {"args": self.args, "topology": self.topology, "checksums": self.checksums}
        subject = Subject(sim.run, self.program, self.world_size, {**options, "seed": 0})
        done = entry.search(subject, chosen, tries=tries)
        return findings_of(done, lambda faults: self.code(faults, variables))

    def endings(self) -> list[Ending | None]:
        """Return how each rank would end if an error stopped only the rank that raised it."""
        return replace(self, program=partial(_to_its_end, self.program)).run().results

    def code(self, faults: str | Sequence[Fault], variables: Mapping[int, str]) -> str:
        """Return Python that makes the healthy and the faulty run.

        `faults` is a list, or the expression that makes one fault. `variables` has the user's names
        for the program and its arguments, by their id.
        """
        writer = CodeWriter(variables)
        job, lines = [writer.program(self.program), str(self.world_size)], [""]
        if self.args:
            job.append(f"args={writer.arguments(self.args)}")
        if self.topology is not None:
            if not (network := writer.source(self.topology, "topology")).isidentifier():
                lines.append(f"network = {network}")
            job.append(f"topology={network if network.isidentifier() else 'network'}")
        if writer.missing:
            lines.append(f"# First set {', '.join(writer.missing)} to what you gave the injector.")
        if isinstance(faults, str):
            writer.imports.append("from simulators import faults")
            definition, given = f"fault = {faults}", "faults=[fault]"
        else:
            definition, given = f"found = {writer.faults(faults)}", "faults=found"
        faulty = [*job, given, *["checksums=True"] * self.checksums, "check=False"]
        lines = [*writer.imports, *lines, definition, f"healthy = sim.run({', '.join(job)})"]
        return "\n".join([*lines, f"faulty = sim.run({', '.join(faulty)})"])


def _to_its_end(program: Callable[..., Any], rank: int, *args: Any) -> Ending:
    try:
        program(rank, *args)
    except Exception as error:
        return Ending(sim.now(), error.with_traceback(None))
    return Ending(sim.now(), None)
