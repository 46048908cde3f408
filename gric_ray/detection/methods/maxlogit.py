"""The maximum logit detector (Hendrycks et al., ICML 2022)."""

from gric_ray.data.rows import Array
from gric_ray.detection.methods.energy import Energy


class MaxLogit(Energy):
    """Scores by the negated largest logit: −max ℓ."""

    name = "maxlogit"

    def score(self, h: Array) -> Array:
        return -self.head.logits(h).max(axis=1)
