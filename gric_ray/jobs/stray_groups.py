"""Sorts a set's flagged images into named groups, and writes each image's group into its row."""

from collections.abc import Mapping, Sequence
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
from gric_ray.results.records import StrayGroup
from gric_ray.results.scores import GROUP

_SAMPLE_ROWS, _EXAMPLES = 2000, 6

Piece = tuple[str, EmbeddingFiles]  # a file of scores or findings, and the embeddings that it was made from


def group_strays(
    pieces: Sequence[Piece], flag: str, flagged: int, lexicon: Lexicon | None, parallel_map: ParallelMap
) -> tuple[tuple[StrayGroup, ...], Array]:
    """Return the groups, largest first, and their centres. `flag` is a column that is true for `flagged` rows."""
    groups, sampled = list[similarity.Group](), dict[str, int]()
    drawn = [b for some in parallel_map(partial(_sample, flag, _SAMPLE_ROWS / max(flagged, 1)), pieces) for b in some]
    if drawn:
        sample = Batch.concatenate(drawn)
        groups = similarity.groups(sample[np.argsort(sample.ids)], lexicon)
        sampled = _nearest_centres(sample, np.array([group.centre for group in groups]))
    names = [", ".join(group.words) or f"group {number}" for number, group in enumerate(groups, 1)]
    centres = np.array([group.centre for group in groups])
    counts = sum(parallel_map(partial(_assign, flag, names, centres, sampled), pieces), np.zeros(len(names), np.int64))
    return tuple(
        StrayGroup(name, group.words, count, tuple(group.ids[:_EXAMPLES]))
        for name, group, count in zip(names, groups, counts.tolist(), strict=True)
    ), centres


def _embeddings(piece: Piece, ids: frozenset[str]) -> list[Batch]:
    return [batch for batch, _ in replace(piece[1], only_ids=ids).read() if len(batch)] if ids else []


def _sample(flag: str, chance: float, piece: Piece) -> list[Batch]:
    table = tables.read_table(piece[0], ["id", flag])
    ids = np.asarray(table["id"].filter(table[flag]))
    return _embeddings(piece, frozenset(ids[hash_ids(ids) / 2.0**64 < chance]))


def _nearest_centres(rows: Batch, centres: Array) -> dict[str, int]:
    closeness = l2_normalise(rows.features) @ centres.T - (centres**2).sum(axis=1) / 2
    return dict(zip(rows.ids, closeness.argmax(axis=1).tolist(), strict=True))


def _assign(flag: str, names: Sequence[str], centres: Array, sampled: Mapping[str, int], piece: Piece) -> Array:
    """Write the groups into one file, and count their images. Those that were `sampled` are not read again."""
    table, nearest = tables.read_table(piece[0]), dict(sampled)
    for batch in (
        _embeddings(piece, frozenset(table["id"].filter(table[flag]).to_pylist() - sampled.keys())) if names else ()
    ):
        nearest |= _nearest_centres(batch, centres)
    numbers = pa.array(nearest.values(), pa.int64()).take(pc.index_in(table["id"], pa.array(nearest, pa.string())))
    numbers = pc.if_else(table[flag], numbers, None)
    columns = dict(zip(table.column_names, table.columns, strict=True))
    columns[GROUP] = pa.array(names, pa.string()).take(numbers)
    if not (named := pa.table(columns, metadata=table.schema.metadata)).equals(table):
        tables.write_table(piece[0], named)
    return np.bincount(numbers.drop_null(), minlength=len(names))
