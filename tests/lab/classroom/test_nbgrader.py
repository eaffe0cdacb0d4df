"""An exercise in an nbgrader test cell, through nbgrader's own commands."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from class_material import IMPORTS, MODULE, RIGHT, answer, notebook, write

# `make clients` keeps it apart, since it would add its extensions to JupyterLab.
NBGRADER = Path(sys.prefix, "nbgrader")
TEST_CELL = """\
verdict = exercises.find_the_largest.check(my_largest)
### BEGIN HIDDEN TESTS
verdict = exercises.find_the_largest.check(my_largest, hidden=True)
### END HIDDEN TESTS
print(verdict)
verdict.points"""
ANSWERS = {
    "right": (RIGHT, 5),
    "slow": (f"sim.compute('1 ms'); {RIGHT}", 3),
    "lucky": (f"value = max(value, 0); {RIGHT}", 0),
}


def cell(source, name, **roles):
    kinds = {"grade": False, "solution": False, "locked": False, "task": False} | roles
    metadata = {"nbgrader": {"grade_id": name, "schema_version": 3, **kinds}}
    return nbformat.v4.new_code_cell(source, metadata=metadata)


@pytest.mark.slow
@pytest.mark.skipif(not NBGRADER.exists() and not os.environ.get("CI"), reason="make clients")
def test_nbgrader_gives_full_partial_and_no_credit(tmp_path):
    def nbgrader(*words):
        path = os.pathsep.join([str(NBGRADER / "bin"), os.environ["PATH"]])  # it runs alembic
        environment = os.environ | {"PYTHONPATH": str(NBGRADER), "PATH": path}
        line = [sys.executable, "-m", "nbgrader", *words]
        done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    solution = answer(f"### BEGIN SOLUTION\n{RIGHT}\n### END SOLUTION", check="")
    cells = cell(solution, "answer", solution=True), cell(TEST_CELL, "test", grade=True, points=5)
    master = nbformat.reads(notebook(IMPORTS, *cells), 4)
    master.metadata.kernelspec = {"name": "python3", "display_name": "Python", "language": "python"}
    write(tmp_path / "source/week1", {"a.ipynb": nbformat.writes(master), "exercises.py": MODULE})
    nbgrader("generate_assignment", "week1")
    for student, (body, _) in ANSWERS.items():
        handed_in = nbformat.read(tmp_path / "release/week1/a.ipynb", 4)
        handed_in.cells[1].source = answer(body, check="")
        write(tmp_path / "submitted" / student / "week1", {"a.ipynb": nbformat.writes(handed_in)})
    nbgrader("autograde", "week1")
    nbgrader("export")
    with open(tmp_path / "grades.csv") as file:
        scores = {row["student_id"]: float(row["score"]) for row in csv.DictReader(file)}
    assert scores == {student: points for student, (_, points) in ANSWERS.items()}
