"""Enforces a time limit on steps that may hang, such as decoding an image."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Self

_GRACE_SECONDS = 10


class Watchdog:
    """Times one step at a time, and calls the step's `expired` from another thread if it overruns.

    If the step holds the GIL, so that the thread cannot run, an alarm signal ends the process.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds, self._ended = seconds, threading.Event()
        self._step: tuple[float, Callable[[], None]] | None = None

    def __enter__(self) -> Self:
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.end_step()
        self._ended.set()
        self._thread.join()

    def start_step(self, expired: Callable[[], None]) -> None:
        """Start timing a step."""
        self._step = time.monotonic() + self._seconds, expired

    def end_step(self) -> None:
        """Stop timing, because the step has finished."""
        self._step = None

    def _watch(self) -> None:
        while True:
            signal.setitimer(signal.ITIMER_REAL, self._seconds + _GRACE_SECONDS)
            if self._ended.wait(min(self._seconds, 1)):
                break
            if (step := self._step) and time.monotonic() > step[0]:
                step[1]()
        signal.setitimer(signal.ITIMER_REAL, 0)
