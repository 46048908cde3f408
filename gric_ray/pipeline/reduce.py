"""A distributed reduction over stored embeddings: tasks summarise their own files, and merge in a tree."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray

from gric_ray.fitting.rows import Batch, T
from gric_ray.pipeline.cluster import cpu_count
from gric_ray.storage.embeddings import EmbeddingFiles, Part

FAN_IN = 8

_RETRIES = 8
_FEWEST_ROWS_A_TASK = 8192


@functools.cache
def as_task(function: Callable[..., Any]) -> Callable[..., Any]:
    """Calling it starts `function` on a worker, and again on another if that one is lost."""
    task: Any = ray.remote(max_retries=_RETRIES)(function)
    return task.remote


def divide(embeddings: EmbeddingFiles, rows_each: int) -> list[EmbeddingFiles]:
    shares: dict[int, list[Part]] = {}
    rows = 0
    for part in embeddings.parts:
        shares.setdefault(rows // rows_each, []).append(part)
        rows += part.rows
    return [replace(embeddings, parts=parts) for parts in shares.values()] or [embeddings]


@dataclass(frozen=True)
class Distributed:
    embeddings: EmbeddingFiles

    def reduce(self, summarise: Callable[[Batch], T], merge: Callable[[T, T], T], *, features: bool = True) -> T:
        shares = divide(self.embeddings, max(_FEWEST_ROWS_A_TASK, math.ceil(self.embeddings.rows / (2 * cpu_count()))))
        in_worker = ray.get_runtime_context().worker.mode == ray.WORKER_MODE
        if len(shares) == 1 and (in_worker or not features):
            return shares[0].reduce(summarise, merge, features=features)
        task, shared = as_task(_summarise), ray.put(summarise)
        return merge_in_tree([task(share, shared, merge, features) for share in shares], merge)


def merge_in_tree(partials: Sequence[Any], merge: Callable[[T, T], T]) -> T:
    """A partial is megabytes, so no one process takes in more than a few."""
    while len(partials) > FAN_IN:
        partials = [as_task(_merge)(merge, *partials[at : at + FAN_IN]) for at in range(0, len(partials), FAN_IN)]
    return functools.reduce(merge, ray.get(list(partials)))


def _summarise(share: EmbeddingFiles, summarise: Callable[[Batch], T], merge: Callable[[T, T], T], features: bool) -> T:
    return share.reduce(summarise, merge, features=features)


def _merge(merge: Callable[[T, T], T], *partials: T) -> T:
    return functools.reduce(merge, partials)
