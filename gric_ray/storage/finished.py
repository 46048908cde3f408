"""Finds again what a finished job read: a set's embeddings, and where its images lie."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.errors import InputError
from gric_ray.sources import EMBEDDINGS, discover, stored_embeddings
from gric_ray.storage import tables
from gric_ray.storage.embeddings import EmbeddingFiles
from gric_ray.storage.output import Output


def embeddings_of(output: Output, name: str, record: dict[str, Any]) -> EmbeddingFiles:
    """`record` is the set's entry in run.json."""
    if record["kind"] != EMBEDDINGS:
        found = stored_embeddings(output.folder("embeddings", name))
    elif source := discover(record["source"], output=output.root).embeddings:
        found = source.files
    else:
        raise InputError(f"{record['source']} no longer holds embeddings")
    keep = record["kept_labels"]
    return replace(found, keep=None if keep is None else frozenset(keep), ignore_labels=record["ignores_labels"])


def listed(output: Output, name: str, ids: Collection[str] | pa.Array) -> Iterator[pa.Table]:
    """The rows of a set's listing that have these ids, a file at a time."""
    wanted = ids if isinstance(ids, pa.Array) else pa.array(list(ids), pa.string())
    for url in tables.parts(output.folder("listing", name)):
        listing = tables.read_table(url)
        yield listing.filter(pc.is_in(listing["id"], wanted))
