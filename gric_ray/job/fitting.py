"""What is settled about a fit before it runs: which classes stay, what the model knows of them, and the detectors."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from gric_ray.detectors import choose
from gric_ray.embeddings.spec import EncoderSpec
from gric_ray.encoders.briefing import Briefing
from gric_ray.job.provenance import ModelChoice
from gric_ray.job.sets import labels_of
from gric_ray.pipeline.model import brief_fit, describe_model
from gric_ray.settings import Settings
from gric_ray.sources.base import Census
from gric_ray.storage.output import ID, ID_TEST, TRUSTED
from gric_ray.vocabulary.classes import Vocabulary

Keeps = Mapping[str, frozenset[str] | None]


def check_labels(censuses: Mapping[str, Census], vocabulary: Vocabulary, settings: Settings) -> Keeps:
    """The labels that each trusted set keeps. Refuses one that the class list lacks."""
    keeps = {}
    for name in filter(censuses.__contains__, TRUSTED):
        census = censuses[name]
        labels = labels_of(census, None, ignore_labels=settings.ignore_labels)
        keep = keeps[name] = vocabulary.kept(name, labels, census.names)
        vocabulary.check(name, labels if keep is None else keep, census.names)
    return keeps


def prepare_fit(
    trusted: Census,
    keep: frozenset[str] | None,
    vocabulary: Vocabulary,
    spec: EncoderSpec | None,
    choice: ModelChoice,
    settings: Settings,
    *,
    encodes: bool,
    has_pixels: bool,
) -> Briefing:
    """Encodes the prompts, and refuses a detector that the inputs cannot serve."""
    labels = labels_of(trusted, keep, ignore_labels=settings.ignore_labels)
    prompts, briefing = vocabulary.prompts(labels, trusted.names), Briefing()
    if spec and (prompts or encodes or not spec.has_text):
        model = choice.model or describe_model(settings, choice.recorded)
        briefing = brief_fit(model, vocabulary, labels, prompts, settings)
    knowledge = replace(briefing.knowledge, has_pixels=has_pixels)
    choose(settings.detectors, knowledge.met_needs(len(labels)))
    return replace(briefing, spec=spec, knowledge=knowledge)


def notes_on_labels(censuses: Mapping[str, Census], keeps: Keeps, settings: Settings) -> Iterator[str]:
    labels = {
        name: labels_of(censuses[name], keep, ignore_labels=settings.ignore_labels) for name, keep in keeps.items()
    }
    if labels[ID] and (new := labels.get(ID_TEST, set()) - labels[ID]):
        yield f"The set id_test has {len(new)} labels that the set id lacks, such as {min(new)!r}."
