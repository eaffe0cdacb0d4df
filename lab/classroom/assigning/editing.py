"""Changing Python's text by its syntax tree, so that comments and layout stay as they were."""

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

Position = tuple[int, int]  # a line from 1, and a column in bytes of UTF-8, as `ast` counts them
Located = ast.stmt | ast.expr | ast.keyword


class Edit(NamedTuple):
    """New text for what is between two positions."""

    start: Position
    end: Position
    text: str


def replacing(node: Located, text: str) -> Edit:
    """Return the edit that puts `text` in a node's place."""
    return Edit((node.lineno, node.col_offset), end_of(node), text)


def end_of(node: Located) -> Position:
    """Return the position just after a node."""
    return node.end_lineno or 0, node.end_col_offset or 0


def edited(source: str, edits: Iterable[Edit]) -> str:
    """Make the edits. One that lies inside another is needless, and is skipped."""
    lines = source.encode().splitlines(keepends=True)
    data, pieces, done = b"".join(lines), list[bytes](), 0
    for edit in sorted(edits, key=lambda edit: (edit.start, -edit.end[0], -edit.end[1])):
        start, end = (sum(map(len, lines[: line - 1])) + column for line, column in edit[:2])
        if start >= done:
            pieces += data[done:start], edit.text.encode()
            done = end
    return b"".join([*pieces, data[done:]]).decode()


def replacing_block(source: str, block: list[ast.stmt], text: str, first: int = 0) -> Edit:
    """Put one statement in place of a block's from the `first` on, with the comments among them."""
    lines = source.encode().splitlines()
    head, (last, _) = block[first], end_of(block[-1])
    top = first_line(head)
    before = lines[top - 1][: head.col_offset]
    if before.strip():  # it is on the line of its `if` or `def`
        return Edit((top, head.col_offset), (last, len(lines[last - 1])), text)
    while _is_comment_or_blank(lines[top - 2]):
        top -= 1
    for number, line in enumerate(lines[last:], last + 1):
        if not _is_comment_or_blank(line) or (line.strip() and not line.startswith(before)):
            break
        last = number if line.strip() else last
    return Edit((top, 0), (last, len(lines[last - 1])), before.decode() + text)


def paragraphs(source: str, body: list[ast.stmt]) -> Iterator[str]:
    """Cut a text after each top-level statement. A comment goes with the statement below it."""
    lines, done = source.encode().splitlines(keepends=True), 0
    for node, following in zip(body, [*body[1:], None], strict=False):
        last = end_of(node)[0]
        if following is None or first_line(following) > last:
            while lines[last:] and lines[last][:1].isspace() and lines[last].strip()[:1] == b"#":
                last += 1  # an indented comment ends a block
            yield b"".join(lines[done:last]).decode()
            done = last
    if rest := lines[done:]:
        yield b"".join(rest).decode()


def first_line(node: ast.stmt) -> int:
    """Return the line on which a statement begins, which may be that of a decorator."""
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def _is_comment_or_blank(line: bytes) -> bool:
    return line.strip()[:1] in (b"", b"#")
