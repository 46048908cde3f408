"""Compares the scored sets of an output folder: each with the calibration images, and with the ID test set."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gric_ray.fitting.rows import Array
from gric_ray.storage import tables
from gric_ray.storage.output import CALIBRATION, ID, ID_TEST, TRUSTED, Output

METRICS = ("auroc", "fpr95", "fpr95_ood_positive", "aupr_in", "aupr_out")
_SCHEMA = pa.schema([("detector", pa.string()), ("set", pa.string()), *((name, pa.float64()) for name in METRICS)])


def read_column(output: Output, name: str, column: str) -> Array:
    return np.concatenate([table[column].to_numpy() for table in output.scores(name, [column])])


def compare_sets(
    output: Output, names: Sequence[str], calibration: Array
) -> tuple[dict[str, dict[str, float]], list[dict[str, Any]]]:
    """Each set's drift, and the rows of metrics.parquet, which is written where there is an ID test set."""
    from gric_ray.evaluation.metrics import drift, separation  # scikit-learn is slow to import, so only here

    compared = [name for name in names if name not in (ID, CALIBRATION)]
    drifts = {name: drift(calibration, read_column(output, name, "ood_score")) for name in compared}
    rows: list[dict[str, Any]] = []
    if ID_TEST in names:
        columns = {name: next(output.scores(name)).column_names for name in compared}
        for column in filter(lambda column: column.startswith("score_"), columns[ID_TEST]):
            inliers = read_column(output, ID_TEST, column)
            rows += [
                {"detector": column.removeprefix("score_"), "set": name}
                | separation(inliers, read_column(output, name, column))
                for name in compared
                if name not in TRUSTED and column in columns[name]
            ]
        tables.write_table(output.metrics, pa.Table.from_pylist(rows, _SCHEMA))
    return drifts, rows
