"""The comments with which nbgrader's users mark a solution or a hidden test."""

import ast
import re
import textwrap
from typing import NamedTuple

from simulators.errors import InvalidFormat

MARKER = re.compile(
    r"^(?P<indent>[ \t]*)(#+|=+|<!--)\s*(?P<end>BEGIN|END) "
    r"(?P<kind>SOLUTION|HIDDEN TESTS?|MARK SCHEME)\b",
    re.IGNORECASE,
)
YOUR_ANSWER = "*Your answer goes here.*\n"


class Cleared(NamedTuple):
    """A text without its marked regions, and all the words of the tests among those."""

    text: str
    hidden_words: set[str]


def without_marked_regions(text: str, name: str, is_code: bool = True) -> Cleared:
    """Put a stub in place of each solution, and leave out hidden tests and mark schemes."""
    kept, region, words = list[str](), list[str](), set[str]()
    opened: re.Match[str] | None = None
    for number, line in enumerate(text.splitlines(keepends=True), 1):
        marker = MARKER.match(line)
        if not marker:
            (region if opened else kept).append(line)
        elif (marker["end"].upper() == "BEGIN") == bool(opened):
            raise InvalidFormat(f"{name}:{number} has {line.strip()!r}, which has no partner.")
        elif not opened:
            opened = marker
        else:
            if opened["kind"].upper() == "SOLUTION":
                kept.append(stub_for("".join(region)) if is_code else YOUR_ANSWER)
            else:
                words |= set(re.findall(r"\w+", "".join(region)))
                kept += [f"{indent}pass\n" for indent in [_indent(region)] if is_code and indent]
            opened, region = None, []
    if opened:  # or all that follows would be handed out, or lost
        raise InvalidFormat(f"{name} has {opened[0].strip()!r}, but no END for it.")
    return Cleared("".join(kept), words)


def stub_for(code: str) -> str:
    """Return what a student fills in. Statements at the top level keep the names that they bind."""
    indent = _indent(code.splitlines())
    try:
        nodes = ast.parse(textwrap.dedent(code)).body
    except SyntaxError:  # it is a part of an expression
        return f"{indent}...\n"
    if indent and not all(isinstance(node, ast.FunctionDef) and _is_method(node) for node in nodes):
        return f"{indent}raise NotImplementedError\n"
    stubs = [_stub_of(node) for node in nodes]
    return textwrap.indent("".join(dict.fromkeys(stubs)), indent) or "# Your answer goes here.\n"


def _stub_of(node: ast.stmt) -> str:
    match node:
        case ast.FunctionDef(name, args):
            return f"def {name}({ast.unparse(args)}):\n    raise NotImplementedError\n\n\n"
        case ast.ClassDef(name):
            stubs = "".join(map(_stub_of, node.body)).replace("\n\n\n", "\n\n").rstrip() or "..."
            return f"class {name}:\n{textwrap.indent(stubs, '    ')}\n\n\n"
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return f"{name} = ...\n"
    return ""


def _is_method(node: ast.FunctionDef) -> bool:
    return [argument.arg for argument in node.args.args[:1]] == ["self"]


def _indent(lines: list[str]) -> str:
    code = (line for line in lines if line.strip() and not line.lstrip().startswith("#"))
    first = next(code, "")
    return first[: len(first) - len(first.lstrip())]
