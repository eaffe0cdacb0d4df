"""Finding a lesson's secrets: its solutions, its hidden checks, and the answers that pass."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lab.classroom.assigning import redaction
from lab.classroom.assigning.editing import Edit, replacing
from lab.classroom.assigning.sources import NOTEBOOK, Paragraph, Sources
from lab.classroom.code.statements import FUNCTIONS, Check, checks_in, is_main_guard
from simulators.errors import InvalidFormat

IS_A_STUB = re.compile(r"(raise NotImplementedError(\(.*\))?|\.\.\.|pass|= None)\Z")

Place = tuple[str, int, int]  # the cell, line and column of a check's answer


@dataclass
class Secrets:
    """What must not be in the students' copy. Nothing has been taken out yet.

    Attributes:
        exercises: The paragraphs that make an exercise. They stay.
        edits: The changes that take the secrets out of paragraphs that stay.
        stubbed: The paragraphs with an answer, of which the student is left a stub.
        doomed: Those that go, whatever uses them.
        solutions: Those that define a solution, or a function that it is made from.
        for_answers: All that the solutions and the answers use.
        for_hidden: All that the checkers with hidden checks use, and the teacher's own tests.
        solution_syntax: The code of the solutions, whose like should be nowhere in the copy.
        descriptions: A line on each secret, for the teacher to read.
    """

    exercises: set[Paragraph]
    edits: dict[Paragraph, list[Edit]] = field(default_factory=lambda: defaultdict(list))
    stubbed: set[Paragraph] = field(default_factory=set)
    doomed: set[Paragraph] = field(default_factory=set)
    solutions: set[Paragraph] = field(default_factory=set)
    for_answers: set[Paragraph] = field(default_factory=set)
    for_hidden: set[Paragraph] = field(default_factory=set)
    solution_syntax: list[ast.AST] = field(default_factory=list)
    descriptions: list[str] = field(default_factory=list)


class CheckedAnswer(NamedTuple):
    """A check in the teacher's notebook, with the status of its verdict."""

    paragraph: Paragraph
    check: Check
    status: str


def find_secrets(
    sources: Sources, statuses: Mapping[Place, str], tagged: Collection[str], hidden_words: set[str]
) -> Secrets:
    """Return a lesson's secrets, or raise `InvalidFormat` if one cannot be told from the rest.

    Args:
        statuses: The status of the verdict on each answer that the notebook has in it.
        tagged: The cells that the teacher has tagged as secret.
        hidden_words: The words of the hidden tests that have been taken out already.
    """
    finder = _Finder(sources)
    for paragraph in sources:
        try:
            finder.find_solutions(paragraph)
            finder.find_hidden_checks(paragraph)
        except InvalidFormat as error:
            raise InvalidFormat(f"{paragraph.place}: {error}") from None
    for answers in _answers_by_exercise(sources, statuses):
        finder.empty_the_answers(answers)
    finder.find_teachers_own_code(tagged, hidden_words)
    return finder.secrets


class _Finder:
    """Fills in `secrets`, one kind at a time."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self.secrets = Secrets({each for each in sources if any(redaction.exercises_in(each.tree))})
        self._functions: set[Paragraph] = set()  # the solutions that are functions or classes
        self._students_checks: set[Paragraph] = set()

    def find_solutions(self, paragraph: Paragraph) -> None:
        """Note each `solution=` in a paragraph, and what it is made from."""
        secrets = self.secrets
        for solution, edit in redaction.solutions_in(paragraph.tree):
            used = self._sources.used_by(paragraph, solution)
            if _is_a_name(solution):
                self._functions |= {each for each in used if each.is_definition}
                secrets.solutions |= used
                secrets.solution_syntax += [each.tree.body[-1] for each in used]
            else:  # `partial(ring, chunks=4)` makes `ring` a secret, but `Plan(3)` is only a value
                secrets.solutions |= {x for x in used if isinstance(x.tree.body[-1], FUNCTIONS)}
                secrets.solution_syntax.append(solution)
            secrets.for_answers |= self._sources.closure(used)
            secrets.edits[paragraph].append(edit)
            secrets.descriptions.append(f"the solution at {paragraph.place}")

    def find_hidden_checks(self, paragraph: Paragraph) -> None:
        """Note what a paragraph does only if `attempt.hidden` is true."""
        if edits := [*redaction.hidden_checks_in(paragraph.tree, paragraph.text)]:
            self.secrets.for_hidden |= self._needs_of(paragraph)
            self.secrets.edits[paragraph] += edits
            self.secrets.descriptions.append(f"the hidden checks at {paragraph.place}")

    def empty_the_answers(self, answers: list[CheckedAnswer]) -> None:
        """Leave one exercise a check for the student, with no right answer in it."""
        plain = [x for x in answers if not redaction.is_teachers_own_test(x.paragraph.tree)]
        has_blank = any(answer.status == "unanswered" for answer in plain)
        for paragraph, check, status in plain or answers[:1]:
            if status == "passed" and has_blank:  # it is the teacher's own try
                self._doom(paragraph)
                own = self._definitions_of(paragraph, check)
                self._functions |= {each for each in own if each.is_definition}
            else:
                self._students_checks.add(paragraph)
                self.secrets.edits[paragraph] += redaction.without_hidden_true(paragraph.tree)
                if status == "passed":
                    self._stub(paragraph, check)

    def find_teachers_own_code(self, tagged: Collection[str], hidden_words: set[str]) -> None:
        """Doom the tagged cells, the teacher's tests, and the solutions that leave no stub."""
        secrets = self.secrets
        for paragraph in self._sources:
            is_tagged = paragraph.cell in tagged and paragraph not in secrets.stubbed
            if is_tagged or self._is_a_test(paragraph):
                self._doom(paragraph)
            elif paragraph.binds & hidden_words and not paragraph.is_import:
                secrets.for_hidden |= self._sources.closure([paragraph])
        secrets.doomed |= self._functions - secrets.stubbed

    def _is_a_test(self, paragraph: Paragraph) -> bool:
        if paragraph in self._students_checks | self.secrets.exercises | self.secrets.stubbed:
            return False
        if any(map(is_main_guard, paragraph.tree.body)) and paragraph.file != NOTEBOOK:
            return True
        return redaction.is_teachers_own_test(paragraph.tree) and not paragraph.is_definition

    def _stub(self, paragraph: Paragraph, check: Check) -> None:
        """Put a stub where an answer is first defined, or else `...` into its check."""
        secrets = self.secrets
        secrets.for_answers |= self._needs_of(paragraph, check.answer)
        secrets.descriptions.append(f"the answer to {check.name}")
        # A solution in a module goes altogether, since the student does not write there.
        own = [
            each
            for each in self._definitions_of(paragraph, check)
            if each.file == NOTEBOOK or each not in self._functions
        ]
        secrets.solution_syntax += [each.tree.body[-1] for each in own if each.is_definition]
        stub = [*redaction.stubbing(own[0].tree.body[-1], own[0].text)] if own else []
        if not stub:
            secrets.edits[paragraph].append(replacing(check.answer, "..."))
            return
        secrets.stubbed |= set(own)
        if self._has_stub_before(own[0], ast.unparse(check.answer)):
            secrets.doomed |= set(own)  # a second stub would undo what is written into the first
        else:
            secrets.edits[own[0]] += stub
            secrets.doomed |= set(own[1:])

    def _definitions_of(self, paragraph: Paragraph, check: Check) -> list[Paragraph]:
        """Return the paragraphs that define a check's answer, in order, if that is a name."""
        if not _is_a_name(check.answer):
            return []
        used = self._sources.used_by(paragraph, check.answer) - self.secrets.exercises
        return [each for each in self._sources if each in used]

    def _has_stub_before(self, paragraph: Paragraph, name: str) -> bool:
        own = self._sources.by_file[paragraph.file]
        earlier = (each for each in own[: own.index(paragraph)] if name in each.binds)
        return any(IS_A_STUB.search(ast.unparse(each.tree)) for each in earlier)

    def _doom(self, paragraph: Paragraph) -> None:
        self.secrets.for_hidden |= self._needs_of(paragraph)
        self.secrets.doomed.add(paragraph)

    def _needs_of(self, paragraph: Paragraph, part: ast.AST | None = None) -> set[Paragraph]:
        return self._sources.closure(self._sources.used_by(paragraph, part))


def _answers_by_exercise(
    sources: Sources, statuses: Mapping[Place, str]
) -> Iterator[list[CheckedAnswer]]:
    found = defaultdict(list)
    for paragraph in sources.by_file[NOTEBOOK]:
        for check in checks_in(paragraph.tree, 0):
            line = paragraph.lines_above + check.answer.lineno
            if status := statuses.get((paragraph.cell, line, check.answer.col_offset)):
                found[check.name].append(CheckedAnswer(paragraph, check, status))
    yield from found.values()


def _is_a_name(expression: ast.expr) -> bool:
    return isinstance(expression, ast.Name | ast.Attribute)
