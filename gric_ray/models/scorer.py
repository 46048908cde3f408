"""Scores images in the caller's own process, exactly as a job would, with no Ray."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import joblib
import numpy as np
import pyarrow as pa

from gric_ray.data.decoding.in_memory import is_array
from gric_ray.data.sources.base import UNREADABLE, Contents, read_bytes
from gric_ray.data.sources.walk import stat_file
from gric_ray.detection.detector import Detector
from gric_ray.errors import BadImageError, InputError
from gric_ray.io import files
from gric_ray.models.embedding import Outcome, decode_in_memory
from gric_ray.models.encoder import MAX_THREADS
from gric_ray.models.pipeline import Pipeline, encoder_for, for_single_images
from gric_ray.settings import Settings


class Scorer:
    """Scores images with a fitted detector, using the decoder, model, precision and intensity windows of its fit.

    Make one with `Scorer.load`. Several threads may share it: they decode side by side, and take turns at the model.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    @classmethod
    def load(
        cls,
        detector: Detector | str | os.PathLike[str],
        *,
        settings: Settings | None = None,
        threads: int | None = None,
    ) -> Self:
        """Load a detector and its model, given the output folder of a fit, a saved detector or a `Detector`.

        The model runs on a GPU if there is one and `settings.gpus_per_actor` is not 0. On a CPU it uses `threads`
        cores, by default all of them up to 16.
        """
        settings = settings or Settings()
        if threads is not None and threads < 1:
            raise InputError(f"threads must be 1 or more, not {threads}")
        detector = for_single_images(detector if isinstance(detector, Detector) else Detector.load(detector), settings)
        encoder = encoder_for(detector.encoder, settings, threads or min(joblib.cpu_count(), MAX_THREADS))
        return cls(Pipeline(detector, encoder, settings))

    @property
    def detector(self) -> Detector:
        return self._pipeline.detector

    def score(self, images: Any) -> pa.Table:
        """Score one image, or an iterable of them. Returns a row for each, in order.

        An image is a path or URL, a file's bytes, an open binary file, a Pillow image, or an array with its channels
        first or last. An array of four dimensions is a batch. The columns are those of `Detector.score`, and `error`:
        an image that cannot be used has its reason there, and null scores.
        """
        pixels, size = map(self._decoded, _one_by_one(images)), self._pipeline.batch_size
        batches = iter(lambda: list(itertools.islice(pixels, size)), [])
        scored = [self._pipeline.score(batch)[0] for batch in batches]
        return pa.concat_tables(scored or [self._pipeline.schema.empty_table()])

    def _decoded(self, image: Any) -> Outcome:
        if isinstance(image, Mapping):  # a row of Hugging Face's `datasets`
            image = image.get("bytes") or image.get("path") or image
        if isinstance(image, str | os.PathLike):
            image = self._read(image)
        elif isinstance(image, bytearray | memoryview):
            image = bytes(image)
        elif hasattr(image, "read"):
            image = image.read(self._pipeline.decoder.max_bytes + 1)
        return image if isinstance(image, BadImageError) else decode_in_memory(self._pipeline.decoder, image)

    def _read(self, path: str | os.PathLike[str]) -> Contents:
        """Read a file, unless it is past the size limit."""
        try:
            file = stat_file(files.normalise_path(path), "")
        except ValueError as error:  # not a possible path
            return BadImageError(f"{UNREADABLE}: {error}")
        if file.problem:
            return BadImageError(file.problem)
        return self._pipeline.decoder.refusal(file.size) or read_bytes(os.fsencode(file.url), 0, file.size)


def _one_by_one(images: Any) -> Iterator[Any]:
    """Iterate over several images, or yield a single one. Many kinds of single image can be iterated over too."""
    if is_array(images):
        is_column = len(images.shape) == 1 and np.asarray(images[:0]).dtype.kind in "OUS"  # of paths, say
        is_single = len(images.shape) != 4 and not is_column
    else:
        is_file = isinstance(images, str | bytes | bytearray | memoryview | Mapping) or hasattr(images, "read")
        is_single = is_file or not isinstance(images, Iterable)
    return iter([images] if is_single else images)
