"""Making tries on the workers of a dask cluster."""

import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from simulators.backends.remote import modules, shipping
from simulators.bugs.examiner import Examiner, TryOutcome
from simulators.faults import Fault

_ONE_AT_A_TIME = threading.Lock()  # the threads of a worker share its `sys.modules`


class DaskExaminer:
    """Has the workers do what `Examiner.examine` does. Each makes the undisturbed run by itself."""

    def __init__(self, examiner: Examiner, client: Any) -> None:
        fresh = Examiner(examiner.subject, examiner.expect, examiner.compares_prints)
        try:
            job = shipping.dump(fresh).data
        except Exception as error:
            raise TypeError(
                f"The program cannot be sent to the workers ({error}). Make files, locks and "
                "clients inside it, or leave client= out."
            ) from error
        self._client, [self._job] = client, client.scatter([job], hash=False)

    def examine_all(self, tries: Sequence[Sequence[Fault]]) -> Iterator[TryOutcome]:
        """Yield the outcome of each try, in order."""
        submit = self._client.submit
        futures = [submit(_examine, self._job, shipping.dump(x).data, pure=False) for x in tries]
        try:
            for future in futures:
                yield future.result()
        finally:
            self._client.cancel(futures)


def _examine(job: bytes, faults: bytes) -> TryOutcome:
    with _ONE_AT_A_TIME:
        examiner, users_modules = _begun(job)
        with users_modules.installed():
            return examiner.examine(shipping.load(faults)[0])


@lru_cache(maxsize=1)
def _begun(job: bytes) -> tuple[Examiner, modules.Modules]:
    examiner, _, users_modules = shipping.load(job)
    with users_modules.installed():
        examiner.begin()
    return examiner, users_modules
