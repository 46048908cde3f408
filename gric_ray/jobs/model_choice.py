"""Chooses the model of a job, and refuses to mix embeddings that were made differently."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from gric_ray.data.decoding.levels import Levels, merge_levels
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.sources.discovery import DiscoveredSet
from gric_ray.detection.detector import Detector
from gric_ray.engine.encode.config import EncodingConfig
from gric_ray.engine.encode.selection import choose_encoding
from gric_ray.errors import InputError
from gric_ray.models.choice import check_compatible, describe_model, require_known_model
from gric_ray.models.model import Model
from gric_ray.results.folder import ResultFolder
from gric_ray.settings import DEFAULT_MODEL, DEFAULT_MODEL_DIMENSIONS, NONE, Settings

AUTO_MODEL = "auto"


@dataclass(frozen=True)
class ModelChoice:
    """The models that bear on a job: its own, that of its detector or embeddings (`recorded`), and its folder's."""

    model: Model | None  # None if no image needs one, and none was asked for
    recorded: EncoderSpec | None
    in_folder: EncoderSpec | None


def choose_model(
    found: Mapping[str, DiscoveredSet], detector: Detector | None, output: ResultFolder, settings: Settings
) -> ModelChoice:
    """Choose the model, and refuse one that is unknown or does not suit the folder. This needs no Ray."""
    if settings.model == AUTO_MODEL and settings.boxes:
        raise InputError("--model auto compares whole images' labels; with --boxes, name a model or leave --model out")
    if settings.model == AUTO_MODEL:
        raise InputError("only audit takes --model auto; name a model, or leave --model out to use the recorded one")
    has_images = any(source.embeddings is None for source in found.values())
    on_record = [
        detector.encoder if detector else None,
        *(f.embeddings.encoder for f in found.values() if f.embeddings),
    ]
    recorded, stored = next(filter(None, on_record), None), output.bound_encoder()
    if has_images and detector:
        require_known_model(detector.encoder, settings)
    model = describe_model(settings, recorded) if has_images or settings.model not in (None, NONE) else None
    if model and has_images and stored:
        spec = model.spec
        asked = spec.model if settings.precision == "auto" else f"{spec.model} ({settings.precision})"
        asked += f" for --boxes at {spec.preprocessing.crop[0]} pixels" * spec.for_boxes
        if not spec.is_model_of(stored) or settings.precision not in ("auto", stored.precision):
            raise InputError(f"{output.root} holds embeddings of {stored}, not of {asked}; choose another --out")
    return ModelChoice(model, recorded, stored)


def encoding_for(found: Mapping[str, DiscoveredSet], choice: ModelChoice, settings: Settings) -> EncodingConfig | None:
    """Choose how to encode on this cluster. Returns None where every set is embeddings."""
    if choice.model is None or all(source.embeddings for source in found.values()):
        return None
    earlier = choice.in_folder or choice.recorded
    encoding = choose_encoding(choice.model, settings, earlier, binding=bool(choice.in_folder))
    levels: Levels | None = encoding.spec.levels or Levels()
    for spec, what in ((choice.recorded, "the detector or the embeddings"), (choice.in_folder, "what --out holds")):
        levels = merge_levels(spec.levels, levels, f"this job does not suit {what}") if spec else levels
    return encoding.with_levels(levels)


def trusted_spec(
    trusted: DiscoveredSet, choice: ModelChoice, encoding: EncodingConfig | None, settings: Settings, *, has_names: bool
) -> tuple[EncoderSpec | None, str | None]:
    """Return the trusted set's model, or None if it is unknown or of no use to the fit; and a note."""
    stored, named = trusted.embeddings, settings.model
    if stored is None:
        return encoding.spec if encoding else None, None
    if named == NONE:
        return None, None
    if recorded := stored.encoder or choice.recorded:
        return recorded, None
    if named is None and encoding is None:
        if not has_names:
            return None, None
        if stored.files.dimensions != DEFAULT_MODEL_DIMENSIONS:
            return None, "The embeddings name no model, so class names are not used; --model says which it was."
    note = f"The embeddings name no model, and are taken to be {DEFAULT_MODEL}'s; if not, pass --model."
    spec = (encoding or choice.model or describe_model(settings, None)).spec
    return replace(spec, levels=spec.levels or Levels()), None if named else note


def check_sets(
    found: Mapping[str, DiscoveredSet], encoding: EncodingConfig | None, spec: EncoderSpec | None, dimensions: int
) -> Iterator[str | None]:
    """Refuse a set that does not suit a detector of this model and size, and yield notes on smaller differences."""
    for name, source in found.items():
        theirs = source.embeddings.encoder if source.embeddings else encoding and encoding.spec
        if spec and theirs:
            yield check_compatible(spec, theirs, f"The set {name}")
        size = source.embeddings.files.dimensions if source.embeddings else theirs and theirs.dimensions
        if size != dimensions:
            wanted = f"{spec.model} gives" if spec else "the detector takes"
            raise InputError(f"the set {name} has embeddings of {size} dimensions, and {wanted} {dimensions}")
