"""Remembers attempts across the death of a worker, so that an image which kills its process is found.

Ray retries a dead task for ever. On a retry, a task tells the ledger about each image before it touches
it. An image that was in hand at two deaths is given up; one death alone may be a lost node.
"""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from gric_ray.errors import GricRayError

DEATHS_TO_BLAME = 2
MOST_BLAMELESS_DEATHS = 8


class Ledger:
    """Runs as an actor beside the driver. Images are known by their stamps."""

    def __init__(self) -> None:
        self._blameless: dict[str, int] = {}
        self._in_hand: dict[str, int | None] = {}
        self._deaths: Counter[int] = Counter()
        self._saved: dict[str, int] = {}
        self._seen: dict[str, int] = {}

    def begin(self, task: str) -> tuple[int, int, set[int]]:
        """Deaths of this task that no image explains (−1 the first time), images already saved, and the killers."""
        suspect = self._in_hand.pop(task, None)
        if suspect is not None:
            self._deaths[suspect] += 1
        self._blameless[task] = 0 if suspect is not None else self._blameless.get(task, -2) + 1
        killers = {stamp for stamp, deaths in self._deaths.items() if deaths >= DEATHS_TO_BLAME}
        return self._blameless[task], self._saved.get(task, 0), killers

    def hold(self, task: str, stamp: int | None) -> None:
        self._in_hand[task] = stamp

    def advance(self, task: str, seen: int, saved: int) -> None:
        self._seen[task], self._saved[task] = seen, saved

    def seen(self) -> int:
        return sum(self._seen.values())


class Attempt:
    """One try at one task, on a worker."""

    is_retry: bool
    saved: int
    killers: set[int]

    def __init__(self, ledger_name: str, task: str) -> None:
        ledger: Any = ray.get_actor(ledger_name)
        self._ledger, self._task, self._told = ledger, task, time.monotonic()
        deaths: int
        deaths, self.saved, self.killers = ray.get(ledger.begin.remote(task))
        if deaths >= MOST_BLAMELESS_DEATHS:
            raise GricRayError("workers keep dying with no image to blame, as when memory is short; lower --actors")
        self.is_retry = deaths >= 0

    @contextmanager
    def holding(self, stamp: int) -> Iterator[None]:
        if self.is_retry:
            ray.get(self._ledger.hold.remote(self._task, stamp))
        try:
            yield
        finally:
            if self.is_retry:
                ray.get(self._ledger.hold.remote(self._task, None))

    def advance(self, seen: int, *, saved: bool) -> None:
        if saved:
            self.saved = seen
        if saved or time.monotonic() - self._told > 1:
            self._told = time.monotonic()
            self._ledger.advance.remote(self._task, seen, self.saved)
