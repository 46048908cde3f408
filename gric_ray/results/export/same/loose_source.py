"""Finds the annotations of a source of loose files, and refuses decisions that they have no place for."""

import posixpath
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gric_ray.data.sources.annotations import metadata
from gric_ray.data.sources.annotations.image_tables import ImageTables
from gric_ray.data.sources.annotations.label_files import LabelFiles
from gric_ray.io import files
from gric_ray.results.boxes.suspects import box_classes
from gric_ray.results.export.same.coco import CocoFile
from gric_ray.results.export.same.label_files import LabelFileCopier
from gric_ray.results.export.same.listing_tables import ImageTable
from gric_ray.results.export.same.source import SetSource, refuse, refuse_label, require_same_kind
from gric_ray.results.export.same.yolo import YoloEditor


@dataclass(frozen=True)
class LooseSource:
    """A source of loose files, with the tables, COCO files or label files that label them."""

    source: SetSource
    tables: Sequence[ImageTable]
    coco_files: Sequence[CocoFile]
    label_files: LabelFileCopier | None

    @classmethod
    def checked(cls, source: SetSource, box_labels: Collection[str]) -> "LooseSource":
        """Find a source's annotations, and refuse new labels that they cannot hold.

        `box_labels` are the classes that decisions give to boxes in any set, so that all sets number new ones alike.
        """
        spec, found, tables, coco_files = source.spec, source.spec.layout.annotations, [], []
        if spec.is_list:
            name = posixpath.basename(files.without_query(spec.url))
            name = "list" + posixpath.splitext(name)[1] if source.selection.is_split else name
            tables.append(ImageTable(source, spec.url, "", name))
        for url, scope in found.tables if isinstance(found, ImageTables) else ():
            if url.endswith(metadata.NAMES):
                tables.append(metadata_table(source, url))
            else:
                is_renamed = source.selection.is_split or source.has_annotations_above
                coco_files.append(
                    CocoFile(source, url, scope, "annotations.json" if is_renamed else name_in(source, url))
                )
        _require_known_labels(source)
        _require_room_in_metadata(source)
        copier = LabelFileCopier.of(source, found, box_labels) if isinstance(found, LabelFiles) else None
        return cls(source, tables, coco_files, copier)

    @property
    def yolo(self) -> YoloEditor | None:
        return self.label_files.yolo if self.label_files else None

    @property
    def form(self) -> object:
        """What two sources must share for their images to be pooled."""
        tables, names = sorted({table.form for table in self.tables}), self.yolo and self.yolo.names
        return self.source.spec.is_list, tables, bool(self.coco_files), bool(self.label_files), names

    @property
    def rewritten(self) -> set[str]:
        """The URLs of the files that are not copied as they are."""
        names_file = self.yolo.yolo.url if self.yolo else None
        return {*(t.url for t in self.tables), *(f.url for f in self.coco_files), *filter(None, [names_file])}


def _require_known_labels(source: SetSource) -> None:
    """Refuse a new label for a whole image that its source has no place for."""
    declared = source.annotated.annotations.class_names if source.annotated else []
    for item, label in source.relabelled:
        if source.has_class_folders:
            source.require_class_folders(item, label)
        elif source.annotated and item.label is None:
            refuse_label(item, label, "it has no box to take that label")
        elif declared and label not in declared:
            is_yolo = isinstance(source.spec.layout.annotations, LabelFiles)
            refuse_label(item, label, ("YOLO's names" if is_yolo else "COCO's categories") + " lack that class")
        elif not declared:
            require_same_kind(item, label)


def _require_room_in_metadata(source: SetSource) -> None:
    """Refuse a box for an image that has no row, and a class name where the rows number their classes."""
    are_numbers = all(map(str.isdecimal, box_classes(source.result) or [""]))
    for one in source.decided.values():
        if any(placed.entry.url.endswith(metadata.NAMES) for placed in one.entries):
            if one.is_new:
                refuse(f"a box was added to {one.item.id}, but its metadata file has no row for that image")
            if are_numbers and (names := [label for label in one.edits.labels if not label.isdecimal()]):
                refuse(f"a box of {one.item.id} was given the class {names[0]!r}, but its source numbers its classes")


def name_in(source: SetSource, url: str) -> str:
    """Return a file's path from the source's root. One from above the source goes to the root."""
    root = source.spec.root
    return url[len(root) + 1 :] if url.startswith(f"{root}/") else posixpath.basename(url)


def metadata_table(source: SetSource, url: str) -> ImageTable:
    name = name_in(source, url)
    folder, slash, base = name.rpartition("/")
    return ImageTable(source, url, folder + slash, base if source.selection.is_split else name)
