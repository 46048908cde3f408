"""Builds and runs an encoding pass: one streaming Ray Data plan over the unfinished shards of all sets."""

import contextlib
import logging
import math
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import ray
import ray.data

from gric_ray.data.sources.kinds import CONTAINERS
from gric_ray.engine.cluster import resources
from gric_ray.engine.cluster.fast_start import quick_scheduling, without_data_services
from gric_ray.engine.cluster.session import is_own_session
from gric_ray.engine.cluster.stalls import Stall
from gric_ray.engine.cluster.tasks import MAX_DRIVER_ROWS
from gric_ray.engine.encode.actor import EncodingActor, actor_options
from gric_ray.engine.encode.attempts import Totals, running_tracker
from gric_ray.engine.encode.chunks import decode_chunk, encode_chunk
from gric_ray.engine.encode.config import EncodingConfig
from gric_ray.engine.encode.monitor import monitored
from gric_ray.engine.encode.sink import ShardSink
from gric_ray.engine.encode.source import CHUNK_DATA_BYTES, Chunking, ShardSource, chunks_of
from gric_ray.engine.encode.targets import ShardTask
from gric_ray.models.devices import CPU
from gric_ray.results.lease import Lease

_CHUNK_PIXEL_BYTES = 40 << 20
_MAX_CHUNK_IMAGES, _MAX_CHUNK_IMAGES_WITH_PATCHES = 4096, 64
_MAX_WRITES = 50_000  # the driver keeps a record of each write task
_MAX_BUNDLE = 4  # small shards that share a read or write task
# Tasks that held no CPU would also land on a head that is meant to do nothing. Actors and decoders leave this much.
_LIGHT_TASK_CPUS = 0.05


@dataclass(frozen=True)
class EncodingPass:
    """The outcome of an encoding pass: its totals, and the pool and device that it ran on."""

    totals: Totals
    pool: resources.Pool
    requested_at: float
    device: str

    def summary(self, images: int) -> dict[str, Any]:
        """Summarise the pass's speed and bottleneck for run.json."""
        totals, pool = self.totals, self.pool
        started, actors = min(totals.started, time.time()), min(max(totals.encoders, 1), pool.max_actors)
        decoders = max(resources.cpu_count() - actors * pool.cpus, 1) if pool.gpus else actors
        load = {stage: totals.seconds[stage] / decoders for stage in ("reading", "decoding")}
        load["model"] = totals.seconds["model"] / actors
        return {
            "images": images,
            "actors": actors,
            "device": "cpu" if self.device == CPU else "gpu",
            "started_at": started,
            "start_up_seconds": started - self.requested_at,
            "images_per_second": totals.images / max(totals.finished - started, 1e-6),
            "worker_seconds": dict(totals.seconds),
            "limit": max(load, key=load.__getitem__),
        }


def run_pass(
    work: Sequence[ShardTask],
    listed_images: int,
    encoding: EncodingConfig,
    max_failures: Mapping[str, float],
    lease: Lease,
) -> EncodingPass:
    """Read, embed and store the pending images of `work`, `listed_images` of which are in listed shards.

    The pass ends early if a set has more failures than `max_failures`, or if an image needs a new intensity window.
    """
    estimated_images, unlisted, pool = work[0].images_left, sum(bool(a.shard.unlisted) for a in work), encoding.pool()
    chunking = _chunking(encoding, pool, estimated_images)
    chunks = max(len(work), math.ceil(estimated_images / min(chunking.smallest, chunking.largest)))
    if not unlisted:
        pool = pool.capped_at(chunks)
    has_containers = any(task.target.kind in CONTAINERS for task in work)
    decoders = max(pool.max_actors, resources.cpu_count() // 2) if pool.gpus else pool.max_actors
    readers = math.ceil(decoders / (2 if has_containers else 32))
    bundle = _bundle(len(work), estimated_images, chunking, readers) if pool.gpus else 1
    chunk_bytes = _CHUNK_PIXEL_BYTES if pool.gpus else CHUNK_DATA_BYTES if has_containers else 1 << 20
    requested_at = time.time()

    with running_tracker() as tracker, _data_context((24 if pool.gpus else 8) * decoders * chunk_bytes, pool):
        if (
            estimated_images <= MAX_DRIVER_ROWS and not has_containers
        ):  # a short listing is not worth starting a read task for
            dataset = ray.data.from_blocks(list(chunks_of(work, chunking, encoding.settings.max_bytes)))
        else:
            source = ShardSource(work, chunking, encoding.settings.max_bytes, tracker, bundle)
            compute = ray.data.TaskPoolStrategy(size=readers)
            dataset = ray.data.read_datasource(
                source, override_num_blocks=len(source.tasks), compute=compute, num_cpus=_LIGHT_TASK_CPUS
            )
        if pool.gpus:
            dataset = dataset.map_batches(
                decode_chunk,
                fn_args=[encoding.decoder, tracker],
                batch_size=1,
                batch_format="pyarrow",
                num_cpus=_minus_light_tasks(1),
            )
        dataset = dataset.map_batches(
            EncodingActor,
            fn_constructor_args=[
                encoding.starter(pool, estimated_images),
                encoding.decoder,
                partial(encode_chunk, tracker),
                encoding.gpu_batch_size(pool),
            ],
            batch_size=1,
            # With few chunks, the first actor to be ready would queue another's share.
            **actor_options(pool, _minus_light_tasks(pool.cpus), queues=chunks > 2 * pool.max_actors),
        )
        stores = {task.target.name: task.target.store for task in work}
        chunks_per_write = max(bundle, math.ceil(estimated_images / chunking.largest / _MAX_WRITES))
        sink = ShardSink(stores, max_failures, lease, tracker, chunks_per_write)
        with monitored(tracker, pool, listed_images, unlisted):
            dataset.write_datasink(
                sink, ray_remote_args={"num_cpus": _LIGHT_TASK_CPUS}, concurrency=math.ceil(decoders / 2)
            )
        return EncodingPass(ray.get(tracker.totals.remote()), pool, requested_at, encoding.device)


def _minus_light_tasks(cpus: int) -> float:
    """Reduce a CPU request slightly, so that read and write tasks fit beside it."""
    return max(cpus - 2 * _LIGHT_TASK_CPUS, 0)


def _bundle(shards: int, images: int, chunking: Chunking, readers: int) -> int:
    """Choose how many shards share a read or write task, which costs as much as decoding dozens of small images.

    They add up to at most one full chunk, and each reader keeps several tasks.
    """
    return max(min(_MAX_BUNDLE, chunking.largest * shards // max(images, 1), shards // (8 * readers)), 1)


def _chunking(encoding: EncodingConfig, pool: resources.Pool, images: int) -> Chunking:
    """Choose chunk sizes that are large enough to amortise their overhead, and small enough to be stored in seconds.

    The model's time per image is taken to be proportional to the size of its weights.
    """
    within_budget = int(
        np.clip(_CHUNK_PIXEL_BYTES // (3 * math.prod(encoding.spec.preprocessing.crop)), 1, _MAX_CHUNK_IMAGES)
    )
    if pool.gpus:
        return Chunking(min(encoding.settings.batch_size, within_budget), within_budget, pool.max_actors)
    smallest = int(np.clip(2e9 / encoding.weight_bytes, 2, 128))
    largest = max(32e9 / encoding.weight_bytes, 16 * smallest, images / _MAX_WRITES)
    stall_limit = max(4e11 / encoding.weight_bytes, smallest)  # a longer chunk would look like a stall
    most = _MAX_CHUNK_IMAGES_WITH_PATCHES if encoding.spec.for_boxes else _MAX_CHUNK_IMAGES
    return Chunking(min(smallest, most), int(min(largest, stall_limit, most)), pool.max_actors)


@contextlib.contextmanager
def _data_context(waiting_bytes: int, pool: resources.Pool) -> Iterator[None]:
    """Configure Ray Data for this plan within the block, with at most `waiting_bytes` queued in the object store."""
    context = ray.data.DataContext.get_current().copy()
    # By itself Ray would gather chunks into blocks of 128 MB, and let readers fill half the object store.
    context.target_max_block_size = context.target_min_block_size = 1
    limits = context.execution_options.resource_limits
    context.execution_options.resource_limits = limits.copy(object_store_memory=waiting_bytes)
    if pool.requested_actors:  # these actors were asked for by number, so they start as room comes, busy or not
        context.autoscaling_config = replace(
            context.autoscaling_config,
            actor_pool_util_upscaling_threshold=1e-3,
            actor_pool_util_downscaling_threshold=-1,
        )
    context.enable_progress_bars = context.print_on_execution_start = False
    context.raise_original_map_exception = True
    context.issue_detectors_config.detectors = []  # they query the dashboard
    context.execution_no_progress_timeout_s = Stall().timeout
    # Off, not just off the console: on a full disk every line for its log files would print a traceback.
    log = logging.getLogger("ray.data")
    level = log.level
    log.setLevel(logging.CRITICAL + 1)
    try:
        with (
            ray.data.DataContext.current(context),
            without_data_services() if is_own_session() else contextlib.nullcontext(),
            quick_scheduling() if pool.gpus else contextlib.nullcontext(),
            warnings.catch_warnings(),
        ):
            # Its advice, when there are fewer shards than workers, is for whoever wrote the plan.
            warnings.filterwarnings("ignore", "The (minimum|maximum) number of concurrent")
            yield
    finally:
        log.setLevel(level)
