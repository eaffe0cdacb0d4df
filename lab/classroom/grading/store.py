"""The marks that have been given, so that grading can be stopped and go on.

They are filed under a digest of all that they depend on. So it is a cache, and not a record: a
change to the hand-in, the lesson, the limits or the lab has the hand-in graded again.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import simulators
from lab.classroom.grading.marking import Marking
from lab.classroom.grading.marks import AnswerMark
from lab.classroom.grading.supervision import ProcessLimits
from simulators import fileio


class MarkStore:
    """The hidden folder `.marks` among the results."""

    def __init__(self, results: Path, limits: ProcessLimits) -> None:
        self.folder = results / ".marks"
        fileio.make_folder(self.folder)
        self._common = hashlib.sha256(repr(limits).encode())
        for package in (Path(__file__).parents[2], Path(simulators.__file__).parent):
            for source in sorted(package.rglob("*.py")):
                self._common.update(source.read_bytes())

    def get(self, job: Marking) -> dict[str, AnswerMark] | None:
        """Return the marks that this job gave before, if they are there and whole."""
        with suppress(OSError, ValueError, TypeError, KeyError):
            stored = json.loads(self._path(job).read_bytes())
            return {name: AnswerMark(**stored[name]) for name in job.tasks}
        return None

    def put(self, job: Marking, marks: dict[str, AnswerMark]) -> None:
        """Keep a job's marks."""
        as_data = {name: asdict(mark) for name, mark in marks.items()}
        fileio.write(self._path(job), json.dumps(as_data).encode())

    def _path(self, job: Marking) -> Path:
        digest = self._common.copy()
        files = {name: hashlib.sha256(data).hexdigest() for name, data in job.files.items()}
        digest.update(json.dumps([job.lesson, job.cells, files], sort_keys=True).encode())
        return self.folder / f"{digest.hexdigest()[:32]}.json"
