"""One named set, from its discovery to its counts in run.json."""

import json
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray

from gric_ray.errors import InputError, TooManyFailuresError
from gric_ray.fitting.rows import UNLABELLED, Array, Batch, draw
from gric_ray.pipeline.reduce import Distributed, as_task
from gric_ray.sources import SOURCES, Found
from gric_ray.sources.base import LISTING, Index, Shards
from gric_ray.sources.walk import File
from gric_ray.storage import files, tables
from gric_ray.storage.embeddings import EmbeddingFiles

_SHARDS_A_TASK = 4


@dataclass
class ImageSet:
    """A set of images has a `listing`, of which `wanted` rows are in the job. `embeddings` comes later for it."""

    name: str
    found: Found
    listing: pa.Table | None = None
    embeddings: EmbeddingFiles | None = None
    label_counts: Counter[str] = field(default_factory=Counter)
    class_names: dict[str, str] = field(default_factory=dict)
    keep: frozenset[str] | None = None
    listed: int = 0
    ignored: int = 0
    encoded: int = 0
    incomplete: list[str] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)

    @property
    def labels(self) -> set[str]:
        labels = set(self.label_counts) - {UNLABELLED}
        return labels if self.keep is None else labels & self.keep

    @property
    def usable(self) -> int:
        return self.listed - self.failures.total()

    @property
    def dimensions(self) -> int:
        """0 until there are embeddings."""
        return self.embeddings.dimensions if self.embeddings else 0

    def wanted(self, listing: pa.Table) -> Array:
        """A damaged shard stays whatever the classes, since nobody knows which it held."""
        if self.keep is None:
            return np.ones(len(listing), dtype=bool)
        unknown = pc.and_(pc.is_null(listing["label"]), pc.is_valid(listing["problem"]))
        return np.asarray(pc.or_(pc.is_in(listing["label"], pa.array(list(self.keep))), unknown))

    def keep_only(self, labels: frozenset[str] | None) -> None:
        if labels is None:
            return
        self.keep = labels
        dropped = sum(count for label, count in self.label_counts.items() if label not in labels)
        if self.listing is not None:
            dropped = int((~self.wanted(self.listing)).sum())
        self.listed, self.ignored = self.listed - dropped, self.ignored + dropped
        self.embeddings = self.embeddings and replace(self.embeddings, keep=labels)

    def check_failures(self, most_share: float) -> None:
        failed = self.failures.total()
        if failed > most_share * self.listed or failed == self.listed:
            cause, count = self.failures.most_common(1)[0]
            raise TooManyFailuresError(
                f"{failed:,} of the {self.listed:,} images of the set {self.name} failed "
                f"(--max-failed-share is {most_share:g}); the commonest cause, for {count:,}: {cause}"
            )

    def record(self) -> dict[str, Any]:
        return {
            "source": self.found.url,
            "kind": self.found.kind,
            "listed": self.listed,
            "failed": self.failures.total(),
            "ignored": self.ignored,
            "encoded": self.encoded,
            "incomplete": self.incomplete,
            "failures": dict(self.failures.most_common()),
            "kept_labels": None if self.keep is None else sorted(self.keep),
            "ignores_labels": bool(self.embeddings and self.embeddings.ignore_labels),
        }


def open_set(name: str, found: Found, listing_folder: str, *, ignore_labels: bool) -> ImageSet:
    """List every image, and learn the labels before anything is encoded."""
    image_set = ImageSet(name, found, ignored=found.ignored)
    if found.embeddings:
        image_set.embeddings = replace(found.embeddings.files, ignore_labels=ignore_labels)
        image_set.class_names = found.embeddings.names
        image_set.incomplete = [id_ for id_, _ in found.embeddings.damaged]
        image_set.listed = image_set.embeddings.rows + len(image_set.incomplete)
        image_set.label_counts, repeats = _survey(image_set.embeddings)
        if repeats:
            found.notes.append(f"The set {name} repeats {repeats:,} ids. Every row is scored.")
        return image_set

    indexes = _index(found, listing_folder)
    listing = image_set.listing = pa.concat_tables([index.items for index in indexes])
    if not len(listing):
        raise InputError(f"no images in {found.url}")
    if pc.count_distinct(listing["id"]).as_py() < len(listing):
        repeated = next(row["values"] for row in pc.value_counts(listing["id"]).to_pylist() if row["counts"] > 1)
        raise InputError(f"{found.url} has several images with the id {repeated!r}; ids must be unique")
    image_set.listed = len(listing)
    image_set.ignored += sum(index.ignored for index in indexes) if found.shards else 0
    image_set.incomplete = [shard for index in indexes for shard in index.incomplete]
    image_set.class_names = {label: text for index in indexes for label, text in index.names.items()}
    if not ignore_labels:
        counts = pc.value_counts(listing["label"].fill_null(UNLABELLED)).to_pylist()
        image_set.label_counts = Counter({row["values"]: row["counts"] for row in counts})
    return image_set


def _survey(embeddings: EmbeddingFiles) -> tuple[Counter[str], int]:
    def summarise(batch: Batch) -> tuple[Counter[str], list[Array]]:
        return Counter(batch.labels), [draw(batch.ids)]

    labels, drawn = Distributed(embeddings).reduce(summarise, lambda a, b: (a[0] + b[0], a[1] + b[1]), features=False)
    return labels, int(np.count_nonzero(np.diff(np.sort(np.concatenate(drawn))) == 0))


def _index(found: Found, folder: str) -> list[Index]:
    """The listing is saved: the report finds pictures through it, and an unchanged shard is not indexed again."""
    if found.index is not None:
        urls, indexes = [tables.part_url(folder, [])], [found.index]
        tables.write_table(urls[0], found.index.items)
    else:
        urls = [tables.part_url(folder, shard) for shard in found.shards]
        work = list(zip(found.shards, urls, strict=True))
        task = as_task(_index_shards)
        starts = range(0, len(work), _SHARDS_A_TASK)
        done = ray.get([task(found.kind, work[start : start + _SHARDS_A_TASK]) for start in starts])
        indexes = [index for some in done for index in some]
    tables.remove_leftovers(folder)
    for old in tables.parts(folder).keys() - set(urls):
        files.remove(old)
    return indexes


def _index_shards(kind: str, work: list[tuple[File, str]]) -> list[Index]:
    source = SOURCES[kind]
    assert isinstance(source, Shards)
    indexes = []
    for shard, url in work:
        index = _saved_index(url)
        if index is None or index.incomplete:  # what kept it from being read whole may have passed
            index = source.index(shard)
            facts = {"ignored": index.ignored, "incomplete": index.incomplete, "names": index.names}
            tables.write_table(url, index.items.replace_schema_metadata({"index": json.dumps(facts)}))
        indexes.append(index)
    return indexes


def _saved_index(url: str) -> Index | None:
    try:
        table = tables.read_table(url)
    except tables.DAMAGE:
        return None
    return Index(table.cast(LISTING), **json.loads(table.schema.metadata[b"index"]))
