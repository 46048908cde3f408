"""Maximum softmax probability (Hendrycks and Gimpel, ICLR 2017): −max softmax(ℓ)."""

from scipy.special import softmax

from gric_ray.detectors.energy import Energy
from gric_ray.fitting.knowledge import Need
from gric_ray.fitting.rows import Array


class Msp(Energy):
    needs = frozenset({Need.TWO_LOGITS})

    def score(self, h: Array) -> Array:
        return -softmax(self.head.logits(h), axis=1).max(axis=1)
