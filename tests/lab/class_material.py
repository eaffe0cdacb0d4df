"""A teacher's lesson, and ways to write notebooks, for the tests of `assign` and `grade`."""

import textwrap

import nbformat

MODULE = '''\
"""The exercises of week 1."""
import numpy as np

import simulators as sim
from lab.exercises import exercise
from simulators import dist

NETWORK = sim.Topology.switch(5, bandwidth="100 GB/s", latency="5 us")
SECRET_VALUES = [-3, -9, -4, -1, -7]  # all below zero


def _wrapped(value):
    return np.array([value])


# It takes only one call.
def largest(value):
    x = _wrapped(value)
    dist.all_reduce(x, op=dist.ReduceOp.MAX)
    return x[0]


@exercise("The largest", hint="all_reduce can do more than add.", solution=largest, points=5)
def find_the_largest(attempt):
    def run_on(values):
        attempt.run(lambda rank: attempt.answer(values[rank]), len(values), topology=NETWORK)
        attempt.expect([max(values)] * len(values))

    if attempt.hidden:  # a maximum that starts from zero fails here
        run_on(SECRET_VALUES)
    run_on([3, 9, 4, 1])
    attempt.award(3, "right values")
    attempt.limit_time("16 us")


@exercise("A ring's rounds", hint="It goes round twice.", solution=2 * (4 - 1), points=0.5)
def rounds(attempt):
    attempt.require(isinstance(attempt.answer, int), "Give a whole number.")
    if attempt.hidden:
        attempt.require(attempt.answer == 6, "Count both phases.")
'''
IMPORTS = (
    "import numpy as np\nimport exercises\nimport simulators as sim\nfrom simulators import dist"
)
CHECK, ROUNDS = "exercises.find_the_largest.check(my_largest)", "exercises.rounds.check({})"
RIGHT = "x = np.array([value]); dist.all_reduce(x, op=dist.ReduceOp.MAX); return x[0]"


def answer(body=RIGHT, check=CHECK):
    return f"def my_largest(value):\n{textwrap.indent(body, '    ')}\n\n{check}"


def notebook(*cells):
    """Each cell is code, text if it begins with "# ", or a cell already."""
    new = nbformat.v4
    made = [
        cell
        if not isinstance(cell, str)
        else (new.new_markdown_cell if cell.startswith("# ") else new.new_code_cell)(cell)
        for cell in cells
    ]
    return nbformat.writes(new.new_notebook(cells=made))


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def write_lesson(folder):
    cells = "# Week 1", IMPORTS, answer("raise NotImplementedError"), ROUNDS.format("...")
    return write(folder, {"week1.ipynb": notebook(*cells), "exercises.py": MODULE}) / "week1.ipynb"
