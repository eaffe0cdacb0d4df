"""A program as its top-level statements, with the global names that each reads and binds."""

import __future__

import ast
import dis
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from types import CodeType
from typing import NamedTuple

from lab.classroom.code.cells import UNPARSABLE, Cell, parse

FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
DEFINITIONS = *FUNCTIONS, ast.ClassDef
IMPORTS = ast.Import, ast.ImportFrom
ASSIGNMENTS = ast.Assign, ast.AnnAssign
LOADS = {"LOAD_NAME", "LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"}
BOOKKEEPING = {"__doc__", "__annotate__", "__conditional_annotations__"}  # the compiler's own
ONLY_ASK = "check", "show_hint", "show_solution"  # these leave an exercise as it is
CHECK_IN_TEXT = re.compile(r"(\w+)\s*\.check\s*\(")


class Statement:
    """One top-level statement of a cell.

    Attributes:
        place: Its cell and line, as in "cell 12:3".
        reads: The global names that it, or any function or annotation in it, looks up.
        binds: Those that running it can set.
        binds_when_called: Those that a function in it declares `global` and sets.
    """

    def __init__(self, node: ast.stmt, cell: str) -> None:
        self.node, self.cell, self.place = node, cell, f"{cell}:{node.lineno}"
        self.reads, self.binds, self.binds_when_called = set[str](), set[str](), set[str]()
        # Annotations are not evaluated, as in a script that asks for that in its first line.
        flags = __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        with warnings.catch_warnings(action="ignore"):
            self.code = compile(ast.Module([node], []), cell, "exec", flags)
        # The compiler has already worked out which names are local.
        for code in _with_nested(self.code):
            for step in dis.get_instructions(code):
                if step.opname in LOADS:
                    self.reads.add(step.argval)
                elif step.opname in ("STORE_NAME", "STORE_GLOBAL") and code is self.code:
                    self.binds.add(step.argval)
                elif step.opname == "STORE_GLOBAL":
                    self.binds_when_called.add(step.argval)
        self.binds -= BOOKKEEPING
        self.reads |= _names_in_annotations(node)  # a dataclass, for one, looks them up
        match self.magic:
            case ["ranks", line, body]:
                self.binds |= set(re.findall(r"--keep[ =](\w+)", line))
                self.reads |= set(re.findall(r"\w+", f"{line} {body}"))

    @cached_property
    def magic(self) -> list[str]:
        """The name, the line and any body of the IPython magic that it is, or else nothing."""
        return _magic_of(self.node)

    @cached_property
    def writes_into(self) -> set[str]:
        """The names whose objects it plainly changes, as in `x[0] = 1` or `x.append(1)`."""
        if isinstance(self.node, DEFINITIONS):
            return set()
        found = set(self.assigns_into)
        for node in ast.walk(self.node):
            match node:
                case ast.Expr(ast.Call(ast.Attribute() as method)) if method.attr not in ONLY_ASK:
                    found.add(root_of(method))
        return found & self.reads

    @cached_property
    def assigns_into(self) -> set[str]:
        """The names whose items or attributes it sets, now or when a function in it is called."""
        found = set()
        for node in ast.walk(self.node):
            match node:
                case ast.Attribute(ctx=ast.Store() | ast.Del()):
                    found.add(root_of(node))
                case ast.Subscript(ctx=ast.Store() | ast.Del()):
                    found.add(root_of(node))
                case ast.Call(ast.Name("setattr"), [target, *_]):
                    found.add(root_of(target))
        return found & self.reads

    @property
    def replaces(self) -> bool:
        """Whether what its names held before no longer matters once it has run."""
        is_plain = isinstance(self.node, DEFINITIONS + ASSIGNMENTS + (ast.ImportFrom,))
        return is_plain and not self.binds & self.reads


class Check(NamedTuple):
    """A call `exercise.check(answer)`, in the statement whose index is `at`."""

    exercise: ast.expr
    answer: ast.expr
    at: int

    @property
    def name(self) -> str:
        """The last part of the exercise's name, which stays the same however it is imported."""
        return ast.unparse(self.exercise).rpartition(".")[2]


class BrokenCell(NamedTuple):
    """A cell that is not valid Python. It comes before the statement whose index is `at`."""

    source: str
    error: str
    at: int


class ParsedCode:
    """The statements of some cells, in order, with the calls of `check` among them."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.cells = cells
        self.statements: list[Statement] = []
        self.broken: list[BrokenCell] = []
        for cell in cells:
            try:
                nodes = _unwrapped(parse(cell).body, cell.name)
                self.statements += [Statement(node, cell.name) for node in nodes]
            except UNPARSABLE as error:
                place = f"{cell.name}:{getattr(error, 'lineno', None) or 1}"
                text = f"{type(error).__name__} at {place}: {getattr(error, 'msg', error)}"
                self.broken.append(BrokenCell(cell.source, text, len(self.statements)))
        numbered = enumerate(self.statements)
        self.checks = [check for at, each in numbered for check in checks_in(each.node, at)]


def checks_in(statement: ast.AST, at: int) -> Iterator[Check]:
    """Yield the calls in a statement that look like an exercise's `check`."""
    for node in ast.walk(statement):
        match node:
            case ast.Call(ast.Attribute(ast.Name() | ast.Attribute() as owner, "check")):
                named = [word.value for word in node.keywords if word.arg == "answer"]
                if len(answers := node.args + named) == 1:
                    yield Check(owner, answers[0], at)


def names_in(expression: ast.expr) -> set[str]:
    """Return the global names that an expression reads."""
    names = {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}
    return names - names_bound_in(expression)


def names_bound_in(tree: ast.AST, but_not: Collection[ast.AST] = ()) -> set[str]:
    """Return the variables, parameters, functions and classes that code sets, in any scope."""
    found = set()
    for node in (node for node in ast.walk(tree) if node not in but_not):
        if isinstance(node, DEFINITIONS):
            found.add(node.name)
        elif isinstance(node, ast.arg):
            found.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found.add(node.id)
    return found


def root_of(expression: ast.AST) -> str:
    """Return the `a` of `a.b[0].c`, or "" if it begins with no name."""
    while isinstance(expression, ast.Attribute | ast.Subscript):
        expression = expression.value
    return expression.id if isinstance(expression, ast.Name) else ""


def is_main_guard(node: ast.AST) -> bool:
    """Return whether a statement is `if __name__ == "__main__":`."""
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _names_in_annotations(statement: ast.stmt) -> set[str]:
    nodes = ast.walk(statement)
    annotations = (getattr(node, x, None) for node in nodes for x in ("annotation", "returns"))
    return {name for each in annotations if each for name in names_in(each)}


def _unwrapped(body: list[ast.stmt], cell: str) -> Iterator[ast.stmt]:
    """Yield the statements, with those under a main guard or in an exported `%%time` among them."""
    for node in body:
        match _magic_of(node):
            case ["time" | "capture" | "prun", _, code] | ["time", code]:  # as nbconvert writes it
                yield from parse(Cell(cell, "\n" * (node.lineno - 1) + code)).body
            case _ if isinstance(node, ast.If) and is_main_guard(node):
                yield from node.body
            case _:
                yield node


def _magic_of(node: ast.stmt) -> list[str]:
    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython"))), args)):
            return [str(arg.value) for arg in args if isinstance(arg, ast.Constant)]
    return []


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
