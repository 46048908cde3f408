"""Embeds a batch of decoded images, so that a bad image fails alone and a failing device is tried again."""

import gc
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa

from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.embeddings.columns import unusable
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import Array
from gric_ray.errors import BadImageError, GricRayError, first_line
from gric_ray.models.encoder import Runtime
from gric_ray.settings import Settings

T = TypeVar("T")

Outcome = Array | BadImageError  # an image's pixels, JPEG bytes or embedding, or why it failed

_RETRY_PAUSES = (0.0, 1.0)  # seconds before each further try


class MachineFaultError(GricRayError):
    """Memory or the device kept failing, through no fault of any image."""


def with_retries(action: Callable[[], T], what: str, faults: type[Exception] = MemoryError) -> T:
    """Run `action`, retrying on `faults`. Raises `MachineFaultError`, which names `what`, if they persist."""
    for pause in (*_RETRY_PAUSES, None):
        try:
            return action()
        except GricRayError:
            raise
        except faults as error:
            reason = first_line(error)
        if pause is not None:
            gc.collect()  # outside the handler, whose traceback would keep what failed
            time.sleep(pause)
    raise MachineFaultError(f"{what} keeps failing ({reason})")


def decoder_for(spec: EncoderSpec, settings: Settings) -> Decoder:
    """Return the decoder that gives the pixels which `spec` describes, within the limits of the settings."""
    return Decoder(
        spec.preprocessing,
        settings.max_pixels,
        settings.max_bytes,
        fast=spec.decoding == "fast",
        timeout=settings.decode_timeout,
        levels=spec.levels,
    )


def decode_in_memory(decoder: Decoder, image: object) -> Outcome:
    """Return the model's pixels for a file's bytes, a Pillow image or an array; or the reason why there are none."""
    try:
        return with_retries(lambda: decoder.from_memory(image), "decoding")
    except BadImageError as error:
        return BadImageError(str(error))  # without the traceback, whose frames hold the decoded image


def embed_batch(runtime: Runtime, batch: Sequence[Outcome]) -> list[Outcome]:
    """Replace each image of a batch with its embedding, or with an error if the embedding is unusable."""
    images = [image for image in batch if isinstance(image, np.ndarray)]
    if not images:
        return list(batch)
    # Each runtime has errors of its own for a device that fails.
    vectors = with_retries(lambda: runtime(images), "the model", Exception)
    if not (np.isfinite(vectors).all() and vectors.any(axis=1).all()):  # once more, in case it was the device
        vectors = with_retries(lambda: runtime(images), "the model", Exception)
        reasons = zip(vectors, unusable(vectors), strict=True)
        return replace_images(batch, (BadImageError(why) if why else vector for vector, why in reasons))
    return replace_images(batch, vectors)


def replace_images(outcomes: Sequence[Outcome], results: Iterable[Outcome]) -> list[Outcome]:
    """Replace each image in `outcomes` with its result, leaving the errors where they are."""
    results = iter(results)
    return [next(results) if isinstance(outcome, np.ndarray) else outcome for outcome in outcomes]


def as_columns(outcomes: Sequence[Outcome], dimensions: int) -> tuple[Array, pa.Array]:
    """Split outcomes into a matrix of embeddings, with zeros for failed images, and a column of error reasons."""
    vectors = np.zeros((len(outcomes), dimensions), np.float32)
    if good := [row for row, outcome in enumerate(outcomes) if isinstance(outcome, np.ndarray)]:
        vectors[good] = np.array([outcomes[row] for row in good])
    return vectors, reasons_of(outcomes)


def reasons_of(outcomes: Sequence[Outcome]) -> pa.Array:
    """Return a column with each failure's reason, and null for every other outcome."""
    return pa.array([str(o) if isinstance(o, Exception) else None for o in outcomes], pa.string())
