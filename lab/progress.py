"""Progress bars, for a terminal or a notebook."""

import os
from time import monotonic
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle
from tqdm import tqdm

from simulators import context
from simulators.units import show_seconds

DELAY = 2.0  # wall seconds before the bar appears


def progress_bar(**options: Any) -> Any:
    """Make a bar with tqdm's options. `TQDM_DISABLE=1` turns it off."""
    kind = _NotebookBar if hasattr(get_ipython(), "kernel") else tqdm
    # tqdm itself reads the variable only when it is imported.
    return kind(disable=bool(os.environ.get("TQDM_DISABLE")), **options)


class _NotebookBar(tqdm):  # type: ignore[misc]
    """A line of text that is updated in place.

    tqdm's own bar for notebooks is a widget, which a saved notebook would show as an error.
    """

    def __init__(self, **options: Any) -> None:
        self._line: Any = None
        super().__init__(ncols=100, ascii=False, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        """Show the line, or replace the one that is on show."""
        text = str(self) if msg is None else msg
        if self._line is None:
            self._line = DisplayHandle()  # type: ignore[no-untyped-call]
            self._line.display({"text/plain": text}, raw=True)
        else:
            self._line.update({"text/plain": text} if text else {}, raw=True)

    def close(self) -> None:
        """Finish the line. tqdm's own `close` would also write a line ending to stderr."""
        if not self.disable and self._line is not None:
            self.display(None if self.leave else "")
        self.disable: bool = True


class BatchBar:
    """The bar of work that consists of many runs, such as a search. Each task starts it anew."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._task = ""

    def __call__(self, task: str, done: int, total: int) -> None:
        if task != self._task:
            if self._bar is not None:
                self._bar.close()
            self._bar = progress_bar(desc=task, total=total, leave=False) if total else None
            self._task = task
        if self._bar is not None:
            self._bar.update(done - self._bar.n)


class ProgressBar:
    """The bar of a run that takes a while. Where a program will end is unknown, so it counts."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._since: float | None = None

    def install(self, *_: object) -> None:
        """Make this the bar that runs in the present context report to."""
        context.progress.set(self)
        context.batch_progress.set(BatchBar())

    def __call__(self, time: float, calls: int, returned: int, ranks: int, done: bool) -> None:
        if done:
            if self._bar is not None:
                self._bar.close()
            self._bar = self._since = None
            return
        self._since = self._since or monotonic()
        if self._bar is None and monotonic() - self._since >= DELAY:
            self._bar = progress_bar(desc="Simulating", unit=" calls", initial=calls, leave=False)
        if self._bar is not None:
            news = f"{show_seconds(time)} simulated, {returned:,} of {ranks:,} ranks done"
            self._bar.set_postfix_str(news, refresh=False)
            self._bar.update(calls - self._bar.n)
