"""Methods that go back to the pixels: a second encoding pass, whose "embeddings" start with their scores."""

import operator
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from gric_ray.data.embeddings.stored import EmbeddingFiles, Part
from gric_ray.data.rows import Array, Batch, Rows
from gric_ray.data.sources.discovery import DiscoveredSet
from gric_ray.detection.detector import Detector
from gric_ray.detection.fitting.folds import FOLDS
from gric_ray.detection.fitting.held_out import HeldOut
from gric_ray.detection.methods import Method, pixel_method_of
from gric_ray.detection.methods.masked import Masked
from gric_ray.engine.cluster.reduce import DistributedRows
from gric_ray.engine.encode.config import EncodingConfig
from gric_ray.engine.encode.targets import EncodeTarget
from gric_ray.engine.stages.encode import encode_sets
from gric_ray.io import tables
from gric_ray.models.encoder import Encoder, Runtime
from gric_ray.results.folder import Output, pixel_score_folders
from gric_ray.results.lease import Lease

_SCORES = 1 + FOLDS  # of an image's numbers, at most so many are scores


@dataclass(frozen=True)
class PixelScores:
    """Of one set: by detector and then by shard, the parts that hold them."""

    parts: dict[str, dict[str | None, list[Part]]]

    def __call__(self, partition: EmbeddingFiles) -> "_Lookup":
        shards = {tables.shard_of(part.url) for part in partition.parts}
        some = {name: [part for key in shards for part in by.get(key, [])] for name, by in self.parts.items()}
        return _Lookup({name: EmbeddingFiles(parts, pixel_method_of(name).width) for name, parts in some.items()})

    def of_held_out(self, held_out: HeldOut) -> dict[str, Array]:
        scores, ids = {}, frozenset(held_out.ids)
        for name, by_shard in self.parts.items():
            method, parts = pixel_method_of(name), [part for some in by_shard.values() for part in some]
            rows = DistributedRows(EmbeddingFiles(parts, method.width, only_ids=ids))
            scores[name] = method.out_of_fold(_Lookup({name: rows}).numbers(name, held_out.ids), held_out.folds)
        return scores


@dataclass(frozen=True)
class _Lookup:
    rows: dict[str, Rows]

    def __call__(self, ids: Array) -> dict[str, Array]:
        return {name: self.numbers(name, ids)[:, 0] for name in self.rows}

    def numbers(self, name: str, ids: Array) -> Array:
        method, width = pixel_method_of(name), min(pixel_method_of(name).width, _SCORES)
        failed = np.full(width, method.worst)
        return np.array([self._stored[name].get(id_, failed) for id_ in ids], np.float64).reshape(-1, width)

    @cached_property
    def _stored(self) -> dict[str, dict[str, Array]]:
        def pairs(batch: Batch) -> list[tuple[str, Array]]:
            return list(zip(batch.ids, batch.features[:, :_SCORES].copy(), strict=True))

        return {name: dict(rows.reduce(pairs, operator.add)) for name, rows in self.rows.items()}


def score_pixels(
    sets: Sequence[tuple[EncodeTarget, DiscoveredSet]],
    detector: Detector,
    encoding: EncodingConfig,
    output: Output,
    lease: Lease,
) -> dict[str, PixelScores]:
    scores = {target.name: PixelScores({}) for target, _ in sets}
    settings = replace(encoding.settings, gpu_decode=False)
    for name, folder in pixel_score_folders(detector).items():
        again = replace(encoding, settings=settings, start=partial(_start, detector.methods[name]))
        store = partial(output.within(folder).store, encoder=encoding.spec, attempt=encoding.decoder.signature)
        targets = [(replace(target, store=store(target.name)), _listed(found)) for target, found in sets]
        for set_name, done in encode_sets(targets, again, lease)[0].items():
            by_shard = scores[set_name].parts[name] = {}
            for part in done.embeddings.parts:
                by_shard.setdefault(tables.shard_of(part.url), []).append(part)
    return scores


def _listed(found: DiscoveredSet) -> DiscoveredSet:
    """The first pass has listed every tar."""
    return replace(found, shards=[replace(shard, unlisted=None) for shard in found.shards])


def _start(method: Method, encoder: Encoder) -> Runtime:
    """Start the runtime that the method declares. It is imported here, on the worker, because it imports torch."""
    name = (method.inner if isinstance(method, Masked) else method).name
    runtime: Runtime = pkgutil.resolve_name(pixel_method_of(name).runtime)(encoder, method)
    return runtime
