"""Reads a result folder: its manifest, each set's rows, and the images and embeddings behind them."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import pyarrow as pa

from gric_ray.data.decoding.levels import Levels
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.sources.kinds import EMBEDDINGS, WITHOUT_FILES
from gric_ray.data.sources.listings import Listings
from gric_ray.data.sources.walk import file_info
from gric_ray.errors import GricRayError, InputError
from gric_ray.io import files, tables
from gric_ray.io.serialisation import read_json
from gric_ray.results import legacy
from gric_ray.results.images import ImageSet
from gric_ray.results.layout import EMBEDDINGS_DIR, ERRORS_DIR, FORMAT, HISTORY, LISTING_DIR, SET_ASIDE, FolderLayout
from gric_ray.results.linked_sets import Link, resolve_link
from gric_ray.results.manifest import Manifest
from gric_ray.results.records import Json, ResultRecord, SetRecord, SetVersion
from gric_ray.results.relocation import relocated, with_sources

_HISTORY_ENTRY = re.compile(rf"(?s)(.+)/{HISTORY}/[^/]+")


@dataclass(frozen=True)
class ResultSet:
    """One scored or audited set: its record, its rows, and the images that they speak of."""

    part: str
    name: str
    record: ResultRecord
    images: ImageSet
    folder: str  # of its files of rows

    def tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """Yield its scores or findings, a file at a time."""
        return tables.read_parts(self.folder, columns)


@dataclass(frozen=True)
class ResultFolder:
    """A result folder as it was when it was opened. It changes nothing: `FolderWriter` does that.

    An entry of history/ opens as a folder too. It shares the listings, embeddings and decisions of its `parent`.
    """

    layout: FolderLayout
    manifest: Manifest
    parent: "ResultFolder | None" = None
    former_sources: Mapping[str, str] = field(default_factory=dict)  # each source's present path, to its former one

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Open a folder in any state. One that no job has written to has an empty manifest."""
        layout = FolderLayout(files.normalise_path(path))
        entry = _HISTORY_ENTRY.fullmatch(layout.root)
        return cls._open(layout, cls.if_present(entry[1]) if entry else None)

    @classmethod
    def finished(cls, path: str | os.PathLike[str]) -> Self:
        """Open a folder in which a job has finished, and refuse any other."""
        folder = cls.open(path)
        folder.run_json()
        return folder

    @classmethod
    def if_present(cls, root: str) -> Self | None:
        """Open `root` if it is a result folder."""
        return cls.open(root) if _is_result_folder(root) else None

    @classmethod
    def _open(cls, layout: FolderLayout, parent: "ResultFolder | None") -> Self:
        stored = _stored_manifest(layout)
        manifest = relocated(stored, layout.root)
        if parent:
            known = parent.manifest.sources
            manifest = with_sources(manifest, {key: known[key] for key in manifest.sources.keys() & known.keys()})
        before, now = ([*some.sets.values(), *some.audits.values()] for some in (stored, manifest))
        return cls(layout, manifest, parent, {b.source: a.source for a, b in zip(before, now, strict=True)})

    @property
    def root(self) -> str:
        return self.layout.root

    @property
    def owner(self) -> "ResultFolder":
        """The folder that holds this one's listings, embeddings and decisions: itself, or a history entry's parent."""
        return self.parent or self

    def run_json(self) -> Json:
        run = read_json(self.layout.run, FORMAT)
        if run is None and files.sizes(self.layout.journal):
            raise InputError(f"the service's log in {self.root} has no set of images yet")
        if run is None:
            raise InputError(f"{self.root} holds no finished job (no run.json); run the job's command, which resumes")
        return run

    @cached_property
    def results(self) -> dict[str, dict[str, ResultSet]]:
        """The scored and the audited sets, by part and then by name."""
        return {
            part: {
                name: ResultSet(part, name, record, self.images(name, record), self.layout.of_set(part, name))
                for name, record in records.items()
            }
            for part, records in self.manifest.results.items()
        }

    @property
    def result_sets(self) -> list[ResultSet]:
        return [result for results in self.results.values() for result in results.values()]

    def history(self) -> list["ResultFolder"]:
        """Open the finished entries of history/, newest first."""
        names = sorted(files.sizes(f"{self.root}/{HISTORY}"), reverse=True)
        layouts = [self.layout.inside(f"{HISTORY}/{name}") for name in names]
        opened = files.map_requests(self.root, lambda at: self._open(at, self) if file_info(at.run) else None, layouts)
        return list(filter(None, opened))

    def images(self, name: str, record: SetRecord) -> ImageSet:
        """Return the images that the set `name` had when `record` was made."""
        date = record.date if isinstance(record, ResultRecord) else None
        return self.images_of(record.images, name=name, date=date, label_column=record.label_column)

    def images_of(self, images: SetVersion, *, name: str, date: str | None, label_column: str | None) -> ImageSet:
        store = self._linked(images.folder) if images.folder else self.owner
        listed = store.manifest.listed.get(images.set)
        is_current = bool(images.version and listed and listed.version == images.version)
        encoder = store.manifest.encoder
        return ImageSet(
            name=name,
            date=date,
            set_version=images,
            source=self.manifest.sources[images.source_key],
            listings=None if images.kind in WITHOUT_FILES else Listings(self.owner.place_of(LISTING_DIR, images)),
            store=FolderLayout(images.folder) if images.folder else store.layout,
            is_current=is_current or (images.kind == EMBEDDINGS and not (self.parent and date)),
            thumbnails=self.owner.layout.of_version("thumbnails", images.version or ""),
            label_column=label_column,
            levels=encoder.levels if encoder else Levels(),
        )

    def place_of(self, part: str, images: SetVersion) -> str:
        """Return the folder with a version's listing or errors: under its set's name, or else in versions/."""
        listed = self.manifest.listed.get(images.set)
        is_listed = listed and listed.version == images.version and not images.folder
        return (
            self.layout.of_set(part, images.set)
            if is_listed
            else self.layout.of_version(part, images.version or "unknown")
        )

    def errors_of(self, name: str, record: SetRecord) -> str:
        """Return the folder with the error rows of the set `name` as it was when `record` was made."""
        images = record.images
        is_own = images.set == name and images.version and not images.folder
        return self.owner.place_of(ERRORS_DIR, images) if is_own else self.layout.of_set(ERRORS_DIR, name)

    def bound_encoder(self) -> EncoderSpec | None:
        """Return how the embeddings here were made. None if there are none yet, so any model may be used."""
        parts = (f"{self.root}/{EMBEDDINGS_DIR}", f"{self.root}/{SET_ASIDE}")
        stored = (tables.parts(f"{part}/{entry}") for part in parts for entry in files.sizes(part))
        return self.manifest.encoder if self.manifest.encoder and any(stored) else None

    def link(self, source: str) -> Link | None:
        """Resolve a source that names a set of this result folder or of another."""
        return resolve_link(source, lambda root: self.manifest if root == self.root else _manifest_at(root))

    def _linked(self, root: str) -> "ResultFolder":
        with contextlib.suppress(GricRayError, OSError):  # its sets then have pictures, but no embeddings
            return self.owner if root == self.owner.root else self.open(root)
        return ResultFolder(FolderLayout(root), Manifest())


def _is_result_folder(root: str) -> bool:
    return not files.is_web(root) and file_info(FolderLayout(root).manifest) is not None


def _manifest_at(root: str, waiting: frozenset[str] = frozenset()) -> Manifest | None:
    """Read the manifest of `root` if it has one. `waiting` are the folders being read, which may link in a circle."""
    if root in waiting or not _is_result_folder(root):
        return None
    return relocated(_stored_manifest(FolderLayout(root), waiting), root)


def _stored_manifest(layout: FolderLayout, waiting: frozenset[str] = frozenset()) -> Manifest:
    data = read_json(layout.manifest, FORMAT)
    try:
        if data and "sources" in data:
            return Manifest.from_json(data)
        run: Json = {}
        with contextlib.suppress(InputError):  # a damaged run.json must not keep a job from writing a new one
            run = read_json(layout.run, FORMAT) or {}
        if data is None:  # run.json alone is enough to read the scores
            data = {key: run[key] for key in ("sets", "audits") if key in run}
        data["run"] = run or data.get("run", {})
        manifest = legacy.upgraded(data, layout, partial(_manifest_at, waiting=waiting | {layout.root}))
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{layout.manifest} is damaged, or was not written by gric-ray") from error
    return replace(manifest, run=replace(manifest.run, latest=manifest.run.latest or tuple(manifest.sets)))
