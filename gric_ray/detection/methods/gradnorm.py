"""The GradNorm detector (Huang et al., NeurIPS 2021)."""

import numpy as np
from scipy.special import softmax

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.priors import Need
from gric_ray.detection.methods.energy import Energy


class GradNorm(Energy):
    """Scores by the negated L1 norm of the gradient of −Σ_c log p_c with respect to the head's weights.

    It uses the closed form −‖h‖₁ · Σ_c |C·p_c − 1|, so it needs no backward pass.
    """

    name = "gradnorm"
    needs = frozenset({Need.TWO_LOGITS})

    def score(self, h: Array) -> Array:
        p = softmax(self.head.logits(h), axis=1)
        return -np.abs(h).sum(axis=1) * np.abs(p.shape[1] * p - 1).sum(axis=1)
