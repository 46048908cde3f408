"""Describes the layout of a set's source, and refuses what a copy in that layout could not hold."""

import posixpath
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn, Self

from gric_ray.data.sources.annotations.label_files import USUAL_YOLO_RULE, LabelFiles
from gric_ray.data.sources.annotations.records import Entry, normalise_boxes, size_of_file
from gric_ray.data.sources.base import Item
from gric_ray.data.sources.discovery import SourceSpec
from gric_ray.data.sources.folders import split_of
from gric_ray.data.sources.kinds import EMBEDDINGS
from gric_ray.data.sources.masks import has_no_classes
from gric_ray.data.sources.parquet_images import Arrays
from gric_ray.data.sources.side_files import SideFile
from gric_ray.errors import InputError
from gric_ray.results.boxes.edits import BoxEdits
from gric_ray.results.export.annotated import AnnotatedItem, AnnotatedSet, file_of, source_spec
from gric_ray.results.export.names import hashed_name, is_safe_path, safe_folder
from gric_ray.results.export.samples import Sample
from gric_ray.results.export.selection import Selection
from gric_ray.results.folder import ResultSet


@dataclass(frozen=True)
class SetSource:
    """One set of an export, with its source as it is now."""

    selection: Selection
    result: ResultSet
    spec: SourceSpec

    @classmethod
    def of(cls, selection: Selection, result: ResultSet) -> Self:
        """Look at a set's source. Refuses one whose images are not stored as such."""
        images = result.images
        if images.set_version.kind in (EMBEDDINGS, Arrays.name) or not images.listings:
            what = "NumPy arrays" if images.listings else "embeddings, not images"
            refuse(f"the set {result.name} is {what}")
        if images.has_crops:
            refuse(f"the images of the set {result.name} are boxes that --crop-boxes cut out of its files")
        return cls(selection, result, source_spec(selection, result))

    @property
    def name(self) -> str:
        return self.result.name

    @property
    def label_column(self) -> str | None:
        return self.spec.options.label_column

    @property
    def has_class_folders(self) -> bool:
        """Whether it is loose files, each of which has the label of its folder."""
        return self.result.images.has_own_files and not (self.spec.is_list or self.spec.layout.has_labels)

    @cached_property
    def relabelled(self) -> list[tuple[Item, str]]:
        """The images that a decision gives another label than their source does, each with that label."""
        return self.selection.relabelled(self.result)

    @cached_property
    def annotated(self) -> AnnotatedSet | None:
        """The set with its annotations, if those have boxes."""
        found = self.spec.layout.annotations if self.result.images.has_own_files else None
        return AnnotatedSet.of(self.selection, self.result, found) if found and found.has_boxes else None

    @cached_property
    def decided(self) -> dict[str, AnnotatedItem]:
        """The images whose boxes have decisions, by id. One that gains its first box gains an entry for it too."""
        found, added = self.annotated.decided() if self.annotated else {}, Counter[str]()
        for id_, one in found.items():
            if self.annotated and one.edits.added and not one.entries:
                entry = self.annotated.annotations.new_entry(file := file_of(one.item))
                size, added[entry.url] = size_of_file(file), added[entry.url] + 1
                entry = entry._replace(position=entry.position + added[entry.url] - 1, size=size and size.upright)
                found[id_] = replace(one, entries=normalise_boxes([entry], file), is_new=True)
        return found

    @cached_property
    def table_edits(self) -> dict[tuple[str, int], BoxEdits]:
        """The edits to COCO and metadata files, by a file's URL and an image's position in it."""
        edited = (pair for one in self.decided.values() for pair in one.edits_by_entry())
        return {(placed.entry.url, placed.entry.position): edits for placed, edits in edited if edits}

    @property
    def new_entries(self) -> list[Entry]:
        return [one.entries[0].entry for one in self.decided.values() if one.is_new]

    @property
    def has_annotations_above(self) -> bool:
        """Whether the source is one split of a data set, and its annotations lie outside it."""
        return bool(self.spec.layout.annotations and self.spec.layout.annotations.inner)

    @property
    def rule_in_copy(self) -> SideFile | None:
        """Where label files from above the source go: into the format's usual folder, beside one for the images."""
        if not (isinstance(labels := self.spec.layout.annotations, LabelFiles) and labels.inner):
            return None
        return USUAL_YOLO_RULE if labels.yolo else SideFile(".xml", "JPEGImages", "Annotations")

    def require_class_folders(self, item: Item, label: str) -> None:
        """Refuse to move an image to another class folder if its folders are not classes."""
        if self.result.record.ignores_labels or has_no_classes([item.label] if item.label else []):
            refuse_label(item, label, "its source has no class folders")

    def place(self, sample: Sample) -> str:
        """Return a loose image's path in its part of the copy. One that has to move gets a hash of its id."""
        item, selection = sample.item, self.selection
        *folders, name = item.id.split("/")
        is_foreign = self.spec.is_list and not is_safe_path(item.id)  # such as a URL, or an absolute path
        folders = ["images"] if is_foreign else folders
        if selection.is_split:  # the source's own splits would contradict the new ones
            folders = [step for step in folders if step == item.label or not split_of(step)]
        if self.has_class_folders and (label := new_label(sample)):
            folders = in_class_folder(folders, item.label, label)
        if posixpath.join(*folders, name) != item.id or selection.is_pooled or is_foreign:
            name = hashed_name(
                name.partition("?")[0] if is_foreign else name, item.id, *[self.name] * selection.is_pooled
            )
        return posixpath.join(self.rule_in_copy.image_folder if self.rule_in_copy else "", *folders, name)


def new_label(sample: Sample) -> str | None:
    """Return the label that a decision gives an image, unless its source has that one already."""
    return sample.label if sample.is_relabelled and sample.label != sample.item.label else None


def in_class_folder(folders: list[str], old: str | None, new: str) -> list[str]:
    """Return the folders of an image's path with another class folder. An unlabelled image gains one."""
    at = folders.index(old) if old is not None and old in folders else len(folders)
    return [*folders[:at], safe_folder(new), *folders[at + 1 :]]


def require_same_kind(item: Item, label: str) -> None:
    """Refuse a name as the new label of an image whose source numbers its classes."""
    if item.label and item.label.isdecimal() and not label.isdecimal():
        refuse_label(item, label, "the labels of its source are numbers")


def refuse_label(item: Item, label: str, cause: str) -> NoReturn:
    refuse(f"{item.id} was relabelled as {label!r}, but {cause}")


def refuse(cause: str) -> NoReturn:
    raise InputError(f"--format same is not possible: {cause}; choose another format")
