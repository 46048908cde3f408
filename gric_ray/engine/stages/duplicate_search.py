"""Finds duplicate images among any number of rows.

The rows are clustered recursively into cells, stored as files, until each cell is small enough for one task to search.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from gric_ray.auditing.duplicate_pairs import LINK, links_among, without_equals
from gric_ray.auditing.image_comparison import signatures
from gric_ray.data.decoding.image_stats import STATS_COLUMN, unpack_stats
from gric_ray.data.embeddings.columns import embedding_array
from gric_ray.data.rows import Array, Batch
from gric_ray.detection.fitting.neighbours import EXACT_UP_TO, SKETCH_DIMENSIONS, Cells, sketch
from gric_ray.engine.stages.partitions import Partition
from gric_ray.io import files, tables
from gric_ray.io.parallel import ParallelMap

CELL_ROWS, _WRITTEN_ROWS = 32_000, 2048
_FAN_OUT, _SAMPLES_PER_CELL, _SAMPLED_FILES = 64, 100, 64

_Files = list[tuple[str, int]]  # each file's URL and rows


@dataclass(frozen=True)
class DuplicateSearch:
    """A distributed search for duplicates. Its temporary files go in `folder`, which every worker must reach."""

    folder: str
    parallel_map: ParallelMap
    cell_rows: int = CELL_ROWS

    def links(self, partitions: Sequence[Partition]) -> Array:
        """Return the pairs of copies and of shots of one scene, from one search by embeddings and one by thumbnails."""
        is_small = sum(partition.embeddings.rows for partition in partitions) <= EXACT_UP_TO
        started = list(self.parallel_map(partial(self._write_vectors, is_small), partitions))
        found = [np.zeros(0, LINK)]
        for by_pixels in (False, True):
            leaves = list(self._split_cell([file for both in started for file in both[by_pixels]], found))
            found += self.parallel_map(partial(self._search, by_pixels), leaves)
        return np.concatenate(found)

    def _write_vectors(self, is_small: bool, partition: Partition) -> tuple[_Files, _Files]:
        """Write a partition's search vectors: files from its embeddings, and files from its thumbnails."""
        by_vectors, by_pixels = _Files(), _Files()
        for number, (rows, _) in enumerate(replace(partition.embeddings, batch_rows=_WRITTEN_ROWS).read()):
            assert rows.columns is not None
            keys = partition.keys(_row_count(by_vectors) + len(rows))[_row_count(by_vectors) :]
            keyed = Batch(keys, rows.labels, rows.features, rows.columns.select([STATS_COLUMN]))
            vectors = sketch(rows.features, rows.features.shape[1] if is_small else SKETCH_DIMENSIONS)
            by_vectors += self._write(keyed.with_features(vectors), partition.number, number, "vectors")
            image_stats = unpack_stats(rows.columns[STATS_COLUMN])
            seen = keyed.with_features(signatures(image_stats["thumbnail"]))[image_stats["width"] > 0]
            by_pixels += self._write(seen, partition.number, number, "pixels")
        return by_vectors, by_pixels

    def _split_cell(self, cell: _Files, found: list[Array]) -> Iterator[_Files]:
        """Split a cell recursively, and yield cells that are small enough to search.

        Identical rows would never be separated, so they are linked along the way, and those links are appended to
        `found`.
        """
        if (rows := _row_count(cell)) <= self.cell_rows:
            yield from [cell] * bool(rows)
            return
        count, sampled = min(math.ceil(2 * rows / self.cell_rows), _FAN_OUT), cell[:: -(-len(cell) // _SAMPLED_FILES)]
        sample = np.concatenate(
            list(self.parallel_map(partial(_sample, -(-count * _SAMPLES_PER_CELL // len(sampled))), sampled))
        )
        cells: list[_Files] = [[] for _ in range(count)]
        for assigned, links in self.parallel_map(
            partial(self._assign, Cells.around(sample, count)), self._bundles(cell)
        ):
            found.append(links)
            for inner, cell_files in zip(cells, assigned, strict=False):
                inner += cell_files
        list(files.map_requests(self.folder, files.remove, (url for url, _ in cell)))
        for inner in cells:
            yield from self._split_cell(inner, found) if _row_count(inner) < rows else self._bundles(inner)

    def _bundles(self, cell: _Files) -> list[_Files]:
        """Group a cell's files into bundles of about `cell_rows` rows."""
        bundles: list[_Files] = [[]]
        for file in cell:
            if _row_count(bundles[-1]) >= self.cell_rows:
                bundles.append([])
            bundles[-1].append(file)
        return bundles

    def _assign(self, cells: Cells, bundle: _Files) -> tuple[list[_Files], Array]:
        """Write the rows of some files into their cells. Also returns the links between identical rows."""
        rows, links = without_equals(_read(bundle))
        return [self._write(rows[own], bundle, cell) for cell, own in enumerate(cells.members(rows.features))], links

    def _search(self, by_pixels: bool, cell: _Files) -> Array:
        return links_among(_read(cell), are_embeddings=not by_pixels)

    def _write(self, rows: Batch, *name: object) -> _Files:
        if not len(rows) or rows.columns is None:
            return []
        url, image_stats = tables.part_url(self.folder, name), rows.columns[STATS_COLUMN]
        columns = {
            "key": rows.ids,
            "label": pa.array(rows.labels, pa.string()),
            "point": embedding_array(rows.features),
        }
        tables.write_table(url, pa.table(columns | {STATS_COLUMN: image_stats}))
        return [(url, len(rows))]


def _row_count(cell: _Files) -> int:
    return sum(rows for _, rows in cell)


def _points(table: pa.Table) -> Array:
    return np.asarray(table["point"].combine_chunks().flatten()).reshape(len(table), -1)


def _read(cell: _Files) -> Batch:
    table = pa.concat_tables(
        files.map_requests(cell[0][0], lambda file: tables.read_table(file[0]), cell), promote_options="default"
    )
    return Batch(table["key"].to_numpy(), table["label"].to_numpy(), _points(table), table.select([STATS_COLUMN]))


def _sample(count: int, file: tuple[str, int]) -> Array:
    """Take about `count` evenly spaced vectors from a file."""
    return _points(tables.read_table(file[0], ["point"]))[:: -(-file[1] // count)].copy()
