"""Edits the boxes in a row of Hugging Face metadata, which has them as a list of objects or as an object of lists."""

from collections.abc import Iterator

from gric_ray.data.boxes import LabelledBox
from gric_ray.data.sources.annotations.metadata import OBJECTS, Row, object_label_field, objects_in
from gric_ray.results.boxes.edits import BoxEdits
from gric_ray.results.export.box_writing import coco_shape


def edited(row: Row, edits: BoxEdits, pattern: Row, ids: Iterator[int]) -> Row:
    """Apply edits in pixels. A new object gets one of `ids`, and the fields of the objects in the row `pattern`."""
    like = objects_in(pattern)[0]
    kept = ((one, edits.changed.get(at, LabelledBox(None, None))) for at, one in enumerate(objects_in(row)))
    objects = [_changed(one, new, like) for one, new in kept if new]
    for box in edits.added:
        blank = dict.fromkeys(like) | ({"id": next(ids)} if isinstance(like.get("id"), int) else {})
        objects.append(_changed(blank, box, like))
    if isinstance(pattern[OBJECTS], list):
        return row | {OBJECTS: objects}
    return row | {OBJECTS: (row.get(OBJECTS) or {}) | {key: [one.get(key) for one in objects] for key in like}}


def _changed(one: Row, new: LabelledBox, like: Row) -> Row:
    """Keep each field's type, since a Parquet file's columns have one."""
    copy = dict(one)
    if new.label is not None and (field := object_label_field(like)):
        copy[field] = int(new.label) if isinstance(like[field], int) else new.label
    if new.corners:
        shape = coco_shape(new.corners)
        are_whole = all(isinstance(value, int) for value in like["bbox"] or [0.0])
        copy["bbox"] = list(map(round, shape["bbox"])) if are_whole else shape["bbox"]
        if "area" in like:
            copy["area"] = round(shape["area"]) if isinstance(like["area"], int) else shape["area"]
    return copy
