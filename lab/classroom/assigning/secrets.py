"""Deciding which paragraphs of a lesson are secret, and taking them out.

First the secrets themselves go: solutions, hidden checks, and answers that already pass. Then goes
all that only those have used, much as a garbage collector marks and sweeps.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from lab.classroom.assigning import redaction
from lab.classroom.assigning.editing import Edit, replacing
from lab.classroom.assigning.sources import NOTEBOOK, Paragraph, Sources, imports_in
from lab.classroom.code.local_files import files_of_module
from lab.classroom.code.statements import IMPORTS, Check, checks_in, is_main_guard
from simulators.errors import InvalidFormat

CODE_IN_PROSE = re.compile(r"`[^`]+`|\w+_\w+|\w+\(")
IS_A_STUB = re.compile(r"(raise NotImplementedError(\(.*\))?|\.\.\.|pass|= None)\Z")

Place = tuple[str, int, int]  # the cell, line and column of a check's answer


class Censor:
    """Edits a lesson's sources in place.

    Attributes:
        taken_out: What it has done, for the teacher to read.
        solutions: The syntax of the solutions, whose like should be nowhere in the copy.
    """

    def __init__(self, sources: Sources, prose: str) -> None:
        self._sources, self._prose = sources, prose
        self.taken_out: list[str] = []
        self.solutions: list[ast.AST] = []
        self._edits: dict[Paragraph, list[Edit]] = defaultdict(list)
        self._exercises = {x for x in sources if any(redaction.exercises_in(x.tree))}
        self._doomed: set[Paragraph] = set()  # these go whatever uses them
        self._stubbed: set[Paragraph] = set()
        self._functions: set[Paragraph] = set()  # the solutions that are functions or classes
        self._for_answers: set[Paragraph] = set()  # what solutions and answers use
        self._for_hidden: set[Paragraph] = set()  # what the checkers with hidden checks use
        self._imported = {
            (x, alias)
            for x in sources
            if x.is_import
            for owner, alias in imports_in(x.tree, x.file)
            if sources.in_module(owner or "", alias.name)
        }

    def censor(
        self, statuses: Mapping[Place, str], secret_cells: Collection[str], hidden_words: set[str]
    ) -> None:
        """Take out all secrets, or raise `InvalidFormat` if a visible check cannot do without one.

        Args:
            statuses: The status of the verdict on each answer that the notebook has in it.
            secret_cells: Those that the teacher has tagged.
            hidden_words: The words of the hidden tests that have been taken out already.
        """
        for paragraph in self._sources:
            try:
                self._find_secrets_in(paragraph)
            except InvalidFormat as error:
                raise InvalidFormat(f"{paragraph.place}: {error}") from None
        slots = self._empty_the_answers(statuses)
        for paragraph in self._sources:
            is_own = paragraph.file == NOTEBOOK and redaction.is_teachers_own_test(paragraph.tree)
            is_own &= (
                paragraph not in slots | self._exercises | self._stubbed
                and not paragraph.is_definition
            )
            is_own |= paragraph.file != NOTEBOOK and any(map(is_main_guard, paragraph.tree.body))
            if is_own or (paragraph.cell in secret_cells and paragraph not in self._stubbed):
                self._doom(paragraph)
            elif paragraph.binds & hidden_words and not paragraph.is_import:
                self._for_hidden |= self._sources.closure([paragraph])
        self._doomed |= self._functions - self._stubbed
        for paragraph, edits in self._edits.items():
            paragraph.edit(edits)
        self._remove_the_doomed()
        self._sweep()
        self._mend_imports()

    # Finding the secrets.

    def _find_secrets_in(self, paragraph: Paragraph) -> None:
        for solution, edit in redaction.solutions_in(paragraph.tree):
            used = self._sources.used_by(paragraph, solution)
            is_named = isinstance(solution, ast.Name | ast.Attribute)
            self._functions |= {each for each in used if is_named and each.is_definition}
            self._for_answers |= self._sources.closure(used)
            self.solutions += [each.tree.body[-1] for each in used] if is_named else [solution]
            self._edits[paragraph].append(edit)
            self.taken_out.append(f"the solution at {paragraph.place}")
        if edits := [*redaction.hidden_checks_in(paragraph.tree, paragraph.text)]:
            self._for_hidden |= self._sources.closure(self._sources.used_by(paragraph))
            self._edits[paragraph] += edits
            self.taken_out.append(f"the hidden checks at {paragraph.place}")

    def _empty_the_answers(self, statuses: Mapping[Place, str]) -> set[Paragraph]:
        """Leave each exercise a check with no right answer in it, and return those paragraphs."""
        by_exercise = defaultdict(list)
        for paragraph in self._sources.by_file[NOTEBOOK]:
            for check in (x for node in paragraph.tree.body for x in checks_in(node, 0)):
                line = paragraph.lines_above + check.answer.lineno
                if status := statuses.get((paragraph.cell, line, check.answer.col_offset)):
                    by_exercise[check.name].append((paragraph, check, status))
        slots = set()
        for checks in by_exercise.values():
            plain = [x for x in checks if not redaction.is_teachers_own_test(x[0].tree)]
            has_slot = any(status == "unanswered" for _, _, status in plain)
            for paragraph, check, status in plain or checks[:1]:
                if status == "passed" and has_slot:
                    self._doom(paragraph)
                    self._functions |= self._definitions_of(paragraph, check, as_functions=True)
                    continue
                slots.add(paragraph)
                self._edits[paragraph] += _making_no_hidden_checks(paragraph.tree)
                if status == "passed":
                    self._stub(paragraph, check)
        return slots

    def _definitions_of(
        self, paragraph: Paragraph, check: Check, as_functions: bool = False
    ) -> set[Paragraph]:
        is_named = isinstance(check.answer, ast.Name | ast.Attribute)
        used = self._sources.used_by(paragraph, check.answer) - self._exercises
        return {x for x in used if is_named and (x.is_definition or not as_functions)}

    def _stub(self, paragraph: Paragraph, check: Check) -> None:
        self._for_answers |= self._sources.closure(self._sources.used_by(paragraph, check.answer))
        self.taken_out.append(f"the answer to {check.name}")
        definitions, name = self._definitions_of(paragraph, check), ast.unparse(check.answer)
        own = [
            x
            for x in self._sources
            if x in definitions and (x.file == NOTEBOOK or x not in self._functions)
        ]
        stubs = [*redaction.stubbing(own[0].tree.body[-1], own[0].text)] if own else []
        self.solutions += [each.tree.body[-1] for each in own if each.is_definition]
        if not stubs:
            self._edits[paragraph].append(replacing(check.answer, "..."))
        elif any(
            name in x.binds and IS_A_STUB.search(ast.unparse(x.tree)) for x in self._before(own[0])
        ):
            self._doomed |= set(own)  # a second stub would undo what is written into the first
            self._stubbed |= set(own)
        else:
            self._edits[own[0]] += stubs
            self._stubbed |= set(own)
            self._doomed |= set(own[1:])

    def _before(self, paragraph: Paragraph) -> list[Paragraph]:
        own = self._sources.by_file[paragraph.file]
        return own[: own.index(paragraph)]

    def _doom(self, paragraph: Paragraph) -> None:
        self._for_hidden |= self._sources.closure(self._sources.used_by(paragraph))
        self._doomed.add(paragraph)

    # Taking them out.

    def _remove_the_doomed(self) -> None:
        """What cannot run without a doomed paragraph goes too, unless an exercise needs it."""
        for user in sorted(self._sources.closure(self._exercises), key=lambda x: x.place):
            for secret in self._sources.used_by(user) & _binding(self._doomed | self._stubbed):
                raise InvalidFormat(
                    f"A visible check uses {' and '.join(sorted(secret.binds))} of "
                    f"{secret.place}, at {user.place}, so the copy would give that away. Compare "
                    "with results that are worked out in another way, or move the comparison "
                    "under `if attempt.hidden:`."
                )
        gone = self._doomed - self._stubbed
        while users := {
            x for x in self._sources if x not in gone and self._sources.used_by(x) & _binding(gone)
        }:
            gone |= users
        self._remove(gone | self._doomed)

    def _sweep(self) -> None:
        suspects = (self._for_answers | self._for_hidden) - self._exercises - self._stubbed
        given = {*self._given()} - (self._for_hidden - self._for_answers)
        self._remove(
            suspects - self._sources.closure({*self._sources} - suspects - self._spare() | given)
        )
        # Whatever else is in a module with secrets may be a second solution, or a test of one.
        self._remove(
            self._spare() - self._sources.closure({*self._sources} - self._spare() | given)
        )

    def _spare(self) -> set[Paragraph]:
        """Return the definitions of the modules that have lost something, but not the exercises."""
        changed = {x.file for own in self._sources.by_file.values() for x in own if not x.text}
        changed |= {paragraph.file for paragraph in self._edits}
        found = {x for x in self._sources if x.file in changed - {NOTEBOOK} and not x.is_import}
        return {x for x in found if x.binds or x.writes_into} - self._exercises - self._stubbed

    def _given(self) -> Iterator[Paragraph]:
        """Yield what the students are told of: in the text, in a hint, or by an import."""
        constants = (x for each in self._exercises | self._stubbed for x in ast.walk(each.tree))
        told = " ".join(
            [
                self._prose,
                *(
                    x.value
                    for x in constants
                    if isinstance(x, ast.Constant) and isinstance(x.value, str)
                ),
            ]
        )
        words = set(re.findall(r"\w+", " ".join(CODE_IN_PROSE.findall(told))))
        for paragraph in self._sources:
            if paragraph.is_import and paragraph.file == NOTEBOOK:
                for owner, alias in imports_in(paragraph.tree, NOTEBOOK):
                    yield from self._sources.in_module(owner or "", alias.name)
            elif paragraph.binds & words:
                yield paragraph

    def _remove(self, paragraphs: set[Paragraph]) -> None:
        for paragraph in [each for each in self._sources if each in paragraphs]:
            names = "" if paragraph.is_import else ", ".join(sorted(paragraph.binds))
            self.taken_out += [f"{names or 'the code'} at {paragraph.place}"] * bool(
                paragraph.tree.body
            )
            paragraph.remove()

    def _mend_imports(self) -> None:
        """Stop importing names that are gone, and modules that have nothing left."""
        for paragraph in (each for each in self._sources if each.is_import):
            edits = []
            for node in (node for node in paragraph.tree.body if isinstance(node, IMPORTS)):
                found = imports_in(node, paragraph.file)
                left = [x for owner, x in found if not self._is_gone(paragraph, owner, x)]
                if left != node.names:
                    node.names = left
                    edits.append(replacing(node, ast.unparse(node) if left else "pass"))
            paragraph.edit(edits)
            if all(isinstance(node, ast.Pass) for node in paragraph.tree.body):
                paragraph.remove()

    def _is_gone(self, paragraph: Paragraph, owner: str | None, alias: ast.alias) -> bool:
        if (paragraph, alias) in self._imported:
            return not self._sources.in_module(owner or "", alias.name)
        module = ".".join(filter(None, [owner, alias.name.strip("*")]))
        own = [x for file in files_of_module(module) for x in self._sources.by_file.get(file, [])]
        return not all(x.text for x in own) and not any(x.binds and not x.is_import for x in own)


def _binding(paragraphs: set[Paragraph]) -> set[Paragraph]:
    """Others can do without a paragraph that only changes an object, but not without its names."""
    return {paragraph for paragraph in paragraphs if paragraph.binds}


def _making_no_hidden_checks(tree: ast.AST) -> Iterator[Edit]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and any(checks_in(ast.Expr(node), 0)):
            yield from (replacing(x.value, "False") for x in node.keywords if x.arg == "hidden")
