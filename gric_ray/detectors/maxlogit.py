"""Maximum logit (Hendrycks et al., ICML 2022): −max ℓ."""

from gric_ray.detectors.energy import Energy
from gric_ray.fitting.rows import Array


class MaxLogit(Energy):
    def score(self, h: Array) -> Array:
        return -self.head.logits(h).max(axis=1)
