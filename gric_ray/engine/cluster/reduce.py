"""Runs a map-reduce over stored embeddings: tasks summarise their own files, and the summaries merge in a tree."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from gric_ray.data.embeddings.stored import EmbeddingFiles, divide
from gric_ray.data.rows import Batch, T
from gric_ray.engine.cluster.resources import cpu_count
from gric_ray.engine.cluster.stalls import fetch
from gric_ray.engine.cluster.tasks import MAX_DRIVER_ROWS, as_task

FAN_IN = 8


@dataclass(frozen=True)
class DistributedRows:
    """Stored embeddings as `Rows` that are reduced on the cluster, or in this process if there are few."""

    embeddings: EmbeddingFiles
    min_rows_per_task: int = MAX_DRIVER_ROWS  # per task
    fan_in: int = FAN_IN

    def reduce(self, summarise: Callable[[Batch], T], merge: Callable[[T, T], T], *, features: bool = True) -> T:
        if self.embeddings.rows <= self.min_rows_per_task:
            return self.embeddings.reduce(summarise, merge, features=features)
        partitions = divide(
            self.embeddings, max(self.min_rows_per_task, math.ceil(self.embeddings.rows / (2 * cpu_count())))
        )
        task, shared = as_task(_summarise), ray.put(summarise)
        return merge_in_tree([task(partition, shared, merge, features) for partition in partitions], merge, self.fan_in)


def merge_in_tree(partials: Sequence[Any], merge: Callable[[T, T], T], fan_in: int = FAN_IN) -> T:
    """Merge the results of tasks, `fan_in` at a time. Each is megabytes, so no process should fetch them all."""
    while len(partials) > fan_in:
        partials = [as_task(_merge)(merge, *partials[at : at + fan_in]) for at in range(0, len(partials), fan_in)]
    return functools.reduce(merge, fetch(partials))


def _summarise(
    partition: EmbeddingFiles, summarise: Callable[[Batch], T], merge: Callable[[T, T], T], features: bool
) -> T:
    return partition.reduce(summarise, merge, features=features)


def _merge(merge: Callable[[T, T], T], *partials: T) -> T:
    return functools.reduce(merge, partials)
