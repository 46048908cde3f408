"""What a model tells a fit: a classifier's head, or the embeddings of the prompts and of the lexicon."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import Array, Rows, unit
from gric_ray.data.vocabulary.class_lists import preset
from gric_ray.data.vocabulary.prompts import Prompt
from gric_ray.detection.detector import Lexicon
from gric_ray.detection.fitting.priors import Need, Priors, text_head
from gric_ray.detection.methods import is_used_by
from gric_ray.detection.training import Fit, fit_detector
from gric_ray.models.model import Model
from gric_ray.models.text import IMAGE_DIRECTION, TextCache, shipped_defaults
from gric_ray.settings import DEFAULT_MODEL_DIMENSIONS, Settings

_LEAST_LIKENESS = 0.4  # another model's embeddings give about 0, and the default's 0.6 or more


@dataclass(frozen=True)
class FitSetup:
    """All that a fit is told apart from the images. The empty one is for embeddings of an unknown model."""

    spec: EncoderSpec | None = None
    priors: Priors = field(default_factory=Priors)
    prompts: tuple[Prompt, ...] = ()
    lexicon: Lexicon | None = None

    def fit(self, rows: Rows, settings: Settings, **options: Any) -> Fit:
        """The `options` are those of `fit_detector`."""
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
    """`labels` are those of the trusted set. `encode` runs the text tower on whatever is not cached."""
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
    """For embeddings that name no model. Those that look like the default model's get its lexicon, with no download."""
    if embeddings.shape[1] != DEFAULT_MODEL_DIMENSIONS or not len(embeddings):
        return FitSetup()
    known = shipped_defaults()
    texts = [settings.template.format(name=word) for word in words]
    likeness = unit(unit(embeddings).mean(axis=0, keepdims=True))[0] @ known[IMAGE_DIRECTION]
    if likeness < _LEAST_LIKENESS or not texts or not all(map(known.__contains__, texts)):
        return FitSetup()
    lexicon = unit(np.array([known[text] for text in texts]))
    return FitSetup(priors=Priors(lexicon=lexicon), lexicon=Lexicon(tuple(words), lexicon.astype(np.float16)))


def _head_labels(names: tuple[str, ...], labels: set[str]) -> tuple[str, ...]:
    """The rows of a classifier's head as the trusted set spells them: by name, by ImageNet synset, or by number."""
    spellings = [names, tuple(map(str, range(len(names))))]
    if len(names) == 1000 and names[0].startswith("tench"):
        spellings.append(tuple(preset("imagenet-1k")))
    return next((spelling for spelling in spellings if labels <= set(spelling)), names)
