"""Picks a model, and runs its text tower on the cluster."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from gric_ray.data.decoding.levels import merge_levels
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import Array
from gric_ray.data.vocabulary.classes import Vocabulary
from gric_ray.data.vocabulary.prompts import Prompt
from gric_ray.engine.cluster.tasks import run_on_worker, wait_for_a_worker
from gric_ray.engine.encode.selection import gpus_for_one_task, threads_for_one_task
from gric_ray.errors import InputError
from gric_ray.models.box_runtime import for_boxes
from gric_ray.models.fit_setup import FitSetup, build_fit_setup
from gric_ray.models.model import Model, describe
from gric_ray.models.text import encode_texts
from gric_ray.settings import DEFAULT_BOX_MODEL, DEFAULT_MODEL, NONE, Settings

log = logging.getLogger(__name__)


def describe_model(settings: Settings, recorded: EncoderSpec | None) -> Model:
    """Describe the model to use: the one in the settings, else the `recorded` one, else the default."""
    if settings.model == NONE:
        raise InputError("images need a model, and --model is none")
    if settings.model is None and recorded:
        model = describe(recorded.model, recorded.revision)
    else:
        model = describe(settings.model or (DEFAULT_BOX_MODEL if settings.boxes else DEFAULT_MODEL))
    if recorded and recorded.for_boxes and recorded.fingerprint == model.spec.fingerprint:
        model = for_boxes(model, settings.box_resolution or recorded.preprocessing.crop[0])
    elif settings.boxes:
        model = for_boxes(model, settings.box_resolution)
    if recorded and not model.spec.is_model_of(recorded):
        raise InputError(f"this needs embeddings of {recorded}, and {model.spec.model} is another model")
    return model


def check_compatible(ours: EncoderSpec, theirs: EncoderSpec, what: str) -> str | None:
    """Check that embeddings from `theirs` suit a detector fitted on `ours`. `what` names them in messages.

    Another model, other levels, or int8 against floats raise an error. Two float precisions, int8 recipes or
    decoding modes return a warning.
    """
    if not ours.is_model_of(theirs) or (ours.precision == "int8") != (theirs.precision == "int8"):
        raise InputError(f"{what} comes from {theirs}, and the detector needs {ours}")
    merge_levels(ours.levels, theirs.levels, f"{what} does not suit the detector")
    if ours.precision != theirs.precision:
        return f"{what} is {theirs.precision} and the detector {ours.precision}: the false-alarm rate is approximate."
    if (ours.recipe, ours.float_layers) != (theirs.recipe, theirs.float_layers):
        return f"{what} and the detector use different int8 quantisation: the false-alarm rate is approximate."
    if ours.decoding and theirs.decoding and ours.decoding != theirs.decoding:
        modes = f"--decoding {theirs.decoding} and the detector {ours.decoding}"
        return f"{what} has {modes}: the false-alarm rate is approximate."
    return None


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
