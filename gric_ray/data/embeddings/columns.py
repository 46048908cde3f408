"""Converts ids, labels and vectors between Arrow columns of any type and NumPy."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.rows import Array
from gric_ray.errors import InputError
from gric_ray.io import tables

FORMAT = 1  # the format version of Parquet files of embeddings or scores
FORMAT_KEY, ENCODER_KEY = b"gric_ray.format", b"gric_ray.encoder"
FINGERPRINT = "stamp"  # the column that says which version of its file a row was made from
LABEL_COLUMNS = ("label", "labels", "cls", "class")


def embedding_array(vectors: Array) -> pa.Array:
    """Convert (n, d) vectors to an Arrow column of fixed-size float32 lists."""
    return pa.FixedSizeListArray.from_arrays(pa.array(vectors.astype(np.float32, copy=False).ravel()), vectors.shape[1])


def hub_features(schema: pa.Schema) -> dict[Any, Any]:
    """Read the column descriptions that Hugging Face's `datasets` stores in a schema, if there are any."""
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError):
        return {}


def label_column(schema: pa.Schema, asked: str | None = None) -> str | None:
    """Find the label column: the one `asked` for, else one with a usual name or declared as a ClassLabel.

    Columns of lists or structs (tags, boxes) are skipped, since they give an image no single class.
    """
    flat = pa.schema(f for f in schema if not pa.types.is_nested(f.type))
    declared = [
        name for name, f in hub_features(schema).items() if isinstance(f, dict) and f.get("_type") == "ClassLabel"
    ]
    return (
        tables.column_named(flat, asked)
        if asked
        else tables.column_named(flat, *LABEL_COLUMNS, "fine_label", *declared)
    )


def required_column(schema: pa.Schema, name: str, file: str) -> str:
    """Find a non-nested column by name, ignoring case, or raise an error that lists the columns of `file`."""
    flat = pa.schema(field for field in schema if not pa.types.is_nested(field.type))
    if found := tables.column_named(flat, name.strip().lower()):
        return found
    raise InputError(f"{file} has no column {name!r}; it has {', '.join(flat.names)}")


def id_strings(ids: pa.Array | pa.ChunkedArray) -> list[str | None]:
    """Convert ids to strings. A binary hash is written in hexadecimal, and a UUID with its dashes."""
    try:
        return list(ids.cast(pa.string()).to_pylist())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return [value.hex() if isinstance(value, bytes) else value and str(value) for value in ids.to_pylist()]


def label_strings(labels: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Convert labels to strings. Blank, NaN and −1 (unlabelled in Hugging Face and OpenOOD) become null."""
    try:
        text = pc.utf8_trim_whitespace(labels.cast(pa.string()))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        text = pa.array(id_strings(labels), pa.string())
    return pc.if_else(pc.is_in(text, pa.array(["", "-1", "nan"])), None, text)


def vectors_of(column: pa.Array, dimensions: int) -> tuple[Array, Array]:
    """Convert a list column to (n, dimensions) float32 vectors. Also returns why each row is unusable, or None."""
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    right_length = lengths == dimensions
    values = (column if right_length.all() else column.filter(right_length)).flatten().to_numpy(zero_copy_only=False)
    with np.errstate(over="ignore"):
        vectors = values.astype(np.float32, copy=False).reshape(-1, dimensions)
    if not right_length.all():
        vectors, some = np.zeros((len(column), dimensions), np.float32), vectors
        vectors[right_length] = some
    reasons = unusable(vectors)
    reasons[~right_length] = [f"wrong embedding length: {n}, not {dimensions}" for n in lengths[~right_length]]
    return vectors, reasons


def unusable(vectors: Array) -> Array:
    """Return, for each vector, the reason why it cannot be scored, or None."""
    reasons = np.full(len(vectors), None, dtype=object)
    reasons[~vectors.any(axis=1)] = "the embedding is all zeros"
    reasons[~np.isfinite(vectors).all(axis=1)] = "the embedding is not finite"
    return reasons
