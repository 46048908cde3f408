"""Stores a set's listing, as one file for each shard, and finds images in it by id."""

import bisect
import itertools
import json
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.sources.base import LISTING, Container, Index, LabelCounts, Sequential, Shard, Skipped
from gric_ray.data.sources.walk import File
from gric_ray.errors import StorageError
from gric_ray.io import files, tables


def container_key(file: File, number: int = 0) -> str:
    """Return the key of a container file's shard. It changes with the file, but not when the source is moved."""
    options = filter(None, [file.label_column, file.exclude, file.masks_as_images])
    return tables.digest_of([file.name, file.size, file.version, number, *options])


class _ListingFile(NamedTuple):
    key: str
    url: str
    size: int
    id_ranges: Sequence[tuple[str, str] | None]  # the first and last id of each row group, where that is known


@dataclass(frozen=True)
class ListingIndex:
    """The range of ids in each file of a listing, so that a search reads only the files that may have a match."""

    listing_files: Sequence[_ListingFile] = ()

    def search(self, ids: Collection[str]) -> Iterator[tuple[str, pa.Table]]:
        """Yield the key of each shard that has some of these ids, with their rows."""
        ordered = sorted(ids)
        wanted = pa.array(ordered, pa.string())

        def may_match(span: tuple[str, str] | None) -> bool:
            return span is None or bisect.bisect_left(ordered, span[0]) < bisect.bisect_right(ordered, span[1])

        def rows(file: _ListingFile) -> tuple[str, pa.Table]:
            groups = [group for group, span in enumerate(file.id_ranges) if may_match(span)]
            with tables.open_parquet(file.url, file.size) as parquet:
                listing = parquet.read_row_groups(groups, use_threads=False)
            return file.key, listing.filter(pc.is_in(listing["id"], wanted))

        chosen = [file for file in self.listing_files if any(map(may_match, file.id_ranges))]
        return (found for found in files.map_requests(chosen[0].url if chosen else "", rows, chosen) if len(found[1]))


@dataclass(frozen=True)
class Listings:
    """The saved indexes of a set's shards, in `folder`.

    An index that is not there is read from `fallback`, which is never changed. `only` limits the set to some shards.
    """

    folder: str
    fallback: str | None = None
    only: frozenset[str] | None = None

    def save(self, key: str, index: Index) -> None:
        facts = {name: getattr(index, name) for name in ("ignored", "incomplete", "names", "continues")}
        if index.skipped != Skipped():
            facts["skipped"] = {name: getattr(index.skipped, name) for name in ("excluded", "masks", "first_mask")}
        tables.write_table(_url(self.folder, key), index.items.replace_schema_metadata({"index": json.dumps(facts)}))

    def load(self, key: str) -> Index:
        if index := self._saved(key):
            return index
        url = _url(self.folder, key)
        raise StorageError(f"{url} went missing while the job ran; the same command goes on from here")

    def open_container(self, source: Container, file: File, *, reading: bool) -> tuple[list[Shard], LabelCounts]:
        """Return a file's shards and label counts. A file that must be read in full is listed only with `reading`."""
        if known := self._count(file, self._reusable(source, file)):
            return known
        if isinstance(source, Sequential) and not reading:
            return [Shard(container_key(file), unlisted=file)], LabelCounts()
        return self._count(file, source.indexes(file), saving=True) or ([], LabelCounts())

    def index(self) -> ListingIndex:
        """Read each file's footer, to search the listing many times."""
        return ListingIndex(list(files.map_requests(self.folder, _with_id_ranges, self._files().items())))

    def search(self, ids: Collection[str], shards: Collection[str] | None = None) -> Iterator[pa.Table]:
        """Yield the rows with these ids, from some shards or from all."""
        if shards is None:
            return (rows for _, rows in self.index().search(ids))
        wanted = pa.array(ids, pa.string())
        return (items.filter(pc.is_in(items["id"], wanted)) for items in (self.load(key).items for key in shards))

    def keys(self) -> set[str]:
        """Return the keys of the shards that have an index."""
        return set(self._files())

    def keep_only(self, shards: Iterable[Shard]) -> None:
        """Delete the indexes of all other shards."""
        tables.remove_leftovers(self.folder)
        stale = tables.parts(self.folder).keys() - {_url(self.folder, shard.key) for shard in shards}
        list(files.map_requests(self.folder, files.remove, stale))

    def _files(self) -> dict[str, tuple[str, int]]:
        parts = (part for folder in filter(None, (self.fallback, self.folder)) for part in tables.parts(folder).items())
        by_key = {url.removesuffix(".parquet").rpartition("-")[2]: (url, size) for url, size in parts}
        return {key: part for key, part in by_key.items() if self.only is None or key in self.only}

    def _saved(self, key: str) -> Index | None:
        return next(filter(None, map(partial(_read, key), filter(None, (self.folder, self.fallback)))), None)

    def _reusable(self, source: Container, file: File) -> Iterator[Index]:
        """Yield the file's saved indexes, up to the first that is missing or must be made again."""
        url = os.fsencode(file.url)
        for key in (container_key(file, number) for number in itertools.count()):
            if (index := self._saved(key)) is None or not source.is_reusable(index):
                return
            if index.items["url"][:1].to_pylist() not in ([url], []):  # the file was moved
                urls = pa.repeat(url, len(index.items))
                index = replace(index, items=index.items.set_column(LISTING.get_field_index("url"), "url", urls))
                self.save(key, index)
            yield index

    def _count(
        self, file: File, indexes: Iterator[Index], *, saving: bool = False
    ) -> tuple[list[Shard], LabelCounts] | None:
        """Return the shards and label counts of a file's indexes, or None if they stop short of its last one."""
        shards, label_counts = list[Shard](), LabelCounts()
        for index in indexes:
            shards.append(Shard(container_key(file, len(shards))))
            label_counts += index.label_counts
            if saving:
                self.save(shards[-1].key, index)
            if not index.continues:
                return shards, label_counts
        return None


def _url(folder: str, key: str) -> str:
    return f"{folder}/part-{key}.parquet"


def _read(key: str, folder: str) -> Index | None:
    try:
        table = tables.read_table(_url(folder, key))
    except tables.DAMAGE_ERRORS:
        return None
    facts = json.loads(table.schema.metadata[b"index"])
    return Index(table.replace_schema_metadata(), **facts | {"skipped": Skipped(**facts.get("skipped", {}))})


def _with_id_ranges(entry: tuple[str, tuple[str, int]]) -> _ListingFile:
    key, (url, size) = entry
    with tables.open_parquet(url, size) as file:
        spans = [file.metadata.row_group(group).column(0).statistics for group in range(file.num_row_groups)]
    return _ListingFile(key, url, size, [(span.min, span.max) if span and span.has_min_max else None for span in spans])
