"""The images of one version of one set: where they are, whether they have changed, their bytes and embeddings."""

import contextlib
import itertools
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.decoding.image_stats import STATS_COLUMN, content_digest, unpack_stats
from gric_ray.data.decoding.levels import Levels
from gric_ray.data.embeddings.columns import FINGERPRINT
from gric_ray.data.embeddings.stored import DIGEST_COLUMN, FEW_ROWS
from gric_ray.data.exclusion import is_excluded
from gric_ray.data.rows import hash_vectors
from gric_ray.data.sources import file_lists
from gric_ray.data.sources.base import MASKS_COLUMN, Contents, Item, Source, to_items
from gric_ray.data.sources.columns import ListedImages
from gric_ray.data.sources.discovery import SourceSpec, discover
from gric_ray.data.sources.kinds import EMBEDDINGS, SOURCES
from gric_ray.data.sources.layouts import LabelOptions
from gric_ray.data.sources.listings import ListingIndex, Listings
from gric_ray.data.sources.loose_files import LooseFiles, path_of
from gric_ray.data.sources.parquet_embeddings import FoundEmbeddings, stored_embeddings
from gric_ray.data.sources.parquet_images import ParquetImages
from gric_ray.data.sources.side_files import SideFile
from gric_ray.data.sources.walk import file_info, file_of, stat_file
from gric_ray.errors import BadImageError, InputError
from gric_ray.io import files, tables
from gric_ray.results.fingerprints import file_state, image_fingerprint, state_at, vector_fingerprint, version_of_files
from gric_ray.results.layout import EMBEDDINGS_DIR, SET_ASIDE, FolderLayout
from gric_ray.results.records import SetVersion, SourceRecord
from gric_ray.settings import Settings

CHANGED = "the file has changed since this result was made"


@dataclass(frozen=True, kw_only=True)
class ImageSet:
    """Gives access to the files that one result was made from, and never to others of the same name.

    A set of the user's own embeddings has no `listings`. Its pictures are known only where a row has a `path`. Nor has
    a set that a service logged, whose only pictures are its `thumbnails`.
    """

    name: str
    date: str | None
    set_version: SetVersion
    source: SourceRecord
    listings: Listings | None
    store: FolderLayout  # the result folder that holds its embeddings
    is_current: bool  # False once the set has a newer version, and some of these embeddings are in set-aside/
    thumbnails: str = ""  # a folder of pictures that were saved for when the files are gone
    label_column: str | None = None
    levels: Levels | None = field(default_factory=Levels)

    @property
    def version(self) -> str:
        return self.set_version.version or f"unknown-{self.set_version.source_key}"

    @property
    def listed_images(self) -> ListedImages | None:
        return ListedImages(self.listings, self.set_version.kind) if self.listings else None

    @property
    def has_own_files(self) -> bool:
        """Whether each image is a file of its own, rather than part of a shard."""
        return self.set_version.kind == LooseFiles.name

    @property
    def has_crops(self) -> bool:
        """Whether its images are boxes that --crop-boxes cut out of their files."""
        keys = self.listings.keys() if self.listings and self.has_own_files else None
        return bool(self.listings and keys and any(i.box for i in to_items(self.listings.load(min(keys)).items[:1000])))

    @property
    def is_list(self) -> bool:
        return files.without_query(self.source.source).lower().endswith(file_lists.SUFFIXES)

    def path_of(self, id_: str) -> str:
        """Return an image's path. For one inside a shard, that is the path it would have if it were unpacked."""
        return path_of(self.source.root, id_, listed=self.is_list)

    def ids_at(self, path: str) -> list[str]:
        """Return the ids that this set would give the image at `path`. A list may spell a path in two ways."""
        root = self.source.root
        if self.is_list:
            return [path, posixpath.relpath(path, root)]
        return [path[len(root) + 1 :]] if path.startswith(f"{root}/") else []

    def follow(self, url: str) -> str:
        """Return where a file is now that was at `url` when it was listed."""
        roots = [root for root in (self.source.root, *self.source.past_roots) if url.startswith(f"{root}/")]
        return self.source.root + url[len(max(roots, key=len)) :] if roots else url

    def locate(self, paths: Mapping[str, str | None]) -> dict[str, Item]:
        """Find images by id, to `read` them. `paths` has each id with the `path` of its row, if it has one."""
        if self.listings:
            return {item.id: item for _, item in self._items(paths)}
        known = {
            id_: self.follow(path) for id_, path in paths.items() if path and (os.path.isabs(path) or "://" in path)
        }
        found = files.map_requests(next(iter(known.values()), ""), lambda id_: stat_file(known[id_], id_), known)
        return {file.name: Item.of(file, file.name, None, 0, file.size, file.problem) for file in found}

    def read(self, items: Iterable[Item]) -> Iterator[tuple[Item, Contents]]:
        """Yield each image's bytes, in the order in which they lie. One that is no longer the same gives an error."""
        ordered = sorted(items, key=lambda item: (item.url, item.position))
        states = self._states(ordered)
        problems = [_problem_of(item, states[item.url]) for item in ordered]
        readable = [item for item, problem in zip(ordered, problems, strict=True) if not problem]
        # A new time alone proves nothing: copying a data set gives every file one.
        digests = self._digests([(None, item) for item in readable if states[item.url] != _state_of(item)])
        contents = self._reader.read(readable)
        for item, problem in zip(ordered, problems, strict=True):
            data = problem or next(contents)
            is_other = isinstance(data, bytes) and item.id in digests and content_digest(data) != digests[item.id]
            yield item, BadImageError(CHANGED) if is_other else data

    def is_read_directly(self, item: Item) -> bool:
        """Tell whether an image can be read without reading through others in its file."""
        return self._reader.is_read_directly(item)

    def masks_of(self, items: Collection[Item], rules: Sequence[SideFile]) -> dict[str, list[Item]]:
        """Find the masks of these images, by id. Those of loose files are looked for where `rules` say."""
        if self.has_own_files:
            whole = [item for item in items if not item.box]
            return {id_: list(masks.values()) for id_, masks in self.side_files_of(whole, rules).items()}
        found = (rows for _, rows in self._index.search([item.id for item in items]))
        return {
            row["id"]: [self._moved(Item(**mask | {"url": row["url"]})) for mask in row[MASKS_COLUMN]]
            for rows in found
            if MASKS_COLUMN in rows.column_names
            for row in rows.select(["id", "url", MASKS_COLUMN]).to_pylist()
        }

    def side_files_of(self, items: Iterable[Item], rules: Sequence[SideFile]) -> dict[str, dict[SideFile, Item]]:
        """Find the files that lie where `rules` say for these loose images, by id and then by rule."""

        def at(name: str | None) -> Item | None:
            if name is None or is_excluded(name, self.set_version.exclude):
                return None
            url = os.fsdecode(files.name_on_disk(self.path_of(name)))
            if (info := file_info(url)) is None or info["type"] != "file":
                return None
            return Item.of(file_of(url, name, info), name, None, 0, info["size"])

        def find(item: Item) -> tuple[str, dict[SideFile, Item]]:
            return item.id, {rule: file for rule in rules if (file := at(rule.name_for(item.id)))}

        return dict(files.map_requests(self.source.root, find, items))

    def read_side_files(self, items: Iterable[Item]) -> dict[Item, Contents]:
        """Read a few masks or other side files. They were not part of the result, so they are taken as they are now."""
        ordered = sorted(set(items), key=lambda item: (item.url, item.position))
        readable = [item for item in ordered if not item.problem]
        failures = {item: failure for item in ordered if (failure := item.failure)}
        return dict(zip(readable, self._reader.read(readable), strict=True)) | failures

    def changed_among(self, ids: Collection[str]) -> set[str]:
        """Return the ids whose files now hold another image. A file that is gone is not among them."""
        if not (self.has_own_files or self._has_changed_containers):
            return set()
        items = [item for _, item in self._items(ids) if not item.problem]
        states = self._states(items)
        suspects = [item for item in items if states[item.url] not in (None, _state_of(item))]
        return {item.id for item, data in self.read(suspects) if not isinstance(data, bytes)}

    def fingerprints(self, ids: Collection[str]) -> dict[str, list[str]]:
        """Return what identifies each of these images in any version of any set. Unknown ids are left out.

        Two images at one path are the same if they share a fingerprint. The list is empty for a file that could not
        be examined just now.
        """
        if not ids:
            return {}
        if not self.listings:
            return self._vector_fingerprints(ids)
        listed = list(self._items(ids))
        digests = self._digests(listed)
        return {
            item.id: []
            if item.problem
            else [image_fingerprint(item), *[f"bytes:{digests.get(item.id)}"] * (item.id in digests)]
            for _, item in listed
        }

    def labels(self) -> Iterator[pa.Table]:
        """Yield the `id` and `label` of every image, a table at a time."""
        if self.listings:
            return (self.listings.load(key).items.select(["id", "label"]) for key in sorted(self.listings.keys()))
        batches = (batch for batch, _ in self.embeddings.files.read(features=False))
        return (
            pa.table({"id": pa.array(b.ids, pa.string()), "label": pa.array(b.labels, pa.string())}) for b in batches
        )

    @property
    def class_names(self) -> dict[str, str]:
        """The names that the source gives its numeric labels, as a Hugging Face Parquet file does."""
        if self.listings and self.set_version.kind == ParquetImages.name and (keys := self.listings.keys()):
            return self.listings.load(min(keys)).names
        with contextlib.suppress(InputError):  # the embeddings are gone or changed
            return {} if self.listings else self.embeddings.names
        return {}

    @cached_property
    def embeddings(self) -> FoundEmbeddings:
        """The embeddings of this version. Raises InputError where they can no longer be had."""
        if self.set_version.kind == EMBEDDINGS:
            return self._given_embeddings()
        if self.is_current:
            return stored_embeddings(*self._embedding_folders)
        if not self.listings or not (keys := self.listings.keys()):
            raise InputError(f"the embeddings of this version of {self.source.source} are no longer known")
        wanted = np.concatenate([self.listings.load(key).items[FINGERPRINT].to_numpy() for key in keys])
        found = stored_embeddings(*self._embedding_folders)
        return replace(found, files=replace(found.files, only_fingerprints=np.unique(wanted)))

    def _given_embeddings(self) -> FoundEmbeddings:
        url = self.source.source
        spec = SourceSpec.of(url, output=self.store.root)
        found = discover(
            replace(spec, options=LabelOptions(self.label_column, exclude=self.set_version.exclude))
        ).embeddings
        if not found:
            raise InputError(f"{url} no longer holds embeddings")
        version = version_of_files(self.set_version.source_key, found.source_files)
        if version != self.set_version.version and (self.set_version.version or not self.is_current):
            raise InputError(f"the embeddings in {url} have changed since this result was made")
        return found

    @property
    def _reader(self) -> Source:
        return SOURCES[self.set_version.kind if self.listings else LooseFiles.name]

    @property
    def _embedding_folders(self) -> list[str]:
        parts = [EMBEDDINGS_DIR] if self.is_current else [EMBEDDINGS_DIR, SET_ASIDE]
        return [self.store.of_set(part, self.set_version.set) for part in parts]

    @cached_property
    def _index(self) -> ListingIndex:
        return self.listings.index() if self.listings else ListingIndex()

    @cached_property
    def _has_changed_containers(self) -> bool:
        """Whether any tar, zip or table has changed. This spares a search for each id, which may be in any shard."""
        assert self.listings
        firsts = [
            self._moved(item)
            for key in sorted(self.listings.keys())
            for item in to_items(self.listings.load(key).items[:1])
        ]
        states = self._states(firsts)
        return any(states[item.url] not in (None, _state_of(item)) for item in firsts)

    def _items(self, ids: Collection[str]) -> Iterator[tuple[str | None, Item]]:
        """Yield the listed images with these ids, each with the key of its shard."""
        return ((shard, self._moved(item)) for shard, rows in self._index.search(ids) for item in to_items(rows))

    def _moved(self, item: Item) -> Item:
        return item._replace(url=os.fsencode(self.follow(os.fsdecode(item.url)))) if self.source.past_roots else item

    def _states(self, items: list[Item]) -> dict[bytes, str | None]:
        urls = list(dict.fromkeys(item.url for item in items))
        store = os.fsdecode(urls[0]) if urls else ""
        return dict(zip(urls, files.map_requests(store, state_at, map(os.fsdecode, urls)), strict=True))

    def _digests(self, listed: Collection[tuple[str | None, Item]]) -> dict[str, int]:
        """Return, by id, the digest of each image's bytes as it was stored with its embedding."""
        if not listed or not self.listings:
            return {}
        ids, shards = {item.fingerprint: item.id for _, item in listed}, {shard for shard, _ in listed}
        parts = itertools.chain.from_iterable(tables.parts(folder).items() for folder in self._embedding_folders)
        if self.is_current and None not in shards:
            parts = ((url, size) for url, size in parts if tables.shard_of(url) in shards)  # type: ignore[assignment]
        wanted = pa.array(ids, pa.int64())
        found = files.map_requests(self.store.root, lambda part: _stored_digests(*part, wanted), parts)
        return {ids[fingerprint]: digest for some in found for fingerprint, digest in some.items()}

    def _vector_fingerprints(self, ids: Collection[str]) -> dict[str, list[str]]:
        try:
            embeddings = replace(self.embeddings.files, only_ids=frozenset(ids), batch_rows=FEW_ROWS)
        except InputError:  # the user's files are gone or changed, so only this version of them is known
            return {}
        return {
            id_: [vector_fingerprint(part.name, number)]
            for part in embeddings.parts
            for batch, _ in replace(embeddings, parts=[part]).read()
            for id_, number in zip(batch.ids, hash_vectors(batch.features), strict=True)
        }


def _state_of(item: Item) -> str:
    return file_state(item.file_size, item.version)


def _problem_of(item: Item, state: str | None) -> BadImageError | None:
    """Say why an image cannot be read, as far as its listing and its file's present state show that."""
    if item.problem or item.size > Settings.max_bytes:
        return item.failure or BadImageError("too many bytes")
    if state is None:
        return BadImageError("the file is gone")
    return None if state.startswith(f"{item.file_size}:") else BadImageError(CHANGED)


def _stored_digests(url: str, size: int, fingerprints: pa.Array) -> dict[int, int]:
    """Read some rows' digests from one file. Earlier releases stored one only among an audit's image statistics."""
    rows = tables.read_unless_damaged(url, size, [FINGERPRINT, DIGEST_COLUMN])
    if rows is None or not pc.any(is_wanted := pc.is_in(rows[FINGERPRINT], fingerprints)).as_py():
        return {}
    rows, found = rows.filter(is_wanted), dict[int, int]()
    if DIGEST_COLUMN not in rows.column_names or rows[DIGEST_COLUMN].null_count:
        measured = tables.read_unless_damaged(url, size, [STATS_COLUMN])
        if measured is not None and measured.num_columns:
            digests = unpack_stats(measured[STATS_COLUMN].filter(is_wanted))["digest"].tolist()
            found |= {key: digest for key, digest in zip(rows[FINGERPRINT].to_pylist(), digests, strict=True) if digest}
    if DIGEST_COLUMN in rows.column_names:
        found |= {row[FINGERPRINT]: row[DIGEST_COLUMN] for row in rows.drop_null().to_pylist()}
    return found
