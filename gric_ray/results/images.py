"""Reads the images of a finished result again, wherever they lie."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from gric_ray.data.decoding.levels import Levels
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.sources.base import Contents, Item, to_items
from gric_ray.data.sources.columns import Home
from gric_ray.data.sources.kinds import SOURCES
from gric_ray.data.sources.loose_files import LooseFiles
from gric_ray.data.sources.walk import stat_file
from gric_ray.errors import BadImageError
from gric_ray.io import files
from gric_ray.results.finished import home_of, imaged_set
from gric_ray.results.folder import Output, Record
from gric_ray.settings import Settings


@dataclass(frozen=True)
class Images:
    """One set's. Without a `home`, only those have a picture whose embeddings came with a path."""

    home: Home | None
    levels: Levels | None = None
    most_bytes: int = Settings.max_bytes

    @classmethod
    def of(cls, output: Output, name: str, record: Record) -> Self:
        encoder = imaged_set(output, name, record)[0].state().get("encoder")
        return cls(home_of(output, name, record), EncoderSpec.from_json(encoder).levels if encoder else Levels())

    def locate(self, paths: Mapping[str, str | None]) -> dict[str, Item]:
        """`paths` has each wanted id, with the `path` of its row if it has one."""
        if self.home:
            return {item.id: item for listing in self.home.listings.search(paths) for item in to_items(listing)}
        known = {id_: path for id_, path in paths.items() if path and (os.path.isabs(path) or "://" in path)}
        found = files.map_requests(next(iter(known.values()), ""), lambda id_: stat_file(known[id_], id_), known)
        return {file.name: Item.of(file, file.name, None, 0, file.size, file.problem) for file in found}

    def read(self, items: Iterable[Item]) -> Iterator[tuple[Item, Contents]]:
        """In the order in which they lie."""
        ordered = sorted(items, key=lambda item: (item.url, item.position))
        readable = [not item.problem and item.size <= self.most_bytes for item in ordered]
        source = SOURCES[self.home.kind if self.home else LooseFiles.name]
        contents = source.read(list(itertools.compress(ordered, readable)))
        for item, is_readable in zip(ordered, readable, strict=True):
            yield item, next(contents) if is_readable else item.failure or BadImageError("too many bytes")
