"""The ODIN detector (Liang et al., ICLR 2018)."""

from dataclasses import dataclass
from typing import Self

from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Head, Need
from gric_ray.detection.methods.base import PixelMethod


@dataclass(frozen=True)
class Odin(PixelMethod):
    """Scores by the maximum softmax probability at temperature 1000, after a signed-gradient step on the pixels.

    This class holds only the settings. The gradient needs the model, so `models/odin_runtime.py` computes the score.
    """

    name = "odin"
    needs = frozenset({Need.TWO_LOGITS, Need.PIXELS})
    runtime = "gric_ray.models.odin_runtime:OdinRuntime.start"
    worst = 0.0

    head: Head
    temperature: float = 1000.0
    epsilon: float = 0.0014

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        return cls(fit_inputs.head)
