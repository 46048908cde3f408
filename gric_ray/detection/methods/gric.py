"""The GRIC detector: maximum concept matching with masked image features and informative prompts."""

from dataclasses import dataclass
from typing import Self

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.mask import Mask
from gric_ray.detection.methods.base import Method
from gric_ray.detection.methods.mcm import McmInformative


@dataclass(frozen=True)
class Gric(Method):
    """Scores by −max softmax(cos(h_masked, T_informative) / τ). The text embeddings T are not masked."""

    name = "gric"
    needs = McmInformative.needs

    mask: Mask
    matching: McmInformative

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        return cls(fit_inputs.mask, McmInformative.fit(fit_inputs))

    def score(self, h: Array) -> Array:
        return self.matching.score(self.mask.apply(h, renormalise=True))
