"""Runs a model's text tower on the cluster."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import Array
from gric_ray.data.vocabulary.classes import Vocabulary
from gric_ray.data.vocabulary.prompts import Prompt
from gric_ray.engine.cluster.tasks import run_on_worker, wait_for_a_worker
from gric_ray.engine.encode.selection import gpus_for_one_task, threads_for_one_task
from gric_ray.models.fit_setup import FitSetup, build_fit_setup
from gric_ray.models.model import Model
from gric_ray.models.text import encode_texts
from gric_ray.settings import Settings

log = logging.getLogger(__name__)


def text_encoder(spec: EncoderSpec, settings: Settings) -> Callable[..., Array]:
    """Make a function that embeds texts on a worker, using part of a GPU if the cluster already has one."""

    def encode(texts: list[str], *, rough: bool = False) -> Array:
        noun = ("word" if rough else "prompt") + "s" * (len(texts) != 1)
        log.info("Encoding %s %s; the result is cached for this model", f"{len(texts):,}", noun)
        gpus = gpus_for_one_task(settings)
        wait_for_a_worker(gpus=gpus)
        work = partial(encode_texts, spec, texts, threads_for_one_task(), on_gpu=bool(gpus), rough=rough)
        return run_on_worker(work, gpus=gpus, alone=True)

    return encode


def fit_setup_for(
    model: Model, vocabulary: Vocabulary, labels: set[str], prompts: Sequence[Prompt], settings: Settings
) -> FitSetup:
    """Gather what a fit needs from the model, embedding the prompts and negative words on the cluster."""
    return build_fit_setup(model, prompts, vocabulary.lexicon, labels, settings, text_encoder(model.spec, settings))
