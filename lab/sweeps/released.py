"""What the library's objects were like in the first release, as far as a fingerprint sees them.

A stored point is found by a fingerprint that takes in the names and fields of the library's objects
which its function uses. These tables let that code be renamed and grow, with no stored point lost.
"""

from types import FunctionType
from typing import Any

from lab.exercises import Exercise, Verdict
from simulators import Topology, nn
from simulators.asynchrony import DistributedOptimizer
from simulators.trace.record import FaultRow, Record, TransferSpec

_RENAMED = {
    "simulators.asynchrony.membership:Membership": "simulators.asynchrony.roster:Roster",
    "simulators.asynchrony.membership:StepWindow": "simulators.asynchrony.roster:Steps",
    "simulators.network.library:CollectiveKernel": "simulators.network.library:Kernel",
    "simulators.tensors.ops.operators:_where": "simulators.tensors.ops.operators:<lambda>",
    "simulators.tensors.shared:DeviceCopy": "simulators.tensors.shared:Transfer",
    "simulators.trace.record:TransferSpec": "simulators.trace.record:Shipment",
}

RENAMED_ATTRIBUTES: dict[type, dict[str, str]] = {
    DistributedOptimizer: {"_membership": "_roster"},
    Exercise: {"_solution": "solution"},
}

ADDED_FIELDS: dict[type, tuple[str, ...]] = {
    Topology: ("storage",),  # which `fingerprint.py` adds where there is one
    Record: ("refusals", "notes", "op_costs", "representatives", "probe"),
    Verdict: ("points", "out_of", "stages", "time", "mistake"),
    TransferSpec: ("siblings",),
    FaultRow: ("action", "label"),
}
"""Later fields that follow from the others, and are left out. In a tuple they must be the last."""

ADDED_ATTRIBUTES: dict[type, dict[str, Any]] = {
    nn.Embedding: {"sparse": False},
    Exercise: {"points": 1.0},
}
"""Later attributes, which are left out while they have the value that means what it did before."""

_ADDED_WRAPPERS = {
    "simulators.tensors.autocast:_converting.<locals>.converting",
    "simulators.tensors.tensor:overridable.<locals>.dispatching",
}

_ADDED_CELLS = {"simulators.tensors.tensor:public.<locals>.checked": "takes_list"}


def released_function(function: FunctionType) -> Any:
    """Return a function without the decorators that it has been given since."""
    while isinstance(function, FunctionType) and _full_name(function) in _ADDED_WRAPPERS:
        function = vars(function)["__wrapped__"]
    return function


def released_closure(function: FunctionType) -> tuple[Any, ...]:
    """Return the cells of a function's closure, without one that it has gained since."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return tuple(cell for name, cell in cells if name != _ADDED_CELLS.get(_full_name(function)))


def released_name(module: str, name: str) -> tuple[str, str]:
    """Return the module and the name by which fingerprints know a class or a function."""
    module, _, name = _RENAMED.get(full_name := f"{module}:{name}", full_name).partition(":")
    return module, name


def _full_name(function: FunctionType) -> str:
    return f"{function.__globals__.get('__name__')}:{function.__code__.co_qualname}"
