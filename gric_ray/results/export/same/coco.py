"""Rewrites COCO files for the images of a copy. Like the reading of them, this holds each file in memory."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gric_ray.data.sources import annotations
from gric_ray.io import files
from gric_ray.results.export.same.placements import Placements, annotation_key
from gric_ray.results.export.same.source import SetSource, refuse_label


@dataclass(frozen=True)
class CocoFile:
    """A COCO file of a source. It describes images under the folder `scope`, and is copied to `name`."""

    source: SetSource
    url: str
    scope: str
    name: str

    def read(self) -> dict[str, Any]:
        return dict(json.loads(files.read(self.url)))


def require_known_labels(source: SetSource, some: Sequence[CocoFile]) -> None:
    """Refuse a new label that the annotations have no category for, or no box."""
    known = {str(category["name"]) for file in some if source.relabelled for category in file.read()["categories"]}
    for item, label in source.relabelled:
        if item.label is None or label not in known:
            refuse_label(item, label, "it has no box" if item.label is None else "COCO's categories lack that class")


def write_joined(url: str, some: Sequence[CocoFile], part: str, placements: Placements) -> None:
    """Write one file with what `some` files say of a part's images. Ids are kept, unless several files are joined.

    A new label goes to the boxes that gave the image its old one.
    """
    joined: dict[str, Any] = {}
    image_ids, annotation_ids = itertools.count(1), itertools.count(1)
    for file in some:
        record, split = file.read(), annotations.coco_split(file.url)
        joined = joined or record | {"images": [], "annotations": [], "categories": list(record["categories"])}
        categories = {category["id"]: category for category in record["categories"]}
        by_image: dict[Any, list[dict[str, Any]]] = {}
        for annotation in record["annotations"]:
            by_image.setdefault(annotation["image_id"], []).append(annotation)
        for image in record["images"]:
            key = annotation_key(annotations.row_of(image["file_name"], file.scope) | {"split": split})
            for placed in placements.find(file.source.name, part, key)[:1]:
                copy = image | ({"file_name": placed.name} if file.source.selection.is_split else {})
                joined["images"].append(copy := copy | ({"id": next(image_ids)} if some[1:] else {}))
                for annotation in by_image.get(image["id"], ()):
                    category = categories[annotation["category_id"]]
                    if placed.new_label and str(category["name"]) == placed.old_label:
                        category = {"name": placed.new_label}
                    ids = {"image_id": copy["id"], "category_id": _id_among(joined["categories"], category)}
                    joined["annotations"].append(annotation | ids | ({"id": next(annotation_ids)} if some[1:] else {}))
    files.write(url, json.dumps(joined).encode())


def _id_among(categories: list[dict[str, Any]], category: dict[str, Any]) -> Any:
    """Return a category's id in the joined file. One that is new to it is added."""
    same = [known["id"] for known in categories if str(known["name"]) == str(category["name"])]
    if not same:
        categories.append(category | {"id": 1 + max((int(known["id"]) for known in categories), default=0)})
        return categories[-1]["id"]
    return category["id"] if category.get("id") in same else same[0]
