"""The encoding stage: afterwards, each wanted image of each set has exactly one row in its store."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

from gric_ray.decoding.levels import NoWindowError
from gric_ray.embeddings.stored import EmbeddingFiles
from gric_ray.errors import GricRayError, InputError
from gric_ray.files import tables
from gric_ray.files.spread import Spread
from gric_ray.pipeline.encoding import Encoding
from gric_ray.pipeline.targets import Assignment, EmbeddedSet, Target, check_failures
from gric_ray.pipeline.tasks import spread_for
from gric_ray.sources.base import Census, Shard
from gric_ray.sources.discovery import Found
from gric_ray.storage.lease import Lease
from gric_ray.storage.rehoming import rehome
from gric_ray.storage.settling import Settled, Tally, settle
from gric_ray.storage.store import Holding, read_rows

_MOST_PASSES = 4  # a second is rare: it makes up for a reader whose retry found other files
_GUESSED_IMAGE_BYTES = 20_000


def encode_sets(
    sets: Sequence[tuple[Target, Found]], encoding: Encoding, lease: Lease
) -> tuple[dict[str, EmbeddedSet], dict[str, Any]]:
    """Also returns where the time went, which is empty if there was nothing to encode."""
    most_share = encoding.settings.max_failed_share
    books = [_Books(target, found, retry_failed=encoding.settings.retry_failed) for target, found in sets]
    before, first = [book.done for book in books], None
    for number in itertools.count():
        tolerated = {book.target.name: book.tolerated(most_share) for book in books}
        waiting = [(book, shard) for book in books for shard in book.waiting()]
        if not waiting:
            break
        if number == _MOST_PASSES:
            raise GricRayError(
                f"some images of the set {waiting[0][0].target.name} get no row; are its files changing?"
            )
        counts = [book.guess(shard) for book, shard in waiting]
        lefts = itertools.accumulate(counts[:-1], lambda left, count: left - count, initial=sum(counts))
        work = [Assignment(b.target, s, b.tallies[s.key].holding, n) for (b, s), n in zip(waiting, lefts, strict=True)]
        known = sum(count for count, (_, shard) in zip(counts, waiting, strict=True) if not shard.unlisted)
        from gric_ray.pipeline.plan import run_pass  # Ray Data takes seconds to import, and much does without it

        finished = run_pass(work, known, encoding, tolerated, lease)
        if finished.totals.no_window:
            raise NoWindowError(*finished.totals.no_window)
        first = first or finished
        for book in books:
            book.count_again()
    results = {book.target.name: book.result(book.done - done) for book, done in zip(books, before, strict=True)}
    return results, first.facts(sum(result.encoded for result in results.values())) if first else {}


class _Books:
    """What the driver knows of one set: a tally for each shard."""

    def __init__(self, target: Target, found: Found, *, retry_failed: bool) -> None:
        self.target, self._url = target, found.url
        self.tallies: dict[str, Tally] = {}
        self._shards = {shard.key: shard for shard in found.shards}
        self._failures: dict[str, Counter[str]] = {}
        self._census, self._set_aside, self._counted = Census(), Counter[str](), set[str]()

        store = target.store
        store.remove_leftovers()
        if retry_failed:
            tables.remove_parts(store.errors)
        holdings = store.holdings()
        stored = sum(part.size for holding in holdings.values() for part in holding.embeddings)
        guess = found.census.images + sum(s.unlisted.size for s in found.shards if s.unlisted) // _GUESSED_IMAGE_BYTES
        self._spread: Spread = spread_for(max(guess, stored // (4 * store.encoder.dimensions)))
        self._settle(self._shards, holdings, passing_too=False)
        lacking = {key: tally for key, tally in self.tallies.items() if tally.lacking}
        homeless = [holding for key, holding in holdings.items() if key not in self._shards]
        rehomed = rehome(store, target.listings, lacking, homeless, self._spread)
        self._set_aside += rehomed.set_aside
        if rehomed.shards:
            self._settle(rehomed.shards, store.holdings(), passing_too=False)

    @property
    def done(self) -> int:
        return sum(tally.done for tally in self.tallies.values())

    @property
    def _wanted(self) -> int:
        return sum(tally.wanted for tally in self.tallies.values())

    def waiting(self) -> list[Shard]:
        return [shard for key, shard in self._shards.items() if shard.unlisted or self.tallies[key].pending]

    def guess(self, shard: Shard) -> int:
        return shard.unlisted.size // _GUESSED_IMAGE_BYTES + 1 if shard.unlisted else self.tallies[shard.key].pending

    def tolerated(self, most_share: float) -> float:
        """How many more images may fail. Raises if too many have."""
        if any(shard.unlisted for shard in self._shards.values()):
            return math.inf
        failures = sum(self._failures.values(), Counter[str]())
        check_failures(self.target.name, failures, self._wanted, most_share)
        return most_share * self._wanted - failures.total()

    def count_again(self) -> None:
        if waiting := self.waiting():
            self.target.store.remove_leftovers()
            self.target.listings.keep_only(self._shards.values())
            listed = self.target.listings.keys()
            self._shards |= {shard.key: Shard(shard.key) for shard in waiting if shard.key in listed}
            self._settle([shard.key for shard in waiting], self.target.store.holdings(), passing_too=True)

    def result(self, encoded: int) -> EmbeddedSet:
        if not self._census.images:
            raise InputError(f"no images in {self._url}")
        parts = [part for tally in self.tallies.values() for part in tally.parts]
        embeddings = EmbeddingFiles(parts, self.target.store.encoder.dimensions, self.target.keep)
        failures = sum(self._failures.values(), Counter[str]())
        return EmbeddedSet(embeddings, self._census, self._wanted, failures, encoded, self._set_aside)

    def _settle(self, keys: Collection[str], holdings: dict[str | None, Holding], *, passing_too: bool) -> None:
        work: Iterable[tuple[Shard, Holding]] = ((self._shards[key], holdings.get(key, Holding())) for key in keys)
        for key, settled in zip(keys, self._spread(partial(_settle, self.target, passing_too), work), strict=True):
            self.tallies[key] = settled.tally
            self._set_aside += settled.set_aside
            self._failures.pop(key, None)
            if settled.failures:
                self._failures[key] = settled.failures
            if key not in self._counted and not self._shards[key].unlisted:
                self._counted.add(key)
                self._census += settled.census


def _settle(target: Target, passing_too: bool, work: tuple[Shard, Holding]) -> Settled:
    shard, holding = work
    try:
        if shard.unlisted:
            stored = len({id_ for rows in read_rows(holding.embeddings, ["id"]) for id_ in rows["id"].to_pylist()})
            return Settled(Tally(holding, wanted=stored, done=stored))
        index = target.listings.load(shard.key)
        return settle(target.store, shard.key, index, holding, target.keep, passing_too=passing_too)
    except FileNotFoundError:  # a try that died had already joined some parts
        if (current := target.store.holdings().get(shard.key, Holding())) == holding:
            raise
        return _settle(target, passing_too, (shard, current))
