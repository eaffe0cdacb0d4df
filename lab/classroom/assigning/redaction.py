"""Taking the secrets out of one statement: its solution, its hidden checks or its answer."""

import ast
from collections.abc import Iterator
from itertools import pairwise

from lab.classroom.assigning.editing import Edit, end_of, replacing, replacing_block
from lab.classroom.code.statements import FUNCTIONS, checks_in, names_bound_in, names_in
from lab.exercises import Attempt
from simulators.errors import InvalidFormat

NOT_WRITTEN, MADE_LATER = "raise NotImplementedError", "pass  # these are made when it is graded"
ONLY_AN_ATTEMPT_HAS = {name for name in vars(Attempt) if not name.startswith("_")} | {"answer"}
ONLY_AN_ATTEMPT_HAS -= {"hidden", "run", "call"}


def exercises_in(tree: ast.AST) -> Iterator[ast.Call]:
    """Yield the calls that make an exercise, under whatever name `exercise` was imported."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func).rpartition(".")[2]
            if name in ("exercise", "Exercise") or {"hint", "solution"} <= {
                x.arg for x in node.keywords
            }:
                yield node


def solutions_in(tree: ast.AST) -> Iterator[tuple[ast.expr, Edit]]:
    """Yield each exercise's solution, with the edit that takes it out."""
    for solution, edit in _solution_arguments(tree):
        if local := names_in(solution) & _names_around(solution, tree):
            raise InvalidFormat(
                f"The solution comes from {' and '.join(sorted(local))}, which the function or "
                "loop around it sets, so it cannot be taken out. Leave out solution= there, and "
                "write `my_exercise.solution = ...` at the top level for each exercise."
            )
        yield solution, edit


def _names_around(part: ast.expr, tree: ast.AST) -> set[str]:
    """Return the names that a paragraph binds, outside the checker that `part` decorates."""
    inside_checker = set()
    for node in (node for node in ast.walk(tree) if isinstance(node, FUNCTIONS)):
        if any(part in ast.walk(decorator) for decorator in node.decorator_list):
            inside_checker = {*ast.walk(node)}
    return names_bound_in(tree, but_not=inside_checker)


def _solution_arguments(tree: ast.AST) -> Iterator[tuple[ast.expr, Edit]]:
    for call in exercises_in(tree):
        arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
        if any(word.arg is None for word in call.keywords):
            raise InvalidFormat("Write out the arguments of an exercise, in place of **.")
        for before, argument in pairwise([call.func, *arguments]):
            if isinstance(argument, ast.keyword) and argument.arg == "solution":
                yield argument.value, _removing(argument, before)
            elif argument in call.args[3:4] and isinstance(argument, ast.expr):
                yield argument, replacing(argument, "None")


def _removing(argument: ast.keyword, before: ast.expr | ast.keyword) -> Edit:
    """Take out an argument with its comma. Where a bracket may be in the way, it becomes None."""
    if isinstance(before, ast.keyword):
        return Edit(end_of(before), end_of(argument), "")
    return replacing(argument, "solution=None")


def hidden_checks_in(tree: ast.AST, source: str) -> Iterator[Edit]:
    """Yield the edits that take out all that is done only if `attempt.hidden` is true."""
    flags = {*_hidden_flags(tree)}
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.IfExp) and (flag := _required_flag(node.test, flags)):
            inside = node.body if isinstance(node.body, list) else [node.body]
            flags -= {each for part in [node.test, *inside] for each in ast.walk(part)}
            if isinstance(node, ast.IfExp):
                yield replacing(node, f"({ast.get_source_segment(source, node.orelse)})")
            else:
                block = replacing_block(source, node.body, MADE_LATER)
                yield replacing(node.test, ast.unparse(flag))
                if block.start[0] > end_of(node.test)[0] == node.lineno:  # with any comment there
                    yield Edit(end_of(node.test), (node.lineno + 1, 0), _closing(source, node))
                yield block
    if flags:
        raise InvalidFormat(
            "It is not clear what is hidden here. Put it under `if attempt.hidden:`, or write "
            "`secret if attempt.hidden else visible`."
        )


def _closing(source: str, node: ast.If) -> str:
    line, column = end_of(node.test)
    return (
        source.encode().splitlines()[line - 1][column:].decode().partition("#")[0].rstrip() + "\n"
    )


def _required_flag(test: ast.expr, flags: set[ast.AST]) -> ast.expr | None:
    is_and = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)
    return next(
        (part for part in (vars(test)["values"] if is_and else [test]) if part in flags), None
    )


def _hidden_flags(tree: ast.AST) -> Iterator[ast.AST]:
    """Yield each `x.hidden` whose `x` is an attempt, and not a model with a hidden layer."""
    for function in (node for node in ast.walk(tree) if isinstance(node, (*FUNCTIONS, ast.Lambda))):
        uses = [node for node in ast.walk(function) if isinstance(node, ast.Attribute)]
        attempts = {ast.unparse(use.value) for use in uses if use.attr in ONLY_AN_ATTEMPT_HAS}
        parameters = function.args.args
        if any(next(exercises_in(each), None) for each in getattr(function, "decorator_list", [])):
            attempts |= {parameter.arg for parameter in parameters[:1]}
        attempts |= {
            x.arg for x in parameters if x.annotation and "Attempt" in ast.unparse(x.annotation)
        }
        for use in uses:
            owner = ast.unparse(use.value)
            if use.attr == "hidden" and (owner in attempts - {"self"} or owner.endswith("attempt")):
                yield use


def is_teachers_own_test(tree: ast.AST) -> bool:
    """Return whether a statement sets or uses an exercise's `.solution`, or makes hidden checks."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr="solution"):
                return True
            case ast.Call(ast.Attribute(attr="check"), keywords=keywords):
                if any(
                    word.arg == "hidden" and ast.unparse(word.value) != "False" for word in keywords
                ):
                    return True
    return False


def without_hidden_true(tree: ast.AST) -> Iterator[Edit]:
    """Yield the edits that turn `check(answer, hidden=True)` into a visible check."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and any(checks_in(node, 0)):
            yield from (replacing(x.value, "False") for x in node.keywords if x.arg == "hidden")


def stubbing(node: ast.stmt, source: str) -> Iterator[Edit]:
    """Yield the edits that leave a definition's names, signatures and docstrings, and no more."""
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        names = [x.id for target in targets for x in ast.walk(target) if isinstance(x, ast.Name)]
        line = source.encode().splitlines()[end_of(node)[0] - 1]
        is_last = line[end_of(node)[1] :].strip()[:1] in (b"", b"#")  # a comment may tell it
        end = (end_of(node)[0], len(line)) if is_last else end_of(node)
        yield Edit((node.lineno, node.col_offset), end, " = ".join([*names, "..."]))
    elif isinstance(node, FUNCTIONS):
        first = int(ast.get_docstring(node) is not None)
        if node.body[first:]:
            yield replacing_block(source, node.body, NOT_WRITTEN, first)
    elif isinstance(node, ast.ClassDef):
        for member in node.body:
            yield from stubbing(member, source)
