"""The encoding pass: what the checkpoint lacks goes through one Ray Data actor pool, for all sets at once."""

import itertools
import math
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.data

from gric_ray.decoding.decoder import Decoder
from gric_ray.detectors import Method
from gric_ray.encoders.plan import Plan
from gric_ray.encoders.spec import EncoderSpec
from gric_ray.fitting.rows import Array
from gric_ray.pipeline import cluster
from gric_ray.pipeline.ledger import Ledger
from gric_ray.pipeline.progress import progress
from gric_ray.pipeline.reduce import as_task
from gric_ray.pipeline.sets import ImageSet
from gric_ray.pipeline.workers import Chunk, Encoder, Work, decode_chunk
from gric_ray.settings import Settings
from gric_ray.storage import checkpoint as checkpoints
from gric_ray.storage import tables
from gric_ray.storage.checkpoint import Checkpoint, cause, read_failures
from gric_ray.storage.output import Output

# torch.compile takes about a minute, which a GPU earns back over some million images.
COMPILE_FROM_IMAGES_AN_ACTOR = 2_000_000

_CHUNK_PIXEL_BYTES = 80 << 20  # under the size at which Ray Data would split a block
_SMALL_MODEL_BYTES = 20 << 20  # below this, decoding an image costs about as much as embedding it
_LARGEST_CHUNK = 1024
_CHUNKS_AT_ONCE_ON_GPU = 4


@dataclass(frozen=True)
class Encoding:
    """How images become vectors in this job."""

    spec: EncoderSpec
    weight_bytes: int
    gpus: float
    settings: Settings
    pixel_method: Method | None = None

    @property
    def decoder(self) -> Decoder:
        on_device = bool(self.settings.gpu_decode and self.gpus and not self.pixel_method)
        model_dominates = self.spec.precision == "fp32" and self.weight_bytes >= _SMALL_MODEL_BYTES
        fast = {"auto": not model_dominates, "exact": False, "fast": True}[self.settings.decoding]
        return Decoder(self.spec.preprocessing, self.settings.max_pixels, self.settings.max_bytes, on_device, fast)

    def checkpoint(self, output: Output, name: str, *, within: str = "") -> Checkpoint:
        embeddings, errors = (output.folder(f"{within}/{kind}".lstrip("/"), name) for kind in ("embeddings", "errors"))
        return Checkpoint(embeddings, errors, self.spec.to_json(), self.decoder.signature)

    def pool(self) -> cluster.Pool:
        return cluster.plan_pool(self.settings, gpus=self.gpus, weight_bytes=self.weight_bytes)

    def plan(self, pool: cluster.Pool, images: int) -> Plan:
        is_long = images >= COMPILE_FROM_IMAGES_AN_ACTOR * pool.most
        return Plan(
            spec=self.spec,
            threads=max(pool.cpus, 1),
            on_gpu=bool(pool.gpus),
            batch_size=self.settings.batch_size,
            compile=bool(pool.gpus) and {"off": False, "auto": is_long, "on": True}[self.settings.compile],
            pixel_method=self.pixel_method,
        )


def actor_options(pool: cluster.Pool, **strategy: Any) -> dict[str, Any]:
    compute = ray.data.ActorPoolStrategy(min_size=pool.fewest, max_size=pool.most, **strategy)
    return {"compute": compute, "num_cpus": pool.cpus, "num_gpus": pool.gpus or None, "batch_format": "pyarrow"}


def encode_sets(targets: Sequence[tuple[ImageSet, Checkpoint]], encoding: Encoding) -> dict[str, Any]:
    """Afterwards each wanted image has exactly one row in its checkpoint. Returns where the time went."""
    pending = {}
    for image_set, checkpoint in targets:
        if encoding.settings.retry_failed:
            tables.remove_parts(checkpoint.errors)
        pending[image_set.name] = _reconcile(image_set, checkpoint)
        image_set.encoded += len(pending[image_set.name])
        image_set.check_failures(encoding.settings.max_failed_share)
    if not any(map(len, pending.values())):
        return {}

    timings = _run_pool(targets, pending, encoding)
    for image_set, checkpoint in targets:
        if len(pending[image_set.name]) and len(
            lost := _reconcile(image_set, checkpoint, accept_passing_failures=True)
        ):
            raise RuntimeError(f"{len(lost)} images of the set {image_set.name} have no row, such as {lost['id'][0]}")
        image_set.check_failures(encoding.settings.max_failed_share)
    return timings


def _reconcile(image_set: ImageSet, checkpoint: Checkpoint, *, accept_passing_failures: bool = False) -> pa.Table:
    """Drop stale and doubled rows, count the failures that stand, and return the images still to do."""
    listing = image_set.listing
    assert listing is not None
    wanted = image_set.wanted(listing)
    done, keep = checkpoint.compare(listing, wanted, accept_passing_failures=accept_passing_failures)
    stale = [(url, rows) for url, rows in keep.items() if not (len(rows) and rows.all())]
    prune = as_task(_prune)
    ray.get([prune(stale[start : start + 64]) for start in range(0, len(stale), 64)])
    for folder in (checkpoint.embeddings, checkpoint.errors):
        tables.remove_leftovers(folder)
    image_set.failures = Counter(map(cause, read_failures(checkpoint.errors)["reason"].to_pylist()))
    return listing.filter(wanted & ~done)


def _prune(parts: list[tuple[str, Array]]) -> None:
    for url, keep in parts:
        checkpoints.prune(url, keep)


def _run_pool(
    targets: Sequence[tuple[ImageSet, Checkpoint]], pending: dict[str, pa.Table], encoding: Encoding
) -> dict[str, Any]:
    total, pool = sum(map(len, pending.values())), encoding.pool()
    chunks = [chunk.to_row() for chunk in _chunks(pending, pool, encoding)]
    pool = replace(pool, fewest=min(pool.fewest, len(chunks)), most=min(pool.most, len(chunks)))
    name = f"gric-ray-ledger-{uuid.uuid4().hex}"
    ledger: Any = ray.remote(Ledger).options(name=name, num_cpus=0, scheduling_strategy=cluster.on_this_node()).remote()
    places = {image_set.name: (image_set.found.kind, checkpoint) for image_set, checkpoint in targets}
    work = Work(places, encoding.decoder, encoding.plan(pool, total), name)

    dataset = ray.data.from_blocks(chunks)
    if pool.gpus:
        dataset = dataset.map_batches(decode_chunk, fn_args=[work], batch_size=1, batch_format="pyarrow", num_cpus=1)
        options = actor_options(
            pool,
            max_tasks_in_flight_per_actor=2 * _CHUNKS_AT_ONCE_ON_GPU,
            max_concurrent_calls_per_actor=_CHUNKS_AT_ONCE_ON_GPU,
            enable_true_multi_threading=True,
        )
    else:
        # Ray Data hands out work ten times a second, so the next chunk must already be waiting;
        # but with few chunks, the first actor to be ready would take another's share.
        options = actor_options(pool, max_tasks_in_flight_per_actor=2 if len(chunks) > 2 * pool.most else 1)
    dataset = dataset.map_batches(Encoder, fn_constructor_args=[work], batch_size=1, **options)

    by_name = {image_set.name: image_set for image_set, _ in targets}
    seconds: dict[str, float] = defaultdict(float)
    asked, first, last = time.time(), math.inf, 0.0
    try:
        with progress("Encoding", total, lambda: ray.get(ledger.seen.remote())):
            for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for report in batch.to_pylist():
                    first, last = min(first, report["started"]), max(last, report["finished"])
                    for stage, spent in report["seconds"]:
                        seconds[stage] += spent
                    by_name[report["set"]].failures.update({why: int(n) for why, n in report["failures"]})
                    by_name[report["set"]].check_failures(encoding.settings.max_failed_share)
    finally:
        ray.kill(ledger)

    feeders = max(cluster.cpu_count() - pool.most * pool.cpus, 1) if pool.gpus else pool.most
    load = {
        stage: seconds[stage] / (pool.most if stage == "model" else feeders)
        for stage in ("reading", "decoding", "model")
    }
    return {
        "images": total,
        "actors": pool.most,
        "device": "gpu" if pool.gpus else "cpu",
        "started_at": first,
        "start_up_seconds": first - asked,
        "images_per_second": total / max(last - first, 1e-6),
        "worker_seconds": dict(seconds),
        "limit": max(load, key=load.__getitem__),
    }


def _chunks(pending: dict[str, pa.Table], pool: cluster.Pool, encoding: Encoding) -> Iterator[Chunk]:
    """Chunks shrink as the work runs out, so that all actors finish together."""
    largest = int(np.clip(_CHUNK_PIXEL_BYTES // (3 * math.prod(encoding.spec.preprocessing.crop)), 1, _LARGEST_CHUNK))
    # A chunk should outlast its fixed costs: a second or more of a CPU, or a batch of a GPU.
    smallest = encoding.settings.batch_size if pool.gpus else int(np.clip(2e9 / encoding.weight_bytes, 2, 128))
    left, numbers = sum(map(len, pending.values())), itertools.count()
    for name, items in pending.items():
        start = 0
        while start < len(items):
            size = min(max(left // (4 * pool.most), smallest), largest, len(items) - start)
            yield Chunk(name, next(numbers), items.slice(start, size).combine_chunks())
            start, left = start + size, left - size
