"""Where in a hand-in the answer to an exercise may be."""

import ast
import re
from collections.abc import Iterator

from lab.classroom.code.statements import CHECK_IN_TEXT, BrokenCell, Check, ParsedCode, names_in
from lab.classroom.lesson import checks_of

DEFINED_IN_TEXT = re.compile(r"(?m)^(?:def|class)\s+(\w+)|^(\w+)\s*=")

Candidate = Check | BrokenCell


class Candidates:
    """The places to look for one exercise's answer.

    An answer that the student has not checked is given as a check after her last statement.
    """

    def __init__(self, name: str, lesson: ParsedCode, hand_in: ParsedCode) -> None:
        self._name, self._hand_in = name, hand_in
        self._lessons = [check for check in checks_of(lesson) if check.name == name]
        # In `def test(f): exercise.check(f)`, the check does not tell what the answer is.
        self._own = [
            check
            for check in hand_in.checks
            if check.name == name and names_in(check.answer) <= hand_in.statements[check.at].reads
        ]

    def latest_first(self) -> Iterator[Candidate]:
        """Yield the student's checks from last to first, and then what she has left unchecked."""
        broken = [x for x in self._hand_in.broken if self._name in CHECK_IN_TEXT.findall(x.source)]
        checks: list[Candidate] = [*reversed(self._own), *reversed(broken)]
        yield from sorted(checks, key=lambda each: -each.at)
        for check in self._own:
            yield from self._unchecked(check, since=check.at)
        for check in self._lessons:
            yield from self._unchecked(check, since=0)

    def as_in_the_lesson(self) -> Iterator[Check]:
        """Yield the answers that have a name which the lesson uses."""
        for usual in filter(_has_named_answer, self._lessons):
            name = ast.unparse(usual.answer)
            checked = [check for check in self._own if ast.unparse(check.answer) == name]
            found = checked[-1:] or self._unchecked(usual, since=0)
            yield from (each for each in found if isinstance(each, Check))

    def why_there_is_none(self) -> str:
        """Say what was looked for."""
        reason = f"there is no call of {self._name}.check"
        if any(check.name == self._name for check in self._hand_in.checks):
            reason = f"{self._name}.check gets only a function's local variable"
        if isinstance(usual := self._lessons[0].answer, ast.Name):
            reason += f", and nothing is named {usual.id}"
        return f"The answer is missing: {reason}."

    def _unchecked(self, check: Check, since: int) -> Iterator[Candidate]:
        """Yield what the name of a check's answer means at the end, if it is set after `since`."""
        hand_in, names = self._hand_in, names_in(check.answer)
        others = (each for each in hand_in.checks if each.name != self._name)
        is_anothers = any(names & names_in(each.answer) for each in others)
        if _has_named_answer(check) and not is_anothers:
            if any(names & statement.binds for statement in hand_in.statements[since:]):
                yield check._replace(at=len(hand_in.statements))
            yield from broken_definitions(hand_in, names)


def broken_definitions(hand_in: ParsedCode, names: set[str]) -> Iterator[BrokenCell]:
    """Yield the cells with a syntax error that seem to define one of these names."""
    for cell in hand_in.broken:
        if not names.isdisjoint(map("".join, DEFINED_IN_TEXT.findall(cell.source))):
            yield cell


def _has_named_answer(check: Check) -> bool:
    return all(part.isidentifier() for part in ast.unparse(check.answer).split("."))
