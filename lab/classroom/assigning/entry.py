"""`assign`: making the students' copy, trying it in a kernel, and writing it."""

import copy
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import DeadKernelError

from lab.classroom.assigning.copying import students_copy, without_markers
from lab.classroom.assigning.secrets import Place
from lab.classroom.code.cells import read_notebook
from lab.classroom.code.local_files import files_of_module
from lab.classroom.grading import pool
from lab.classroom.grading.marks import GradedExercise
from lab.classroom.grading.questions import TEACHERS_LIMITS, checks_passed_over, survey
from lab.classroom.grading.surveying import Rehearsal
from lab.classroom.lesson import (
    COPY_MARK,
    Lesson,
    checks_of,
    locate_lesson,
    read_whole,
    write_files,
)
from lab.exercises.checking import HEADINGS
from simulators import fileio, phrases
from simulators.errors import FileError, InvalidFormat

CELL_TIMEOUT = 300  # real seconds
UNTIL_ANSWERED = "NotImplementedError", "AssertionError"  # with which a cell may rightly fail
PARTIAL_CREDIT = re.compile(r" points, for ")  # in the first line of a verdict


@dataclass(frozen=True, repr=False)
class Assignment:
    """What `assign` returns. It prints as an account of the copy."""

    folder: Path
    files: list[str]
    questions: list[GradedExercise]
    taken_out: list[str]
    warnings: list[str]

    def __repr__(self) -> str:
        points = sum(question.points for question in self.questions)
        lines = [
            f"Wrote {', '.join(self.files)} to {self.folder}, with "
            f"{phrases.counted(len(self.questions), 'exercise')} for {points:g} points."
        ]
        if self.taken_out:
            lines.append(f"Taken out:{phrases.bullets(self.taken_out, len(self.taken_out))}")
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def assign(lesson: fileio.PathLike, output: fileio.PathLike) -> Assignment:
    """Write the students' copy of a lesson into the folder `output`, with the files that it needs.

    The copy has no solutions, hidden checks or outputs, and nothing that only those have used. An
    answer that already passes becomes a stub. The copy is run once before it is written. The result
    prints as a list of what was taken out, with any warnings.

    The solutions of the lab's own lessons are public. Their copy only stops `show_solution`.

    Raises:
        InvalidFormat: If the lesson sets no exercise, a solution does not pass, or a visible check
            needs a secret.
        FileError: If it would replace a file that is not part of an unused copy from before.
    """
    path, folder = locate_lesson(lesson), fileio.locate(output)
    master = Lesson.read(path)
    if folder.resolve() == path.parent.resolve():
        raise FileError(f"The copy needs a folder of its own, or it would replace {path}.")
    cleared, hidden_words = without_markers(master)
    with pool.new_batch() as batch:
        questions = survey(master, batch)
        statuses = _statuses_of_answers(cleared, questions, batch)
    installed = _installed_modules(master, questions)
    result, taken_out, warnings = students_copy(cleared, statuses, hidden_words, bool(installed))
    writer: Any = nbformat
    files = {result.name: writer.writes(result.notebook).encode() + b"\n", **result.files}
    _check_nothing_is_lost(folder, files, result.name)
    warnings += [*checks_passed_over(master), *_trial(result), *map(_on_being_public, installed)]
    for name, data in files.items():
        fileio.make_folder((folder / name).parent)
        fileio.write(folder / name, data)
    marked = ["the regions between BEGIN and END"] * (cleared != master)
    return Assignment(folder, [*files], questions, marked + taken_out, warnings)


def _statuses_of_answers(
    lesson: Lesson, questions: list[GradedExercise], batch: str
) -> dict[Place, str]:
    """Check the answers that the notebook has in it, since those that pass are solutions too."""
    program, names = lesson.program, {question.name for question in questions}
    checks = {str(at): check for at, check in enumerate(checks_of(program)) if check.name in names}
    job = Rehearsal([*program.cells], lesson.files, dict.fromkeys(checks, 0.0))
    marks = pool.run(batch, job, TEACHERS_LIMITS)
    return {
        (program.statements[at].cell, answer.lineno, answer.col_offset): marks[task].status
        for task, (_, answer, at) in checks.items()
    }


def _installed_modules(lesson: Lesson, questions: list[GradedExercise]) -> list[str]:
    """Name the modules with exercises that are not the lesson's own, and so are not copied."""
    modules = {question.module for question in questions} - {"__main__"}
    return sorted(each for each in modules if lesson.files.keys().isdisjoint(files_of_module(each)))


def _on_being_public(module: str) -> str:
    if module.startswith("lab."):
        return (
            "The solutions of the lab's own lessons are public. The copy does not show them, but "
            f"anyone can read them in {module}. For marks that count, set exercises of your own."
        )
    return (
        f"{module} is installed, so its solutions and hidden checks cannot be taken out, and "
        "whoever has it can read them. Put it beside the notebook instead."
    )


def _trial(lesson: Lesson) -> Iterator[str]:
    """Run the copy as a student would, and yield a warning for each cell that does not work."""
    notebook = copy.deepcopy(lesson.notebook)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_files(Path(folder), lesson.files)
        try:
            NotebookClient(
                notebook, kernel_name="python3", timeout=CELL_TIMEOUT, interrupt_on_timeout=True,
                allow_errors=True, resources={"metadata": {"path": folder}},
                extra_arguments=["--Application.log_level=ERROR"],
            ).execute()  # fmt: skip
        except DeadKernelError:
            yield "The kernel died as it ran the copy."
    for number, cell in enumerate(notebook.cells, 1):
        for output in cell.get("outputs", []):
            text = output.get("text") or output.get("data", {}).get("text/plain", "")
            if output.output_type == "error" and output.ename not in UNTIL_ANSWERED:
                yield f"Cell {number} of the copy raises {output.ename}: {output.evalue}"
            elif HEADINGS["passed"] in text:
                yield f"Cell {number} of the copy passes a check, with no answer written."
            elif PARTIAL_CREDIT.search(text):
                yield f"Cell {number} of the copy earns points, with no answer written."


def _check_nothing_is_lost(folder: Path, files: dict[str, bytes], notebook: str) -> None:
    """Only a copy from before may be replaced, and only if nobody has run it."""
    with suppress(FileError, InvalidFormat):
        before = read_notebook(notebook, read_whole(folder / notebook))
        was_run = any(cell.get("execution_count") for cell in before.cells)
        if before.metadata.get(COPY_MARK) and not was_run:
            return
    for name, data in files.items():
        if (folder / name).exists() and fileio.read(folder / name, len(data) + 1) != data:
            raise FileError(
                f"{folder / name} is already there, and may be somebody's work. Remove it, or "
                "choose another folder."
            )
