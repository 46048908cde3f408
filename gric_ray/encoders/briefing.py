"""What a model tells a fit: a classifier's head, or the embeddings of the prompts and of the lexicon."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gric_ray.detector import Lexicon
from gric_ray.embeddings.spec import EncoderSpec
from gric_ray.encoders.model import Model
from gric_ray.encoders.text import IMAGE_DIRECTION, shipped_defaults, text_embeddings
from gric_ray.fitting.knowledge import Knowledge, text_head
from gric_ray.fitting.rows import Array, Rows, unit
from gric_ray.settings import DEFAULT_MODEL_DIMENSIONS, Settings
from gric_ray.training import Fit, fit_detector
from gric_ray.vocabulary.class_lists import preset
from gric_ray.vocabulary.prompts import Prompt

_LEAST_LIKENESS = 0.4  # another model's embeddings give about 0, and the default's 0.6 or more


@dataclass(frozen=True)
class Briefing:
    """All that a fit is told apart from the images. The empty one is for embeddings of an unknown model."""

    spec: EncoderSpec | None = None
    knowledge: Knowledge = field(default_factory=Knowledge)
    prompts: tuple[Prompt, ...] = ()
    lexicon: Lexicon | None = None

    def fit(self, rows: Rows, settings: Settings, **options: Any) -> Fit:
        """The `options` are those of `fit_detector`."""
        fit = fit_detector(rows, self.knowledge, settings, **options)
        detector = replace(fit.detector, encoder=self.spec, prompts=self.prompts, lexicon=self.lexicon)
        return replace(fit, detector=detector)


def brief(
    model: Model,
    prompts: Sequence[Prompt],
    words: Sequence[str],
    labels: set[str],
    settings: Settings,
    encode: Callable[..., Array],
) -> Briefing:
    """`labels` are those of the trusted set. `encode` runs the text tower on whatever is not cached."""
    spec = model.spec
    if model.logit_scale is None:
        names = _head_labels(model.labels, labels)
        knowledge = Knowledge(unit_length=model.head is None, head=model.head, labels=names)
        return Briefing(spec, replace(knowledge, has_patches=model.has_patches))

    if settings.detectors and not _uses_words(settings.detectors):
        words = []
    texts = [p.plain for p in prompts] + [p.informative for p in prompts]
    plain, informative = np.split(text_embeddings(spec, texts, encode), 2)
    lexicon = text_embeddings(spec, [settings.template.format(name=word) for word in words], encode, rough=True)
    knowledge = Knowledge(lexicon=lexicon if words else None, has_patches=model.has_patches)
    if prompts:
        names, head = tuple(p.label for p in prompts), text_head(plain, model.logit_scale)
        knowledge = replace(knowledge, labels=names, head=head, plain=plain, informative=informative)
        knowledge = replace(knowledge, superclasses=tuple(p.superclass or "" for p in prompts))
    named = (*(p.name for p in prompts), *words)
    kept = Lexicon(named, np.concatenate([plain, lexicon]).astype(np.float16)) if words else None
    return Briefing(spec, knowledge, tuple(prompts), kept)


def brief_unrecorded(embeddings: Array, words: Sequence[str], settings: Settings) -> Briefing:
    """For embeddings that name no model. Those that look like the default model's get its lexicon, with no download."""
    if embeddings.shape[1] != DEFAULT_MODEL_DIMENSIONS or not len(embeddings):
        return Briefing()
    known = shipped_defaults()
    texts = [settings.template.format(name=word) for word in words]
    likeness = unit(unit(embeddings).mean(axis=0, keepdims=True))[0] @ known[IMAGE_DIRECTION]
    if likeness < _LEAST_LIKENESS or not texts or not all(map(known.__contains__, texts)):
        return Briefing()
    lexicon = unit(np.array([known[text] for text in texts]))
    return Briefing(knowledge=Knowledge(lexicon=lexicon), lexicon=Lexicon(tuple(words), lexicon.astype(np.float16)))


def _uses_words(detectors: Sequence[str]) -> bool:
    return any(
        name.partition("+")[0] in ("all", "fused", "neglabel", "negative_words", "word_knn", "zoc")
        for name in detectors
    )


def _head_labels(names: tuple[str, ...], labels: set[str]) -> tuple[str, ...]:
    """The rows of a classifier's head as the trusted set spells them: by name, by ImageNet synset, or by number."""
    spellings = [names, tuple(map(str, range(len(names))))]
    if len(names) == 1000 and names[0].startswith("tench"):
        spellings.append(tuple(preset("imagenet-1k")))
    return next((spelling for spelling in spellings if labels <= set(spelling)), names)
