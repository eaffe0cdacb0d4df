"""`collective-lab assign` and `collective-lab grade`."""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack

from lab.cli.arguments import count

# The two commands import `lab.classroom` as they run, so that the others start without nbformat.


def add_assign(command: ArgumentParser) -> None:
    """Add the arguments of `assign`."""
    command.set_defaults(action=assign)
    command.add_argument("lesson", metavar="LESSON.ipynb", help="your own, or one of the lab's")
    command.add_argument("-o", "--output", metavar="FOLDER", required=True, help="for the copy")


def add_grade(command: ArgumentParser) -> None:
    """Add the arguments of `grade`."""
    command.set_defaults(action=grade)
    command.epilog = (
        "The hand-ins run with your rights. To grade code that you do not trust, use a container."
    )
    add = command.add_argument
    add("lesson", metavar="LESSON.ipynb", help="the teacher's notebook, and not the students' copy")
    add("hand_ins", metavar="HAND_INS", help="a folder or a zip of notebooks or .py files")
    add("-o", "--output", metavar="FOLDER", required=True, help="for the results")
    add("--time-limit", metavar="TIME", default="30 s", help="for one cell or check (%(default)s)")
    add("--memory-limit", metavar="SIZE", default="2 GB", help="for one hand-in (%(default)s)")
    add("--one-student", action="store_true", help="all of HAND_INS is hers, as on Gradescope")
    where = command.add_mutually_exclusive_group().add_argument
    where("-j", "--jobs", metavar="N", type=count, help="hand-ins at a time (one for each core)")
    where("--scheduler", metavar="ADDRESS", help="of a dask cluster whose workers are to do it")


def assign(options: Namespace) -> int:
    """Write the students' copy, and say what is in it."""
    from lab import classroom

    print(classroom.assign(options.lesson, options.output))
    return 0


def grade(options: Namespace) -> int:
    """Grade the hand-ins, and print the summary."""
    from lab import classroom

    with ExitStack() as stack:
        client = None
        if options.scheduler:
            from distributed import Client

            client = stack.enter_context(Client(options.scheduler, timeout=10))
        gradebook = classroom.grade(
            options.lesson, options.hand_ins, options.output, time_limit=options.time_limit,
            memory_limit=options.memory_limit, one_student=options.one_student, jobs=options.jobs,
            client=client,
        )  # fmt: skip
    print(gradebook)
    return 0
