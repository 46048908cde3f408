"""--group-by: finds the group of some images in their source, so that no stage has to carry it along."""

import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from gric_ray.embeddings.columns import label_strings, required_column
from gric_ray.embeddings.stored import EmbeddingFiles
from gric_ray.errors import InputError
from gric_ray.files import tables
from gric_ray.fitting.rows import UNLABELLED, Array, Batch
from gric_ray.fitting.split import FOLDER, Grouping, by_folder
from gric_ray.sources import file_lists
from gric_ray.sources.base import Item, to_items
from gric_ray.sources.discovery import Found
from gric_ray.sources.listings import Listings
from gric_ray.sources.parquet_images import ParquetImages

_Pairs = Iterator[tuple[str, str | None]]  # id, group


def grouping_of(found: Found, listings: Listings, column: str | None) -> Grouping | None:
    """Refuses at once a column that the source lacks."""
    if column is None or column.lower() == FOLDER:
        return by_folder if column else None
    if found.embeddings:
        rows = replace(found.embeddings.files, labels_from=column)
        replace(rows, parts=rows.parts[:1]).reduce(len, operator.add, features=False)
        return partial(_looked_up, partial(_of_embeddings, rows))
    if found.kind == ParquetImages.name:
        first = to_items(listings.load(found.shards[0].key).items[:1])
        list(_cells(first, column))
        return partial(_looked_up, partial(_of_parquet, listings, column))
    if found.url.lower().endswith(file_lists.SUFFIXES):
        file_lists.column(found.url, column)
        return partial(_looked_up, lambda _: file_lists.column(found.url, column))
    raise InputError(f"{found.url} has no columns; use --group-by folder, or a list with path and {column} columns")


def _looked_up(search: Callable[[frozenset[str]], _Pairs], rows: Batch) -> Array:
    ids = frozenset(rows.ids)
    groups = {id_: group for id_, group in search(ids) if id_ in ids}
    return np.array([groups.get(id_) or UNLABELLED for id_ in rows.ids], dtype=object)


def _of_embeddings(rows: EmbeddingFiles, ids: frozenset[str]) -> _Pairs:
    for batch, _ in replace(rows, only_ids=ids).read(features=False):
        yield from zip(batch.ids, batch.labels, strict=True)


def _of_parquet(listings: Listings, column: str, ids: frozenset[str]) -> _Pairs:
    return _cells((item for rows in listings.search(ids) for item in to_items(rows)), column)


def _cells(listed: Iterable[Item], column: str) -> _Pairs:
    items = sorted((item for item in listed if not item.problem), key=lambda item: item.url)
    for (url, size), some in itertools.groupby(items, lambda item: (os.fsdecode(item.url), item.file_size)):
        with tables.open_parquet(url, size) as file:
            cells = label_strings(file.read([required_column(file.schema_arrow, column, url)]).column(0))
        yield from ((item.id, cells[item.position].as_py()) for item in some)
