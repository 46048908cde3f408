"""What is settled about a fit before it runs: which classes stay, what the model knows of them, and the detectors."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from scipy.special import bdtrc

from gric_ray.detector import Detector
from gric_ray.detectors import choose
from gric_ray.embeddings.spec import EncoderSpec
from gric_ray.embeddings.stored import EmbeddingFiles
from gric_ray.encoders.briefing import Briefing, brief_unrecorded
from gric_ray.fitting.rows import Batch
from gric_ray.job.provenance import ModelChoice
from gric_ray.job.sets import labels_of
from gric_ray.pipeline.model import brief_fit, describe_model
from gric_ray.settings import NONE, Settings
from gric_ray.sources.base import Census
from gric_ray.storage.output import ID, ID_TEST
from gric_ray.vocabulary.classes import Vocabulary

Keeps = Mapping[str, frozenset[str] | None]


def check_labels(censuses: Mapping[str, Census], vocabulary: Vocabulary, settings: Settings) -> Keeps:
    """The labels that each of these sets keeps. Refuses one that the class list lacks."""
    keeps = {}
    for name, census in censuses.items():
        labels = labels_of(census, None, ignore_labels=settings.ignore_labels)
        keep = keeps[name] = vocabulary.kept(name, labels, census.names)
        vocabulary.check(name, labels if keep is None else keep, census.names)
    return keeps


def prepare_fit(
    trusted: Census,
    stored: EmbeddingFiles | None,
    keep: frozenset[str] | None,
    vocabulary: Vocabulary,
    spec: EncoderSpec | None,
    choice: ModelChoice,
    settings: Settings,
    *,
    has_pixels: bool,
) -> Briefing:
    """Encodes the prompts, and refuses a detector that the inputs cannot serve."""
    labels = labels_of(trusted, keep, ignore_labels=settings.ignore_labels)
    prompts, briefing = vocabulary.prompts(labels, trusted.names), Briefing()
    if spec and (prompts or choice.model or not spec.has_text):
        model = choice.model or describe_model(settings, choice.recorded)
        briefing = brief_fit(model, vocabulary, labels, prompts, settings)
    elif stored and settings.model != NONE:
        first = replace(stored, parts=stored.parts[:1], keep=None).read()
        briefing = brief_unrecorded(
            next(first, (Batch.of(np.zeros((0, 0))), []))[0].features, vocabulary.lexicon, settings
        )
    knowledge = replace(briefing.knowledge, has_pixels=has_pixels)
    choose(settings.detectors, knowledge.met_needs(len(labels)))
    return replace(briefing, spec=spec, knowledge=knowledge)


def notes_on_labels(censuses: Mapping[str, Census], keeps: Keeps, settings: Settings) -> Iterator[str]:
    labels = {
        name: labels_of(censuses[name], keep, ignore_labels=settings.ignore_labels) for name, keep in keeps.items()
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
