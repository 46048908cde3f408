"""Finds an image's size and EXIF orientation, from its header alone where the format allows that."""

import contextlib

from gric_ray.data.boxes import ImageSize
from gric_ray.data.decoding.decode import EXIF_TRANSPOSES, exif_transpose, header, load
from gric_ray.data.decoding.limits import Limits
from gric_ray.errors import BadImageError
from gric_ray.settings import Settings

HEADER_BYTES = 1 << 17

_ORIENTATIONS = {transpose: number for number, transpose in EXIF_TRANSPOSES.items()}


def size_in_header(start: bytes) -> ImageSize | None:
    """Read the size from the first bytes of a JPEG, PNG or BMP file. Returns None for anything else."""
    image = header(start, Settings.max_pixels)
    if image is None or image.format not in ("JPEG", "MPO", "PNG", "BMP"):
        return None
    # Asked for EXIF data that its header lacks, a PNG would decode all its pixels.
    transpose = exif_transpose(image) if image.format != "PNG" or "exif" in image.info else None
    return ImageSize(*image.size, 1 if transpose is None else _ORIENTATIONS[transpose])


def size_of(data: bytes) -> ImageSize | None:
    """Return the size of a whole image file, or None if it cannot be decoded."""
    if size := size_in_header(data):
        return size
    with contextlib.suppress(BadImageError):
        _, (width, height), transpose = load(data, None, Limits(Settings.max_pixels, Settings.max_bytes), None)
        return ImageSize(width, height, 1 if transpose is None else _ORIENTATIONS[transpose])
    return None
