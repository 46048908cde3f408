"""Chooses the model that the settings or a detector ask for, and checks that two sets of embeddings go together."""

from gric_ray.data.decoding.levels import merge_levels
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.errors import InputError
from gric_ray.models.box_runtime import for_boxes
from gric_ray.models.model import Model, describe
from gric_ray.settings import DEFAULT_BOX_MODEL, DEFAULT_MODEL, NONE, Settings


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


def model_of_detector(recorded: EncoderSpec | None, settings: Settings) -> Model:
    """Describe the model that embeds images for a detector, given the encoder that the detector has `recorded`."""
    require_known_model(recorded, settings)
    return describe_model(settings, recorded)


def require_known_model(recorded: EncoderSpec | None, settings: Settings) -> None:
    """Refuse to embed images for a detector that has `recorded` no model, unless the settings name one."""
    if recorded is None and settings.model is None:
        raise InputError("the detector was fitted on embeddings of an unknown model; name it with --model")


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
