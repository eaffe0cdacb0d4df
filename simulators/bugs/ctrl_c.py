"""Ctrl-C in a search, which must neither get lost nor leave the user's files half put back.

Python raises `KeyboardInterrupt` in whatever code is running. That may be the code that cleans up
after a run, or a finalizer, whose exceptions Python ignores. So the search also notes the signal.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class CtrlC:
    """The handler of the signal during one search."""

    has_come: bool = False
    must_wait: bool = False

    def __call__(self, *_: object) -> None:
        """Note the signal, and raise unless it must wait. A second one never waits."""
        is_second, self.has_come = self.has_come, True
        if is_second or not self.must_wait:
            raise KeyboardInterrupt


_handler: ContextVar[CtrlC | None] = ContextVar("ctrl_c", default=None)


@contextmanager
def watching() -> Iterator[None]:
    """Handle the signal inside the block, unless the user's program has a handler of its own."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    token = _handler.set(handler := CtrlC())
    try:
        signal.signal(signal.SIGINT, handler)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _handler.reset(token)


@contextmanager
def postponed(must_wait: bool = True) -> Iterator[None]:
    """Make Ctrl-C wait until the block has ended or, with False, let it through again."""
    handler = _handler.get() or CtrlC()
    before, handler.must_wait = handler.must_wait, must_wait
    try:
        check()
        yield
    finally:
        handler.must_wait = before
    check()


def check() -> None:
    """Raise `KeyboardInterrupt` if Ctrl-C has come."""
    if (handler := _handler.get()) and handler.has_come:
        raise KeyboardInterrupt
