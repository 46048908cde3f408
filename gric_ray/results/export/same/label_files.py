"""Copies the label files of a YOLO or Pascal VOC data set, with the decisions on their boxes."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self
from xml.etree import ElementTree

from gric_ray.data.sources.annotations.label_files import LabelFiles
from gric_ray.data.sources.annotations.yolo import Line, Yolo, decoded
from gric_ray.data.sources.base import Item, to_items
from gric_ray.data.sources.side_files import stem_of
from gric_ray.results.boxes.edits import BoxEdits
from gric_ray.results.export.annotated import file_of
from gric_ray.results.export.box_writing import voc_root
from gric_ray.results.export.same import voc
from gric_ray.results.export.same.source import SetSource
from gric_ray.results.export.same.yolo import YoloEditor

_SAMPLED_IMAGES = 50


@dataclass(frozen=True)
class LabelFileCopier:
    source: SetSource
    labels: LabelFiles
    yolo: YoloEditor | None

    @classmethod
    def of(cls, source: SetSource, labels: LabelFiles, new_labels: Iterable[str]) -> Self:
        if labels.yolo is None:
            return cls(source, labels, None)
        return cls(source, labels, YoloEditor.of(labels.yolo, new_labels, _first_line(source, labels, labels.yolo)))

    def file_for(self, item: Item, image: str) -> tuple[str, bytes] | None:
        """Return the path and contents of the label file of an image that is copied to the path `image`."""
        name, decided = file_of(item).name, self.source.decided.get(item.id)
        placed, edits = next(decided.edits_by_entry()) if decided and decided.entries else (None, BoxEdits())
        if found := self.labels.read_file(name):
            rule, _, data = found
        elif placed and edits.added:
            size = round(placed.canvas.width), round(placed.canvas.height)
            rule = self.labels.rule_for(name)
            data = b"" if self.yolo else ElementTree.tostring(voc_root(posixpath.basename(image), size))
        else:
            return None
        if self.yolo:
            data = self.yolo.edited(data, edits) if edits else data
        else:
            is_renamed = posixpath.basename(image) != posixpath.basename(item.id)
            data = voc.edited(data, edits, posixpath.basename(image) if is_renamed else None)
        rule = self.source.rule_in_copy or rule
        return rule.name_for(image) or stem_of(image) + rule.ending, data


def _first_line(source: SetSource, labels: LabelFiles, yolo: Yolo) -> Line | None:
    """Find a line of the data set, as the pattern for a box that is added to an image which has none."""
    listings = source.result.images.listings
    if not (listings and source.decided):
        return None
    items = source.result.images.locate(
        {i.id: None for i in to_items(listings.load(min(listings.keys())).items[:_SAMPLED_IMAGES])}
    )
    found = filter(None, (labels.read_file(file_of(item).name) for item in items.values() if not item.problem))
    lines = (yolo.parse(line) for *_, data in found for line in decoded(data).splitlines())
    return next((line for line in lines if line and line.corners), None)
