"""Plain Ray tasks, for the stages that are a map or a reduction over stored files."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import ray

from gric_ray.files.spread import Spread, serially
from gric_ray.pipeline.cluster import cpu_count

T = TypeVar("T")
R = TypeVar("R")

FEW_ROWS = 8192  # work on so few is done sooner than a worker has loaded its libraries

_RETRIES = 8
_TASKS_A_CPU = 3


@functools.cache
def as_task(function: Callable[..., Any]) -> Callable[..., Any]:
    """Calling it starts `function` on a worker, and again on another if that one is lost."""
    task: Any = ray.remote(max_retries=_RETRIES)(function)
    return task.remote


def on_workers(action: Callable[[T], R], work: Iterable[T], /) -> Iterator[R]:
    """A `Spread`. Only a few tasks a CPU are under way, so neither the work nor its results pile up."""
    shared, waiting, most = ray.put(action), deque[Any](), _TASKS_A_CPU * cpu_count()
    for piece in work:
        waiting.append(as_task(_apply)(shared, piece))
        if len(waiting) > most:
            yield ray.get(waiting.popleft())
    while waiting:
        yield ray.get(waiting.popleft())


def spread_for(rows: int) -> Spread:
    return serially if rows <= FEW_ROWS else on_workers


def on_a_worker(action: Callable[[], R]) -> R:
    result: R = ray.get(as_task(_call)(action))
    return result


def call_for(rows: int, action: Callable[[], R]) -> R:
    """What an action on many rows loads stays off the driver."""
    return action() if rows <= FEW_ROWS else on_a_worker(action)


def _apply(action: Callable[[T], R], piece: T) -> R:
    return action(piece)


def _call(action: Callable[[], R]) -> R:
    return action()
