"""Labels the loose images in a folder, by their class folders or by the annotation files that come with them."""

import contextlib
import functools
import itertools
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.decoding.formats import is_image_by_name
from gric_ray.data.exclusion import is_excluded
from gric_ray.data.sources import annotations, yolo
from gric_ray.data.sources.annotations import ANNOTATIONS, Row
from gric_ray.data.sources.base import BOX, METADATA_COLUMN, Index, Item, printable, to_table
from gric_ray.data.sources.folders import class_folder, folders_above_classes
from gric_ray.data.sources.masks import ImageFinder, has_no_classes
from gric_ray.data.sources.side_files import is_mask_folder
from gric_ray.data.sources.walk import FIRST_ENTRIES, File, file_info, first_entries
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

    @classmethod
    def of(cls, settings: Settings) -> Self:
        labels = settings.label_column, settings.class_level, settings.crop_boxes
        return cls(*labels, settings.exclude, settings.masks_as_images)


@dataclass(frozen=True)
class Layout:
    """The way a folder labels its images: class folders at depth `level`, a table of annotations, or YOLO files.

    With `only_annotated`, images without annotations are left out of the set.
    """

    level: int = 1
    described: pa.Table | None = None
    yolo_names: dict[int, str] | None = None
    crop_boxes: bool = False
    only_annotated: bool = False
    notes: list[str] = field(default_factory=list)
    annotation_files: Sequence[tuple[str, str]] = ()  # those that were read: each URL with its images' path prefix

    @classmethod
    def of(cls, root: str, options: LabelOptions, *, output: str | None, coco: str | None) -> Self:
        """Detect the layout of the folder `root`, ignoring `output`.

        `coco` is an annotation file that the user named.
        """
        entries = functools.cache(functools.partial(_list_folder, root, output, options.exclude))
        holds_masks = functools.cache(
            lambda prefix: not options.masks_as_images and _holds_masks(root, entries, prefix)
        )
        children = functools.cache(functools.partial(_children, entries, holds_masks))
        levels, notes, read = folders_above_classes(children), [], []
        has_masks = any(holds_masks(f"{p}{name}/") for p in levels[-1] for name in entries(p)[0])
        is_unlabelled = has_masks and has_no_classes([name for p in levels[-1] for name in children(p)[0]])
        level = options.class_level or len(levels) + is_unlabelled
        prefixes = [prefix for group in levels for prefix in group]
        # A lone split, or a folder called images, may hold annotations too.
        prefixes += [f"{p}{name}/" for p in levels[-1] if len(entries(p)[0]) <= 3 for name in entries(p)[0]]
        found = [(coco, "")] if coco else list(_annotation_files(root, dict.fromkeys(prefixes), entries))
        pieces = []
        for url, scope in found:
            is_metadata = url.endswith(annotations.METADATA)
            rows = (
                annotations.read_metadata(url, scope, options.label_column)
                if is_metadata
                else annotations.read_coco(url, scope)
            )
            if group := list(_in_tables(rows)):
                pieces += group
                read.append((url, scope))
                notes.append(f"{root} is read with the annotations in {posixpath.relpath(url, root)}.")
        names_file, names = (None, None) if pieces else _yolo_names(root, prefixes, entries)
        if names is not None:
            read += [(names_file, "")] if names_file else []
            notes.append(f"{root} is read with its YOLO labels.")
        elif not pieces and level > 1 and not (options.class_level or is_unlabelled):
            notes.append(f"In {root}, the classes are the folders inside {', '.join(levels[-1][:3])} (--class-level).")
        described = pa.concat_tables(pieces) if pieces else None
        return cls(level, described, names, options.crop_boxes, bool(coco), notes, read)

    @property
    def annotated_images(self) -> int:
        """The number of distinct images that the annotations name."""
        return 0 if self.described is None else len(self.described.group_by(["name", "scope", "split"]).aggregate([]))

    @functools.cached_property
    def has_boxes(self) -> bool:
        return self.yolo_names is not None or (
            self.described is not None and self.described["box"].null_count < len(self.described)
        )

    @functools.cached_property
    def has_labels(self) -> bool:
        """Whether annotations give the labels, rather than class folders."""
        return self.yolo_names is not None or (
            self.described is not None and self.described["label"].null_count < len(self.described)
        )

    def index(self, images: Sequence[File]) -> tuple[Index, int]:
        """Build the labelled index of some images. Also returns how many of them have annotations.

        An image that gives no row, because it has no box, counts as ignored.
        """
        if self.described is None and self.yolo_names is None:
            return Index(to_table(_whole_image_item(file, class_folder(file.name, self.level)) for file in images)), 0
        items, cells, described, ignored = list[Item](), list[str | None](), 0, 0
        has_labels = self.has_labels
        for file, rows in zip(images, self._annotation_rows(images), strict=True):
            if isinstance(rows, ValueError):
                image_items = [
                    _whole_image_item(file._replace(problem=f"its YOLO labels cannot be read: {rows}"), None)
                ]
            elif self.only_annotated and not rows:
                image_items = []
            elif self.crop_boxes and self.has_boxes:
                image_items = [
                    _crop_item(file, number, row) for number, row in enumerate((r for r in rows if r["box"]), 1)
                ]
            else:
                image_items = [
                    _whole_image_item(file, _main_label(rows) if has_labels else class_folder(file.name, self.level))
                ]
            cells += [rows[0].get(METADATA_COLUMN) if isinstance(rows, list) and rows else None] * len(image_items)
            items += image_items
            described, ignored = described + bool(rows), ignored + (not image_items)
        return Index(to_table(items).append_column(METADATA_COLUMN, pa.array(cells, pa.string())), ignored), described

    def _annotation_rows(self, images: Sequence[File]) -> Iterator[list[Row] | ValueError]:
        """Yield the annotation rows of each image, or the error from parsing its YOLO file."""
        if self.described is None:
            return files.map_requests(images[0].url if images else "", self._boxes, images)
        return self.annotations_of([printable(file.name) for file in images])

    def annotations_of(self, names: Sequence[str]) -> Iterator[list[Row]]:
        """Yield the rows of metadata or COCO files that describe each of these images."""
        if self.described is None:
            return ([] for _ in names)
        by_base = dict[str, list[Row]]()
        bases = pa.array(map(posixpath.basename, names), pa.string())
        for row in self.described.filter(pc.is_in(self.described["base"], bases)).to_pylist():
            by_base.setdefault(row["base"], []).append(row)
        return (annotations.annotations_for(name, by_base.get(posixpath.basename(name), [])) for name in names)

    def _boxes(self, image: File) -> list[Row] | ValueError:
        try:
            return yolo.read_boxes(image.url, self.yolo_names or {})
        except ValueError as error:
            return error


def _in_tables(rows: Iterator[Row]) -> Iterator[pa.Table]:
    while group := list(itertools.islice(rows, 8192)):
        yield pa.Table.from_pylist(group, ANNOTATIONS)


def _whole_image_item(file: File, label: str | None) -> Item:
    return Item.of(file, file.name, label, 0, file.size, file.problem)


def _crop_item(file: File, number: int, row: Row) -> Item:
    box = ",".join(f"{min(max(fraction, 0), 1):.6f}" for fraction in row["box"])
    return _whole_image_item(
        file._replace(name=f"{file.name}#{number}", version=file.version + BOX + box), row["label"]
    )


def _main_label(rows: list[Row]) -> str | None:
    """Return the class whose boxes cover the largest area."""
    areas = dict[str, float]()
    for row in (row for row in rows if row["label"] is not None):
        left, top, right, bottom = row["box"] or (0, 0, 1, 1)
        areas[row["label"]] = areas.get(row["label"], 0) + (right - left) * (bottom - top)
    return max(areas, key=areas.__getitem__, default=None)


_ListFolder = Callable[[str], tuple[list[str], list[str]]]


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


def _holds_masks(root: str, entries: _ListFolder, prefix: str) -> bool:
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


def _children(entries: _ListFolder, holds_masks: Callable[[str], bool], prefix: str) -> tuple[list[str], int]:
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


def _annotation_files(root: str, prefixes: Iterable[str], entries: _ListFolder) -> Iterator[tuple[str, str]]:
    """Yield the URL of each annotation file, with the path prefix of the images that it may describe."""
    for prefix in prefixes:
        folders, names = entries(prefix)
        usual = (*annotations.METADATA, *annotations.COCO)
        if len(folders) + len(names) > FIRST_ENTRIES // 2:  # there may be more
            names = [*names, *(name for name in usual if file_info(f"{root}/{prefix}{name}"))]
        yield from (
            (f"{root}/{prefix}{n}", prefix)
            for n in sorted(set(names))
            if n in usual or re.fullmatch(r"(instances_.*|.*coco.*)\.json", n)
            if not prefix.endswith("annotations/")
        )
        if "annotations" in folders:
            inside = [name for name in entries(f"{prefix}annotations/")[1] if name.endswith(".json")]
            inside = [name for name in inside if name.startswith("instances")] or inside
            yield from (
                (f"{root}/{prefix}annotations/{name}", prefix) for name in inside if len(inside) <= _PROBED_FOLDERS
            )


def _yolo_names(root: str, prefixes: Sequence[str], entries: _ListFolder) -> tuple[str | None, dict[int, str] | None]:
    """Read the YOLO class names, and return their file too. They are None if the folder lacks YOLO's layout."""
    if not any({"images", "labels"} <= set(entries(prefix)[0]) for prefix in prefixes):
        return None, None
    lists = (
        f"{root}/{p}{n}"
        for p in prefixes
        for n in entries(p)[1]
        if n.endswith((".yaml", ".yml")) or n in yolo.NAME_LISTS
    )
    return next(((url, names) for url in lists if (names := yolo.read_names(url))), (None, {}))
