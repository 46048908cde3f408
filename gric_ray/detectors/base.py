"""What a detector is."""

from abc import ABC, abstractmethod
from typing import ClassVar, Self

from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.knowledge import Need
from gric_ray.fitting.rows import Array


class Method(ABC):
    """One way to score. Subclasses are frozen dataclasses, and their fields are what gets saved.

    A field holds an array, a number, a Head, another Method or a tuple of these. Class and field names
    are part of the stored format: renaming one needs a migration in `storage/detector_files.py`.
    """

    needs: ClassVar[frozenset[Need]] = frozenset()

    @classmethod
    @abstractmethod
    def fit(cls, evidence: Evidence) -> Self: ...

    @abstractmethod
    def score(self, h: Array) -> Array:
        """(n, d) float64 features to (n,) scores, larger for a more outlying image, each row on its own."""
