"""Finds again what a finished job read: a set's embeddings, and where its images lie."""

import os
from dataclasses import replace

from gric_ray.embeddings.stored import EmbeddingFiles
from gric_ray.errors import InputError
from gric_ray.files import tables
from gric_ray.sources.base import printable
from gric_ray.sources.discovery import Origin, discover
from gric_ray.sources.kinds import EMBEDDINGS
from gric_ray.sources.parquet_embeddings import stored_embeddings
from gric_ray.storage.output import Output, Record


def embeddings_of(output: Output, name: str, record: Record) -> EmbeddingFiles:
    """`record` is the set's entry in run.json."""
    if record["kind"] != EMBEDDINGS:
        found = stored_embeddings(output.folder("embeddings", name))
    elif source := discover(Origin.of(record["source"], output=output.root)).embeddings:
        found = source.files
    else:
        raise InputError(f"{record['source']} no longer holds embeddings")
    keep = record["kept_labels"]
    return replace(found, keep=None if keep is None else frozenset(keep), ignore_labels=record["ignores_labels"])


def root_of(output: Output, name: str, record: Record) -> str:
    """Where the ids of a set's loose files start from. Format 1 has that in its listing alone."""
    if "root" in record:
        return str(record["root"])
    for listing in tables.read_parts(output.folder("listing", name), ["id", "url"]):
        for rows in listing.to_batches(1024):
            for row in rows.to_pylist():
                if (path := printable(os.fsdecode(row["url"]))).endswith(f"/{row['id']}"):
                    return path.removesuffix(f"/{row['id']}")
    return ""
