"""Copies a selection's images with their mended boxes, into one flat folder for each split."""

import itertools
import logging
import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import pyarrow as pa

from gric_ray.data.sources.annotations.records import size_of_file
from gric_ray.data.sources.folders import split_of
from gric_ray.data.sources.side_files import stem_of
from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.io.parallel import ParallelMap
from gric_ray.io.sorting import external_sort
from gric_ray.results.export.annotated import AnnotatedItem, AnnotatedSet, file_of, source_spec
from gric_ray.results.export.destination import Destination
from gric_ray.results.export.detection.formats import DETECTION_FORMATS, DetectionFormat, Written
from gric_ray.results.export.names import hashed_name, is_safe_path, safe_folder
from gric_ray.results.export.samples import Piece, Sample, Tally, load, pieces_of, samples_of
from gric_ray.results.export.selection import Selection
from gric_ray.results.export.survey import Survey

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DetectionCopy:
    """A checked export in a detection format. `clashing` are the names that several images would have in the copy."""

    selection: Selection
    format_name: str
    sets: Mapping[str, AnnotatedSet]
    labels: frozenset[str] = frozenset()
    clashing: frozenset[str] = frozenset()

    @classmethod
    def checked(cls, format_name: str, survey: Survey) -> Self:
        """Refuse a set whose source has no boxes, or whose annotations are ambiguous."""
        selection, sets = survey.selection, {}
        for result in selection.sets:
            spec = source_spec(selection, result) if result.images.has_own_files else None
            found = spec and replace(spec, options=replace(spec.options, boxes=True)).layout.annotations
            if not (found and found.has_boxes) or result.images.has_crops:
                cause = "is boxes that --crop-boxes cut out" if found and found.has_boxes else "has no annotated boxes"
                raise InputError(f"--format {format_name} is not possible: the set {result.name} {cause}")
            sets[result.name] = AnnotatedSet.of(selection, result, found)
        return cls(selection, format_name, sets)._surveyed(survey.parallel_map)

    def __call__(self, destination: Destination, parallel_map: ParallelMap) -> Tally:
        format, total, left_out = DETECTION_FORMATS[self.format_name](self._numbers()), Tally(), Counter[str]()

        def written() -> Iterator[Written]:
            for tally, images, some in parallel_map(
                partial(self._copy, format, destination), pieces_of(self.selection)
            ):
                total.add(tally)
                left_out.update(some)
                yield from images

        format.finish(destination, written())
        for one in self.sets.values():
            one.report(one.decided())
        if left_out:
            listed = ", ".join(f"{count:,} {what}" for what, count in left_out.items())
            log.warning("--format %s leaves out the objects that it cannot hold: %s.", self.format_name, listed)
        log.warning("The copy has only boxes and classes; --format same would keep polygons, keypoints and attributes.")
        return total

    def _surveyed(self, parallel_map: ParallelMap) -> Self:
        """Read every annotation, to learn the classes and which names clash. The names are sorted on disk."""
        labels = set[str]()

        def names() -> Iterator[pa.Table]:
            for some_labels, some_names in parallel_map(self._survey, pieces_of(self.selection)):
                labels.update(some_labels)
                yield pa.table({"name": pa.array(some_names, pa.string())})

        ordered = (
            name for rows in external_sort(names(), [("name", "ascending")]) for name in rows["name"].to_pylist()
        )
        clashing = frozenset(a for a, b in itertools.pairwise(ordered) if a == b)
        return replace(self, labels=frozenset(labels), clashing=clashing)

    def _numbers(self) -> dict[str, int]:
        """Number the classes: the declared ones in their order, and classes that are bare numbers as themselves."""
        declared = [name for one in self.sets.values() for name in one.annotations.class_names]
        numbers = [int(label) for label in self.labels if label.isdecimal() and len(label) < 5]
        bare = () if declared else map(str, range(max(numbers, default=-1) + 1))
        return {name: number for number, name in enumerate(dict.fromkeys([*declared, *bare, *sorted(self.labels)]))}

    def _annotated(self, piece: Piece) -> list[tuple[Sample, AnnotatedItem]]:
        """Read a piece's annotations. A lone set keeps its own splits, as its folders or its COCO files name them."""
        samples, found = samples_of(self.selection, piece, with_masks=False), []
        for sample, one in zip(samples, self.sets[piece.set].read([sample.item for sample in samples]), strict=True):
            own = [*filter(split_of, sample.item.id.split("/")[:-1]), *(placed.entry.split for placed in one.entries)]
            found.append((sample._replace(part=sample.part or safe_folder(next(filter(None, own), ""))), one))
        return found

    def _survey(self, piece: Piece) -> tuple[set[str], list[str]]:
        annotated = self._annotated(piece)
        if unsure := [sample.item.id for sample, one in annotated if one.is_ambiguous]:
            raise InputError(
                f"the annotations do not tell {unsure[0]} from another file of that name, so the copy would show it "
                "as having no objects; give them fuller paths, or leave it out with --exclude"
            )
        labels = {box.label for _, one in annotated for box in one.edits.applied_to(one.boxes) if box.label}
        return labels, [_name_key(sample) for sample, _ in annotated]

    def _copy(
        self, format: DetectionFormat, destination: Destination, piece: Piece
    ) -> tuple[Tally, list[Written], Counter[str]]:
        annotated, tally, left_out = self._annotated(piece), Tally(), Counter[str]()
        sizes = files.map_requests(destination.root, size_of_file, [file_of(sample.item) for sample, _ in annotated])
        written = {}
        for (sample, one), size in zip(annotated, sizes, strict=True):
            name, boxes = posixpath.basename(sample.item.id), []
            if _name_key(sample) in self.clashing or not is_safe_path(name):
                name = hashed_name(name, sample.item.id, sample.set)
            for box in one.edits.applied_to(one.boxes):
                if box.corners is None or box.label is None:
                    left_out["with no box" if box.corners is None else "with no class"] += 1
                elif box.is_crowd and not format.holds_crowds:
                    left_out["of crowds"] += 1
                else:
                    boxes.append(box)
            written[sample.item.id] = Written(sample.part, name, size.upright if size else (0, 0), boxes)

        def urls(sample: Sample) -> list[str]:
            image = written[sample.item.id]
            label_file = format.label_file(image)
            names = [format.image_folder + image.name, *(label_file or ())[:1]]
            return [destination.url(image.part, name) for name in names]

        def contents() -> Iterator[tuple[str, bytes]]:
            for sample, data, _ in load(self.sets[piece.set].result.images, missing, tally):
                label_file = format.label_file(written[sample.item.id])
                yield from zip(urls(sample), [data, *(label_file or ())[1:]], strict=True)

        missing = destination.lacking([sample for sample, _ in annotated], urls)
        destination.write_all(contents())
        tally.copied = len(annotated) - tally.lost.total()
        return tally, list(written.values()), left_out


def _name_key(sample: Sample) -> str:
    """Return what two images must not share: x.jpg and X.png would have one label file on many disks."""
    return f"{sample.part}/{stem_of(posixpath.basename(sample.item.id)).lower()}"
