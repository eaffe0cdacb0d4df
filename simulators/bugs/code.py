"""Writing the Python that makes a run again."""

import ast
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from simulators import faults as built_in
from simulators.faults import Fault
from simulators.network.presets import PRESETS
from simulators.network.recipes import to_recipe
from simulators.network.topology import Topology
from simulators.units import show_bandwidth, show_seconds


class CodeWriter:
    """Finds expressions for values, and keeps the lines that must come before them.

    `variables` has the user's names for some values, by their id.
    """

    def __init__(self, variables: Mapping[int, str]) -> None:
        self._variables = variables
        self.imports = ["import simulators as sim"]
        self.missing: list[str] = []  # names that the reader has to set

    def source(self, value: Any, role: str) -> str:
        """Return an expression for a value, or else `role` as a name for the user to set."""
        if found := _literal(value) or self._variables.get(id(value)) or topology_code(value):
            return found
        self.missing.append(role)
        return role

    def program(self, program: Any) -> str:
        """Return the name of a program, and import it if it comes from a module."""
        module, name = (getattr(program, key, None) or "" for key in ("__module__", "__name__"))
        if module != "__main__" and getattr(sys.modules.get(module), name, None) is program:
            self.imports.append(f"from {module} import {name}")
            return name
        return self.source(program, name if name.isidentifier() else "program")

    def arguments(self, args: Sequence[Any]) -> str:
        """Return an expression for the `args` of `sim.run`."""
        return f"[{', '.join(self.source(value, f'arg{i}') for i, value in enumerate(args))}]"

    def faults(self, faults: Sequence[Fault]) -> str:
        """Return an expression for a list of faults, and import the built-in ones."""
        classes = {type(each) for fault in faults for each in (fault, fault.trigger)}
        if names := [name for name in built_in.__all__ if getattr(built_in, name) in classes]:
            self.imports.append(f"from simulators.faults import {', '.join(sorted(names))}")
        return repr(list(faults))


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


def _literal(value: Any) -> str | None:
    if isinstance(value, int | float | str | tuple | list | dict | None):
        with suppress(ValueError, SyntaxError):
            if len(text := repr(value)) <= 60 and ast.literal_eval(text) == value:
                return text
    return None
