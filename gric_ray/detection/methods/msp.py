"""Maximum softmax probability (Hendrycks and Gimpel, ICLR 2017): −max softmax(ℓ)."""

from scipy.special import softmax

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.priors import Need
from gric_ray.detection.methods.energy import Energy


class Msp(Energy):
    name = "msp"
    needs = frozenset({Need.TWO_LOGITS})

    def score(self, h: Array) -> Array:
        return -softmax(self.head.logits(h), axis=1).max(axis=1)
