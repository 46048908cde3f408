"""The maximum softmax probability detector (Hendrycks and Gimpel, ICLR 2017)."""

from scipy.special import softmax

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.priors import Need
from gric_ray.detection.methods.energy import Energy


class Msp(Energy):
    """Scores by the negated probability of the likeliest class: −max softmax(ℓ)."""

    name = "msp"
    needs = frozenset({Need.TWO_LOGITS})

    def score(self, h: Array) -> Array:
        return -softmax(self.head.logits(h), axis=1).max(axis=1)
