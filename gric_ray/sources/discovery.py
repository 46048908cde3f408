"""Tells what kind of source a path is, and finds its shards. It holds a few numbers a shard, and none an image."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from gric_ray import files
from gric_ray.embeddings.stored import EmbeddingFiles
from gric_ray.errors import InputError
from gric_ray.files import tables
from gric_ray.files.spread import Spread, serially
from gric_ray.sources import file_lists
from gric_ray.sources.base import Census, Index, Shard
from gric_ray.sources.kinds import EMBEDDINGS
from gric_ray.sources.layouts import MARKER, Layout, Reading
from gric_ray.sources.listings import Listings
from gric_ray.sources.loose_files import LooseFiles
from gric_ray.sources.parquet_embeddings import FoundEmbeddings, open_embeddings
from gric_ray.sources.parquet_images import Arrays, ParquetImages, image_column
from gric_ray.sources.patterns import Resolved, resolve
from gric_ray.sources.stretches import MOST_FILES, Stretch, stretches
from gric_ray.sources.survey import Survey, Surveyor
from gric_ray.sources.walk import File, info_of
from gric_ray.sources.zips import Zips

_GLANCED_LIST_BYTES = 1 << 20


@dataclass(frozen=True)
class Origin:
    """A source, before it is listed. The ids of its loose files start from `root`."""

    url: str
    root: str
    resolved: Resolved
    is_list: bool
    output: str | None  # the job's own folder, if that lies inside
    reading: Reading = field(default_factory=Reading)
    coco: str | None = None  # a file of annotations that was named as the source

    @classmethod
    def of(
        cls, url: str, *, list_root: str | None = None, output: str | None = None, reading: Reading | None = None
    ) -> "Origin":
        resolved, coco = resolve(url), None
        if not resolved.is_pattern and resolved.files and url.lower().endswith((".json", ".yaml", ".yml")):
            coco = url if url.lower().endswith(".json") else None
            resolved = resolve(resolved.root.removesuffix("/annotations"))
        is_list = not (resolved.branches or resolved.is_pattern) and files.plain(url).lower().endswith(
            file_lists.SUFFIXES
        )
        root = files.locate(list_root) if is_list and list_root else resolved.root
        return cls(
            url, root, resolved, is_list, None if url.startswith(f"{output}/") else output, reading or Reading(), coco
        )

    @cached_property
    def layout(self) -> Layout:
        if not self.resolved.branches:
            return Layout(self.reading.class_level or 1)
        return Layout.of(self.root, self.reading, output=self.output, coco=self.coco)


@dataclass(frozen=True)
class Found:
    """A set: `shards`, `containers` whose shards are still to be found, or `embeddings`."""

    url: str
    root: str
    kind: str
    ignored: int
    notes: tuple[str, ...] = ()
    census: Census = field(default_factory=Census)  # of the shards that are listed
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


def glance(origin: Origin) -> Found | None:
    """A small source, found here and now with nothing written. None for a large one."""
    if origin.is_list and origin.resolved.files[0].size > _GLANCED_LIST_BYTES:
        return None
    total = Survey()
    for count, survey in enumerate(_surveys(origin, None, serially)):
        total.add(survey)
        if total.files > MOST_FILES or count > MOST_FILES // 64:
            return None
    return _choose(origin, total)


def discover(origin: Origin, listings: Listings | None = None, spread: Spread = serially) -> Found:
    total = Survey()
    for survey in _surveys(origin, listings, spread):
        total.add(survey)
    return _choose(origin, total)


def _surveys(origin: Origin, listings: Listings | None, spread: Spread) -> Iterator[Survey]:
    resolved = origin.resolved
    if origin.is_list:
        yield from spread(
            partial(Surveyor(listings).of_sheet, origin.url, origin.root),
            file_lists.sheets(origin.url, origin.reading.label_column),
        )
        return
    is_one_file = not (resolved.branches or resolved.is_pattern)
    names_results = any(step.startswith(("embeddings", "set=")) for step in origin.url[len(resolved.root) :].split("/"))
    surveyor = Surveyor(listings, None if is_one_file else origin.output, is_one_file, names_results, origin.layout)
    waiting: Iterable[Stretch] = stretches(resolved)
    while waiting:
        rest: list[Stretch] = []
        for survey in spread(surveyor.of_stretch, waiting):
            rest += survey.rest
            yield survey
        waiting = rest


def _choose(origin: Origin, survey: Survey) -> Found:
    """Where a folder mixes kinds, the kind with the most bytes is the set."""
    url, images = origin.url, survey.census.images
    if origin.is_list and survey.first_image and not survey.readable_image:
        raise InputError(f"no file in {url} exists ({survey.first_image[1]}); --list-root says where its paths start")
    column = origin.reading.label_column
    containers = {
        n: sorted(f._replace(label_column=column) for f in some) for n, some in survey.containers.items() if some
    }
    holds = _parquet_contents(containers.get(ParquetImages.name, []))
    if holds is None and (images or containers.keys() - {ParquetImages.name}):
        containers.pop(ParquetImages.name, None)  # captions or other metadata beside the images
    kinds = {LooseFiles.name: (survey.image_bytes, images, survey.first_image[0])} if survey.first_image else {}
    kinds |= {name: (sum(file.size for file in some), len(some), some[0].name) for name, some in containers.items()}
    if not kinds:
        return _nothing(origin, survey)
    # A zip often lies beside what was unpacked from it, and arrays beside their images.
    kind = max(
        kinds, key=lambda name: (kinds[name][0] / (10 if name in (Zips.name, Arrays.name) else 1), kinds[name][1])
    )
    chosen = kinds.pop(kind)[1]
    notes = [
        f"{url} is read as {kind}; {n} of another kind are ignored, such as {one}." for _, n, one in kinds.values()
    ]
    if survey.result_file:
        notes.append(f"{url} has the results of an earlier job in it, such as {survey.result_file}; they are ignored.")
    found = Found(url, origin.root, kind, survey.files - chosen - survey.census.ignored, tuple(notes))
    if kind == LooseFiles.name:
        return replace(
            found,
            notes=(*notes, *_on_layout(origin, survey)),
            census=survey.census,
            shards=survey.shards,
            a_file=survey.readable_image,
            unsaved=survey.unsaved,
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


def _on_layout(origin: Origin, survey: Survey) -> Iterator[str]:
    layout = origin.layout
    yield from layout.notes
    if (missing := layout.described_images - survey.described) > 0 and not origin.resolved.is_pattern:
        yield f"The annotations of {origin.url} name {missing:,} images that are not there."
    if origin.reading.crop_boxes and not layout.has_boxes:
        yield f"{origin.url} has no COCO or YOLO annotations, so its images are taken whole."


def _nothing(origin: Origin, survey: Survey) -> Found:
    """A result folder that is named by itself stands for its embeddings."""
    url = origin.url
    if survey.result_file and info_of(f"{url}/{MARKER}") and info_of(f"{url}/embeddings"):
        return replace(discover(Origin.of(f"{url}/embeddings")), url=url)
    if survey.result_file:
        raise InputError(f"{url} holds only the results of earlier jobs; to read those, name DIR/embeddings/set=NAME")
    if origin.resolved.is_pattern and not survey.files:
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
