"""Backward slicing: which statements of a program must run for some names to have their values.

A notebook is mostly experiments that no answer depends on. Leaving those out makes grading quick,
and keeps one that fails or spins from costing any points. Where a statement might matter, it is in.
"""

import ast
import builtins
from collections import defaultdict
from collections.abc import Iterable

from lab.classroom.code.statements import (
    ASSIGNMENTS,
    DEFINITIONS,
    FUNCTIONS,
    IMPORTS,
    ParsedCode,
    Statement,
    names_in,
    root_of,
)

# Statements that begin so can matter to any answer.
SET_UP = "sys.path", "sys.setrecursionlimit", "os.environ", "exec(", "globals()"
SET_UP_MAGICS = "run", "writefile", "env"
LITERALS = ast.Constant, ast.Tuple, ast.UnaryOp, ast.BinOp, ast.operator, ast.unaryop, ast.Load


class Slicer:
    """Finds slices of one program."""

    def __init__(self, program: ParsedCode) -> None:
        self._statements = program.statements
        self._binders: dict[str, list[Statement]] = defaultdict(list)
        for statement in self._statements:
            for name in statement.binds:
                self._binders[name].append(statement)
        rebound = {name for each in self._statements for name in each.binds_when_called}
        self._fixed = {name for name, of in self._binders.items() if all(map(_is_fixed, of))}
        self._fixed = (self._fixed | (set(vars(builtins)) - set(self._binders))) - rebound
        self._set_up = [*map(_is_set_up, self._statements)]
        only_check = {check.at for check in program.checks}
        self._changes = [
            set() if at in only_check else self._may_change(statement)
            for at, statement in enumerate(self._statements)
        ]

    def needed(self, names: Iterable[str], end: int) -> list[int]:
        """Return the indices of the statements that `names` depend on, as of the statement `end`.

        A name that nothing has bound by then is taken from the rest, since cells can be run in
        any order.
        """
        early = {name for statement in self._statements[:end] for name in statement.binds}
        chosen: set[int] = set()
        while True:  # a function reads its globals when it is called, so each pass may add some
            live = set(names).union(*(self._statements[at].reads for at in chosen))
            found = {*self._backwards(range(end), live)}
            found |= {*self._backwards(range(end, len(self._statements)), live - early)}
            if found <= chosen:
                return sorted(chosen)
            chosen |= found

    def _backwards(self, indices: range, wanted: set[str]) -> Iterable[int]:
        live = set(wanted)
        for at in reversed(indices):
            statement = self._statements[at]
            if live & (statement.binds | self._changes[at]) or self._set_up[at]:
                yield at
                live -= statement.binds if statement.replaces else set()
                live |= statement.reads & wanted

    def _may_change(self, statement: Statement) -> set[str]:
        """Return the names whose objects running a statement might change."""
        node = statement.node
        if isinstance(node, FUNCTIONS):  # a decorator may register it, as `@table.register` does
            decorators = node.decorator_list
            methods = (x for each in decorators for x in ast.walk(each) if type(x) is ast.Attribute)
            owners = {*filter(self._is_code, map(root_of, methods))}
            return owners | self._changed_through(set().union(*map(names_in, decorators)))
        if isinstance(node, (*IMPORTS, ast.ClassDef)) or statement.magic:
            return set()
        written = statement.writes_into
        # A module is taken to change by `np.random.seed(0)`, but not by `sim.run(train, 8)`.
        is_plain = statement.reads <= self._fixed and not any(map(self._is_code, statement.reads))
        if isinstance(node, ast.Expr) and not is_plain:
            written = {*filter(self._is_code, written)}
        return written | self._changed_through(statement.reads)

    def _changed_through(self, names: set[str]) -> set[str]:
        """Return what code that is handed these names might change, directly or by calling one."""
        seen, assigned, waiting = set[str](), set[str](), set(names)
        while waiting:
            seen.add(name := waiting.pop())
            for binder in self._binders.get(name, []):
                if isinstance(binder.node, DEFINITIONS) or _may_alias(binder):
                    waiting |= (binder.reads | binder.binds_when_called) - seen
                    assigned |= binder.assigns_into
        return (seen - self._fixed) | assigned

    def _is_code(self, name: str) -> bool:
        return any(isinstance(each.node, DEFINITIONS) for each in self._binders.get(name, []))


def _is_fixed(binder: Statement) -> bool:
    """Return whether it binds a module, a function, a class or an immutable literal."""
    if isinstance(binder.node, ASSIGNMENTS) and binder.node.value:
        return all(isinstance(part, LITERALS) for part in ast.walk(binder.node.value))
    return isinstance(binder.node, DEFINITIONS + IMPORTS)


def _may_alias(binder: Statement) -> bool:
    """Return whether it gives a second name to an object or its part, as `b = a[0]` does."""
    match binder.node:
        case ast.Assign(value=value) | ast.For(iter=value):
            return not isinstance(value, ast.Call)
    return False


def _is_set_up(statement: Statement) -> bool:
    if statement.magic:
        return statement.magic[0] in SET_UP_MAGICS
    return _sets_up(statement.node)


def _sets_up(node: ast.AST) -> bool:
    match node:
        case ast.ImportFrom(names=[ast.alias("*")]):
            return True
        case ast.Expr() | ast.Assign() | ast.AugAssign():
            return ast.unparse(node).startswith(SET_UP)
        case ast.If() | ast.Try() | ast.ExceptHandler() | ast.With() | ast.For():
            return any(map(_sets_up, ast.iter_child_nodes(node)))
    return False
