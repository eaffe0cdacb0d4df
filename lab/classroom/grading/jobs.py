"""The work that a supervised process is given, and what it tells its supervisor."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lab.classroom.code.cells import Cell


class NextStep(NamedTuple):
    """What the process is about to do, in case it has to be stopped: a statement, or a check."""

    task: str
    statement: int | None = None
    place: str = ""


class Result(NamedTuple):
    """The outcome of a task. A later one for the same task replaces it."""

    task: str
    outcome: Any


Tell = Callable[[NextStep | Result], None]


@dataclass(frozen=True)
class GradingJob:
    """Work for one process: some tasks, each with a result.

    Attributes:
        lesson: The teacher's cells.
        files: What to put in the working folder.
        tasks: The extra seconds that each task may take, by its name.
        stopped: Why statements had to be stopped in an earlier process, by their indices.
    """

    lesson: list[Cell]
    files: dict[str, bytes]
    tasks: dict[str, float]
    stopped: dict[int, str] = field(default_factory=dict, kw_only=True)

    def run(self, tell: Tell) -> None:
        """Do the tasks, and tell of each step and result."""
        raise NotImplementedError
