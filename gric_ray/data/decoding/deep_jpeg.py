"""Reads JPEGs whose samples do not have 8 bits, such as the 12-bit and lossless ones of medical imaging."""

import contextlib
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from gric_ray.data.decoding.formats import CODECS_HINT, has_codecs
from gric_ray.data.decoding.jpeg_ends import END
from gric_ray.data.decoding.levels import Raster
from gric_ray.data.decoding.limits import Limits
from gric_ray.errors import BadImageError

_START_OF_FRAME, _APP1, _START_OF_SCAN = (0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA), 0xE1, 0xDA


def is_deep_jpeg(data: bytes) -> bool:
    """Tell whether a file is a JPEG that Pillow refuses for the depth of its samples."""
    return data.startswith(b"\xff\xd8") and _frame_header(data)[0] != 8


def read_deep_jpeg(data: bytes, limits: Limits) -> tuple[Raster, int]:
    """Read a deep JPEG's raw values and EXIF orientation."""
    bits, height, width, bands = _frame_header(data)
    limits.check(height * width, 2 * height * width * bands)
    if not has_codecs():
        raise BadImageError(f"this {bits}-bit JPEG needs {CODECS_HINT}")
    exif, orientation = Image.Exif(), 1
    with contextlib.suppress(Exception):  # broken metadata does not spoil the pixels
        exif.load(next(bytes(body) for marker, body in _segments(data) if marker == _APP1 and body[:4] == b"Exif"))
        orientation = exif[ExifTags.Base.Orientation]
    return Raster(np.atleast_3d(jpeg_values(data))), orientation


def jpeg_values(data: bytes, **options: Any) -> np.ndarray:
    """Decode a JPEG with imagecodecs. One that is cut short is refused, since libjpeg would fill it up with grey."""
    import imagecodecs

    if END not in data[data.rfind(bytes([0xFF, _START_OF_SCAN])) :]:
        raise ValueError("the JPEG is truncated")
    return np.asarray(imagecodecs.jpeg_decode(data, **options))


def _frame_header(data: bytes) -> tuple[int, ...]:
    """Return a JPEG's bits per sample, height, width and bands. A damaged header gives 8 bits, for Pillow to judge."""
    header = next((body for marker, body in _segments(data) if marker in _START_OF_FRAME), b"")
    return struct.unpack(">BHHB", header[:6]) if len(header) >= 6 and 2 <= header[0] <= 16 else (8, 0, 0, 0)


def _segments(data: bytes) -> Iterator[tuple[int, memoryview]]:
    """Yield the marker and contents of each segment before a JPEG's first scan."""
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF and (marker := data[at + 1]) != _START_OF_SCAN:
        if marker == 0xFF:  # a fill byte
            at += 1
            continue
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        yield marker, memoryview(data)[at + 4 : end]
        at = end
