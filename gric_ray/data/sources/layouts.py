"""Labels the loose images in a folder, by their class folders or by the annotation files that come with them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import pyarrow as pa

from gric_ray.data.boxes import BOX_LIST, BOXES_COLUMN, Corners, LabelledBox
from gric_ray.data.decoding.formats import is_image_by_name
from gric_ray.data.exclusion import is_excluded
from gric_ray.data.sources.annotations.finding import AnnotationFinder
from gric_ray.data.sources.annotations.image_tables import ImageTables
from gric_ray.data.sources.annotations.probe import ListFolder
from gric_ray.data.sources.annotations.records import (
    AmbiguousError,
    AnnotationCounts,
    Annotations,
    Entry,
    ProblemCount,
    boxes_of,
    main_label,
    normalise_boxes,
)
from gric_ray.data.sources.base import BOX, METADATA_COLUMN, Index, Item, printable, to_table
from gric_ray.data.sources.folders import class_folder, folders_above_classes
from gric_ray.data.sources.masks import ImageFinder, has_no_classes
from gric_ray.data.sources.side_files import is_mask_folder
from gric_ray.data.sources.walk import File, first_entries
from gric_ray.io import files
from gric_ray.settings import Settings

MARKER = "gric-ray.json"  # the file that marks a result folder
_PROBED_FOLDERS = 8
_NOT_IMAGE_ENDINGS = (".names", ".cache", ".safetensors", "LICENSE", "README")


@dataclass(frozen=True)
class LabelOptions:
    """The user's settings for which of a source's pictures are images, and how their labels are read."""

    label_column: str | None = None
    class_level: int | None = None
    crop_boxes: bool = False
    exclude: tuple[str, ...] = ()
    masks_as_images: bool = False
    boxes: bool = False

    @classmethod
    def of(cls, settings: Settings) -> Self:
        labels = settings.label_column, settings.class_level, settings.crop_boxes
        return cls(*labels, settings.exclude, settings.masks_as_images, settings.boxes)

    @property
    def needs_boxes(self) -> bool:
        return self.boxes or self.crop_boxes


@dataclass(frozen=True)
class Layout:
    """The way a folder labels its images: by class folders at depth `level`, or by `annotations`.

    With `only_annotated`, images without annotations are left out of the set.
    """

    level: int = 1
    annotations: Annotations | None = None
    options: LabelOptions = LabelOptions()
    only_annotated: bool = False
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, root: str, options: LabelOptions, *, output: str | None, named: str | None) -> Self:
        """Detect the layout of the folder `root`, ignoring `output`.

        `named` is a COCO or YAML file that the user gave as the source.
        """

        @functools.cache
        def lister(base: str) -> ListFolder:
            return functools.cache(functools.partial(_list_folder, base, output, options.exclude * (base == root)))

        entries = lister(root)
        holds_masks = functools.cache(
            lambda prefix: not options.masks_as_images and _holds_masks(root, entries, prefix)
        )
        children = functools.cache(functools.partial(_children, entries, holds_masks))
        levels = folders_above_classes(children)
        has_masks = any(holds_masks(f"{p}{name}/") for p in levels[-1] for name in entries(p)[0])
        is_unlabelled = has_masks and has_no_classes([name for p in levels[-1] for name in children(p)[0]])
        level = options.class_level or len(levels) + is_unlabelled
        prefixes = [prefix for group in levels for prefix in group]
        # A lone split, or a folder called images, may hold annotations too.
        prefixes += [f"{p}{name}/" for p in levels[-1] if len(entries(p)[0]) <= 3 for name in entries(p)[0]]
        found = AnnotationFinder(root, lister, prefixes, named, options.label_column, options.needs_boxes).find()
        notes = [f"{root} is read with {what}." for what in found.describe()] if found else []
        if not found and level > 1 and not (options.class_level or is_unlabelled):
            notes.append(f"In {root}, the classes are the folders inside {', '.join(levels[-1][:3])} (--class-level).")
        return cls(level, found, options, bool(named and named.lower().endswith(".json")), notes)

    @property
    def has_labels(self) -> bool:
        """Whether annotations give the labels, rather than class folders."""
        return self.annotations is not None and self.annotations.has_labels

    def index(self, images: Sequence[File]) -> tuple[Index, AnnotationCounts]:
        """Build the labelled index of some images, and count how the annotations matched them.

        An image that gives no row, because it has no box to crop, counts as ignored.
        """
        counts = AnnotationCounts()
        if self.annotations is None:
            return Index(to_table(_item(file, class_folder(file.name, self.level)) for file in images)), counts
        items, cells, boxes, ignored = list[Item](), list[str | None](), list[list[LabelledBox] | None](), 0
        found = list(self._checked_entries(images, counts))
        boxes_of_each = files.map_requests(self.annotations.base, self._boxes, found)
        for (file, entries), placed in zip(found, boxes_of_each, strict=True):
            own = self._items(file, entries, placed)
            items += own
            ignored += not own
            cells += [next(filter(None, (entry.cells for entry in entries)), None)] * len(own)
            boxes += [placed if entries else None] * len(own)
        table = to_table(items).append_column(METADATA_COLUMN, pa.array(cells, pa.string()))
        if self.options.boxes:
            table = table.append_column(BOXES_COLUMN, pa.array(boxes, BOX_LIST))
        return Index(table, ignored), counts

    def _checked_entries(self, images: Sequence[File], counts: AnnotationCounts) -> Iterator[tuple[File, list[Entry]]]:
        """Yield each image with its entries, and add to `counts`. One whose label file is unreadable gets a problem."""
        assert self.annotations
        for file, entries in zip(images, self.annotations.entries_of(images), strict=True):
            name = printable(file.name)
            if isinstance(entries, AmbiguousError):
                counts.ambiguous += ProblemCount(1, name)
                yield file, []
            elif isinstance(entries, ValueError):
                counts.unreadable += ProblemCount(1, f"{name}: {entries}")
                yield file._replace(problem=str(entries)), []
            else:
                are_drawn = [box.corners is not None for entry in entries for box in entry.boxes]
                counts.boxes += sum(are_drawn)
                counts.undrawn += ProblemCount.of([name] * are_drawn.count(False))
                if isinstance(self.annotations, ImageTables):
                    counts.matched.update((entry.url, entry.position) for entry in entries)
                yield file, entries

    def _boxes(self, image: tuple[File, list[Entry]]) -> list[LabelledBox]:
        file, entries = image
        has_work = self.options.needs_boxes and any(entry.boxes for entry in entries)
        return boxes_of(normalise_boxes(entries, file)) if has_work else []

    def _items(self, file: File, entries: list[Entry], boxes: list[LabelledBox]) -> list[Item]:
        if self.only_annotated and not entries:
            return []
        if self.options.crop_boxes and self.annotations and self.annotations.has_boxes and not file.problem:
            return _crop_items(file, boxes)
        if self.options.boxes:  # a label would only have the image encoded again whenever its boxes change
            return [_item(file, None)]
        return [_item(file, main_label(entries) if self.has_labels else class_folder(file.name, self.level))]


def crop_item(item: Item, number: int | str, corners: Corners, label: str | None) -> Item:
    """Make the item of one box of an image."""
    box = ",".join(f"{share:.6f}" for share in corners)
    return item._replace(id=f"{item.id}#{number}", label=label and printable(label), version=item.version + BOX + box)


def _item(file: File, label: str | None) -> Item:
    return Item.of(file, file.name, label, 0, file.size, file.problem)


def _crop_items(file: File, boxes: list[LabelledBox]) -> list[Item]:
    """Make an item of each drawn box that is no crowd. Where none has any pixels, the image gets one error row."""
    whole, drawn = _item(file, None), {n: box for n, box in enumerate(boxes, 1) if box.corners and not box.is_crowd}
    reason = "in the wrong unit" if any(box.rescaled for box in drawn.values()) else "empty, or outside the image"
    if drawn and not any(box.visible for box in drawn.values()):
        return [whole._replace(problem=f"its boxes are {reason}")]
    return [
        crop_item(whole, number, box.visible, box.label)
        if box.visible
        else whole._replace(id=f"{whole.id}#{number}", problem=f"the box is {reason}")
        for number, box in drawn.items()
    ]


def _list_folder(root: str, output: str | None, exclude: tuple[str, ...], prefix: str) -> tuple[list[str], list[str]]:
    """List the subfolders and files at `prefix`, treating result folders as empty.

    So is a folder that cannot be listed: the full walk reports that later, if the source includes the folder at all.
    """
    if (url := f"{root}/{prefix}".rstrip("/")) != output and not files.is_web(url):
        with contextlib.suppress(OSError):
            folders, names = (
                [name for name in some if not is_excluded(prefix + name, exclude)] for some in first_entries(url or "/")
            )
            return ([], []) if MARKER in names and prefix else (folders, names)
    return [], []


def _holds_masks(root: str, entries: ListFolder, prefix: str) -> bool:
    """Tell from its first pictures whether the folder at `prefix` holds the masks of images in another folder."""
    name = prefix.split("/")[-2]
    if not is_mask_folder(name):
        return False
    while not (pictures := list(filter(is_image_by_name, entries(prefix)[1]))) and prefix.count("/") < 8:
        if not entries(prefix)[0]:
            return False
        prefix += f"{entries(prefix)[0][0]}/"
    matches = ImageFinder(root).matches([prefix + picture for picture in pictures[:_PROBED_FOLDERS]])
    return any(match.rule.folder == name for match in matches.values())


def _children(entries: ListFolder, holds_masks: Callable[[str], bool], prefix: str) -> tuple[list[str], int]:
    """Return the subfolders at `prefix` that hold images, and the number of images directly in it."""

    def images(prefix: str) -> int:
        return sum(
            is_image_by_name(name) is not False or name.endswith(".npy")
            for name in entries(prefix)[1]
            if not name.endswith(_NOT_IMAGE_ENDINGS)
        )

    def holds_images(prefix: str) -> bool:
        return prefix.count("/") < 8 and bool(
            images(prefix) or any(holds_images(f"{prefix}{n}/") for n in entries(prefix)[0][:3])
        )

    folders = [name for name in entries(prefix)[0] if not holds_masks(f"{prefix}{name}/")]
    if 1 < len(folders) <= _PROBED_FOLDERS or (prefix and len(folders) == 1):
        folders = [name for name in folders if holds_images(f"{prefix}{name}/")]
    return folders, images(prefix)
