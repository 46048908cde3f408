"""Reads COCO annotations: one JSON file with a list of images, a list of objects and a list of categories."""

import json
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gric_ray.data.boxes import Corners, LabelledBox, bounds_of
from gric_ray.data.sources.annotations.records import Entry, ProblemCount, number_in, stated_size
from gric_ray.data.sources.folders import split_of
from gric_ray.errors import InputError, first_line
from gric_ray.io import files

USUAL_NAMES = "_annotations.coco.json annotations.json instances.json labels.json coco.json result.json".split()

_MIN_BOXES_TO_DOUBT_UNITS = 5

Json = dict[str, Any]


@dataclass(frozen=True)
class CocoRecord:
    """The contents of a COCO file. Ids are compared as text, since tools write 7 in one list and "7" in another."""

    url: str
    json: Json

    @classmethod
    def at(cls, url: str) -> "CocoRecord | None":
        """Read a file, or return None for JSON of another kind."""
        try:
            record = json.loads(files.read(url))
        except ValueError as error:
            raise InputError(f"{url} is not JSON: {first_line(error)}") from error
        is_coco = isinstance(record, dict) and {"images", "annotations", "categories"} <= record.keys()
        return cls(url, record) if is_coco else None

    @cached_property
    def names(self) -> dict[str, str]:
        """Each category's name, by its id."""
        return {str(category["id"]): str(category["name"]) for category in self.json["categories"]}

    @cached_property
    def objects(self) -> dict[str, list[Json]]:
        """Each image's annotations, by its id."""
        found: dict[str, list[Json]] = {}
        for annotation in self.json["annotations"]:
            found.setdefault(str(annotation.get("image_id")), []).append(annotation)
        return found

    @property
    def without_image(self) -> ProblemCount:
        """The objects whose image_id the file does not list."""
        lost = self.objects.keys() - {str(image["id"]) for image in self.json["images"]}
        return ProblemCount(sum(len(self.objects[id_]) for id_ in lost), min(lost, default=None))

    def label_of(self, annotation: Json) -> str | None:
        category = annotation.get("category_id")
        return None if category is None else self.names.get(str(category), str(category))

    def entries(self, scope: str) -> list[Entry]:
        """Return an entry for each image."""
        entries, split = [], coco_split(self.url)
        for position, image in enumerate(self.json["images"]):
            objects = self.objects.get(str(image["id"]), [])
            boxes = [LabelledBox(self.label_of(one), _corners(one), one.get("iscrowd") in (1, "1")) for one in objects]
            size, name = stated_size(image.get("width"), image.get("height")), image_name(image)
            entries.append(Entry(self.url, boxes, size=size, name=name, scope=scope, split=split, position=position))
        return [entry._replace(has_corner_boxes=True) for entry in entries] if _gives_corners(entries) else entries


def coco_split(url: str) -> str | None:
    """Return the split that a COCO file's name mentions, as instances_val2017.json does."""
    return next(filter(None, map(split_of, re.split(r"[_.-]", posixpath.basename(url)))), None)


def image_name(image: Json) -> str:
    return str(image.get("file_name") or image.get("path") or image.get("coco_url") or image["file_name"])


def _corners(annotation: Json) -> Corners | None:
    """Return an object's bbox, or else the bounds of its polygons or of its run-length mask."""
    bbox, outline = annotation.get("bbox") or (), annotation.get("segmentation")
    if any(bbox) and None not in bbox:
        x, y, width, height = map(number_in, bbox[:4])
        return x, y, x + width, y + height
    if isinstance(outline, dict):
        return _mask_bounds(outline)
    polygons = (polygon if isinstance(polygon, list) else [polygon] for polygon in outline or ())
    points = [number_in(value) for polygon in polygons for value in polygon]
    return bounds_of(points) if len(points) >= 4 else None


def _mask_bounds(mask: Json) -> Corners | None:
    """Find the bounds of a mask, whose runs alternate between background and object, column by column."""
    height, counts = int(mask["size"][0]), mask["counts"]
    ends = np.cumsum(list(_unpacked_runs(counts)) if isinstance(counts, str) else counts)
    starts, stops = ends[:-1:2], ends[1::2]
    if not (stops > starts).any():
        return None
    (left, top), (right, bottom) = divmod(starts[stops > starts], height), divmod(stops[stops > starts] - 1, height)
    rows = (0, height) if (left != right).any() else (top.min(), bottom.max() + 1)
    return float(left.min()), float(rows[0]), float(right.max() + 1), float(rows[1])


def _unpacked_runs(packed: str) -> Iterator[int]:
    """Read COCO's compressed runs: five bits a character, and from the fourth on, each relative to the one two back."""
    runs, value, shift = list[int](), 0, 0
    for code in (ord(character) - 48 for character in packed):
        value, shift = value | (code & 0x1F) << shift, shift + 5
        if not code & 0x20:
            runs.append(value - (bool(code & 0x10) << shift) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return iter(runs)


def _gives_corners(entries: list[Entry]) -> bool:
    """Tell whether a file has right and bottom in the place of width and height.

    Then every box makes sense that way, while many reach far outside their images as they stand.
    """
    boxes = [(*box.corners, *entry.size) for entry in entries if entry.size for box in entry.boxes if box.corners]
    if len(boxes) < _MIN_BOXES_TO_DOUBT_UNITS:
        return False
    starts, stops, sizes = np.split(np.array(boxes), 3, axis=1)
    fits = (stops - starts > starts) & (stops - starts <= sizes + 1)
    return bool(fits.all() and (stops > 1.05 * sizes).any(axis=1).mean() > 0.25)
