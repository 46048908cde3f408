"""Lets detectors that score the same batch share their matrix products."""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array, ensure_normalised


@dataclass(frozen=True)
class Operand:
    """A detector's array with a hash of its contents, so that products with equal arrays can be reused."""

    array: Array
    key: bytes

    @classmethod
    def of(cls, array: Array) -> Self:
        return cls(array, hashlib.sha256(np.ascontiguousarray(array).data).digest())


class Features:
    """A batch of (n, d) features `h`, which caches the products computed from it. `h` must not be modified."""

    def __init__(self, h: Array) -> None:
        self.h = h
        self._dots: dict[bytes, Array] = {}
        self._views: dict[bytes, Features | None] = {}  # None means self, avoiding a reference cycle

    def dots(self, vectors: Operand) -> Array:
        """Return the (n, m) dot products with (m, d) vectors."""
        if vectors.key not in self._dots:
            self._dots[vectors.key] = self.h @ vectors.array.T
        return self._dots[vectors.key]

    def whitened(self, mean: Operand, whitening: Operand) -> "Features":
        """Return the features centred on `mean` and multiplied by `whitening`."""
        if (key := mean.key + whitening.key) not in self._views:
            self._views[key] = Features((self.h - mean.array) @ whitening.array)
        return self._views[key] or self

    def normalised(self) -> "Features":
        """Return the features scaled to unit length."""
        if b"sphere" not in self._views:
            scaled = ensure_normalised(self.h)
            self._views[b"sphere"] = None if scaled is self.h else Features(scaled)
        return self._views[b"sphere"] or self
