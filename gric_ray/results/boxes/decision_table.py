"""Reads decisions on boxes from a table: the list that `export --boxes` writes, with its decision column filled in."""

from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.auditing.boxes.findings import ADD, CHANGE, REMOVE, Row, corners_in
from gric_ray.errors import InputError
from gric_ray.io import tables
from gric_ray.results.boxes.decisions import BoxDecision, Standing
from gric_ray.results.boxes.suspects import accepted, box_classes, box_files, decision_on
from gric_ray.results.decision_tables import BOX_KEY, known_label, loose_ids, loose_label, table_rows
from gric_ray.results.decisions import KEEP, RELABEL
from gric_ray.results.folder import ResultFolder, ResultSet

ACCEPT = "accept"
TABLE_CHOICES = (ACCEPT, KEEP, REMOVE, RELABEL)

_COLUMNS = {"id": ("id",), "set": ("set",), "decision": ("decision",), "label": ("newlabel", "new_label")} | BOX_KEY


def with_table(
    standing: Mapping[str, Standing], url: str, folder: ResultFolder, results: Sequence[ResultSet]
) -> dict[str, Standing]:
    """Add a table's decisions to the `standing` ones of each set. A row that matches no box is an error."""
    rows = [row | {"decision": row["decision"].lower()} for row in table_rows(url, _COLUMNS) if row["decision"]]
    if not rows:
        raise InputError(f"{url} holds no decisions")
    ids, by_box = loose_ids(pa.array([row["id"] for row in rows])), dict[tuple[str, str], list[Row]]()
    for id_, row in zip(ids.to_pylist(), rows, strict=True):
        by_box.setdefault((id_, row["box_key"].lower()), []).append(row)
    joined = {name: {id_: dict(own) for id_, own in some.items()} for name, some in standing.items()}
    for result in results:
        labels = set(box_classes(result))
        for id_, boxes in _boxes_of(folder, result, ids):
            among = [box["box_key"] for box in boxes if box["box"]]
            pairs = [(one, row) for one in boxes for row in by_box.get((id_, one["box_key"]), ())]
            for box, row in pairs:
                if (row.get("set") or result.name).lower() == result.name.lower():
                    own = joined.setdefault(result.name, {}).setdefault(box["id"], {})
                    if earlier := decision_on(box, own):
                        del own[earlier.box_key]
                    own[box["box_key"]], row["is_used"] = _decision(url, row, box, among, labels), "yes"
    if lost := [row for row in rows if "is_used" not in row]:
        raise InputError(
            f"{url}: {len(lost):,} of its rows match no box of this audit, such as {lost[0]['box_key']!r} of "
            f"{lost[0]['id']!r}; list the boxes again with export --boxes"
        )
    return joined


def _boxes_of(folder: ResultFolder, result: ResultSet, ids: pa.Array) -> Iterator[tuple[str, list[Row]]]:
    """Yield the rows of each of these images, with its id as a spreadsheet would leave it."""
    for url in box_files(folder, result):
        rows, by_id = tables.read_table(url), dict[str, list[Row]]()
        rows = rows.filter(pc.is_in(loose_ids(rows["id"]), ids))
        for id_, row in zip(loose_ids(rows["id"]).to_pylist(), rows.to_pylist(), strict=True):
            by_id.setdefault(id_, []).append(row)
        yield from by_id.items()


def _decision(url: str, row: Row, box: Row, among: Sequence[str], labels: set[str]) -> BoxDecision:
    key, said = box["box_key"], row["decision"]
    if said not in TABLE_CHOICES:
        raise InputError(
            f"{url}: the decision on a box of {row['id']!r} is {said!r}, not one of {', '.join(TABLE_CHOICES)}"
        )
    if said == ACCEPT:
        return accepted(box, among)
    if said != RELABEL:  # keeping the annotations as they are dismisses a proposed box
        return BoxDecision(key, said) if box["box"] else BoxDecision(key, REMOVE, corners=corners_in(box))
    if not row.get("label"):
        raise InputError(f"{url}: a row says relabel a box of {row['id']!r}, and has no new_label")
    label = known_label(row["label"], labels, {loose_label(label): label for label in labels})
    return BoxDecision(key, CHANGE, label) if box["box"] else BoxDecision(key, ADD, label, corners_in(box), among)
