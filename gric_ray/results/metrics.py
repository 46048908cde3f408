"""Measures how well each detector tells a folder's scored sets from its ID test set."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from gric_ray.data.rows import Array
from gric_ray.detection.evaluation.metrics import METRICS, streamed_separation
from gric_ray.io import tables
from gric_ray.results.layout import ID_TEST, SCORES, SEEN_BY_FIT, FolderLayout
from gric_ray.results.records import Json

METRICS_TABLE = pa.schema(dict.fromkeys(["detector", "set"], pa.string()) | dict.fromkeys(METRICS, pa.float64()))


def read_column(layout: FolderLayout, name: str, column: str) -> Iterator[Array]:
    """Yield one column of a set's scores, a file at a time."""
    return (table[column].to_numpy() for table in tables.read_parts(layout.of_set(SCORES, name), [column]))


def compare_sets(layout: FolderLayout, counts: Mapping[str, int], earlier: Sequence[Json]) -> list[Json]:
    """Return the metrics of the sets whose sizes are in `counts`. Those with `earlier` rows are not read again."""
    skipped = {*SEEN_BY_FIT, *(row["set"] for row in earlier)}
    firsts = {name: next(tables.read_parts(layout.of_set(SCORES, name))) for name in counts if name not in skipped}
    columns, rows = {name: table.column_names for name, table in firsts.items()}, list(earlier)
    for column, name in itertools.product(columns[ID_TEST], columns):
        if column.startswith("score_") and name != ID_TEST and column in columns[name]:
            inliers, outliers = (read_column(layout, which, column) for which in (ID_TEST, name))
            found = streamed_separation(inliers, counts[ID_TEST], outliers, counts[name])
            rows.append({"detector": column.removeprefix("score_"), "set": name} | found)
    return rows
