"""Finds the annotations of a folder of images: inside it, or above it if the folder is one split of a data set."""

import functools
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from gric_ray.data.sources.annotations import coco, image_tables, metadata
from gric_ray.data.sources.annotations.coco import CocoRecord
from gric_ray.data.sources.annotations.image_tables import ImageTables
from gric_ray.data.sources.annotations.label_files import LabelFiles, find_rules
from gric_ray.data.sources.annotations.probe import ListFolder, Probe, is_part_of_a_data_set
from gric_ray.data.sources.annotations.records import Annotations, Entry
from gric_ray.data.sources.annotations.yolo import YAML, Yolo, may_name_classes
from gric_ray.data.sources.folders import split_of
from gric_ray.data.sources.walk import File, file_info
from gric_ray.errors import InputError, first_line
from gric_ray.io import files
from gric_ray.wording import counted

_LEVELS_ABOVE, _MAX_JSON_FILES = 2, 8


@dataclass(frozen=True)
class AnnotationFinder:
    """`lister` gives the function that lists the folders under a URL. `prefixes` are the folders above the classes.

    `named` is a COCO or YAML file that the user gave as the source.
    """

    root: str
    lister: Callable[[str], ListFolder]
    prefixes: Sequence[str]
    named: str | None
    label_column: str | None
    needs_boxes: bool

    def find(self) -> Annotations | None:
        fallback = None
        for probe in self._probes:
            tables = self._tables(probe)
            if tables and (tables.has_boxes or not self.needs_boxes):
                return tables
            if rules := find_rules(probe):
                yolo = self._yolo() if rules[0].ending == ".txt" else None
                return LabelFiles(probe.base, probe.inner, rules, yolo)
            fallback = fallback or tables
        return fallback

    @functools.cached_property
    def _probes(self) -> list[Probe]:
        """The source itself, and then the folders above it, as far as its path suggests that it is part of them."""
        probes, (base, *steps) = [Probe(self.root, "", self.lister(self.root))], self.root.rsplit("/", _LEVELS_ABOVE)
        for count in range(1, len(steps) + 1):
            above, inner = "/".join([base, *steps[:-count]]), "".join(f"{step}/" for step in steps[-count:])
            is_top = above.endswith((":", ":/")) or not above or files.is_web(above)
            if not is_top and any(map(is_part_of_a_data_set, steps[-2:] if count == 1 else steps[:1])):
                probes.append(Probe(above, inner, self.lister(above)))
        return probes

    def _yolo(self) -> Yolo:
        """Read the class names from the nearest file that has them."""
        urls = [self.named] if self.named and self.named.lower().endswith(YAML) else []
        for probe in self._probes:
            for folder in probe.folders:
                hidden = () if probe.is_listed_whole(folder) else ("classes.txt",)
                names = [*probe.files(folder), *(name for name in hidden if file_info(f"{probe.base}/{folder}{name}"))]
                names = sorted(filter(may_name_classes, names), key=lambda name: not name.lower().endswith(YAML))
                urls += [f"{probe.base}/{folder}{name}" for name in names]
        return next(filter(None, map(Yolo.at, urls)), Yolo())

    def _tables(self, probe: Probe) -> ImageTables | None:
        pieces, read, declared, notes = list[pa.Table](), list[tuple[str, str]](), list[str](), list[str]()
        for url, scope, is_guess in self._table_files(probe):
            try:
                entries, names, note = self._read(url, scope)
            except InputError:
                if not is_guess:
                    raise
                continue
            if len(table := image_tables.to_table(entries)):
                pieces, read = [*pieces, table], [*read, (url, scope)]
                declared, notes = list(dict.fromkeys([*declared, *names])), [*notes, *filter(None, [note])]
        if not pieces:
            return None
        found = ImageTables(
            probe.base, probe.inner, pa.concat_tables(pieces), read, declared, probe.image_folders, notes
        )
        if not probe.inner:
            return found
        return found if _describes_source(found, probe) else None

    def _read(self, url: str, scope: str) -> tuple[list[Entry], list[str], str | None]:
        """Return a table's entries, its classes, and a note on what it holds that cannot be used."""
        if url.endswith(metadata.NAMES):
            return list(metadata.read(url, scope, self.label_column)), [], None
        if (record := CocoRecord.at(url)) is None:
            return [], [], None
        try:
            entries, lost = record.entries(scope), record.without_image
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{url} is not valid COCO JSON: {type(error).__name__} {first_line(error)}") from error
        note = f"{url} has {counted(lost.count, 'object')} of images that it does not list, such as id {lost.example}."
        return entries, list(record.names.values()), note if lost.count else None

    def _table_files(self, probe: Probe) -> Iterator[tuple[str, str, bool]]:
        """Yield each table's URL, the folder of its images, and whether its name leaves open that it is one."""
        if self.named and self.named.lower().endswith(".json"):
            yield from [(self.named, "", False)] * (not probe.inner)
            return
        own_splits = set(filter(None, map(split_of, probe.inner.split("/"))))
        for prefix in [""] if probe.inner else dict.fromkeys(self.prefixes):
            for path, is_guess in self._tables_in(probe, prefix):
                if not own_splits or coco.coco_split(path) in (None, *own_splits):
                    yield f"{probe.base}/{path}", prefix, is_guess or bool(probe.inner)

    def _tables_in(self, probe: Probe, prefix: str) -> Iterator[tuple[str, bool]]:
        if prefix.lower().endswith("annotations/"):
            return
        names, usual = probe.files(prefix), (*metadata.NAMES, *coco.USUAL_NAMES)
        if not probe.is_listed_whole(prefix):
            names = [*names, *(name for name in usual if file_info(f"{probe.base}/{prefix}{name}"))]
        others = [name for name in names if name.endswith(".json")]
        for name in sorted(set(names)):
            if name in usual or re.fullmatch(r"(instances_.*|.*coco.*)\.json", name):
                yield prefix + name, False
            elif name in others[:_MAX_JSON_FILES] and (self.needs_boxes or coco.coco_split(name)):
                yield prefix + name, True
        for folder in (f"{prefix}{name}/" for name in probe.subfolders(prefix) if name.lower() == "annotations"):
            inside = [name for name in probe.files(folder) if name.endswith(".json")]
            inside = [name for name in inside if name.startswith("instances")] or inside
            yield from ((folder + name, False) for name in inside if len(inside) <= _MAX_JSON_FILES)


def _describes_source(tables: ImageTables, probe: Probe) -> bool:
    """Tell whether tables that lie above the source have an entry for any of its first images."""
    own = (folder for folder in probe.image_folders if folder.startswith(probe.inner))
    paths = [posixpath.join(folder, name) for folder in own for name in probe.images(folder)]
    return any(replace(tables, inner="").entries_of([File("", path, 0, "") for path in paths]))
