"""The log-odds of `neglabel`, with negative words chosen by the trusted images instead of by their names."""

from typing import Self

import numpy as np

from gric_ray.detectors.neglabel import NegLabel
from gric_ray.fitting.evidence import Evidence
from gric_ray.fitting.rows import Array

MOST_WINS = 0.01


class NegativeWords(NegLabel):
    """A word is negative unless it beats every ID prompt, plain or informative, on over 1% of trusted images."""

    @classmethod
    def fit(cls, evidence: Evidence) -> Self:
        prompts = np.concatenate([evidence.plain, evidence.informative])
        cosines = evidence.word_cosines
        images = evidence.sample.features[: len(cosines)]
        wins = (cosines > (images @ prompts.T).max(axis=1, keepdims=True)).sum(axis=0)
        # A fold may win as often as the whole, or rounding would give it fewer words, and lower scores.
        most = MOST_WINS * len((evidence.whole or evidence).word_cosines)
        # Where the names describe the images badly most words win often; the least likely tenth then stays.
        return cls(prompts, evidence.lexicon[wins <= max(most, np.quantile(wins, 0.1))])

    def score(self, h: Array) -> Array:
        return self.log_odds(h)
