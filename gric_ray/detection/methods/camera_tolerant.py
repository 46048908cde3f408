"""Keeps a detector from flagging a normal image only because it was saved again, resized or exposed differently."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from gric_ray.data.rows import Array, l2_normalise
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.kernel_ridge import KernelRidge, ScoreScale, kernel
from gric_ray.detection.fitting.nuisance import AlteredCopies, Nuisance
from gric_ray.detection.methods.base import Method

PENALTY = 0.3
_TRUSTED_ROWS = 600


@dataclass(frozen=True)
class CameraTolerant(Method):
    """Runs an inner detector without the nuisance directions, and takes off what an alteration would still add.

    The second step is a regression on the embedding. Its target is 0 for a trusted image, and for an altered copy the
    rise of its score over the original's, in standard deviations.
    """

    inner: Method
    nuisance: Nuisance
    scale: ScoreScale
    rises: Array  # (copies,)
    points: Array  # (trusted images and copies, d) float32
    weights: Array  # (trusted images and copies,)

    @classmethod
    def around(cls, method: type[Method], fit_inputs: FitInputs) -> Self:
        """Fit `method` on features without the nuisance directions, and wrap it. The inputs need altered copies."""
        copies, nuisance, cleaned = _copies(fit_inputs), fit_inputs.nuisance, fit_inputs.without_nuisance
        inner, folds = method.fit(cleaned), fit_inputs.split.folds_of(copies.originals)
        before, after = np.zeros((2, len(folds)))
        for fold_inputs, fold_rows in cleaned.folds():  # a fit that saw the original would score its copy too low
            rows, refitted = folds == cleaned.split.folds[fold_rows[0]], inner.refit(fold_inputs)
            before[rows] = refitted.score(cleaned.transform(copies.originals.features[rows]))
            after[rows] = refitted.score(cleaned.transform(copies.altered[rows]))
        scale = ScoreScale.of(before)
        rises = scale.standardised(after) - scale.standardised(before)
        return cls(inner, nuisance, scale, rises, *_regression(fit_inputs, rises))

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        raise TypeError("tolerance needs a detector to adjust: use CameraTolerant.around")

    def refit(self, fit_inputs: FitInputs) -> Self:
        points, weights = _regression(fit_inputs, self.rises)
        return replace(self, inner=self.inner.refit(fit_inputs.without_nuisance), points=points, weights=weights)

    @cached_property
    def _points(self) -> Array:
        return self.points.astype(np.float64)

    def score(self, h: Array) -> Array:
        rise = kernel(l2_normalise(l2_normalise(h) - self.nuisance.mean), self._points) @ self.weights
        return self.scale.raised(self.inner.score(self.nuisance.removed_from(h)), -np.maximum(rise, 0))


def _copies(fit_inputs: FitInputs) -> AlteredCopies:
    assert fit_inputs.altered_copies
    return fit_inputs.altered_copies


def _regression(fit_inputs: FitInputs, rises: Array) -> tuple[Array, Array]:
    """Return the points and weights of the regression. A fold that is left out takes its images' copies with it."""
    copies, trusted = _copies(fit_inputs), fit_inputs.sample.features[:_TRUSTED_ROWS]
    used = fit_inputs.split.folds_of(copies.originals) != fit_inputs.fold
    points = l2_normalise(l2_normalise(np.concatenate([trusted, copies.altered[used]])) - fit_inputs.nuisance.mean)
    targets = np.concatenate([np.zeros(len(trusted)), rises[used]])
    return points.astype(np.float32), KernelRidge.on(points, PENALTY).weights(targets)
