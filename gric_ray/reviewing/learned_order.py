"""Orders a set's undecided images by "most likely next". `detection/verdicts/review_order.py` has the mathematics.

To stay quick on millions of images, each decision ranks only a pool again: the highest-scoring undecided images, and
the look-alikes of those that were removed last. The rest follow by their score.
"""

import contextlib
import itertools
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.auditing.ensemble import STRAY_THRESHOLD
from gric_ray.data.embeddings.stored import EmbeddingFiles, divide
from gric_ray.data.rows import Array
from gric_ray.detection.detector import Detector
from gric_ray.detection.fitting.kernel_ridge import ScoreScale
from gric_ray.detection.verdicts.reference import Reference
from gric_ray.detection.verdicts.review_order import MAX_TRUSTED, Examples, Projection, presumed_normal
from gric_ray.errors import InputError, first_line
from gric_ray.results.decisions import REMOVE
from gric_ray.results.folder import ResultFolder
from gric_ray.results.layout import AUDIT
from gric_ray.reviewing.filters import Filter
from gric_ray.reviewing.point_index import PointIndex
from gric_ray.reviewing.queries import HASH, NONE_DECIDED, ResultQueries, Row
from gric_ray.reviewing.search import SimilaritySearch
from gric_ray.reviewing.stored_rows import StoredRows

MAX_IMAGES = 2_000_000  # of a larger set, the highest-scoring ones
POOL_BY_SCORE, POOL_REMOVALS = 4000, 10
MAX_DECISIONS = 400  # the latest decisions to remove, and as many to keep
MIN_DECISIONS = 10  # for an estimate of the unseen strays
NEXT_IMAGES = 100

_SAMPLE_PIECES, _SAMPLE_ROWS = 8, 4000


@dataclass(frozen=True)
class _Images:
    """The images that a filter lets through, sorted by their HASH. An image's number is its place here."""

    hashes: Array
    scores: Array
    has_other_finding: Array  # an audit flagged it, but not as a stray
    worst_first: Array

    def numbers_of(self, hashes: Array) -> Array:
        """Return the number of each image, or −1 if it is not here."""
        if not len(self.hashes):
            return np.full(len(hashes), -1)
        places = np.searchsorted(self.hashes, hashes) % len(self.hashes)
        return np.where(self.hashes[places] == hashes, places, -1)

    def mask_of(self, hashes: Array) -> Array:
        mask, numbers = np.zeros(len(self.hashes), bool), self.numbers_of(hashes)
        mask[numbers[numbers >= 0]] = True
        return mask


class LearnedOrder:
    """The order of one set, or of a part's usual sets. It reads their embeddings once, in the background."""

    def __init__(
        self,
        folder: ResultFolder,
        queries: ResultQueries,
        search: SimilaritySearch,
        closing: threading.Event,
        whole: Filter,
    ) -> None:
        self._folder, self._queries, self._search, self._closing, self._whole = folder, queries, search, closing, whole
        self._filtered: dict[str, _Images] = {}
        self._problem: str | None = None
        self._preparing = threading.Thread(target=self._prepare)
        self._preparing.start()

    def problem(self, seconds: float | None = None) -> str | None:
        """Wait until the order is ready, for at most `seconds`. Returns why it is not."""
        self._preparing.join(seconds)
        return "the embeddings are still being read" if self._preparing.is_alive() else self._problem

    def hashes(self, asked: Filter, decided: pa.Table, count: int) -> Array:
        """Return the HASH of the first `count` images: the undecided by their learned score, and then the decided."""
        images, decided_hashes = self._images(asked), self._queries.hashes(decided)
        is_wanted, is_decided = ~images.mask_of(self._queries.hashes_of(asked.without)), images.mask_of(decided_hashes)
        pool, learned, _ = self._learned(self._trusted, images, is_wanted & ~is_decided, decided, decided_hashes)
        # Other findings come where the strays' flags end, as they do in the fixed order.
        learned = np.where(images.has_other_finding[pool], np.maximum(learned, STRAY_THRESHOLD), learned)
        order = pool[np.lexsort((-images.scores[pool], -learned))]
        if len(order) < count:
            is_wanted[pool] = False
            rest = images.worst_first[is_wanted[images.worst_first]]
            last = rest[is_decided[rest]] if not asked.decision else rest[:0]
            order = np.concatenate([order, rest[~is_decided[rest]], last])
        return np.asarray(images.hashes[order[:count]])

    def rows(self, hashes: Array) -> list[Row]:
        if (numbers := self._all.numbers_of(hashes)).min(initial=0) < 0:  # a filter reached past MAX_IMAGES
            return self._queries.with_hashes(self._whole, hashes)
        return self._rows.rows(numbers)

    def unseen(self, decided: pa.Table) -> Row | None:
        """Estimate the strays among all undecided images, and among the next few. None if decisions are too few."""
        images, decided_hashes = self._all, self._queries.hashes(decided)
        is_left = ~images.mask_of(decided_hashes)
        pool, learned, examples = self._learned(self._normal, images, is_left, decided, decided_hashes)
        if len(examples.scores) - examples.trusted < MIN_DECISIONS:
            return None
        is_left[pool] = False
        chances = examples.stray_chances(np.concatenate([-np.sort(-learned), images.scores[is_left]]))
        return {"strays": float(chances.sum()), "next": NEXT_IMAGES, "among_next": float(chances[:NEXT_IMAGES].sum())}

    def _learned(
        self, normal: Examples, images: _Images, is_left: Array, decided: pa.Table, decided_hashes: Array
    ) -> tuple[Array, Array, Examples]:
        """Return the pool among the images that are left, its learned scores, and the examples that gave them."""
        removed, kept = self._latest_examples(decided, decided_hashes)
        numbers, is_stray = np.concatenate([removed, kept]), np.arange(len(removed) + len(kept)) < len(removed)
        examples = normal.with_decisions(self._index.points(numbers), self._all.scores[numbers], is_stray)

        left = images.worst_first[is_left[images.worst_first]]
        chosen = [left[:POOL_BY_SCORE], left[images.has_other_finding[left]][: POOL_BY_SCORE // 10]]
        for number in removed[-POOL_REMOVALS:].tolist() if len(left) > POOL_BY_SCORE else ():
            alike = images.numbers_of(self._all.hashes[self._index.look_alikes(number)])
            chosen.append(alike[(alike >= 0) & is_left[alike]])
        pool = np.unique(np.concatenate(chosen))

        learned, numbers = images.scores[pool].astype(np.float64), self._all.numbers_of(images.hashes[pool])
        known = self._index.has(numbers)
        learned[known] = examples.learned_scores(self._index.points(numbers[known]), learned[known])
        return pool, learned, examples

    def _latest_examples(self, decided: pa.Table, decided_hashes: Array) -> tuple[Array, Array]:
        """Return the numbers of removed strays and of kept images. A removed copy or bad picture is neither."""
        numbers, is_removed = self._all.numbers_of(decided_hashes), np.asarray(pc.equal(decided["decision"], REMOVE))
        is_usable = self._index.has(numbers) & ~(is_removed & self._all.has_other_finding[numbers])
        return numbers[is_usable & is_removed][-MAX_DECISIONS:], numbers[is_usable & ~is_removed][-MAX_DECISIONS:]

    def _images(self, asked: Filter) -> _Images:
        """Return the filter's images, whatever their decisions. Strays go on past the flags, to find missed ones."""
        asked = replace(asked, set=self._whole.set, decision="", without=())
        asked = asked.from_score() if asked.kind == "stray" and asked.least is None else asked
        if asked == self._whole:
            return self._all
        if (images := self._filtered.get(repr(asked))) is None:
            images = self._read_scores(asked)
            images = replace(images, scores=self._scale.standardised(images.scores))
            self._filtered = {repr(asked): images}
        return images

    def _read_scores(self, asked: Filter) -> _Images:
        other = "NOT (is_clean OR is_stray)" if asked.part == AUDIT else "false"
        sql = f"SELECT {HASH} AS hash, coalesce({asked.score}, 0)::FLOAT AS score, {other} AS other FROM chosen"
        if self._queries.counts(asked, NONE_DECIDED)["images"] > MAX_IMAGES:
            sql += f" ORDER BY score DESC, hash LIMIT {MAX_IMAGES}"
        hashes, scores, has_other_finding = self._queries.arrays(asked, sql)
        order = np.argsort(hashes)
        worst_first = np.argsort(-scores[order], kind="stable").astype(np.int32)
        return _Images(hashes[order], scores[order], has_other_finding[order], worst_first)

    def _prepare(self) -> None:
        try:
            self._read_embeddings()
            self._store_rows()
        except Exception as error:  # the review goes on in the fixed order, and says why
            self._problem = first_line(error)

    def _read_embeddings(self) -> None:
        part = self._whole.part
        sets = {name: self._search.embeddings(part, name) for name in self._queries.sets_of(part, self._whole.set)}
        sample, images = _sample_of(sets), self._read_scores(self._whole)
        trusted, trusted_scores = sample[:0], images.scores[:0]
        self._scale = ScoreScale(False, 1.0) if part == AUDIT else ScoreScale.of(images.scores)
        if part != AUDIT and (reference := _reference_of(self._folder)) and len(reference.mean) == sample.shape[1]:
            trusted, trusted_scores = reference.embeddings[:MAX_TRUSTED], reference.scores[:MAX_TRUSTED]
            self._scale = ScoreScale.of(reference.scores)
        projection = Projection.of(sample, trusted)
        self._trusted = Examples.of_trusted(projection(trusted), self._scale.standardised(trusted_scores))
        self._all = replace(images, scores=self._scale.standardised(images.scores))
        self._index = PointIndex(len(images.hashes))
        for name, embeddings in sets.items():
            for batch, _ in embeddings.read():
                self._require_open()
                numbers = images.numbers_of(self._queries.hashes_in(name, batch.ids))
                self._index.add(numbers[numbers >= 0], projection(batch.features[numbers >= 0]))
        self._normal = self._trusted if len(trusted) else self._presumed_normal()

    def _store_rows(self) -> None:
        self._rows = StoredRows(len(self._all.hashes))
        for hashes, rows in self._queries.as_json(self._whole):
            self._require_open()
            numbers = self._all.numbers_of(hashes)
            self._rows.add(numbers[numbers >= 0], list(itertools.compress(rows, numbers >= 0)))

    def _require_open(self) -> None:
        if self._closing.is_set():
            raise InputError("the review was closed")

    def _presumed_normal(self) -> Examples:
        numbers = presumed_normal(self._all.scores)
        numbers = numbers[self._index.has(numbers)]
        return Examples.of_trusted(self._index.points(numbers), self._all.scores[numbers])


def _sample_of(sets: Mapping[str, EmbeddingFiles]) -> Array:
    """Return a few thousand embeddings from several places, since files are often sorted by class."""
    pieces = [piece for embeddings in sets.values() for piece in divide(embeddings, _SAMPLE_ROWS)]
    chosen = pieces[:: -(-len(pieces) // _SAMPLE_PIECES)]
    firsts = (next(iter(piece.read()), None) for piece in chosen)
    vectors = (first[0].features for first in firsts if first)
    return np.vstack([some[:: 1 + len(some) * len(chosen) // _SAMPLE_ROWS].copy() for some in vectors])


def _reference_of(folder: ResultFolder) -> Reference | None:
    with contextlib.suppress(InputError):  # the order is then learned from the decisions alone
        return Detector.load(folder.layout.detector).reference
    return None
