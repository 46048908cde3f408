"""Notices a step that never returns."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Self

_GRACE_SECONDS = 10


class Watchdog:
    """Calls a step's `expired` from another thread. If the step holds the interpreter, an alarm ends the process."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._ended = seconds, threading.Event()
        self._step: tuple[float, Callable[[], None]] | None = None

    def __enter__(self) -> Self:
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.rest()
        self._ended.set()
        self._thread.join()

    def time(self, expired: Callable[[], None]) -> None:
        self._step = time.monotonic() + self._seconds, expired

    def rest(self) -> None:
        self._step = None

    def _watch(self) -> None:
        while True:
            signal.setitimer(signal.ITIMER_REAL, self._seconds + _GRACE_SECONDS)
            if self._ended.wait(min(self._seconds, 1)):
                break
            if (step := self._step) and time.monotonic() > step[0]:
                step[1]()
        signal.setitimer(signal.ITIMER_REAL, 0)
