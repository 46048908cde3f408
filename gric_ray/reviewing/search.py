"""Searches by embedding: for images like one image, or like a text. Each search is one pass over the stored vectors."""

import functools
import os
import threading
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.rows import Array, l2_normalise
from gric_ray.errors import InputError
from gric_ray.models.text import encode_texts, text_embeddings
from gric_ray.results.embeddings import embeddings_of, trusted_set
from gric_ray.results.folder import ResultFolder, ResultSet
from gric_ray.results.layout import ID
from gric_ray.reviewing.queries import ResultQueries

MAX_FOUND = 600

Key = tuple[str, str]  # set, id


class SimilaritySearch:
    def __init__(self, folder: ResultFolder, queries: ResultQueries) -> None:
        self._folder, self._queries, self._spec = folder, queries, folder.manifest.run.encoder
        self._one_at_a_time = threading.Lock()  # which bounds the memory
        self._embeddings = functools.lru_cache(64)(self._open)
        self.vector = functools.lru_cache(256)(self._vector)

    @property
    def has_text(self) -> bool:
        return self._spec is not None and self._spec.has_text

    @functools.cached_property
    def trusted(self) -> tuple[ResultFolder, ResultSet]:
        return trusted_set(self._folder)

    def of_text(self, text: str) -> Array:
        if not (self._spec and self.has_text):
            raise InputError("The model of this folder has no text tower, or is not known.")
        encode = functools.partial(encode_texts, self._spec, threads=os.cpu_count() or 1)
        with self._one_at_a_time:
            prompt = self._folder.manifest.run.settings["template"].format(name=text)
            return np.asarray(text_embeddings(self._spec, [prompt], encode)[0])

    def nearest(self, part: str, name: str, vector: Array, count: int = MAX_FOUND) -> list[Key]:
        return self._nearest(
            {one: self._embeddings(part, one) for one in self._queries.sets_of(part, name)}, vector, count
        )

    def nearest_trusted(self, vector: Array, count: int) -> list[str]:
        return [id_ for _, id_ in self._nearest({ID: embeddings_of(*self.trusted)}, vector, count)]

    def _open(self, part: str, name: str) -> EmbeddingFiles:
        return embeddings_of(self._folder, self._folder.results[part][name])

    def _vector(self, part: str, name: str, id_: str) -> Array:
        (name,) = self._queries.sets_of(part, name or "?")
        embeddings = self._folder.results[part][name].images.embeddings.files  # also of an image removed since
        with self._one_at_a_time:
            for piece in embeddings.parts:
                for batch, _ in replace(embeddings, parts=[piece], only_ids=frozenset([id_])).read():
                    if len(batch):
                        return np.asarray(l2_normalise(batch.features)[0])
        raise InputError(f"The embedding of {id_} is no longer there.")

    def _nearest(self, sets: Mapping[str, EmbeddingFiles], vector: Array, count: int) -> list[Key]:
        best: list[tuple[float, str, str]] = []
        with self._one_at_a_time:
            for name, embeddings in sets.items():
                for batch, _ in embeddings.read():
                    x = batch.features
                    cosines = x @ vector.astype(np.float32) / np.sqrt(np.einsum("ij,ij->i", x, x))
                    rows = np.argsort(-cosines)[:count]
                    best = sorted([*best, *((-float(cosines[row]), name, batch.ids[row]) for row in rows)])[:count]
        return [(name, id_) for _, name, id_ in best]
