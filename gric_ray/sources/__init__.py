"""Tells what kind of source a path is, and finds what is in it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow.compute as pc

from gric_ray.errors import InputError
from gric_ray.sources import file_lists
from gric_ray.sources.base import Index, Shards, Source
from gric_ray.sources.loose_files import LooseFiles, images_among, index_folder
from gric_ray.sources.parquet_embeddings import FoundEmbeddings, open_embeddings
from gric_ray.sources.parquet_images import ParquetImages, image_column
from gric_ray.sources.tars import Tars
from gric_ray.sources.walk import File, find, is_litter
from gric_ray.storage import tables
from gric_ray.storage.embeddings import EmbeddingFiles

SOURCES: dict[str, Source] = {source.name: source for source in (LooseFiles(), Tars(), ParquetImages())}
EMBEDDINGS = "embeddings"


@dataclass
class Found:
    """One of three: `index` for loose files, `shards` still to be indexed, or `embeddings`."""

    url: str
    kind: str
    ignored: int
    notes: list[str] = field(default_factory=list)
    index: Index | None = None
    shards: Sequence[File] = ()
    embeddings: FoundEmbeddings | None = None

    @property
    def some_paths(self) -> list[str]:
        """A file that workers must be able to open, if there is one."""
        if self.index is not None:
            readable = self.index.items.filter(pc.is_null(self.index.items["problem"]))
            return [os.fsdecode(url) for url in readable["url"][:1].to_pylist()]
        parts = self.embeddings.files.parts if self.embeddings else self.shards
        return [part.url for part in parts[:1]]


def discover(url: str, *, list_root: str | None = None, output: str | None = None) -> Found:
    """Where a folder mixes kinds, the kind with the most bytes is the set. An `output` inside it is passed over."""
    everything = find(url)
    if len(everything) == 1 and everything[0].url == url:
        if url.lower().endswith(file_lists.SUFFIXES):
            index = file_lists.index_list(url, list_root)
            return Found(url, LooseFiles.name, index.ignored, index=index)
        visible = everything
    else:
        if output and not url.startswith(f"{output}/"):
            everything = [file for file in everything if not file.url.startswith(f"{output}/")]
        visible = [file for file in everything if not is_litter(file.name)]

    kinds = {
        name: [f for f in visible if f.name.lower().endswith(source.suffixes)]
        if isinstance(source, Shards)
        else images_among(visible)
        for name, source in SOURCES.items()
    }
    holds = _parquet_contents(kinds[ParquetImages.name])
    if holds is None and (kinds[LooseFiles.name] or kinds[Tars.name]):
        kinds[ParquetImages.name] = []  # captions or other metadata beside the images
    if not any(kinds.values()):
        raise InputError(f"no images, tars or Parquet files in {url}")
    kind = max(kinds, key=lambda name: (sum(file.size for file in kinds[name]), len(kinds[name])))
    chosen = kinds.pop(kind)
    notes = [
        f"{url} is read as {kind}; {len(others)} of another kind are ignored, such as {others[0].name}."
        for others in kinds.values()
        if others
    ]
    found = Found(url, kind, len(everything) - len(chosen), notes)
    if kind == LooseFiles.name:
        found.index = index_folder(chosen)
    elif kind == Tars.name or holds == "images":
        found.shards = chosen
    elif holds == EMBEDDINGS:
        found.kind, found.embeddings = EMBEDDINGS, open_embeddings(url, chosen)
    else:
        raise InputError(f"no readable Parquet file in {url} has an `embedding` column or an `image` column of bytes")
    return found


def stored_embeddings(folder: str) -> EmbeddingFiles:
    """The parts that a job wrote into `folder`."""
    parts = [File(url, url.rpartition("/")[2], size, "") for url, size in tables.parts(folder).items()]
    return open_embeddings(folder, parts).files


def _parquet_contents(found: Sequence[File]) -> str | None:
    """What the first Parquet file that holds anything of use holds."""
    for file in found[:100]:
        try:
            with tables.open_parquet(file.url, file.size) as parquet:
                if tables.column_named(parquet.schema_arrow, "embedding"):
                    return EMBEDDINGS
                if image_column(parquet.schema_arrow):
                    return "images"
        except tables.DAMAGE:
            continue
    return None
