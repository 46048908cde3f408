"""Keeps the embeddings of a fit's altered copies, so that fitting again encodes none of them twice."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from gric_ray.data.decoding import alteration
from gric_ray.data.rows import Array
from gric_ray.io import tables
from gric_ray.results.layout import FolderLayout

# `original` is the hash of the original's embedding, which differs for any other image, model or precision.
_SCHEMA = pa.schema({"original": pa.uint64(), "embedding": pa.list_(pa.float32()), "alteration": pa.int32()})


def read_altered_copies(layout: FolderLayout) -> dict[int, Array]:
    """Return each stored copy's embedding, by the hash of its original's. A damaged file holds none."""
    stored = (tables.read_unless_damaged(*part, _SCHEMA.names) for part in tables.parts(layout.altered_copies).items())
    rows = (row for table in filter(None, stored) for row in table.to_pylist())
    return {r["original"]: np.array(r["embedding"], np.float32) for r in rows if r["alteration"] == alteration.VERSION}


def as_table(copies: Mapping[int, Array]) -> pa.Table:
    return pa.table([list(copies), list(copies.values()), [alteration.VERSION] * len(copies)], schema=_SCHEMA)
