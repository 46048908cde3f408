"""Looks up the group of each image, for --group-by."""

from dataclasses import replace
from functools import partial

import numpy as np

from gric_ray.data.embeddings.columns import label_strings
from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.rows import FOLDER, UNLABELLED, Array, Batch, Grouping, by_folder
from gric_ray.data.sources.columns import Columns, ListedImages
from gric_ray.data.sources.discovery import DiscoveredSet
from gric_ray.errors import InputError


def grouping_of(found: DiscoveredSet, listed: ListedImages | None, column: str | None) -> Grouping | None:
    """Build the function that gives each row's group. Fails early if the source lacks the column."""
    if column is None or column.lower() == FOLDER:
        return by_folder if column else None
    columns, stored = Columns((column,), listed), found.stored
    if found.is_listed and not columns.present_in(found):
        raise InputError(f"{found.url} has no column {column!r}; --group-by takes a column of a table, or folder")
    return partial(_groups, columns, stored)


def _groups(columns: Columns, stored: EmbeddingFiles | None, rows: Batch) -> Array:
    batches = [rows]
    if stored and not columns.listed:
        batches = [
            batch for batch, _ in replace(columns.added_to(stored), only_ids=frozenset(rows.ids)).read(features=False)
        ]
    groups = {
        id_: group
        for batch in filter(len, batches)
        for id_, group in zip(batch.ids, label_strings(columns.of(batch)[columns.names[0]]).to_pylist(), strict=True)
    }
    if not any(groups.values()):
        raise InputError(f"no image has a value in the column {columns.names[0]!r}")
    return np.array([groups.get(id_) or UNLABELLED for id_ in rows.ids], dtype=object)
