"""Reads Hugging Face's metadata files, which have a row for each image, and labels from any such JSON object."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from gric_ray.data.boxes import LabelledBox
from gric_ray.data.sources import file_lists
from gric_ray.data.sources.annotations.records import Entry, number_in, stated_size
from gric_ray.errors import InputError, first_line
from gric_ray.io import tables, text

NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
OBJECTS = "objects"

_LABEL_FIELDS = ("label", "class", "classname", "cls", "category")
_OBJECT_LABEL_FIELDS = (*_LABEL_FIELDS, "categories", "labels", "classes", "category_id")

Row = dict[str, Any]


def label_in(fields: Mapping[str, Any], column: str | None) -> str | None:
    """Find the label in a JSON object: its field `column`, else one with a usual name.

    Lists are skipped, since they give an image no single class.
    """
    label = "" if (name := label_field(fields, column)) is None else str(fields[name]).strip()
    return None if label in ("", "-1") else label


def label_field(fields: Mapping[str, Any], column: str | None) -> str | None:
    """Return the name of the field that `label_in` reads."""
    by_heading = {text.heading(name): name for name, value in fields.items() if isinstance(value, str | int | float)}
    wanted = [text.heading(column)] if column else _LABEL_FIELDS
    return next((by_heading[name] for name in wanted if name in by_heading), None)


def metadata_json(fields: Mapping[str, Any]) -> str:
    """Serialise the scalar fields of a JSON object for a listing's `METADATA_COLUMN` column."""
    return json.dumps({name: str(value) for name, value in fields.items() if isinstance(value, str | int | float)})


def read(url: str, scope: str, column: str | None) -> Iterator[Entry]:
    """Read a metadata file. Yields nothing if it has no column of file names."""
    if not url.endswith(".csv"):
        for position, row in enumerate(rows_of(url)):
            if row.get("file_name"):
                entry = Entry(url, _boxes(row, url), size=stated_size(row.get("width"), row.get("height")))
                whole = {"label": label_in(row, column), "cells": metadata_json(row), "name": str(row["file_name"])}
                yield entry._replace(**whole, scope=scope, position=position)  # type: ignore[arg-type]
    elif text.table(text.Text.at(url), {"path": ("filename",)}, required="path") is not None:
        for position, (path, label, cells) in enumerate(file_lists.entries_of(url, column)):
            yield Entry(url, label=label, cells=cells, name=path, scope=scope, position=position)


def rows_of(url: str) -> Iterator[Row]:
    """Yield the rows of a Parquet or JSON-lines file."""
    if url.endswith(".parquet"):
        try:
            table = tables.read_table(url)
        except tables.DAMAGE_ERRORS as error:
            raise InputError(f"cannot read {url}: {first_line(error)}") from error
        yield from (row for batch in table.to_batches(8192) for row in batch.to_pylist())
        return
    try:
        yield from (row for row in map(json.loads, filter(str.strip, text.Text.at(url))) if isinstance(row, dict))
    except json.JSONDecodeError as error:
        raise InputError(f"{url} has a line that is not JSON: {error.doc[:60]!r}") from error


def objects_in(row: Row) -> list[Row]:
    """Return a row's annotated objects, which it holds as a list of objects or as an object of lists."""
    objects = row.get(OBJECTS)
    if isinstance(objects, dict) and isinstance(objects.get("bbox"), list):
        count = len(objects["bbox"])
        lists = {key: values for key, values in objects.items() if isinstance(values, list) and len(values) == count}
        return [{key: values[at] for key, values in lists.items()} for at in range(count)]
    return [one for one in objects if isinstance(one, dict) and "bbox" in one] if isinstance(objects, list) else []


def object_label_field(fields: Mapping[str, Any]) -> str | None:
    return next((name for name in _OBJECT_LABEL_FIELDS if name in fields), None)


def _boxes(row: Row, url: str) -> list[LabelledBox]:
    boxes = []
    for one in objects_in(row):
        try:
            x, y, width, height = map(number_in, one["bbox"] or (0, 0, 0, 0))
        except (TypeError, ValueError) as error:
            raise InputError(f"{url}: {one['bbox']!r} of {row['file_name']} is not x, y, width and height") from error
        label = one.get(object_label_field(one) or "")
        corners = (x, y, x + width, y + height) if one["bbox"] else None
        boxes.append(LabelledBox(None if label is None else str(label), corners))
    return boxes
