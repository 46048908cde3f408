"""Stores a set's embeddings and error rows, which double as the record of how far its encoding has come.

Every row carries the fingerprint of its file, and every Parquet file is named for its shard. An image is still to
do exactly when no row has its fingerprint.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gric_ray.data.decoding.image_stats import STATS_COLUMN
from gric_ray.data.embeddings.columns import ENCODER_KEY, FINGERPRINT, FORMAT, FORMAT_KEY
from gric_ray.data.embeddings.patches import PATCHES_COLUMN, write_patches
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.embeddings.stored import DIGEST_COLUMN
from gric_ray.data.sources.base import is_transient
from gric_ray.io import tables
from gric_ray.results.failures import ERRORS

# Only audits add the last two.
EMBEDDING_COLUMNS = ["id", "label", "embedding", FINGERPRINT, DIGEST_COLUMN, STATS_COLUMN, PATCHES_COLUMN]


class StoredFile(NamedTuple):
    url: str
    size: int


@dataclass(frozen=True, slots=True)
class ShardFiles:
    """The stored files of one shard."""

    embeddings: list[StoredFile] = field(default_factory=list)
    errors: list[StoredFile] = field(default_factory=list)


@dataclass(frozen=True)
class SetStore:
    """The folders of one set's embeddings and error rows. `aside` keeps the embeddings of images that have left it.

    `decoder_signature` is mixed into the fingerprints of error rows, so that new limits or codecs retry them.
    """

    embeddings: str
    errors: str
    aside: str
    encoder: EncoderSpec
    decoder_signature: int
    patches: str = ""  # the folder of the patch features, which all sets share

    def files_by_shard(self) -> dict[str | None, ShardFiles]:
        """List the stored files by the key of their shard. Those of format 1 have none."""
        found: dict[str | None, ShardFiles] = {}
        for kind in ("embeddings", "errors"):
            for url, size in tables.parts(getattr(self, kind)).items():
                getattr(found.setdefault(tables.shard_of(url), ShardFiles()), kind).append(StoredFile(url, size))
        return found

    def write_embeddings(self, shard: str | None, rows: pa.Table, *, aside: bool = False) -> StoredFile:
        metadata = {ENCODER_KEY: json.dumps(self.encoder.to_json()), FORMAT_KEY: str(FORMAT)}
        table = rows.select([c for c in EMBEDDING_COLUMNS if c in rows.column_names]).replace_schema_metadata(metadata)
        return _write(self.aside if aside else self.embeddings, shard, table)

    def with_patches_stored(self, rows: pa.Table) -> pa.Table:
        """Store the patch features of new rows, if they have any, and put pointers in their place."""
        if PATCHES_COLUMN not in rows.column_names:
            return rows
        key = [self.encoder.identity, *rows[DIGEST_COLUMN].to_pylist()]
        pointers = pa.array(write_patches(self.patches, key, rows[PATCHES_COLUMN]), pa.string())
        return rows.drop_columns(PATCHES_COLUMN).append_column(PATCHES_COLUMN, pointers)

    def write_errors(self, shard: str, rows: pa.Table) -> StoredFile:
        """Store error rows, which have their images' fingerprints. A transient error is marked, to be tried again."""
        transient = np.array([is_transient(reason) for reason in rows["reason"].to_pylist()])
        fingerprints = rows[FINGERPRINT].to_numpy() ^ np.where(
            transient, ~self.decoder_signature, self.decoder_signature
        )
        return _write(self.errors, shard, pa.table([rows["id"], rows["reason"], fingerprints], schema=ERRORS))

    def remove_leftovers(self) -> None:
        for folder in (self.embeddings, self.errors, self.aside):
            tables.remove_leftovers(folder)


def read_rows(parts: Iterable[StoredFile], columns: list[str]) -> list[pa.Table]:
    """Read some columns of stored files, skipping any file that is damaged."""
    return [table for part in parts if (table := tables.read_unless_damaged(*part, columns)) is not None]


def _write(folder: str, shard: str | None, table: pa.Table) -> StoredFile:
    url = tables.part_url(folder, table[FINGERPRINT].to_pylist(), shard)
    return StoredFile(url, tables.write_table(url, table))
