"""The listing stage: a source's shards, what is known of their labels, and whether any id repeats."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from gric_ray.embeddings.stored import EmbeddingFiles, divide
from gric_ray.errors import InputError
from gric_ray.files.sorting import in_order
from gric_ray.files.spread import serially
from gric_ray.fitting.rows import Array, draw
from gric_ray.pipeline.tasks import on_a_worker, on_workers, spread_for
from gric_ray.sources.base import Census, Container, Shard
from gric_ray.sources.discovery import Found, Origin, discover
from gric_ray.sources.kinds import CONTAINERS
from gric_ray.sources.listings import Listings
from gric_ray.sources.walk import File

_FEW_BYTES = 32 << 20
_ROWS_A_TASK = 65_536


def discover_large(origin: Origin, listings: Listings) -> Found:
    """A list is read where it was named: workers may be unable to see it."""
    search = partial(discover, origin, listings, on_workers)
    return search() if origin.is_list else on_a_worker(search)


def open_shards(found: Found, listings: Listings, reads_ahead: Callable[[File], bool]) -> Found:
    """Saves every index that can be had without reading a tar, and those of the tars to read ahead."""
    for key, index in found.unsaved.items():
        listings.save(key, index)
    found = replace(found, unsaved={})
    if source := CONTAINERS.get(found.kind):
        is_small = len(found.containers) < 64 and sum(file.size for file in found.containers) < _FEW_BYTES
        work = ((file, reads_ahead(file)) for file in found.containers)
        shards, census = list[Shard](), Census()
        for some, counted in (serially if is_small else on_workers)(partial(_open, listings, source), work):
            shards += some
            census += counted
        found = replace(found, shards=shards, census=census, containers=())
        if source.ids_may_repeat:
            _refuse_repeats(found, listings)
    if found.shards and found.is_listed and not found.census.images:
        raise InputError(f"no images in {found.url}")
    return found


def count_embeddings(embeddings: EmbeddingFiles) -> tuple[Counter[str], int]:
    """The rows of each label, and how many rows repeat an id."""
    labels = Counter[str]()

    def numbers() -> Iterator[Array]:
        for counted, drawn in spread_for(embeddings.rows)(_count, divide(embeddings, _ROWS_A_TASK)):
            labels.update(counted)
            yield drawn

    return labels, sum(map(len, _repeated(numbers())))


def _open(listings: Listings, source: Container, work: tuple[File, bool]) -> tuple[list[Shard], Census]:
    return listings.open_container(source, work[0], reading=work[1])


def _count(embeddings: EmbeddingFiles) -> tuple[Counter[str], Array]:
    return embeddings.reduce(
        lambda batch: (Counter(batch.labels), draw(batch.ids)),
        lambda a, b: (a[0] + b[0], np.concatenate([a[1], b[1]])),
        features=False,
    )


def _repeated(numbers: Iterable[Array]) -> Iterator[Array]:
    last = np.zeros(0, np.uint64)
    for table in in_order((pa.table({"number": some}) for some in numbers), [("number", "ascending")]):
        ordered = np.concatenate([last, table["number"].to_numpy()])
        yield ordered[1:][ordered[1:] == ordered[:-1]]
        last = ordered[-1:]


def _refuse_repeats(found: Found, listings: Listings) -> None:
    """Among billions, two ids may draw one number; the ids themselves decide."""
    spread = spread_for(found.census.images)
    numbers = spread(lambda shard: draw(_ids(listings, shard)), found.shards)
    if suspects := list(itertools.islice(itertools.chain.from_iterable(_repeated(numbers)), 1000)):

        def suspected(shard: Shard) -> Array:
            ids = _ids(listings, shard)
            return ids[np.isin(draw(ids), np.array(suspects, np.uint64))]

        seen: set[str] = set()
        for id_ in itertools.chain.from_iterable(spread(suspected, found.shards)):
            if id_ in seen:
                raise InputError(f"{found.url} has several images with the id {id_!r}; ids must be unique")
            seen.add(id_)


def _ids(listings: Listings, shard: Shard) -> Array:
    return np.asarray(listings.load(shard.key).items["id"])
