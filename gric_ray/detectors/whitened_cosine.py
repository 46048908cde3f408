"""−max_c cos(A(h − μ), A(μ_c − μ)), with A the whitening of `mahalanobis`."""

from gric_ray.detectors.mahalanobis import Mahalanobis
from gric_ray.fitting.knowledge import Need
from gric_ray.fitting.rows import Array, lengths
from gric_ray.fitting.sharing import dots


class WhitenedCosine(Mahalanobis):
    """Asks whether an image points at a class. Unlike a distance, the angle ignores how noisy the image is."""

    needs = frozenset({Need.LABELS})

    def score(self, h: Array) -> Array:
        z = self.whiten(h)
        return -(dots(z, self.centres) / lengths(self.centres)).max(axis=1) / lengths(z)
