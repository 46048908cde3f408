"""Says how far the search for wrong labels can be trusted: how well the labels can be predicted, and where not."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import expit, logit

from gric_ray.wording import counted

WEAK_BELOW = 0.85
_MAX_CONFUSIONS, _SHOWN = 10_000, 3
_SCORE_STEP = 0.25


@dataclass(frozen=True)
class Confusion:
    """`images` of the `of` that have this `label` were predicted to be of the class `predicted`."""

    label: str
    predicted: str
    images: int
    of: int


@dataclass(frozen=True)
class LabelReport:
    """How well one set's labels agree with predictions from models that did not see the image."""

    checked: int  # labelled images, less duplicates and bad pictures
    accuracy: float
    chance_accuracy: float  # of always predicting the largest class
    wrong_estimate: int  # the number of wrong labels, if each is a slip to a random class
    confusions: tuple[Confusion, ...]  # the commonest
    wrong_estimate_high: int = 0  # the number of wrong labels, if the model is right wherever it is confident

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        nested: dict[str, Any] = {"confusions": tuple(Confusion(**entry) for entry in data["confusions"])}
        return cls(**data | nested)

    @property
    def is_weak(self) -> bool:
        """Whether the model is wrong so often that most wrong labels hide among its own mistakes."""
        return self.accuracy < max(WEAK_BELOW, (1 + self.chance_accuracy) / 2)

    def sentences(self) -> list[str]:
        """Put the report in words, for the terminal and the report page."""
        said = [
            f"Out-of-fold predictions match {self.accuracy:.0%} of {counted(self.checked, 'label')} "
            f"(always guessing the largest class: {self.chance_accuracy:.0%})."
        ]
        if self.wrong_estimate_high > self.wrong_estimate:
            said.append(
                f"The audit estimates {self.wrong_estimate:,} to {counted(self.wrong_estimate_high, 'wrong label')}: "
                "the low figure counts random slips, and the high one also mix-ups of classes that look alike."
            )
        else:
            said.append(f"The audit estimates {counted(self.wrong_estimate, 'wrong label')}.")
        if self.is_weak:
            said.append(
                "The check for wrong labels is weak: it misses many, and some labels that it flags are right. "
                "It needs a model that tells these classes apart; --model auto, with a new --out, looks for one."
            )
        if self.confusions:
            pairs = (f"{c.label} taken for {c.predicted} ({c.images:,} of {c.of:,})" for c in self.confusions)
            said.append(f"Most confused: {', '.join(pairs)}.")
        return said


@dataclass(frozen=True)
class PredictionCounts:
    """The mergeable counts behind a `LabelReport`."""

    labels: Counter[str] = field(default_factory=Counter)
    right: int = 0
    confusions: Counter[tuple[str, str]] = field(default_factory=Counter)
    scores: Counter[float] = field(default_factory=Counter)  # a histogram of label_score
    confident: Counter[bool] = field(default_factory=Counter)  # confident predictions, by whether the label agrees

    @classmethod
    def of(cls, findings: pa.Table, is_confident: pa.ChunkedArray) -> Self:
        """Count the images whose label was checked. Copies count once, and bad pictures not at all."""
        is_sound = pc.and_not(pc.equal(pc.list_value_length(findings["quality"]), 0), findings["is_duplicate"])
        rows = findings.select(["label", "suggested_label", "label_score"]).append_column("is_confident", is_confident)
        rows = rows.filter(is_sound).drop_null()
        confident = Counter(pc.equal(rows["label"], rows["suggested_label"]).filter(rows["is_confident"]).to_pylist())
        pairs = Counter(zip(rows["label"].to_pylist(), rows["suggested_label"].to_pylist(), strict=True))
        confusions = Counter({(given, said): count for (given, said), count in pairs.items() if given != said})
        scores = np.round(rows["label_score"].to_numpy().clip(-30, 30) / _SCORE_STEP) * _SCORE_STEP
        labels = Counter(rows["label"].to_pylist())
        return cls(labels, len(rows) - confusions.total(), confusions, Counter(scores.tolist()), confident)

    def __add__(self, other: "PredictionCounts") -> "PredictionCounts":
        confusions = Counter(dict((self.confusions + other.confusions).most_common(_MAX_CONFUSIONS)))
        scores, confident = self.scores + other.scores, self.confident + other.confident
        return PredictionCounts(self.labels + other.labels, self.right + other.right, confusions, scores, confident)

    def report(self, assumed_error_rate: float) -> LabelReport | None:
        """Summarise the counts, or return None if no label was checked. The label scores assumed that error rate."""
        if not (checked := self.labels.total()):
            return None
        commonest = sorted(self.confusions.items(), key=lambda entry: (-entry[1], entry[0]))[:_SHOWN]
        low = self._error_rate(assumed_error_rate)
        high = max(low, self.confident[False] / max(self.confident.total(), 1))
        return LabelReport(
            checked,
            self.right / checked,
            max(self.labels.values()) / checked,
            round(checked * low),
            tuple(Confusion(*pair, count, self.labels[pair[0]]) for pair, count in commonest if count > 1),
            round(checked * high),
        )

    def _error_rate(self, assumed: float) -> float:
        """Find the share of wrong labels that best explains the label scores, by expectation-maximisation."""
        evidence, counts, rate = np.array(list(self.scores)) - logit(assumed), list(self.scores.values()), assumed
        for _ in range(100):
            rate = float(np.average(expit(evidence + logit(rate)), weights=counts))
        return rate
