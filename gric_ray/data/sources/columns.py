"""Looks up a user's own columns in their source when they are needed, so that no stage has to carry them along."""

import itertools
import json
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.rows import Array, Batch
from gric_ray.data.sources.base import METADATA_COLUMN, to_items
from gric_ray.data.sources.discovery import DiscoveredSet
from gric_ray.data.sources.kinds import SOURCES
from gric_ray.data.sources.listings import Listings
from gric_ray.data.sources.loose_files import path_of
from gric_ray.data.sources.parquet_images import ParquetImages
from gric_ray.io import tables
from gric_ray.io.text import heading

PATH = "path"


@dataclass(frozen=True)
class ListedImages:
    """The listing of a set's images, and the kind of source that they are in."""

    listings: Listings
    kind: str


@dataclass(frozen=True)
class Columns:
    """The columns `names` of one set. For `listed` images they are in the listing or the source's Parquet files.

    Otherwise they are in the files of embeddings, and a `path` column there is read too, relative to `root`.
    """

    names: tuple[str, ...] = ()
    listed: ListedImages | None = None
    root: str = ""

    def added_to(self, embeddings: EmbeddingFiles) -> EmbeddingFiles:
        """Return the embeddings, set up to read the columns that `of` needs in their batches."""
        return embeddings if self.listed else replace(embeddings, columns=(*embeddings.columns, *self.names, PATH))

    def of(self, rows: Batch, partition: EmbeddingFiles | None = None) -> dict[str, pa.ChunkedArray]:
        """Return the columns for these rows. One that the source lacks has the type null.

        `partition` says which shards the rows are from.
        """
        if self.listed and self.names:
            shards = {tables.shard_of(part.url) for part in partition.parts} if partition else {None}
            table = self._from_listing(rows.ids, None if None in shards else sorted(filter(None, shards)))
            return {name: table[name] for name in self.names}
        if self.listed or rows.columns is None:
            return {}
        found = {name: rows.columns[name] for name in self.names}
        if pa.types.is_string(paths := rows.columns[PATH].type) or pa.types.is_large_string(paths):
            located = (path and path_of(self.root, path, listed=True) for path in rows.columns[PATH].to_pylist())
            found[PATH] = pa.chunked_array([pa.array(located, pa.string())])
        return found

    def present_in(self, found: DiscoveredSet) -> set[str]:
        """Return those of the names that the set has, judging by its first rows."""
        if self.listed:
            # The folder may still hold the listing of an earlier source.
            key = found.shards[0].key if found.shards else min(self.listed.listings.keys())
            table = self._from_listing(np.asarray(self.listed.listings.load(key).items["id"][:1000]), [key])
        else:
            assert found.stored
            start = replace(self.added_to(found.stored), parts=found.stored.parts[:1])
            table = next(start.read(features=False))[0].columns
        return {name for name in self.names if table and not pa.types.is_null(table[name].type)}

    def _from_listing(self, ids: Array, shards: Collection[str] | None) -> pa.Table:
        assert self.listed
        pieces = [pa.table({"": pa.array([], pa.string())} | {name: pa.nulls(0) for name in self.names})]
        for listing in self.listed.listings.search(set(ids), shards):
            if isinstance(SOURCES[self.listed.kind], ParquetImages):
                pieces += _of_parquet(listing, self.names)
            elif METADATA_COLUMN in listing.column_names:
                pieces.append(_of_metadata(listing, self.names))
        table = pa.concat_tables(pieces, promote_options="permissive")
        return table.take(pc.index_in(pa.array(ids, pa.string()), table[""].combine_chunks()))


def _of_metadata(listing: pa.Table, names: Sequence[str]) -> pa.Table:
    rows = [
        {heading(k): v for k, v in json.loads(cells or "{}").items()} for cells in listing[METADATA_COLUMN].to_pylist()
    ]
    present = [name for name in names if any(heading(name) in row for row in rows)]
    columns = {name: pa.array([row.get(heading(name)) or None for row in rows], pa.string()) for name in present}
    return pa.table({"": listing["id"]} | columns)


def _of_parquet(listing: pa.Table, names: Sequence[str]) -> list[pa.Table]:
    pieces, items = [], (item for item in to_items(listing) if not item.problem)
    for (url, size), same in itertools.groupby(items, lambda item: (item.url, item.file_size)):
        some = list(same)
        with tables.open_parquet(os.fsdecode(url), size) as file:
            own = {name: column for name in names if (column := tables.column_named(file.schema_arrow, name))}
            table = file.read(list(own.values()), use_threads=False)
        cells = {name: table[column].take([item.position for item in some]) for name, column in own.items()}
        pieces.append(pa.table({"": [item.id for item in some]} | cells))
    return pieces
