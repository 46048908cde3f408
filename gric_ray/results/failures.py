"""Writes and reads error rows, which say which images of a set have no score, and why."""

from collections.abc import Sequence

import pyarrow as pa

from gric_ray.data.embeddings.columns import FINGERPRINT
from gric_ray.data.embeddings.stored import Failure
from gric_ray.io import tables

ERRORS = pa.schema({"id": pa.string(), "reason": pa.string(), FINGERPRINT: pa.int64()})


def write_failures(folder: str, failures: Sequence[Failure], part: int) -> None:
    """Write errors that were met while reading embeddings. They have no fingerprint, as each job finds them again."""
    if failures:
        ids, reasons = zip(*failures, strict=True)
        table = pa.table([ids, reasons, pa.nulls(len(ids), pa.int64())], schema=ERRORS)
        tables.write_table(tables.part_url(folder, [part]), table)


def read_failures(folder: str) -> pa.Table:
    return pa.concat_tables([ERRORS.empty_table(), *tables.read_parts(folder)])


def examples_of(folder: str) -> dict[str, list[dict[str, str]]]:
    """Return a few error rows for each cause."""
    examples: dict[str, list[dict[str, str]]] = {}
    for table in tables.read_parts(folder):
        for row in table.to_pylist():
            examples.setdefault(cause(row["reason"]), []).append(row)
        examples = {why: sorted(rows, key=lambda row: row["id"])[:5] for why, rows in examples.items()}
    return examples


def cause(reason: str) -> str:
    """Return the first part of a reason, which has the form `cause: detail`."""
    return reason.partition(": ")[0]
