"""Compares the scored sets of an output folder: each with the calibration images, and with the ID test set."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from gric_ray.evaluation.metrics import METRICS, drift, streamed_separation
from gric_ray.files import tables
from gric_ray.fitting.rows import Array
from gric_ray.storage.output import CALIBRATION, ID, ID_TEST, TRUSTED, Output

_SCHEMA = pa.schema([("detector", pa.string()), ("set", pa.string()), *((name, pa.float64()) for name in METRICS)])


def read_column(output: Output, name: str, column: str) -> Iterator[Array]:
    return (table[column].to_numpy() for table in output.scores(name, [column]))


def compare_sets(
    output: Output, counts: Mapping[str, int], calibration: Array
) -> tuple[dict[str, dict[str, float]], list[dict[str, Any]]]:
    """Each set's drift, and the rows of metrics.parquet, which is written where there is an ID test set."""
    compared = [name for name in counts if name not in (ID, CALIBRATION)]
    drifts = {name: drift(calibration, read_column(output, name, "ood_score"), counts[name]) for name in compared}
    rows: list[dict[str, Any]] = []
    if ID_TEST in counts:
        columns = {name: next(output.scores(name)).column_names for name in compared}
        for column, name in itertools.product(columns[ID_TEST], compared):
            if column.startswith("score_") and name not in TRUSTED and column in columns[name]:
                inliers, outliers = (read_column(output, which, column) for which in (ID_TEST, name))
                found = streamed_separation(inliers, counts[ID_TEST], outliers, counts[name])
                rows.append({"detector": column.removeprefix("score_"), "set": name} | found)
        tables.write_table(output.metrics, pa.Table.from_pylist(rows, _SCHEMA))
    return drifts, rows
