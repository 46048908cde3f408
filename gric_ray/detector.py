"""A fitted detector: everything needed to score new embeddings, and nothing that needs Ray or a model."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from gric_ray import files
from gric_ray.decoding.preprocessing import Preprocessing
from gric_ray.detectors import METHODS, Method, needs_pixels
from gric_ray.detectors.mahalanobis import MahalanobisLog
from gric_ray.detectors.masked import Masked
from gric_ray.embeddings.spec import EncoderSpec
from gric_ray.errors import InputError, first_line
from gric_ray.files import records
from gric_ray.fitting.calibration import p_values
from gric_ray.fitting.features import Features, Operand
from gric_ray.fitting.knowledge import Head, prepare
from gric_ray.fitting.mask import Mask
from gric_ray.fitting.rows import Array
from gric_ray.vocabulary.prompts import Prompt

FORMAT = 1  # of detector.json

# Keeps the (rows, words) matrices of one step near the processor's cache.
_STEP_ROWS = 512


@dataclass(frozen=True)
class Labeller:
    """Predicts the label with the largest logit."""

    labels: tuple[str, ...]
    head: Head

    @cached_property
    def _weight(self) -> Operand:
        return Operand.of(self.head.weight)

    def predict(self, h: Array) -> Array:
        return self.predict_shared(Features(h))

    def predict_shared(self, features: Features) -> Array:
        logits = features.dots(self._weight) + self.head.bias
        return np.array(self.labels, dtype=object)[logits.argmax(axis=1)]


@dataclass(frozen=True)
class Lexicon:
    """The class names and then the lexicon's words, with their text embeddings. They name groups in the report."""

    words: tuple[str, ...]
    embeddings: Array  # (words, d) float16


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Detector:
    """The first of `methods` gives the verdict. `calibration` holds each method's sorted calibration scores."""

    methods: dict[str, Method]
    calibration: dict[str, Array]
    false_alarm_rate: float
    mask: Mask
    unit_length: bool
    fit_count: int
    labeller: Labeller | None = None
    encoder: EncoderSpec | None = None
    prompts: tuple[Prompt, ...] = ()
    lexicon: Lexicon | None = None

    @property
    def verdict(self) -> str:
        """The name of the method behind `ood_score`, `p_value` and `is_ood`."""
        return next(iter(self.methods))

    @property
    def dimensions(self) -> int:
        return len(self.mask.spectrum)

    def __repr__(self) -> str:
        return f"Detector({', '.join(self.methods)}; {self.dimensions} dimensions; fitted on {self.fit_count} images)"

    def score(self, embeddings: ArrayLike, *, pixel_scores: Mapping[str, Array] | None = None) -> pa.Table:
        """Score (n, d) embeddings: predicted_label, ood_score, p_value, is_ood and a score_NAME for each method.

        Methods that go back to the pixels (odin) take their scores from `pixel_scores`, or are left out.
        """
        vectors = np.asarray(embeddings)
        if vectors.ndim != 2 or vectors.shape[1] != self.dimensions:
            raise InputError(f"the detector takes embeddings of shape (n, {self.dimensions}), not {vectors.shape}")
        if not np.isfinite(vectors).all():
            raise InputError("the embeddings hold NaN or infinity")
        labelling = {"predicted_label": self.labeller.predict_shared} if self.labeller else {}
        scores = self._apply(self._scorers | labelling, vectors) | dict(pixel_scores or {})
        if self.verdict not in scores:
            raise InputError(f"{self.verdict} gives this detector's verdict and needs images, not embeddings")
        p = p_values(scores[self.verdict], self.calibration[self.verdict])
        verdicts = {
            "predicted_label": pa.array(scores.get("predicted_label", [None] * len(p)), pa.string()),
            "ood_score": scores[self.verdict],
            "p_value": p,
            "is_ood": p <= self.false_alarm_rate,
        }
        return pa.table(verdicts | {f"score_{name}": scores[name] for name in self.methods if name in scores})

    def method_scores(self, embeddings: Array) -> dict[str, Array]:
        """The raw scores of every method that works from embeddings."""
        return self._apply(self._scorers, embeddings)

    @property
    def _scorers(self) -> dict[str, Callable[[Features], Array]]:
        return {name: method.score_shared for name, method in self.methods.items() if not needs_pixels(name)}

    def _apply(self, functions: Mapping[str, Callable[[Features], Array]], embeddings: Array) -> dict[str, Array]:
        steps = []
        for start in range(0, max(len(embeddings), 1), _STEP_ROWS):
            features = Features(prepare(embeddings[start : start + _STEP_ROWS], unit_length=self.unit_length))
            steps.append({name: function(features) for name, function in functions.items()})
        return {name: np.concatenate([step[name] for step in steps]) for name in functions}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write JSON and safetensors to a local folder or an fsspec URL."""
        mask = {"k": self.mask.k, "mask": self.mask.coordinates.tolist()}
        records.save(f"{files.locate(folder)}/detector.json", "detector", self, mask, FORMAT)

    @staticmethod
    def load(folder: str | os.PathLike[str]) -> "Detector":
        """Open a saved detector, given its own folder or the output folder of the job that fitted it."""
        given = files.locate(folder).removesuffix("/detector.json")
        for root in (given, f"{given}/detector"):
            if record := records.read_json(f"{root}/detector.json", FORMAT):
                break
        else:
            raise InputError(f"no detector in {given}: it has no detector.json")
        try:
            detector: Detector = records.load(root, record, "detector", (*_PARTS, *METHODS.values()))
        except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"the detector in {root} is damaged, or needs a newer gric-ray: {first_line(error)}"
            ) from error
        return detector


_PARTS = (Detector, Labeller, Lexicon, EncoderSpec, Preprocessing, Head, Mask, Prompt, Masked, MahalanobisLog)
