"""Lists the suspect boxes of a selection, worst first, with a column in which a decision can be written."""

import itertools
from collections.abc import Iterator

import pyarrow as pa

from gric_ray.auditing.boxes.findings import BOX_FINDINGS, reason_for, severity
from gric_ray.errors import InputError
from gric_ray.io.sorting import external_sort
from gric_ray.results.boxes.suspects import has_boxes, undecided
from gric_ray.results.export.selection import Selection

_FIRST = dict.fromkeys(["path", "set", "id", "reason", "decision", "new_label"], pa.string()) | {"score": pa.float64()}
_LISTED = pa.unify_schemas([pa.schema(_FIRST), BOX_FINDINGS])
_BATCH_ROWS = 8192


def suspect_boxes(selection: Selection, faults: set[str]) -> Iterator[pa.Table]:
    """Yield an empty table with the columns, and then the undecided suspects: all, or those with one of `faults`."""
    if lacking := [result.name for result in selection.sets if not has_boxes(result)]:
        raise InputError(f"the set {lacking[0]} was not audited with --boxes, so it has no boxes to list")
    rows = (
        row
        | {"path": result.images.path_of(row["id"]), "set": result.name}
        | {"reason": reason_for(row), "score": severity(row)}
        for result in selection.sets
        for row in undecided(selection.folder, result, selection.box_decisions[result.name])
        if not faults or faults.intersection(row["faults"])
    )
    batches = iter(lambda: list(itertools.islice(rows, _BATCH_ROWS)), [])
    order = [("score", "descending"), ("set", "ascending"), ("id", "ascending"), ("box_key", "ascending")]
    ordered = external_sort((pa.Table.from_pylist(batch, _LISTED) for batch in batches), order)
    return itertools.chain([_LISTED.empty_table()], ordered)
