"""Settles which model a job's sets come from, and refuses to mix embeddings that were made differently."""

from collections.abc import Callable, Mapping
from functools import cached_property

from gric_ray.detector import Detector
from gric_ray.encoders.checkpoints import is_folder
from gric_ray.encoders.description import Description
from gric_ray.encoders.spec import EncoderSpec
from gric_ray.errors import InputError
from gric_ray.pipeline import model
from gric_ray.pipeline.encode import Encoding
from gric_ray.settings import DEFAULT_MODEL, DEFAULT_MODEL_DIMENSIONS, NONE, Settings
from gric_ray.sources import Found
from gric_ray.storage.output import ID, Output


class Provenance:
    """A model may be named by --model, by the detector, by stored embeddings and by the output folder.

    Making one needs no Ray, and fails at once on a model that is unknown or does not suit the folder.
    """

    def __init__(
        self,
        found: Mapping[str, Found],
        detector: Detector | None,
        output: Output,
        settings: Settings,
        note: Callable[[str | None], None],
    ) -> None:
        self._found, self._settings, self._note = found, settings, note
        self._has_images = any(source.embeddings is None for source in found.values())
        on_record = [
            detector.encoder if detector else None,
            *(f.embeddings.encoder for f in found.values() if f.embeddings),
        ]
        self._recorded = next(filter(None, on_record), None)
        self._in_folder = output.encoder()
        if self._has_images and detector and detector.encoder is None and settings.model is None:
            raise InputError("the detector was fitted on embeddings of an unknown model; name it with --model")
        spec = self.description.spec if self._has_images or settings.model not in (None, NONE) else None
        self.local_folders = [spec.model] if spec and is_folder(spec.model) else []
        if spec and self._has_images and (stored := self._in_folder):
            asked = spec.model if settings.precision == "auto" else f"{spec.model} ({settings.precision})"
            if not spec.is_model_of(stored) or settings.precision not in ("auto", stored.precision):
                raise InputError(f"{output.root} holds embeddings of {stored}, not of {asked}; choose another --out")

    @cached_property
    def description(self) -> Description:
        return model.describe_model(self._settings, self._recorded)

    @cached_property
    def encoding(self) -> Encoding | None:
        """None where every set is embeddings. Needs Ray."""
        if not self._has_images:
            return None
        earlier = self._in_folder or self._recorded
        precision = earlier.precision if earlier else None
        return model.choose_encoding(self.description, self._settings, precision, binding=bool(self._in_folder))

    def of_trusted_set(self, *, has_names: bool) -> EncoderSpec | None:
        """None for embeddings whose model is unknown, or is of no use to the fit."""
        stored, named = self._found[ID].embeddings, self._settings.model
        if stored is None:
            return self.encoding.spec if self.encoding else None
        if named == NONE:
            return None
        if recorded := stored.encoder or self._recorded:
            return recorded
        if named is None and self.encoding is None:
            if not has_names:
                return None
            if stored.files.dimensions != DEFAULT_MODEL_DIMENSIONS:
                self._note("The embeddings name no model, so class names are not used; --model says which it was.")
                return None
        if named is None:
            self._note(f"The embeddings name no model, and are taken to be {DEFAULT_MODEL}'s; if not, pass --model.")
        return self.encoding.spec if self.encoding else self.description.spec

    def check_sets(self, spec: EncoderSpec | None, dimensions: int) -> None:
        """Every set must suit a detector of this model and size."""
        for name, found in self._found.items():
            theirs = found.embeddings.encoder if found.embeddings else self.encoding and self.encoding.spec
            if spec and theirs:
                self._note(model.check_alike(spec, theirs, f"The set {name}"))
            size = found.embeddings.files.dimensions if found.embeddings else self.description.spec.dimensions
            if size != dimensions:
                wanted = f"{spec.model} gives" if spec else "the detector takes"
                raise InputError(f"the set {name} has embeddings of {size} dimensions, and {wanted} {dimensions}")
