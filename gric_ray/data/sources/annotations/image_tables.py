"""Holds the annotations of files that describe many images (COCO and metadata), and matches them to images by path.

Such a file may come from another machine, so an entry goes to the image whose path ends most like its own.
"""

import functools
import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.boxes import BOX_LIST, boxes_from
from gric_ray.data.decoding.formats import is_image_by_name
from gric_ray.data.sources.annotations.coco import coco_split
from gric_ray.data.sources.annotations.records import AmbiguousError, Annotations, Entry, ProblemCount
from gric_ray.data.sources.base import printable
from gric_ray.data.sources.folders import split_of
from gric_ray.data.sources.side_files import stem_of
from gric_ray.data.sources.walk import File, file_info

_ENTRIES = pa.schema(
    dict.fromkeys(["key", "url", "label", "cells", "name", "scope", "split"], pa.string())
    | {"boxes": BOX_LIST, "size": pa.list_(pa.float64()), "position": pa.int64(), "has_corner_boxes": pa.bool_()}
)

_MatchRank = tuple[bool, int, bool, bool]


@dataclass(frozen=True)
class ImageTables(Annotations):
    """The entries of some `tables`, each a URL with the folder of its images. `image_folders` start from `base`."""

    base: str
    inner: str
    entries: pa.Table
    tables: Sequence[tuple[str, str]]
    declared: Sequence[str]
    image_folders: Sequence[str]
    notes: Sequence[str]

    @functools.cached_property
    def has_boxes(self) -> bool:
        return bool(pc.max(pc.list_value_length(self.entries["boxes"])).as_py())

    @functools.cached_property
    def has_labels(self) -> bool:
        return self.has_boxes or self.entries["label"].null_count < len(self.entries)

    @property
    def class_names(self) -> list[str]:
        return list(self.declared)

    def describe(self) -> Iterator[str]:
        return (f"the annotations in {posixpath.relpath(url, f'{self.base}/{self.inner}')}" for url, _ in self.tables)

    def entries_of(self, images: Sequence[File]) -> Iterator[list[Entry] | ValueError]:
        paths, by_key = [self.inner + printable(image.name) for image in images], dict[str, list[Entry]]()
        wanted = pc.is_in(self.entries["key"], pa.array(map(_key, paths), pa.string()))
        for row in self.entries.filter(wanted).to_pylist():
            nested = {"boxes": boxes_from(row["boxes"]), "size": row["size"] and tuple(row["size"])}
            by_key.setdefault(row.pop("key"), []).append(Entry(**row | nested))
        chosen, claims = [], dict[tuple[str, int], list[_MatchRank]]()
        for path in paths:
            ranked = [
                (_match_rank(path, entry), entry)
                for entry in by_key.get(_key(path), ())
                if path.startswith(entry.scope)
            ]
            best = max((rank for rank, _ in ranked), default=None)
            chosen.append([(rank, entry) for rank, entry in ranked if rank == best])
            for rank, entry in chosen[-1]:
                claims.setdefault((entry.url, entry.position), []).append(rank)
        for path, some in zip(paths, chosen, strict=True):
            rivals = [(rank, entry, claims[entry.url, entry.position]) for rank, entry in some]
            own = [(entry, all_.count(rank)) for rank, entry, all_ in rivals if rank == max(all_)]
            own = [(entry, ties) for entry, ties in own if not self._has_better_image(path, entry)]
            is_ambiguous = len({entry.name for entry, _ in own}) > 1 or any(ties > 1 for _, ties in own)
            yield AmbiguousError(path) if is_ambiguous else [entry for entry, _ in own]

    def new_entry(self, image: File) -> Entry:
        """Choose the table of the image's folder and split, and spell the image's path as that table's are."""
        path = self.inner + printable(image.name)
        splits = set(map(split_of, path.split("/")[:-1]))
        url, scope = max(self.tables, key=lambda table: (path.startswith(table[1]), coco_split(table[0]) in splits))
        own = self.entries.filter(pc.equal(self.entries["url"], url))
        name = path.removeprefix(scope) if "/" in own["name"][0].as_py() else posixpath.basename(path)
        return Entry(url, name=name, scope=scope, split=own["split"][0].as_py(), position=len(own))

    def without_image(self, matched: set[tuple[str, int]]) -> ProblemCount:
        """Count the entries that no image has taken."""
        columns = (self.entries[name].to_pylist() for name in ("url", "position", "name"))
        return ProblemCount.of(
            [name for url, position, name in zip(*columns, strict=True) if (url, position) not in matched]
        )

    def _has_better_image(self, path: str, entry: Entry) -> bool:
        """Look for a file that suits the entry better, since it may be outside the images that are at hand."""
        if (rank := _match_rank(path, entry))[0]:
            return False
        others = (folder + posixpath.basename(entry.name) for folder in self.image_folders)
        better = (other for other in others if other.startswith(entry.scope) and _match_rank(other, entry) > rank)
        return any(file_info(f"{self.base}/{other}") for other in better)


def to_table(entries: Iterable[Entry]) -> pa.Table:
    """Pack entries into Arrow, which takes a fraction of their memory."""
    rows = (entry._asdict() | {"name": (name := normalised(entry.name)), "key": _key(name)} for entry in entries)
    batches = iter(lambda: list(itertools.islice(rows, 8192)), [])
    return pa.concat_tables([_ENTRIES.empty_table(), *(pa.Table.from_pylist(batch, _ENTRIES) for batch in batches)])


def normalised(name: str) -> str:
    """Spell a path with forward slashes, without a start such as ../ or C:/, and without a URL's query."""
    name = re.sub(r"(?i)^(https?://.*\.\w+)\?.*", r"\1", printable(name)).replace("\\", "/")
    return re.sub(r"^(\.\./|/|[A-Za-z]:/)+", "", posixpath.normpath(name))


def _key(path: str) -> str:
    name = posixpath.basename(path).lower()
    return stem_of(name) if is_image_by_name(name) else name


def _match_rank(path: str, entry: Entry) -> _MatchRank:
    """Rank how well an entry suits an image: by whole path, then shared last folders, then split, then file name."""
    (*folders, name), (*its_folders, its_name) = path.split("/"), entry.name.split("/")
    pairs = zip(reversed(folders), reversed(its_folders), strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0].lower() == pair[1].lower(), pairs)))
    splits = {entry.split, *map(split_of, its_folders)} - {None}
    return path == entry.scope + entry.name, shared, not splits.isdisjoint(map(split_of, folders)), name == its_name
