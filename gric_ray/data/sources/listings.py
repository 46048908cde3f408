"""A set's saved indexes, one file a shard. Tasks read their own, and the report finds pictures through them."""

import bisect
import itertools
import json
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.sources.base import LISTING, Container, Index, LabelCounts, Sequential, Shard
from gric_ray.data.sources.walk import File
from gric_ray.errors import StorageError
from gric_ray.io import files, tables


def container_key(file: File, number: int = 0) -> str:
    return tables.digest_of([file.name, file.size, file.version, number, *filter(None, [file.label_column])])


@dataclass(frozen=True)
class Listings:
    folder: str

    def save(self, key: str, index: Index) -> None:
        facts = {name: getattr(index, name) for name in ("ignored", "incomplete", "names", "continues")}
        tables.write_table(self._url(key), index.items.replace_schema_metadata({"index": json.dumps(facts)}))

    def load(self, key: str) -> Index:
        if index := self._saved(key):
            return index
        raise StorageError(f"{self._url(key)} went missing while the job ran; the same command goes on from here")

    def open_container(self, source: Container, file: File, *, reading: bool) -> tuple[list[Shard], LabelCounts]:
        """The shards of a file. Unless `reading`, one that only a full read could list stays unlisted."""
        if known := self._count(file, self._standing(source, file)):
            return known
        if isinstance(source, Sequential) and not reading:
            return [Shard(container_key(file), unlisted=file)], LabelCounts()
        return self._count(file, source.indexes(file), saving=True) or ([], LabelCounts())

    def search(self, ids: Collection[str], shards: Collection[str] | None = None) -> Iterator[pa.Table]:
        """The rows with these ids, from some shards or from all. A file is read only if its range of ids has any."""
        ordered = sorted(ids)
        wanted = pa.array(ordered, pa.string())

        def rows(url: str, size: int) -> pa.Table:
            with tables.open_parquet(url, size) as file:
                ranges = [file.metadata.row_group(group).column(0).statistics for group in range(file.num_row_groups)]
                groups = [
                    group
                    for group, span in enumerate(ranges)
                    if not (span and span.has_min_max)
                    or bisect.bisect_left(ordered, span.min) < bisect.bisect_right(ordered, span.max)
                ]
                listing = file.read_row_groups(groups, use_threads=False)
            return listing.filter(pc.is_in(listing["id"], wanted))

        if shards is not None:
            return (items.filter(pc.is_in(items["id"], wanted)) for items in (self.load(key).items for key in shards))
        return filter(len, files.map_requests(self.folder, lambda part: rows(*part), tables.parts(self.folder).items()))

    def keys(self) -> set[str]:
        return {url.removesuffix(".parquet").rpartition("-")[2] for url in tables.parts(self.folder)}

    def keep_only(self, shards: Iterable[Shard]) -> None:
        tables.remove_leftovers(self.folder)
        stale = tables.parts(self.folder).keys() - {self._url(shard.key) for shard in shards}
        list(files.map_requests(self.folder, files.remove, stale))

    def _url(self, key: str) -> str:
        return f"{self.folder}/part-{key}.parquet"

    def _saved(self, key: str) -> Index | None:
        try:
            table = tables.read_table(self._url(key))
        except tables.DAMAGE_ERRORS:
            return None
        return Index(table.replace_schema_metadata(), **json.loads(table.schema.metadata[b"index"]))

    def _standing(self, source: Container, file: File) -> Iterator[Index]:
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
        """None if the indexes stop short of the file's last."""
        shards, label_counts = list[Shard](), LabelCounts()
        for index in indexes:
            shards.append(Shard(container_key(file, len(shards))))
            label_counts += index.label_counts
            if saving:
                self.save(shards[-1].key, index)
            if not index.continues:
                return shards, label_counts
        return None
