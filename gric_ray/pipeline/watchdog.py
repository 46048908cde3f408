"""Notices a step that never returns."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Self


class Watchdog:
    """Calls a step's `expired` from another thread. If the step holds the interpreter, an alarm ends the process."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._ended = seconds, threading.Event()
        self._step: tuple[float, Callable[[], None]] | None = None

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.rest()
        self._ended.set()

    def time(self, expired: Callable[[], None]) -> None:
        self._step = time.monotonic() + self._seconds, expired
        signal.setitimer(signal.ITIMER_REAL, self._seconds + 5)

    def rest(self) -> None:
        self._step = None
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _watch(self) -> None:
        while not self._ended.wait(min(self._seconds, 1)):
            if (step := self._step) and time.monotonic() > step[0]:
                step[1]()
