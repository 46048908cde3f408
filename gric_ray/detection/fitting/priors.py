"""What a fit knows apart from the trusted images: the model's head, and the text embeddings of prompts and words."""

from dataclasses import dataclass
from enum import Enum

import numpy as np
from scipy.special import logsumexp

from gric_ray.data.rows import Array, l2_normalise


@dataclass(frozen=True)
class Head:
    """The linear map from features to logits."""

    weight: Array  # (classes, d)
    bias: Array  # (classes,)

    def logits(self, h: Array) -> Array:
        return h @ self.weight.T + self.bias

    def log_partition(self, h: Array) -> Array:
        """Return the logsumexp of each row's logits, which is the negative energy."""
        return logsumexp(self.logits(h), axis=1)


class Need(Enum):
    """An input that a detector can declare that it needs. The value completes the message "X needs ..."."""

    NAMES = "class names and an image-text model"
    TWO_NAMES = "two or more class names and an image-text model"
    HEAD = "class names and an image-text model, or an image classifier"
    TWO_LOGITS = "two or more class names and an image-text model, or an image classifier"
    LEXICON = "a lexicon and an image-text model"
    LABELS = "trusted images of two or more labels"
    PIXELS = "images, not stored embeddings"
    PATCHES = "a transformers model with a fixed input size"


@dataclass(frozen=True, kw_only=True)
class Priors:
    """The inputs to a fit that come from the model rather than from the trusted images.

    `plain` and `informative` embed the class prompts, and `lexicon` a list of general words; all have unit length.
    `labels` names the rows of the prompts, or of a classifier's head.
    """

    unit_length: bool = True
    labels: tuple[str, ...] = ()
    head: Head | None = None
    plain: Array | None = None
    informative: Array | None = None
    lexicon: Array | None = None
    superclasses: tuple[str, ...] = ()
    has_pixels: bool = False
    has_patches: bool = False

    def prepare(self, embeddings: Array) -> Array:
        """Convert stored embeddings to the features `h` of the detectors' formulas."""
        return prepare(embeddings, unit_length=self.unit_length)

    def met_needs(self, label_count: int) -> set[Need]:
        """Return the needs that are met, given how many distinct labels the trusted set has."""
        names = 0 if self.plain is None else len(self.plain)
        logits = 0 if self.head is None else len(self.head.bias)
        met = {
            Need.NAMES: names >= 1,
            Need.TWO_NAMES: names >= 2,
            Need.HEAD: logits >= 1,
            Need.TWO_LOGITS: logits >= 2,
            Need.LEXICON: self.lexicon is not None,
            Need.LABELS: label_count >= 2,
            Need.PIXELS: self.has_pixels,
            Need.PATCHES: self.has_patches,
        }
        return {need for need, holds in met.items() if holds}


def prepare(embeddings: Array, *, unit_length: bool) -> Array:
    """Convert stored embeddings to float64 features, optionally of unit length."""
    return l2_normalise(embeddings) if unit_length else np.asarray(embeddings, dtype=np.float64)


def text_head(prompts: Array, logit_scale: float) -> Head:
    """Build the zero-shot classifier whose logits are the scaled cosines to the prompts."""
    return Head(logit_scale * prompts, np.zeros(len(prompts)))
