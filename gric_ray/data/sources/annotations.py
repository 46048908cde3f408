"""Files that describe a folder's images: Hugging Face's metadata, and COCO's boxes. They are held in memory."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from gric_ray.data.sources import file_lists
from gric_ray.data.sources.base import CELLS
from gric_ray.data.sources.folders import split_of
from gric_ray.errors import InputError, first_line
from gric_ray.io import files, text

METADATA = ("metadata.csv", "metadata.jsonl")
COCO = ("_annotations.coco.json", "annotations.json", "instances.json", "labels.json", "coco.json", "result.json")
_LABEL_FIELDS = ("label", "class", "classname", "cls", "category")

# A row for each image, or for each of its boxes. `name` is the end of its path, and `scope` the start.
ANNOTATIONS = pa.schema(
    dict.fromkeys(["base", "name", "scope", "split", "label", CELLS], pa.string()) | {"box": pa.list_(pa.float64())}
)

Row = dict[str, Any]


def label_in(fields: Mapping[str, Any], column: str | None) -> str | None:
    """Of a JSON object. A list gives an image no one class."""
    spelled = {text.heading(name): value for name, value in fields.items() if isinstance(value, str | int | float)}
    label = next(
        (spelled[name] for name in ([text.heading(column)] if column else _LABEL_FIELDS) if name in spelled), ""
    )
    return None if str(label).strip() in ("", "-1") else str(label).strip()


def cells_of(fields: Mapping[str, Any]) -> str:
    return json.dumps({name: str(value) for name, value in fields.items() if isinstance(value, str | int | float)})


def read_metadata(url: str, scope: str, column: str | None) -> Iterator[Row]:
    """Nothing, for a file of that name which names no images."""
    contents = text.Text.at(url)
    if url.endswith(".jsonl"):
        try:
            objects = (json.loads(line) for line in contents if line.strip())
            for fields in (fields for fields in objects if isinstance(fields, dict) and "file_name" in fields):
                yield _row(str(fields["file_name"]), scope) | {
                    "label": label_in(fields, column),
                    CELLS: cells_of(fields),
                }
        except json.JSONDecodeError as error:
            raise InputError(f"{url} has a line that is not JSON: {error.doc[:60]!r}") from error
    elif text.table(contents, {"path": ("filename",)}, required="path") is not None:
        for path, label, cells in file_lists.entries_of(url, column):
            yield _row(path, scope) | {"label": label, CELLS: cells}


def read_coco(url: str, scope: str) -> Iterator[Row]:
    """Nothing, for JSON of another kind."""
    try:
        record = json.loads(files.read(url))
    except ValueError as error:
        raise InputError(f"{url} is not JSON: {first_line(error)}") from error
    if not (isinstance(record, dict) and {"images", "annotations", "categories"} <= record.keys()):
        return
    split = next(filter(None, map(split_of, re.split(r"[_.-]", posixpath.basename(url)))), None)
    try:
        images, names = {i["id"]: i for i in record["images"]}, {c["id"]: str(c["name"]) for c in record["categories"]}
        yield from (_row(image["file_name"], scope) | {"split": split} for image in images.values())
        for found in record["annotations"]:
            image = images[found["image_id"]]
            x, y, width, height = found.get("bbox") or (0, 0, image["width"], image["height"])
            box = [
                x / image["width"],
                y / image["height"],
                (x + width) / image["width"],
                (y + height) / image["height"],
            ]
            yield _row(image["file_name"], scope) | {"split": split, "label": names[found["category_id"]], "box": box}
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"{url} is not as COCO has it: {type(error).__name__} {first_line(error)}") from error


def _row(name: str, scope: str) -> Row:
    name = posixpath.normpath(name.replace("\\", "/")).lstrip("./")
    return {"base": posixpath.basename(name), "name": name, "scope": scope}


def rows_about(name: str, candidates: list[Row]) -> list[Row]:
    """Those of one image, among the rows of its base name. Where splits repeat a name, its own split's."""
    some = [row for row in candidates if name.startswith(row["scope"]) and f"/{name}".endswith(f"/{row['name']}")]
    splits = set(map(split_of, name.split("/")[:-1]))

    def fit(row: Row) -> tuple[bool, bool]:
        return name == row["scope"] + row["name"], row["split"] in splits

    best = max(map(fit, some), default=None)
    return [row for row in some if fit(row) == best]
