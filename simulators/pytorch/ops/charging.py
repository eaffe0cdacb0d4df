"""Charging a rank for an op that has been computed."""

from typing import Any

import torch

from simulators import units
from simulators.hardware import generation_like
from simulators.op_costs.work import Product
from simulators.pytorch.cuda import residence
from simulators.pytorch.cuda.residence import HOST, Residence
from simulators.pytorch.ops import costs, fusion, phases, placement
from simulators.pytorch.ops.costs import FinishedOp, Tensors
from simulators.pytorch.ops.kinds import OpCall, tensors_in
from simulators.pytorch.state import TorchRank, node
from simulators.pytorch.timeline import Queue
from simulators.tensors.memory import Role

NOTABLE = 2**20  # the bytes of an op on the host from which the run says that it took no time


def count_memory(me: TorchRank, call: OpCall, result: Any, where: Residence) -> None:
    """Enter an op's tensors in the ledger. An input is new there if, say, a file has held it."""
    for x, home in zip(call.inputs, call.homes, strict=True):
        if not home.allocation and residence.is_on_gpu(home) and not fusion.hides(me, x):
            residence.count(me, x, home)
    results = tensors_in([result])
    role = phases.role_of_results(me, call.inputs)
    if call.kind.name in ("_to_copy", "clone") and call.homes[0].role == Role.PARAMETERS:
        role = role if me.rank.phase else Role.PARAMETERS  # a model is being moved or sharded
    for x, home in zip(results, placement.settle(call, results, where), strict=True):
        if residence.is_on_gpu(home) and not fusion.hides(me, x):
            if not home.allocation:
                home.role = max(home.role, role)
            residence.count(me, x, home)


def crosses_pcie(call: OpCall, where: Residence) -> bool:
    """Return whether an op copies from the host to the GPU, or back."""
    is_copy = call.kind.name in ("_to_copy", "copy_")
    return is_copy and (call.homes[-1].index == HOST) != (where.index == HOST)


def charge(
    me: TorchRank,
    stream: Queue,
    call: OpCall,
    result: Any,
    where: Residence,
    launched: float | None = None,
) -> None:
    """Spend an op's time on a stream. An op that was put off says when it was `launched`."""
    kind, outputs = call.kind, call.outputs(result)
    if kind.only_allocates:
        return
    region = None
    if me.compiled and launched is None:
        region = me.compiled.current() if _can_join_chain(me, call, outputs, where) else None
        if region is None:
            me.compiled.chains.write(call.inputs)
    if crosses_pcie(call, where):
        seconds = costs.traffic(outputs) / units.bandwidth(generation_like(node.gpu).pcie)
        me.times.spend(stream, seconds, "transfer")
    elif not residence.is_on_gpu(where):
        if costs.traffic(outputs) >= NOTABLE:
            me.rank.remark("Ops on CPU tensors take no simulated time.")
    elif not fusion.is_active(me):
        if kind.rule is None:
            me.rank.remark(
                f"The op {call.op.name()} has no cost rule. It is charged for reading its inputs "
                "and writing its results once, which may be far too little."
            )
        read = call.inputs[:-1] if isinstance(call.kwargs.get("out"), torch.Tensor) else call.inputs
        cost = (kind.rule or costs.streaming)(FinishedOp(call.op, call.args, result, read, outputs))
        operands = call.inputs or outputs
        if isinstance(cost.work, Product):
            me.rank.allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        itemsize = operands[0].element_size() if operands else 4
        with phases.of_op(me):
            if region is None:
                me.times.charge(stream, *cost, itemsize, launched)
            else:
                me.compiled.chains.add(region, cost.work, call, outputs)


def _can_join_chain(me: TorchRank, call: OpCall, outputs: Tensors, where: Residence) -> bool:
    """Return whether an op would be fused with its neighbours in a compiled region."""
    if not (call.kind.can_fuse and outputs) or call.kind.tells_python or fusion.is_active(me):
        return False
    is_dense = all(x.layout == torch.strided and not x.is_nested for x in (*call.inputs, *outputs))
    stays_on_gpu = residence.is_on_gpu(where) and not crosses_pcie(call, where)
    return is_dense and stays_on_gpu and me.times.current is me.times.default
