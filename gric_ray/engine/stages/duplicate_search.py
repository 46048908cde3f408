"""Finds copies among any number of rows. They are dealt into cells, as files, until a task can search each cell."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from gric_ray.auditing.alignment import signatures
from gric_ray.auditing.duplicate_pairs import LINK, links_among, without_equals
from gric_ray.data.decoding.image_stats import STATS_COLUMN, unpack_stats
from gric_ray.data.embeddings.columns import embedding_array
from gric_ray.data.rows import Array, Batch
from gric_ray.detection.fitting.neighbours import EXACT_UP_TO, SKETCH_DIMENSIONS, Cells, sketch
from gric_ray.engine.stages.partitions import Partition
from gric_ray.io import files, tables
from gric_ray.io.parallel import ParallelMap

CELL_ROWS = 32_000
_FAN_OUT, _SAMPLE_A_CELL, _SAMPLED_FILES = 64, 100, 64

_Files = list[tuple[str, int]]  # each file's URL and rows


@dataclass(frozen=True)
class CopySearch:
    """Its files go in `folder`, which every worker can reach."""

    folder: str
    parallel_map: ParallelMap
    cell_rows: int = CELL_ROWS

    def links(self, partitions: Sequence[Partition]) -> Array:
        """Searches once by embeddings, and once by thumbnails."""
        is_small = sum(partition.embeddings.rows for partition in partitions) <= EXACT_UP_TO
        started = list(self.parallel_map(partial(self._start, is_small), partitions))
        found = [np.zeros(0, LINK)]
        for by_pixels in (False, True):
            leaves = list(self._leaves([file for both in started for file in both[by_pixels]], found))
            found += self.parallel_map(partial(self._search, by_pixels), leaves)
        return np.concatenate(found)

    def _start(self, is_small: bool, partition: Partition) -> tuple[_Files, _Files]:
        rows = partition.read()[0]
        assert rows.columns is not None
        keyed = Batch(partition.keys(len(rows)), rows.labels, rows.features, rows.columns.select([STATS_COLUMN]))
        image_stats = unpack_stats(rows.columns[STATS_COLUMN])
        by_vectors = keyed.with_features(
            sketch(rows.features, rows.features.shape[1] if is_small else SKETCH_DIMENSIONS)
        )
        by_pixels = keyed[image_stats["width"] > 0].with_features(
            signatures(image_stats["thumbnail"][image_stats["width"] > 0])
        )
        return self._write(by_vectors, partition.number, "vectors"), self._write(by_pixels, partition.number, "pixels")

    def _leaves(self, cell: _Files, found: list[Array]) -> Iterator[_Files]:
        """Equal rows would never come apart, so they are linked on the way, into `found`."""
        if (rows := _rows(cell)) <= self.cell_rows:
            yield from [cell] * bool(rows)
            return
        count, sampled = min(math.ceil(2 * rows / self.cell_rows), _FAN_OUT), cell[:: -(-len(cell) // _SAMPLED_FILES)]
        sample = np.concatenate(
            list(self.parallel_map(partial(_sample, -(-count * _SAMPLE_A_CELL // len(sampled))), sampled))
        )
        cells: list[_Files] = [[] for _ in range(count)]
        for dealt, links in self.parallel_map(partial(self._deal, Cells.around(sample, count)), self._bundles(cell)):
            found.append(links)
            for inner, some in zip(cells, dealt, strict=False):
                inner += some
        list(files.map_at(self.folder, files.remove, (url for url, _ in cell)))
        for inner in cells:
            yield from self._leaves(inner, found) if _rows(inner) < rows else self._bundles(inner)

    def _bundles(self, cell: _Files) -> list[_Files]:
        bundles: list[_Files] = [[]]
        for file in cell:
            if _rows(bundles[-1]) >= self.cell_rows:
                bundles.append([])
            bundles[-1].append(file)
        return bundles

    def _deal(self, cells: Cells, some: _Files) -> tuple[list[_Files], Array]:
        rows, links = without_equals(_read(some))
        return [self._write(rows[own], some, cell) for cell, own in enumerate(cells.members(rows.features))], links

    def _search(self, by_pixels: bool, cell: _Files) -> Array:
        return links_among(_read(cell), by_vectors_too=not by_pixels)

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


def _rows(cell: _Files) -> int:
    return sum(rows for _, rows in cell)


def _points(table: pa.Table) -> Array:
    return np.asarray(table["point"].combine_chunks().flatten()).reshape(len(table), -1)


def _read(cell: _Files) -> Batch:
    table = pa.concat_tables(
        files.map_at(cell[0][0], lambda file: tables.read_table(file[0]), cell), promote_options="default"
    )
    return Batch(table["key"].to_numpy(), table["label"].to_numpy(), _points(table), table.select([STATS_COLUMN]))


def _sample(count: int, file: tuple[str, int]) -> Array:
    return _points(tables.read_table(file[0], ["point"]))[:: -(-file[1] // count)].copy()
