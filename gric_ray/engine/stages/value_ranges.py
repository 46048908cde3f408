"""Measures the intensity window of each kind of high-bit-depth image, once encoding has met one that needs it."""

import contextlib
import itertools
from collections.abc import Sequence
from functools import partial

from gric_ray.data.decoding.decode import load
from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.decoding.levels import Levels, NoWindowError, Raster, Span
from gric_ray.data.decoding.rasters import Limits
from gric_ray.data.rows import hash_ids
from gric_ray.data.sources.base import Sequential, Shard, to_items
from gric_ray.data.sources.discovery import DiscoveredSet
from gric_ray.data.sources.kinds import SOURCES
from gric_ray.engine.cluster.tasks import map_on_workers
from gric_ray.engine.encode.targets import EncodeTarget
from gric_ray.errors import BadImageError

_SAMPLED_SHARDS, _SAMPLED_IMAGES = 16, 128


def measure_windows(
    sets: Sequence[tuple[EncodeTarget, DiscoveredSet]], decoder: Decoder, error: NoWindowError
) -> Levels:
    """Return the decoder's levels with the missing windows added, measured on a sample of each set.

    Each kind gets its window from the first set that has it, and the trusted set comes first. If the sample misses the
    kind that raised the error, the span of that one image is used.
    """
    levels = decoder.levels or Levels()
    for target, found in sets:
        shards, spans = found.shards[:: -(-len(found.shards) // _SAMPLED_SHARDS)], dict[str, list[Span]]()
        for shard_spans in map_on_workers(partial(_spans, target, decoder, _SAMPLED_IMAGES // len(shards)), shards):
            for kind, span in shard_spans:
                spans.setdefault(kind, []).append(span)
        for kind in spans.keys() - levels.spans.keys():
            levels = levels.with_window(kind, spans[kind])
    _, kind, span = error.args
    return levels if kind in levels.spans else levels.with_window(kind, [span] if span else [])


def _spans(target: EncodeTarget, decoder: Decoder, count: int, shard: Shard) -> list[tuple[str, Span]]:
    """Return the kind and value range of each image that needs a window, in a sample of `count` from a shard."""
    source, limits, spans = SOURCES[target.kind], Limits(decoder.max_pixels, decoder.max_bytes), []
    if isinstance(source, Sequential) and shard.unlisted:
        scan = source.scan(shard.unlisted, lambda item: item.size <= limits.bytes)
        contents = (data for _, data in itertools.islice(scan, count))
    else:
        items = target.listings.load(shard.key).items
        sampled = to_items(items.take(sorted(hash_ids(items["id"].to_pylist()).argsort()[:count])))
        contents = (data for data in source.read([i for i in sampled if not i.problem and i.size <= limits.bytes]))
    for data in contents:
        with contextlib.suppress(BadImageError):
            raster = load(data, 8, limits, decoder.levels)[0] if isinstance(data, bytes) else None
            if (
                isinstance(raster, Raster)
                and raster.needs_window
                and (span := raster.span(decoder.levels.bands if decoder.levels else ()))
            ):
                spans.append((raster.kind, span))
    return spans
