"""The verdict on each checked set of a folder, day by day."""

import os

import pyarrow as pa

from gric_ray.errors import InputError
from gric_ray.io.row_writer import write_list
from gric_ray.results.folder import Output
from gric_ray.results.history import verdicts_of

_TEXT, _COUNT, _NUMBER = pa.string(), pa.int64(), pa.float64()
_SCHEMA = pa.schema(
    {"set": _TEXT, "date": _TEXT, "scored": _COUNT, "flagged": _COUNT, "abnormal": pa.bool_(), "p_value": _NUMBER}
    | {"kind": _TEXT, "strays_estimate": _COUNT, "strays_at_least": _COUNT, "expected_false_flags": _NUMBER}
    | {"new_kinds": _TEXT, "detector": _TEXT}
)


def history(folder: str | os.PathLike[str], *, to: str | os.PathLike[str] | None = None) -> pa.Table:
    """One row a set, in order of date. `to` also writes them, as .csv or .parquet."""
    if to is not None and not os.fspath(to).lower().endswith((".csv", ".parquet")):
        raise InputError(f"the history is written as .csv or .parquet, not as {os.fspath(to)}")
    output = Output.at(folder)
    table = pa.Table.from_pylist(verdicts_of(output, output.run()), _SCHEMA)
    if to is not None:
        write_list([table], to)
    return table
