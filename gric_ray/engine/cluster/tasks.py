"""Plain Ray tasks, for the stages that are a map or a reduction over stored files."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import ray

from gric_ray.engine.cluster import worker_warnings
from gric_ray.engine.cluster.resources import cpu_count
from gric_ray.engine.cluster.stalls import fetch
from gric_ray.io.parallel import ParallelMap, serially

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


def map_on_workers(action: Callable[[T], R], work: Iterable[T], /) -> Iterator[R]:
    """A `ParallelMap`. Only a few tasks a CPU are under way, so neither the work nor its results pile up."""
    shared, waiting, most = ray.put(action), deque[Any](), _TASKS_A_CPU * cpu_count()
    for piece in work:
        waiting.append(as_task(_apply)(shared, piece))
        if len(waiting) > most:
            yield _result(waiting.popleft())
    while waiting:
        yield _result(waiting.popleft())


def map_for(rows: int) -> ParallelMap:
    return serially if rows <= FEW_ROWS else map_on_workers


def run_on_worker(action: Callable[[], R], *, gpus: float = 0, alone: bool = False) -> R:
    """With a share of a GPU, or `alone`, the process ends afterwards, which frees a model's memory."""
    start = as_task(_call)
    if gpus or alone:
        start = ray.remote(num_gpus=gpus, max_calls=1, max_retries=_RETRIES)(_call).remote
    result: R = _result(start(action))
    return result


def wait_for_a_worker(*, gpus: float = 0) -> None:
    """Asking brings a node up, where the cluster has none that will do."""
    needs = {"CPU": 1.0} | ({"GPU": gpus} if gpus else {})
    if any(ray.available_resources().get(kind, 0) < amount for kind, amount in needs.items()):
        task: Any = ray.remote(num_gpus=gpus)(_call)
        fetch([task.remote(int)], needs)


def run_for(rows: int, action: Callable[[], R]) -> R:
    """What an action on many rows loads stays off the driver."""
    return action() if rows <= FEW_ROWS else run_on_worker(action)


def _apply(action: Callable[[T], R], piece: T) -> tuple[R, list[str]]:
    return _call(functools.partial(action, piece))


def _call(action: Callable[[], R]) -> tuple[R, list[str]]:
    worker_warnings.listen()
    return action(), worker_warnings.collect()


def _result(task: Any) -> Any:
    ((result, heard),) = fetch([task])
    worker_warnings.tell(*heard)
    return result
