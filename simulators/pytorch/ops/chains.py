"""Charging a chain of memory-bound ops as the one kernel that a compiler would make of them.

The ops run one by one, since they give the values. Each adds to an open chain, which is charged
when anything else needs the GPU's clock. The kernel reads each tensor from outside once, and writes
the results that leave it.

A result that the chain has used itself is taken to stay in registers, unless a later kernel turns
out to need it. Backward does not, since it works such a result out again from the chain's inputs.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, ref

import torch

from simulators import context
from simulators.op_costs.work import RowWise, Work, flops_of
from simulators.pytorch.cuda import residence
from simulators.pytorch.cuda.residence import Residence
from simulators.pytorch.ops.costs import IGNORE_FIRST_INPUT, Tensors, traffic
from simulators.pytorch.ops.kinds import OpCall
from simulators.pytorch.state import TorchRank

# A storage, an offset in it, and a number of bytes. The reference is weak, so that memory is freed.
Extent = tuple[ref[Residence], int, int]


def extent_of(x: torch.Tensor) -> Extent:
    """Return the memory that reading or writing a tensor touches."""
    return ref(residence.of(x)), int(x.storage_offset()), traffic([x])


def read_by(call: OpCall) -> Tensors:
    """Return the inputs whose values an op reads. Some give only a shape, or are overwritten."""
    if call.kind.rule in IGNORE_FIRST_INPUT:
        return call.inputs[1:]
    return [x for x in call.inputs if x is not call.kwargs.get("out")]


@dataclass
class Intermediate:
    """A tensor that a chain has made, and has not written to memory."""

    nbytes: int
    sources: set[Extent]  # what it is computed from
    is_needed: bool = True  # outside the chain, as it must be if no op in the chain has used it


@dataclass
class Chain:
    """The ops of one kernel so far."""

    region: int
    phase: str | None
    itemsize: int
    flops: float = 0
    is_row_wise: bool = False
    late: int = 0  # the bytes that earlier chains turned out to have to write
    read: set[Extent] = field(default_factory=set)
    written: set[Extent] = field(default_factory=set)
    made: WeakKeyDictionary[Residence, Intermediate] = field(default_factory=WeakKeyDictionary)


class ChainCharger:
    """A rank's open chain, and the results that its earlier chains have left unwritten."""

    def __init__(self, me: TorchRank) -> None:
        self._me = me
        self._open: Chain | None = None
        self._unwritten: WeakKeyDictionary[Residence, Intermediate] = WeakKeyDictionary()

    def add(self, region: int, work: Work, call: OpCall, outputs: Tensors) -> None:
        """Add an op to the open chain."""
        chain = self._chain_in(region, outputs[0].element_size())
        chain.flops += flops_of(work)
        chain.is_row_wise |= isinstance(work, RowWise)
        sources = {extent for x in read_by(call) for extent in self._read(chain, x)}
        for x in outputs:
            if (home := residence.of(x)) in chain.made:
                chain.made[home].sources |= sources
                chain.made[home].is_needed = True
            elif home in call.homes:
                chain.written.add(extent_of(x))
            else:
                chain.made[home] = Intermediate(traffic([x]), set(sources))

    def write(self, tensors: Tensors) -> None:
        """See that some tensors get written to memory, since code outside a chain needs them."""
        for x in tensors:
            if self._open and (result := self._open.made.get(residence.of(x))):
                result.is_needed = True
            elif residence.of(x) in self._unwritten:
                self._write_late(self._open or self._chain_in(0, x.element_size()), x)

    def _chain_in(self, region: int, itemsize: int) -> Chain:
        """Return the open chain if it is of this region and this pass, and otherwise a new one."""
        chain, phase = self._open, self._me.rank.phase
        # Calling a module begins "forward", which is no reason for a new kernel.
        if chain and (chain.region, chain.phase or "forward") == (region, phase or "forward"):
            chain.phase = chain.phase or phase
            return chain
        self._me.times.flush()
        self._open, self._me.times.pending = Chain(region, phase, itemsize), self._charge
        return self._open

    def _read(self, chain: Chain, x: torch.Tensor) -> set[Extent]:
        """Let a chain read a tensor, and return the memory from which its values come."""
        if result := chain.made.get(home := residence.of(x)):
            result.is_needed = False
            return result.sources
        sources = {extent_of(x)}
        if home in self._unwritten and chain.phase == "backward":
            sources = self._unwritten[home].sources
        elif home in self._unwritten:
            self._write_late(chain, x)
        chain.read |= sources - chain.written
        return sources

    def _write_late(self, chain: Chain, x: torch.Tensor) -> None:
        """The kernel that made this tensor has been charged already, so this one pays for it."""
        chain.late += self._unwritten.pop(residence.of(x)).nbytes

    def _charge(self) -> None:
        chain, self._open, me = self._open, None, self._me
        assert chain
        nbytes = chain.late + sum(size for *_, size in (*chain.read, *chain.written))
        for home, result in chain.made.items():  # those that are still alive
            if result.is_needed or chain.phase == "backward":
                nbytes += result.nbytes
            else:
                self._unwritten[home] = result
        work = RowWise(chain.flops) if chain.is_row_wise else chain.flops
        with context.in_phase(None), context.in_phase(chain.phase):
            me.times.charge(me.times.default, work, nbytes, chain.itemsize)
