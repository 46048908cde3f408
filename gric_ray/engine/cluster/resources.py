"""Sizes the encoder pool from the cluster, and checks that workers can see the job's paths."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gric_ray.engine.cluster.autoscaling import Resources, possible_workers
from gric_ray.engine.cluster.stalls import fetch
from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.settings import Settings

_MAX_CPU_ACTORS_PER_NODE = 16
_PROCESS_BYTES = 800 << 20


@dataclass(frozen=True)
class Pool:
    """The size of the encoder actor pool, and the resources of each actor.

    It starts with `min_actors`, which fit now, and may grow to `max_actors`. If `requested_actors` is set, the
    autoscaler is asked at once to make room for that many.
    """

    min_actors: int
    max_actors: int
    cpus: int  # per actor
    gpus: float  # per actor
    requested_actors: int = 0

    @property
    def needs(self) -> dict[str, float]:
        """The resource that limits the number of actors, and how much of it each takes."""
        return {"GPU": self.gpus} if self.gpus else {"CPU": self.cpus}

    def capped_at(self, pieces: int) -> "Pool":
        """Cap the pool at one actor for each piece of work."""
        return replace(
            self,
            min_actors=min(self.min_actors, pieces),
            max_actors=min(self.max_actors, pieces),
            requested_actors=min(self.requested_actors, pieces),
        )


@dataclass(frozen=True)
class Cluster:
    """A snapshot of the resources of each live node.

    A `local` cluster cannot grow. For another, `possible` lists the workers that it can scale to, where that is known.
    """

    nodes: tuple[Resources, ...]
    local: bool = False
    possible: tuple[Resources, ...] = ()

    @classmethod
    def now(cls) -> "Cluster":
        nodes, local = tuple(node["Resources"] for node in _nodes()), is_local()
        return cls(nodes, local, () if local else possible_workers())

    def total(self, resource: str) -> int:
        return int(sum(node.get(resource, 0) for node in self.nodes))

    def gpu_share(self, settings: Settings) -> float:
        """Return the fraction of a GPU that each encoder takes, or 0 to encode on CPUs."""
        has_gpus = any(node.get("GPU") for node in (*self.nodes, *self.possible))
        if settings.gpus_per_actor is None:
            return float(has_gpus)
        if settings.gpus_per_actor and not has_gpus and self.local:
            raise InputError("--gpus-per-actor asks for a GPU, and Ray finds none on this machine")
        if settings.gpus_per_actor and self.possible and not has_gpus:
            raise InputError("--gpus-per-actor asks for a GPU, and no node type of this cluster has one")
        return settings.gpus_per_actor

    def plan_pool(self, settings: Settings, *, gpus: float, weight_bytes: int) -> Pool:
        """Choose how many encoder actors to run, and the CPUs of each.

        CPU actors take every core and decode for themselves. GPU actors leave cores to the decoding tasks.
        """
        asked, sizes = settings.actor_range, (self.nodes, self.possible)
        if gpus:
            capacity, largest = (int(sum(node.get("GPU", 0) for node in nodes)) * int(1 / gpus) for nodes in sizes)
            cpus = int(self.total("CPU") >= 4 * max(capacity, 1))
        else:
            working = [node for node in self.nodes if node.get("CPU", 0) >= 1] or [{"CPU": 1}]
            cpus = min(_threads_per_actor(node, weight_bytes) for node in working)
            if asked:
                cpus = max(1, min(self.total("CPU") // asked[1], *(int(node["CPU"]) for node in working)))
            capacity, largest = (sum(int(node.get("CPU", 0)) // cpus for node in nodes) for nodes in sizes)
        capacity = max(capacity, 1)
        if not asked:
            return Pool(capacity, max(capacity, largest), cpus, gpus)
        # Never wait for actors that the cluster has no room for: it may be unable to make any.
        if self.local:
            return Pool(min(asked[0], capacity), min(asked[1], capacity), cpus, gpus)
        return Pool(min(asked[0], capacity), asked[1], cpus, gpus, asked[0] if asked[0] > capacity else 0)


def is_local() -> bool:
    """Tell whether this process started Ray for itself. Any other cluster may gain nodes."""
    node = ray._private.worker.global_worker.node
    return bool(node and node.head)


def _nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def cpu_count() -> int:
    return max(1, int(ray.cluster_resources().get("CPU", 0)))


def max_node_cpus() -> int:
    return max(1, *(int(node["Resources"].get("CPU", 0)) for node in _nodes()))


def on_this_node() -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


def _threads_per_actor(node: Resources, weight_bytes: int) -> int:
    """Choose the threads per CPU actor. One is fastest, as long as every actor's copy of the model fits in memory."""
    cores = int(node["CPU"])
    max_actors = max(
        1, min(_MAX_CPU_ACTORS_PER_NODE, int(node.get("memory", 0) // (_PROCESS_BYTES + 1.5 * weight_bytes)))
    )
    fewest = math.ceil(cores / max_actors)
    return next((n for n in range(fewest, min(2 * fewest, cores) + 1) if cores % n == 0), fewest)


def _missing(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if not os.path.exists(path)]


def require_shared(paths: Sequence[str]) -> None:
    """Raise an error unless every node can see these local paths, as it can with a network mount."""
    local = [path for path in paths if files.is_local(path)]
    here = ray.get_runtime_context().get_node_id()
    nodes = _nodes()
    if not local or (len(nodes) == 1 and nodes[0]["Resources"].get("CPU")):
        return
    check = ray.remote(_missing)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in nodes if node["NodeID"] != here]
    # A head with no CPUs and no workers yet: asking for a CPU brings one up.
    checks = [check.options(num_cpus=0, scheduling_strategy=place) for place in places] or [check.options(num_cpus=1)]
    for missing in fetch([task.remote(local) for task in checks]):
        if missing:
            raise InputError(
                f"{missing[0]} is on the driver's disk, which other nodes of this cluster cannot see; "
                "use a URL such as s3://bucket/folder, or a folder mounted on every node"
            )
