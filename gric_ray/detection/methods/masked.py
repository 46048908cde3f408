"""Puts GRIC's mask in front of another detector: the "+GM" of the paper's appendix B.4."""

from dataclasses import dataclass, replace
from typing import Self

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.mask import Mask
from gric_ray.detection.methods.base import Method


@dataclass(frozen=True)
class Masked(Method):
    """Fits and runs an inner detector on masked features. Unit-length features are normalised again after masking."""

    mask: Mask
    renormalise: bool
    inner: Method

    @classmethod
    def around(cls, inner: type[Method], fit_inputs: FitInputs) -> Self:
        """Fit the `inner` detector on masked features, and wrap it."""
        return cls(fit_inputs.mask, fit_inputs.priors.unit_length, inner.fit(fit_inputs.masked))

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        raise TypeError("a mask needs a detector behind it: use Masked.around")

    def refit(self, fit_inputs: FitInputs) -> Self:
        return replace(self, inner=self.inner.refit(fit_inputs.masked))

    def score(self, h: Array) -> Array:
        return self.inner.score(self.mask.apply(h, renormalise=self.renormalise))
