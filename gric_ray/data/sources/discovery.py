"""Works out what kind of source a path is, and finds its shards. Memory use grows with shards, not with images."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.exclusion import patterns_under
from gric_ray.data.sources import file_lists
from gric_ray.data.sources.annotations.image_tables import ImageTables
from gric_ray.data.sources.base import Index, LabelCounts, Shard, Skipped
from gric_ray.data.sources.file_ranges import MAX_SHARD_FILES, FileRange, file_ranges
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
from gric_ray.wording import counted

_SMALL_LIST_BYTES = 1 << 20


@dataclass(frozen=True)
class SourceSpec:
    """A source as the user named it, before it is listed. The ids of its loose files are relative to `root`."""

    url: str
    root: str
    resolved: Resolved
    is_list: bool
    output: str | None  # the job's own folder, if that lies inside
    options: LabelOptions = field(default_factory=LabelOptions)
    named: str | None = None  # a COCO or YAML file that was given as the source

    @classmethod
    def of(
        cls, url: str, *, list_root: str | None = None, output: str | None = None, options: LabelOptions | None = None
    ) -> "SourceSpec":
        """Resolve a path, pattern, file list or annotation file to the files and folders that it refers to."""
        resolved, named = resolve(url), None
        if not resolved.is_pattern and resolved.files and url.lower().endswith((".json", ".yaml", ".yml")):
            named = url
            resolved = resolve(resolved.root.removesuffix("/annotations"))
        is_list = not (resolved.branches or resolved.is_pattern) and files.without_query(url).lower().endswith(
            file_lists.SUFFIXES
        )
        root = files.normalise_path(list_root) if is_list and list_root else resolved.root
        options = options or LabelOptions()
        options = replace(options, exclude=patterns_under(root, options.exclude))
        return cls(url, root, resolved, is_list, None if url.startswith(f"{output}/") else output, options, named)

    @cached_property
    def layout(self) -> Layout:
        """How the source's loose images get their labels."""
        if not self.resolved.branches:
            return Layout(self.options.class_level or 1)
        return Layout.of(self.root, self.options, output=self.output, named=self.named)


@dataclass(frozen=True)
class DiscoveredSet:
    """What a source turned out to hold: `shards`, `containers` still to be split into shards, or `embeddings`."""

    url: str
    root: str
    kind: str
    ignored: int
    notes: tuple[str, ...] = ()
    label_counts: LabelCounts = field(default_factory=LabelCounts)  # of the shards that are listed
    shards: Sequence[Shard] = ()
    containers: Sequence[File] = ()
    embeddings: FoundEmbeddings | None = None
    sample_file: str | None = None  # a sample, to check that workers can open the source
    unsaved: dict[str, Index] = field(default_factory=dict)  # indexes that are still to be saved, by shard key
    exclude: tuple[str, ...] = ()
    skipped: Skipped = field(default_factory=Skipped)  # apart from what lies inside containers
    no_boxes: str | None = None  # says why it has none, if boxes were asked for

    @property
    def stored(self) -> EmbeddingFiles | None:
        """The set's embedding files, if the source holds embeddings instead of images."""
        return self.embeddings.files if self.embeddings else None

    @property
    def is_listed(self) -> bool:
        """Whether every shard has an index, so that the set's images and labels are known."""
        return not any(shard.unlisted for shard in self.shards)


def discover_if_small(source: SourceSpec) -> DiscoveredSet | None:
    """Discover a small source in this process, without writing anything. Returns None for a large one."""
    if source.is_list and source.resolved.files[0].size > _SMALL_LIST_BYTES:
        return None
    total = Inventory()
    for count, inventory in enumerate(_inventories(source, None, serially)):
        total.add(inventory)
        if total.files > MAX_SHARD_FILES or count > MAX_SHARD_FILES // 64:
            return None
    return _choose_kind(source, total)


def discover(
    source: SourceSpec, listings: Listings | None = None, parallel_map: ParallelMap = serially
) -> DiscoveredSet:
    """Discover a source of any size. The indexes of loose files are saved in `listings`, if that is given."""
    total = Inventory()
    for inventory in _inventories(source, listings, parallel_map):
        total.add(inventory)
    return _choose_kind(source, total)


def _inventories(source: SourceSpec, listings: Listings | None, parallel_map: ParallelMap) -> Iterator[Inventory]:
    """Yield the inventory of each range of the source's files."""
    resolved = source.resolved
    if source.is_list:
        yield from parallel_map(
            partial(InventoryBuilder(listings, resolved, source.options).of_list_shard, source.url, source.root),
            file_lists.list_shards(source.url, source.options.label_column),
        )
        return
    is_one_file = not (resolved.branches or resolved.is_pattern)
    names_results = any(step.startswith(("embeddings", "set=")) for step in source.url[len(resolved.root) :].split("/"))
    output = None if is_one_file else source.output
    builder = InventoryBuilder(listings, resolved, source.options, output, is_one_file, names_results, source.layout)
    waiting: Iterable[FileRange] = file_ranges(resolved)
    while waiting:
        rest: list[FileRange] = []
        for inventory in parallel_map(builder.of_file_range, waiting):
            rest += inventory.rest
            yield inventory
        waiting = rest


def _choose_kind(source: SourceSpec, inventory: Inventory) -> DiscoveredSet:
    """Decide what the set consists of. If a folder mixes kinds of source, the kind with the most bytes wins."""
    url, images = source.url, inventory.label_counts.images
    if source.is_list and inventory.first_image and not inventory.readable_image:
        raise InputError(
            f"no file in {url} exists ({inventory.first_image[1]}); --list-root says where its paths start"
        )
    options = {name: getattr(source.options, name) for name in ("label_column", "exclude", "masks_as_images")}
    containers = {n: sorted(f._replace(**options) for f in group) for n, group in inventory.containers.items() if group}
    contents = _parquet_contents(containers.get(ParquetImages.name, []))
    if contents is None and (images or containers.keys() - {ParquetImages.name}):
        containers.pop(ParquetImages.name, None)  # captions or other metadata beside the images
    kinds = (
        {LooseFiles.name: (inventory.image_bytes, images, inventory.first_image[0])} if inventory.first_image else {}
    )
    kinds |= {name: (sum(file.size for file in group), len(group), group[0].name) for name, group in containers.items()}
    no_boxes = _why_no_boxes(source, inventory) if source.options.needs_boxes else None
    if no_boxes and (source.options.boxes or (source.layout.annotations and source.layout.annotations.has_boxes)):
        raise InputError(no_boxes)
    if not kinds:
        return _without_images(source, inventory)
    # Zips and arrays count for a tenth: a zip often lies beside its unpacked contents, and arrays beside their images.
    kind = max(
        kinds, key=lambda name: (kinds[name][0] / (10 if name in (Zips.name, Arrays.name) else 1), kinds[name][1])
    )
    chosen = kinds.pop(kind)[1]
    notes = [
        f"{url} is read as {kind}; "
        + (
            f"{n} files of another kind are ignored, such as {one}."
            if n > 1
            else f"{one} is of another kind and is ignored."
        )
        for _, n, one in kinds.values()
    ]
    if inventory.result_file:
        notes.append(
            f"{url} has the results of an earlier job in it, such as {inventory.result_file}; they are ignored."
        )
    ignored, skipped = inventory.files - chosen - inventory.label_counts.ignored, inventory.skipped
    if kind != LooseFiles.name:  # any masks are of the loose images, which are not read
        skipped = Skipped(skipped.excluded, skipped.excluded_containers)
    found = DiscoveredSet(
        url, source.root, kind, ignored, tuple(notes), exclude=source.options.exclude, skipped=skipped
    )
    found = replace(found, no_boxes=no_boxes)
    if kind == LooseFiles.name:
        return replace(
            found,
            notes=(*notes, *_layout_notes(source, inventory)),
            label_counts=inventory.label_counts,
            shards=inventory.shards,
            sample_file=inventory.readable_image,
            unsaved=inventory.unsaved,
        )
    found = replace(found, sample_file=containers[kind][0].url)
    contents = _parquet_contents(containers[kind]) if kind == Arrays.name else contents
    if kind not in (ParquetImages.name, Arrays.name) or contents == "images":
        return replace(found, containers=containers[kind])
    if contents is None and kind == Arrays.name:
        raise InputError(f"no readable NumPy file in {url} holds images or (rows, dimensions) embeddings")
    if contents is None:
        raise InputError(f"no readable Parquet file in {url} has an `embedding` column or an `image` column of bytes")
    return replace(found, kind=EMBEDDINGS, embeddings=open_embeddings(url, containers[kind]))


def _layout_notes(source: SourceSpec, inventory: Inventory) -> Iterator[str]:
    """Yield the notes that tell the user how a folder's labels and annotations were read."""
    url, annotations, counts = source.url, source.layout.annotations, inventory.annotated
    yield from source.layout.notes
    missing = counts.orphans
    if isinstance(annotations, ImageTables):
        yield from annotations.notes
        if not (source.resolved.is_pattern or annotations.inner or counts.ambiguous.count):
            missing = annotations.without_image(counts.matched)
    if missing.count:
        images = "1 image that is" if missing.count == 1 else f"{missing.count:,} images that are"
        yield f"The annotations of {url} name {images} not there, such as {missing.example}."
    if ambiguous := counts.ambiguous.count:
        yield (
            f"The annotations of {url} are not used for {counted(ambiguous, 'image')}, such as "
            f"{counts.ambiguous.example}: their paths do not tell apart files of the same name."
        )
    if undrawn := counts.undrawn.count:
        objects, example = counted(undrawn, "object"), counts.undrawn.example
        yield f"The annotations of {url} have {objects} with no box, such as in {example}."


def _why_no_boxes(source: SourceSpec, inventory: Inventory) -> str | None:
    """Return the message that refuses --boxes or --crop-boxes, if no box of the source can be read."""
    counts, flag = inventory.annotated, "--boxes" if source.options.boxes else "--crop-boxes"
    if counts.boxes:
        return None
    if counts.unreadable.count:
        cause = f"its label files are unreadable, such as that of {counts.unreadable.example}"
    elif counts.ambiguous.count:
        cause = f"its annotations do not tell apart files of the same name, such as {counts.ambiguous.example}"
    elif source.layout.annotations:
        cause = "its annotations have no box for any of its images"
    elif source.is_list or not inventory.first_image:
        cause = "boxes are read only for a folder of image files; unpack any archive, and name the data set's folder"
    else:
        cause = "no COCO, YOLO, Pascal VOC or Hugging Face annotations were found in it or above it"
    return f"{flag} needs boxes, and {source.url} has none: {cause}"


def _without_images(source: SourceSpec, inventory: Inventory) -> DiscoveredSet:
    """Handle a source without images: a result folder stands for its embeddings, and anything else is an error."""
    url = source.url
    if inventory.skipped.excluded or inventory.skipped.excluded_containers:
        raise InputError(f"--exclude leaves no images in {url}")
    if inventory.result_file and file_info(f"{url}/{MARKER}") and file_info(f"{url}/embeddings"):
        return replace(discover(SourceSpec.of(f"{url}/embeddings")), url=url, exclude=source.options.exclude)
    if inventory.result_file:
        raise InputError(f"{url} holds only the results of earlier jobs; to read those, name DIR/embeddings/set=NAME")
    if source.resolved.is_pattern and not inventory.files:
        raise InputError(f"nothing matches {url}")
    raise InputError(f"no images in {url}" if source.is_list else f"no images, tars or Parquet files in {url}")


def _parquet_contents(found: Sequence[File]) -> str | None:
    """Tell whether Parquet files hold embeddings or images, from the first file that has either."""
    for file in found[:100]:
        try:
            with tables.open_parquet(file.url, file.size) as parquet:
                if tables.column_named(parquet.schema_arrow, "embedding"):
                    return EMBEDDINGS
                if image_column(parquet.schema_arrow):
                    return "images"
        except tables.DAMAGE_ERRORS:
            continue
    return None
