"""One batch of features, with the matrix products that several detectors need from it."""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array, on_sphere


@dataclass(frozen=True)
class Operand:
    """A detector's array, with a key that equal arrays share."""

    array: Array
    key: bytes

    @classmethod
    def of(cls, array: Array) -> Self:
        return cls(array, hashlib.sha256(np.ascontiguousarray(array).data).digest())


class Features:
    """`h` is (n, d), and must not change. Each product is computed once."""

    def __init__(self, h: Array) -> None:
        self.h = h
        self._dots: dict[bytes, Array] = {}
        self._views: dict[bytes, Features | None] = {}  # None for itself, which would be a cycle to collect

    def dots(self, vectors: Operand) -> Array:
        """With (m, d) vectors, as (n, m)."""
        if vectors.key not in self._dots:
            self._dots[vectors.key] = self.h @ vectors.array.T
        return self._dots[vectors.key]

    def whitened(self, mean: Operand, whitening: Operand) -> "Features":
        if (key := mean.key + whitening.key) not in self._views:
            self._views[key] = Features((self.h - mean.array) @ whitening.array)
        return self._views[key] or self

    def on_sphere(self) -> "Features":
        if b"sphere" not in self._views:
            scaled = on_sphere(self.h)
            self._views[b"sphere"] = None if scaled is self.h else Features(scaled)
        return self._views[b"sphere"] or self
