"""Searches by embedding: for images like one image, or like a text. Each search is one pass over the stored vectors."""

import functools
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gric_ray.data.embeddings.stored import FEW_ROWS, EmbeddingFiles
from gric_ray.data.rows import Array, l2_normalise, row_norms
from gric_ray.data.vocabulary.wordnet import lexicon
from gric_ray.errors import InputError
from gric_ray.models.text import encode_texts, text_embeddings
from gric_ray.results.embeddings import embeddings_of, trusted_set
from gric_ray.results.folder import ResultFolder, ResultSet
from gric_ray.reviewing.filters import Filter, Key
from gric_ray.reviewing.queries import HASH, ResultQueries, Row

# A text matches an image if it fits it this many standard deviations better than unrelated words do.
_MIN_MATCH, _UNRELATED_WORDS, _IMAGES_TRIED = 3.0, 100, 5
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
        """Tell whether any of a text's best matches is likely to show it. Cosines alone differ too much by model."""
        words = lexicon()
        texts = self._of_texts([text, *words[:: len(words) // _UNRELATED_WORDS]])
        cosines = (texts @ self.vector(part, *key) for key in best[:_IMAGES_TRIED])
        return any(own[0] > own[1:].mean() + _MIN_MATCH * own[1:].std() for own in cosines)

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
        if not (self._spec and self.has_text):
            raise InputError("The model of this folder has no text tower, or is not known.")
        encode = functools.partial(encode_texts, self._spec, threads=os.cpu_count() or 1)
        prompts = [self._folder.manifest.run.settings["template"].format(name=text) for text in texts]
        with self._one_at_a_time:
            return text_embeddings(self._spec, prompts, encode)

    def _open(self, part: str, name: str) -> EmbeddingFiles:
        return replace(embeddings_of(self._folder, self._folder.results[part][name]), batch_rows=FEW_ROWS)

    def _vector(self, part: str, name: str, id_: str) -> Array:
        (name,) = self._queries.sets_of(part, name or "?")
        embeddings = self._folder.results[part][name].images.embeddings.files  # also of an image removed since
        with self._one_at_a_time:
            for piece in embeddings.parts:
                one = replace(embeddings, parts=[piece], only_ids=frozenset([id_]), batch_rows=FEW_ROWS)
                for batch, _ in one.read():
                    if len(batch):
                        return np.asarray(l2_normalise(batch.features)[0])
        raise InputError(f"The embedding of {id_} is no longer there.")

    def _write_similarities(self, part: str, name: str, vector: bytes) -> IO[bytes]:
        """Write each image's cosine to a temporary file, so that other filters and later pages need no second pass."""
        file = tempfile.NamedTemporaryFile(prefix="gric-ray-")  # noqa: SIM115, deleted when it leaves the cache
        with pq.ParquetWriter(file.name, _SIMILARITIES, use_dictionary=False) as writer:
            for one in self._queries.sets_of(part, name):
                for ids, cosines in self._cosines(self.embeddings(part, one), np.frombuffer(vector, np.float32)):
                    writer.write_table(pa.table([self._queries.hashes_in(one, ids), cosines], schema=_SIMILARITIES))
        return file

    def _cosines(self, embeddings: EmbeddingFiles, vector: Array) -> Iterator[tuple[Array, Array]]:
        if embeddings.dimensions != len(vector):
            raise InputError("These images were encoded by another model, so they cannot be compared.")
        with self._one_at_a_time:
            for batch, _ in embeddings.read():
                yield batch.ids, batch.features @ vector.astype(np.float32) / row_norms(batch.features)
