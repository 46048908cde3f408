"""Adds the looks to embeddings that another command stored. Their images are read again, and not encoded."""

import contextlib
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gric_ray import files
from gric_ray.decoding.decoder import Decoder
from gric_ray.decoding.looks import LOOKS_COLUMN
from gric_ray.embeddings.stored import EmbeddingFiles, Part
from gric_ray.errors import BadImageError
from gric_ray.files import tables
from gric_ray.pipeline.targets import Target
from gric_ray.pipeline.tasks import spread_for
from gric_ray.sources.base import to_items
from gric_ray.sources.kinds import SOURCES


def with_looks(embeddings: EmbeddingFiles, target: Target, decoder: Decoder) -> EmbeddingFiles:
    spread = spread_for(embeddings.rows)
    return replace(embeddings, parts=list(spread(partial(_measure, target, decoder), embeddings.parts)))


def _measure(target: Target, decoder: Decoder, part: Part) -> Part:
    data, shard = files.read(part.url), tables.shard_of(part.url)
    rows = pq.read_table(pa.BufferReader(data), use_threads=False)
    if LOOKS_COLUMN not in rows.column_names:
        rows = rows.append_column(LOOKS_COLUMN, pa.nulls(len(rows), pa.binary()))
    if shard is None or not rows[LOOKS_COLUMN].null_count:
        return replace(part, size=len(data))  # an earlier try may have rewritten it
    listing, lacking = target.listings.load(shard).items, rows["id"].filter(pc.is_null(rows[LOOKS_COLUMN]))
    items = [item for item in to_items(listing.filter(pc.is_in(listing["id"], lacking))) if not item.problem]
    looks = dict(zip(rows["id"].to_pylist(), rows[LOOKS_COLUMN].to_pylist(), strict=True))
    for item, image in zip(items, SOURCES[target.kind].read(items), strict=True):
        with contextlib.suppress(BadImageError):  # it is then judged by its embedding alone
            looks[item.id] = decoder.with_looks(image)[1] if isinstance(image, bytes) else None
    rows = rows.drop_columns(LOOKS_COLUMN).append_column(LOOKS_COLUMN, pa.array(looks.values(), pa.binary()))
    return replace(part, size=target.store.write_embeddings(shard, rows).size)
