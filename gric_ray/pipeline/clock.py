"""Where the time went."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Clock:
    def __init__(self, seconds: Iterable[tuple[str, float]] = ()) -> None:
        self.seconds = defaultdict(float, seconds)

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[stage] += time.perf_counter() - start
