"""Reads the raw values of scientific images: TIFF of any kind, DICOM, NumPy, and deep PNG and JPEG.

Each reader checks the header against the size limits before it decompresses anything.
"""

import io
import math

import numpy as np
from PIL import Image

from gric_ray.data.decoding.deep_jpeg import is_deep_jpeg, read_deep_jpeg
from gric_ray.data.decoding.dicom import read_dicom
from gric_ray.data.decoding.formats import NUMPY_MAGIC, TIFF_MAGIC, has_codecs, is_dicom
from gric_ray.data.decoding.levels import Raster
from gric_ray.data.decoding.limits import Limits
from gric_ray.data.decoding.pixel_values import as_real_numbers
from gric_ray.data.decoding.tiff import read_tiff
from gric_ray.io.numpy_files import bands_last, header_of


def raster_of(data: bytes, limits: Limits) -> tuple[Raster, int] | None:
    """Read an image's raw values and EXIF orientation. Returns None for an ordinary image that Pillow can decode."""
    if is_dicom(data):
        return read_dicom(data, limits), 1
    if data.startswith(TIFF_MAGIC):
        return read_tiff(data, limits)
    if is_deep_jpeg(data):
        return read_deep_jpeg(data, limits)
    if data.startswith(NUMPY_MAGIC):
        shape, _, dtype = header_of(io.BytesIO(data))
        limits.check(0, math.prod(shape) * dtype.itemsize)
        values = bands_last(np.load(io.BytesIO(data), allow_pickle=False))
        limits.check(values.shape[0] * values.shape[1], 0)
        return Raster(as_real_numbers(values)), 1
    if data[1:4] == b"PNG" and data[24:26] in (b"\x10\2", b"\x10\4", b"\x10\6"):
        return _read_16_bit_png(data, limits), 1
    return None


def _read_16_bit_png(data: bytes, limits: Limits) -> Raster:
    pixels = int.from_bytes(data[16:20]) * int.from_bytes(data[20:24])
    limits.check(pixels, 8 * pixels)
    if has_codecs():
        import imagecodecs

        values = imagecodecs.png_decode(data)
    else:  # Pillow keeps the upper byte
        values = np.asarray(Image.open(io.BytesIO(data), formats=["PNG"])) * np.uint16(257)
    return Raster(values[:, :, : 1 if data[25] == 4 else 3])
