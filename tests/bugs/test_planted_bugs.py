"""Each planted bug passes a plain run, is found and shrunk, and is gone once it is mended."""

import os
import re
import runpy
from pathlib import Path

import pytest

import simulators as sim
from simulators import recovery

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(
    params=[
        each.program.__name__
        for each in runpy.run_path(Path(__file__).with_name("planted_bugs.py"))["PLANTED"]
    ]
)
def planted(request):
    import planted_bugs

    return next(each for each in planted_bugs.PLANTED if each.program.__name__ == request.param)


def test_the_bug_is_found_once_and_its_code_shows_it_again(planted, tmp_path):
    findings = sim.find_bugs(planted.program, planted.world_size, args=(False,), **planted.options)
    assert len(findings) == 1, findings
    [finding] = findings
    assert (finding.undisturbed.error, finding.undisturbed.warnings) == (None, [])
    assert 1 <= len(finding.faults) <= 2
    assert re.search(planted.says, repr(finding), re.DOTALL), finding
    assert not list(tmp_path.iterdir())

    exec(finding.code, variables := {})
    again = variables["run"]
    last = again.attempts[-1] if isinstance(again, recovery.Job) else again
    assert (last.time, last.results) == (finding.run.time, finding.run.results)
    assert repr(again.error) == repr(finding.run.error)


def test_the_mended_program_gives_no_finding(planted):
    options = {"tries": int(os.environ.get("BUG_TRIES", 100))} | planted.options
    findings = sim.find_bugs(planted.program, planted.world_size, args=(True,), **options)
    assert findings == []
    assert findings.tries >= 50
