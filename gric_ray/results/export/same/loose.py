"""Copies sources of loose files: each image with its side files, and then the tables and annotations that name them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from gric_ray.data.sources.annotations.image_tables import ImageTables
from gric_ray.data.sources.annotations.yolo import YAML
from gric_ray.data.sources.base import Item
from gric_ray.data.sources.side_files import SideFile, stem_of
from gric_ray.io import files
from gric_ray.io.parallel import ParallelMap
from gric_ray.results.export.annotated import file_of
from gric_ray.results.export.destination import Destination
from gric_ray.results.export.same import coco, listing_tables
from gric_ray.results.export.same.coco import CocoFile
from gric_ray.results.export.same.label_files import LabelFileCopier
from gric_ray.results.export.same.listing_tables import ImageTable
from gric_ray.results.export.same.loose_source import LooseSource, metadata_table, name_in
from gric_ray.results.export.same.other_files import OtherFiles, place_of
from gric_ray.results.export.same.placements import Placement, Placements, annotation_key, stem_key
from gric_ray.results.export.same.source import SetSource, new_label
from gric_ray.results.export.same.split_lists import write_list_of_split
from gric_ray.results.export.samples import Piece, Sample, Tally, load, pieces_of, samples_of
from gric_ray.results.export.survey import Survey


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
                yield Placement(sample.set, key, sample.part, id_, image, label)
            for file, name in zip(sample.masks, sides, strict=True):
                yield Placement(sample.set, file.id, sample.part, file.id, name)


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
        tables += [metadata_table(source, file.url) for source, file in lists if file.name.endswith(".parquet")]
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
            files.write(destination.url(place_of(source, name_in(source, url))), editor.relocated_names(root))
        if source.selection.is_split or (url and not url.startswith(f"{root}/")):
            folder, own = ("", parts) if is_shared else (source.name, [""])
            files.write(destination.url(folder, "data.yaml"), editor.yaml_of_parts(own))


def _name(file: ImageTable | CocoFile) -> str:
    return file.name
