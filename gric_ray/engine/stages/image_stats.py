"""Adds the looks to embeddings that another command stored. Their images are read again, and not encoded."""

import contextlib
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.decoding.image_stats import STATS_COLUMN
from gric_ray.data.embeddings.stored import EmbeddingFiles, Part
from gric_ray.data.sources.base import to_items
from gric_ray.data.sources.kinds import SOURCES
from gric_ray.engine.cluster.tasks import parallel_map_for
from gric_ray.engine.encode.targets import EncodeTarget
from gric_ray.errors import BadImageError
from gric_ray.io import files, tables


def with_stats(embeddings: EmbeddingFiles, target: EncodeTarget, decoder: Decoder) -> EmbeddingFiles:
    parallel_map = parallel_map_for(embeddings.rows)
    return replace(embeddings, parts=list(parallel_map(partial(_measure, target, decoder), embeddings.parts)))


def _measure(target: EncodeTarget, decoder: Decoder, part: Part) -> Part:
    data, shard = files.read(part.url), tables.shard_of(part.url)
    rows = pq.read_table(pa.BufferReader(data), use_threads=False)
    if STATS_COLUMN not in rows.column_names:
        rows = rows.append_column(STATS_COLUMN, pa.nulls(len(rows), pa.binary()))
    if shard is None or not rows[STATS_COLUMN].null_count:
        return replace(part, size=len(data))  # an earlier try may have rewritten it
    listing, lacking = target.listings.load(shard).items, rows["id"].filter(pc.is_null(rows[STATS_COLUMN]))
    items = [item for item in to_items(listing.filter(pc.is_in(listing["id"], lacking))) if not item.problem]
    image_stats = dict(zip(rows["id"].to_pylist(), rows[STATS_COLUMN].to_pylist(), strict=True))
    for item, image in zip(items, SOURCES[target.kind].read(items), strict=True):
        with contextlib.suppress(BadImageError):  # it is then judged by its embedding alone
            image_stats[item.id] = decoder.with_stats(image)[1] if isinstance(image, bytes) else None
    rows = rows.drop_columns(STATS_COLUMN).append_column(STATS_COLUMN, pa.array(image_stats.values(), pa.binary()))
    return replace(part, size=target.store.write_embeddings(shard, rows).size)
