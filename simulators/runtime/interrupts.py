"""Getting control back from ranks that do not want to give it: Ctrl-C, a spin, a bare `except:`."""

import _thread
import ctypes
import math
import signal
import sys
import threading
from types import FrameType
from typing import Any, Self

from greenlet import getcurrent, greenlet

POLITE_ATTEMPTS, ATTEMPTS = 8, 64
GRACE = 0.25  # wall seconds that a rank has to clean up once time has run out

_abandoned: list[greenlet] = []  # kept, because collecting a greenlet would run it again


class OutOfTime(BaseException):
    """The run's wall_timeout has passed."""


class Unwind(BaseException):
    """The run is over. This is raised in each parked rank so that its `finally` blocks run."""

    again_after: int | None = None

    def raise_again_later(self) -> None:
        """Raise once more, `again_after` lines on, if that is set. A rank calls this as it wakes.

        Since Python 3.12, tracing takes hold only of the frames that are running when it starts.
        """
        if (lines := self.again_after) is None:
            return

        def trace(_: FrameType, event: str, __: object) -> Any:
            nonlocal lines
            assert lines is not None
            if event == "line" and (lines := lines - 1) < 0:
                raise Unwind
            return trace

        frame = sys._getframe(1).f_back
        while frame:
            frame.f_trace, frame = trace, frame.f_back
        sys.settrace(lambda *_: None)


class Interrupter:
    """While active, Ctrl-C and the wall timeout are raised in the engine, past the running rank.

    Only the main thread has signals. On any other, the timeout is raised in whatever is running.
    A Ctrl-C that comes while `only_in_ranks` protects the engine is dropped, or with `keeps_ctrl_c`
    is raised when the block ends.
    """

    def __init__(self, wall_timeout: float = math.inf, keeps_ctrl_c: bool = False) -> None:
        self._limit, self._keeps_ctrl_c = wall_timeout, keeps_ctrl_c
        self._hub, self._thread = getcurrent(), threading.get_ident()
        self._signals = threading.current_thread() is threading.main_thread()
        self._done = threading.Event()
        self._timers: list[threading.Thread] = []
        self._rang = self._is_pending = False
        self._previous: Any = None
        self.only_in_ranks = True  # until the engine is ready to be interrupted

    def __enter__(self) -> Self:
        if self._signals:
            self._previous = signal.signal(signal.SIGINT, self._on_signal)
        self.ring_after(self._limit)
        return self

    def __exit__(self, *_: object) -> None:
        self.only_in_ranks = True
        self._done.set()
        for timer in self._timers:
            timer.join()
        if self._signals:
            signal.signal(signal.SIGINT, self._previous or signal.SIG_DFL)
        if self._is_pending:  # Ctrl-C came while the engine could not be interrupted
            signal.raise_signal(signal.SIGINT)

    def ring_after(self, delay: float) -> None:
        """Raise `OutOfTime` then, and again and again for as long as a rank ignores it."""
        if math.isinf(delay):
            return
        timer = threading.Thread(target=self._ring, args=(delay,), daemon=True, name="wall_timeout")
        timer.start()
        self._timers.append(timer)

    def _ring(self, delay: float) -> None:
        while not self._done.wait(min(delay, threading.TIMEOUT_MAX)):
            self._rang, delay = True, GRACE
            if not self._signals:
                self._ring_other_thread()
            elif hasattr(signal, "pthread_kill"):
                signal.pthread_kill(self._thread, signal.SIGINT)  # this also ends a sleep
            else:
                _thread.interrupt_main()

    def _ring_other_thread(self) -> None:
        hub_is_parked = self._hub.gr_frame is not None
        if hub_is_parked or not self.only_in_ranks:
            thread, error = ctypes.c_ulong(self._thread), ctypes.py_object(OutOfTime)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        rang, self._rang = self._rang, False
        if self.only_in_ranks and getcurrent() is self._hub:
            self._is_pending |= self._keeps_ctrl_c and not rang
            return
        try:
            if rang:
                raise OutOfTime
            if self._previous is not signal.SIG_IGN:
                (self._previous if callable(self._previous) else signal.default_int_handler)(
                    number, frame
                )
        except BaseException as error:
            try:
                self._hub.throw(error.with_traceback(None))
            except Unwind as unwinding:
                unwinding.raise_again_later()
                raise


def unwind(rank: greenlet) -> None:
    """End a parked rank from the inside. It may park again in `finally`, and is unwound again.

    One that catches everything in a loop would go round for ever. So later attempts also raise
    from a trace function, each a line later than the last, until one lands outside the `try`.
    """
    tracer = sys.gettrace()
    attempt = 0
    while rank and attempt < ATTEMPTS:
        unwinding = Unwind()
        if attempt >= POLITE_ATTEMPTS:
            unwinding.again_after = attempt - POLITE_ATTEMPTS
        attempt += 1
        try:
            rank.throw(unwinding)
        except (OutOfTime, KeyboardInterrupt):  # it spins instead of leaving
            attempt = max(attempt, POLITE_ATTEMPTS)
        except BaseException:  # `Unwind` itself, or a consequence of it
            pass
        finally:
            sys.settrace(tracer)
    if rank:
        _abandoned.append(rank)
