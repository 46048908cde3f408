"""Adds image statistics to embeddings that another command stored. The images are read again, but not encoded."""

import contextlib
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.decoding.image_stats import STATS_COLUMN
from gric_ray.data.embeddings.stored import EmbeddingFiles, Part
from gric_ray.data.sources.base import to_items
from gric_ray.data.sources.kinds import SOURCES
from gric_ray.data.sources.walk import stat_file
from gric_ray.engine.cluster.tasks import parallel_map_for
from gric_ray.engine.encode.targets import EncodeTarget
from gric_ray.errors import BadImageError
from gric_ray.io import tables


def with_stats(embeddings: EmbeddingFiles, target: EncodeTarget, decoder: Decoder) -> EmbeddingFiles:
    """Measure the images that lack statistics, and return the embeddings with their rewritten files."""
    parallel_map = parallel_map_for(embeddings.rows)
    return replace(embeddings, parts=list(parallel_map(partial(_measure, target, decoder), embeddings.parts)))


def _is_measured(part: Part) -> bool:
    """Tell from a file's footer whether every row has statistics."""
    with tables.open_parquet(part.url, part.size) as file:
        groups = (file.metadata.row_group(number) for number in range(file.num_row_groups))
        columns = [group.column(at) for group in groups for at in range(group.num_columns)]
        counts = [column.statistics for column in columns if column.path_in_schema == STATS_COLUMN]
        return bool(counts) and all(some is not None and some.null_count == 0 for some in counts)


def _measure(target: EncodeTarget, decoder: Decoder, part: Part) -> Part:
    part = replace(part, size=stat_file(part.url, "").size)  # an earlier try may have rewritten it
    if (shard := tables.shard_of(part.url)) is None or _is_measured(part):
        return part
    rows = tables.read_table(part.url)
    if STATS_COLUMN not in rows.column_names:
        rows = rows.append_column(STATS_COLUMN, pa.nulls(len(rows), pa.binary()))
    listing, lacking = target.listings.load(shard).items, rows["id"].filter(pc.is_null(rows[STATS_COLUMN]))
    items = [item for item in to_items(listing.filter(pc.is_in(listing["id"], lacking))) if not item.problem]
    image_stats = dict(zip(rows["id"].to_pylist(), rows[STATS_COLUMN].to_pylist(), strict=True))
    for item, image in zip(items, SOURCES[target.kind].read(items), strict=True):
        with contextlib.suppress(BadImageError):  # it is then judged by its embedding alone
            image_stats[item.id] = decoder.with_stats(image)[1] if isinstance(image, bytes) else None
    rows = rows.drop_columns(STATS_COLUMN).append_column(STATS_COLUMN, pa.array(image_stats.values(), pa.binary()))
    return replace(part, size=target.store.write_embeddings(shard, rows).size)
