"""Reads the files that label a folder's images: Hugging Face metadata and COCO boxes. They are held in memory."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from gric_ray.data.sources import file_lists
from gric_ray.data.sources.base import METADATA_COLUMN
from gric_ray.data.sources.folders import split_of
from gric_ray.errors import InputError, first_line
from gric_ray.io import files, text

METADATA = ("metadata.csv", "metadata.jsonl")
COCO = ("_annotations.coco.json", "annotations.json", "instances.json", "labels.json", "coco.json", "result.json")
_LABEL_FIELDS = ("label", "class", "classname", "cls", "category")

# A row for each image, or for each of its boxes. Its path starts with `scope` and ends with `name`.
ANNOTATIONS = pa.schema(
    dict.fromkeys(["base", "name", "scope", "split", "label", METADATA_COLUMN], pa.string())
    | {"box": pa.list_(pa.float64())}
)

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


def read_metadata(url: str, scope: str, column: str | None) -> Iterator[Row]:
    """Read a Hugging Face metadata file. Yields nothing if it has no column of file names."""
    contents = text.Text.at(url)
    if url.endswith(".jsonl"):
        try:
            objects = (json.loads(line) for line in contents if line.strip())
            for fields in (fields for fields in objects if isinstance(fields, dict) and "file_name" in fields):
                yield row_of(str(fields["file_name"]), scope) | {
                    "label": label_in(fields, column),
                    METADATA_COLUMN: metadata_json(fields),
                }
        except json.JSONDecodeError as error:
            raise InputError(f"{url} has a line that is not JSON: {error.doc[:60]!r}") from error
    elif text.table(contents, {"path": ("filename",)}, required="path") is not None:
        for path, label, cells in file_lists.entries_of(url, column):
            yield row_of(path, scope) | {"label": label, METADATA_COLUMN: cells}


def read_coco(url: str, scope: str) -> Iterator[Row]:
    """Read a COCO file as a row for each image and each box. Yields nothing for JSON of another kind."""
    try:
        record = json.loads(files.read(url))
    except ValueError as error:
        raise InputError(f"{url} is not JSON: {first_line(error)}") from error
    if not (isinstance(record, dict) and {"images", "annotations", "categories"} <= record.keys()):
        return
    split = coco_split(url)
    try:
        images, names = {i["id"]: i for i in record["images"]}, {c["id"]: str(c["name"]) for c in record["categories"]}
        yield from (row_of(image["file_name"], scope) | {"split": split} for image in images.values())
        for found in record["annotations"]:
            image = images[found["image_id"]]
            x, y, width, height = found.get("bbox") or (0, 0, image["width"], image["height"])
            box = [
                x / image["width"],
                y / image["height"],
                (x + width) / image["width"],
                (y + height) / image["height"],
            ]
            yield row_of(image["file_name"], scope) | {"split": split, "label": names[found["category_id"]], "box": box}
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"{url} is not valid COCO JSON: {type(error).__name__} {first_line(error)}") from error


def coco_split(url: str) -> str | None:
    """Return the split that a COCO file's name mentions, as instances_val2017.json does."""
    return next(filter(None, map(split_of, re.split(r"[_.-]", posixpath.basename(url)))), None)


def row_of(name: str, scope: str) -> Row:
    """Start the row of an image that a file of annotations calls `name`."""
    name = posixpath.normpath(name.replace("\\", "/")).lstrip("./")
    return {"base": posixpath.basename(name), "name": name, "scope": scope}


def annotations_for(name: str, candidates: list[Row]) -> list[Row]:
    """Select the rows that describe the image `name`, from the `candidates` with its base name.

    If several splits have an image of that name, the rows of its own split are chosen.
    """
    matching = [row for row in candidates if name.startswith(row["scope"]) and f"/{name}".endswith(f"/{row['name']}")]
    splits = set(map(split_of, name.split("/")[:-1]))

    def match_quality(row: Row) -> tuple[bool, bool]:
        return name == row["scope"] + row["name"], row["split"] in splits

    best = max(map(match_quality, matching), default=None)
    return [row for row in matching if match_quality(row) == best]
