"""Every exercise passes right answers, and says what is the matter with wrong ones.

One lesson's answers are selected by its module: `pytest tests/lab/test_answers.py -k tour`.
"""

import importlib
import pkgutil
import re

import answers
import numpy as np
import pytest

import lab.exercises
import simulators as sim
from lab.exercises import Exercise
from simulators import dist
from simulators.collectives import Plan, Round
from simulators.planning import Layout

pytestmark = pytest.mark.usefixtures("one_server")


def modules(package):
    names = (module.name for module in pkgutil.iter_modules(package.__path__))
    return {name: importlib.import_module(f"{package.__name__}.{name}") for name in names}


modules(answers)  # which fills RIGHT and WRONG
NAMES = {
    value: f"{lesson}.{name}"
    for lesson, module in modules(lab.exercises).items()
    for name, value in vars(module).items()
    if isinstance(value, Exercise)
}
MARKS = {
    "pytorch_scripts": pytest.mark.pytorch,
    "large_runs": pytest.mark.slow,
    "hidden_bugs": pytest.mark.slow,
}


def named(value):
    if isinstance(value, Exercise):
        return NAMES[value]
    return getattr(value, "__name__", "")


def marked(cases):
    """Give the cases, each of which begins with its exercise, the mark of what they need."""
    for case in cases:
        lesson = NAMES[case[0]].partition(".")[0]
        yield pytest.param(*case, marks=MARKS.get(lesson, ()))


@pytest.mark.parametrize("exercise", [*marked(zip(NAMES))], ids=named)
class TestEveryExercise:
    def test_passes_its_solution(self, exercise):
        verdict = exercise.check(exercise.solution)
        assert verdict.status == "passed", verdict

    def test_shows_a_solution_that_can_be_pasted_into_the_lesson(self, exercise, capsys):
        exercise.show_solution()
        lesson = {
            "np": np,
            "sim": sim,
            "dist": dist,
            "Plan": Plan,
            "Round": Round,
            "Layout": Layout,
        }
        exec(capsys.readouterr().out, lesson)
        if callable(exercise.solution):
            assert exercise.check(lesson[exercise.solution.__name__])

    def test_has_two_other_right_answers_and_three_wrong_ones(self, exercise):
        assert [case[0] for case in answers.RIGHT].count(exercise) >= 2
        assert [case[0] for case in answers.WRONG].count(exercise) >= 3

    def test_turns_down_nonsense(self, exercise):
        assert exercise.check("nonsense").status == "wrong"
        assert exercise.check(lambda *args: "nonsense").status == "wrong"


@pytest.mark.parametrize(("exercise", "answer"), [*marked(answers.RIGHT)], ids=named)
@pytest.mark.slow
def test_a_right_answer_passes(exercise, answer):
    verdict = exercise.check(answer)
    assert verdict.status == "passed", verdict


@pytest.mark.parametrize(("exercise", "answer", "feedback"), [*marked(answers.WRONG)], ids=named)
@pytest.mark.slow
def test_a_wrong_answer_is_explained(exercise, answer, feedback):
    verdict = exercise.check(answer)
    assert verdict.status == "wrong", verdict
    assert re.search(feedback, repr(verdict)), verdict
