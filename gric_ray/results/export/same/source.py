"""Describes the layout of a set's source, and refuses what a copy in that layout could not hold."""

import posixpath
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn, Self

import pyarrow.compute as pc

from gric_ray.data.sources.base import Item, to_items
from gric_ray.data.sources.discovery import SourceSpec
from gric_ray.data.sources.folders import split_of
from gric_ray.data.sources.kinds import EMBEDDINGS
from gric_ray.data.sources.layouts import LabelOptions
from gric_ray.data.sources.masks import has_no_classes
from gric_ray.data.sources.parquet_images import Arrays
from gric_ray.errors import InputError
from gric_ray.results.decisions import RELABEL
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
        images, record = result.images, result.record
        if images.set_version.kind in (EMBEDDINGS, Arrays.name) or not images.listings:
            what = "NumPy arrays" if images.listings else "embeddings, not images"
            refuse(f"the set {result.name} is {what}")
        if any(item.box for item in to_items(images.listings.load(min(images.listings.keys())).items[:1000])):
            refuse(f"the images of the set {result.name} are boxes that --crop-boxes cut out of its files")
        run = selection.folder.manifest.run  # in a folder of an earlier release, only this has the column
        column = record.labels_from or (run.settings.get("label_column") if result.name in run.latest else None)
        options = LabelOptions(column, exclude=images.set_version.exclude, masks_as_images=not record.masks)
        spec = SourceSpec.of(images.source.source, list_root=images.source.root, output=selection.folder.owner.root)
        return cls(selection, result, replace(spec, options=options))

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
        decided = self.selection.decided[self.name]
        rows = decided.filter(pc.equal(decided["decision"], RELABEL)).select(["id", "label"]).to_pylist()
        labels = {row["id"]: row["label"] for row in rows}
        items = self.result.images.locate(dict.fromkeys(labels))
        return [(item, labels[id_]) for id_, item in items.items() if item.label != labels[id_]]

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
        if (path := posixpath.join(*folders, name)) == item.id and not (selection.is_pooled or is_foreign):
            return path
        name = hashed_name(name.partition("?")[0] if is_foreign else name, item.id, *[self.name] * selection.is_pooled)
        return posixpath.join(*folders, name)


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
    raise InputError(f"--format same is not possible: {cause}; choose folders, webdataset or parquet")
