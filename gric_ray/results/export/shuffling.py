"""Deals an export's images into shards in a fixed random order, so that every shard mixes the classes.

The driver sorts the samples on disk by a hash of their ids, and each task then gathers the images of one shard. A
Parquet file or a gzipped tar cannot be read here and there, so its images are first unpacked into working files.
"""

import itertools
import math
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO, ClassVar, NamedTuple, Protocol

import pyarrow as pa

from gric_ray.data.decoding.formats import is_image_by_name, suffix_of
from gric_ray.data.sources.base import Item
from gric_ray.io import files, tables
from gric_ray.io.parallel import ParallelMap
from gric_ray.io.sorting import external_sort
from gric_ray.results.export.destination import Destination
from gric_ray.results.export.samples import (
    Loaded,
    Piece,
    Sample,
    Tally,
    from_table,
    load,
    pieces_of,
    samples_of,
    to_table,
)
from gric_ray.results.export.selection import Selection
from gric_ray.results.export.survey import Survey

SHARD_BYTES, SHARD_IMAGES = 256 << 20, 10_000


@dataclass
class Contents:
    """Counts what the shards will hold. `images` and `sizes` are by subfolder, and no image has over `masks` masks."""

    images: Counter[str] = field(default_factory=Counter)
    sizes: Counter[str] = field(default_factory=Counter)
    suffixes: Counter[str] = field(default_factory=Counter)
    mask_suffixes: Counter[str] = field(default_factory=Counter)
    masks: int = 0

    def count(self, sample: Sample) -> None:
        self.images[sample.part] += 1
        self.sizes[sample.part] += sample.item.size + sum(mask.size for mask in sample.masks)
        self.suffixes[_suffix(sample.name)] += 1
        self.mask_suffixes.update(_suffix(mask.id) for mask in sample.masks)
        self.masks = max(self.masks, len(sample.masks))

    def add(self, other: "Contents") -> None:
        self.images += other.images
        self.sizes += other.sizes
        self.suffixes += other.suffixes
        self.mask_suffixes += other.mask_suffixes
        self.masks = max(self.masks, other.masks)


class ShardFormat(Protocol):
    suffix: ClassVar[str]

    def write(self, file: BinaryIO, samples: Sequence[Loaded]) -> None:
        """Write one shard."""

    def finish(self, destination: Destination) -> None:
        """Write whatever describes the copy as a whole."""


class _Shard(NamedTuple):
    url: str
    samples: pa.Buffer


def write_shards(
    format_for: Callable[[Survey, Contents], ShardFormat],
    survey: Survey,
    destination: Destination,
    parallel_map: ParallelMap,
) -> Tally:
    selection, contents, total = survey.selection, Contents(), Tally()

    def planned() -> Iterator[pa.Table]:
        for table, some, tally in parallel_map(partial(_plan, selection, destination), pieces_of(selection)):
            contents.add(some)
            total.add(tally)
            yield table

    ordered = external_sort(planned(), [("part", "ascending"), ("order", "ascending")])
    first = list(itertools.islice(ordered, 1))  # the sort has seen every sample by now
    if total.lost:  # without them, the shards would not be those of the next attempt
        return total
    form = format_for(survey, contents)
    shards = _cut(itertools.chain(first, ordered), contents, destination, form.suffix)
    for tally in parallel_map(partial(_write, selection, destination, form), shards):
        total.add(tally)
    form.finish(destination)
    return total


def key_of(sample: Sample) -> str:
    """Return a name for a sample that is unique in the copy, has no dot, and gives its place in the order."""
    return tables.digest_of([sample.set, sample.item.id, posixpath.basename(sample.name)])


def _plan(selection: Selection, destination: Destination, piece: Piece) -> tuple[pa.Table, Contents, Tally]:
    samples, contents, tally = samples_of(selection, piece), Contents(), Tally()
    if not all(map(selection.set_named(piece.set).images.is_read_directly, (sample.item for sample in samples))):
        samples = _unpacked(selection, destination, piece, samples, tally)
    for sample in samples:
        contents.count(sample)
        if sample.item.problem:
            tally.lose(sample, sample.item.problem)
    order = pa.array(map(key_of, samples), pa.string())
    return to_table(selection, samples).append_column("order", order), contents, tally


def _unpacked(
    selection: Selection, destination: Destination, piece: Piece, samples: list[Sample], tally: Tally
) -> list[Sample]:
    """Write the samples' bytes one after another into a working file, and return samples that point there."""
    url, moved = f"{destination.work}/{tables.digest_of([piece.set, posixpath.basename(piece.url)])}", []
    if destination.has(f"{url}.arrow"):
        return from_table(tables.from_bytes(pa.py_buffer(files.read(f"{url}.arrow"))))
    with files.writing(url) as file:

        def appended(item: Item, data: bytes) -> Item:
            file.write(data)
            return Item(item.id, None, b"", 0, posixpath.basename(url), file.tell() - len(data), len(data))

        for sample, image, masks in load(selection.set_named(piece.set).images, samples, tally):
            name = sample.name if is_image_by_name(sample.name) else sample.name + suffix_of(image)
            items = list(map(appended, (sample.item, *sample.masks), (image, *masks)))
            moved.append(sample._replace(name=name, item=items[0], masks=items[1:]))
    if not tally.lost:
        files.write(f"{url}.arrow", tables.to_bytes(to_table(selection, moved)).to_pybytes())
    return moved


def _cut(ordered: Iterator[pa.Table], contents: Contents, destination: Destination, suffix: str) -> Iterator[_Shard]:
    """Cut the sorted samples of each part into shards of equal length."""
    waiting: list[pa.Table] = []
    for part, images in sorted(contents.images.items()):
        count = min(math.ceil(max(contents.sizes[part] / SHARD_BYTES, images / SHARD_IMAGES)), images)
        for number in range(count):
            rows = images * (number + 1) // count - images * number // count
            while sum(map(len, waiting)) < rows:
                waiting.append(next(ordered))
            table = pa.concat_tables(waiting)
            waiting = [table[rows:]]
            yield _Shard(destination.url(part, f"shard-{number:06}{suffix}"), tables.to_bytes(table[:rows]))


def _write(selection: Selection, destination: Destination, form: ShardFormat, shard: _Shard) -> Tally:
    """Write a shard if all its images can be read. Otherwise it is left to the next attempt."""
    samples, tally = from_table(tables.from_bytes(shard.samples)), Tally()
    if destination.has(shard.url):
        return Tally(len(samples))
    loaded = list(_load_unpacked(destination, (sample for sample in samples if not sample.item.url)))
    for result in selection.sets:
        loaded += load(result.images, (one for one in samples if one.set == result.name and one.item.url), tally)
    if tally.lost:
        return tally
    with files.writing(shard.url) as file:
        form.write(file, sorted(loaded, key=lambda one: key_of(one.sample)))
    return Tally(len(loaded))


def _load_unpacked(destination: Destination, samples: Iterable[Sample]) -> Iterator[Loaded]:
    def read(sample: Sample) -> Loaded:
        items = (sample.item, *sample.masks)
        image, *masks = (files.read_range(f"{destination.work}/{i.version}", i.position, i.size) for i in items)
        return Loaded(sample, image, masks)

    return files.map_requests(destination.root, read, samples)


def _suffix(name: str) -> str:
    suffix = posixpath.splitext(name)[1].lower()
    return {".jpeg": ".jpg", ".jpe": ".jpg", ".jfif": ".jpg", ".tiff": ".tif"}.get(suffix, suffix)
