"""A variant of `neglabel` that chooses its negative words from the trusted images instead of the class names."""

from typing import Self

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.methods.neglabel import NegLabel

MAX_WIN_SHARE = 0.01


class NegativeWords(NegLabel):
    """Scores by the log-odds of `neglabel`, with negative words that rarely match a trusted image.

    A word is negative unless it beats every class prompt, plain or informative, on over 1% of trusted images.
    """

    name = "negative_words"

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        prompts = np.concatenate([fit_inputs.plain, fit_inputs.informative])
        cosines = fit_inputs.word_cosines
        images = fit_inputs.sample.features[: len(cosines)]
        wins = (cosines > (images @ prompts.T).max(axis=1, keepdims=True)).sum(axis=0)
        # A fold gets the same limit as the full sample, or rounding would give it fewer words, and lower scores.
        max_wins = MAX_WIN_SHARE * len((fit_inputs.parent or fit_inputs).word_cosines)
        # If the class names describe the images badly, most words win often. The tenth that wins least is kept then.
        return cls(prompts, fit_inputs.lexicon[wins <= max(max_wins, np.quantile(wins, 0.1))])

    def score(self, h: Array) -> Array:
        return self.log_odds(h)
