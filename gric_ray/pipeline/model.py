"""Picks a model and its precision, and runs its text tower on the cluster."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import ray

from gric_ray.decoding.levels import Levels, joined
from gric_ray.embeddings.spec import EncoderSpec
from gric_ray.encoders import bf16
from gric_ray.encoders.briefing import Briefing, brief
from gric_ray.encoders.model import Model, describe
from gric_ray.encoders.text import encode_texts
from gric_ray.errors import InputError
from gric_ray.fitting.rows import Array
from gric_ray.pipeline import cluster
from gric_ray.pipeline.encoding import Encoding
from gric_ray.settings import DEFAULT_MODEL, NONE, Settings
from gric_ray.vocabulary.classes import Vocabulary
from gric_ray.vocabulary.prompts import Prompt

log = logging.getLogger(__name__)


def describe_model(settings: Settings, recorded: EncoderSpec | None) -> Model:
    """The model that was asked for, else the one on record, else the default."""
    if settings.model == NONE:
        raise InputError("images need a model, and --model is none")
    if settings.model is None and recorded:
        model = describe(recorded.model, recorded.revision)
    else:
        model = describe(settings.model or DEFAULT_MODEL)
    if recorded and not model.spec.is_model_of(recorded):
        raise InputError(f"this needs embeddings of {recorded}, and {model.spec.model} is another model")
    return model


def choose_encoding(model: Model, settings: Settings, earlier: str | None, *, binding: bool) -> Encoding:
    """`earlier` is the precision of embeddings that these must match; `binding` if they will share a folder."""
    spec, precision, gpus = model.spec, settings.precision, cluster.Cluster.now().gpu_share(settings)
    if precision == "auto" and earlier:
        precision = "fp32" if earlier == "fp16" and not gpus and not binding else earlier  # fp16 crawls on a CPU
    elif precision == "auto":
        precision = "fp16" if gpus else "bf16" if ray.get(ray.remote(bf16.suits).remote(spec)) else "fp32"
    if precision == "int8":
        if settings.gpus_per_actor:
            raise InputError("int8 runs on CPUs; on a GPU use --precision fp16")
        gpus = 0
    levels = (
        Levels(bands=settings.bands, given=settings.value_range) if settings.value_range or settings.bands else None
    )
    return Encoding(replace(spec, precision=precision, levels=levels), model.weight_bytes, gpus, settings)


def check_alike(ours: EncoderSpec, theirs: EncoderSpec, what: str) -> str | None:
    """Refuses another model, or int8 against floats. Returns a note where two float precisions meet."""
    if not ours.is_model_of(theirs) or (ours.precision == "int8") != (theirs.precision == "int8"):
        raise InputError(f"{what} comes from {theirs}, and the detector needs {ours}")
    joined(ours.levels, theirs.levels, f"{what} does not suit the detector")
    if ours.precision != theirs.precision:
        return f"{what} is {theirs.precision} and the detector {ours.precision}: the false-alarm rate is approximate."
    return None


def text_encoder(spec: EncoderSpec, settings: Settings) -> Callable[[list[str]], Array]:
    """Runs the text tower on a worker, and on a GPU where there is one."""

    def encode(texts: list[str]) -> Array:
        log.info("Encoding %s prompts and words; they are cached for this model", f"{len(texts):,}")
        gpus = cluster.Cluster.now().gpu_share(settings)
        threads = 1 if gpus else min(cluster.most_cpus_of_a_node(), 16)
        # One CPU is asked for and more are used, as nothing else of the job runs yet; max_calls frees the model.
        task = ray.remote(num_gpus=gpus, max_calls=1)(encode_texts)
        return ray.get(task.remote(spec, texts, threads))

    return encode


def brief_fit(
    model: Model, vocabulary: Vocabulary, labels: set[str], prompts: Sequence[Prompt], settings: Settings
) -> Briefing:
    return brief(model, prompts, vocabulary.lexicon, labels, settings, text_encoder(model.spec, settings))
