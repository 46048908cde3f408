"""Takes decoded images through a model and a detector in this process, for a `Scorer` or a service's replica."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from gric_ray.data.decoding.resize import trial_image
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import Array
from gric_ray.detection.detector import Detector
from gric_ray.detection.methods import needs_pixels, pixel_method_of
from gric_ray.errors import InputError
from gric_ray.models.choice import model_of_detector
from gric_ray.models.cpu import numpy_threads
from gric_ray.models.devices import CPU, usable_gpu
from gric_ray.models.embedding import Outcome, as_columns, decoder_for, embed_batch
from gric_ray.models.encoder import Encoder, Runtime
from gric_ray.models.pixel_methods import start_pixel_method
from gric_ray.models.spec_choice import SpecChooser, may_use_gpu
from gric_ray.settings import Settings

log = logging.getLogger(__name__)

# A model uses every core that it was given, and the limit on BLAS threads is global to the process.
_one_batch_at_a_time = threading.Lock()


def for_single_images(detector: Detector, settings: Settings) -> Detector:
    """Return the detector at the settings' false-alarm rate, and refuse the settings that need a whole set."""
    if settings.adapt or settings.false_discovery_rate:
        raise InputError("adapt and false_discovery_rate need the whole set: use a job, or Detector.judge")
    return replace(detector, false_alarm_rate=settings.false_alarm_rate or detector.false_alarm_rate)


def encoder_for(
    recorded: EncoderSpec | None, settings: Settings, threads: int, warn: Callable[[str], None] = log.warning
) -> Encoder:
    """Choose how this process embeds images for a detector, given the encoder that the detector has `recorded`."""
    model, device = model_of_detector(recorded, settings), CPU
    if may_use_gpu(settings, recorded) and settings.gpus_per_actor != 0:
        device, why_not = usable_gpu()
        if why_not and settings.gpus_per_actor:
            warn(f"torch cannot use a GPU ({why_not}), so the model runs on CPUs.")
    spec = SpecChooser(model, settings, device, warn=warn).for_detector(recorded)
    return Encoder(spec=spec, threads=threads, on_gpu=device != CPU, batch_size=settings.batch_size)


def check_encoder(detector: Detector, settings: Settings) -> None:
    """Refuse settings with which no machine could embed images for this detector. It runs no model."""
    model = model_of_detector(detector.encoder, settings)
    may_use_gpu(settings, detector.encoder)
    no_trials = SpecChooser(model, settings, CPU, lambda _: ("fp32", None), lambda _: ((), None), warn=log.debug)
    _require_dimensions(detector, no_trials.for_detector(detector.encoder))


def _require_dimensions(detector: Detector, spec: EncoderSpec) -> None:
    if spec.dimensions != detector.dimensions:
        raise InputError(
            f"{spec.model} gives {spec.dimensions} dimensions, and the detector takes {detector.dimensions}"
        )


def with_null_rows(scores: pa.Table, is_scored: Array) -> pa.Table:
    """Spread the rows of `scores` over the places where `is_scored`, and fill the other places with nulls."""
    return scores.take(pa.array(np.cumsum(is_scored) - 1, mask=~is_scored))


class Pipeline:
    """A detector with its decoder and its loaded models. `start` loads the model that embeds, or finds it loaded."""

    def __init__(
        self,
        detector: Detector,
        encoder: Encoder,
        settings: Settings,
        start: Callable[[Encoder], Runtime] = Encoder.start,
    ) -> None:
        spec = encoder.spec
        _require_dimensions(detector, spec)
        self.detector, self.spec, self.decoder = detector, spec, decoder_for(spec, settings)
        self._runtime = start(encoder)
        self._pixel_runtimes = {
            name: start_pixel_method(method, encoder) for name, method in detector.methods.items() if needs_pixels(name)
        }
        # BLAS threads would spin after the detector's small products, taking cores from the next forward pass.
        self._blas = numpy_threads()
        # The first image takes far longer than the others, and no caller should have to wait for that.
        self.decoder.warm_up()
        self.schema = self.score([trial_image(spec.preprocessing)])[0].schema

    @property
    def batch_size(self) -> int:
        return self._runtime.batch_size

    def score(self, images: Sequence[Outcome]) -> tuple[pa.Table, Array]:
        """Score one batch. Returns the columns of `Detector.score` with `error`, and the embeddings.

        An image that failed has null scores, and an embedding of zeros.
        """
        with _one_batch_at_a_time, self._blas.limit(limits=1):
            vectors, errors = as_columns(embed_batch(self._runtime, images), self.spec.dimensions)
            is_scored = errors.is_null().to_numpy(zero_copy_only=False)
            scored = [image for image, is_good in zip(images, is_scored, strict=True) if is_good]
            from_pixels = {name: self._pixel_scores(name, scored) for name in self._pixel_runtimes}
            scores = self.detector.score(vectors[is_scored], pixel_scores=from_pixels)
        return with_null_rows(scores, is_scored).append_column("error", errors), vectors

    def _pixel_scores(self, name: str, images: Sequence[Outcome]) -> Array:
        runtime, outputs = self._pixel_runtimes[name], []
        for start in range(0, len(images), runtime.batch_size):
            outputs += embed_batch(runtime, images[start : start + runtime.batch_size])
        worst = pixel_method_of(name).worst
        return np.array([one[0] if isinstance(one, np.ndarray) else worst for one in outputs], np.float64)
