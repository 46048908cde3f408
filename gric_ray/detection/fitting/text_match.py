"""Measures how well the class names and the lexicon describe the trusted images, to weigh the scores that use them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import Array, l2_normalise
from gric_ray.detection.fitting.inputs import WORD_COSINE_ROWS, FitInputs

# A match at or below the first value gives a weight of 0, and one at or above the second a weight of 1.
NAMES_RAMP, LEXICON_RAMP = (0.3, 0.7), (0.5, 0.8)
_BETTER_WORDS_SHARE = 0.001  # this share of the lexicon may beat a good class name, as its synonyms do
_NEIGHBOUR_ROWS, _NEIGHBOURS = 300, 10
_TEMPERATURE = 0.01


@dataclass(frozen=True)
class TextMatch:
    """Shares of the trusted images, from 0 to 1. A share is None where the fit lacks what it takes to measure it.

    - `name_accuracy`: the best class prompt is that of the image's own label, corrected for chance.
    - `name_rank`: hardly any word of the lexicon fits the image better than the best class prompt.
    - `lexicon`: the image with the most similar words is also among the nearest by embedding.
    """

    name_accuracy: float | None
    name_rank: float | None
    lexicon: float | None

    @classmethod
    def of(cls, fit_inputs: FitInputs) -> Self:
        priors, sample = fit_inputs.priors, fit_inputs.sample[:WORD_COSINE_ROWS]
        accuracy = rank = lexicon = None
        if priors.informative is not None:
            accuracy = _accuracy(sample.features @ priors.informative.T, sample.labels, priors.labels)
        if priors.lexicon is not None:
            lexicon = _neighbour_agreement(sample.features[:_NEIGHBOUR_ROWS], fit_inputs.word_cosines[:_NEIGHBOUR_ROWS])
        if priors.lexicon is not None and priors.informative is not None:
            best = (sample.features @ np.concatenate([fit_inputs.plain, fit_inputs.informative]).T).max(axis=1)
            better_words = (fit_inputs.word_cosines > best[:, None] + 1e-3).sum(axis=1)
            rank = float(np.mean(better_words < _BETTER_WORDS_SHARE * len(priors.lexicon)))
        return cls(accuracy, rank, lexicon)

    @property
    def names(self) -> float:
        """The share of trusted images that their class name describes."""
        return float(np.prod([share for share in (self.name_accuracy, self.name_rank) if share is not None]))

    @property
    def names_weight(self) -> float:
        return float(np.interp(self.names, NAMES_RAMP, (0, 1)))

    @property
    def lexicon_weight(self) -> float:
        return 1.0 if self.lexicon is None else float(np.interp(self.lexicon, LEXICON_RAMP, (0, 1)))

    def notes(self) -> Iterator[str]:
        """Tell the user about text that got less than half of its weight."""
        if self.names_weight < 0.5:
            is_mixed_up = self.name_rank is None or (
                self.name_accuracy is not None and self.name_accuracy < self.name_rank
            )
            why = "the model often prefers another class's name" if is_mixed_up else "other words fit the images better"
            yield (
                f"The class names were {'mostly ' * (self.names_weight > 0)}set aside by the detector 'fused': {why} "
                f"(a match of {self.names:.0%}). Better names in --classes may help."
            )
        if self.lexicon_weight < 0.5:
            yield (
                f"The lexicon was {'mostly ' * (self.lexicon_weight > 0)}set aside by the detector 'fused': its words "
                "do not tell the trusted images apart."
            )


def _accuracy(cosines: Array, labels: Array, prompt_labels: tuple[str, ...]) -> float | None:
    """Return the zero-shot accuracy, scaled so that chance gives 0. It takes images of two or more named classes."""
    column_of = {label: column for column, label in enumerate(prompt_labels)}
    own = np.array([column_of.get(label, -1) for label in labels], np.int64)
    predicted, own = cosines.argmax(axis=1)[own >= 0], own[own >= 0]
    if len(np.unique(own)) < 2:
        return None
    chance = np.bincount(own, minlength=len(column_of))[predicted].mean() / len(own)  # as in Cohen's kappa
    return float(max((np.mean(predicted == own) - chance) / (1 - chance), 0))


def _neighbour_agreement(features: Array, word_cosines: Array) -> float:
    """Return how often an image's nearest neighbour by its softmax over words is among its nearest by embedding."""
    words = l2_normalise(np.exp(word_cosines / (2 * _TEMPERATURE)))
    centred = l2_normalise(features - features.mean(axis=0))
    by_words, by_embedding = words @ words.T - 2 * np.eye(len(words)), centred @ centred.T
    chosen = by_embedding[np.arange(len(words)), by_words.argmax(axis=1)]
    return float(np.mean((by_embedding > chosen[:, None]).sum(axis=1) <= _NEIGHBOURS))
