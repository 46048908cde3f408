"""ODIN (Liang et al., ICLR 2018): msp at temperature 1000, after a signed-gradient step on the pixels."""

from dataclasses import dataclass
from typing import Self

from gric_ray.detectors.base import PixelMethod
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.knowledge import Head, Need


@dataclass(frozen=True)
class Odin(PixelMethod):
    """Only its settings live here: the gradient needs the model, so `encoders/odin.py` computes the score."""

    needs = frozenset({Need.TWO_LOGITS, Need.PIXELS})
    worst = 0.0

    head: Head
    temperature: float = 1000.0
    epsilon: float = 0.0014

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        return cls(evidence.head)
