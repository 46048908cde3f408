"""Gathers full GPU batches from all the chunks that an actor is working on at once."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_LINGER_SECONDS = 0.5


@dataclass(eq=False)
class _Request(Generic[R]):
    size: int
    results: list[R] = field(default_factory=list)
    seconds: float = 0.0
    error: BaseException | None = None
    done: threading.Event = field(default_factory=threading.Event)


class Batcher(Generic[T, R]):
    """Combines items from concurrent callers into batches, and calls `run` on them in a thread of its own.

    Each call gets a multiple of `size` items, up to `max_items`. A partial batch is run only when all `callers` are
    already waiting, or when nothing more arrives for a while.
    """

    def __init__(self, run: Callable[[list[T]], Sequence[R]], size: int, max_items: int, callers: int) -> None:
        self._run, self._size, self._max_items, self._callers = run, size, max(max_items // size, 1) * size, callers
        self._queue, self._changed, self._waiting = deque[tuple[T, _Request[R]]](), threading.Condition(), 0
        threading.Thread(target=self._serve, daemon=True).start()

    def __call__(self, items: Sequence[T]) -> tuple[list[R], float]:
        """Wait for the results of `items`. Also returns these items' share of the seconds spent in `run`."""
        request = _Request[R](len(items))
        if items:
            with self._changed:
                self._queue.extend((item, request) for item in items)
                self._waiting += 1
                self._changed.notify()
            request.done.wait()
        if request.error:
            raise request.error
        return request.results, request.seconds

    def _serve(self) -> None:
        while True:
            items, requests = zip(*self._take(), strict=True)
            start = time.perf_counter()
            try:
                results = self._run(list(items))
            except BaseException as error:
                self._finish(set(requests), error)
                continue
            each = (time.perf_counter() - start) / len(items)
            for result, request in zip(results, requests, strict=True):
                request.results.append(result)
                request.seconds += each
            del items  # they hold on to their chunks in the object store
            self._finish({request for request in requests if len(request.results) == request.size})

    def _take(self) -> list[tuple[T, _Request[R]]]:
        """Wait until a batch is due, and take it from the queue."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue)
            while len(self._queue) < self._size and self._waiting < self._callers:
                if not self._changed.wait(_LINGER_SECONDS):
                    break
            count = min(len(self._queue) // self._size * self._size, self._max_items) or len(self._queue)
            return [self._queue.popleft() for _ in range(count)]

    def _finish(self, requests: set[_Request[R]], error: BaseException | None = None) -> None:
        with self._changed:
            self._waiting -= len(requests)
            if error:
                self._queue = deque(entry for entry in self._queue if entry[1] not in requests)
        for request in requests:
            request.error = error
            request.done.set()
