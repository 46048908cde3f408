"""Sorts the files of one stretch into images, containers and the rest. Surveys add up to that of the whole source."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pyarrow.compute as pc

from gric_ray.files import tables
from gric_ray.sources import file_lists
from gric_ray.sources.base import Census, Index, Shard
from gric_ray.sources.kinds import CONTAINERS
from gric_ray.sources.layouts import MARKER, Layout
from gric_ray.sources.listings import Listings
from gric_ray.sources.loose_files import images_among
from gric_ray.sources.stretches import Stretch
from gric_ray.sources.walk import File, info_of, is_litter

_PART_OF_A_RESULT = re.compile(
    rf"(?s)(.*?)(?<![^/])(?:embeddings|scores|audit|errors|listing|set-aside)/set=[^/]+/{tables.PART.pattern}"
)


@dataclass
class Survey:
    """The images are the loose ones. Where there are no `Listings` to save them in, their indexes are `unsaved`."""

    files: int = 0
    shards: list[Shard] = field(default_factory=list)
    census: Census = field(default_factory=Census)
    image_bytes: int = 0
    described: int = 0
    first_image: tuple[str, str | None] | None = None  # id, problem
    readable_image: str | None = None
    containers: dict[str, list[File]] = field(default_factory=lambda: {name: [] for name in CONTAINERS})
    result_file: str | None = None
    unsaved: dict[str, Index] = field(default_factory=dict)
    rest: Sequence[Stretch] = ()

    def add(self, other: "Survey") -> None:
        self.files += other.files
        self.shards += other.shards
        self.census += other.census
        self.described += other.described
        self.image_bytes += other.image_bytes
        self.first_image = self.first_image or other.first_image
        self.readable_image = self.readable_image or other.readable_image
        self.result_file = self.result_file or other.result_file
        self.unsaved |= other.unsaved
        for name, some in other.containers.items():
            self.containers[name] += some


@dataclass(frozen=True)
class Surveyor:
    """Files under `output` do not count at all. `takes_all` is for a file that the user named."""

    listings: Listings | None
    output: str | None = None
    takes_all: bool = False
    takes_results: bool = False
    layout: Layout = field(default_factory=Layout)

    def of_stretch(self, stretch: Stretch) -> Survey:
        found, rest = stretch.open()
        found = [file for file in found if not (self.output and file.url.startswith(f"{self.output}/"))]
        visible = [file for file in found if self.takes_all or not is_litter(file.name)]
        results = {} if self.takes_all else {file.name: file for file in visible if self._is_of_a_result(file)}
        visible = [file for file in visible if file.name not in results]
        images = images_among(visible)
        index, described = self.layout.index(images)
        survey = self._of_images(replace(index, ignored=0))
        survey.files = len(found) + len(index.items) - (len(images) - index.ignored)  # each crop counts as a file
        survey.described, survey.rest, survey.result_file = described, rest, next(iter(results), None)
        visible = sorted(set(visible) - set(images))
        for name, source in CONTAINERS.items():
            survey.containers[name] = [file for file in visible if file.name.lower().endswith(source.suffixes)]
        return survey

    def of_sheet(self, url: str, root: str, sheet: list[file_lists.Entry]) -> Survey:
        return self._of_images(file_lists.index_sheet(url, root, sheet))

    def _is_of_a_result(self, file: File) -> bool:
        if not file.name.endswith(".parquet"):
            return False
        folder, _, name = file.url.rpartition("/")
        if name == "metrics.parquet":
            return info_of(f"{folder}/{MARKER}") is not None
        if folder.endswith(("/work", "/decisions", "/kinds")) and tables.PART.fullmatch(name):
            return True
        return not self.takes_results and _PART_OF_A_RESULT.fullmatch(file.name) is not None

    def _of_images(self, index: Index) -> Survey:
        items = index.items
        if not len(items):
            return Survey()
        key = tables.key_of(items["stamp"].to_pylist())
        if self.listings:
            self.listings.save(key, index)
        readable = items["url"].filter(pc.is_null(items["problem"]))[:1].to_pylist()
        return Survey(
            files=len(items) + index.ignored,
            shards=[Shard(key)],
            census=index.census,
            image_bytes=pc.sum(items["size"]).as_py(),
            first_image=(items["id"][0].as_py(), items["problem"][0].as_py()),
            readable_image=os.fsdecode(readable[0]) if readable else None,
            unsaved={} if self.listings else {key: index},
        )
