"""The maximum concept matching (MCM) detector (Ming et al., NeurIPS 2022)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from scipy.special import softmax

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.features import Features, Operand
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Need
from gric_ray.detection.methods.base import SharingMethod


@dataclass(frozen=True)
class Mcm(SharingMethod):
    """Scores by the best match to a class prompt: −max softmax(cos(h, T) / τ), with T the plain prompts."""

    name = "mcm"
    needs = frozenset({Need.TWO_NAMES})

    prompts: Array  # (classes, d)
    temperature: float

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        return cls(fit_inputs.plain, fit_inputs.settings.temperature)

    @cached_property
    def _prompts(self) -> Operand:
        return Operand.of(self.prompts)

    def score_shared(self, features: Features) -> Array:
        return -softmax(features.dots(self._prompts) / self.temperature, axis=1).max(axis=1)


class McmInformative(Mcm):
    """Scores like `mcm` with the informative prompts, which is GRIC without its mask."""

    name = "mcm_informative"

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        return cls(fit_inputs.informative, fit_inputs.settings.temperature)
