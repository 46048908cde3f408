"""What is settled about a fit before it runs: which classes stay, what the model knows of them, and the detectors."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from scipy.special import bdtrc

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.rows import Batch
from gric_ray.data.sources.base import LabelCounts
from gric_ray.data.vocabulary.classes import Vocabulary
from gric_ray.detection.detector import Detector
from gric_ray.detection.methods import choose
from gric_ray.engine.encode.model import describe_model, fit_setup_for
from gric_ray.jobs.model_choice import ModelChoice
from gric_ray.jobs.sets import labels_of
from gric_ray.models.fit_setup import FitSetup, fit_setup_for_unknown_model
from gric_ray.results.folder import ID, ID_TEST
from gric_ray.settings import NONE, Settings

Keeps = Mapping[str, frozenset[str] | None]


def check_labels(counts_by_set: Mapping[str, LabelCounts], vocabulary: Vocabulary, settings: Settings) -> Keeps:
    """The labels that each of these sets keeps. Refuses one that the class list lacks."""
    keeps = {}
    for name, label_counts in counts_by_set.items():
        labels = labels_of(label_counts, None, ignore_labels=settings.ignore_labels)
        keep = keeps[name] = vocabulary.kept(name, labels, label_counts.names)
        vocabulary.check(name, labels if keep is None else keep, label_counts.names)
    return keeps


def prepare_fit(
    trusted: LabelCounts,
    stored: EmbeddingFiles | None,
    keep: frozenset[str] | None,
    vocabulary: Vocabulary,
    spec: EncoderSpec | None,
    choice: ModelChoice,
    settings: Settings,
    *,
    has_pixels: bool,
) -> FitSetup:
    """Encodes the prompts, and refuses a detector that the inputs cannot serve."""
    labels = labels_of(trusted, keep, ignore_labels=settings.ignore_labels)
    prompts, fit_setup = vocabulary.prompts(labels, trusted.names), FitSetup()
    if spec and (prompts or choice.model or not spec.has_text):
        model = choice.model or describe_model(settings, choice.recorded)
        fit_setup = fit_setup_for(model, vocabulary, labels, prompts, settings)
    elif stored and settings.model != NONE:
        first = replace(stored, parts=stored.parts[:1], keep=None).read()
        fit_setup = fit_setup_for_unknown_model(
            next(first, (Batch.of(np.zeros((0, 0))), []))[0].features, vocabulary.lexicon, settings
        )
    priors = replace(fit_setup.priors, has_pixels=has_pixels)
    choose(settings.detectors, priors.met_needs(len(labels)))
    return replace(fit_setup, spec=spec, priors=priors)


def notes_on_labels(counts_by_set: Mapping[str, LabelCounts], keeps: Keeps, settings: Settings) -> Iterator[str]:
    labels = {
        name: labels_of(counts_by_set[name], keep, ignore_labels=settings.ignore_labels) for name, keep in keeps.items()
    }
    if labels[ID] and (new := labels.get(ID_TEST, set()) - labels[ID]):
        yield f"The set id_test has {len(new)} labels that the set id lacks, such as {min(new)!r}."


def notes_on_classes(detector: Detector) -> Iterator[str]:
    """Names the classes whose false alarms are beyond chance, allowing for how many classes there are."""
    rate, by_class = detector.false_alarm_rate, detector.false_alarms_by_class()
    high = {label: k / n for label, (n, k) in by_class.items() if k and bdtrc(k - 1, n, rate) < 0.05 / len(by_class)}
    if high:
        worst = ", ".join(f"{label!r} {high[label]:.0%}" for label in sorted(high, key=lambda c: -high[c])[:3])
        yield f"The false-alarm rate of {100 * rate:g}% is an average over classes. Some get more: {worst}."
