"""The students' copy has no secret in any form, and its visible checks still judge."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import nbformat
import pytest
from class_material import (
    IMPORTS,
    MODULE,
    RIGHT,
    ROUNDS,
    answer,
    notebook,
    write,
    write_lesson,
)
from nbclient import NotebookClient

from lab import classroom
from lab.classroom.assigning import entry
from lab.classroom.assigning.copying import students_copy, without_markers
from lab.classroom.grading import pool
from lab.classroom.grading.questions import checks_passed_over, survey
from lab.classroom.lesson import Lesson
from simulators.errors import FileError, InvalidFormat

pytestmark = pytest.mark.slow

STUB = answer("raise NotImplementedError")
TOOLS = "from lab.exercises import exercise"
DOUBLE = """
@exercise("Double", hint="Add.", solution=double)
def doubling(attempt):
    attempt.require(attempt.call(2) == 4, "No.")
"""
MINE = "def mine(x):\n    raise NotImplementedError\n\ndoubling.check(mine)"
SOLUTION = "def double(x):\n    return x + x + 0 * SECRET"
FACTORY = """
def make(right, case):
    @exercise("Double", hint="Add.")
    def checker(attempt):
        attempt.require(attempt.call(2) == 4, "No.")
        if attempt.hidden:
            attempt.require(attempt.call(case) == 2 * case, "No.")
    return checker
"""


def tagged(source, tag):
    return nbformat.v4.new_code_cell(source, metadata={"tags": [tag]})


@pytest.fixture(scope="module")
def batch():
    yield __name__
    pool.close(__name__)


@pytest.fixture
def copy_of(tmp_path, batch):
    """Makes a copy without the slow trial in a kernel, and gives all its text and its warnings."""

    def copy_of(*cells, **files):
        files = {name.replace("_", "."): text for name, text in files.items()}
        master = Lesson.read(write(tmp_path, {"a.ipynb": notebook(*cells), **files}) / "a.ipynb")
        cleared, words = without_markers(master)
        statuses = entry._statuses_of_answers(cleared, survey(master, batch), batch)
        made = students_copy(cleared, statuses, words, withholds=False)
        nbformat.validate(made.lesson.notebook)
        assert not made.lesson.program.broken
        assert survey(made.lesson, batch), "its exercises must still load"
        texts = [cell.source for cell in made.lesson.notebook.cells]
        texts += [f"<{name}>\n{data.decode()}" for name, data in made.lesson.files.items()]
        return "\n".join(texts), made.warnings

    return copy_of


def test_a_module_loses_its_secrets_and_nothing_else(copy_of):
    spare = "\n\ndef another_way(value):\n    return max(value)\n"
    self_test = '\nif __name__ == "__main__":\n    print(rounds.check(6))\n'
    text, _ = copy_of(IMPORTS, STUB, ROUNDS.format("..."), exercises_py=MODULE + spare + self_test)
    assert not re.search(r"MAX|_wrapped|SECRET|-9|zero|one call|4 - 1|\b6\b|phases|another", text)
    for kept in ("The exercises of week 1", "NETWORK = ", "run_on([3, 9, 4, 1])", "points=5)"):
        assert kept in text


@pytest.mark.parametrize(
    "cells",
    [
        ["SECRET = 0", SOLUTION, DOUBLE, MINE],
        [f"SECRET = 0; other = 1\n{SOLUTION}\n{DOUBLE}\n{MINE}"],
        [f"%%time\nSECRET = 0\n{SOLUTION}\n{DOUBLE}", MINE],
        [DOUBLE.replace("=double", "=lambda x: x + x + 0 * len('SECRET')"), MINE],
        [
            "SECRET = 0",
            SOLUTION,
            DOUBLE.replace("solution=double", "solution=(\n  double  # SECRET\n)"),
            MINE,
        ],
        [
            "SECRET = 0",
            SOLUTION,
            DOUBLE.replace(", solution=double", ""),
            "doubling.solution = double",
            MINE,
        ],
        # The teacher's own tests, and what cannot run without them.
        ["SECRET = 0", SOLUTION, DOUBLE, "v = doubling.check(double)\nassert v, 'SECRET'", MINE],
        [
            "SECRET = 0",
            SOLUTION,
            DOUBLE,
            MINE,
            "assert doubling.check(doubling.solution), 'SECRET'",
        ],
        ["SECRET = 0", SOLUTION, DOUBLE, "y = double(3)", "print(y, 'SECRET')", MINE],
        ["SECRET = 0", SOLUTION, DOUBLE, MINE, tagged("print('SECRET')", "hidden")],
        # An answer is filled in.
        [
            "SECRET = 0",
            SOLUTION,
            DOUBLE,
            "def mine(x):\n  # SECRET\n  return 2 * x\n  # SECRET\ndoubling.check(mine)",
        ],
        [
            "SECRET = 0",
            SOLUTION,
            DOUBLE,
            "def SECRET2(x): return 2 * x\ndef mine(x): return SECRET2(x)",
            "doubling.check(mine)",
        ],
        [
            "SECRET = 0",
            SOLUTION,
            DOUBLE,
            MINE.replace(
                "raise NotImplementedError",
                "### BEGIN SOLUTION\n    return 2 * x  # SECRET\n    ### END SOLUTION",
            ),
        ],
        [
            "SECRET = 0",
            SOLUTION,
            DOUBLE,
            MINE.partition("\n\n")[0],
            tagged("def mine(x): return 2 * x  # SECRET", "solution"),
            "doubling.check(mine)",
        ],
        [
            "SECRET = 0",
            SOLUTION.replace("double", "mine"),
            DOUBLE.replace("=double", "=mine"),
            "doubling.check(mine, hidden=True)",
        ],
        [
            "SECRET = 0",
            SOLUTION.replace("double", "mine"),
            DOUBLE.replace("=double", "=mine"),
            MINE,
        ],
        # Hidden checks.
        [
            "SECRET = 0",
            SOLUTION,
            "CASES = []\nCASES.append('SECRET')",
            DOUBLE + "    if attempt.hidden: print(CASES)",
            MINE,
        ],
        [
            "SECRET = 0",
            SOLUTION,
            DOUBLE + "    for x in ['SECRET'] if attempt.hidden else []: print(x)",
            MINE,
        ],
        [
            "SECRET = 0",
            SOLUTION,
            DOUBLE
            + "    if attempt.hidden and 'SECRET':\n        double(1)\n    else:\n        pass",
            MINE,
        ],
        [
            "SECRET = 0",
            SOLUTION,
            "def more(a):\n    if a.hidden:\n        a.require(True, 'SECRET')",
            DOUBLE + "    more(attempt)",
            MINE,
        ],
        [
            "SECRET = 0",
            SOLUTION,
            DOUBLE,
            MINE,
            "### BEGIN HIDDEN TESTS\nassert mine(SECRET) == 0\n### END HIDDEN TESTS",
        ],
    ],
)
def test_no_form_of_a_secret_stays_in_a_notebook(copy_of, cells):
    text, warnings = copy_of(TOOLS, *cells)
    assert not re.search(r"SECRET|x \+ x|2 \* x|hidden=True", text), text
    assert len(re.findall(r"def mine\(x\):\s+raise NotImplementedError", text)) == 1, text
    assert "doubling.check(mine" in text
    assert "attempt.call(2) == 4" in text
    assert not warnings


@pytest.mark.parametrize(
    "line",
    [
        "from solutions import double",
        "import solutions as s\ndouble = s.double",
        "from solutions import *",
    ],
)
def test_a_module_of_solutions_is_not_copied(copy_of, line):
    module = f"{TOOLS}\n{line}\n{DOUBLE}"
    solutions = f"'''SECRET'''\nSECRET = 0\n{SOLUTION}"
    text, _ = copy_of("from tasks import doubling", MINE, tasks_py=module, solutions_py=solutions)
    assert not re.search("SECRET|solutions", text), text


def test_what_the_students_are_given_stays(copy_of):
    cells = "# You may use `plus`.", "import numpy as np", "def plus(a, b): return np.add(a, b)"
    model = "class Model:\n    def forward(self):\n        if self.hidden:\n            return 17"
    text, _ = copy_of(TOOLS, *cells, model, "def double(x): return plus(x, x)", DOUBLE, MINE)
    assert all(cell in text for cell in (*cells, model))
    assert "plus(x, x)" not in text


def test_a_value_becomes_a_blank_but_starter_code_stays(copy_of):
    starter = answer(f"sim.compute('1 ms'); {RIGHT}")
    cells = IMPORTS, starter, "n = 2 * 3  # twice three", ROUNDS.format("n")
    text, _ = copy_of(*cells, exercises_py=MODULE)
    assert f"{starter}\nn = ...\n{ROUNDS.format('n')}" in text
    assert ROUNDS.format("...") in copy_of(IMPORTS, ROUNDS.format(6), exercises_py=MODULE)[0]


def test_only_the_files_of_the_visible_part_are_copied(copy_of):
    reads = "    open('a.txt')\n    if attempt.hidden:\n        open('b.txt')"
    cells = TOOLS, "# ![](c.png)", "SECRET = 0", SOLUTION, DOUBLE + reads, MINE
    text, _ = copy_of(*cells, a_txt="", b_txt="", c_png="", d_txt="")
    assert sorted(re.findall(r"<(.*)>", text)) == ["a.txt", "c.png"]


def test_what_may_still_give_an_answer_away_is_pointed_out(copy_of):
    module = MODULE.replace("isinstance(attempt.answer, int)", "attempt.answer == 2 * (4 - 1)")
    told = "# Like this:\n" + MODULE.partition("def largest(value):")[2].partition("@")[0]
    _, warnings = copy_of(IMPORTS, told, STUB, ROUNDS.format("..."), exercises_py=module)
    assert "Cell 2 of the copy has the same code as the solution largest" in warnings[0]
    assert re.search(r"exercises.py:\d+ names the right answer", warnings[1])


HIDES = "    if attempt.hidden: print({})"


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        ([DOUBLE + "    cases = [7]\n" + HIDES.format("cases")], "only hidden checks use cases"),
        ([DOUBLE + "    xs = []; xs.append(7)\n" + HIDES.format("xs")], "hidden checks use xs"),
        ([FACTORY, "doubling = make(None, 7)"], "only hidden checks use case,"),
        (
            ["T = {'a': 1, 'b': 7}", DOUBLE + "    print(T['a'])\n" + HIDES.format("T['b']")],
            r"Only secret code uses T\['b'\], but all of T stays",
        ),
        (
            [DOUBLE.replace("=double", "=lambda x: double(x)"), "print(double)"],
            "A solution is made from double at cell 3:1, which stays",
        ),
        ([DOUBLE + "    name = 'solutions.txt'"], "solutions.txt is in the copy"),
        ([DOUBLE + "    y = attempt.call(1)\n" + HIDES.format("y")], "^$"),
        (
            [f"def more(attempt, y):\n{HIDES.format('y')}", DOUBLE + "    y = 1; more(attempt, y)"],
            "^$",
        ),
    ],
)
def test_a_secret_that_is_mixed_with_visible_code_gets_a_warning(copy_of, cells, warning):
    _, warnings = copy_of(TOOLS, "SECRET = 0", SOLUTION, *cells, MINE, solutions_txt="")
    assert re.search(warning, "".join(warnings)), warnings


def test_a_solution_goes_even_if_the_text_has_its_name(copy_of):
    module = MODULE.replace("solution=2 * (4 - 1)", "solution=n_rounds")
    module = module.replace("\n\n\n", "\nn_rounds = 2 * (4 - 1)\n", 1)
    cells = "# Set `n_rounds`.", IMPORTS, "n_rounds = ...", ROUNDS.format("n_rounds")
    assert "4 - 1" not in copy_of(*cells, exercises_py=module)[0]


def test_the_class_of_a_solution_that_is_a_value_can_be_given_to_students(copy_of):
    plan = "class Plan:\n    def __init__(self, n): self.n = n"
    checker = DOUBLE.replace("=double", "=Plan(17)").replace("call(2) == 4", "answer.n > 1")
    text, warnings = copy_of(TOOLS, "# Make a `Plan`.", plan, checker, "doubling.check(...)")
    assert (plan in text, "17" in text, warnings) == (True, False, [])


def test_a_factorys_exercise_can_be_given_its_solution_afterwards(copy_of):
    module = f"{TOOLS}\nSECRET = 0\n{SOLUTION}{FACTORY}doubling = make(0, 7)\n"
    module += "doubling.solution = double"
    text, _ = copy_of("from tasks import doubling", MINE, tasks_py=module)
    assert not re.search("SECRET|double", text), text


def test_a_package_brings_the_data_beside_its_modules(copy_of):
    reads = "    open(Path(__file__).parent / '{}')"
    module = f"from pathlib import Path\n{TOOLS}\nSECRET = 0\n{SOLUTION}{DOUBLE}"
    module += f"{reads.format('a.txt')}\n    if attempt.hidden:{reads.format('b.txt')}"
    files = {"pkg/tasks.py": module, "pkg/a.txt": "", "pkg/b.txt": ""}
    text, _ = copy_of("from pkg.tasks import doubling", MINE, **files)
    assert sorted(re.findall(r"<(.*)>", text)) == ["pkg/a.txt", "pkg/tasks.py"]


def test_a_check_that_sets_no_exercise_is_pointed_out(tmp_path):
    cells = "a.check(1)", "for x in xs:\n    a.check(x); b.check(x)", "table['c'].check(1)"
    master = Lesson.read(write(tmp_path, {"a.ipynb": notebook(*cells)}) / "a.ipynb")
    found = [text.partition(" sets no")[0] for text in checks_passed_over(master)]
    assert found == ["b.check at cell 2:2", "table['c'].check at cell 3:1"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([DOUBLE.replace("== 4", "== double(2)"), MINE], "A visible check uses double of cell 3:1"),
        ([DOUBLE + "    if not attempt.hidden: return", MINE], "cell 4:3: It is not clear what"),
        (
            [DOUBLE, MINE, "### BEGIN SOLUTION\nx = 1"],
            "cell 6 has '### BEGIN SOLUTION', but no END",
        ),
        ([DOUBLE, MINE, f"%%writefile x.py\n{DOUBLE}"], "cell 6 has a solution"),
        (
            [FACTORY.replace('Add."', 'Add.", solution=right'), "doubling = make(double, 1)", MINE],
            "cell 4:2: The solution comes from right, which the function or loop",
        ),
        (
            [f"for double in [lambda x: 2 * x]:{textwrap.indent(DOUBLE, '    ')}", MINE],
            "The solution comes from double",
        ),
        (
            [DOUBLE, MINE, DOUBLE.replace("Double", "Twice"), MINE],
            "name of both 'Double' and 'Twice'",
        ),
        ([DOUBLE], "sets no exercise"),
        (["import nowhere", "nowhere.ex.check(1)"], "(?s)No module named 'nowhere'.*beside the"),
    ],
)
def test_a_lesson_that_cannot_be_made_safe_is_refused(copy_of, cells, message):
    with pytest.raises(InvalidFormat, match=message):
        copy_of(TOOLS, "SECRET = 0", SOLUTION, *cells)


def outputs_after_running(path, *cells):
    made = nbformat.read(path, 4)
    made.cells = [*made.cells[:3], *map(nbformat.v4.new_code_cell, cells)]
    NotebookClient(made, resources={"metadata": {"path": path.parent}}).execute()
    return [x.get("text") or x.data["text/plain"] for c in made.cells[3:] for x in c.outputs]


def test_a_student_can_check_answers_in_the_copy_but_finds_no_solution(command, tmp_path):
    lesson = write_lesson(tmp_path / "mine")
    stored = nbformat.read(lesson, 4)
    stored.cells[1].outputs = [nbformat.v4.new_output("stream", text="SECRET")]
    stored.metadata["widgets"] = stored.cells[1].metadata["note"] = {"state": "SECRET"}
    nbformat.write(stored, lesson)
    status, out, _ = command("assign mine/week1.ipynb -o theirs")
    assert (status, "2 exercises for 5.5 points" in out, "Warning" in out) == (0, True, False)
    files = sorted((tmp_path / "theirs").rglob("*"))
    assert [file.name for file in files] == ["exercises.py", "week1.ipynb"]
    assert not [file for file in files if "SECRET" in file.read_text("utf-8")]
    cells = answer(), answer("return 1"), "exercises.rounds.show_solution()"
    right, wrong, shown = outputs_after_running(files[1], *cells)
    assert re.match(r"(?s)✓ Passed: The largest \(5 of 5 points\).*also hidden checks", right)
    assert wrong.startswith("✗ Not yet")
    assert "not in your copy" in shown


def test_somebodys_work_is_not_replaced(tmp_path):
    lesson = write_lesson(tmp_path / "mine")
    with pytest.raises(FileError, match="a folder of its own"):
        classroom.assign(lesson, lesson.parent)
    write(tmp_path / "other", {"week1.ipynb": notebook("work")})
    with pytest.raises(FileError, match="may be somebody's work"):
        classroom.assign(lesson, tmp_path / "other")
    assert [file.name for file in (tmp_path / "other").iterdir()] == ["week1.ipynb"]


def test_the_copy_of_one_of_our_lessons_shows_no_solution_and_says_that_they_are_public(command):
    status, out, _ = command("assign 02-ranks-and-messages.ipynb -o theirs")
    assert (status, out.count("Warning"), "are public" in out) == (0, 1, True)
    cells = nbformat.read("theirs/02-ranks-and-messages.ipynb", 4).cells
    code = f"{cells[1].source}\nfrom lab.exercises.messages import *\npass_it_on.show_solution()"
    assert "not in your copy" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.pytorch
def test_the_example_project_is_assigned_and_graded(tmp_path):
    project = Path(__file__).parents[3] / "examples" / "data-parallel-project" / "project.ipynb"
    made = classroom.assign(project, tmp_path / "theirs")
    text = "".join((made.folder / name).read_text("utf-8") for name in made.files[1:])
    assert not re.search("Awkward|_copy_back|register_post_accumulate_grad_hook\\(", text)
    assert not made.warnings
    source = project.with_name("exercises.py").read_text("utf-8")
    naive = source[source.index("class Naive") : source.index("@exercise")]
    imports = "from typing import Any\nimport torch.distributed as dist\nfrom torch import nn"
    write(tmp_path / "in", {"ann.py": f"{imports}\n{naive}\nflat.check(Naive)"})
    [row] = classroom.grade(project, tmp_path / "in", tmp_path / "out").rows()
    assert [row[part] for part in ("naive", "flat", "overlapped", "sharded")] == [0, 4, 0, 0]
