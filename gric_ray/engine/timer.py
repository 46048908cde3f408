"""Measures the time spent in each stage."""

import time
from collections import defaultdict
from collections.abc import Iterable


class StageTimer:
    """Adds up seconds by stage: `with timer("decoding"): ...`."""

    def __init__(self, seconds: Iterable[tuple[str, float]] = ()) -> None:
        self.seconds = defaultdict(float, seconds)

    def __call__(self, stage: str) -> "_Lap":
        return _Lap(self.seconds, stage)


class _Lap:
    """Times one block. It is a class because the overhead of `contextmanager` shows when every image is timed."""

    __slots__ = ("_seconds", "_stage", "_start")

    def __init__(self, seconds: dict[str, float], stage: str) -> None:
        self._seconds, self._stage = seconds, stage

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self._seconds[self._stage] += time.perf_counter() - self._start
