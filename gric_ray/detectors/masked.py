"""GRIC masking in front of another detector, the "+GM" of the appendix B.4."""

from dataclasses import dataclass, replace
from typing import Self

from gric_ray.detectors.base import Method
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.mask import Mask
from gric_ray.fitting.rows import Array


@dataclass(frozen=True)
class Masked(Method):
    """The inner detector is fitted on masked features. Unit-length features are normalised again."""

    mask: Mask
    renormalise: bool
    inner: Method

    @classmethod
    def around(cls, inner: type[Method], evidence: Evidence) -> Self:
        return cls(evidence.mask, evidence.knowledge.unit_length, inner.fit(evidence.masked))

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        raise TypeError("a mask needs a detector behind it: use Masked.around")

    def refit(self, evidence: Evidence) -> Self:
        return replace(self, inner=self.inner.refit(evidence.masked))

    def score(self, h: Array) -> Array:
        return self.inner.score(self.mask.apply(h, renormalise=self.renormalise))
