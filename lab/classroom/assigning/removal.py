"""Taking a lesson's secrets out, and then all that only they have used.

The second step works as a garbage collector does. It marks what the students' part of the lesson
can still reach, and sweeps away the rest.
"""

import ast
import re
from collections.abc import Iterator

from lab.classroom.assigning.editing import replacing
from lab.classroom.assigning.secrets import Secrets
from lab.classroom.assigning.sources import NOTEBOOK, Paragraph, Sources, imports_in, strings_in
from lab.classroom.code.local_files import files_of_module
from lab.classroom.code.statements import IMPORTS
from simulators.errors import InvalidFormat

CODE_IN_PROSE = re.compile(r"`[^`]+`|\w+_\w+|\w+\(")


def remove_secrets(sources: Sources, secrets: Secrets, prose: str) -> list[str]:
    """Edit the sources in place, and return a line on each paragraph that is gone.

    Raises:
        InvalidFormat: If a visible check cannot do without a secret.
    """
    local_imports = {
        (paragraph.file, owner, alias.name)
        for paragraph in sources
        for owner, alias in imports_in(paragraph.tree, paragraph.file)
        if sources.in_module(owner or "", alias.name)
    }
    for paragraph, edits in secrets.edits.items():
        paragraph.edit(edits)
    _refuse_if_a_checker_needs_a_secret(sources, secrets)
    gone = _remove(sources, secrets.doomed | _dependents(sources, secrets.doomed - secrets.stubbed))

    told = {*_told_of(sources, secrets, prose)} - (secrets.for_hidden - secrets.for_answers)
    helpers = (secrets.for_answers | secrets.for_hidden) - secrets.exercises - secrets.stubbed
    # Whatever else is in a module with secrets may be a second solution, or a test of one.
    roots = {*sources} - helpers - _beside_secrets(sources, secrets)
    gone += _remove(sources, helpers - sources.closure(roots | told))
    others = _beside_secrets(sources, secrets)  # the sweep may have reached more modules
    gone += _remove(sources, others - sources.closure({*sources} - others | told))

    for paragraph in [each for each in sources if each.is_import]:
        _drop_dead_imports(sources, paragraph, local_imports)
    return gone


def _refuse_if_a_checker_needs_a_secret(sources: Sources, secrets: Secrets) -> None:
    secret_names = {each for each in secrets.doomed | secrets.stubbed if each.binds}
    for user in sorted(sources.closure(secrets.exercises), key=lambda each: each.place):
        for secret in sources.used_by(user) & secret_names:
            raise InvalidFormat(
                f"A visible check uses {' and '.join(sorted(secret.binds))} of {secret.place}, at "
                f"{user.place}, so the copy would give that away. Compare with results that are "
                "worked out in another way, or move the comparison under `if attempt.hidden:`."
            )


def _dependents(sources: Sources, gone: set[Paragraph]) -> set[Paragraph]:
    """Return what cannot run without the names that these paragraphs bind."""
    found: set[Paragraph] = set()
    while True:
        missing = {each for each in gone | found if each.binds}
        users = {each for each in sources if sources.used_by(each) & missing}
        if users <= found:
            return found
        found |= users


def _beside_secrets(sources: Sources, secrets: Secrets) -> set[Paragraph]:
    """Return the definitions of the modules that have lost something, but not the exercises."""
    changed = {file for file, own in sources.by_file.items() if not all(x.text for x in own)}
    changed |= {paragraph.file for paragraph in secrets.edits}
    found = {
        each
        for each in sources
        if each.file in changed - {NOTEBOOK} and not each.is_import
        if each.binds or each.writes_into
    }
    return found - secrets.exercises - secrets.stubbed


def _told_of(sources: Sources, secrets: Secrets, prose: str) -> Iterator[Paragraph]:
    """Yield the helpers that the students are told of: in the text, in a hint, or by an import."""
    hints = [text for each in secrets.exercises | secrets.stubbed for text in strings_in(each.tree)]
    code = CODE_IN_PROSE.findall(" ".join([prose, *hints]))
    words = set(re.findall(r"\w+", " ".join(code)))
    for paragraph in sources:
        if paragraph.is_import and paragraph.file == NOTEBOOK:
            for owner, alias in imports_in(paragraph.tree, NOTEBOOK):
                yield from sources.in_module(owner or "", alias.name) - secrets.solutions
        elif paragraph.binds & words and paragraph not in secrets.solutions:
            yield paragraph  # a solution often has the name that the text asks students to use


def _remove(sources: Sources, paragraphs: set[Paragraph]) -> list[str]:
    descriptions = []
    for paragraph in [each for each in sources if each in paragraphs]:
        if paragraph.tree.body:  # it is more than a comment
            names = "" if paragraph.is_import else ", ".join(sorted(paragraph.binds))
            descriptions.append(f"{names or 'the code'} at {paragraph.place}")
        paragraph.remove()
    return descriptions


def _drop_dead_imports(
    sources: Sources, paragraph: Paragraph, local_imports: set[tuple[str, str | None, str]]
) -> None:
    """Stop importing names that are gone, and modules that have nothing left."""

    def is_gone(owner: str | None, name: str) -> bool:
        if (paragraph.file, owner, name) in local_imports:
            return not sources.in_module(owner or "", name)
        module = ".".join(filter(None, [owner, name.strip("*")]))
        own = [each for file in files_of_module(module) for each in sources.by_file.get(file, [])]
        has_lost_some = not all(each.text for each in own)
        return has_lost_some and not any(each.binds and not each.is_import for each in own)

    edits = []
    for node in (node for node in paragraph.tree.body if isinstance(node, IMPORTS)):
        imported = imports_in(node, paragraph.file)
        left = [alias for owner, alias in imported if not is_gone(owner, alias.name)]
        if left != node.names:
            node.names = left
            edits.append(replacing(node, ast.unparse(node) if left else "pass"))
    paragraph.edit(edits)
    if all(isinstance(node, ast.Pass) for node in paragraph.tree.body):
        paragraph.remove()
