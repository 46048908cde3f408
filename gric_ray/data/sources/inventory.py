"""Classifies the files of one range as images, containers or neither. The inventories of all ranges add up."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pyarrow.compute as pc

from gric_ray.data.boxes import BOXES_COLUMN
from gric_ray.data.embeddings.columns import FINGERPRINT
from gric_ray.data.exclusion import is_excluded
from gric_ray.data.sources import file_lists
from gric_ray.data.sources.annotations.image_tables import ImageTables
from gric_ray.data.sources.annotations.label_files import LabelFiles
from gric_ray.data.sources.annotations.records import AnnotationCounts, ProblemCount
from gric_ray.data.sources.base import Index, LabelCounts, Shard, Skipped, printable
from gric_ray.data.sources.file_ranges import FileRange
from gric_ray.data.sources.kinds import CONTAINERS
from gric_ray.data.sources.layouts import MARKER, LabelOptions, Layout
from gric_ray.data.sources.listings import Listings
from gric_ray.data.sources.loose_files import select_images
from gric_ray.data.sources.masks import ImageFinder, may_be_mask
from gric_ray.data.sources.patterns import Resolved
from gric_ray.data.sources.walk import File, file_info, is_system_file
from gric_ray.io import tables

_RESULT_PART = re.compile(
    rf"(?s)(.*?)(?<![^/])(?:embeddings|scores|audit|boxes|errors|listing|set-aside)/set=[^/]+/{tables.PART.pattern}"
)


@dataclass
class Inventory:
    """What some files of a source contain. The counts of images cover only loose image files.

    If there are no `Listings` to save their indexes in, those are kept in `unsaved`.
    """

    files: int = 0
    shards: list[Shard] = field(default_factory=list)
    label_counts: LabelCounts = field(default_factory=LabelCounts)
    image_bytes: int = 0
    annotated: AnnotationCounts = field(default_factory=AnnotationCounts)
    skipped: Skipped = field(default_factory=Skipped)
    first_image: tuple[str, str | None] | None = None  # id, problem
    readable_image: str | None = None
    containers: dict[str, list[File]] = field(default_factory=lambda: {name: [] for name in CONTAINERS})
    result_file: str | None = None
    unsaved: dict[str, Index] = field(default_factory=dict)
    rest: Sequence[FileRange] = ()  # ranges that are still to be listed

    def add(self, other: "Inventory") -> None:
        self.files += other.files
        self.shards += other.shards
        self.label_counts += other.label_counts
        self.annotated.add(other.annotated)
        self.skipped += other.skipped
        self.image_bytes += other.image_bytes
        self.first_image = self.first_image or other.first_image
        self.readable_image = self.readable_image or other.readable_image
        self.result_file = self.result_file or other.result_file
        self.unsaved |= other.unsaved
        for name, found_files in other.containers.items():
            self.containers[name] += found_files


@dataclass(frozen=True)
class InventoryBuilder:
    """Makes the inventory of a file range, or of a shard of a file list.

    Files under `output` are not counted at all. `takes_all` turns off the other filters, for a file that the user
    named. `takes_results` admits the part files of an earlier job's sets.
    """

    listings: Listings | None
    resolved: Resolved
    options: LabelOptions
    output: str | None = None
    takes_all: bool = False
    takes_results: bool = False
    layout: Layout = field(default_factory=Layout)

    def of_file_range(self, file_range: FileRange) -> Inventory:
        found, rest = file_range.open()
        found = [file for file in found if not (self.output and file.url.startswith(f"{self.output}/"))]
        visible = [file for file in found if self.takes_all or not is_system_file(file.name)]
        results = {} if self.takes_all else {file.name: file for file in visible if self._is_result_file(file)}
        visible = [file for file in visible if file.name not in results]
        pictures = select_images(visible)
        images, skipped = self._without_skipped(pictures)
        index, annotated = self.layout.index(images)
        if isinstance(self.layout.annotations, ImageTables) and len(images) < len(pictures):
            # The entries of skipped pictures do have an image.
            annotated.matched |= self.layout.index(sorted(set(pictures) - set(images)))[1].matched
        inventory = self._of_images(replace(index, ignored=0))
        inventory.files = len(found) + len(index.items) - (len(images) - index.ignored)  # each crop counts as a file
        inventory.annotated, inventory.rest, inventory.result_file = annotated, rest, next(iter(results), None)
        visible = sorted(set(visible) - set(pictures))
        annotated.orphans = self._orphans(visible, pictures)
        for name, source in CONTAINERS.items():
            containers = [file for file in visible if file.name.lower().endswith(source.suffixes)]
            inventory.containers[name] = [file for file in containers if not self._is_excluded(file.name)]
            skipped += Skipped(excluded_containers=len(containers) - len(inventory.containers[name]))
        inventory.skipped = skipped
        return inventory

    def of_list_shard(self, url: str, root: str, entries: list[file_lists.Entry]) -> Inventory:
        wanted = [entry for entry in entries if not self._is_excluded(entry[0])]
        inventory = self._of_images(file_lists.index_list_shard(url, root, wanted))
        inventory.files += len(entries) - len(wanted)
        inventory.skipped = Skipped(excluded=len(entries) - len(wanted))
        return inventory

    def _is_excluded(self, name: str) -> bool:
        return is_excluded(name, self.options.exclude)

    def _orphans(self, others: list[File], pictures: list[File]) -> ProblemCount:
        """Find the label files that have no image."""
        if not isinstance(labels := self.layout.annotations, LabelFiles) or labels.inner or self.resolved.is_pattern:
            return ProblemCount()
        names = [
            file.name for file in others if labels.may_be_label_file(file.name) and not self._is_excluded(file.name)
        ]
        matched = ImageFinder(self.resolved.root, [file.name for file in pictures]).matches(names, labels.rules)
        return ProblemCount.of([printable(name) for name in names if name not in matched])

    def _without_skipped(self, pictures: list[File]) -> tuple[list[File], Skipped]:
        """Leave out the excluded pictures and the masks. The mask of an excluded image is still a mask."""
        wanted = [file for file in pictures if not self._is_excluded(file.name)]
        suspects = [] if self.options.masks_as_images else [file.name for file in wanted if may_be_mask(file.name)]
        finder = ImageFinder(self.resolved.root, [file.name for file in pictures], self.resolved.matches)
        masks = finder.matches(suspects)
        first, rules = next(map(printable, masks), None), frozenset(match.rule for match in masks.values())
        skipped = Skipped(len(pictures) - len(wanted), 0, len(masks), first, rules)
        return [file for file in wanted if file.name not in masks], skipped

    def _is_result_file(self, file: File) -> bool:
        """Tell whether a file is the output of an earlier gric-ray job."""
        if not file.name.endswith(".parquet"):
            return False
        folder, _, name = file.url.rpartition("/")
        if name == "metrics.parquet":
            return file_info(f"{folder}/{MARKER}") is not None
        if folder.endswith(
            ("/work", "/decisions", "/box_decisions", "/patches", "/kinds", "/altered")
        ) and tables.PART.fullmatch(name):
            return True
        return not self.takes_results and _RESULT_PART.fullmatch(file.name) is not None

    def _of_images(self, index: Index) -> Inventory:
        """Make one shard of some images, keyed by their fingerprints and any boxes, and save its index."""
        items = index.items
        if not len(items):
            return Inventory()
        has_boxes = BOXES_COLUMN in items.column_names
        boxes = (tables.digest_of([some.as_py()]) for some in items[BOXES_COLUMN]) if has_boxes else ()
        key = tables.digest_of([*items[FINGERPRINT].to_pylist(), *boxes])
        if self.listings:
            self.listings.save(key, index)
        readable = items["url"].filter(pc.is_null(items["problem"]))[:1].to_pylist()
        return Inventory(
            files=len(items) + index.ignored,
            shards=[Shard(key)],
            label_counts=index.label_counts,
            image_bytes=pc.sum(items["size"]).as_py(),
            first_image=(items["id"][0].as_py(), items["problem"][0].as_py()),
            readable_image=os.fsdecode(readable[0]) if readable else None,
            unsaved={} if self.listings else {key: index},
        )
