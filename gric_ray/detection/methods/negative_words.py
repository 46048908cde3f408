"""The log-odds of `neglabel`, with negative words chosen by the trusted images instead of by their names."""

from typing import Self

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.methods.neglabel import NegLabel

MOST_WINS = 0.01


class NegativeWords(NegLabel):
    """A word is negative unless it beats every ID prompt, plain or informative, on over 1% of trusted images."""

    name = "negative_words"

    @classmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        prompts = np.concatenate([fit_inputs.plain, fit_inputs.informative])
        cosines = fit_inputs.word_cosines
        images = fit_inputs.sample.features[: len(cosines)]
        wins = (cosines > (images @ prompts.T).max(axis=1, keepdims=True)).sum(axis=0)
        # A fold may win as often as the whole, or rounding would give it fewer words, and lower scores.
        most = MOST_WINS * len((fit_inputs.whole or fit_inputs).word_cosines)
        # Where the names describe the images badly most words win often; the least likely tenth then stays.
        return cls(prompts, fit_inputs.lexicon[wins <= max(most, np.quantile(wins, 0.1))])

    def score(self, h: Array) -> Array:
        return self.log_odds(h)
