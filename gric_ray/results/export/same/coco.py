"""Rewrites COCO files for the images of a copy. Like the reading of them, this holds each file in memory."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gric_ray.data.boxes import LabelledBox
from gric_ray.data.sources.annotations.coco import CocoRecord, Json, coco_split, image_name
from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.results.boxes.edits import BoxEdits
from gric_ray.results.export.box_writing import coco_shape
from gric_ray.results.export.same.placements import Placements, annotation_key
from gric_ray.results.export.same.source import SetSource


@dataclass(frozen=True)
class CocoFile:
    """A COCO file of a source. It describes images under the folder `scope`, and is copied to `name`."""

    source: SetSource
    url: str
    scope: str
    name: str

    def read(self) -> CocoRecord:
        if record := CocoRecord.at(self.url):
            return record
        raise InputError(f"{self.url} is no longer a COCO file")


def write_joined(url: str, some: Sequence[CocoFile], part: str, placements: Placements) -> None:
    """Write one file with what `some` files say of a part's images. Ids are kept, unless several files are joined."""
    joined: Json = {}
    image_ids, annotation_ids = itertools.count(1), itertools.count(1)
    for file in some:
        record = file.read()
        joined = joined or record.json | {
            "images": [],
            "annotations": [],
            "categories": list(record.json["categories"]),
        }
        images, annotations = _of_part(file, record, part, placements)
        if some[1:]:
            numbers = {str(image["id"]): next(image_ids) for image in images}
            categories = {str(one["id"]): _id_among(joined["categories"], one) for one in record.json["categories"]}
            images = [image | {"id": numbers[str(image["id"])]} for image in images]
            for at, one in enumerate(annotations):
                ids = {"id": next(annotation_ids), "image_id": numbers[str(one["image_id"])]}
                annotations[at] = one | ids | {"category_id": categories.get(str(one.get("category_id")))}
        else:
            joined["categories"] = record.json["categories"]
        joined["images"] += images
        joined["annotations"] += annotations
    files.write(url, json.dumps(joined).encode())


def _of_part(file: CocoFile, record: CocoRecord, part: str, placements: Placements) -> tuple[list[Json], list[Json]]:
    """Return the entries of a part's images, and their edited annotations in their old order, with new ones last."""
    source, images, copies, added = file.source, [], dict[int, Json | None](), list[Json]()
    editor, is_moved = _Editor(record), source.selection.is_split or source.has_annotations_above
    for position, image in enumerate([*record.json["images"], *_new_images(file, record)]):
        key = annotation_key(file.scope, image_name(image), coco_split(file.url))
        for placed in placements.find(source.name, part, key)[:1]:
            images.append(image | ({"file_name": placed.name} if is_moved else {}))
            edits = source.table_edits.get((file.url, position), BoxEdits())
            for at, one in enumerate(record.objects.get(str(image["id"]), ())):
                new = edits.changed.get(at, LabelledBox(None, None))
                copies[id(one)] = new and editor.changed(one, new)
            added += [editor.new(image, box) for box in edits.added]
    return images, [*filter(None, (copies.get(id(one)) for one in record.json["annotations"])), *added]


def _new_images(file: CocoFile, record: CocoRecord) -> Iterator[Json]:
    """Yield an entry for each image that a box was added to, although no file listed it."""
    ids, listed = _ids_after(record.json["images"]), len(record.json["images"])
    for entry in sorted(file.source.new_entries, key=lambda entry: entry.position):
        if entry.url == file.url and entry.position >= listed and entry.size:
            yield {"id": next(ids), "file_name": entry.name, "width": entry.size[0], "height": entry.size[1]}


class _Editor:
    """Edits the annotations of one record. A new class is added to its categories."""

    def __init__(self, record: CocoRecord) -> None:
        annotations = record.json["annotations"]
        self._categories, self._ids = record.json["categories"], _ids_after(annotations)
        self._has_outlines = any(one.get("segmentation") for one in annotations)
        self._keypoint_values = max((len(one.get("keypoints") or ()) for one in annotations), default=0)

    def changed(self, annotation: Json, new: LabelledBox) -> Json:
        """Give an annotation a new class or bbox. A polygon stays as it was drawn, and so does its area."""
        copy = annotation | (
            {} if new.label is None else {"category_id": _id_among(self._categories, {"name": new.label})}
        )
        if new.corners is None:
            return copy
        shape = coco_shape(new.corners)
        return copy | ({"bbox": shape["bbox"]} if annotation.get("segmentation") and "area" in annotation else shape)

    def new(self, image: Json, box: LabelledBox) -> Json:
        """Make an annotation with the fields that the others have, since loaders expect them of all."""
        assert box.corners
        left, top, right, bottom = (round(edge, 2) for edge in box.corners)
        outlines = [[left, top, right, top, right, bottom, left, bottom]] * self._has_outlines
        keypoints = {"keypoints": [0] * self._keypoint_values, "num_keypoints": 0} if self._keypoint_values else {}
        plain = self.changed({"id": next(self._ids), "image_id": image["id"], "iscrowd": 0}, box)
        return plain | {"segmentation": outlines} | keypoints


def _ids_after(items: Sequence[Json]) -> Iterator[int | str]:
    """Yield unused ids, as text if the items' ids are text."""
    ids = [item["id"] for item in items if "id" in item]
    numbers = itertools.count(1 + max((int(id_) for id_ in ids if str(id_).isdecimal()), default=0))
    return map(str, numbers) if ids and isinstance(ids[0], str) else numbers


def _id_among(categories: list[Json], category: Json) -> object:
    """Return a category's id among `categories`. One that is new to them is added."""
    same = [known["id"] for known in categories if str(known["name"]) == str(category["name"])]
    if not same:
        categories.append(category | {"id": next(_ids_after(categories))})
        return categories[-1]["id"]
    return category["id"] if category.get("id") in same else same[0]
