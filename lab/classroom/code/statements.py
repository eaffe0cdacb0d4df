"""A program as its top-level statements, with the global names that each reads and binds."""

import __future__

import ast
import dis
import re
import warnings
from collections.abc import Iterator, Sequence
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
        reads: The global names that it, or any function in it, looks up.
        binds: Those that running it can set.
        binds_when_called: Those that a function in it declares `global` and sets.
    """

    def __init__(self, node: ast.stmt, cell: str) -> None:
        self.node, self.cell, self.place = node, cell, f"{cell}:{node.lineno}"
        self.reads, self.binds, self.binds_when_called = set[str](), set[str](), set[str]()
        # Annotations are not evaluated, so that one which names a type needs no import.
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
        match self.magic:
            case ["ranks", line, body]:
                self.binds |= set(re.findall(r"--keep[ =](\w+)", line))
                self.reads |= set(re.findall(r"\w+", f"{line} {body}"))

    @cached_property
    def magic(self) -> list[str]:
        """The name, the line and any body of the IPython magic that it is, or else nothing."""
        match self.node:
            case ast.Expr(ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython"))), args)):
                return [str(arg.value) for arg in args if isinstance(arg, ast.Constant)]
        return []

    @cached_property
    def writes_into(self) -> set[str]:
        """The names whose objects it plainly changes, as in `x[0] = 1` or `x.append(1)`."""
        if isinstance(self.node, DEFINITIONS):
            return set()
        found = set()
        for node in ast.walk(self.node):
            match node:
                case ast.Expr(ast.Call(ast.Attribute() as part)) if part.attr not in ONLY_ASK:
                    found.add(root_of(part))
                case ast.Attribute(ctx=use) | ast.Subscript(ctx=use) if not isinstance(
                    use, ast.Load
                ):
                    found.add(root_of(node))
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
                nodes = _without_main_guard(parse(cell).body)
                self.statements += [Statement(node, cell.name) for node in nodes]
            except UNPARSABLE as error:
                place = f"{cell.name}:{getattr(error, 'lineno', None) or 1}"
                text = f"{type(error).__name__} at {place}: {getattr(error, 'msg', error)}"
                self.broken.append(BrokenCell(cell.source, text, len(self.statements)))
        numbered = enumerate(self.statements)
        self.checks = [check for at, each in numbered for check in checks_in(each.node, at)]


def checks_in(statement: ast.stmt, at: int) -> Iterator[Check]:
    """Yield the calls in a statement that look like an exercise's `check`."""
    for node in ast.walk(statement):
        match node:
            case ast.Call(ast.Attribute(ast.Name() | ast.Attribute() as owner, "check")):
                named = [word.value for word in node.keywords if word.arg == "answer"]
                if len(answers := node.args + named) == 1:
                    yield Check(owner, answers[0], at)


def names_in(expression: ast.expr) -> set[str]:
    """Return the global names that an expression reads."""
    return {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)} - {
        node.arg for node in ast.walk(expression) if isinstance(node, ast.arg)
    }


def root_of(expression: ast.AST) -> str:
    """Return the `a` of `a.b[0].c`, or "" if it begins with no name."""
    while isinstance(expression, ast.Attribute | ast.Subscript):
        expression = expression.value
    return expression.id if isinstance(expression, ast.Name) else ""


def is_main_guard(node: ast.AST) -> bool:
    """Return whether a statement is `if __name__ == "__main__":`."""
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _without_main_guard(body: list[ast.stmt]) -> list[ast.stmt]:
    return [
        each for node in body for each in (vars(node)["body"] if is_main_guard(node) else [node])
    ]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
