"""The solutions of the lessons do not depend on luck."""

import importlib
import os
import pkgutil
from types import SimpleNamespace

import pytest

import simulators as sim
from lab import exercises
from lab.exercises import staleness

pytestmark = pytest.mark.slow

TRIES = int(os.environ.get("BUG_TRIES", 8))
MODULES = [
    importlib.import_module(f"{exercises.__name__}.{module.name}")
    for module in pkgutil.iter_modules(exercises.__path__)
]
EXERCISES = {
    f"{module.__name__.rpartition('.')[2]}.{name}": value
    for module in MODULES
    for name, value in vars(module).items()
    if isinstance(value, exercises.Exercise)
}
MEANT_TO_DEPEND_ON_ORDER = {"staleness.be_the_server"}  # each has a test of its own below


class Searched(BaseException):
    """Ends a check, once its first run that communicates has been searched."""


def test_no_solution_gives_a_finding(monkeypatch, tmp_path):
    def run_and_search(attempt, program, world_size, **options):
        run = plain_run(attempt, program, world_size, **options)
        if run.record.calls and world_size > 1 and not options.keys() & {"fold", "faults"}:
            raise Searched(sim.find_bugs(program, world_size, tries=TRIES, **options))
        return run

    def stop(*args, **options):
        raise Searched(None)

    plain_run = exercises.Attempt.run
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(exercises.Attempt, "run", run_and_search)
    monkeypatch.setattr(exercises.Attempt, "run_pytorch", stop)  # which takes seconds for each try
    monkeypatch.setattr(exercises.Attempt, "find_bugs", stop)  # such a checker sees to it itself
    searches = {}
    for name in sorted(EXERCISES.keys() - MEANT_TO_DEPEND_ON_ORDER):
        try:
            EXERCISES[name].check(EXERCISES[name].solution)
        except Searched as searched:
            if (findings := searched.args[0]) is not None:
                searches[name] = findings
    assert not any(searches.values()), "\n\n".join(f"{k}:\n{v}" for k, v in searches.items() if v)
    assert sum(each.tries > 0 for each in searches.values()) >= 30  # the rest do not communicate


def test_the_asynchronous_server_answers_rightly_in_whatever_order_the_pushes_come():
    def require(condition, message):
        assert condition, message

    def expect(run):
        pushes = [iter(each) for each in run.results]
        arrivals = [call for call in run.record.calls if (call.rank, call.op) == (0, "recv")]
        staleness._replay(
            SimpleNamespace(require=require), [next(pushes[x.peer]) for x in arrivals]
        )

    findings = sim.find_bugs(staleness._train, 4, args=(staleness.serve,), expect=expect, tries=40)
    assert not findings, str(findings)
