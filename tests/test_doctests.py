"""Every example in a docstring runs, and prints what it shows."""

import doctest
import importlib
from pathlib import Path

import numpy as np
import pytest

import lab
import simulators as sim

ROOT = Path(__file__).parents[1]
SUBMODULES = "asynchrony calibration collectives dist errors faults nn optim parallel recovery rpc"
IMPORTED = {"np": np, "sim": sim, "lab": lab, "F": sim.nn.functional}
IMPORTED |= {name: getattr(sim, name) for name in SUBMODULES.split()}


def examples():
    for path in sorted([*ROOT.glob("simulators/**/*.py"), *ROOT.glob("lab/**/*.py")]):
        if ">>> " in path.read_text("utf-8"):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            module = importlib.import_module(name.removesuffix(".__init__"))
            found = doctest.DocTestFinder().find(module, globs=IMPORTED)
            yield from (test for test in found if test.examples)


@pytest.mark.parametrize("example", list(examples()), ids=lambda example: example.name)
def test_the_example_prints_what_it_shows(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    assert not runner.run(example, out=report.append).failed, "".join(report)
