"""Turns an image file into the model's input, within the job's limits."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from gric_ray.data.decoding.alteration import altered
from gric_ray.data.decoding.decode import decode, is_plain_jpeg
from gric_ray.data.decoding.formats import decodable_formats, installed_codecs
from gric_ray.data.decoding.image_stats import content_digest, measure
from gric_ray.data.decoding.in_memory import rgb_of
from gric_ray.data.decoding.levels import Levels, NoWindowError
from gric_ray.data.decoding.limits import Limits
from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.data.decoding.resize import resize
from gric_ray.data.rows import Array
from gric_ray.errors import BadImageError
from gric_ray.settings import DEFAULT_DECODE_TIMEOUT

# Raise this when a release decodes files that the last one refused, so that their error rows are retried.
_REVISION = 1


@dataclass(frozen=True)
class Decoder:
    """Call it with a file's bytes. It raises BadImageError for a file that cannot be used."""

    preprocessing: Preprocessing
    max_pixels: int
    max_bytes: int
    leave_jpegs: bool = False
    fast: bool = False  # large JPEGs decode at reduced size, and torch resizes
    timeout: float = DEFAULT_DECODE_TIMEOUT  # seconds; whoever owns the process enforces it
    measures: bool = False  # whether a job also stores each image's statistics
    levels: Levels | None = None
    alters: bool = False  # gives a mildly altered copy of each image instead, always the same one

    @property
    def signature(self) -> int:
        """A number that changes with anything that could turn a failed image into a good one."""
        limits, bands = (self.max_pixels, self.max_bytes, float(self.timeout)), self.levels and self.levels.bands
        settings = repr((_REVISION, limits, bands, installed_codecs())).encode()
        return int.from_bytes(hashlib.blake2b(settings, digest_size=8).digest(), signed=True)

    def refusal(self, size: int) -> BadImageError | None:
        """Return the error for a file of this size, if it is too large to read."""
        too_large = size > self.max_bytes
        return BadImageError(f"too many bytes: {size} is more than --max-bytes {self.max_bytes}") if too_large else None

    def warm_up(self) -> None:
        """Import the codecs and the resizer now, so that it counts as start-up and not as decoding."""
        decodable_formats()
        resize(Image.new("RGB", self.preprocessing.crop), self.preprocessing, fast=self.fast)

    def __call__(self, data: bytes) -> Array:
        """Return (height, width, 3) uint8 pixels; or, with `leave_jpegs`, a plain JPEG's bytes for the GPU."""
        if refusal := self.refusal(len(data)):
            raise refusal
        if self.leave_jpegs and is_plain_jpeg(data, max_pixels=self.max_pixels):
            return np.frombuffer(data, np.uint8)
        return self.on_cpu(data)

    def on_cpu(self, data: bytes) -> Array:
        return resize(self._image(data), self.preprocessing, fast=self.fast)

    def from_memory(self, image: object) -> Array:
        """Return the pixels of a file's bytes, a Pillow image or an array, outside a job that could measure windows."""
        try:
            return self(image) if isinstance(image, bytes) else self._of_decoded(image)
        except NoWindowError as error:
            levels, kind = self.levels or Levels(), error.args[1]
            if levels.given is None and not kind.startswith("uint8"):
                raise BadImageError(f"{error}: set --value-range to the values that are black and white") from error
            return replace(self, levels=levels.with_window(kind, [(0, 255)])).from_memory(image)

    def with_stats(self, data: bytes) -> tuple[Array, bytes]:
        """Return the pixels, and the image statistics for an audit."""
        image = self._image(data)
        image_stats = measure(image, image.info["size"], data)
        return resize(image, self.preprocessing, fast=self.fast), image_stats

    def _of_decoded(self, value: object) -> Array:
        image = rgb_of(value, Limits(self.max_pixels, self.max_bytes), self.levels)
        if self.alters:
            image = altered(image, self.preprocessing.side, content_digest(np.asarray(value).tobytes()))
        return resize(image, self.preprocessing, fast=self.fast)

    def _image(self, data: bytes) -> Image.Image:
        side = self.preprocessing.side if self.fast else None
        image = decode(data, side=side, max_pixels=self.max_pixels, max_bytes=self.max_bytes, levels=self.levels)
        return altered(image, self.preprocessing.side, content_digest(data)) if self.alters else image
