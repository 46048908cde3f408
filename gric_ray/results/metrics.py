"""Compares the scored sets of an output folder with its ID test set."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from gric_ray.data.rows import Array
from gric_ray.detection.evaluation.metrics import METRICS, streamed_separation
from gric_ray.io import tables
from gric_ray.results.folder import ID_TEST, UNJUDGED, Output

_SCHEMA = pa.schema([("detector", pa.string()), ("set", pa.string()), *((name, pa.float64()) for name in METRICS)])


def read_column(output: Output, name: str, column: str) -> Iterator[Array]:
    return (table[column].to_numpy() for table in output.scores(name, [column]))


def compare_sets(output: Output, counts: Mapping[str, int], earlier: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Writes metrics.parquet, and returns its rows. Sets that have `earlier` rows are not compared again."""
    skipped = {*UNJUDGED, *(row["set"] for row in earlier)}
    columns = {name: next(output.scores(name)).column_names for name in counts if name not in skipped}
    rows = list(earlier)
    for column, name in itertools.product(columns[ID_TEST], columns):
        if column.startswith("score_") and name != ID_TEST and column in columns[name]:
            inliers, outliers = (read_column(output, which, column) for which in (ID_TEST, name))
            found = streamed_separation(inliers, counts[ID_TEST], outliers, counts[name])
            rows.append({"detector": column.removeprefix("score_"), "set": name} | found)
    tables.write_table(output.metrics, pa.Table.from_pylist(rows, _SCHEMA))
    return rows
