"""Orders a set's undecided images by "most likely next". `detection/verdicts/review_order.py` has the mathematics.

To stay quick on millions of images, each decision ranks only a pool again: the highest-scoring undecided images, and
the look-alikes of those that were removed last. The rest follow by their score.
"""

import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.auditing.ensemble import STRAY_THRESHOLD
from gric_ray.data.rows import Array
from gric_ray.detection.verdicts.review_order import Examples
from gric_ray.errors import first_line
from gric_ray.results.decisions import REMOVE
from gric_ray.reviewing.filters import Filter
from gric_ray.reviewing.image_scores import ImageScores
from gric_ray.reviewing.prepared_images import PreparedImages
from gric_ray.reviewing.queries import ResultQueries, Row

POOL_BY_SCORE, POOL_REMOVALS = 4000, 10
MAX_DECISIONS = 400  # the latest decisions to remove, and as many to keep
MIN_DECISIONS = 10  # for an estimate of the unseen strays
NEXT_IMAGES = 100


class LearnedOrder:
    """The order of the images in `whole`, a filter that only chooses sets. It calls `prepare` in the background."""

    prepared: PreparedImages  # once `wait_until_ready` has returned None

    def __init__(self, queries: ResultQueries, whole: Filter, prepare: Callable[[Filter], PreparedImages]) -> None:
        self._queries, self.whole = queries, whole
        self._filtered: dict[str, ImageScores] = {}
        self._problem: str | None = None
        self._preparing = threading.Thread(target=self._prepare, args=[prepare])
        self._preparing.start()

    def wait_until_ready(self, seconds: float | None = None) -> str | None:
        """Wait for at most `seconds`. Returns None if the order is ready, and otherwise the reason."""
        self._preparing.join(seconds)
        return "the embeddings are still being read" if self._preparing.is_alive() else self._problem

    def hashes(self, asked: Filter, decided: pa.Table, count: int) -> Array:
        """Return the HASH of the first `count` images: the undecided by their learned score, and then the decided."""
        images, decided_hashes = self._images(asked), self._queries.hashes(decided)
        is_wanted, is_decided = ~images.mask_of(self._queries.hashes_of(asked.without)), images.mask_of(decided_hashes)
        examples, removed = self._examples(self.prepared.normal_for_order, decided, decided_hashes)
        pool, learned = self._learned(images, is_wanted & ~is_decided, examples, removed)
        # Other findings come where the strays' flags end, as they do in the fixed order.
        learned = np.where(images.has_other_finding[pool], np.maximum(learned, STRAY_THRESHOLD), learned)
        order = pool[np.lexsort((-images.scores[pool], -learned))]
        if len(order) < count:
            is_wanted[pool] = False
            rest = images.worst_first[is_wanted[images.worst_first]]
            last = rest[is_decided[rest]] if not asked.decision else rest[:0]
            order = np.concatenate([order, rest[~is_decided[rest]], last])
        return np.asarray(images.hashes[order[:count]])

    def unseen(self, decided: pa.Table) -> Row | None:
        """Estimate the strays among all undecided images, and among the next few. None if decisions are too few."""
        images, decided_hashes = self.prepared.images, self._queries.hashes(decided)
        examples, removed = self._examples(self.prepared.normal_for_estimate, decided, decided_hashes)
        if len(examples.scores) - examples.trusted_count < MIN_DECISIONS:
            return None
        is_left = ~images.mask_of(decided_hashes)
        pool, learned = self._learned(images, is_left, examples, removed)
        is_left[pool] = False
        chances = examples.stray_chances(np.concatenate([-np.sort(-learned), images.scores[is_left]]))
        return {"strays": float(chances.sum()), "next": NEXT_IMAGES, "among_next": float(chances[:NEXT_IMAGES].sum())}

    def _examples(self, normal: Examples, decided: pa.Table, decided_hashes: Array) -> tuple[Examples, Array]:
        """Add the latest decisions to `normal`, and return the numbers of the removed strays too.

        A removed copy or bad picture is no example of a stray.
        """
        every, index = self.prepared.images, self.prepared.index
        numbers, is_removed = every.numbers_of(decided_hashes), np.asarray(pc.equal(decided["decision"], REMOVE))
        is_usable = index.has(numbers) & ~(is_removed & every.has_other_finding[numbers])
        removed, kept = (numbers[is_usable & mask][-MAX_DECISIONS:] for mask in (is_removed, ~is_removed))
        numbers, is_stray = np.concatenate([removed, kept]), np.arange(len(removed) + len(kept)) < len(removed)
        return normal.with_decisions(index.points(numbers), every.scores[numbers], is_stray), removed

    def _learned(self, images: ImageScores, is_left: Array, examples: Examples, removed: Array) -> tuple[Array, Array]:
        """Return the pool among the images that are left, and its learned scores."""
        every, index = self.prepared.images, self.prepared.index
        chosen = [
            _first_left(images.worst_first, is_left, POOL_BY_SCORE),
            _first_left(images.other_findings_worst_first, is_left, POOL_BY_SCORE // 10),
        ]
        for number in removed[-POOL_REMOVALS:].tolist() if np.count_nonzero(is_left) > POOL_BY_SCORE else ():
            alike = images.numbers_of(every.hashes[index.look_alikes(number)])
            chosen.append(alike[(alike >= 0) & is_left[alike]])
        pool = np.unique(np.concatenate(chosen))

        learned, numbers = images.scores[pool].astype(np.float64), every.numbers_of(images.hashes[pool])
        known = index.has(numbers)
        learned[known] = examples.learned_scores(index.points(numbers[known]), learned[known])
        return pool, learned

    def _images(self, asked: Filter) -> ImageScores:
        """Return the filter's images, whatever their decisions. Strays go on past the flags, to find missed ones."""
        asked = replace(asked, set=self.whole.set, decision="", without=())
        asked = asked.from_score() if asked.kind == "stray" and asked.least is None else asked
        if asked == self.whole:
            return self.prepared.images
        if (images := self._filtered.get(repr(asked))) is None:
            images = ImageScores.read(self._queries, asked).standardised(self.prepared.scale)
            self._filtered = {repr(asked): images}
        return images

    def _prepare(self, prepare: Callable[[Filter], PreparedImages]) -> None:
        try:
            self.prepared = prepare(self.whole)
        except Exception as error:  # the review goes on in the fixed order, and says why
            self._problem = first_line(error)


def _first_left(numbers: Array, is_left: Array, count: int) -> Array:
    """Return the first `count` of these images that are left, without going through all the others."""
    first = numbers[: count + len(is_left) - np.count_nonzero(is_left)]
    return np.asarray(first[is_left[first]][:count])
