"""The MOS detector (Huang and Li, CVPR 2021)."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array, classes_of, l2_normalise
from gric_ray.detection.fitting.heads import train_head
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Head, Need
from gric_ray.detection.methods.base import Method


@dataclass(frozen=True)
class Mos(Method):
    """Scores by the lowest probability of "others", over groups of classes that each have their own softmax.

    Each group's "others" has the logit 0. The groups are the superclasses, or else clusters of the class means.
    """

    name = "mos"
    needs = frozenset({Need.LABELS})

    head: Head
    labels: tuple[str, ...]
    groups: Array  # (classes,)

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        labels = fit_inputs.statistics.labels.tolist()
        given = dict(zip(fit_inputs.priors.labels, fit_inputs.priors.superclasses, strict=False))
        names, groups = classes_of(np.array([given.get(label, "") for label in labels]))
        if "" in names or len(names) < 2:
            from scipy.cluster.hierarchy import cut_tree, linkage

            tree = linkage(l2_normalise(fit_inputs.statistics.class_offsets), "ward")
            groups = cut_tree(tree, math.ceil(math.sqrt(len(labels))))[:, 0]
        return cls(Head(np.zeros(0), np.zeros(0)), tuple(labels), groups).refit(fit_inputs)

    def refit(self, fit_inputs: FitInputs) -> Self:
        sample = fit_inputs.sample
        targets = sample.labels[:, None] == np.array(self.labels, dtype=object)
        start = np.zeros((len(self.labels), sample.features.shape[1]))
        head = train_head(sample.features, start, lambda logits: self._softmax(logits)[0] - targets, rate=2.0)
        return type(self)(head, self.labels, self.groups)

    def _softmax(self, logits: Array) -> tuple[Array, Array]:
        """Return the probabilities of the classes, and those of each group's "others"."""
        weights = np.exp(np.minimum(logits, 500))
        others = 1 / (1 + weights @ np.eye(self.groups.max() + 1)[self.groups])
        return weights * others[:, self.groups], others

    def score(self, h: Array) -> Array:
        return self._softmax(self.head.logits(h))[1].min(axis=1)
