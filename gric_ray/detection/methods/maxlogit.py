"""Maximum logit (Hendrycks et al., ICML 2022): −max ℓ."""

from gric_ray.data.rows import Array
from gric_ray.detection.methods.energy import Energy


class MaxLogit(Energy):
    name = "maxlogit"

    def score(self, h: Array) -> Array:
        return -self.head.logits(h).max(axis=1)
