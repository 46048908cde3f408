"""Reads the annotations of an export's images as they are now, and says what the decisions do to them."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow.compute as pc

from gric_ray.data.boxes import LabelledBox
from gric_ray.data.sources.annotations.records import (
    AmbiguousError,
    Annotations,
    NormalisedEntry,
    boxes_of,
    normalise_boxes,
)
from gric_ray.data.sources.base import Item
from gric_ray.data.sources.discovery import SourceSpec
from gric_ray.data.sources.layouts import LabelOptions
from gric_ray.data.sources.walk import File
from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.results.boxes.edits import BoxEdits
from gric_ray.results.boxes.suspects import has_boxes, undecided
from gric_ray.results.export.selection import Selection
from gric_ray.results.folder import ResultSet
from gric_ray.wording import counted

log = logging.getLogger(__name__)


def source_spec(selection: Selection, result: ResultSet) -> SourceSpec:
    """Describe a set's source with the options that it was listed with."""
    images, record = result.images, result.record
    run = selection.folder.manifest.run  # in a folder of an earlier release, only this has the column
    column = record.labels_from or (run.settings.get("label_column") if result.name in run.latest else None)
    exclude = images.set_version.exclude
    options = LabelOptions(column, exclude=exclude, masks_as_images=not record.masks, boxes=has_boxes(result))
    spec = SourceSpec.of(images.source.source, list_root=images.source.root, output=selection.folder.owner.root)
    return replace(spec, options=options)


def file_of(item: Item) -> File:
    """Return a loose image's file, with the name by which its annotations are looked up."""
    url = os.fsdecode(item.url)
    return File(url, "/".join(url.split("/")[-1 - item.id.count("/") :]), item.size, item.version)


@dataclass(frozen=True)
class AnnotatedItem:
    """An image's entries, and the edits to their boxes. The edits' indices run through all its entries."""

    item: Item
    entries: Sequence[NormalisedEntry]
    edits: BoxEdits
    is_new: bool = False  # whether its entry is made for the copy, because the source has none
    is_ambiguous: bool = False  # whether it has no entry only because its name fits several

    @property
    def boxes(self) -> list[LabelledBox]:
        return boxes_of(self.entries)

    def edits_by_entry(self) -> Iterator[tuple[NormalisedEntry, BoxEdits]]:
        """Yield each entry with its own edits, in its own coordinates. Added boxes go to the first and its repeats."""
        for placed in self.entries:

            def converted(box: LabelledBox, placed: NormalisedEntry = placed) -> LabelledBox:
                return box._replace(corners=box.corners and placed.canvas.from_shares(box.corners))

            own = range(placed.start, placed.start + len(placed.boxes))
            changed = {at - own.start: box and converted(box) for at, box in self.edits.changed.items() if at in own}
            is_first = placed is self.entries[0] or (placed.start, placed.boxes) == (0, self.entries[0].boxes)
            yield placed, BoxEdits(changed, list(map(converted, self.edits.added if is_first else ())))


@dataclass(frozen=True)
class AnnotatedSet:
    """One set of an export whose source has annotations. `relabelled` has the new labels of whole images, by id."""

    selection: Selection
    result: ResultSet
    annotations: Annotations
    relabelled: Mapping[str, str]

    @classmethod
    def of(cls, selection: Selection, result: ResultSet, annotations: Annotations) -> Self:
        return cls(selection, result, annotations, {item.id: new for item, new in selection.relabelled(result)})

    def read(self, items: Sequence[Item]) -> Iterator[AnnotatedItem]:
        """Read some images' annotations. An image's new label goes to the boxes that have its old one."""
        found, decisions = list(map(file_of, items)), self.selection.box_decisions[self.result.name]
        described = list(zip(items, found, self.annotations.entries_of(found), strict=True))

        def annotated(one: tuple[Item, File, object]) -> AnnotatedItem:
            item, file, entries = one
            if isinstance(entries, ValueError) and not isinstance(entries, AmbiguousError):
                raise InputError(f"{file.url} has changed since the job: {entries}")
            placed = normalise_boxes(entries, file) if isinstance(entries, list) else []
            boxes = boxes_of(placed)
            edits, label = BoxEdits.of(boxes, decisions.get(item.id, {})), self.relabelled.get(item.id)
            if label and not any(entry.entry.label for entry in placed):
                changed = dict(edits.changed)
                for at in (at for at, box in enumerate(boxes) if box.label == item.label):
                    own = changed.get(at, LabelledBox(None, None))
                    changed[at] = own and own._replace(label=own.label or label)
                is_unused = all(box.label != item.label for box in boxes)
                edits = replace(edits, changed=changed, unused=edits.unused + is_unused)
            return AnnotatedItem(item, placed, edits, is_ambiguous=isinstance(entries, AmbiguousError))

        return files.map_requests(self.annotations.base, annotated, described)

    def decided(self) -> dict[str, AnnotatedItem]:
        """Read the annotations of every image that has a decision on a box, or a new label."""
        ids = [*self.selection.box_decisions[self.result.name], *self.relabelled]
        return {one.item.id: one for one in self.read(list(self.result.images.locate(dict.fromkeys(ids)).values()))}

    def report(self, decided: Mapping[str, AnnotatedItem]) -> None:
        """Tell the user what becomes of the set's boxes."""
        name, counts = self.result.name, Counter[str]()
        for edits in (one.edits for one in decided.values()):
            counts.update("changed" if box else "removed" for box in edits.changed.values())
            counts.update(added=len(edits.added))
        if counts.total():
            done = ", ".join(f"{count:,} {what}" for what, count in sorted(counts.items()) if count)
            log.warning("Boxes of the set %s, by your decisions: %s.", name, done)
        if unused := [id_ for id_, one in decided.items() for _ in range(one.edits.unused)]:
            log.warning(
                "Not using %s on the set %s, such as in %s: the source no longer has those boxes, or has them already.",
                *(counted(len(unused), "decision"), name, unused[0]),
            )
        if count := sum(1 for _ in undecided(self.selection.folder, self.result, self.selection.box_decisions[name])):
            log.warning("The copy keeps %s of the set %s unchanged.", counted(count, "undecided suspect"), name)
        if self.selection.keeps_flagged(self.result):
            decided_ids = self.selection.decided[name]["id"].combine_chunks()
            flagged = (t["id"].filter(pc.invert(t["is_clean"])) for t in self.result.tables(["id", "is_clean"]))
            if count := sum(pc.index_in(ids, decided_ids).null_count for ids in flagged):
                log.warning(
                    "The copy keeps %s flagged as a duplicate or a bad picture. To leave those out, remove them in "
                    "the review, or export with --kind duplicate --kind quality.",
                    counted(count, "image"),
                )
