"""Copies sources of loose files: each image with its side files, and then the tables and annotations that name them."""

import itertools
import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from gric_ray.data.sources.annotations import metadata
from gric_ray.data.sources.annotations.image_tables import ImageTables
from gric_ray.data.sources.annotations.label_files import LabelFiles
from gric_ray.data.sources.annotations.yolo import YAML
from gric_ray.data.sources.base import Item
from gric_ray.data.sources.side_files import SideFile, stem_of
from gric_ray.io import files
from gric_ray.io.parallel import ParallelMap
from gric_ray.results.boxes.suspects import box_classes
from gric_ray.results.export.annotated import file_of
from gric_ray.results.export.destination import Destination
from gric_ray.results.export.same import coco, listing_tables
from gric_ray.results.export.same.coco import CocoFile
from gric_ray.results.export.same.label_files import LabelFileCopier
from gric_ray.results.export.same.listing_tables import ImageTable
from gric_ray.results.export.same.other_files import OtherFiles, place_of
from gric_ray.results.export.same.placements import Placement, Placements, annotation_key, stem_key
from gric_ray.results.export.same.source import SetSource, new_label, refuse, refuse_label, require_same_kind
from gric_ray.results.export.same.split_lists import write_list_of_split
from gric_ray.results.export.same.yolo import YoloEditor
from gric_ray.results.export.samples import Piece, Sample, Tally, load, pieces_of, samples_of
from gric_ray.results.export.survey import Survey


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
                tables.append(_metadata(source, url))
            else:
                is_renamed = source.selection.is_split or source.has_annotations_above
                coco_files.append(
                    CocoFile(source, url, scope, "annotations.json" if is_renamed else _name_in(source, url))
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


def copy_loose_files(
    sources: Sequence[LooseSource],
    others: Mapping[str, OtherFiles],
    survey: Survey,
    destination: Destination,
    parallel_map: ParallelMap,
) -> Tally:
    total = Tally()
    with Placements.temporary() as placements:
        for loose in sources:
            source, found = loose.source, others[loose.source.name]
            copy = _PieceCopier(
                loose, sorted(found.rules), destination, bool(loose.tables or loose.coco_files or found.lists)
            )
            for tally, placed in parallel_map(copy, [p for p in pieces_of(survey.selection) if p.set == source.name]):
                total.add(tally)
                placements.add(placed)
        if not total.lost:
            _write_annotations(sources, others, survey, destination, placements)
    return total


@dataclass(frozen=True)
class _PieceCopier:
    loose: LooseSource
    rules: Sequence[SideFile]  # of the side files other than masks and label files
    destination: Destination
    returns_placements: bool

    @property
    def source(self) -> SetSource:
        return self.loose.source

    def __call__(self, piece: Piece) -> tuple[Tally, list[Placement]]:
        source, images, tally = self.source, self.source.result.images, Tally()
        samples = samples_of(source.selection, piece, with_masks=False)
        rules = [*source.result.record.mask_rules, *self.rules]
        side_files = images.side_files_of([sample.item for sample in samples], rules)
        # Every side file is read along with its image, as a mask is.
        samples = [sample._replace(masks=list(side_files[sample.item.id].values())) for sample in samples]
        names = {sample.item.id: self._names(sample, side_files[sample.item.id]) for sample in samples}

        def urls(sample: Sample) -> list[str]:
            return [self.destination.url(sample.part, name) for name in names[sample.item.id]]

        def contents() -> Iterator[tuple[str, bytes]]:
            for sample, image, sides in load(images, missing, tally):
                yield from zip(urls(sample), (image, *sides), strict=True)

        missing = self.destination.lacking(samples, urls)
        self.destination.write_all(contents())
        if self.loose.label_files:
            label_file = partial(self._label_file, self.loose.label_files, names)
            self.destination.write_all(filter(None, files.map_requests(images.source.root, label_file, samples)))
        tally.copied = len(samples) - tally.lost.total()
        return tally, list(self._placements(samples, names)) if self.returns_placements else []

    def _names(self, sample: Sample, side_files: Mapping[SideFile, Item]) -> list[str]:
        """Return the paths of an image and its side files. One whose folder no longer fits goes beside the image."""
        image = self.source.place(sample)
        return [image, *(rule.name_for(image) or stem_of(image) + rule.ending for rule in side_files)]

    def _label_file(
        self, copier: LabelFileCopier, names: Mapping[str, list[str]], sample: Sample
    ) -> tuple[str, bytes] | None:
        found = copier.file_for(sample.item, names[sample.item.id][0])
        return found and (self.destination.url(sample.part, found[0]), found[1])

    def _placements(self, samples: Sequence[Sample], names: Mapping[str, list[str]]) -> Iterator[Placement]:
        tables, decided = self.source.spec.layout.annotations, self.source.decided
        found = [file_of(sample.item) for sample in samples]
        described = tables.entries_of(found) if isinstance(tables, ImageTables) else ([] for _ in samples)
        for sample, entries in zip(samples, described, strict=True):
            id_, (image, *sides) = sample.item.id, names[sample.item.id]
            entries = [placed.entry for placed in decided[id_].entries] if id_ in decided else entries
            keys = (annotation_key(e.scope, e.name, e.split) for e in (entries if isinstance(entries, list) else ()))
            # Where boxes give an image its label, they have taken the new one.
            label = None if id_ in decided and decided[id_].edits else new_label(sample)
            for key in {id_, stem_key(id_), *keys}:
                yield Placement(sample.set, key, sample.part, id_, image, sample.item.label, label)
            for file, name in zip(sample.masks, sides, strict=True):
                yield Placement(sample.set, file.id, sample.part, file.id, name)


def _name_in(source: SetSource, url: str) -> str:
    """Return a file's path from the source's root. One from above the source goes to the root."""
    root = source.spec.root
    return url[len(root) + 1 :] if url.startswith(f"{root}/") else posixpath.basename(url)


def _metadata(source: SetSource, url: str) -> ImageTable:
    name = _name_in(source, url)
    folder, slash, base = name.rpartition("/")
    return ImageTable(source, url, folder + slash, base if source.selection.is_split else name)


def _write_annotations(
    sources: Sequence[LooseSource],
    others: Mapping[str, OtherFiles],
    survey: Survey,
    destination: Destination,
    placements: Placements,
) -> None:
    """Write each part's tables and COCO files. Those that get the same name there are joined."""
    parts = sorted({part for counts in survey.sets.values() for part in counts.parts})
    for part in parts:
        here = [one for one in sources if survey.selection.is_split or part in survey.sets[one.source.name].parts]
        lists = [(one.source, file) for one in here for file in others[one.source.name].lists]
        tables = [table for one in here for table in one.tables]
        tables += [_metadata(source, file.url) for source, file in lists if file.name.endswith(".parquet")]
        for name, some in itertools.groupby(sorted(tables, key=_name), _name):
            listing_tables.write_joined(destination.url(part, name), list(some), part, placements)
        for name, same in itertools.groupby(sorted((f for one in here for f in one.coco_files), key=_name), _name):
            coco.write_joined(destination.url(part, name), list(same), part, placements)
        for source, file in lists:
            if file.name.endswith(".txt"):
                write_list_of_split(source, file, part, destination.url(part, file.name), placements)
    _write_class_names(sources, parts, destination)


def _write_class_names(sources: Sequence[LooseSource], parts: Sequence[str], destination: Destination) -> None:
    """Write YOLO's class names. Splits that share them, or had them above, get one data.yaml at the top."""
    editors = [(one.source, one.yolo) for one in sources if one.yolo]
    is_shared = all(editor.names == editors[0][1].names for _, editor in editors)
    for source, editor in editors:
        url, root = editor.yolo.url, source.spec.root
        if url and url.startswith(f"{root}/") and not (source.selection.is_split and url.lower().endswith(YAML)):
            files.write(destination.url(place_of(source, _name_in(source, url))), editor.relocated_names(root))
        if source.selection.is_split or (url and not url.startswith(f"{root}/")):
            folder, own = ("", parts) if is_shared else (source.name, [""])
            files.write(destination.url(folder, "data.yaml"), editor.yaml_of_parts(own))


def _name(file: ImageTable | CocoFile) -> str:
    return file.name
