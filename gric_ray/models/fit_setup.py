"""Prepares the priors that a model contributes to a fit: a classifier's head, or prompt and lexicon embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import Array, Rows, l2_normalise
from gric_ray.data.vocabulary.class_lists import preset
from gric_ray.data.vocabulary.prompts import Prompt
from gric_ray.detection.detector import Lexicon
from gric_ray.detection.fitting.priors import Need, Priors, text_head
from gric_ray.detection.methods import is_used_by
from gric_ray.detection.training import Fit, fit_detector
from gric_ray.models.model import Model
from gric_ray.models.text import IMAGE_DIRECTION, TextCache, read_shipped_lexicon
from gric_ray.settings import DEFAULT_MODEL_DIMENSIONS, Settings

_MIN_DEFAULT_MODEL_COSINE = 0.4  # another model's embeddings give about 0, and the default's 0.6 or more


@dataclass(frozen=True)
class FitSetup:
    """Everything that a fit needs apart from the images. The default is for embeddings from an unknown model."""

    spec: EncoderSpec | None = None
    priors: Priors = field(default_factory=Priors)
    prompts: tuple[Prompt, ...] = ()
    lexicon: Lexicon | None = None

    def fit(self, rows: Rows, settings: Settings, **options: Any) -> Fit:
        """Fit a detector, and record the model, prompts and lexicon in it. `options` go to `fit_detector`."""
        fit = fit_detector(rows, self.priors, settings, **options)
        detector = replace(fit.detector, encoder=self.spec, prompts=self.prompts, lexicon=self.lexicon)
        return replace(fit, detector=detector)


def build_fit_setup(
    model: Model,
    prompts: Sequence[Prompt],
    words: Sequence[str],
    labels: set[str],
    settings: Settings,
    encode: Callable[..., Array],
) -> FitSetup:
    """Collect a model's priors, embedding the lexicon's `words` only if a requested detector uses them.

    `labels` are those of the trusted set. `encode` runs the text tower on any texts that are not cached.
    """
    spec = model.spec
    if model.logit_scale is None:
        names = _head_labels(model.labels, labels)
        priors = Priors(unit_length=model.head is None, head=model.head, labels=names)
        return FitSetup(spec, replace(priors, has_patches=model.has_patches))

    if not is_used_by(Need.LEXICON, settings.detectors):
        words = []
    prompt_texts = [p.plain for p in prompts] + [p.informative for p in prompts]
    word_texts = [settings.template.format(name=word) for word in words]
    cache = TextCache(spec, prompt_texts + word_texts)
    plain, informative = np.split(cache.embeddings(prompt_texts, encode), 2)
    lexicon = cache.embeddings(word_texts, encode, rough=True)
    priors = Priors(lexicon=lexicon if words else None, has_patches=model.has_patches)
    if prompts:
        names, head = tuple(p.label for p in prompts), text_head(plain, model.logit_scale)
        priors = replace(priors, labels=names, head=head, plain=plain, informative=informative)
        priors = replace(priors, superclasses=tuple(p.superclass or "" for p in prompts))
    named = (*(p.name for p in prompts), *words)
    kept = Lexicon(named, np.concatenate([plain, lexicon]).astype(np.float16)) if words else None
    return FitSetup(spec, priors, tuple(prompts), kept)


def fit_setup_for_unknown_model(embeddings: Array, words: Sequence[str], settings: Settings) -> FitSetup:
    """Prepare a fit for embeddings that do not record their model.

    If they look like the default model's, they get its shipped lexicon, which needs no download.
    """
    if embeddings.shape[1] != DEFAULT_MODEL_DIMENSIONS or not len(embeddings):
        return FitSetup()
    known = read_shipped_lexicon()
    texts = [settings.template.format(name=word) for word in words]
    cosine = l2_normalise(l2_normalise(embeddings).mean(axis=0, keepdims=True))[0] @ known[IMAGE_DIRECTION]
    if cosine < _MIN_DEFAULT_MODEL_COSINE or not texts or not all(map(known.__contains__, texts)):
        return FitSetup()
    lexicon = l2_normalise(np.array([known[text] for text in texts]))
    return FitSetup(priors=Priors(lexicon=lexicon), lexicon=Lexicon(tuple(words), lexicon.astype(np.float16)))


def _head_labels(names: tuple[str, ...], labels: set[str]) -> tuple[str, ...]:
    """Label a classifier's outputs the way the trusted set does: by name, by number, or by ImageNet synset."""
    namings = [names, tuple(map(str, range(len(names))))]
    if len(names) == 1000 and names[0].startswith("tench"):
        namings.append(tuple(preset("imagenet-1k")))
    return next((naming for naming in namings if labels <= set(naming)), names)
