"""Runs the methods that need pixels, as a second encoding pass whose "embeddings" start with their scores."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from gric_ray.data.embeddings.stored import EmbeddingFiles, Part
from gric_ray.data.rows import Array, Batch, Rows
from gric_ray.data.sources.discovery import DiscoveredSet
from gric_ray.detection.detector import Detector
from gric_ray.detection.fitting.folds import FOLDS
from gric_ray.detection.fitting.held_out import HeldOut
from gric_ray.detection.methods import pixel_method_of
from gric_ray.engine.cluster.reduce import DistributedRows
from gric_ray.engine.encode.config import EncodingConfig
from gric_ray.engine.encode.targets import EncodeTarget
from gric_ray.engine.stages.encode import encode_sets
from gric_ray.io import tables
from gric_ray.models.pixel_methods import start_pixel_method
from gric_ray.results.layout import pixel_score_folders
from gric_ray.results.lease import Lease

_SCORES = 1 + FOLDS  # of an image's numbers, at most so many are scores


@dataclass(frozen=True)
class PixelScores:
    """The files with one set's pixel scores, by method and then by shard. A call gives one partition's lookup."""

    parts: dict[str, dict[str | None, list[Part]]]

    def __call__(self, partition: EmbeddingFiles) -> "_Lookup":
        shards = {tables.shard_of(part.url) for part in partition.parts}
        some = {name: [part for key in shards for part in by.get(key, [])] for name, by in self.parts.items()}
        return _Lookup({name: EmbeddingFiles(parts, pixel_method_of(name).width) for name, parts in some.items()})

    def of_held_out(self, held_out: HeldOut) -> dict[str, Array]:
        """Return each method's out-of-fold scores of the calibration images."""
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
    targets_in: Callable[[str], Sequence[tuple[EncodeTarget, DiscoveredSet]]],
    detector: Detector,
    encoding: EncodingConfig,
    lease: Lease,
) -> dict[str, PixelScores]:
    """Run one pass for each pixel method. `targets_in` gives the sets, with their stores in a method's subfolder."""
    scores: dict[str, PixelScores] = {}
    settings = replace(encoding.settings, gpu_decode=False)
    for name, subfolder in pixel_score_folders(detector).items():
        again = replace(encoding, settings=settings, start=partial(start_pixel_method, detector.methods[name]))
        targets = [(target, _listed(found)) for target, found in targets_in(subfolder)]
        for set_name, done in encode_sets(targets, again, lease)[0].items():
            by_shard = scores.setdefault(set_name, PixelScores({})).parts[name] = {}
            for part in done.embeddings.parts:
                by_shard.setdefault(tables.shard_of(part.url), []).append(part)
    return scores


def _listed(found: DiscoveredSet) -> DiscoveredSet:
    """Mark every shard as listed, since the first pass has read every tar."""
    return replace(found, shards=[replace(shard, unlisted=None) for shard in found.shards])
