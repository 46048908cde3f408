"""Reads a set's results and embeddings once, so that saving a decision and ranking again need no pass over them."""

import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gric_ray.data.embeddings.stored import EmbeddingFiles, divide
from gric_ray.data.rows import Array, T, hash_vectors
from gric_ray.detection.detector import Detector
from gric_ray.detection.fitting.kernel_ridge import ScoreScale
from gric_ray.detection.verdicts.reference import Reference
from gric_ray.detection.verdicts.review_order import MAX_TRUSTED, Examples, Projection, presumed_normal
from gric_ray.errors import InputError
from gric_ray.results.fingerprints import vector_fingerprint
from gric_ray.results.folder import ResultFolder
from gric_ray.results.layout import AUDIT
from gric_ray.reviewing.filters import Filter
from gric_ray.reviewing.image_scores import ImageScores
from gric_ray.reviewing.point_index import PointIndex
from gric_ray.reviewing.queries import ResultQueries, Row
from gric_ray.reviewing.search import SimilaritySearch
from gric_ray.reviewing.stored_rows import StoredRows

_SAMPLE_PIECES, _SAMPLE_ROWS = 8, 4000


class PreparedImages:
    """The scores, points and rows of the images in `whole`, a filter that only chooses sets. `closing` stops it."""

    def __init__(
        self,
        folder: ResultFolder,
        queries: ResultQueries,
        search: SimilaritySearch,
        closing: threading.Event,
        whole: Filter,
    ) -> None:
        self._folder, self._queries, self._closing, self._whole = folder, queries, closing, whole
        sets = {name: search.embeddings(whole.part, name) for name in queries.sets_of(whole.part, whole.set)}
        sample, images = _sample_of(sets), ImageScores.read(queries, whole)
        trusted, trusted_scores = sample[:0], images.scores[:0]
        self.scale = ScoreScale(False, 1.0) if whole.part == AUDIT else ScoreScale.of(images.scores)
        if whole.part != AUDIT and (reference := _reference_of(folder)) and len(reference.mean) == sample.shape[1]:
            trusted, trusted_scores = reference.embeddings[:MAX_TRUSTED], reference.scores[:MAX_TRUSTED]
            self.scale = ScoreScale.of(reference.scores)
        projection, self.images = Projection.of(sample, trusted), images.standardised(self.scale)

        self.index, self._rows = PointIndex(len(images)), StoredRows(len(images))
        self._file_names: list[str] = []
        self._files, self._vector_hashes = np.full(len(images), -1, np.int32), np.zeros(len(images), np.uint64)
        for name, embeddings in sets.items():
            self._read_embeddings(name, embeddings, projection)
        self._read_rows()

        self.normal_for_order = Examples.of_trusted(projection(trusted), self.scale.standardised(trusted_scores))
        self.normal_for_estimate = self.normal_for_order if len(trusted) else self._presumed_normal()

    def rows(self, hashes: Array) -> list[Row]:
        """Return the rows of the images that have these values of HASH."""
        if (numbers := self.images.numbers_of(hashes)).min(initial=0) < 0:  # a filter reached past MAX_IMAGES
            return self._queries.with_hashes(self._whole, hashes)
        return self._rows.rows(numbers)

    def fingerprints(self, name: str, ids: Sequence[str]) -> dict[str, list[str]]:
        """Return what `ImageSet.fingerprints` would, for the images that were given as embeddings and not as files."""
        numbers = self.images.numbers_of(self._queries.hashes_of([(name, id_) for id_ in ids]))
        return {
            id_: [vector_fingerprint(self._file_names[self._files[number]], self._vector_hashes[number])]
            for id_, number in zip(ids, numbers, strict=True)
            if number >= 0 and self._files[number] >= 0
        }

    def _read_embeddings(self, name: str, embeddings: EmbeddingFiles, projection: Projection) -> None:
        has_only_embeddings = not self._folder.results[self._whole.part][name].images.listings
        for part in embeddings.parts:
            self._file_names.append(part.name)
            for batch, _ in self._until_closed(replace(embeddings, parts=[part]).read()):
                numbers = self.images.numbers_of(self._queries.hashes_in(name, batch.ids))
                numbers, vectors = numbers[numbers >= 0], batch.features[numbers >= 0]
                self.index.add(numbers, projection(vectors))
                if has_only_embeddings:
                    self._files[numbers], self._vector_hashes[numbers] = (
                        len(self._file_names) - 1,
                        hash_vectors(vectors),
                    )

    def _read_rows(self) -> None:
        for hashes, rows in self._until_closed(self._queries.as_json(self._whole)):
            numbers = self.images.numbers_of(hashes)
            self._rows.add(numbers[numbers >= 0], list(itertools.compress(rows, numbers >= 0)))

    def _until_closed(self, batches: Iterable[T]) -> Iterator[T]:
        for batch in batches:
            if self._closing.is_set():
                raise InputError("the review was closed")
            yield batch

    def _presumed_normal(self) -> Examples:
        numbers = presumed_normal(self.images.scores)
        numbers = numbers[self.index.has(numbers)]
        return Examples.of_trusted(self.index.points(numbers), self.images.scores[numbers])


def _sample_of(sets: Mapping[str, EmbeddingFiles]) -> Array:
    """Return a few thousand embeddings from several places, since files are often sorted by class."""
    pieces = [piece for embeddings in sets.values() for piece in divide(embeddings, _SAMPLE_ROWS)]
    chosen = pieces[:: -(-len(pieces) // _SAMPLE_PIECES)]
    firsts = (next(iter(replace(piece, batch_rows=_SAMPLE_ROWS).read()), None) for piece in chosen)
    vectors = (first[0].features for first in firsts if first)
    return np.vstack([some[:: 1 + len(some) * len(chosen) // _SAMPLE_ROWS].copy() for some in vectors])


def _reference_of(folder: ResultFolder) -> Reference | None:
    with contextlib.suppress(InputError):  # the order is then learned from the decisions alone
        return Detector.load(folder.layout.detector).reference
    return None
