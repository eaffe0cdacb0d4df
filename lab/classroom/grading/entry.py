"""`grade`: marking all hand-ins, several at a time, and keeping each result as it comes."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from lab.classroom.grading import pool, reports
from lab.classroom.grading.gradebook import Gradebook
from lab.classroom.grading.hand_ins import HandIn, collect
from lab.classroom.grading.jobs import GradingJob
from lab.classroom.grading.marks import AnswerMark, GradedExercise, Sheet
from lab.classroom.grading.questions import MarkingScheme, checks_passed_over, survey
from lab.classroom.grading.store import MarkStore
from lab.classroom.grading.supervision import ProcessLimits
from lab.classroom.lesson import COPY_MARK, Lesson, locate_lesson
from lab.progress import progress_bar
from simulators import fileio, units
from simulators.errors import FileError

Submit = Callable[[GradingJob], Future[dict[str, AnswerMark]]]


def grade(
    lesson: fileio.PathLike,
    hand_ins: fileio.PathLike,
    output: fileio.PathLike,
    *,
    time_limit: units.Duration = "30 s",
    memory_limit: units.Quantity = "2 GB",
    one_student: bool = False,
    jobs: int | None = None,
    client: Any = None,
) -> Gradebook:
    """Grade hand-ins with a lesson's checkers, hidden ones included, and write the results.

    Each hand-in runs in a process of its own, and only as much of it as its answers need. That is
    no sandbox: it has your rights. The folder `output` gets `grades.csv`, `summary.html`, a page
    for each student and Gradescope's `results.json`. If it has marks from before, only hand-ins
    that are new or changed are graded. The result prints as a summary, and its `table` is
    `grades.csv` as a `pandas.DataFrame`.

    Args:
        lesson: The teacher's notebook, and not the students' copy.
        hand_ins: A folder or a zip, with a notebook, a .py file, a folder or a zip for each
            student. It can also be one notebook.
        time_limit: The real time for one statement of a hand-in. A check gets that, and five times
            as long as the solution's took.
        memory_limit: For all the processes of one hand-in.
        one_student: Take all of `hand_ins` to be one student's files.
        jobs: How many hand-ins to grade at a time. The default is one for each core.
        client: A `distributed.Client`, whose workers then grade one hand-in on each thread. They
            need the lab, but none of your files.

    Raises:
        InvalidFormat: If the lesson sets no exercise, or one of its own solutions does not pass.
        FileError: If there is no hand-in, or a file of the teacher's cannot be read or written.
    """
    path, source, folder = locate_lesson(lesson), fileio.locate(hand_ins), fileio.locate(output)
    limits = ProcessLimits(
        units.seconds(time_limit, "the time limit"), units.size(memory_limit, "the memory limit")
    )
    if not min(limits) > 0 or (jobs is not None and units.whole(jobs, "jobs") < 1):
        raise ValueError("The time limit, the memory limit and the number of jobs must be above 0.")
    master = Lesson.read(path)
    if not source.exists():
        raise FileError(f"There is no folder, zip or notebook {source}.")
    if folder.resolve() == source.resolve():
        raise FileError(f"The results need a folder of their own, and {folder} has the hand-ins.")
    with pool.new_batch() as batch:
        questions = survey(master, batch)
        scheme = MarkingScheme(master, questions)
        own = [folder, path, *(path.parent / name for name in master.files)]
        found, left_out = collect(source, scheme.answers, own, one_student, master.files)
        store = MarkStore(folder, limits)
        with _workers(batch, limits, jobs, client) as submit:
            marks, known = _marks_of(found, scheme, store, submit)
    sheets = [_sheet(each, marks.get(each.student), questions) for each in found]
    if one_student and len(sheets) > 1:  # she may have sent the blank lesson along
        best = max(sheets, key=lambda sheet: sheet.points)
        sheets = [replace(best, note=f"Of {len(sheets)} files, {best.student} did best.")]
    book = Gradebook(master.name, questions, sheets, folder, left_out, known)
    book.warnings += checks_passed_over(master)
    if master.notebook.metadata.get(COPY_MARK):
        book.warnings.append(f"{path.name} is a students' copy, so no hidden check has been made.")
    reports.write(book, store, has_hidden_checks=master.has_hidden_checks)
    return book


def _marks_of(
    hand_ins: list[HandIn], scheme: MarkingScheme, store: MarkStore, submit: Submit
) -> tuple[dict[str, dict[str, AnswerMark]], int]:
    """Return the marks by student, and how many of them were in the store."""
    jobs = {each.student: scheme.job(each) for each in hand_ins if not each.refusal}
    marks = {student: kept for student, job in jobs.items() if (kept := store.get(job))}
    known = len(marks)
    due = {submit(job): student for student, job in jobs.items() if student not in marks}
    bar = progress_bar(desc="Grading", unit=" hand-ins", total=len(jobs), initial=known)
    try:
        with closing(bar):
            for future in as_completed(due):
                student = due[future]
                store.put(jobs[student], result := future.result())
                marks[student] = result
                bar.update()
    except KeyboardInterrupt as stop:
        stop.add_note(
            f"{len(marks)} of {len(jobs)} are graded. The same command goes on from there."
        )
        raise
    finally:
        for future in due:
            future.cancel()
    return marks, known


@contextmanager
def _workers(batch: str, limits: ProcessLimits, jobs: int | None, client: Any) -> Iterator[Submit]:
    """Threads or a cluster's workers, each of which waits for a supervisor of its own."""
    from dask.system import CPU_COUNT  # which heeds a container's limit

    task = partial(pool.run, batch, limits=limits)
    if client is None:
        with ThreadPoolExecutor(jobs or CPU_COUNT) as threads:
            try:
                yield partial(threads.submit, task)
            finally:
                pool.close(batch)  # first, or Ctrl-C would wait for the jobs that are running
        return
    from simulators.backends.transports import clusters

    with clusters.connected(client, 1):
        try:
            yield partial(client.get_executor(pure=False).submit, task)
        finally:
            with suppress(OSError):
                client.run(pool.close, batch, on_error="ignore")


def _sheet(
    hand_in: HandIn, marks: dict[str, AnswerMark] | None, questions: list[GradedExercise]
) -> Sheet:
    unread = AnswerMark("unread", hand_in.refusal)
    in_order = {each.name: marks[each.name] if marks else unread for each in questions}
    return Sheet(hand_in.student, in_order, hand_in.refusal or hand_in.note)
