"""Finding and shrinking the bugs that the tests plant: `python benchmarks/bugs.py`."""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

from report import report

import simulators as sim

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "bugs"))
from planted_bugs import PLANTED


def seconds(bug):
    """Time the whole search, with the tries that come after the finding."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        start = time.perf_counter()
        [finding] = sim.find_bugs(bug.program, bug.world_size, args=(False,), **bug.options)
        assert 1 <= len(finding.faults) <= 2
        return time.perf_counter() - start


if __name__ == "__main__":
    median = statistics.median(map(seconds, PLANTED))
    report(
        f"Finding and shrinking a planted bug, median of {len(PLANTED)}", median, "s", at_most=10
    )
