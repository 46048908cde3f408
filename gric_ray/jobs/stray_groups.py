"""Sorts a set's flagged images into named groups, and writes each one's group beside it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.rows import Array, Batch, hash_ids, l2_normalise
from gric_ray.detection.detector import Lexicon
from gric_ray.io import tables
from gric_ray.io.parallel import ParallelMap
from gric_ray.reporting import similarity
from gric_ray.results.folder import Record
from gric_ray.results.scores import GROUP

_SAMPLE, _EXAMPLES = 2000, 6

Piece = tuple[str, EmbeddingFiles]  # a file of scores or findings, and the embeddings that it was made from


def group_strays(
    pieces: Sequence[Piece], flag: str, flagged: int, lexicon: Lexicon | None, parallel_map: ParallelMap
) -> tuple[list[Record], Array]:
    """Each group's entry for run.json, largest first; and their centres. `flag` is a column, true `flagged` times."""
    groups = []
    if drawn := [b for some in parallel_map(partial(_sample, flag, _SAMPLE / max(flagged, 1)), pieces) for b in some]:
        sample = Batch.concatenate(drawn)
        groups = similarity.groups(sample[np.argsort(sample.ids)], lexicon)
    names = [", ".join(group.words) or f"group {number}" for number, group in enumerate(groups, 1)]
    centres = np.array([group.centre for group in groups])
    counts = sum(parallel_map(partial(_assign, flag, names, centres), pieces), np.zeros(len(names), np.int64))
    records = [
        {"name": name, "words": group.words, "flagged": count, "examples": group.ids[:_EXAMPLES]}
        for name, group, count in zip(names, groups, counts.tolist(), strict=True)
    ]
    return records, centres


def _embeddings(piece: Piece, ids: Array) -> list[Batch]:
    return [batch for batch, _ in replace(piece[1], only_ids=frozenset(ids)).read() if len(batch)] if len(ids) else []


def _sample(flag: str, chance: float, piece: Piece) -> list[Batch]:
    table = tables.read_table(piece[0], ["id", flag])
    ids = np.asarray(table["id"].filter(table[flag]))
    return _embeddings(piece, ids[hash_ids(ids) / 2.0**64 < chance])


def _assign(flag: str, names: Sequence[str], centres: Array, piece: Piece) -> Array:
    table, nearest = tables.read_table(piece[0]), dict[str, int]()
    for batch in _embeddings(piece, np.asarray(table["id"].filter(table[flag]))) if names else ():
        gains = l2_normalise(batch.features) @ centres.T - (centres**2).sum(axis=1) / 2
        nearest |= zip(batch.ids, gains.argmax(axis=1).tolist(), strict=True)
    numbers = pa.array(nearest.values(), pa.int64()).take(pc.index_in(table["id"], pa.array(nearest, pa.string())))
    numbers = pc.if_else(table[flag], numbers, None)
    columns = dict(zip(table.column_names, table.columns, strict=True)) | {
        GROUP: pa.array(names, pa.string()).take(numbers)
    }
    if not (named := pa.table(columns, metadata=table.schema.metadata)).equals(table):
        tables.write_table(piece[0], named)
    return np.bincount(numbers.drop_null(), minlength=len(names))
