"""`gric-ray history`: the verdict on each checked set of a folder, day by day."""

import os
from dataclasses import asdict

import pyarrow as pa

from gric_ray.errors import InputError
from gric_ray.io.row_writer import write_list
from gric_ray.results.folder import ResultFolder
from gric_ray.results.overwrite_guard import require_harmless

_TEXT, _COUNT, _NUMBER = pa.string(), pa.int64(), pa.float64()
_SCHEMA = pa.schema(
    {"set": _TEXT, "date": _TEXT, "scored": _COUNT, "flagged": _COUNT, "abnormal": pa.bool_(), "p_value": _NUMBER}
    | {"kind": _TEXT, "strays_estimate": _COUNT, "strays_at_least": _COUNT, "expected_false_flags": _NUMBER}
    | {"new_kinds": _TEXT, "detector": _TEXT, "changes": _TEXT}
)


def history(folder: str | os.PathLike[str], *, to: str | os.PathLike[str] | None = None) -> pa.Table:
    """Return the verdict on each checked set, in order of date. `to` also writes them, as .csv or .parquet."""
    if to is not None and not os.fspath(to).lower().endswith((".csv", ".parquet")):
        raise InputError(f"the history is written as .csv or .parquet, not as {os.fspath(to)}")
    opened = ResultFolder.finished(folder)
    table = pa.Table.from_pylist([asdict(day) for day in opened.manifest.daily_verdicts], _SCHEMA)
    if to is not None:
        require_harmless(to, opened)
        write_list([table], to)
    return table
