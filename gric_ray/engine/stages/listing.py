"""Runs the listing stage: finds a source's shards, counts their labels, and checks that no id repeats."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from gric_ray.data.embeddings.stored import EmbeddingFiles, divide
from gric_ray.data.rows import Array, hash_ids
from gric_ray.data.sources.base import Container, LabelCounts, Shard
from gric_ray.data.sources.discovery import DiscoveredSet, SourceSpec, discover
from gric_ray.data.sources.kinds import CONTAINERS
from gric_ray.data.sources.listings import Listings
from gric_ray.data.sources.walk import File
from gric_ray.engine.cluster.tasks import map_on_workers, parallel_map_for, run_on_worker
from gric_ray.errors import InputError
from gric_ray.io.parallel import serially
from gric_ray.io.sorting import external_sort

_SMALL_SOURCE_BYTES = 32 << 20
_ROWS_PER_TASK = 65_536


def discover_large(source_spec: SourceSpec, listings: Listings) -> DiscoveredSet:
    """Discover a large source on the cluster. A file list is read on the driver, as workers may not see it."""
    search = partial(discover, source_spec, listings, map_on_workers)
    return search() if source_spec.is_list else run_on_worker(search)


def open_shards(found: DiscoveredSet, listings: Listings, reads_ahead: Callable[[File], bool]) -> DiscoveredSet:
    """Split a set's containers into shards, and save every index that is available without reading a tar.

    The tars that `reads_ahead` selects are read and indexed too.
    """
    for key, index in found.unsaved.items():
        listings.save(key, index)
    found = replace(found, unsaved={})
    if source := CONTAINERS.get(found.kind):
        is_small = len(found.containers) < 64 and sum(file.size for file in found.containers) < _SMALL_SOURCE_BYTES
        work = ((file, reads_ahead(file)) for file in found.containers)
        shards, label_counts = list[Shard](), LabelCounts()
        for piece, counted in (serially if is_small else map_on_workers)(partial(_open, listings, source), work):
            shards += piece
            label_counts += counted
        found = replace(found, shards=shards, label_counts=label_counts, containers=())
        if source.ids_may_repeat:
            _require_unique_ids(found, listings)
    if found.shards and found.is_listed and not found.label_counts.images:
        raise InputError("--exclude leaves " * bool(found.label_counts.skipped.excluded) + f"no images in {found.url}")
    return found


def count_embeddings(embeddings: EmbeddingFiles) -> tuple[Counter[str], int]:
    """Count the rows of each label, and the rows that repeat an id."""
    labels = Counter[str]()

    def hashes() -> Iterator[Array]:
        for counted, id_hashes in parallel_map_for(embeddings.rows)(_count, divide(embeddings, _ROWS_PER_TASK)):
            labels.update(counted)
            yield id_hashes

    return labels, sum(map(len, _repeated(hashes())))


def _open(listings: Listings, source: Container, work: tuple[File, bool]) -> tuple[list[Shard], LabelCounts]:
    return listings.open_container(source, work[0], reading=work[1])


def _count(embeddings: EmbeddingFiles) -> tuple[Counter[str], Array]:
    return embeddings.reduce(
        lambda batch: (Counter(batch.labels), hash_ids(batch.ids)),
        lambda a, b: (a[0] + b[0], np.concatenate([a[1], b[1]])),
        features=False,
    )


def _repeated(hashes: Iterable[Array]) -> Iterator[Array]:
    """Yield each hash that repeats an earlier one, using an external sort."""
    last = np.zeros(0, np.uint64)
    for table in external_sort((pa.table({"number": piece}) for piece in hashes), [("number", "ascending")]):
        ordered = np.concatenate([last, table["number"].to_numpy()])
        yield ordered[1:][ordered[1:] == ordered[:-1]]
        last = ordered[-1:]


def _require_unique_ids(found: DiscoveredSet, listings: Listings) -> None:
    """Raise an error if two images have the same id.

    Hashes find the candidates, and the ids themselves decide, since hashes can collide among billions of images.
    """
    parallel_map = parallel_map_for(found.label_counts.images)
    hashes = parallel_map(lambda shard: hash_ids(_ids(listings, shard)), found.shards)
    if suspects := list(itertools.islice(itertools.chain.from_iterable(_repeated(hashes)), 1000)):

        def suspected(shard: Shard) -> Array:
            ids = _ids(listings, shard)
            return ids[np.isin(hash_ids(ids), np.array(suspects, np.uint64))]

        seen: set[str] = set()
        for id_ in itertools.chain.from_iterable(parallel_map(suspected, found.shards)):
            if id_ in seen:
                raise InputError(f"{found.url} has several images with the id {id_!r}; ids must be unique")
            seen.add(id_)


def _ids(listings: Listings, shard: Shard) -> Array:
    return np.asarray(listings.load(shard.key).items["id"])
