"""Checks and prepares a fit before it runs: which classes stay, their prompts, and the detectors' needs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from scipy.special import bdtrc

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import UNLABELLED, Batch
from gric_ray.data.sources.base import LabelCounts
from gric_ray.data.sources.discovery import DiscoveredSet
from gric_ray.data.vocabulary.classes import Vocabulary
from gric_ray.detection.detector import Detector
from gric_ray.detection.methods import choose
from gric_ray.engine.encode.model import fit_setup_for
from gric_ray.jobs.context import JobContext
from gric_ray.jobs.encoding import KeptLabels
from gric_ray.jobs.model_choice import check_sets, trusted_spec
from gric_ray.models.choice import describe_model
from gric_ray.models.fit_setup import FitSetup, fit_setup_for_unknown_model
from gric_ray.results.layout import ID, ID_TEST
from gric_ray.settings import NONE, Settings
from gric_ray.wording import counted


def check_labels(counts_by_set: Mapping[str, LabelCounts], vocabulary: Vocabulary, settings: Settings) -> KeptLabels:
    """Return the labels that each of these sets keeps, and refuse one that the class list lacks."""
    kept_labels = {}
    for name, label_counts in counts_by_set.items():
        labels = _labels_of(label_counts, None, settings)
        keep = kept_labels[name] = vocabulary.kept(name, labels, label_counts.names)
        vocabulary.check(name, labels if keep is None else keep, label_counts.names)
    return kept_labels


def model_of_fit(
    job: JobContext, trusted: DiscoveredSet, counts: LabelCounts, keep: frozenset[str] | None, vocabulary: Vocabulary
) -> tuple[EncoderSpec | None, int]:
    """Return the model of a fit on `trusted`, and its dimensions. Refuses any set of the job that does not suit it."""
    has_names = vocabulary.has_names(_labels_of(counts, keep, job.settings), counts.names)
    spec, note = trusted_spec(trusted, job.choice, job.encoding, job.settings, has_names=has_names)
    dimensions = spec.dimensions if spec else trusted.stored.dimensions if trusted.stored else 0
    job.note(note, *check_sets(job.found, job.encoding, spec, dimensions))
    return spec, dimensions


def prepare_fit(
    job: JobContext,
    trusted: DiscoveredSet,
    keep: frozenset[str] | None,
    vocabulary: Vocabulary,
    spec: EncoderSpec | None,
    counts: LabelCounts,
    *,
    has_pixels: bool,
) -> FitSetup:
    """Encode the prompts, and refuse a detector whose needs the inputs do not meet."""
    settings, choice, stored = job.settings, job.choice, trusted.stored
    labels = _labels_of(counts, keep, settings)
    prompts, setup = vocabulary.prompts(labels, counts.names), FitSetup()
    if spec and (prompts or choice.model or not spec.has_text):
        model = choice.model or describe_model(settings, choice.recorded)
        setup = fit_setup_for(model, vocabulary, labels, prompts, settings)
    elif stored and settings.model != NONE:
        batches = (batch for batch, _ in replace(stored, parts=stored.parts[:1], keep=None).read())
        sample = next(batches, Batch.of(np.zeros((0, 0)))).features
        setup = fit_setup_for_unknown_model(sample, vocabulary.lexicon, settings)
    priors = replace(setup.priors, has_pixels=has_pixels)
    choose(settings.detectors, priors.met_needs(len(labels)))
    job.note(*vocabulary.notes)
    return replace(setup, spec=spec, priors=priors)


def notes_on_labels(counts_by_set: Mapping[str, LabelCounts], kept: KeptLabels, settings: Settings) -> Iterator[str]:
    labels = {name: _labels_of(counts_by_set[name], keep, settings) for name, keep in kept.items()}
    if labels[ID] and (new := labels.get(ID_TEST, set()) - labels[ID]):
        yield f"The set id_test has {counted(len(new), 'label')} that the set id lacks, such as {min(new)!r}."


def notes_on_classes(detector: Detector) -> Iterator[str]:
    """Name the classes whose false alarms are beyond chance, allowing for how many classes there are."""
    rate, by_class = detector.false_alarm_rate, detector.false_alarms_by_class()
    high = {label: k / n for label, (n, k) in by_class.items() if k and bdtrc(k - 1, n, rate) < 0.05 / len(by_class)}
    if high:
        worst = ", ".join(f"{label!r} {high[label]:.0%}" for label in sorted(high, key=lambda c: -high[c])[:3])
        yield f"The false-alarm rate of {100 * rate:g}% is an average over classes. Some get more: {worst}."


def _labels_of(label_counts: LabelCounts, keep: frozenset[str] | None, settings: Settings) -> set[str]:
    labels = set() if settings.ignore_labels else set(label_counts.labels) - {UNLABELLED}
    return labels if keep is None else labels & keep
