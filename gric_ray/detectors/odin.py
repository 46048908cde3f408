"""ODIN (Liang et al., ICLR 2018): msp at temperature 1000, after a signed-gradient step on the pixels."""

from dataclasses import dataclass
from typing import Self

from gric_ray.detectors.base import Method
from gric_ray.errors import InputError
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.knowledge import Head, Need
from gric_ray.fitting.rows import Array


@dataclass(frozen=True)
class Odin(Method):
    """Only its settings live here: the gradient needs the model, so `encoders/odin.py` computes the score."""

    needs = frozenset({Need.TWO_LOGITS, Need.PIXELS})

    head: Head
    temperature: float = 1000.0
    epsilon: float = 0.0014

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        return cls(evidence.head)

    def score(self, h: Array) -> Array:
        raise InputError(f"odin needs {Need.PIXELS.value}")
