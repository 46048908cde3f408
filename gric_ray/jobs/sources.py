"""Finds a job's sources, and works out which files each one has now. None of this changes the result folder."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from gric_ray.data.exclusion import patterns_under
from gric_ray.data.sources.base import LabelCounts, Skipped, printable
from gric_ray.data.sources.discovery import DiscoveredSet, SourceSpec, discover_if_small
from gric_ray.data.sources.kinds import EMBEDDINGS
from gric_ray.data.sources.listings import Listings, container_key
from gric_ray.data.sources.walk import File
from gric_ray.data.vocabulary.classes import Vocabulary
from gric_ray.engine.stages.listing import count_embeddings, open_shards
from gric_ray.errors import InputError
from gric_ray.io import files, tables
from gric_ray.results.embeddings import kept_by_audit
from gric_ray.results.fingerprints import first_files, sample_states, version_of_files, version_of_shards
from gric_ray.results.folder import ResultFolder
from gric_ray.results.images import ImageSet
from gric_ray.results.layout import EMBEDDINGS_DIR, SET_ASIDE, FolderLayout
from gric_ray.results.linked_sets import Link
from gric_ray.results.manifest import Manifest
from gric_ray.results.records import SetVersion, SourceRecord
from gric_ray.results.relocation import moved_to, source_key, with_sources
from gric_ray.results.writer import FolderWriter, NewSet
from gric_ray.wording import counted

_LABEL_SAMPLE_BYTES = 256 << 20


@dataclass(frozen=True)
class InputSet:
    """One named set of a job: what its source holds, and the exact `images` that its results will belong to.

    `link` is set where the source is a part of a result folder.
    """

    found: DiscoveredSet
    images: ImageSet
    version: SetVersion  # `images` as the output folder records them
    link: Link | None = None

    @property
    def is_from_audit(self) -> bool:
        return bool(self.link and self.link.audit)

    def as_new(self) -> NewSet:
        if self.link and self.images.listings:
            return NewSet(self.version, linked_listing=self.images.listings.folder)
        return NewSet(self.version, self.found.shards)


def checked_sources(sources: Mapping[str, str]) -> dict[str, str]:
    """Make the sources' paths absolute, and refuse a name that cannot be a folder's on every file system."""
    if not sources:
        raise InputError("name at least one set, as NAME=SRC")
    for name in sources:
        if not re.fullmatch(r"\w[\w.+ -]{0,99}", name):
            raise InputError(f"a set's name is letters, digits, spaces and _ . + -, not {name!r}")
    if len({name.lower() for name in sources}) < len(sources):
        raise InputError(f"two sets have the same name but for case: {', '.join(sources)}")
    return {name: files.normalise_path(source) for name, source in sources.items()}


def discover_without_ray(source: SourceSpec, link: Link | None) -> DiscoveredSet | None:
    """Discover a source that is small, or that is an audit. Returns None for any other."""
    if not (link and link.audit):
        return discover_if_small(source)
    kept, marker = kept_by_audit(ResultFolder.open(link.root), link.name), FolderLayout(link.root).manifest
    exclude = patterns_under(link.audit.root, source.options.exclude)
    return DiscoveredSet(
        source.url, link.audit.root, EMBEDDINGS, 0, embeddings=kept, sample_file=marker, exclude=exclude
    )


def list_shards(
    name: str, found: DiscoveredSet, writer: FolderWriter, vocabulary: Vocabulary | None, *, needs_ids: bool
) -> DiscoveredSet:
    """Split a set of images into shards, and list those that need it before anything is encoded."""
    if found.embeddings:
        return found
    reads_ahead = (lambda _: True) if needs_ids else _tars_to_read_ahead(name, found, writer.layout, vocabulary)
    return open_shards(found, writer.staged_listings(name), reads_ahead)


def identify(
    found: Mapping[str, DiscoveredSet], links: Mapping[str, Link | None], writer: FolderWriter
) -> Iterator[tuple[str, InputSet]]:
    """Give each set the key of its source, which survives a move, and the version of its files."""
    manifest = writer.manifest
    for name, discovered in found.items():
        if link := links[name]:
            holder, label_column = ResultFolder.open(link.root), link.audit.label_column if link.audit else None
            images = holder.images_of(link.images, name=name, date=None, label_column=label_column)
            yield name, InputSet(discovered, images, link.images_seen_from(writer.layout.root), link)
        else:
            images = _new_images(name, discovered, manifest, writer)
            manifest = with_sources(manifest, {images.set_version.source_key: images.source})
            yield name, InputSet(discovered, images, images.set_version)


def count_labels(name: str, found: DiscoveredSet, *, ignore_labels: bool) -> DiscoveredSet:
    """Count the labels of a set that is embeddings. Those of images were counted as they were listed."""
    if not (stored := found.embeddings):
        return found
    stored = replace(stored, files=replace(stored.files, ignore_labels=ignore_labels or stored.files.ignore_labels))
    labels, repeats = count_embeddings(stored.files)
    notes = [f"The set {name} repeats {counted(repeats, 'id')}. Every row is scored."] * bool(repeats)
    if stored.files.is_filtered:
        left_out = stored.files.rows - labels.total()
        notes.append(f"The set {name} leaves out {counted(left_out, 'image')} flagged or removed in {found.url}.")
        found = replace(found, ignored=left_out)
    excluded = 0
    if found.exclude:
        stored = replace(stored, files=replace(stored.files, exclude=(*stored.files.exclude, *found.exclude)))
        every, labels = labels.total(), count_embeddings(stored.files)[0]
        if (excluded := every - labels.total()) and not labels:
            raise InputError(f"--exclude leaves no images in {found.url}")
    incomplete = tuple(id_ for id_, _ in stored.damaged)
    label_counts = LabelCounts(labels, excluded, incomplete, stored.names, Skipped(excluded))
    return replace(found, embeddings=stored, label_counts=label_counts, notes=(*found.notes, *notes))


def _new_images(name: str, found: DiscoveredSet, manifest: Manifest, writer: FolderWriter) -> ImageSet:
    root, listings = printable(found.root), None
    key = source_key(manifest, name, found.url, root)
    if found.embeddings:
        some_files, version = found.embeddings.source_files, version_of_files(key, found.embeddings.source_files)
    else:
        keys = frozenset(shard.key for shard in found.shards)
        listings, version = replace(writer.staged_listings(name), only=keys), version_of_shards(key, keys)
        some_files = _some_files(found, listings)
    source = moved_to(manifest.sources.get(key, SourceRecord(found.url, root)), found.url, root)
    return ImageSet(
        name=name,
        date=None,
        set_version=SetVersion(key, version, found.kind, name, exclude=found.exclude),
        source=replace(source, samples=sample_states(root, some_files)),
        listings=listings,
        store=writer.layout,
        is_current=True,
        label_column=found.stored.label_column if found.stored else None,
    )


def _some_files(found: DiscoveredSet, listings: Listings) -> list[File]:
    unlisted = [shard.unlisted for shard in found.shards if shard.unlisted]
    return unlisted or [file for shard in found.shards[:1] for file in first_files(listings.load(shard.key).items)]


def _tars_to_read_ahead(
    name: str, found: DiscoveredSet, layout: FolderLayout, vocabulary: Vocabulary | None
) -> Callable[[File], bool]:
    """Choose the tars to list before encoding. A tar's labels are known only once it has been read.

    That is worth a second read where its embeddings may be stored already, where classes are to be dropped, and for a
    sample against which to check a class list.
    """
    if not found.containers:
        return lambda _: False
    folders = (layout.of_set(part, name) for part in (EMBEDDINGS_DIR, SET_ASIDE))
    stored, aside = (set(map(tables.shard_of, tables.parts(folder))) for folder in folders)
    sample: float = 0
    if vocabulary:
        sample = math.inf if vocabulary.drops_classes else _LABEL_SAMPLE_BYTES * vocabulary.names_classes
    starts = itertools.accumulate((file.size for file in found.containers), initial=0)
    sampled = {file.name for file, start in zip(found.containers, starts, strict=False) if start < sample}
    return lambda file: None in stored or file.name in sampled or container_key(file) in aside
