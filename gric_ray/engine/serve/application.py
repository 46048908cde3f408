"""Builds the Ray Serve application: one ingress, which has all the state, and a pool of encoder replicas."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.engine.cluster.resources import Cluster, Pool
from gric_ray.engine.serve.encoders import Encoders
from gric_ray.engine.serve.listener import Address, listen
from gric_ray.engine.serve.loopback import keep_replica_on_loopback
from gric_ray.engine.serve.replica import EncoderReplica, ReplicaConfig
from gric_ray.errors import InputError
from gric_ray.models.spec_choice import may_use_gpu
from gric_ray.settings import Settings

Application = serve.Application

LOGGING = {"enable_access_log": False}  # a line for each request costs time, and /metrics counts them
STOP_SECONDS = 300  # for the ingress to give its last answers and finish its log

_CPU_THREADS = 4  # of a replica; more would speed up one image less and less
_DECODING_THREADS = 8  # of a replica with a GPU
_IMAGES_PER_THREAD = 4  # of a batch on a CPU
_MIN_REQUESTS_PER_REPLICA = 32  # a router that finds every replica full waits, and they would run dry
_SPARE_REQUESTS = 512  # that the ingress takes beyond its queue, to refuse them or to answer /status


class Gateway(Protocol):
    """What the ingress does, apart from Ray."""

    async def start(self) -> None: ...

    async def answer(self, request: Request) -> Response: ...

    async def close(self) -> None: ...

    def take_notes(self) -> list[str]: ...


class Ingress:
    """Hosts the gateway in a replica. Requests come to its `own_address` if it has one, or else through Ray's proxy."""

    async def __init__(  # type: ignore[misc]
        self, make_gateway: Callable[[Encoders], Gateway], encoders: DeploymentHandle, own_address: Address | None
    ) -> None:
        keep_replica_on_loopback()
        self._gateway = make_gateway(Encoders(encoders))
        await self._gateway.start()
        self._listening = listen(own_address, self._gateway.answer) if own_address else None

    async def __call__(self, request: Request) -> Response:
        return await self._gateway.answer(request)

    async def take_notes(self) -> list[str]:
        return self._gateway.take_notes()

    async def close(self) -> None:
        await self._gateway.close()

    async def __del__(self) -> None:
        """Ray Serve awaits this when it stops the replica, as when the application is deleted."""
        await self._gateway.close()


def build_application(
    make_gateway: Callable[[Encoders], Gateway],
    recorded: EncoderSpec | None,
    settings: Settings,
    *,
    max_queue: int,
    makes_thumbnails: bool,
    own_address: Address | None,
) -> Application:
    """Size the replicas for this cluster, given the encoder that the detector has `recorded`."""
    cluster = Cluster.now()
    pool = plan_replicas(cluster, settings, cluster.gpu_share(settings) if may_use_gpu(settings, recorded) else 0)
    batch_size = settings.batch_size if pool.gpus else _IMAGES_PER_THREAD * pool.cpus
    config = ReplicaConfig(
        recorded, replace(settings, gpus_per_actor=pool.gpus), pool.cpus, batch_size, makes_thumbnails
    )
    count: dict[str, Any] = {"num_replicas": pool.min_actors}
    if pool.min_actors < pool.max_actors:
        bounds = {"min_replicas": pool.min_actors, "max_replicas": pool.max_actors}
        count = {"autoscaling_config": bounds | {"target_ongoing_requests": max(1, min(batch_size, max_queue // 4))}}
    # A failed start is reported after a second try, and a dead replica is replaced within seconds.
    shared: dict[str, Any] = {"max_constructor_retry_count": 2, "health_check_period_s": 1, "logging_config": LOGGING}
    encoders = serve.deployment(
        EncoderReplica,
        name="encoder",
        # On one machine nothing is reserved, so that a fit in the same Ray session finds CPUs.
        ray_actor_options={"num_cpus": 0 if cluster.local else 1 if pool.gpus else pool.cpus, "num_gpus": pool.gpus},
        max_ongoing_requests=max(_MIN_REQUESTS_PER_REPLICA, 2 * batch_size),
        graceful_shutdown_wait_loop_s=0.1,
        **count | shared,
    )
    ingress = serve.deployment(
        Ingress,
        name="ingress",
        # On the head, which is never scaled down, since the ingress has the state.
        ray_actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}},
        max_ongoing_requests=max_queue + _SPARE_REQUESTS,
        max_queued_requests=max_queue,  # while it restarts
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=STOP_SECONDS,
        **shared,
    )
    return ingress.bind(make_gateway, encoders.bind(config), own_address)


def plan_replicas(cluster: Cluster, settings: Settings, gpus: float) -> Pool:
    """Choose how many replicas to run, and the threads of each.

    By default they fill this machine. On a cluster, which others may need too, the default is one.
    """
    cores = max(cluster.total("CPU"), 1)
    capacity = cluster.total("GPU") * int(1 / gpus) if gpus else max(cores // _CPU_THREADS, 1)
    fewest, most = settings.actor_range or ((capacity, capacity) if cluster.local else (1, 1))
    if gpus and cluster.local and fewest > capacity:
        raise InputError(f"this machine's GPUs hold {capacity} of the {fewest} replicas; lower --gpus-per-actor")
    if gpus:
        return Pool(fewest, most, _DECODING_THREADS, gpus)
    if cluster.local:
        return Pool(fewest, most, max(cores // most, 1), 0)
    sizes = [int(node["CPU"]) for node in (*cluster.nodes, *cluster.possible) if node.get("CPU", 0) >= 1]
    share = cores // fewest if cluster.total("CPU") >= fewest else _CPU_THREADS  # else the cluster must grow anyway
    return Pool(fewest, most, min(_CPU_THREADS, share, *sizes), 0)
