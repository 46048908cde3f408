"""Copies sources of loose files: each image with its side files, and then the tables and annotations that name them."""

import itertools
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from gric_ray.data.sources import annotations
from gric_ray.data.sources.base import Item
from gric_ray.data.sources.side_files import SideFile, stem_of
from gric_ray.io import files
from gric_ray.io.parallel import ParallelMap
from gric_ray.results.export.destination import Destination
from gric_ray.results.export.same import coco, listing_tables, yolo
from gric_ray.results.export.same.coco import CocoFile
from gric_ray.results.export.same.listing_tables import ImageTable
from gric_ray.results.export.same.other_files import OtherFiles, place_of
from gric_ray.results.export.same.placements import Placement, Placements, annotation_key, stem_key
from gric_ray.results.export.same.source import SetSource, new_label, require_same_kind
from gric_ray.results.export.same.split_lists import write_list_of_split
from gric_ray.results.export.samples import Piece, Sample, Tally, load, pieces_of, samples_of
from gric_ray.results.export.survey import Survey


@dataclass(frozen=True)
class LooseSource:
    """A source of loose files, with the tables and COCO files that label them."""

    source: SetSource
    tables: Sequence[ImageTable]
    coco_files: Sequence[CocoFile]
    yolo_yaml: str | None

    @classmethod
    def checked(cls, source: SetSource) -> "LooseSource":
        """Find a source's annotations, and refuse new labels that they cannot hold."""
        spec, tables, coco_files, yolo_yaml = source.spec, [], [], None
        if spec.is_list:
            name = posixpath.basename(files.without_query(spec.url))
            name = "list" + posixpath.splitext(name)[1] if source.selection.is_split else name
            tables.append(ImageTable(source, spec.url, "", name))
        for url, scope in spec.layout.annotation_files:
            name = url[len(spec.root) + 1 :]
            if url.endswith(annotations.METADATA):
                tables.append(_metadata(source, url))
            elif url.endswith(".json"):
                coco_files.append(
                    CocoFile(source, url, scope, "annotations.json" if source.selection.is_split else name)
                )
            elif url.endswith((".yaml", ".yml")):
                yolo_yaml = url
        if source.has_class_folders:
            for item, label in source.relabelled:
                source.require_class_folders(item, label)
        elif spec.layout.yolo_names is not None:
            yolo.require_known_labels(source)
        elif coco_files:
            coco.require_known_labels(source, coco_files)
        else:
            for item, label in source.relabelled:
                require_same_kind(item, label)
        return cls(source, tables, coco_files, yolo_yaml)

    @property
    def form(self) -> object:
        """What two sources must share for their images to be pooled."""
        tables = sorted({table.form for table in self.tables})
        return self.source.spec.is_list, tables, bool(self.coco_files), self.source.spec.layout.yolo_names

    @property
    def rewritten(self) -> set[str]:
        """The URLs of the files that are not copied as they are."""
        return {*(t.url for t in self.tables), *(f.url for f in self.coco_files), *filter(None, [self.yolo_yaml])}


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
            is_yolo = source.spec.layout.yolo_names is not None
            rules = sorted(found.rules | {yolo.LABELS} if is_yolo else found.rules)
            copy = _PieceCopier(source, rules, destination, bool(loose.tables or loose.coco_files or found.lists))
            for tally, placed in parallel_map(copy, [p for p in pieces_of(survey.selection) if p.set == source.name]):
                total.add(tally)
                placements.add(placed)
        if not total.lost:
            _write_annotations(sources, others, survey, destination, placements)
    return total


@dataclass(frozen=True)
class _PieceCopier:
    source: SetSource
    rules: Sequence[SideFile]  # of the side files other than masks
    destination: Destination
    returns_placements: bool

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
                edited = map(partial(self._edited, sample), side_files[sample.item.id], sides)
                yield from zip(urls(sample), (image, *edited), strict=True)

        missing = self.destination.lacking(samples, urls)
        self.destination.write_all(contents())
        tally.copied = len(samples) - tally.lost.total()
        return tally, list(self._placements(samples, names)) if self.returns_placements else []

    def _names(self, sample: Sample, side_files: Mapping[SideFile, Item]) -> list[str]:
        """Return the paths of an image and its side files. One whose folder no longer fits goes beside the image."""
        image = self.source.place(sample)
        return [image, *(rule.name_for(image) or stem_of(image) + rule.ending for rule in side_files)]

    def _edited(self, sample: Sample, rule: SideFile, data: bytes) -> bytes:
        names = self.source.spec.layout.yolo_names
        if names is not None and rule == yolo.LABELS and (label := new_label(sample)):
            return yolo.relabel(data, names, sample.item.label, label)
        return data

    def _placements(self, samples: Sequence[Sample], names: Mapping[str, list[str]]) -> Iterator[Placement]:
        described = self.source.spec.layout.annotations_of([sample.item.id for sample in samples])
        for sample, rows in zip(samples, described, strict=True):
            id_, (image, *sides) = sample.item.id, names[sample.item.id]
            for key in {id_, stem_key(id_), *map(annotation_key, rows)}:
                yield Placement(sample.set, key, sample.part, id_, image, sample.item.label, new_label(sample))
            for file, name in zip(sample.masks, sides, strict=True):
                yield Placement(sample.set, file.id, sample.part, file.id, name)


def _metadata(source: SetSource, url: str) -> ImageTable:
    name = url[len(source.spec.root) + 1 :]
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
    for one in sources:
        if survey.selection.is_split and one.source.spec.layout.yolo_names is not None:
            files.write(destination.url("data.yaml"), yolo.yaml_of_splits(one.source, one.yolo_yaml, parts))
        elif url := one.yolo_yaml:
            name = place_of(one.source, url[len(one.source.spec.root) + 1 :])
            files.write(destination.url(name), yolo.relocated_yaml(one.source, url))


def _name(file: ImageTable | CocoFile) -> str:
    return file.name
