"""−max_c cos(A(h − μ), A(μ_c − μ)), with A the whitening of `mahalanobis`."""

from gric_ray.detectors.mahalanobis import Mahalanobis
from gric_ray.fitting.knowledge import Need
from gric_ray.fitting.rows import Array, unit


class WhitenedCosine(Mahalanobis):
    """Asks whether an image points at a class. Unlike a distance, the angle ignores how noisy the image is."""

    needs = frozenset({Need.LABELS})

    def score(self, h: Array) -> Array:
        return -(unit(self.whiten(h)) @ unit(self.centres).T).max(axis=1)
