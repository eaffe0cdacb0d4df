"""Which statements an answer needs. Those marked with ! must run, and the others must not."""

import pytest

from lab.classroom.code.cells import Cell
from lab.classroom.code.slicing import Slicer
from lab.classroom.code.statements import ParsedCode, names_in

CASES = [
    ["!import sim", "import lab", "run = sim.run(1)", "lab.show(run)", "!def f(): sim.y()"],
    ["!import sim", "def demo(): sim.x()", "sim.run(demo)", "!def f(): sim.y()"],
    ["f = heavy()", "!f = 2"],
    ["!f = 1", "!f += 1"],
    ["!f = 1", "!if x: f = 2"],
    ["!def f(): return g()", "!def g(): return N", "N = 1", "!N = 2"],
    ["!N = 1", "!a = N", "!N = 2", "!f = lambda: a + N"],
    ["def g(x): return x", "x = slow()", "!def f(x): return [g for g in x]"],
    ["!f = {}", "!f['a'] = 1", "!fill(f)", "other = 3"],
    ["!a = []", "!b = a", "!b.append(1)", "!f = a"],
    ["!f = 0", "!def bump():\n global f\n f += 1", "!bump()"],
    ["!N = 4", "demo(N)", "!f = N"],
    ["!import numpy as np", "!np.random.seed(1)", "print(np.pi)", "!f = np.random.rand()"],
    ["!import sys", "!sys.path.append('x')", "!from m import *", "!f = g"],
    ["!import sys", "!if 'x' not in sys.path: sys.path.append('x')", "!from m import f"],
    ["!try:\n from m import *\nexcept ImportError:\n pass", "!f = g"],
    ["!from typing import ClassVar", "!class f:\n seen: ClassVar = []"],
    ["!class f: pass", "!def g(): pass", "!setattr(f, 'g', g)"],
    ["!class f: pass", "!def set_up(): f.size = 3", "!set_up()"],
    ["!def f(): pass", "!@f.register\ndef g(): pass", "@f\ndef h(): pass"],
    ["!class f: pass", "!f.size = 3"],
    ["!table = {}", "!def register(g): table[0] = g", "!@register\ndef g(): pass", "!f = table"],
    ["!layout = Layout()", "other.check(layout)", "!f = layout"],
]


@pytest.mark.parametrize("cells", CASES, ids=" | ".join)
def test_an_answer_needs_just_the_marked_statements(cells):
    sources = [cell.removeprefix("!") for cell in [*cells, "ex.check(f)", "f = None"]]
    program = ParsedCode([Cell("cell", source) for source in sources])
    check = program.checks[-1]
    needed = Slicer(program).needed(names_in(check.answer), check.at)
    assert [sources[at] for at in needed] == [cell[1:] for cell in cells if cell[0] == "!"]
