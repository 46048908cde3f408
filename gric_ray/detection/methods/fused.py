"""The default detector, which combines several others by one recipe for all data."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.features import Features
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Need
from gric_ray.detection.fitting.text_match import TextMatch
from gric_ray.detection.methods.base import Method, SharingMethod
from gric_ray.detection.methods.class_cosine import ClassCosine
from gric_ray.detection.methods.local_cosine import LocalCosine
from gric_ray.detection.methods.mahalanobis import MahalanobisLog
from gric_ray.detection.methods.mcm import McmInformative
from gric_ray.detection.methods.msp import Msp
from gric_ray.detection.methods.negative_words import NegativeWords
from gric_ray.detection.methods.word_knn import WordKnn

PROBE_ROWS = 2000
MIN_CLASS_SIZE = 3


@dataclass(frozen=True)
class Fused(SharingMethod):
    """Scores by a weighted sum over the standardised scores z_j of several methods: Σ_j w_j · softplus(z_j).

    Softplus lets one part flag an image without low scores from the others cancelling it. Each part is standardised on
    trusted images that it was fitted without.
    """

    name = "fused"
    optional_needs = frozenset({Need.LABELS, Need.NAMES, Need.TWO_NAMES, Need.TWO_LOGITS, Need.LEXICON})

    parts: tuple[Method, ...]
    weights: Array  # (parts,)
    centres: Array  # (parts,)
    spreads: Array  # (parts,)
    on_sphere: Array  # (parts,) bool: whether a part sees unit-length features

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        part_weights = _part_weights(fit_inputs)
        normalised_inputs = fit_inputs.normalised
        parts = tuple(method.fit(normalised_inputs) for method in part_weights)
        scores = np.zeros((0, len(parts)))
        for fold_inputs, fold_rows in normalised_inputs.folds():
            probe = normalised_inputs.transform(normalised_inputs.split.pool.features[fold_rows[:PROBE_ROWS]])
            scores = np.vstack([scores, np.column_stack([part.refit(fold_inputs).score(probe) for part in parts])])
            if len(scores) >= PROBE_ROWS:
                break
        weights = list(part_weights.values())
        spherical = [True] * len(parts)
        centres, spreads = scores.mean(axis=0), scores.std(axis=0)

        if _head_knows_the_classes(fit_inputs):
            msp = Msp.fit(fit_inputs)
            confidence = msp.score(fit_inputs.sample.features[:PROBE_ROWS])
            parts, weights, spherical = (*parts, msp), [*weights, 0.5], [*spherical, False]
            centres, spreads = np.append(centres, confidence.mean()), np.append(spreads, confidence.std())
        return cls(parts, np.array(weights), centres, np.where(spreads > 1e-12, spreads, 1.0), np.array(spherical))

    def refit(self, fit_inputs: FitInputs) -> Self:
        views = (fit_inputs, fit_inputs.normalised)
        return replace(
            self, parts=tuple(p.refit(views[int(s)]) for p, s in zip(self.parts, self.on_sphere, strict=True))
        )

    def score_shared(self, features: Features) -> Array:
        views = (features, features.normalised())
        scores = np.column_stack(
            [p.score_shared(views[int(s)]) for p, s in zip(self.parts, self.on_sphere, strict=True)]
        )
        return np.logaddexp(0, (scores - self.centres) / self.spreads) @ self.weights


def has_classes(fit_inputs: FitInputs) -> bool:
    """Tell whether most trusted images belong to a class that is large enough to estimate its mean."""
    counts = fit_inputs.statistics.class_counts
    return ClassCosine.needs <= fit_inputs.met_needs and bool(
        2 * counts[counts >= MIN_CLASS_SIZE].sum() >= counts.sum()
    )


def _part_weights(fit_inputs: FitInputs) -> dict[type[Method], float]:
    """Choose the methods to combine, and their weights, from the inputs and how well their text matches the images."""
    weights: dict[type[Method], float] = {LocalCosine: 2.0, MahalanobisLog: 0.25}
    weights = {ClassCosine: 2.0} if has_classes(fit_inputs) else weights
    match = TextMatch.of(fit_inputs.normalised)
    names = match.names_weight
    shared = names if NegativeWords.needs <= fit_inputs.met_needs else 0  # negative_words uses the lexicon too
    weights |= {WordKnn: match.lexicon_weight * (0.5 - shared / 4), NegativeWords: names, McmInformative: names}
    return {method: weight for method, weight in weights.items() if weight and method.needs <= fit_inputs.met_needs}


def _head_knows_the_classes(fit_inputs: FitInputs) -> bool:
    """Tell whether the model is a classifier trained on the trusted classes. Only then is its confidence useful."""
    is_classifier = fit_inputs.priors.plain is None and Msp.needs <= fit_inputs.met_needs
    return is_classifier and set(fit_inputs.statistics.labels) <= set(fit_inputs.priors.labels)
