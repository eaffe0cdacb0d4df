"""The solutions of the lessons do not depend on luck."""

import importlib
import pkgutil

import pytest

import simulators as sim
from lab import exercises

pytestmark = pytest.mark.slow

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
MEANT_TO_DEPEND_ON_TIME = set()


class Searched(BaseException):
    """Ends a check, once its first run that communicates has been searched."""


@pytest.mark.parametrize("name", sorted(EXERCISES.keys() - MEANT_TO_DEPEND_ON_TIME))
def test_a_solution_gives_no_finding(name, monkeypatch, tmp_path):
    def run_and_search(attempt, program, world_size, **options):
        run = plain_run(attempt, program, world_size, **options)
        if run.record.calls and world_size > 1 and not options.keys() & {"fold", "faults"}:
            raise Searched(sim.find_bugs(program, world_size, tries=8, **options))
        return run

    def stop(*args, **options):
        raise Searched([])

    plain_run = exercises.Attempt.run
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(exercises.Attempt, "run", run_and_search)
    monkeypatch.setattr(exercises.Attempt, "run_pytorch", stop)  # which takes seconds for each try
    monkeypatch.setattr(exercises.Attempt, "find_bugs", stop)  # such a checker sees to it itself
    findings = []
    try:
        EXERCISES[name].check(EXERCISES[name].solution)
    except Searched as searched:
        [findings] = searched.args
    assert not findings, str(findings)
