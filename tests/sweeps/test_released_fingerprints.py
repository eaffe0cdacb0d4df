"""A stored point is found by a fingerprint, which takes in the library's objects that it uses.

So moving or renaming one of those would lose people's results. The fixture has the fingerprints
that the first release gave to each public name and to some objects, and must never be rewritten.
"""

import json
import sys
from pathlib import Path

import pytest
from public_api import public_objects

import lab
import simulators as sim
from lab.sweeps.fingerprint import fingerprint

FIXTURE = Path(__file__).parents[1] / "fixtures/fingerprints-v1.json"


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="they differ between Pythons")
def test_the_librarys_objects_keep_their_fingerprints():
    public_objects()  # imports every public module
    changed = []
    for expression, released in json.loads(FIXTURE.read_text()).items():
        sim.manual_seed(0)
        if fingerprint([eval(expression, {"sim": sim, "lab": lab})]) != released:
            changed.append(expression)
    assert changed == []


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="they differ between Pythons")
def test_an_exercise_and_a_verdict_keep_theirs():
    made = lab.exercises.exercise("A", hint="B", solution=1)(print)
    assert fingerprint([made]) == "8454644cf997683d34aa"
    assert fingerprint([lab.exercises.Verdict("A", "passed", "")]) == "cbe23cb3d2e4196e823b"


def test_a_later_attribute_counts_once_it_is_set():
    table = sim.nn.Embedding(2, 2)
    dense, table.sparse = fingerprint(table), True
    assert fingerprint(table) != dense
