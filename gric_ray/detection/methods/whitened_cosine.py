"""A detector that measures the angle to the nearest class mean, after full whitening."""

from gric_ray.data.rows import Array, row_norms
from gric_ray.detection.fitting.features import Features
from gric_ray.detection.fitting.priors import Need
from gric_ray.detection.methods.mahalanobis import Mahalanobis


class WhitenedCosine(Mahalanobis):
    """Scores by −max_c cos(A(h − μ), A(μ_c − μ)), where A is the whitening of `mahalanobis`.

    Unlike a distance, the angle ignores how noisy the image is.
    """

    name = "whitened_cosine"
    needs = frozenset({Need.LABELS})

    def score_shared(self, features: Features) -> Array:
        z, products = self.whiten(features)
        return -(products / row_norms(self.centres)).max(axis=1) / row_norms(z)
