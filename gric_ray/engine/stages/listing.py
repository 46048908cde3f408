"""The listing stage: a source's shards, what is known of their labels, and whether any id repeats."""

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
from gric_ray.engine.cluster.tasks import map_for, map_on_workers, run_on_worker
from gric_ray.errors import InputError
from gric_ray.io.parallel import serially
from gric_ray.io.sorting import external_sort

_FEW_BYTES = 32 << 20
_ROWS_A_TASK = 65_536


def discover_large(origin: SourceSpec, listings: Listings) -> DiscoveredSet:
    """A list is read where it was named: workers may be unable to see it."""
    search = partial(discover, origin, listings, map_on_workers)
    return search() if origin.is_list else run_on_worker(search)


def open_shards(found: DiscoveredSet, listings: Listings, reads_ahead: Callable[[File], bool]) -> DiscoveredSet:
    """Saves every index that can be had without reading a tar, and those of the tars to read ahead."""
    for key, index in found.unsaved.items():
        listings.save(key, index)
    found = replace(found, unsaved={})
    if source := CONTAINERS.get(found.kind):
        is_small = len(found.containers) < 64 and sum(file.size for file in found.containers) < _FEW_BYTES
        work = ((file, reads_ahead(file)) for file in found.containers)
        shards, label_counts = list[Shard](), LabelCounts()
        for some, counted in (serially if is_small else map_on_workers)(partial(_open, listings, source), work):
            shards += some
            label_counts += counted
        found = replace(found, shards=shards, label_counts=label_counts, containers=())
        if source.ids_may_repeat:
            _refuse_repeats(found, listings)
    if found.shards and found.is_listed and not found.label_counts.images:
        raise InputError(f"no images in {found.url}")
    return found


def count_embeddings(embeddings: EmbeddingFiles) -> tuple[Counter[str], int]:
    """The rows of each label, and how many rows repeat an id."""
    labels = Counter[str]()

    def numbers() -> Iterator[Array]:
        for counted, drawn in map_for(embeddings.rows)(_count, divide(embeddings, _ROWS_A_TASK)):
            labels.update(counted)
            yield drawn

    return labels, sum(map(len, _repeated(numbers())))


def _open(listings: Listings, source: Container, work: tuple[File, bool]) -> tuple[list[Shard], LabelCounts]:
    return listings.open_container(source, work[0], reading=work[1])


def _count(embeddings: EmbeddingFiles) -> tuple[Counter[str], Array]:
    return embeddings.reduce(
        lambda batch: (Counter(batch.labels), hash_ids(batch.ids)),
        lambda a, b: (a[0] + b[0], np.concatenate([a[1], b[1]])),
        features=False,
    )


def _repeated(numbers: Iterable[Array]) -> Iterator[Array]:
    last = np.zeros(0, np.uint64)
    for table in external_sort((pa.table({"number": some}) for some in numbers), [("number", "ascending")]):
        ordered = np.concatenate([last, table["number"].to_numpy()])
        yield ordered[1:][ordered[1:] == ordered[:-1]]
        last = ordered[-1:]


def _refuse_repeats(found: DiscoveredSet, listings: Listings) -> None:
    """Among billions, two ids may draw one number; the ids themselves decide."""
    parallel_map = map_for(found.label_counts.images)
    numbers = parallel_map(lambda shard: hash_ids(_ids(listings, shard)), found.shards)
    if suspects := list(itertools.islice(itertools.chain.from_iterable(_repeated(numbers)), 1000)):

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
