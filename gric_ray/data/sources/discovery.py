"""Tells what kind of source a path is, and finds its shards. It holds a few numbers a shard, and none an image."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.sources import file_lists
from gric_ray.data.sources.base import Index, LabelCounts, Shard
from gric_ray.data.sources.file_ranges import MOST_FILES, FileRange, file_ranges
from gric_ray.data.sources.inventory import Inventory, InventoryBuilder
from gric_ray.data.sources.kinds import EMBEDDINGS
from gric_ray.data.sources.layouts import MARKER, LabelOptions, Layout
from gric_ray.data.sources.listings import Listings
from gric_ray.data.sources.loose_files import LooseFiles
from gric_ray.data.sources.parquet_embeddings import FoundEmbeddings, open_embeddings
from gric_ray.data.sources.parquet_images import Arrays, ParquetImages, image_column
from gric_ray.data.sources.patterns import Resolved, resolve
from gric_ray.data.sources.walk import File, file_info
from gric_ray.data.sources.zips import Zips
from gric_ray.errors import InputError
from gric_ray.io import files, tables
from gric_ray.io.parallel import ParallelMap, serially

_SMALL_LIST_BYTES = 1 << 20


@dataclass(frozen=True)
class SourceSpec:
    """A source, before it is listed. The ids of its loose files start from `root`."""

    url: str
    root: str
    resolved: Resolved
    is_list: bool
    output: str | None  # the job's own folder, if that lies inside
    options: LabelOptions = field(default_factory=LabelOptions)
    coco: str | None = None  # a file of annotations that was named as the source

    @classmethod
    def of(
        cls, url: str, *, list_root: str | None = None, output: str | None = None, options: LabelOptions | None = None
    ) -> "SourceSpec":
        resolved, coco = resolve(url), None
        if not resolved.is_pattern and resolved.files and url.lower().endswith((".json", ".yaml", ".yml")):
            coco = url if url.lower().endswith(".json") else None
            resolved = resolve(resolved.root.removesuffix("/annotations"))
        is_list = not (resolved.branches or resolved.is_pattern) and files.plain(url).lower().endswith(
            file_lists.SUFFIXES
        )
        root = files.locate(list_root) if is_list and list_root else resolved.root
        return cls(
            url,
            root,
            resolved,
            is_list,
            None if url.startswith(f"{output}/") else output,
            options or LabelOptions(),
            coco,
        )

    @cached_property
    def layout(self) -> Layout:
        if not self.resolved.branches:
            return Layout(self.options.class_level or 1)
        return Layout.of(self.root, self.options, output=self.output, coco=self.coco)


@dataclass(frozen=True)
class DiscoveredSet:
    """A set: `shards`, `containers` whose shards are still to be found, or `embeddings`."""

    url: str
    root: str
    kind: str
    ignored: int
    notes: tuple[str, ...] = ()
    label_counts: LabelCounts = field(default_factory=LabelCounts)  # of the shards that are listed
    shards: Sequence[Shard] = ()
    containers: Sequence[File] = ()
    embeddings: FoundEmbeddings | None = None
    a_file: str | None = None  # one that workers must be able to open
    unsaved: dict[str, Index] = field(default_factory=dict)

    @property
    def stored(self) -> EmbeddingFiles | None:
        return self.embeddings.files if self.embeddings else None

    @property
    def is_listed(self) -> bool:
        return not any(shard.unlisted for shard in self.shards)


def discover_if_small(origin: SourceSpec) -> DiscoveredSet | None:
    """A small source, found here and now with nothing written. None for a large one."""
    if origin.is_list and origin.resolved.files[0].size > _SMALL_LIST_BYTES:
        return None
    total = Inventory()
    for count, inventory in enumerate(_inventories(origin, None, serially)):
        total.add(inventory)
        if total.files > MOST_FILES or count > MOST_FILES // 64:
            return None
    return _choose(origin, total)


def discover(
    origin: SourceSpec, listings: Listings | None = None, parallel_map: ParallelMap = serially
) -> DiscoveredSet:
    total = Inventory()
    for inventory in _inventories(origin, listings, parallel_map):
        total.add(inventory)
    return _choose(origin, total)


def _inventories(origin: SourceSpec, listings: Listings | None, parallel_map: ParallelMap) -> Iterator[Inventory]:
    resolved = origin.resolved
    if origin.is_list:
        yield from parallel_map(
            partial(InventoryBuilder(listings).of_sheet, origin.url, origin.root),
            file_lists.sheets(origin.url, origin.options.label_column),
        )
        return
    is_one_file = not (resolved.branches or resolved.is_pattern)
    names_results = any(step.startswith(("embeddings", "set=")) for step in origin.url[len(resolved.root) :].split("/"))
    builder = InventoryBuilder(
        listings, None if is_one_file else origin.output, is_one_file, names_results, origin.layout
    )
    waiting: Iterable[FileRange] = file_ranges(resolved)
    while waiting:
        rest: list[FileRange] = []
        for inventory in parallel_map(builder.of_file_range, waiting):
            rest += inventory.rest
            yield inventory
        waiting = rest


def _choose(origin: SourceSpec, inventory: Inventory) -> DiscoveredSet:
    """Where a folder mixes kinds, the kind with the most bytes is the set."""
    url, images = origin.url, inventory.label_counts.images
    if origin.is_list and inventory.first_image and not inventory.readable_image:
        raise InputError(
            f"no file in {url} exists ({inventory.first_image[1]}); --list-root says where its paths start"
        )
    column = origin.options.label_column
    containers = {
        n: sorted(f._replace(label_column=column) for f in some) for n, some in inventory.containers.items() if some
    }
    holds = _parquet_contents(containers.get(ParquetImages.name, []))
    if holds is None and (images or containers.keys() - {ParquetImages.name}):
        containers.pop(ParquetImages.name, None)  # captions or other metadata beside the images
    kinds = (
        {LooseFiles.name: (inventory.image_bytes, images, inventory.first_image[0])} if inventory.first_image else {}
    )
    kinds |= {name: (sum(file.size for file in some), len(some), some[0].name) for name, some in containers.items()}
    if not kinds:
        return _nothing(origin, inventory)
    # A zip often lies beside what was unpacked from it, and arrays beside their images.
    kind = max(
        kinds, key=lambda name: (kinds[name][0] / (10 if name in (Zips.name, Arrays.name) else 1), kinds[name][1])
    )
    chosen = kinds.pop(kind)[1]
    notes = [
        f"{url} is read as {kind}; {n} of another kind are ignored, such as {one}." for _, n, one in kinds.values()
    ]
    if inventory.result_file:
        notes.append(
            f"{url} has the results of an earlier job in it, such as {inventory.result_file}; they are ignored."
        )
    found = DiscoveredSet(
        url, origin.root, kind, inventory.files - chosen - inventory.label_counts.ignored, tuple(notes)
    )
    if kind == LooseFiles.name:
        return replace(
            found,
            notes=(*notes, *_on_layout(origin, inventory)),
            label_counts=inventory.label_counts,
            shards=inventory.shards,
            a_file=inventory.readable_image,
            unsaved=inventory.unsaved,
        )
    found = replace(found, a_file=containers[kind][0].url)
    holds = _parquet_contents(containers[kind]) if kind == Arrays.name else holds
    if kind not in (ParquetImages.name, Arrays.name) or holds == "images":
        return replace(found, containers=containers[kind])
    if holds is None and kind == Arrays.name:
        raise InputError(f"no readable NumPy file in {url} holds images or (rows, dimensions) embeddings")
    if holds is None:
        raise InputError(f"no readable Parquet file in {url} has an `embedding` column or an `image` column of bytes")
    return replace(found, kind=EMBEDDINGS, embeddings=open_embeddings(url, containers[kind]))


def _on_layout(origin: SourceSpec, inventory: Inventory) -> Iterator[str]:
    layout = origin.layout
    yield from layout.notes
    if (missing := layout.described_images - inventory.described) > 0 and not origin.resolved.is_pattern:
        yield f"The annotations of {origin.url} name {missing:,} images that are not there."
    if origin.options.crop_boxes and not layout.has_boxes:
        yield f"{origin.url} has no COCO or YOLO annotations, so its images are taken whole."


def _nothing(origin: SourceSpec, inventory: Inventory) -> DiscoveredSet:
    """A result folder that is named by itself stands for its embeddings."""
    url = origin.url
    if inventory.result_file and file_info(f"{url}/{MARKER}") and file_info(f"{url}/embeddings"):
        return replace(discover(SourceSpec.of(f"{url}/embeddings")), url=url)
    if inventory.result_file:
        raise InputError(f"{url} holds only the results of earlier jobs; to read those, name DIR/embeddings/set=NAME")
    if origin.resolved.is_pattern and not inventory.files:
        raise InputError(f"nothing matches {url}")
    raise InputError(f"no images in {url}" if origin.is_list else f"no images, tars or Parquet files in {url}")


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
