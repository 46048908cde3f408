"""Reads a set's box findings, and joins them with the decisions on them."""

from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.auditing.boxes.findings import ADD, CHANGE, PROPOSED, REMOVE, SUGGESTED_EDGES, Row, corners_in
from gric_ray.auditing.boxes.geometry import overlaps_any
from gric_ray.errors import InputError
from gric_ray.io import tables
from gric_ray.results.boxes.decisions import BoxDecision, Standing
from gric_ray.results.folder import ResultFolder, ResultSet
from gric_ray.results.layout import BOXES
from gric_ray.results.records import AuditRecord


def has_boxes(result: ResultSet) -> bool:
    return isinstance(result.record, AuditRecord) and result.record.boxes is not None


def box_classes(result: ResultSet) -> list[str]:
    """Return the classes that a set's boxes have, the commonest first."""
    counts = result.record.boxes.classes if isinstance(result.record, AuditRecord) and result.record.boxes else {}
    return sorted(filter(None, counts), key=lambda name: (-counts[name], name))


def box_files(folder: ResultFolder, result: ResultSet) -> list[str]:
    return list(tables.parts(folder.layout.of_set(BOXES, result.name))) if has_boxes(result) else []


def suspects_in(url: str) -> pa.Table:
    """Read the rows of one file that have a fault."""
    rows = tables.read_table(url)
    return rows.filter(pc.greater(pc.list_value_length(rows["faults"]), 0))


def decision_on(row: Row, decisions: Mapping[str, BoxDecision]) -> BoxDecision | None:
    """Find a row's decision among its image's. A later audit proposes a box a little elsewhere, under another key."""
    if row["box"] or row["box_key"] in decisions:
        return decisions.get(row["box_key"])
    proposed = (one for key, one in decisions.items() if key.startswith(PROPOSED))
    return next((one for one in proposed if overlaps_any(corners_in(row), [one.corners])), None)


def undecided(folder: ResultFolder, result: ResultSet, standing: Standing) -> Iterator[Row]:
    """Yield the suspects on which no decision stands."""
    for url in box_files(folder, result):
        yield from (row for row in suspects_in(url).to_pylist() if not decision_on(row, standing.get(row["id"], {})))


def accepted(row: Row, among: Sequence[str]) -> BoxDecision:
    """Return the decision that carries out the audit's suggestion for a row."""
    key, action = row["box_key"], row["suggested_action"] if row["box"] else ADD
    if action == ADD:
        return BoxDecision(key, ADD, row["suggested_label"], corners_in(row), among)
    if action == CHANGE:
        label = row["suggested_label"] if "wrong_label" in row["faults"] else None
        return BoxDecision(key, CHANGE, label, corners_in(row, SUGGESTED_EDGES), among)
    if action == REMOVE:
        return BoxDecision(key, REMOVE, among=among)
    raise InputError(f"box {row['box']} of {row['id']} has no fault, so there is no suggestion to accept")
