"""Error rows: the images of a set that have no score, and why."""

from collections.abc import Sequence

import pyarrow as pa

from gric_ray.embeddings.stored import Failure
from gric_ray.files import tables

ERRORS = pa.schema({"id": pa.string(), "reason": pa.string(), "stamp": pa.int64()})


def write_failures(folder: str, failures: Sequence[Failure], part: int) -> None:
    """Error rows that every run finds anew."""
    if failures:
        ids, reasons = zip(*failures, strict=True)
        table = pa.table([ids, reasons, pa.nulls(len(ids), pa.int64())], schema=ERRORS)
        tables.write_table(tables.part_url(folder, [part]), table)


def read_failures(folder: str) -> pa.Table:
    return pa.concat_tables([ERRORS.empty_table(), *tables.read_parts(folder)])


def cause(reason: str) -> str:
    """A reason is `cause: detail`."""
    return reason.partition(": ")[0]
