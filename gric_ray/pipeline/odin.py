"""ODIN goes back to the pixels: a second encoding pass, whose one-number "embeddings" are its scores."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from gric_ray.detector import Detector
from gric_ray.detectors import Method
from gric_ray.embeddings.stored import EmbeddingFiles, Part
from gric_ray.encoders.encoder import Encoder, Runtime
from gric_ray.files import tables
from gric_ray.fitting.rows import Array, Batch, Rows
from gric_ray.pipeline.encode import encode_sets
from gric_ray.pipeline.encoding import Encoding
from gric_ray.pipeline.reduce import Distributed
from gric_ray.pipeline.targets import Target
from gric_ray.sources.discovery import Found
from gric_ray.storage.lease import Lease
from gric_ray.storage.output import Output, pixel_score_folders


@dataclass(frozen=True)
class PixelScores:
    """Of one set: by detector and then by shard, the parts that hold them."""

    parts: dict[str, dict[str | None, list[Part]]]

    def __call__(self, share: EmbeddingFiles) -> "_Lookup":
        shards = {tables.shard_of(part.url) for part in share.parts}
        some = {name: [part for key in shards for part in by.get(key, [])] for name, by in self.parts.items()}
        return _Lookup({name: EmbeddingFiles(parts, 1) for name, parts in some.items()})

    def calibrate(self, detector: Detector, ids: Array) -> Detector:
        every = {name: [part for parts in by.values() for part in parts] for name, by in self.parts.items()}
        rows = {name: Distributed(EmbeddingFiles(parts, 1, only_ids=frozenset(ids))) for name, parts in every.items()}
        scores = {name: np.sort(values) for name, values in _Lookup(dict(rows))(ids).items()}
        return replace(detector, calibration=detector.calibration | scores)


@dataclass(frozen=True)
class _Lookup:
    rows: dict[str, Rows]

    def __call__(self, ids: Array) -> dict[str, Array]:
        """An image that failed on the way back to its pixels gets the score of no confidence at all."""
        return {name: np.array([scores.get(id_, 0.0) for id_ in ids]) for name, scores in self._scores.items()}

    @cached_property
    def _scores(self) -> dict[str, dict[str, float]]:
        def pairs(batch: Batch) -> list[tuple[str, float]]:
            return list(zip(batch.ids, batch.features[:, 0].tolist(), strict=True))

        return {name: dict(rows.reduce(pairs, operator.add)) for name, rows in self.rows.items()}


def score_pixels(
    sets: Sequence[tuple[Target, Found]], detector: Detector, encoding: Encoding, output: Output, lease: Lease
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


def _listed(found: Found) -> Found:
    """The first pass has listed every tar."""
    return replace(found, shards=[replace(shard, unlisted=None) for shard in found.shards])


def _start(method: Method, encoder: Encoder) -> Runtime:
    from gric_ray.encoders.odin import OdinRuntime  # imports torch

    return OdinRuntime(encoder, method)
