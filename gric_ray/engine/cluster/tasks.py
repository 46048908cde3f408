"""Runs functions as plain Ray tasks, for the stages that map or reduce over stored files."""

import ctypes
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import pyarrow as pa
import ray

from gric_ray.engine.cluster import worker_warnings
from gric_ray.engine.cluster.resources import cpu_count
from gric_ray.engine.cluster.stalls import fetch
from gric_ray.io.parallel import ParallelMap, serially

T = TypeVar("T")
R = TypeVar("R")

MAX_DRIVER_ROWS = 8192  # the driver finishes this many before a worker would have imported its libraries

_RETRIES = 8
_TASKS_PER_CPU = 3

_is_kept_here = ContextVar("is_kept_here", default=False)


@functools.cache
def as_task(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that a call submits it as a Ray task, which is retried if its worker is lost."""
    task: Any = ray.remote(max_retries=_RETRIES)(function)
    return task.remote


def map_on_workers(action: Callable[[T], R], work: Iterable[T], /) -> Iterator[R]:
    """Run a `ParallelMap` on the cluster. Only a few tasks per CPU are in flight, so nothing piles up in memory."""
    shared, waiting, max_in_flight = ray.put(action), deque[Any](), _TASKS_PER_CPU * cpu_count()
    for piece in work:
        waiting.append(as_task(_apply)(shared, piece))
        if len(waiting) > max_in_flight:
            yield _fetch_result(waiting.popleft())
    while waiting:
        yield _fetch_result(waiting.popleft())


def parallel_map_for(rows: int) -> ParallelMap:
    """Choose a `ParallelMap` for this many rows: serial for a few, and on the cluster otherwise."""
    return serially if _runs_here(rows) else map_on_workers


def run_on_worker(action: Callable[[], R], *, gpus: float = 0, alone: bool = False) -> R:
    """Run `action` on a worker and return its result.

    With `gpus` or `alone`, the worker's process ends afterwards, which frees a model's memory.
    """
    start = as_task(_call)
    if gpus or alone:
        start = ray.remote(num_gpus=gpus, max_calls=1, max_retries=_RETRIES)(_call).remote
    result: R = _fetch_result(start(action))
    return result


def wait_for_a_worker(*, gpus: float = 0) -> None:
    """Wait for a node with a free CPU and `gpus`. The request makes an autoscaler start one if there is none."""
    needs = {"CPU": 1.0} | ({"GPU": gpus} if gpus else {})
    if any(ray.available_resources().get(kind, 0) < amount for kind, amount in needs.items()):
        task: Any = ray.remote(num_gpus=gpus)(_call)
        fetch([task.remote(int)], needs)


def run_here_or_on_worker(rows: int, action: Callable[[], R]) -> R:
    """Run `action` here if it covers few rows, and otherwise on a worker, to keep the driver's memory small."""
    return action() if _runs_here(rows) else run_on_worker(action)


@contextmanager
def in_this_process() -> Iterator[None]:
    """Keep the steps that choose their place in this process, however many rows they have. The block needs no Ray."""
    token = _is_kept_here.set(True)
    try:
        yield
    finally:
        _is_kept_here.reset(token)


def _runs_here(rows: int) -> bool:
    return rows <= MAX_DRIVER_ROWS or _is_kept_here.get()


def _apply(action: Callable[[T], R], piece: T) -> tuple[R, list[str]]:
    return _call(functools.partial(action, piece))


def _call(action: Callable[[], R]) -> tuple[R, list[str]]:
    """Run `action`, and return its result with the warnings that it raised."""
    worker_warnings.start_capture()
    result = action()
    _release_free_memory()
    return result, worker_warnings.collect()


def _release_free_memory() -> None:
    """Give back what Arrow and glibc hold for reuse, or a worker's tasks would pile their peaks on one another."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _fetch_result(task: Any) -> Any:
    ((result, warnings),) = fetch([task])
    worker_warnings.report(*warnings)
    return result
