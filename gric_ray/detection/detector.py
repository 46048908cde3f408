"""The fitted detector, which scores new embeddings and can be saved and loaded. It needs neither Ray nor a model."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import Array, Batch, Rows
from gric_ray.data.vocabulary.prompts import Prompt
from gric_ray.detection.fitting.calibration import p_values
from gric_ray.detection.fitting.features import Features, Operand
from gric_ray.detection.fitting.held_out import ClassScores
from gric_ray.detection.fitting.mask import Mask
from gric_ray.detection.fitting.priors import Head, prepare
from gric_ray.detection.methods import Method, needs_pixels
from gric_ray.detection.methods.registry import find_classes
from gric_ray.detection.stored_types import stored_types
from gric_ray.detection.verdicts.adaptation import Adaptation
from gric_ray.detection.verdicts.changes import FileSample
from gric_ray.detection.verdicts.false_discovery import PValueCounts, Rule
from gric_ray.detection.verdicts.reference import Reference
from gric_ray.detection.verdicts.whole_set import Verdict
from gric_ray.errors import InputError, first_line
from gric_ray.io import files, serialisation
from gric_ray.settings import Settings

# The version of detector.json. Format 1 lacks some methods, and the fields that are marked as added.
FORMAT = 2

# Small enough that the (rows, words) matrices of one batch stay near the processor's cache.
_BATCH_ROWS = 512


@dataclass(frozen=True)
class Labeller:
    """Predicts each image's class, as the label with the largest logit."""

    labels: tuple[str, ...]
    head: Head

    @cached_property
    def _weight(self) -> Operand:
        return Operand.of(self.head.weight)

    def predict(self, h: Array) -> Array:
        """Predict the labels of (n, d) features."""
        return self.predict_shared(Features(h))

    def predict_shared(self, features: Features) -> Array:
        """Predict labels, reusing any matrix product that a method has computed from this batch."""
        logits = features.dots(self._weight) + self.head.bias
        return np.array(self.labels, dtype=object)[logits.argmax(axis=1)]


@dataclass(frozen=True)
class Lexicon:
    """The vocabulary that names groups of images in the report.

    It holds the class names and then the lexicon's words, with their text embeddings.
    """

    words: tuple[str, ...]
    embeddings: Array  # (words, d) float16


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Detector:
    """Scores embeddings for being out of distribution, and flags them at a calibrated false-alarm rate.

    It holds one or more fitted `methods`. The first one decides what is flagged (see `verdict`). `calibration` holds
    each method's sorted scores on held-out trusted images.
    """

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
    class_scores: ClassScores | None = serialisation.added_field(None)
    reference: Reference | None = serialisation.added_field(None)
    trusted_files: FileSample | None = serialisation.added_field(None)  # what a verdict's `changes` compares with

    @property
    def verdict(self) -> str:
        """The name of the method behind `ood_score`, `p_value` and `is_ood`."""
        return next(iter(self.methods))

    @property
    def dimensions(self) -> int:
        """The length of the embeddings that this detector takes."""
        return len(self.mask.spectrum)

    def __repr__(self) -> str:
        return f"Detector({', '.join(self.methods)}; {self.dimensions} dimensions; fitted on {self.fit_count} images)"

    def score(self, embeddings: ArrayLike, *, pixel_scores: Mapping[str, Array] | None = None) -> pa.Table:
        """Score (n, d) embeddings, each one independently.

        The table has predicted_label, ood_score, p_value, is_ood and a score_NAME column for each method. Methods that
        need the pixels (such as odin and patch_knn) take their scores from `pixel_scores`, or are left out.
        """
        vectors = np.asarray(embeddings)
        if vectors.ndim != 2 or vectors.shape[1] != self.dimensions:
            raise InputError(f"the detector takes embeddings of shape (n, {self.dimensions}), not {vectors.shape}")
        if not np.isfinite(vectors).all():
            raise InputError("the embeddings contain NaN or infinity")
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

    def judge(
        self, embeddings: ArrayLike, *, adapt: bool = False, false_discovery_rate: float | None = None
    ) -> tuple[pa.Table, Verdict]:
        """Score embeddings as one set, and test whether the set as a whole is abnormal.

        Returns the columns of `score` plus `q_value`, and the verdict on the set.
        """
        vectors, table = np.asarray(embeddings), self.score(embeddings)
        if not len(table):
            raise InputError("a verdict needs at least one image")
        unadapted_counts = PValueCounts.of(table["p_value"].to_numpy())
        if adapt and (adaptation := self.adaptation(Batch.of(vectors))):
            table = self.adapted(table, vectors, adaptation)
        rule = Rule(self.false_alarm_rate, Settings(false_discovery_rate=false_discovery_rate).false_discovery_rate)
        counts = PValueCounts.of(table["p_value"].to_numpy())
        table, cutoff = rule.applied(table, counts), rule.cut(counts)
        return table, Verdict.of(
            unadapted_counts, len(self.calibration[self.verdict]), flagged=counts.up_to(cutoff), cut=cutoff
        )

    def false_alarms_by_class(self) -> dict[str, tuple[int, int]]:
        """Count, for each label, the calibration images and how many of them would be flagged."""
        scores = self.class_scores
        return scores.flagged(self.calibration[self.verdict], self.false_alarm_rate) if scores else {}

    def require_adaptable(self) -> Reference:
        """Return the calibration images that `--adapt` needs, or raise an error if this detector cannot adapt."""
        if needs_pixels(self.verdict):
            raise InputError(f"--adapt works from embeddings, and {self.verdict} gives this detector's verdict")
        if self.reference is None:
            raise InputError("--adapt needs a detector that keeps its calibration images; fit this one again")
        return self.reference

    def adaptation(self, rows: Rows) -> Adaptation | None:
        """Learn the `--adapt` score adjustment from one set.

        Returns None if its strays are too few or of too many kinds, since adapting would then only add noise.
        """
        main = replace(self, methods={self.verdict: self.methods[self.verdict]}, lexicon=None, reference=None)
        return Adaptation.to(self.require_adaptable(), rows, lambda vectors: main.method_scores(vectors)[main.verdict])

    def adapted(self, scores: pa.Table, embeddings: Array, adaptation: Adaptation) -> pa.Table:
        """Apply an adaptation to a table from `score`, replacing `ood_score`, `p_value` and `is_ood`."""
        adapted = adaptation(embeddings, scores["ood_score"].to_numpy())
        p = p_values(adapted, adaptation.calibration)
        for name, column in {"ood_score": adapted, "p_value": p, "is_ood": p <= self.false_alarm_rate}.items():
            scores = scores.set_column(scores.column_names.index(name), name, pa.array(column))
        return scores

    def method_scores(self, embeddings: Array) -> dict[str, Array]:
        """Compute the raw scores of every method that works from embeddings."""
        return self._apply(self._scorers, embeddings)

    @property
    def _scorers(self) -> dict[str, Callable[[Features], Array]]:
        return {name: method.score_shared for name, method in self.methods.items() if not needs_pixels(name)}

    def _apply(self, functions: Mapping[str, Callable[[Features], Array]], embeddings: Array) -> dict[str, Array]:
        """Run several functions on the embeddings batch by batch, so that they share matrix products."""
        batches = []
        for start in range(0, max(len(embeddings), 1), _BATCH_ROWS):
            features = Features(prepare(embeddings[start : start + _BATCH_ROWS], unit_length=self.unit_length))
            batches.append({name: function(features) for name, function in functions.items()})
        return {name: np.concatenate([batch[name] for batch in batches]) for name in functions}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Save the detector as JSON and safetensors, to a local folder or an fsspec URL."""
        mask = {"k": self.mask.k, "mask": self.mask.coordinates.tolist()}
        serialisation.save(f"{files.normalise_path(folder)}/detector.json", "detector", self, mask, FORMAT)

    @staticmethod
    def load(folder: str | os.PathLike[str]) -> "Detector":
        """Open a saved detector, given its own folder or the output folder of the job that fitted it."""
        given = files.normalise_path(folder).removesuffix("/detector.json")
        for root in (given, f"{given}/detector"):
            if record := serialisation.read_json(f"{root}/detector.json", FORMAT):
                break
        else:
            raise InputError(f"no detector in {given}: it has no detector.json")
        try:
            detector: Detector = serialisation.load(root, record, "detector", STORED_TYPES.values())
        except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"the detector in {root} is damaged, or needs a newer gric-ray: {first_line(error)}"
            ) from error
        return detector


# Built on import, so that a clash of stored names fails before any detector is saved.
STORED_TYPES = stored_types([Detector, *find_classes()])
