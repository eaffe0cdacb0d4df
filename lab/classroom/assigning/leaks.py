"""Looking through the finished copy for what may still give a secret away.

`assign` takes out whole statements. A secret that shares a statement, a table or a file with
something visible is beyond that, so the teacher gets a warning.
"""

import ast
import re
from collections.abc import Iterator

from lab.classroom.assigning.secrets import Secrets
from lab.classroom.assigning.sources import Paragraph, Sources
from lab.classroom.code.cells import SCRIPT
from lab.classroom.code.statements import FUNCTIONS, names_bound_in, root_of
from lab.classroom.lesson import Lesson

SHORTEST_TELLTALE = 30  # characters of a solution, below which a likeness may be chance
TELLTALE_NAME = re.compile(r"solution|hidden|secret|answer", re.IGNORECASE)
FILLING = "append", "extend", "add", "update"
MOVE_IT = "To keep that secret, move it under `if attempt.hidden:`."


def leaks_in(copy: Lesson, sources: Sources, secrets: Secrets) -> Iterator[str]:
    """Yield a warning for each likely leak. The sources are those that the copy was made from."""
    for solution in secrets.solution_syntax:
        if isinstance(solution, FUNCTIONS):
            yield from _repeats(solution, copy)
        else:
            yield from _comparisons_with(solution, sources)
    for paragraph in sources:
        if paragraph in secrets.solutions - secrets.stubbed and paragraph.binds:
            yield (
                f"A solution is made from {', '.join(sorted(paragraph.binds))} at "
                f"{paragraph.place}, which stays in the copy, since other code uses it."
            )
        if paragraph in secrets.edits and paragraph not in secrets.stubbed:
            yield from _locals_left_behind(paragraph, sources)
    yield from _shared_tables(sources)
    for name in copy.files:
        if TELLTALE_NAME.search(name) and not SCRIPT.search(name):
            yield f"{name} is in the copy, since visible code or text names it or its folder."


def _repeats(solution: ast.FunctionDef | ast.AsyncFunctionDef, copy: Lesson) -> Iterator[str]:
    """Look for a solution's code in text, in a comment or in another function."""
    body = solution.body[1:] if ast.get_docstring(solution) is not None else solution.body
    code = _squeezed("".join(map(ast.unparse, body)))
    texts = {f"Cell {n} of the copy": cell.source for n, cell in enumerate(copy.notebook.cells, 1)}
    texts |= {name: data.decode(errors="replace") for name, data in copy.files.items()}
    for place, text in texts.items():
        if len(code) >= SHORTEST_TELLTALE and code in _squeezed(text):
            yield f"{place} has the same code as the solution {solution.name}."


def _squeezed(text: str) -> str:
    return re.sub(r"""[\s#'"()]""", "", text)


def _comparisons_with(solution: ast.AST, sources: Sources) -> Iterator[str]:
    """Look for a visible check such as `attempt.answer == 14`."""
    value = solution.value if isinstance(solution, ast.Assign | ast.AnnAssign) else solution
    right = ast.unparse(value or solution)
    for paragraph in sources:
        for node in ast.walk(paragraph.tree):
            if isinstance(node, ast.Compare):
                sides = [ast.unparse(side) for side in [node.left, *node.comparators]]
                if right in sides and any(".answer" in side for side in sides):
                    yield f"The check at {paragraph.place} names the right answer. {MOVE_IT}"


def _locals_left_behind(paragraph: Paragraph, sources: Sources) -> Iterator[str]:
    """Look for a variable that is set in plain sight, and that only the hidden checks read."""
    tree = paragraph.tree
    unread = _names_read(paragraph.original) - _names_read(tree)
    harmless = {*_results_of_runs(tree), *_parameters_passed_on(paragraph, sources)}
    for name in sorted((unread & names_bound_in(tree)) - harmless - paragraph.binds):
        yield f"At {paragraph.place}, only hidden checks use {name}, whose value stays. {MOVE_IT}"


def _names_read(tree: ast.AST) -> set[str]:
    """Return the names whose values are used. Filling a list or a dict is no use of it."""
    filled = set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, method) if method in FILLING:
                filled.add(owner)
            case ast.Subscript(owner, ctx=ast.Store()):
                filled.add(owner)
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in filled)
    return {name.id for name in names if isinstance(name.ctx, ast.Load)}


def _results_of_runs(tree: ast.AST) -> Iterator[str]:
    """Yield the `run` of `run = attempt.run(...)`, or of `run = run_on(...)` for a local helper."""
    own = names_bound_in(tree)
    for node in ast.walk(tree):
        match node:
            case ast.Assign([target], ast.Call(function)) if root_of(function) in own:
                yield from names_bound_in(target)


def _parameters_passed_on(paragraph: Paragraph, sources: Sources) -> Iterator[str]:
    """Yield a function's parameters for which no caller gives anything but a local of its own."""
    function = paragraph.tree.body[-1]
    if not isinstance(function, FUNCTIONS):
        return
    parameters = [each.arg for each in function.args.args]
    passed_on = set(parameters[: len(parameters) - len(function.args.defaults)])
    for caller in sources:
        for call in (node for node in ast.walk(caller.tree) if isinstance(node, ast.Call)):
            if ast.unparse(call.func).rpartition(".")[2] == function.name:
                given = [*zip(parameters, call.args, strict=False)]
                given += [(word.arg or "", word.value) for word in call.keywords]
                for name, value in given:
                    if not isinstance(value, ast.Name) or value.id in caller.reads:
                        passed_on.discard(name)
    yield from passed_on


def _shared_tables(sources: Sources) -> Iterator[str]:
    """Look for `CASES["hidden"]` in what was taken out, while all of `CASES` stays."""
    before = [x.original for own in sources.by_file.values() for x in own]
    after = [paragraph.tree for paragraph in sources]
    still_read = set().union(*map(_names_read, after))
    still_bound = set().union(*(names_bound_in(x.tree) for x in sources if not x.is_import))
    for table, part in sorted(_parts_taken(before) - _parts_taken(after)):
        if table in still_read & still_bound:
            yield (
                f"Only secret code uses {part}, but all of {table} stays in the copy. Give that "
                "part a variable or a file of its own."
            )


def _parts_taken(trees: list[ast.Module]) -> set[tuple[str, str]]:
    """Return each `table["key"]` and `table[a:b]` of a table in capitals or with a telltale key."""
    found = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.Subscript(ast.Name(table) | ast.Call(ast.Name(table)), key, ast.Load()):
                is_fixed = isinstance(key, ast.Constant | ast.Slice)
                if is_fixed and (table.isupper() or TELLTALE_NAME.search(ast.unparse(key))):
                    found.add((table, ast.unparse(node)))
    return found
