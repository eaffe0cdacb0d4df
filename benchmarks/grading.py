"""Grading 100 hand-ins of the tour, twice: `python benchmarks/grading.py`."""

import random
import tempfile
import time
from pathlib import Path

import nbformat
from report import report

from lab import classroom

TOUR = Path(__file__).resolve().parents[1] / "notebooks" / "01-tour.ipynb"
STUDENTS = 100
STUB, SPINS, TYPO = "raise NotImplementedError", "while True: pass", "return ("
AVERAGE = "dist.all_reduce({}, op=dist.ReduceOp.AVG)"
# For each function, a right body and some wrong ones.
BODIES = {
    "step": [
        f"[{AVERAGE.format('p.grad')} for p in model.parameters()]; optimizer.step()",
        "[dist.all_reduce(p.grad) for p in model.parameters()]; optimizer.step()",
        "dist.get_rank() or dist.barrier()",
    ],
    "overall_accuracy": [
        "x = sim.tensor([correct, seen]); dist.all_reduce(x); return x[0] / x[1]",
        f"x = sim.tensor([correct / seen]); {AVERAGE.format('x')}; return x",
    ],
    "average_all": [
        f"x = sim.cat(gradients); {AVERAGE.format('x')}; return x.split([*map(len, gradients)])",
        f"[{AVERAGE.format('x')} for x in gradients]; return gradients",
    ],
}


def hand_in(choose):
    """Of the answers, 60% are right, 30% wrong, 5% blank, 3% no Python, and 2% never end."""
    notebook = nbformat.read(TOUR, 4)
    for cell in notebook.cells:
        for name, (right, *wrong) in BODIES.items():
            if cell.source.startswith(f"def {name}("):
                bodies = right, choose.choice(wrong), STUB, TYPO, SPINS
                [body] = choose.choices(bodies, [60, 30, 5, 3, 2])
                cell.source = cell.source.replace(STUB, body)
    return notebook


def graded(hand_ins, output):
    start = time.perf_counter()
    table = classroom.grade(TOUR, hand_ins, output).table
    return time.perf_counter() - start, table.drop(columns="note")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (hand_ins := Path(scratch, "in")).mkdir()
        for student in range(STUDENTS):
            nbformat.write(hand_in(random.Random(student)), hand_ins / f"s{student}.ipynb")
        (seconds, first), (_, second) = (graded(hand_ins, Path(scratch, x)) for x in "ab")
    assert first.points.nunique() == 4, "the class should have every possible mark"
    report(f"Grading {STUDENTS} hand-ins of the tour", seconds, "s", at_most=180)
    report("Marks that differ the second time", (first != second).sum().sum(), "marks", at_most=0)
