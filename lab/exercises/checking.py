"""An exercise turns whatever happens to an answer into a verdict."""

import ast
import dis
import inspect
import linecache
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any, Literal

import simulators as sim
from lab.course import PASSED, UNANSWERED, WRONG
from lab.exercises.attempt import Attempt, Scorecard, Unanswered, Unmet, checked_points
from simulators import phrases
from simulators.code_origin import is_users_file
from simulators.errors import SimulatorError
from simulators.runtime.source_lines import SourceLines

Checker = Callable[[Attempt], None]

HEADINGS = {"passed": PASSED, "wrong": WRONG, "unanswered": UNANSWERED}
WRITE_IT = "Write your answer and run the cell again."
ON_NONE = (
    "Something there is None. A .grad is None until backward(). A dist call works in place and "
    "returns None, unless async_op=True asks it for a handle."
)
MORE_TO_COME = "There are also hidden checks, which are made when this is graded."
NO_SOLUTION = "The solution of this exercise is not in your copy. Try show_hint()."
DOES_NOTHING = {"RESUME", "NOP", "LOAD_CONST", "RETURN_CONST", "RETURN_VALUE"}

_solutions_are_withheld = False


@dataclass(frozen=True, repr=False)
class Verdict:
    """The result of checking an answer, which is true only if the answer passed.

    Attributes:
        title: The exercise's title.
        status: "passed", "wrong" or "unanswered".
        message: The budgets that were met, or else what is wrong, with the run's warnings and
            what the ranks printed.
        run: The checker's latest `Run`, for `lab.show`, or None.
        points: All the exercise's points if it passed, or else those of the stages that it passed.
        out_of: The exercise's points.
        stages: The name and the points of each stage that it passed.
        time: The simulated seconds that were last held to a budget. With no budget for time, they
            are those of `run`.
        mistake: One line on what is wrong, which answers with the same mistake have in common.
    """

    title: str
    status: Literal["passed", "wrong", "unanswered"]
    message: str
    run: sim.Run | None = None
    points: float = 0
    out_of: float = 1
    stages: tuple[tuple[str, float], ...] = ()
    time: float | None = None
    mistake: str = ""

    def __bool__(self) -> bool:
        return self.status == "passed"

    def __repr__(self) -> str:
        score = ""
        if self.out_of != 1 or self.stages:
            passed = "" if self else ", ".join(stage for stage, _ in self.stages)
            score = f" ({self.points:g} of {self.out_of:g} points{passed and f', for {passed}'})"
        return f"{HEADINGS[self.status]}: {self.title}{score}\n{self.message}".rstrip()


class Exercise:
    """A task with a checker, a hint and a reference solution, as `@exercise` makes it.

    A check in the reader's own kernel gives feedback, and is no defence against cheating. For a
    class, `collective-lab assign` makes a copy without solutions, and `collective-lab grade` marks
    what is handed in.

    Attributes:
        title: The name that a verdict starts with.
        hint: What `show_hint` prints.
        points: What an answer that passes is worth.
    """

    def __init__(
        self, checker: Checker, title: str, hint: str, solution: Any = None, points: float = 1
    ) -> None:
        self.title, self.hint, self.points = title, hint, checked_points(points)
        self._solution, self._checker = solution, checker

    @property
    def solution(self) -> Any:
        """An answer that passes, or None if there is none or it is withheld."""
        return None if _solutions_are_withheld else self._solution

    @solution.setter
    def solution(self, answer: Any) -> None:
        self._solution = answer

    def check(self, answer: Any, *, hidden: bool = False) -> Verdict:
        """Run the checker on `answer`, and return the verdict. Only Ctrl-C raises.

        An answer is unanswered if it is None or `...`, has an empty body, or reaches a
        `raise NotImplementedError` of its own. Any other exception makes it wrong, even one in
        the checker, so test that your own solution passes. With `hidden`, the checks under
        `if attempt.hidden:` are made too.

        Example:
            >>> from lab.exercises import exercise
            >>> @exercise("A ring's rounds", hint="It goes round twice.", solution=6)
            ... def rounds(attempt):
            ...     attempt.require(attempt.answer == 6, "Count both phases on 4 ranks.")
            >>> rounds.check(3)
            ✗ Not yet: A ring's rounds
            Count both phases on 4 ranks.
            >>> rounds.check(...).status
            'unanswered'
        """
        card = Scorecard(self.points, hidden)
        verdict = partial(Verdict, self.title, out_of=self.points)
        if _is_blank(answer):
            return verdict("unanswered", WRITE_IT)
        try:
            self._checker(Attempt(answer, card))
        except (Exception, SystemExit) as error:
            verdict = partial(verdict, points=card.points, stages=tuple(card.stages))
            if reminder := _what_is_left_to_write(error):
                return verdict("unanswered", reminder)
            message = "\n".join([_explain(error, card.run), *_clues(card.run)])
            return verdict("wrong", message, card.run, time=_time(card), mistake=_mistake(error))
        message = "\n".join(card.budgets_met + [MORE_TO_COME] * (card.has_hidden and not hidden))
        stages = tuple(card.stages)
        return verdict("passed", message, card.run, self.points, stages=stages, time=_time(card))

    def show_hint(self) -> None:
        """Print a hint, which does not give the answer away."""
        print(textwrap.fill(self.hint, 88))

    def show_solution(self) -> None:
        """Print the reference solution: the source of a function or a class, or else its `repr`."""
        if self.solution is None:
            print(NO_SOLUTION)
        elif isinstance(self.solution, FunctionType | type):
            print(textwrap.dedent(_source(self.solution)), end="")
        else:
            print(repr(self.solution))

    def __repr__(self) -> str:
        return f"<Exercise: {self.title}>"


def exercise(
    title: str, *, hint: str, solution: Any = None, points: float = 1
) -> Callable[[Checker], Exercise]:
    """Return a decorator that turns a checker into an `Exercise`.

    A checker is a function that takes an `Attempt`. It runs the answer and states requirements.

    Args:
        solution: An answer that passes.
        points: What that is worth. `Attempt.award` gives some of them for each stage.

    Example:
        >>> from lab.exercises import exercise
        >>> def largest(value):
        ...     x = np.array([value])
        ...     dist.all_reduce(x, op=dist.ReduceOp.MAX)
        ...     return x[0]
        >>> @exercise("The largest", hint="all_reduce can do more than add.", solution=largest)
        ... def find_the_largest(attempt):
        ...     attempt.run(lambda rank: attempt.answer([3, 9, 4][rank]), 3)
        ...     attempt.expect([9, 9, 9])
        >>> find_the_largest.check(largest)
        ✓ Passed: The largest
    """
    if not isinstance(title, str):
        raise TypeError('Write @exercise("A title", hint="...", solution=...) above the checker.')
    return lambda checker: Exercise(checker, title, hint, solution, points)


def withhold_solutions() -> None:
    """Make every exercise keep its solution to itself, until Python is restarted.

    The students' copy of one of the lab's own lessons begins with this call. It keeps honest
    students from a glance, and no more: those solutions are public, in the source of the lab.
    """
    global _solutions_are_withheld
    _solutions_are_withheld = True


def _source(solution: FunctionType | type) -> str:
    try:
        return inspect.getsource(solution)
    except (OSError, TypeError):  # as for a class that a cell has defined
        return f"{solution!r}\n"


def _time(card: Scorecard) -> float | None:
    return card.run.time if card.time is None and card.run else card.time


def _mistake(error: BaseException) -> str:
    if isinstance(error, Unmet):
        return error.mistake
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _is_blank(answer: Any) -> bool:
    """Return whether an answer is `None`, `...`, or a function with only that in its body."""
    if not isinstance(answer, FunctionType):
        return answer is None or answer is ...
    return all(
        step.opname in DOES_NOTHING and ("CONST" not in step.opname or _is_blank(step.argval))
        for step in dis.get_instructions(answer)
    )


def _what_is_left_to_write(error: BaseException) -> str | None:
    """Return a reminder if `error` comes from the stub's `raise NotImplementedError`.

    Libraries raise that too, for what they do not offer. Then the answer is written, but wrong.
    """
    if isinstance(error, Unanswered):
        return WRITE_IT
    entry = error.__traceback__
    if type(error) is not NotImplementedError or entry is None:
        return None
    while entry.tb_next:
        entry = entry.tb_next
    filename, line = entry.tb_frame.f_code.co_filename, entry.tb_lineno
    if not is_users_file(filename):
        return None
    # A traceback from another process has files and lines, but no bytecode. So read the source.
    nodes = _syntax(filename)
    raises = [node for node in nodes if isinstance(node, ast.Raise) and node.lineno == line]
    if not nodes or any(_begins_with(node, raises) for node in nodes):
        return WRITE_IT
    if not raises:  # it came from C, which has no frames of its own
        return None
    return f"It still reaches `raise NotImplementedError`{_readers_line(error)}. Delete that line."


def _syntax(filename: str) -> list[ast.AST]:
    """Return all the nodes of a file or a cell, or none if its source cannot be had."""
    try:
        source = "".join(linecache.getlines(filename))
        return [*ast.walk(ast.parse(source))] if source else []
    except SyntaxError:  # it has been edited since it was imported
        return []


def _begins_with(node: ast.AST, raises: list[ast.Raise]) -> bool:
    """Return whether `node` is a function with at most a docstring before one of `raises`."""
    if not isinstance(node, ast.FunctionDef):
        return False
    body = node.body if ast.get_docstring(node) is None else node.body[1:]
    return bool(body) and body[0] in raises


def _explain(error: BaseException, run: sim.Run | None) -> str:
    if isinstance(error, Unmet):
        return str(error)
    kind = type(error).__name__
    context = f"On {phrases.counted(run.world_size, 'rank')}, " if run and run.error else ""
    if isinstance(error, SimulatorError):  # its message names the ranks and lines
        return f"{context}{kind}: {error}"
    advice = f"\n{ON_NONE}" if "NoneType" in str(error) else ""
    return f"{context}{kind}{_readers_line(error)}: {error}{advice}"


def _readers_line(error: BaseException) -> str:
    """Name the innermost line of the traceback that is neither this package's nor a library's."""
    line, entry = "", error.__traceback__
    while entry:
        filename = entry.tb_frame.f_code.co_filename
        if is_users_file(filename):
            line = f" at {SourceLines({}).name(filename, entry.tb_lineno)}"
        entry = entry.tb_next
    return line


def _clues(run: sim.Run | None) -> list[str]:
    if run is None:
        return []
    printed = [
        f"[rank {rank}] {line}"
        for rank, text in enumerate(run.output)
        for line in text.splitlines()
    ]
    clues = [f"Warning: {warning}" for warning in run.warnings]
    return [*clues, f"The ranks printed:{phrases.bullets(printed, 16)}"] if printed else clues
