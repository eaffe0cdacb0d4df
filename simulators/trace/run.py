"""The result of `sim.run`."""

import warnings
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from simulators import fileio, phrases, units
from simulators.arrays import Array
from simulators.errors import InvalidWorldSize, SimulatorError, SimulatorWarning
from simulators.network.recipes import MAX_QUADRATIC_RANKS
from simulators.network.topology import Topology
from simulators.tensors.memory import CATEGORIES
from simulators.trace import chrome, files
from simulators.trace.record import Record
from simulators.trace.steps import Step, typical_step
from simulators.trace.summary import Text, summarise
from simulators.trace.traffic import Traffic

Table = list[dict[str, Any]]
"""One dict for each row. `pandas.DataFrame` takes it as it is."""


@dataclass(eq=False, repr=False)
class Run:
    """The result of `sim.run`: what the ranks returned, and when everything happened.

    All times are simulated seconds since the run began. The tables, such as `calls`, are lists of
    dicts, which `pandas.DataFrame` takes as they are. In them, ranks are always global, and what
    does not apply is None. A `Run` can be pickled if its results can. In a folded run, only the
    simulated ranks have rows, while the lists and the traffic are the whole world's.

    Attributes:
        results: What each rank returned.
        output: What each rank printed.
        time: When the run ended or failed.
        error: The root cause of a failure, or None. `sim.run` raises it unless `check=False`.
        warnings: The text of each `SimulatorWarning` that the run gave.
        peak_memory: For each rank, the most bytes that its tensors held at once.
        crashed: The ranks that an injected fault killed.
        world_size: The number of ranks.
        topology: The network that they ran on.
        seed: The seed of their random numbers.

    Example:
        >>> def program(rank):
        ...     sim.compute(f"{rank + 1} ms")
        ...     return 10 * rank
        >>> run = sim.run(program, 3)
        >>> run.results, run.time
        ([0, 10, 20], 0.003)
    """

    world_size: int
    topology: Topology
    seed: int
    time: float
    results: list[Any]
    output: list[str]
    peak_memory: list[int]
    crashed: list[int]
    warnings: list[str]
    error: BaseException | None
    record: Record

    def __post_init__(self) -> None:
        if isinstance(self.error, SimulatorError):
            self.error.run = self

    @property
    def op_costs(self) -> str:
        """How tensor ops were timed: "roofline" or "measured"."""
        return self.record.op_costs

    @property
    def notes(self) -> list[str]:
        """What the simulation left out or simplified, such as a PyTorch op with no cost rule.

        Unlike a warning, a note is about the simulator and not about the program.
        """
        return sorted(self.record.notes)

    @cached_property
    def calls(self) -> Table:
        """A table with a row for each `dist` call that involves other ranks, on each rank.

        A checkpoint's use of the topology's storage is here too, as "storage.write" or
        "storage.read". The rows are in order of time, then rank. The columns are:

        - `rank`, `call`: the caller, and the call's number on that rank, from 0.
        - `op`, `name`: the function, such as "all_reduce" or "isend", and its `name=`.
        - `group`: an index into `groups`. The world is 0.
        - `peer`, `tag`: the other end of a message or the root of a collective, and a message's
          tag.
        - `blocking`: False for `isend`, `irecv` and `async_op=True`.
        - `start`: when the rank made the call.
        - `transfer_start`: when its transfer began, with all its partners there.
        - `end`: when it completed or failed. For an async call, this is not when the rank waited.
        - `waited_for`: the last partner to arrive, if later than this rank, or one that never did.
        - `algorithm`, `rounds`: the plan that ran, never "auto", and its number of rounds. A
          message has None and 1.
        - `bytes`: the whole buffer, as in nccl-tests. For an all-to-all, what this rank brought.
        - `line`: where your code made the call, such as "train.py:12".
        - `status`: "done", "failed", or "unfinished" if the run or the rank ended first.
        - `transfer`: a number that the rows of one completed message or collective share.
        - `error`: for a failed call, the name of the error that it raises.

        Example:
            >>> def program(rank):
            ...     sim.compute(f"{rank + 1} ms")
            ...     dist.barrier()
            >>> [(row["op"], row["start"], row["waited_for"]) for row in sim.run(program, 2).calls]
            [('barrier', 0.001, 1), ('barrier', 0.002, None)]
        """
        return [row._asdict() for row in self.record.calls]

    @cached_property
    def spans(self) -> Table:
        """A table of how the ranks spent their time outside blocking calls.

        It has a row for each `sim.span`, each `sim.compute`, each series of tensor ops, each move
        between devices, and each wait on an async handle that took time. The rows are in order of
        time, then rank. The columns are:

        - `rank`: whose time it is.
        - `kind`: "span", "compute" or "wait".
        - `name`: the span's name; "compute", "tensor ops", "recomputation" or "transfer"; or the op
          that was waited for.
        - `start`, `end`: its times, cut off at the failure in a run that failed.
        - `depth`: how many `sim.span` blocks enclose it, or 0 for a wait.
        - `line`: where it, or the first of its ops, is in your code.
        - `call`: for a wait, the call's number in `calls`.
        - `flops`: for tensor ops, their floating-point operations.
        - `phase`: "forward" inside a module's call, "backward" inside a backward pass, with its
          hooks and recomputation, or "optimizer" inside an optimizer's step. A series of ops ends
          where this changes.
        - `model_time`: the seconds that the FLOPs of forward and backward take at the GPU's peak.
          Recomputation does not count.

        Example:
            >>> def program(rank):
            ...     with sim.span("load"):
            ...         sim.compute("2 ms")
            >>> [(row["name"], row["end"], row["depth"]) for row in sim.run(program, 1).spans]
            [('load', 0.002, 0), ('compute', 0.002, 1)]
        """
        return [row._asdict() for row in self.record.spans]

    @cached_property
    def metrics(self) -> Table:
        """A table with a row for each number given to `sim.record`, in order of time, then rank.

        - `rank`, `time`: who recorded it, and when.
        - `name`, `value`: the keyword, and its number as a float.
        - `step`: the `step=` given, or else one more than that name's last on that rank, from 0.

        Example:
            >>> sim.run(lambda rank: sim.record(loss=0.5), 1).metrics
            [{'rank': 0, 'name': 'loss', 'step': 0, 'time': 0.0, 'value': 0.5}]
        """
        return [row._asdict() for row in self.record.metrics]

    @cached_property
    def faults(self) -> Table:
        """A table with a row for each thing that an injected fault did, in order of time.

        Then comes a row for each fault that never fired. The columns are:

        - `fault`, `kind`: the fault as it was given, in Python, and the name of its class.
        - `ranks`: the ranks that it names.
        - `start`: when it first had an effect, or None if it never fired.
        - `end`: when it was over or repaired, or None if it lasts.
        - `reached`: for a corrupted payload, the ranks whose result it changed.
        - `effect`: what happened, or why nothing did, in words.
        - `cables`: the cables that it slowed or cut, by their number in the topology.

        Example:
            >>> run = sim.run(lambda rank: sim.compute("1 ms"), 2, faults=[faults.Straggler(1, 3)])
            >>> [(row["kind"], row["ranks"]) for row in run.faults]
            [('Straggler', [1])]
        """
        return [row.columns() for row in self.record.faults]

    @cached_property
    def memory(self) -> Table:
        """A table with a row for each allocation and release of a tensor, by rank and then time.

        - `rank`, `time`: whose memory it is, and from when.
        - `parameters`, `gradients`, `optimizer`, `activations`, `buffers`: the bytes in each
          category.
        - `total`: their sum.

        A rank keeps at most 1,000 rows. They are chosen so that the peak is among them, and a long
        plateau has its true height.

        Example:
            >>> run = sim.run(lambda rank: sim.zeros(1000).shape, 1)
            >>> max(row["total"] for row in run.memory)
            4000
        """
        return [
            {
                "rank": rank,
                "time": time,
                **dict(zip(CATEGORIES, held, strict=True)),
                "total": sum(held),
            }
            for rank, curve in self.record.memory.items()
            for time, held in zip(curve.times.tolist(), curve.held.tolist(), strict=True)
        ]

    @cached_property
    def step(self) -> Step | None:
        """Where the time of a training step goes, or None if the run had no backward pass.

        It is a named tuple with these fields:

        - `steps`: how many steps the run made.
        - `time`: the seconds of one step, which is `compute + exposed + idle`.
        - `compute`: the seconds in which the rank computes.
        - `exposed`: those in which a transfer of the rank's is under way, and it computes nothing.
        - `idle`: those in which it waits for another rank, as in a pipeline's bubble.
        - `hidden`: the part of `compute` during which a transfer of the rank's is under way.
        - `mfu`: model FLOPs utilisation, from 0 to 1. It is the time that the FLOPs of forward and
          backward would take at the GPU's peak, over `time`.
        - `peak_memory`: the most bytes that any rank held at any time in the run.

        The times are means over the ranks, and over the steps after the first, which has the
        start-up. So run two or more. A step ends where an optimizer finishes its work after a
        backward pass. On a rank with no optimizer, the steps are the `sim.span("step")` blocks. If
        no rank has either, each forward and backward, or each turn of a pipeline's schedule, is a
        step.

        `mfu` counts every op inside a module, attention included, and counts repeated work on each
        rank that does it. It leaves out recomputation and the optimizer, and is 0 if all the time
        is `sim.compute`. With `op_costs="roofline"`, it is higher than on real GPUs.

        Example:
            >>> def train(rank):
            ...     model = nn.Linear(1024, 1024, bias=False)
            ...     optimizer = optim.SGD(model.parameters(), lr=0.1)
            ...     for _ in range(3):
            ...         optimizer.zero_grad()
            ...         model(sim.empty(64, 1024)).sum().backward()
            ...         dist.all_reduce(model.weight.grad)
            ...         optimizer.step()
            >>> step = sim.run(train, 4, device="meta").step
            >>> step.steps, step.exposed > step.compute, step.hidden
            (3, True, 0.0)
        """
        return typical_step(self.record)

    @property
    def groups(self) -> list[list[int]]:
        """The members of each group, by the number in the `group` column. The world is 0."""
        return [list(members) for members in self.record.groups]

    @cached_property
    def pairs(self) -> Table:
        """A table with a row for each pair of ranks with traffic: `src`, `dst` and `bytes`.

        It is `traffic()` without the zeros, and has no limit on the number of ranks.

        Example:
            >>> sim.run(lambda rank: dist.broadcast(np.ones(10), 0), 2).pairs
            [{'src': 0, 'dst': 1, 'bytes': 80}]
        """
        rows = np.stack(self._traffic().by_pair(), axis=1).tolist()
        return [{"src": src, "dst": dst, "bytes": nbytes} for src, dst, nbytes in rows]

    @cached_property
    def links(self) -> Table:
        """A table with a row for each direction of a link with traffic, the busiest first.

        - `src`, `dst`: its ends, which are ranks or the names of switches and NICs.
        - `bytes`: all that crossed it.
        - `bandwidth`: its bytes per second.
        - `busy`: the seconds that those bytes need at the full rate.

        Example:
            >>> switch = sim.Topology.switch(2)
            >>> run = sim.run(lambda rank: dist.broadcast(np.ones(10), 0), 2, topology=switch)
            >>> [(row["src"], row["dst"], row["bytes"]) for row in run.links]
            [(0, 'switch', 80), ('switch', 1, 80)]
        """
        graph = self.topology.fabric.graph
        links, nbytes = self._traffic().by_link()
        bandwidth = graph.bandwidth[links >> 1]
        return [
            {
                "src": graph.label(graph.tail(links[i])),
                "dst": graph.label(graph.head(links[i])),
                "bytes": int(nbytes[i]),
                "bandwidth": float(bandwidth[i]),
                "busy": float(nbytes[i] / bandwidth[i]),
            }
            for i in np.argsort(-nbytes / bandwidth, kind="stable")
        ]

    def traffic(self) -> Array:
        """Return the bytes that went from rank to rank, as a matrix `[source, destination]`.

        It counts every completed transfer from sender to receiver, whatever lies between them.
        Bytes that a plan addresses to a switch appear only in `links`.

        Raises:
            InvalidWorldSize: If the run has more than 4,096 ranks. Use `pairs` there.

        Example:
            >>> def program(rank):
            ...     dist.all_reduce(np.ones(3), algorithm="ring")
            >>> sim.run(program, 3).traffic().tolist()
            [[0, 32, 0], [0, 0, 32], [32, 0, 0]]
        """
        if self.world_size > MAX_QUADRATIC_RANKS:
            raise InvalidWorldSize(
                self.world_size,
                message=f"A traffic matrix is limited to {MAX_QUADRATIC_RANKS:,} ranks, and this "
                f"run has {self.world_size:,}. run.pairs lists the pairs that have traffic.",
            )
        src, dst, nbytes = self._traffic().by_pair()
        matrix = np.zeros((self.world_size, self.world_size), np.int64)
        matrix[src, dst] = nbytes
        return matrix

    def round_times(self, transfer: int) -> Array:
        """Return when each round of a transfer began, and lastly when the final one ended.

        Args:
            transfer: A number from the `transfer` column of `calls`.

        Example:
            >>> def program(rank):
            ...     dist.all_reduce(np.ones(250_000, "float32"), algorithm="ring")
            >>> run = sim.run(program, 2, topology=sim.Topology.switch(2, "1 GB/s", latency=0))
            >>> run.round_times(run.calls[0]["transfer"]).tolist()
            [0.0, 0.0005, 0.001]
        """
        return self.record.transfers[transfer].round_times()

    def summary(self) -> str:
        """Return a text that says where the time went, what was called, and how the run ended.

        A blocked rank counts as waiting until its transfer starts, and as communicating from then
        on. Communication that is hidden behind compute counts as compute. A run that trains a model
        also gets the figures of `step`.

        Example:
            >>> def program(rank):
            ...     sim.compute(f"{rank + 1} ms")
            ...     dist.all_reduce(np.ones(250_000, "float32"), algorithm="ring")
            >>> sim.run(program, 2, topology=sim.Topology.switch(2, "1 GB/s", latency=0)).summary()
            2 ranks on switch: 3 ms of simulated time, 2 MB sent
            The average rank: compute 1.5 ms, communication 1 ms, waiting 500 µs
            Most waited for: rank 1, for 1 ms in all
            ...
        """
        lines = summarise(self.record, self.topology, self.world_size, self.time)
        lines += [f"\nNote: {note}" for note in self.notes]
        lines += [f"\nWarning: {warning}" for warning in self.warnings]
        if self.error is not None:
            lines.append(f"\nFailed with {type(self.error).__name__}: {self.error}")
        return Text("\n".join(lines))

    def save(self, path: fileio.PathLike) -> None:
        """Write the run, even a failed one, to a file that `sim.load_run` reads.

        The file is replaced atomically and holds no pickle. It does hold what the ranks printed,
        the source lines that the tables name, and the inputs of the first small transfers.

        Results may be made of None, numbers, text, bytes, NumPy arrays, tensors, and plain lists,
        tuples, sets and dicts. Any other result is saved as None, with a warning that names its
        rank and type.

        Raises:
            FileError: If the file cannot be written.
        """
        lost = files.write(path, self._fields())
        for cause, ranks in lost.items():
            warnings.warn(
                f"{path} has None for the result of {phrases.ranks(ranks)}, because it can keep no "
                f"{cause}. It keeps numbers, text, arrays, tensors, lists, tuples, sets and dicts.",
                SimulatorWarning,
                stacklevel=2,
            )

    def export_chrome_trace(self, path: fileio.PathLike) -> None:
        """Write the timeline as JSON that ui.perfetto.dev and chrome://tracing open.

        Each rank is a process. Its "program" track has the spans, compute, waits and blocking
        calls, and async calls lie on tracks of their own. Memory and finite metrics are counters,
        and faults are instants. A slice's arguments are its row in the table. In a folded run, only
        the simulated ranks are there, and their names say for how many ranks they stand.
        """
        fileio.write(path, chrome.to_json(self.record, self.world_size))

    def __repr__(self) -> str:
        ending = "" if self.error is None else f", failed with {type(self.error).__name__}"
        ranks, time = phrases.counted(self.world_size, "rank"), units.show_seconds(self.time)
        return f"<Run: {ranks} on {self.topology.name}, {time}{ending}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, tuple(self._fields().values())

    def _traffic(self) -> Traffic:
        return Traffic(self.record.transfers, self.topology)

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def load_run(path: fileio.PathLike) -> Run:
    """Read a run from a file that `Run.save` wrote.

    Opening the file runs no code. Tensors come back on "cpu", or as shapes on "meta", with no
    gradient. A `SimulatorError` comes back without its traceback, and any other error as a stand-in
    with its name, text and notes.

    Raises:
        FileError: If the file cannot be opened.
        InvalidFormat: If it is damaged, of another kind or from a newer release.

    Example:
        >>> sim.run(lambda rank: rank**2, 3).save("squares.run")
        >>> sim.load_run("squares.run").results
        [0, 1, 4]
    """
    return Run(**files.read(path))
