"""Searches by embedding: for images like one image, or like a text. Each search is one pass over the stored vectors."""

import functools
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gric_ray.data.embeddings.stored import FEW_ROWS, EmbeddingFiles
from gric_ray.data.rows import Array
from gric_ray.errors import InputError
from gric_ray.results.embeddings import embeddings_of, trusted_set
from gric_ray.results.folder import ResultFolder, ResultSet
from gric_ray.results.similarity import (
    IMAGES_TRIED,
    any_matches,
    cosines_to,
    image_vector,
    text_vectors,
    unrelated_words,
)
from gric_ray.reviewing.filters import Filter, Key
from gric_ray.reviewing.queries import HASH, ResultQueries, Row

_SIMILARITIES = pa.schema({"hash": pa.uint64(), "cosine": pa.float32()})


class SimilaritySearch:
    def __init__(self, folder: ResultFolder, queries: ResultQueries) -> None:
        self._folder, self._queries, self._spec = folder, queries, folder.manifest.run.encoder
        self._one_at_a_time = threading.Lock()  # which bounds the memory
        self._similarities = functools.lru_cache(8)(self._write_similarities)
        self.embeddings = functools.lru_cache(64)(self._open)
        self.vector = functools.lru_cache(256)(self._vector)

    @property
    def has_text(self) -> bool:
        return self._spec is not None and self._spec.has_text

    @functools.cached_property
    def trusted(self) -> tuple[ResultFolder, ResultSet]:
        return trusted_set(self._folder)

    def of_text(self, text: str) -> Array:
        return np.asarray(self._of_texts([text])[0])

    def shows(self, part: str, best: Sequence[Key], text: str) -> bool:
        """Tell whether any of a text's best matches is likely to show it."""
        texts = self._of_texts([text, *unrelated_words()])
        return any_matches((self.vector(part, *key) for key in best[:IMAGES_TRIED]), texts[0], texts[1:])

    def nearest(self, asked: Filter, decided: pa.Table, vector: Array, count: int) -> list[Row]:
        """Return the rows nearest to a vector, among all that the filter lets through."""
        file = self._similarities(asked.part, asked.set, vector.astype(np.float32).tobytes())
        sql = f"SELECT hash FROM chosen JOIN read_parquet(?) ON {HASH} = hash ORDER BY cosine DESC, hash LIMIT {count}"
        hashes = [row["hash"] for row in self._queries.rows(asked, decided, sql, [file.name])]
        return self._queries.with_hashes(asked.whole, np.array(hashes, np.uint64))

    def nearest_trusted(self, vector: Array, count: int) -> list[str]:
        best: list[tuple[float, str]] = []
        for ids, cosines in self._cosines(embeddings_of(*self.trusted), vector):
            best = sorted([*best, *((-float(cosines[row]), ids[row]) for row in np.argsort(-cosines)[:count])])[:count]
        return [id_ for _, id_ in best]

    def _of_texts(self, texts: Iterable[str]) -> Array:
        with self._one_at_a_time:
            return text_vectors(self._folder, texts)

    def _open(self, part: str, name: str) -> EmbeddingFiles:
        return replace(embeddings_of(self._folder, self._folder.results[part][name]), batch_rows=FEW_ROWS)

    def _vector(self, part: str, name: str, id_: str) -> Array:
        (name,) = self._queries.sets_of(part, name or "?")
        embeddings = self._folder.results[part][name].images.embeddings.files  # also of an image removed since
        with self._one_at_a_time:
            vector = image_vector(embeddings, id_)
        if vector is None:
            raise InputError(f"The embedding of {id_} is no longer there.")
        return vector

    def _write_similarities(self, part: str, name: str, vector: bytes) -> IO[bytes]:
        """Write each image's cosine to a temporary file, so that other filters and later pages need no second pass."""
        file = tempfile.NamedTemporaryFile(prefix="gric-ray-")  # noqa: SIM115, deleted when it leaves the cache
        with pq.ParquetWriter(file.name, _SIMILARITIES, use_dictionary=False) as writer:
            for one in self._queries.sets_of(part, name):
                for ids, cosines in self._cosines(self.embeddings(part, one), np.frombuffer(vector, np.float32)):
                    writer.write_table(pa.table([self._queries.hashes_in(one, ids), cosines], schema=_SIMILARITIES))
        return file

    def _cosines(self, embeddings: EmbeddingFiles, vector: Array) -> Iterator[tuple[Array, Array]]:
        with self._one_at_a_time:
            yield from ((batch.ids, cosines) for batch, cosines in cosines_to(vector, embeddings))
