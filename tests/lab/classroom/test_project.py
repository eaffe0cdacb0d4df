"""The example project gives each answer the points that its notebook promises, and says why."""

import importlib
import re
import sys
from pathlib import Path

import nbformat
import pytest

pytestmark = [
    pytest.mark.pytorch,
    pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning"),  # from PyTorch's imports
]

PROJECT = Path(__file__).parents[3] / "examples" / "data-parallel-project"
PARTS = {"naive": 20, "flat": 20, "overlapped": 30, "sharded": 30}
RIGHT = {
    "naive": "SumThenDivide",
    "flat": "KeepsItsBuffer",
    "overlapped": "FixedBuckets",
    "sharded": "BucketForEachOwner",
}
WRONG = [
    ("naive", "Sums", 0, "That is the sum over the ranks"),
    ("naive", "NoBroadcast", 0, "do not start from rank 0's weights.*rank 1 of 2"),
    ("naive", "UsesDDP", 0, "It uses DistributedDataParallel"),
    ("naive", "uses_fsdp", 0, "FSDP is not allowed"),
    ("naive", "BroadcastsInEveryStep", 10, "over the budget of 13 ms.*only at the start"),
    ("naive", "BroadcastsOnlyWhatIsTrained", 15, "frozen or not.*rank 1 of 3"),
    ("flat", "NoCopyBack", 0, "still the rank's own"),
    ("flat", "HalfPrecision", 0, "in float32"),
    ("flat", "SumThenDivide", 4, "over the budget of 10 ms.*fewer calls"),
    ("flat", "TwoCopies", 12, "over the budget of 1.5 GB.*not for two"),
    ("overlapped", "NoWait", 0, r"real GPUs.*Call wait\(\) first"),
    ("overlapped", "KeepsOldBuckets", 0, "left over from the step before"),
    ("overlapped", "KeepsItsBuffer", 5, "over the budget of 8.5 ms.*async_op"),
    ("overlapped", "CallForEachParameter", 15, "exposed.*over the budget of 1 ms"),
    ("sharded", "uses_zero", 0, "It uses ZeroRedundancyOptimizer"),
    ("sharded", "OnTheCPU", 0, "Keep them on the GPU"),
    ("sharded", "NeverShares", 0, "A weight has not changed"),
    ("sharded", "ClearsOnlyItsOwn", 0, "clear the gradients of all parameters"),
    ("sharded", "NotSharded", 8, "over the budget of 925 MB"),
    ("sharded", "AllReducesFirst", 16, "over the budget of 4.4 GB"),
    ("sharded", "ReducesEachToItsOwner", 21, "over the budget of 13 ms"),
    ("sharded", "SlicesWithNoPadding", 25, "On 3 ranks"),
]


@pytest.fixture(scope="module")
def load(one_server):
    """Imports the project's modules, whose names other tests may use for modules of their own."""
    names = ["project_answers", *(path.stem for path in PROJECT.glob("*.py"))]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(PROJECT)
        patch.syspath_prepend(Path(__file__).parent)
        for name in names:
            patch.delitem(sys.modules, name, raising=False)
        yield lambda module, name: getattr(importlib.import_module(module), name)
        for name in names:
            sys.modules.pop(name, None)


@pytest.mark.parametrize("part", PARTS)
def test_the_solution_gets_the_points_that_the_notebook_lists(load, part):
    exercise = load("exercises", part)
    verdict = exercise.check(exercise.solution, hidden=True)
    assert (verdict.status, verdict.points) == ("passed", PARTS[part]), verdict

    cells = nbformat.read(PROJECT / "project.ipynb", as_version=4).cells
    answer = next(i for i, cell in enumerate(cells) if f"exercises.{part}.check" in cell.source)
    rows = re.findall(r"^\| [^|]+ \|([^|]*)\| (\d+) \|$", cells[answer - 1].source, re.MULTILINE)
    visible = [points for _, points in verdict.stages]
    assert [int(points) for _, points in rows] == [*visible, verdict.points - sum(visible)]
    budgets = [budget.strip() for budget, _ in rows if budget.strip()]
    assert budgets == re.findall(r"within the budget of (.+)\.", verdict.message)


@pytest.mark.parametrize(("part", "answer"), RIGHT.items())
def test_another_right_answer_gets_all_the_points(load, part, answer):
    verdict = load("exercises", part).check(load("project_answers", answer), hidden=True)
    assert (verdict.status, verdict.points) == ("passed", PARTS[part]), verdict


@pytest.mark.parametrize(("part", "answer", "points", "feedback"), WRONG)
def test_a_wrong_answer_keeps_the_stages_that_it_passed(load, part, answer, points, feedback):
    verdict = load("exercises", part).check(load("project_answers", answer), hidden=True)
    assert (verdict.status, verdict.points) == ("wrong", points), verdict
    assert re.search(feedback, verdict.message, re.DOTALL), verdict


def test_a_student_sees_no_hidden_case_and_gets_the_run_at_full_size(load):
    verdict = load("exercises", "naive").check(
        load("project_answers", "BroadcastsOnlyWhatIsTrained")
    )
    assert verdict, verdict
    assert "hidden checks" in verdict.message
    assert verdict.run.step.time == verdict.time
