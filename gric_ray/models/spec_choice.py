"""Chooses the precision, decoding mode and intensity windows with which a model runs on a given device."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from gric_ray.data.decoding.levels import Levels, merge_levels
from gric_ray.data.embeddings.spec import FIRST_RECIPE, NATIVE_INT8, EncoderSpec
from gric_ray.errors import InputError
from gric_ray.models import precision as on_cpu
from gric_ray.models.checkpoints import checkpoint_of
from gric_ray.models.choice import check_compatible
from gric_ray.models.devices import CPU
from gric_ray.models.model import Model
from gric_ray.models.native.loading import is_native
from gric_ray.settings import Settings

log = logging.getLogger(__name__)

SMALL_MODEL_BYTES = 20 << 20  # below this, decoding an image costs about as much as embedding it


def may_use_gpu(settings: Settings, earlier: EncoderSpec | None) -> bool:
    """Tell whether the precision allows a GPU. Refuses settings that ask for a GPU when it does not."""
    is_int8 = _asked_precision(settings, earlier) == "int8"
    if is_int8 and settings.gpus_per_actor:
        raise InputError("int8 runs on CPUs; on a GPU use --precision fp16")
    return not is_int8


@dataclass(frozen=True)
class SpecChooser:
    """Settles what the settings leave open, for one model on one device.

    Some choices need a trial run of the model. By default it runs in this process, and a job sends it to a worker.
    """

    model: Model
    settings: Settings
    device: str
    best_on_cpu: Callable[[EncoderSpec], tuple[str, str | None]] = on_cpu.best_on_cpu
    check_int8: Callable[[EncoderSpec], tuple[tuple[str, ...], str | None]] = on_cpu.check_int8
    warn: Callable[[str], None] = log.warning

    def like(self, earlier: EncoderSpec | None, *, binding: bool) -> EncoderSpec:
        """Choose so as to match the `earlier` embeddings: exactly if `binding`, as when they share a folder."""
        spec = replace(self.model.spec, precision=self._precision(earlier, binding=binding))
        if spec.precision == "int8":
            spec = self._with_int8_recipe(spec, earlier)
        if self.settings.value_range or self.settings.bands:
            spec = replace(spec, levels=Levels(bands=self.settings.bands, given=self.settings.value_range))
        return replace(spec, decoding=self._decoding(spec, earlier, binding=binding))

    def for_detector(self, recorded: EncoderSpec | None) -> EncoderSpec:
        """Choose so that a detector's calibration holds, given the encoder that it has `recorded`."""
        spec = self.like(recorded, binding=False)
        if recorded is None:
            return replace(spec, levels=spec.levels or Levels())
        levels = merge_levels(recorded.levels, spec.levels or Levels(), "the settings do not suit the detector")
        spec = replace(spec, levels=levels)
        self._note(check_compatible(recorded, spec, "The encoder"))
        return spec

    def _precision(self, earlier: EncoderSpec | None, *, binding: bool) -> str:
        precision = _asked_precision(self.settings, earlier)
        if self.device != CPU:
            return "fp16" if precision == "auto" else precision
        if precision == "auto" and self.model.weight_bytes < SMALL_MODEL_BYTES:
            return "fp32"
        if precision == "auto":
            precision, note = self.best_on_cpu(self.model.spec)
            self._note(note)
        elif precision == "fp16" and self.settings.precision == "auto" and not binding:
            return "fp32"  # fp16 would only be imitated; `check_compatible` notes the change
        return precision

    def _with_int8_recipe(self, spec: EncoderSpec, earlier: EncoderSpec | None) -> EncoderSpec:
        """Quantise as the `earlier` embeddings were, or else in the best way that this model allows."""
        if earlier and earlier.precision == "int8":
            return replace(spec, recipe=earlier.recipe, float_layers=earlier.float_layers)
        if not is_native(checkpoint_of(spec).folder):
            return spec
        spec = replace(spec, recipe=NATIVE_INT8)
        layers, note = self.check_int8(spec)
        self._note(note)
        return replace(spec, float_layers=layers)

    def _decoding(self, spec: EncoderSpec, earlier: EncoderSpec | None, *, binding: bool) -> str:
        """Choose "exact" or "fast". Left to itself, it is exact where decoding is a small part of the time."""
        recorded, asked = earlier and earlier.decoding, self.settings.decoding
        if recorded and binding and asked not in ("auto", recorded):
            self.warn(
                f"The output folder holds embeddings made with --decoding {recorded}, so this job uses that too. "
                f"For --decoding {asked}, choose another --out."
            )
        if recorded and (binding or asked == "auto"):
            return recorded
        if asked != "auto":
            return asked
        # The first int8 recipe keeps the fast pixels on which its detectors were calibrated.
        is_slow_on_cpu = spec.precision == "bf16" or spec.recipe != FIRST_RECIPE
        is_slow = spec.precision == "fp32" or (self.device == CPU and is_slow_on_cpu)
        return "exact" if is_slow and self.model.weight_bytes >= SMALL_MODEL_BYTES else "fast"

    def _note(self, message: str | None) -> None:
        if message:
            self.warn(message)


def _asked_precision(settings: Settings, earlier: EncoderSpec | None) -> str:
    return earlier.precision if earlier and settings.precision == "auto" else settings.precision
