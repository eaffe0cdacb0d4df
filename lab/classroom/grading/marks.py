"""What grading finds out, as plain data."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class AnswerMark:
    """The outcome of one answer.

    Attributes:
        status: As that of a `Verdict`.
        message: The verdict's message, or why there is no verdict.
        mistake: One line on what is wrong.
        stages: The names of the stages that it passed.
        time: Its simulated seconds, as in a `Verdict`.
        remark: What the teacher should know even if it passed.
        picture: A PNG of the run that failed, in Base64.
    """

    status: str
    message: str
    mistake: str = ""
    points: float = 0
    stages: list[str] = field(default_factory=list)
    time: float | None = None
    remark: str = ""
    picture: str = ""

    @classmethod
    def failed(cls, reason: str) -> "AnswerMark":
        """Return the mark of an answer that got no verdict."""
        return cls("wrong", reason, reason.partition("\n")[0])


@dataclass(frozen=True)
class GradedExercise:
    """An exercise of the lesson that is being graded.

    Attributes:
        name: Its variable's name, which is also its column's.
        module: The module that defines its checker.
        seconds: The real time that checking the solution took.
    """

    name: str
    title: str
    points: float
    module: str
    seconds: float


@dataclass(frozen=True)
class Sheet:
    """One student's marks, by exercise. `note` is about the hand-in as a whole."""

    student: str
    marks: dict[str, AnswerMark]
    note: str = ""

    @property
    def points(self) -> float:
        """The sum of the marks."""
        return round(sum(mark.points for mark in self.marks.values()), 9)
